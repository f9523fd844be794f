"""The output models and terminal text of `evals pairwise`."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from pydantic import AliasPath, Field

from eval_pipeline.analysis.preferences import AnswerPair, Preferences, count_pair_preferences
from eval_pipeline.answer import Json
from eval_pipeline.formatting import format_count, format_usd, to_single_line
from eval_pipeline.reporting.judge_reports import (
    MAX_SEGMENTS_SHOWN,
    Bounds,
    OrderEffectsOutput,
    build_order_fields,
    format_estimate,
    format_order_effects,
)
from eval_pipeline.reporting.models import OutputModel
from eval_pipeline.reporting.summary_fields import VERDICTS, format_points
from eval_pipeline.reporting.terminal import format_labelled_table

_OUTCOME_TITLES = {
    "base": "The base was preferred",
    "head": "The head was preferred",
    None: "Unmeasured",
}


class WinRateOutput(OrderEffectsOutput):
    """The head's wins against the base over a set of cases."""

    cases: int
    win_rate: float | None
    interval: Bounds | None
    head_wins: int
    base_wins: int
    ties: int
    unmeasured: int


class PairwiseSideOutput(OutputModel):
    """The run that one side's answers come from."""

    sha: str
    run_id: str


class OrderChoicesOutput(OutputModel):
    """The side that the judge chose in each order; None where it gave no verdict."""

    base_first: str | None
    head_first: str | None


class AnswerPairOutput(OutputModel):
    """One case, with both answers truncated."""

    id: str
    segment: str
    input: str
    base: str
    head: str
    orders: OrderChoicesOutput
    unjudged: str | None
    reasons: list[str]
    outcome: str | None = Field(validation_alias=AliasPath("orders", "outcome"))


class PairwiseOutput(WinRateOutput):
    """`evals pairwise --json`."""

    base: PairwiseSideOutput
    head: PairwiseSideOutput
    status: str
    verdict: str | None
    not_judged: dict[str, int]
    left_out: int
    cost_usd: float | None
    judge_models: list[str]
    segments: dict[str, WinRateOutput]
    pairs: list[AnswerPairOutput]


def build_pairwise_output(preferences: Preferences) -> PairwiseOutput:
    """Return the output model of `preferences`. An incomplete comparison has no verdict."""
    pairs, pairs_by_segment = preferences.pairs, defaultdict(list)
    for pair in pairs:
        pairs_by_segment[pair.segment].append(pair)
    return PairwiseOutput(
        base=PairwiseSideOutput(sha=preferences.base.sha, run_id=preferences.base.id),
        head=PairwiseSideOutput(sha=preferences.head.sha, run_id=preferences.head.id),
        status="complete" if preferences.complete else "incomplete",
        verdict=count_pair_preferences(pairs).verdict if preferences.complete else None,
        not_judged=Counter(pair.unjudged for pair in pairs if pair.unjudged),
        left_out=preferences.left_out,
        cost_usd=preferences.cost_usd,
        judge_models=preferences.judge_models,
        segments={
            name: WinRateOutput(**_build_win_rate_fields(segment_pairs))
            for name, segment_pairs in sorted(pairs_by_segment.items())
        },
        pairs=[AnswerPairOutput.model_validate(pair) for pair in pairs],
        **_build_win_rate_fields(pairs),
    )


def format_pairwise(report: PairwiseOutput, max_pairs: int) -> Iterator[str]:
    """Yield the lines of `report`, with at most `max_pairs` cases for each outcome."""
    verdict = VERDICTS[report.verdict] if report.verdict else "incomplete"
    yield f"{report.head.sha[:7]} against {report.base.sha[:7]}: {verdict}"
    yield (
        f"Win rate {_format_win_rate(report)} on {format_count(report.cases, 'case')}: the head "
        f"won {report.head_wins}, the base {report.base_wins}, {report.ties} tied, "
        f"{report.unmeasured} unmeasured"
    )
    yield from format_order_effects(report)
    for reason, case_count in report.not_judged.items():
        yield f"Not shown to the judge, for {reason}: {case_count}"
    if report.left_out:
        yield f"Excluded, because a run lacks them or they were edited: {report.left_out}"
    yield f"Cost {format_usd(report.cost_usd)}"
    segments = sorted(report.segments.items(), key=lambda item: item[1].win_rate or 0)
    if len(segments) > 1:
        yield from format_labelled_table(
            ["Segment, worst first", "Win rate", "Head", "Base", "Ties", "Unmeasured"],
            (_format_segment_row(*segment) for segment in segments[:MAX_SEGMENTS_SHOWN]),
        )
    for outcome, title in _OUTCOME_TITLES.items():
        pairs = [pair for pair in report.pairs if pair.outcome == outcome]
        if pairs and max_pairs:
            yield f"\n{title} ({min(max_pairs, len(pairs))} of {len(pairs)})"
        for pair in pairs[:max_pairs]:
            yield f"  {pair.id}  {to_single_line(pair.input, 100)}"
            yield f"    base: {to_single_line(pair.base, 160)}"
            yield f"    head: {to_single_line(pair.head, 160)}"
            reason = pair.unjudged or " | ".join(dict.fromkeys(pair.reasons))
            yield f"    why:  {to_single_line(reason)}"


def _build_win_rate_fields(pairs: list[AnswerPair]) -> Json:
    counts = count_pair_preferences(pairs)
    return {
        "cases": len(pairs),
        "win_rate": counts.win_rate,
        "interval": counts.win_rate_interval if counts.measured else None,
        "head_wins": counts.head_wins,
        "base_wins": counts.base_wins,
        "ties": counts.ties,
        "unmeasured": counts.unmeasured,
        **build_order_fields(count_pair_preferences(pairs, judged_only=True)),
    }


def _format_segment_row(name: str, row: WinRateOutput) -> list[str]:
    counts = (row.head_wins, row.base_wins, row.ties, row.unmeasured)
    return [name, _format_win_rate(row), *map(str, counts)]


def _format_win_rate(row: WinRateOutput) -> str:
    return format_estimate(row.win_rate, row.interval, 1) or format_points(row.win_rate)
