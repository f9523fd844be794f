"""An experiment's charts and tables for HTML, and its self-contained file."""

from collections import Counter
from itertools import chain, groupby, zip_longest
from typing import Any

from eval_pipeline.answer import Json
from eval_pipeline.formatting import to_single_line
from eval_pipeline.reporting.experiment_cases import (
    CASE_KINDS,
    list_case_entries,
    load_case_answers,
)
from eval_pipeline.reporting.experiments import (
    ExperimentOutput,
    VariantOutput,
    build_metric_table,
    build_variant_table,
    format_spend,
)
from eval_pipeline.reporting.html.charts import ACCENT, BAD, GOOD, MUTED, WARN
from eval_pipeline.reporting.html.rendering import render_offline_file
from eval_pipeline.store.database import Store

# The file holds at most this many answers, over all variants.
_MAX_FILE_ANSWERS = 600
_MAX_SEGMENT_ROWS = 40
_MAX_LABEL_LENGTH = 56
# Costs that differ by more than this factor get a logarithmic axis.
_LOG_SCALE_RATIO = 20
_CHART_HEIGHT = 260
_COLOR = {"field": "color", "type": "nominal", "scale": None}
_MARGIN_MARK = {"type": "rule", "color": WARN, "strokeDash": [4, 4]}


def build_summary_context(result: ExperimentOutput) -> dict[str, Any]:
    """Return the variables with which the macros in experiment_macros.html show `result`."""
    segments = _sort_segments(result)
    return {
        "result": result,
        "variant_table": build_variant_table(result),
        "metric_table": build_metric_table(result),
        "cost_chart": _build_cost_chart(result),
        "change_chart": _build_change_chart(result),
        "segments": segments[:_MAX_SEGMENT_ROWS] if len(segments) > 1 else [],
        "omitted_segment_count": max(0, len(segments) - _MAX_SEGMENT_ROWS),
        "spend": format_spend(result),
        "CASE_KINDS": CASE_KINDS,
    }


def render_experiment_file(store: Store, result: ExperimentOutput) -> str:
    """Return `result` as one HTML file. If not all cases fit, each kind gets an equal share."""
    entries = list_case_entries(store, result)
    groups = [list(group) for _, group in groupby(entries, lambda entry: entry.kind)]
    interleaved = list(filter(None, chain.from_iterable(zip_longest(*groups))))
    included = set(interleaved[: _MAX_FILE_ANSWERS // len(result.variants)])
    return render_offline_file(
        "experiment_file.html",
        cases=load_case_answers(store, result, [each for each in entries if each in included]),
        kind_counts=Counter(entry.kind for entry in entries),
        **build_summary_context(result),
    )


def _sort_segments(result: ExperimentOutput) -> list[str]:
    regressed = {name for variant in result.variants for name in variant.regressed_segments}
    names = {name for variant in result.variants for name in variant.segments}
    return sorted(names, key=lambda name: (name not in regressed, name))


def _build_point(result: ExperimentOutput, number: int, variant: VariantOutput) -> Json:
    color = MUTED if variant.name == result.baseline else ACCENT
    if variant.name == (result.winner or result.best):
        color = GOOD
    elif variant.verdict == "regressed":
        color = BAD
    low, high = variant.interval or (0, 0)
    return {
        "number": number,
        "variant": variant.name,
        "label": f"{number}. {to_single_line(variant.name, _MAX_LABEL_LENGTH)}",
        "score": variant.score,
        "cost": variant.cost_per_1000_cases_usd,
        "change": variant.delta,
        "low": low,
        "high": high,
        "color": color,
    }


def _list_points(result: ExperimentOutput) -> list[Json]:
    variants = enumerate(result.variants, 1)
    return [_build_point(result, number, x) for number, x in variants if x.score is not None]


def _build_cost_chart(result: ExperimentOutput) -> Json | None:
    """Return the score against the serving cost, or None if no variant has both."""
    if not (points := [point for point in _list_points(result) if point["cost"] is not None]):
        return None
    low, high = (select(point["cost"] for point in points) for select in (min, max))
    scale: Json = {"domain": [0, 1.1 * high or 1]}
    if low and high / low > _LOG_SCALE_RATIO:
        scale = {"type": "log", "domain": [low / 1.6, high * 1.6]}
    axis = {"format": "$,~r", "tickCount": 5, "labelOverlap": True, "grid": False}
    title = "Cost of serving 1,000 cases" + " (log scale)" * ("type" in scale)
    floors = [
        x.score - result.margin for x in result.variants if x.verdict == "baseline" and x.score
    ]
    scores = [*floors, *(point["score"] for point in points)]
    padding = max(2, (max(scores) - min(scores)) / 8)
    score_scale = {"domain": [max(0, min(scores) - padding), min(100, max(scores) + padding)]}
    encoding = {
        "x": {
            "field": "cost",
            "type": "quantitative",
            "title": title,
            "scale": scale,
            "axis": axis,
        },
        "y": {
            "field": "score",
            "type": "quantitative",
            "title": "Score",
            "scale": score_scale,
            "axis": {"tickCount": 5},
        },
    }
    tooltip = [
        {"field": "variant"},
        {"field": "score", "format": ".1f"},
        {"field": "cost", "format": "$,.2f"},
    ]
    return {
        "height": _CHART_HEIGHT,
        "data": {"values": points},
        "layer": [
            {
                "data": {"values": [{"score": floor} for floor in floors if floor > 0]},
                "mark": _MARGIN_MARK,
                "encoding": {"y": encoding["y"]},
            },
            {
                "mark": {"type": "circle", "size": 400, "opacity": 1, "stroke": "var(--surface)"},
                "encoding": encoding | {"color": _COLOR, "tooltip": tooltip},
            },
            {
                "mark": {
                    "type": "text",
                    "color": "var(--surface)",
                    "fontWeight": 700,
                    "baseline": "middle",
                },
                "encoding": encoding | {"text": {"field": "number"}, "tooltip": tooltip},
            },
        ],
    }


def _build_change_chart(result: ExperimentOutput) -> Json | None:
    """Return each variant's change with its interval, or None if nothing was compared."""
    if not any(variant.interval for variant in result.variants):
        return None
    points = _list_points(result)
    y_axis = {"title": None, "labels": False, "ticks": False, "domain": False, "grid": True}
    y = {"field": "number", "type": "ordinal", "axis": y_axis}
    x = {
        "type": "quantitative",
        "title": "Change in points",
        "axis": {"tickCount": 5, "grid": False},
    }
    return {
        "height": max(_CHART_HEIGHT, 40 * len(points)),
        "data": {"values": points},
        "layer": [
            {
                "data": {"values": [{"change": -result.margin}]},
                "mark": _MARGIN_MARK,
                "encoding": {"x": x | {"field": "change"}},
            },
            {
                "mark": {"type": "rule", "strokeWidth": 2},
                "encoding": {
                    "y": y,
                    "x": x | {"field": "low"},
                    "x2": {"field": "high"},
                    "color": _COLOR,
                },
            },
            {
                "mark": {"type": "circle", "size": 80, "opacity": 1},
                "encoding": {"y": y, "x": x | {"field": "change"}, "color": _COLOR},
            },
            # Above the intervals, since an axis would have to cut long names.
            {
                "mark": {"type": "text", "align": "left", "x": 4, "dy": -14, "fontSize": 12},
                "encoding": {"y": y, "text": {"field": "label"}},
            },
        ],
    }
