"""Detects a run's statistical alert conditions: `decide_merge` and `decide_tripwire`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf, sqrt
from typing import Literal, NamedTuple

from eval_pipeline.stats.estimators import DrawCounts, Flip, find_flipped_cases
from eval_pipeline.stats.pass_counts import (
    PassCountsByCase,
    RedrawFunction,
    SegmentByCase,
    filter_measured,
    group_by_segment,
    pool_pass_counts,
)
from eval_pipeline.stats.sequential_tests import (
    DropRecoveryTest,
    DropTest,
    ErrorRates,
    FloorTest,
    RecoveryTest,
    SequentialStep,
    SequentialTest,
    run_sequential_tests,
)

ScoreConditionKind = Literal["drop", "anchor", "floor", "segment"]
RecoveryStatus = Literal["below", "recovered", "undecided"]

TRAILING_RUNS = 10
# A case that lost more pass rate than this during a drop counts as broken.
_MIN_BROKEN_LOSS = 0.7
# Cases under this pass rate in its redraws represent a drop if they hold this share of it.
_MAX_BROKEN_RATE, _MIN_CONFIRMED_SHARE = 0.1, 0.25
# A false alarm rate for segments is divided among them.
_MERGE_ERROR_RATES = ErrorRates(false_alarm=0.0025, suspicion=0.07)
_MERGE_SEGMENT_ERROR_RATES = ErrorRates(false_alarm=0.0015, suspicion=0.015)
_ANCHOR_ERROR_RATES = ErrorRates(false_alarm=0.001, suspicion=0.02)
_TRIPWIRE_ERROR_RATES = ErrorRates(false_alarm=0.001, suspicion=0.04)
_TRIPWIRE_SEGMENT_ERROR_RATES = ErrorRates(false_alarm=0.004, suspicion=0.04)


class OpenDrop(NamedTuple):
    """A drop that has paged, and has neither recovered nor been accepted."""

    before: Sequence[PassCountsByCase]
    """The runs that it was a drop from, oldest first."""
    since: Sequence[PassCountsByCase]
    """The run that dropped and those after it, oldest first, without the run being decided."""
    points_lost: float = 0
    """Its confirmed size. Without it, the size is estimated from `since`, which is noisier."""
    case_rates: Mapping[str, tuple[float, float]] | None = None
    """Each flipped case's pass rates before and after it, as its redraws measured them."""


@dataclass(frozen=True)
class OpenScoreConditions:
    """Conditions that have paged. They are tested for recovery, and page only on a further drop."""

    overall: OpenDrop | None = None
    segments: Mapping[str, OpenDrop] = field(default_factory=dict)
    floor: bool = False


@dataclass(frozen=True)
class ScoreFinding:
    """A new drop or floor violation, overall or in `segment`."""

    condition: ScoreConditionKind
    segment: str | None
    confirmed: bool
    """False when the run was suspicious and its redraws could not be measured."""
    reference: float
    """The floor, or the earlier runs' score on the same cases."""
    level: float
    """The best estimate of the score now. It is never the stored score."""
    flipped: tuple[Flip, ...]
    """Strongest evidence first. It may be empty when the loss is spread thinly."""

    @property
    def drop(self) -> float:
        return self.reference - self.level


@dataclass(frozen=True)
class DetectionResult:
    """A run's new conditions, and the recovery status of the open ones."""

    findings: tuple[ScoreFinding, ...]
    """New conditions only: an open one that continues is not included."""
    overall: RecoveryStatus | None
    """The status of the open overall drop, if there is one; likewise `segments` and `floor`."""
    segments: Mapping[str, RecoveryStatus]
    floor: RecoveryStatus | None
    compared_cases: int
    """Cases with a history. With none, the run has no baseline and only the floor was tested."""
    redraws: int


