"""Selects the good run that a drop is measured from, and reproduces the drop in fresh draws."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Literal, NamedTuple

from eval_pipeline.analysis.eligibility import Use, filter_usable, has_same_conditions
from eval_pipeline.analysis.metrics import load_pass_counts
from eval_pipeline.diagnosis.sampler import (
    Sample,
    Sampler,
    SampleUnavailableError,
    load_unchanged_sample,
)
from eval_pipeline.errors import CouldNotMeasure
from eval_pipeline.stats.estimators import SIGNIFICANCE_LEVEL, compute_paired_p_value
from eval_pipeline.stats.incident_redraws import find_paired_drops
from eval_pipeline.stats.pass_counts import PassCount, PassCountsByCase, pool_pass_counts
from eval_pipeline.store.alerts import Condition
from eval_pipeline.store.database import Store
from eval_pipeline.store.records import Run
from eval_pipeline.store.runs import find_runs
from eval_pipeline.suite.lanes import LANES
from eval_pipeline.suite.loading import Suite

_DROP_ALERT_KINDS = ("drop", "anchor", "segment", "floor", "unconfirmed")
_MAX_CANDIDATE_RUNS, _MAX_POOLED_RUNS = 15, 5
# Strict, because the best of many runs is better by chance.
_BETTER_RUN_P_VALUE = 0.001
WEAK_P_VALUE = 0.05
_DRAWS_PER_FAILING_CASE, _DRAWS_PER_CASE = 4, 2
_DRAWS_PER_FLIPPED_CASE = 8
# With a smaller share of its loss in fresh draws, an incident's drop has ended.
_MIN_REPEATED_SHARE = 0.2
# With this share, the incident's own evidence makes a further significance test unnecessary.
_MIN_REPRODUCED_SHARE = 0.5


@dataclass(frozen=True)
class RegressionRange:
    """The good run that a drop is measured from."""

    good: Sample
    # The good run pooled with those just before it under the same conditions.
    before: dict[str, PassCount]


class Reproduction(NamedTuple):
    """Fresh draws of the bad commit, if any were needed, and whether they repeat its drop."""

    sample: Sample | None
    status: Literal["reproduced", "partial", "absent"]
    # For a drop that is not reproduced.
    reason: str = ""


def has_drop_alert(run: Run) -> bool:
    """Return True if `run` has an alert about its score."""
    return any(alert.get("kind") in _DROP_ALERT_KINDS for alert in run.alerts or ())


def compute_cases_lost(earlier: PassCountsByCase, later: PassCountsByCase) -> float:
    """Return the summed drop in pass rate: a case that went from 1 to 0 counts 1."""
    return sum(earlier[case].rate - later[case].rate for case in earlier if case in later)


def reproduce_drop(
    sampler: Sampler, regression: RegressionRange, bad: Sample, open_drop: Condition | None
) -> Reproduction:
    """Return whether fresh draws of the commit of `bad` fall short of `regression`.

    `open_drop` is the incident's condition that `bad` shows, if there is one.
    """
    if open_drop and (found := _redraw_incident_cases(sampler, regression, bad, open_drop)):
        sample, share = found
        if share >= _MIN_REPRODUCED_SHARE or (
            share >= _MIN_REPEATED_SHARE and _has_drop(regression, sample)
        ):
            return Reproduction(sample, "reproduced")
        if share >= _MIN_REPEATED_SHARE:
            reason = f"fresh draws reproduce only {share:.0%} of the incident's drop"
            return Reproduction(sample, "partial", reason)
        reason = "the incident's drop has ended: its cases pass again in fresh draws"
        return Reproduction(sample, "absent", reason)
    current = _redraw_failing_cases(sampler, regression, bad)
    if current and _has_drop(regression, current):
        return Reproduction(current, "reproduced")
    if paired := _redraw_both_commits(sampler, regression, bad):
        return Reproduction(paired, "reproduced")
    was_low = compute_paired_p_value(regression.before, bad.pass_counts) < SIGNIFICANCE_LEVEL
    reason = "the run was low, but " * was_low + "fresh draws are within noise of the good run"
    return Reproduction(current, "absent", reason)


def find_regression_range(
    suite: Suite, store: Store, bad: Sample, earlier: list[Run], open_drop: Condition | None
) -> RegressionRange:
    """Select the good run of `open_drop` if it is among `earlier`.

    Otherwise select the newest run significantly above `bad`, or else one without an alert.
    """
    run_ids = [run.id for run in earlier]
    good_id = open_drop.good_run if open_drop else None
    if good_id in run_ids:
        earlier = earlier[run_ids.index(good_id) :]
    digests = {ref.id: ref.digest for ref in suite.get_dataset(LANES[bad.run.lane]).refs}
    samples = (
        load_unchanged_sample(store, run, digests) for run in earlier[: 4 * _MAX_CANDIDATE_RUNS]
    )
    covering = (
        s
        for s in samples
        if 2 * len(s.pass_counts.keys() & bad.pass_counts) >= len(bad.pass_counts)
    )
    usable = list(islice(covering, _MAX_CANDIDATE_RUNS))
    if not usable:
        raise CouldNotMeasure(
            f"no earlier run measured the cases of {bad.run.id} as they are now. Score a good "
            f"commit with: evals run {suite.relative_path} --lane {bad.run.lane} --sha SHA"
        )
    better = [s for s in usable if s.run.id == good_id] or [
        s
        for s in usable
        if compute_paired_p_value(s.pass_counts, bad.pass_counts) < _BETTER_RUN_P_VALUE
    ]
    good = (better or [sample for sample in usable if not has_drop_alert(sample.run)] or usable)[0]
    poolable = takewhile(
        lambda sample: has_same_conditions(good.run, sample.run) and not has_drop_alert(sample.run),
        usable[usable.index(good) + 1 :][: _MAX_POOLED_RUNS - 1],
    )
    pooled = [good, *poolable]
    if open_drop and good.run.id == good_id:
        # The incident's baseline spans commits, and its redraws of the good commit are unselected.
        baseline = [s for s in usable if s.run.id in open_drop.before and not has_drop_alert(s.run)]
        pooled = list({sample.run.id: sample for sample in (*pooled, *baseline)}.values())
        if open_drop.cause == "commit":
            pooled += _load_good_redraws(store, good.run, open_drop, digests)
    return RegressionRange(good, pool_pass_counts(sample.pass_counts for sample in pooled))


def _load_good_redraws(
    store: Store, good: Run, open_drop: Condition, digests: dict[str, str]
) -> list[Sample]:
    """Return the redraws of `good`'s commit that the runs of `open_drop` made."""
    redraws = find_runs(
        store, parent_id=open_drop.since, purpose="redraw", sha=good.sha, status="complete"
    )
    return [
        load_unchanged_sample(store, run, digests)
        for run in filter_usable(redraws, Use.RECOVERY_DETECTION)
        if has_same_conditions(good, run)
    ]


