"""The top of a run's or a comparison's page: figures, summary fields, tables and charts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from eval_pipeline.answer import Json
from eval_pipeline.formatting import strip_control_characters, to_single_line
from eval_pipeline.reporting.html.charts import ACCENT, BAD, GOOD, MUTED
from eval_pipeline.reporting.report import Report, SegmentRow, build_segment_table
from eval_pipeline.reporting.summary_fields import ReportTable, describe_version
from eval_pipeline.stats.pass_counts import compute_score
from eval_pipeline.store.records import Run

_MAX_CHARTED_SEGMENTS, _MAX_LISTED_SEGMENTS = 40, 500


@dataclass(frozen=True, slots=True)
class Overview:
    """A `report` with the values that the templates derive from it."""

    report: Report
    # None unless the run is complete.
    score: float | None
    segment_table: ReportTable | None
    segment_chart: Json | None
    uncharted_count: int


def build_overview(report: Report) -> Overview:
    """Return the overview of `report`."""
    table = build_segment_table(report, _MAX_LISTED_SEGMENTS)
    is_paired = report.compared is not None
    segments = [
        row for row in report.segments if table and (row.change if is_paired else row.cases)
    ]
    charted = segments[:_MAX_CHARTED_SEGMENTS]
    return Overview(
        report,
        compute_score(report.head.pass_counts) if report.head.run.status == "complete" else None,
        table,
        _build_segment_chart(charted, is_paired=is_paired) if charted else None,
        len(segments) - len(charted),
    )


def build_trend_chart(runs: Sequence[Run], thresholds: Mapping[str, float]) -> Json:
    """Return the Vega-Lite spec of the scores of `runs`, oldest first, and of `thresholds`."""
    commits = [describe_version(run) for run in runs]
    rows = [
        {"commit": commit, "score": run.score, "size": 130 if run is runs[-1] else 35}
        for commit, run in zip(commits, runs, strict=True)
    ]
    names_by_level: dict[float, list[str]] = {}
    for name, level in thresholds.items():
        names_by_level.setdefault(level, []).append(name)
    floors = [
        {"score": level, "name": f"{' and '.join(names)} {level:g}"}
        for level, names in names_by_level.items()
    ]
    levels = [run.score for run in runs if run.score is not None] + list(names_by_level)
    scale = {"domain": [max(0, min(levels) - 3), min(100, max(levels) + 3)]}
    y = {"field": "score", "type": "quantitative", "scale": scale, "title": "Score"}
    axis = {"labelAngle": -45 if len(runs) > 6 else 0, "labelOverlap": "greedy"}
    x = {"field": "commit", "scale": {"domain": commits}, "title": None, "axis": axis}
    floor_label = {"type": "text", "color": BAD, "align": "left", "x": 4, "dy": -7}
    point = {"type": "circle", "opacity": 1, "size": {"expr": "datum.size"}}
    return {
        "height": 220,
        "encoding": {"y": y | {"axis": {"tickCount": 5}}},
        "layer": [
            _build_layer(floors, {"type": "rule", "color": BAD, "strokeDash": [5, 4]}),
            _build_layer(floors, floor_label, text={"field": "name"}),
            _build_layer(rows, {"type": "line"}, x=x),
            _build_layer(rows, point, x=x),
        ],
    }


def _build_segment_chart(segments: Sequence[SegmentRow], *, is_paired: bool) -> Json:
    rows = []
    for index, segment in enumerate(segments):
        change = segment.change if is_paired else None
        low, high = change.interval if change else segment.interval
        color = (
            {"regressed": BAD, "improved": GOOD}.get(change.verdict, MUTED) if change else ACCENT
        )
        # The index prefix distinguishes two names that truncate to the same text.
        name = f"{index:03}{strip_control_characters(to_single_line(segment.name, 28))}"
        value = change.delta if change else segment.score
        rows.append({"name": name, "value": value, "low": low, "high": high, "color": color})
    axis = {
        "labelExpr": "slice(datum.label, 3)",
        "ticks": False,
        "domain": False,
        "labelPadding": 8,
    }
    x = {"type": "quantitative", "title": "Change in points" if is_paired else "Score"}
    shared = {
        "y": {"field": "name", "title": None, "axis": axis},
        "color": {"field": "color", "scale": None},
    }
    interval = {"x": x | {"field": "low"}, "x2": {"field": "high"}}
    point = {"type": "circle", "size": 70, "opacity": 1}
    zero = _build_layer([{"zero": 0}], {"type": "rule", "color": MUTED}, x=x | {"field": "zero"})
    return {
        "height": max(22 * len(rows), 60) if len(rows) <= 15 else 15 * len(rows),
        "layer": [
            *([zero] if is_paired else []),
            _build_layer(rows, {"type": "rule", "strokeWidth": 2}, **interval, **shared),
            _build_layer(rows, point, x=x | {"field": "value"}, **shared),
        ],
    }


def _build_layer(rows: Sequence[Json], mark: Json, **encoding: object) -> Json:
    return {"data": {"values": rows}, "mark": mark, "encoding": encoding}