def decide_merge(
    run: PassCountsByCase,
    history: Sequence[PassCountsByCase],
    redraw: RedrawFunction,
    *,
    segments: SegmentByCase | None = None,
    floor: float | None = None,
    alert_on_drop: float | None = None,
    anchor: Sequence[PassCountsByCase] = (),
    open_alerts: OpenScoreConditions | None = None,
    quarantined: Collection[str] = (),
) -> DetectionResult:
    """Return the statistical conditions of a merge `run`, calling `redraw` at most four times.

    `history` is the earlier runs, oldest first, of which the last ten count; start it at the last
    accepted drop. `anchor` is the runs of the last accepted level (the first ten, until another is
    accepted), against which small drops accumulate. `quarantined` cases count only towards `floor`.
    """
    plan = DetectionPlan(run, segments, open_alerts or OpenScoreConditions(), quarantined)
    trailing = plan.build_baseline(history[-TRAILING_RUNS:])
    configured = inf if alert_on_drop is None else alert_on_drop
    plan.add_test(
        "drop", DropTest(list(trailing), trailing, _MERGE_ERROR_RATES, configured_drop=configured)
    )
    plan.add_segment_tests(trailing, _MERGE_SEGMENT_ERROR_RATES, min_drop=0)
    if (
        anchor
        and not plan.open_conditions.overall
        and (anchored := plan.build_baseline(anchor)) != trailing
    ):
        plan.add_test("anchor", DropTest(list(anchored), anchored, _ANCHOR_ERROR_RATES))
    plan.add_floor_test(list(plan.run), trailing, floor)
    return plan.decide(trailing, redraw)


def decide_tripwire(
    run: PassCountsByCase,
    window: Sequence[PassCountsByCase],
    redraw: RedrawFunction,
    *,
    segments: SegmentByCase,
    min_segment_drop: float = 10,
    floor: float | None = None,
    open_alerts: OpenScoreConditions | None = None,
    quarantined: Collection[str] = (),
) -> DetectionResult:
    """Return the conditions of `run`, by segment and overall, against the rolling `window`.

    Cases absent from the window are excluded, from the floor too unless the window is empty.
    """
    plan = DetectionPlan(run, segments, open_alerts or OpenScoreConditions(), quarantined)
    baseline = plan.build_baseline(window)
    # A drop too small for its segment must not page through the total instead.
    min_drop = min_segment_drop / sqrt(max(1, len(plan.groups)))
    plan.add_test(
        "drop", DropTest(list(baseline), baseline, _TRIPWIRE_ERROR_RATES, min_drop=min_drop)
    )
    plan.add_segment_tests(baseline, _TRIPWIRE_SEGMENT_ERROR_RATES, min_drop=min_segment_drop)
    seen = [case for case in plan.run if not window or any(case in past for past in window)]
    plan.add_floor_test(seen, baseline, floor)
    return plan.decide(baseline, redraw)