def _redraw_incident_cases(
    sampler: Sampler, regression: RegressionRange, bad: Sample, open_drop: Condition
) -> tuple[Sample, float] | None:
    """Return fresh draws of the cases of `open_drop`, and the share of its loss that they repeat.

    A thinly spread drop has all its cases drawn. The result is None if no case is comparable.
    """
    before, rates = regression.before, open_drop.case_rates
    if rates:
        draws = {case: _DRAWS_PER_FLIPPED_CASE for case in rates if case in before}
        loss = sum(rates[case][0] - rates[case][1] for case in draws)
    else:
        segments = load_pass_counts(sampler.store, bad.run.id)[1]
        cases = (c for c in bad.pass_counts if open_drop.subject in (None, segments[c]))
        draws = {case: _DRAWS_PER_CASE for case in cases if case in before}
        loss = open_drop.points_lost * len(draws) / 100
    if loss <= 0:
        return None
    current = sampler.draw(bad.run.sha, draws)
    return current, compute_cases_lost(before, current.pass_counts) / loss


def _redraw_both_commits(
    sampler: Sampler, regression: RegressionRange, bad: Sample
) -> Sample | None:
    """Return fresh draws of the broken cases if redrawing both commits confirms a drop."""
    good = regression.good.run
    if good.system == bad.run.system:
        return None

    def redraw_commits(draws: Mapping[str, int]) -> tuple[PassCountsByCase, PassCountsByCase]:
        try:
            base = sampler.draw(good.sha, draws)
        except SampleUnavailableError:
            return {}, {}
        return base.pass_counts, sampler.draw(bad.run.sha, draws).pass_counts

    findings = find_paired_drops(bad.pass_counts, [regression.before], redraw_commits, {}) or []
    cases = [flip.case_id for finding in findings for flip in finding.flipped]
    if not cases:
        return None
    current = sampler.draw(bad.run.sha, dict.fromkeys(cases, _DRAWS_PER_FLIPPED_CASE))
    return current if compute_cases_lost(regression.before, current.pass_counts) > 0 else None


def _redraw_failing_cases(
    sampler: Sampler, regression: RegressionRange, bad: Sample
) -> Sample | None:
    """Return fresh draws of the failing cases, or of all cases if the drop may be spread thinly.

    Cases selected for having flipped would favour the good run and regress to the mean. These are
    selected by the bad run alone, whose draws are then discarded, so neither side is biased.
    """
    paired = [case for case in bad.pass_counts if case in regression.before]
    failing = [case for case in paired if bad.pass_counts[case].rate < 1]
    if not failing:
        return None
    current = sampler.draw(bad.run.sha, dict.fromkeys(failing, _DRAWS_PER_FAILING_CASE))
    p_value = min(
        compute_paired_p_value(regression.before, each.pass_counts) for each in (bad, current)
    )
    if _has_drop(regression, current) or p_value >= WEAK_P_VALUE:
        return current
    return sampler.draw(bad.run.sha, dict.fromkeys(paired, _DRAWS_PER_CASE))


def _has_drop(regression: RegressionRange, current: Sample) -> bool:
    before, now = regression.before, current.pass_counts
    return (
        compute_paired_p_value(before, now) < SIGNIFICANCE_LEVEL
        and compute_cases_lost(before, now) > 0
    )
