"""Reduces a run's verdicts to its summary, and decides whether the run is complete."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import batched

from eval_pipeline.answer import NO_ANSWER_REASON
from eval_pipeline.stats.pass_counts import compute_mean_score
from eval_pipeline.store.database import Store
from eval_pipeline.store.draws import read_documents, read_generations
from eval_pipeline.store.records import NumberTotals, RunSummary, SegmentTotals, Verdict
from eval_pipeline.suite.metrics import COST_METRIC, Classifier

MAX_UNMEASURED_SHARE = 0.01
_MAX_CAUSES = 5
_MAX_CAUSE_LENGTH = 400
_VERDICTS_PER_QUERY = 200


def summarize_verdicts(
    verdicts: Iterable[Verdict], draws: Mapping[str, int], segments: Mapping[str, str]
) -> RunSummary:
    """Return the summary of `verdicts`. `draws` and `segments` are the plan, by case id.

    A planned draw with no verdict is unmeasured.
    """
    pass_counts, measured_counts = Counter[str](), Counter[str]()
    check_results: dict[str, list[bool]] = defaultdict(list)
    guards: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    causes: dict[str, Counter[str]] = defaultdict(Counter)
    unguarded, latencies = set[str](), list[float]()
    report_names, answered_names = set[str](), set[str]()
    totals = _TotalsBuilder(draws)
    for verdict in verdicts:
        totals.add(verdict)
        measured_counts[verdict.case_id] += verdict.outcome != "unmeasured"
        pass_counts[verdict.case_id] += verdict.outcome == "pass"
        causes[verdict.outcome][_truncate_cause(verdict.cause)] += 1
        if verdict.latency_s is not None:
            latencies.append(verdict.latency_s)
        for check in verdict.checks:
            if check.role == "report":
                report_names.add(check.name)
                continue
            if check.role == "score":
                if check.passed is not None:
                    check_results[check.name].append(check.passed)
                    if check.reason != NO_ANSWER_REASON:
                        answered_names.add(check.name)
                continue
            violating_cases = guards[check.role][check.name]
            if not check.passed:
                (unguarded if check.passed is None else violating_cases).add(verdict.case_id)
    # A Python check that returned only numbers has no pass rate, even if some draws had no answer.
    for name in report_names - answered_names:
        check_results.pop(name, None)
    rates = {
        case: pass_counts[case] / measured_counts[case] for case in draws if measured_counts[case]
    }
    gate_rates = (pass_counts[case] / draw_count for case, draw_count in draws.items())
    cases_by_segment: dict[str, list[str]] = defaultdict(list)
    for case in draws:
        cases_by_segment[segments[case]].append(case)
    return RunSummary(
        score=compute_mean_score(rates.values()),
        gate_score=compute_mean_score(gate_rates) or 0,
        cases=len(draws),
        unmeasured=len(draws) - len(rates),
        draws=sum(draws.values()),
        unmeasured_draws=sum(draws.values()) - measured_counts.total(),
        error_draws=causes["error"].total(),
        segments={
            name: compute_mean_score(rates[case] for case in cases if case in rates)
            for name, cases in sorted(cases_by_segment.items())
        },
        segment_cases={name: len(cases) for name, cases in sorted(cases_by_segment.items())},
        checks={name: compute_mean_score(results) or 0 for name, results in check_results.items()},
        guards={
            role: {name: sorted(cases) for name, cases in cases_by_name.items()}
            for role, cases_by_name in guards.items()
        },
        unguarded=sorted(unguarded),
        unmeasured_causes=dict(causes["unmeasured"].most_common(_MAX_CAUSES)),
        error_causes=dict(causes["error"].most_common(_MAX_CAUSES)),
        latency_p50_s=compute_percentile(latencies, 50),
        latency_p95_s=compute_percentile(latencies, 95),
        totals=totals.build(),
        classifier=totals.classifier,
    )


def sum_totals(verdicts: Iterable[Verdict], draws: Mapping[str, int]) -> dict[str, SegmentTotals]:
    """Return the totals of `verdicts` by segment. `draws` has the draw count of each case."""
    totals = _TotalsBuilder(draws)
    for verdict in verdicts:
        totals.add(verdict)
    return totals.build()


def iter_draw_values(verdict: Verdict) -> Iterator[tuple[str, float]]:
    """Yield the metric name and the value of each number that `verdict` measured."""
    if verdict.outcome != "unmeasured":
        yield "score", 100.0 * (verdict.outcome == "pass")
    for check in verdict.checks:
        if check.passed is not None:
            yield f"check:{check.name}", 100.0 * check.passed
        if check.value is not None:
            yield f"mean:{check.name}", check.value
    # Errors with a cost are included: an agent loop that never ends is the most expensive draw.
    if verdict.cost_usd or (verdict.cost_usd == 0 and verdict.outcome in ("pass", "fail")):
        yield COST_METRIC, verdict.cost_usd


def update_predictions(
    store: Store, classifier: Classifier | None, run_id: str, verdicts: Iterable[Verdict]
) -> Iterator[Verdict]:
    """Yield the `verdicts` of `run_id`, each with its prediction as `classifier` reads it.

    A missing or outdated prediction is read from the stored answer and case. If the answer was
    pruned, the verdict has none.
    """
    for chunk in batched(verdicts, _VERDICTS_PER_QUERY, strict=False):
        outdated = []
        for verdict in chunk:
            digest = verdict.prediction.classifier if verdict.prediction else None
            if digest != (classifier.digest if classifier else None):
                verdict.prediction = None
                outdated.append(verdict)
        if classifier and outdated:
            _predict_from_stored_answers(store, classifier, run_id, outdated)
        yield from chunk


def _predict_from_stored_answers(
    store: Store, classifier: Classifier, run_id: str, verdicts: list[Verdict]
) -> None:
    cases = read_documents(store, {verdict.case_digest for verdict in verdicts})
    generations = {
        (generation.case_id, generation.draw): generation
        for generation in read_generations(store, run_id, {each.case_id for each in verdicts})
    }
    for verdict in verdicts:
        generation = generations.get((verdict.case_id, verdict.draw))
        if generation or (generations and verdict.outcome == "unmeasured"):
            expected = cases[verdict.case_digest].get("expected")
            answer = generation.answer if generation and generation.error is None else None
            # The case may predate an edit that gave it a label.
            with suppress(ValueError):
                verdict.prediction = classifier.predict(
                    expected, answer, is_measured=bool(generation)
                )


class _TotalsBuilder:
    """Sums verdicts by segment, in any order. `draws` has the draw count of each case."""

    def __init__(self, draws: Mapping[str, int]) -> None:
        self._draws = draws
        self._segments: dict[str, _SegmentBuilder] = defaultdict(_SegmentBuilder)
        self.classifier: str | None = None

    def add(self, verdict: Verdict) -> None:
        self._segments[verdict.segment].add(verdict, self._draws[verdict.case_id])
        if verdict.prediction:
            self.classifier = verdict.prediction.classifier

    def build(self) -> dict[str, SegmentTotals]:
        return {name: builder.build() for name, builder in sorted(self._segments.items())}


class _SegmentBuilder:
    def __init__(self) -> None:
        self._draw_counts: dict[str, int] = {}
        # By metric name: the values of the cases with one draw, and of the others by case id.
        self._single_values: dict[str, list[float]] = defaultdict(list)
        self._repeated_values: dict[str, dict[str, list[float]]] = defaultdict(dict)
        self._checked_cases: dict[str, float] = defaultdict(float)
        self._report_names: set[str] = set()
        self._has_unknown_cost = False
        self._cells: dict[tuple[str, str | None], float] = defaultdict(float)
        self._unclassified: dict[str, float] = defaultdict(float)

    def add(self, verdict: Verdict, draw_count: int) -> None:
        case_id, weight = verdict.case_id, 1 / draw_count
        self._draw_counts[case_id] = draw_count
        for name, value in iter_draw_values(verdict):
            if draw_count == 1:
                self._single_values[name].append(value)
            else:
                self._repeated_values[name].setdefault(case_id, []).append(value)
        for check in verdict.checks:
            self._checked_cases[check.name] += weight
            if check.role == "report":
                self._report_names.add(check.name)
        self._has_unknown_cost |= verdict.cost_usd is None and verdict.outcome in ("pass", "fail")
        if prediction := verdict.prediction:
            if prediction.is_measured:
                self._cells[prediction.expected, prediction.predicted] += weight
            else:
                self._unclassified[prediction.expected] += weight

    def build(self) -> SegmentTotals:
        names = sorted({*self._single_values, *self._repeated_values})
        return SegmentTotals(
            cases=len(self._draw_counts),
            numbers={name: self._sum_number(name) for name in names},
            checked_cases=dict(self._checked_cases),
            report_names=sorted(self._report_names),
            has_unknown_cost=self._has_unknown_cost,
            confusion=[(*cell, count) for cell, count in self._cells.items()],
            unclassified=dict(self._unclassified),
        )

    def _sum_number(self, name: str) -> NumberTotals:
        means = list(self._single_values[name])
        weights = [1.0] * len(means)
        for case_id, values in self._repeated_values[name].items():
            means.append(math.fsum(values) / len(values))
            weights.append(len(values) / self._draw_counts[case_id])
        squares = [mean * mean for mean in means]
        total, sum_squares = math.sumprod(weights, means), math.sumprod(weights, squares)
        return NumberTotals(math.fsum(weights), total, sum_squares, min(means), max(means))


def is_complete(summary: RunSummary) -> bool:
    """Return whether the run of `summary` was not stopped and has enough measured draws."""
    is_measured = not has_too_many_unmeasured(summary.unmeasured_draws, summary.draws)
    return is_measured and summary.stop_reason is None


def has_too_many_unmeasured(unmeasured: int, total: int) -> bool:
    """Return whether `unmeasured` exceeds MAX_UNMEASURED_SHARE of `total`."""
    return unmeasured > MAX_UNMEASURED_SHARE * total


def compute_percentile(values: Sequence[float], rank: float) -> float | None:
    """Return the smallest of `values` that at least `rank` percent do not exceed, if any."""
    return sorted(values)[max(0, math.ceil(rank * len(values) / 100) - 1)] if values else None


def _truncate_cause(cause: str | None) -> str:
    return (cause or "").strip().partition("\n")[0][:_MAX_CAUSE_LENGTH]