class DetectionPlan:
    """Collects the sequential tests of one run, and turns their results into findings."""

    def __init__(
        self,
        run: PassCountsByCase,
        segments: SegmentByCase | None,
        open_conditions: OpenScoreConditions,
        quarantined: Collection[str],
    ) -> None:
        self.run, self.open_conditions = filter_measured(run), open_conditions
        excluded = set(quarantined)
        self._monitored_cases = [case for case in self.run if case not in excluded]
        self.groups = group_by_segment(self._monitored_cases, segments)
        self._alert_tests: dict[SequentialTest, tuple[ScoreConditionKind, str | None]] = {}
        self._floor_recovery: RecoveryTest | None = None

    def build_baseline(self, runs: Sequence[PassCountsByCase]) -> PassCountsByCase:
        """Return each case's history in `runs`. Under an open alert it starts at the drop."""
        overall = self.open_conditions.overall
        if overall:
            runs = overall.since[-TRAILING_RUNS:]
        pooled = pool_pass_counts(runs)
        for name, drop in self.open_conditions.segments.items():
            if not overall or len(drop.since) < len(overall.since):
                recent = drop.since[-TRAILING_RUNS:]
                cases = self.groups.get(name, [])
                for case in cases:
                    pooled.pop(case, None)
                pooled |= pool_pass_counts(_filter_cases(past, cases) for past in recent)
        return _filter_cases(pooled, self._monitored_cases)

    def add_test(
        self, condition: ScoreConditionKind, test: SequentialTest, segment: str | None = None
    ) -> None:
        """Report `condition` in `segment` if `test` confirms. A test without cases is skipped."""
        if test.cases:
            self._alert_tests[test] = (condition, segment)

    def add_segment_tests(
        self, baseline: PassCountsByCase, error_rates: ErrorRates, min_drop: float
    ) -> None:
        """Add a drop test against `baseline` for each segment, dividing the false alarm rate."""
        for name, members in self.groups.items():
            cases = [case for case in members if case in baseline]
            share = ErrorRates(error_rates.false_alarm / len(self.groups), error_rates.suspicion)
            self.add_test("segment", DropTest(cases, baseline, share, min_drop), name)

    def add_floor_test(
        self, cases: list[str], baseline: PassCountsByCase, floor: float | None
    ) -> None:
        """Add a test of `cases` against `floor`: for recovery if that condition is open."""
        if floor is None or not cases:
            return
        if self.open_conditions.floor:
            self._floor_recovery = RecoveryTest(cases, baseline, floor)
        else:
            self.add_test("floor", FloorTest(cases, baseline, floor))

    def decide(self, baseline: PassCountsByCase, redraw: RedrawFunction) -> DetectionResult:
        """Run all the tests, calling `redraw` as needed, and return their result."""
        overall = self.open_conditions.overall and _build_recovery_test(
            self.open_conditions.overall, self._monitored_cases
        )
        segments = {
            name: _build_recovery_test(drop, self.groups.get(name, []))
            for name, drop in self.open_conditions.segments.items()
        }
        recoveries = filter(None, [overall, self._floor_recovery, *segments.values()])
        draws = DrawCounts(self.run)
        steps = run_sequential_tests([*self._alert_tests, *recoveries], draws, redraw)

        def get_recovery_status(test: RecoveryTest | None) -> RecoveryStatus:
            if test is None:
                return "undecided"
            if steps[test] is SequentialStep.YES:
                return "recovered"
            estimate = test.build_estimator(draws).estimate()
            return "below" if test.is_clearly_below(estimate) else "undecided"

        findings = [
            _build_finding(test, *label, steps[test] is SequentialStep.YES, draws)
            for test, label in self._alert_tests.items()
            if steps[test] is not SequentialStep.NO
        ]
        if any(finding.condition == "drop" and finding.confirmed for finding in findings):
            findings = [finding for finding in findings if finding.condition != "anchor"]
        findings.sort(key=lambda finding: (finding.condition == "segment", -finding.drop))
        return DetectionResult(
            findings=tuple(findings),
            overall=get_recovery_status(overall) if self.open_conditions.overall else None,
            segments={name: get_recovery_status(test) for name, test in segments.items()},
            floor=get_recovery_status(self._floor_recovery) if self.open_conditions.floor else None,
            compared_cases=len(baseline),
            redraws=sum(
                count.draws for count in pool_pass_counts([draws.targeted, draws.census]).values()
            ),
        )


def _filter_cases(run: PassCountsByCase, cases: Sequence[str]) -> PassCountsByCase:
    return {case: run[case] for case in cases if case in run}


def _build_recovery_test(drop: OpenDrop, cases: Sequence[str]) -> RecoveryTest | None:
    """To recover, the score must regain half of `drop` and be within noise of its old level."""
    before = pool_pass_counts(_filter_cases(past, cases) for past in drop.before)
    since = pool_pass_counts(
        _filter_cases(past, list(before)) for past in drop.since[-TRAILING_RUNS:]
    )
    if not before:
        return None
    old = 100 * sum(count.rate for count in before.values()) / len(before)
    lost = 100 * sum(before[case].rate - count.rate for case, count in since.items()) / len(before)
    failed_cases = frozenset(
        case for case, count in since.items() if count.rate < before[case].rate
    )
    broken_cases = frozenset(
        case for case in failed_cases if before[case].rate - since[case].rate > _MIN_BROKEN_LOSS
    )
    level = old - max(drop.points_lost or lost, 0) / 2
    confirmed_cases = frozenset(
        case
        for case, (_, rate) in (drop.case_rates or {}).items()
        if case in before and rate < _MAX_BROKEN_RATE
    )
    # In a thinly spread drop, a few cases fail every redraw by chance.
    if 100 * len(confirmed_cases) < _MIN_CONFIRMED_SHARE * drop.points_lost * len(before):
        confirmed_cases = frozenset()
    return DropRecoveryTest(
        list(before),
        before,
        level,
        failed_cases | confirmed_cases,
        confirmed_cases or broken_cases,
        has_confirmed_cases=bool(confirmed_cases),
    )


def _build_finding(
    test: SequentialTest,
    condition: ScoreConditionKind,
    segment: str | None,
    confirmed: bool,
    draws: DrawCounts,
) -> ScoreFinding:
    estimate = test.build_estimator(draws).estimate()
    reference = test.floor if isinstance(test, FloorTest) else estimate.before
    flipped = find_flipped_cases(test.cases, test.history, draws)
    return ScoreFinding(condition, segment, confirmed, reference, estimate.now, flipped)
