"""The home page and a suite's page, with the charts of its trend."""

import json
from bisect import bisect
from datetime import UTC, datetime
from itertools import pairwise

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from eval_pipeline import urls
from eval_pipeline.answer import Json
from eval_pipeline.reporting.html import charts
from eval_pipeline.reporting.metric_fields import format_metric_value
from eval_pipeline.reporting.summary_fields import describe_version
from eval_pipeline.services import suite_views
from eval_pipeline.services.suite_views import Trend, TrendPoint
from eval_pipeline.web.rendering import get_workspace, parse_query, render_page

# The number of colors in the stylesheet's categorical palette.
_MAX_SEGMENTS = 8
_MAX_TICKS = 5
_VALUE_AXIS = {
    "field": "value",
    "type": "quantitative",
    "title": None,
    "scale": {"zero": False},
    "axis": {"tickCount": 5},
}


class _SuiteQuery(BaseModel):
    lane: str | None = None
    metric: str = "score"
    runs: int = Field(30, ge=1, le=2000)
    page: int = Field(1, ge=1, le=1_000_000)
    # Selects the gate's decision on this commit instead of the trend.
    sha: str | None = Field(None, pattern="^[0-9a-f]{40}$")


def show_home(request: Request) -> Response:
    """Return the status of every suite of the app of `request`."""
    workspace, cache = get_workspace(request), request.app.state.view_cache
    statuses = suite_views.list_suite_statuses(workspace, cache, datetime.now(UTC))
    return render_page(request, "home.html", statuses=statuses)


def show_suite(request: Request) -> Response:
    """Return the status and the trend of the suite in the path of `request`."""
    workspace, cache = get_workspace(request), request.app.state.view_cache
    name, query = request.path_params["name"], parse_query(request, _SuiteQuery)
    if query.sha:
        decision = suite_views.check_commit(workspace, cache, name, query.sha)
        return render_page(request, "commit_gate.html", suite_name=name, decision=decision)
    status = suite_views.get_suite_status(workspace, cache, name, datetime.now(UTC))
    offset = (query.page - 1) * query.runs
    trend = suite_views.load_trend(
        workspace, status, query.lane, query.metric, limit=query.runs, offset=offset
    )
    return render_page(
        request,
        "suite.html",
        status=status,
        trend=trend,
        page_size=query.runs,
        trend_chart=trend and _build_trend_chart(trend),
        segment_chart=trend and _build_segment_chart(trend),
        format_metric_value=format_metric_value,
    )


def _list_plotted_points(trend: Trend) -> list[TrendPoint]:
    """Return the points of `trend` that have a value and were not voided, oldest first."""
    points = reversed(trend.points.items)
    return [point for point in points if point.value is not None and not point.run.void]


def _build_run_axis(points: list[TrendPoint]) -> Json:
    """Return an axis with one step for each of `points`. A time scale would collapse a burst."""
    dates = json.dumps([f"{point.run.started_at:%b %d}" for point in points])
    ticks = list(range(0, len(points), len(points) // _MAX_TICKS + 1))
    return {
        "field": "index",
        "type": "quantitative",
        "title": None,
        "scale": {"domain": [-1, len(points)], "nice": False, "zero": False},
        "axis": {"grid": False, "values": ticks, "labelExpr": f"{dates}[datum.value]"},
    }


def _build_trend_chart(trend: Trend) -> Json | None:
    """The line joins commits' runs, and breaks where the cases or the judge changed."""
    if not (points := _list_plotted_points(trend)):
        return None
    rows = [
        {
            "index": index,
            "value": point.value,
            "result": format_metric_value(trend.metric, point.value or 0),
            "commit": describe_version(point.run),
            "subject": point.commit.subject if point.commit else "",
            "author": point.commit.author if point.commit else "",
            "instrument": point.run.instrument,
            "joined": point.defect is None,
            "color": charts.BAD
            if point.run.alerts
            else charts.MUTED
            if point.defect
            else charts.ACCENT,
            "url": urls.build_run_url(point.run.id),
        }
        for index, point in enumerate(points)
    ]
    versions = [
        {"index": index + 0.5, "title": f"v{new.run.suite_version}"}
        for index, (old, new) in enumerate(pairwise(points))
        if old.run.suite_version != new.run.suite_version
    ]
    run_axis, start_times = _build_run_axis(points), [point.run.started_at for point in points]
    events = [
        {"index": bisect(start_times, event.at) - 0.5, "title": event.title}
        for event in trend.events
    ]
    rule = {"type": "rule", "strokeDash": [4, 3], "strokeWidth": 1.5}
    marker_encoding = {"x": run_axis, "tooltip": {"field": "title"}}
    layers: list[Json] = [
        {
            "data": {"values": markers},
            "mark": rule | {"color": color},
            "encoding": marker_encoding,
        }
        for markers, color in ((events, charts.WARN), (versions, charts.MUTED))
        if markers
    ]
    if versions:
        layers.append(
            {
                "data": {"values": versions},
                "mark": {"type": "text", "align": "right", "dx": -4, "y": 6},
                "encoding": {"x": run_axis, "text": {"field": "title"}},
            }
        )
    position = {"x": run_axis, "y": _VALUE_AXIS}
    line = {
        "transform": [{"filter": {"field": "joined", "equal": True}}],
        "mark": "line",
        "encoding": position | {"detail": {"field": "instrument"}},
    }
    dots = {
        "mark": {"type": "circle", "size": 55 if len(rows) <= 100 else 14, "opacity": 1},
        "encoding": position
        | {
            "color": {"field": "color", "type": "nominal", "scale": None},
            "href": {"field": "url"},
            "tooltip": [{"field": name} for name in ("result", "commit", "subject", "author")],
        },
    }
    return {"height": 240, "data": {"values": rows}, "layer": [*layers, line, dots]}


def _build_segment_chart(trend: Trend) -> Json | None:
    """It has the worst segments of the latest run, or is None if there are fewer than two."""
    points = _list_plotted_points(trend)
    points = [point for point in points if not point.defect] or points
    segments = points[-1].segments if points else {}
    latest = {name: value for name, value in segments.items() if value is not None}
    if len(latest) < 2:
        return None
    ranked = sorted(latest, key=latest.__getitem__, reverse=not trend.metric.higher_is_better)
    rows = [
        {
            "index": index,
            "segment": name,
            "value": round(value, 6),
            "instrument": point.run.instrument,
        }
        for index, point in enumerate(points)
        for name in ranked[:_MAX_SEGMENTS]
        if (value := point.segments.get(name)) is not None
    ]
    return {
        "height": 240,
        "data": {"values": rows},
        "mark": {"type": "line", "strokeWidth": 1.5, "point": len(points) <= 100},
        "encoding": {
            "x": _build_run_axis(points),
            "y": _VALUE_AXIS,
            "color": {
                "field": "segment",
                "title": None,
                "legend": {"columns": 3, "labelLimit": 90},
            },
            "detail": {"field": "instrument"},
            "tooltip": [{"field": "segment"}, {"field": "value", "format": ".3~r"}],
        },
    }
