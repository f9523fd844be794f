"""Detects drops in numeric metrics, and their recoveries, with redraws that all metrics share.

If a case is unchanged, its earlier and later draws are exchangeable. The test therefore permutes
the draws within each case, and assumes no distribution. A run's own draws only raise a suspicion;
the redraws alone confirm it, so a transient fault in one run is no drop.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import erfc, exp, inf, sqrt
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eval_pipeline.stats.pass_counts import NORMAL

type DrawMatrix = NDArray[np.float64]
"""A row of draws for each case, padded with NaN. Higher values are better."""
type Family = Literal["trailing", "anchor", "label", "label_anchor"]
type DropStatus = Literal["confirmed", "significant", "unconfirmed"]
"""Without its redraws, a drop is "significant" if the run's own draws establish it."""

REDRAW_TOTALS = (1, 3, 6)
"""Redraws of every case after each round, for each draw that it had in the run."""

# By family: the bounds on false alarms and on needless redraws, each divided among its metrics.
_ERROR_RATES: dict[Family, tuple[float, float]] = {
    "trailing": (0.004, 0.12),
    "anchor": (0.0005, 0.01),
    "label": (0.001, 0.02),
    "label_anchor": (0.0005, 0.005),
}
# By round: its share of the false alarm rate, and the p-value under which another round follows.
_ROUND_SHARES, _MAX_P_VALUES_TO_CONTINUE = (0.2, 0.2, 0.6), (0.15, 0.02, 0.0)
_MAX_SUSPICION = 0.05
# A baseline of fewer runs is noisy, so a run is redrawn on this many times weaker evidence.
_SHORT_BASELINE_RUNS, _SHORT_BASELINE_FACTOR = 3, 3
_MIN_DROP_SHARE = 0.005
_RECOVERY_Z, _STILL_BELOW_P_VALUE = 2.576, 0.01
# Redraws that cover a smaller share of the run's draws can neither confirm nor dismiss a drop.
_MIN_COMPLETION = 0.9
_MAX_NEWTON_STEPS = 60
# Draws on each commit after each paired round, for up to `_MAX_FOCUSED_CASES` cases.
_FOCUSED_TOTALS, _MAX_FOCUSED_CASES = (3, 6, 10), 100
_PAIRED_FALSE_ALARM_RATE, _MIN_EQUAL_P_VALUE = 0.001, 0.15


class MetricDraws(NamedTuple):
    """One metric's draws in the earlier runs, the run and its redraws, with the same rows."""

    baseline: DrawMatrix
    initial: DrawMatrix
    redraws: DrawMatrix


@dataclass(frozen=True, eq=False)
class MetricTest:
    """A test of `metric` against one baseline. `load_draws` includes all redraws so far."""

    metric: str
    family: Family
    load_draws: Callable[[], MetricDraws]
    scale: tuple[float, float] | None
    recovery_limit: float | None = None
    """If set, this tests for recovery: the drop that remains must be smaller than this."""


@dataclass(frozen=True)
class MetricDecision:
    """The tests that found a drop, and those that found a recovery."""

    drops: dict[MetricTest, DropStatus]
    recoveries: list[MetricTest]


class PairedSample:
    """The cases that have a draw in both `old` and `new`. A positive drop is a worse `new`."""

    def __init__(self, old: DrawMatrix, new: DrawMatrix) -> None:
        self.rows = np.flatnonzero((_count_draws(old) > 0) & (_count_draws(new) > 0))
        self._old, self._new = old[self.rows], new[self.rows]
        self.old_means, self.new_means = _average_draws(self._old), _average_draws(self._new)
        self.case_drops = self.old_means - self.new_means
        self.drop = float(self.case_drops.mean()) if len(self.rows) else 0.0

    @property
    def standard_error(self) -> float:
        """The standard error of `drop`, with the case as the unit."""
        return float(self.case_drops.std()) / sqrt(len(self.rows))

    def is_significant(self, alpha: float, scale: tuple[float, float] | None) -> bool:
        """Return True if the drop is significant at `alpha` and not negligible on `scale`.

        It must also exceed the scatter of offsetting changes: a commit that only moves cases up
        and down leaves some of many metrics lower by chance.
        """
        if self.drop <= 0 or self.drop < compute_min_drop(scale, float(self.old_means.mean())):
            return False
        gains = np.minimum(self.case_drops, 0)
        scatter = sqrt(2 * float(gains @ gains)) / len(self.rows)
        return self.drop > -NORMAL.inv_cdf(alpha) * scatter and self.p_value < alpha

    def list_moved_rows(self, limit: int) -> list[int]:
        """Return the fewest rows that account for the drop, largest first, up to `limit`."""
        order = np.argsort(-self.case_drops, kind="stable")
        total = self.case_drops.sum() * (1 - 1e-9)
        count = int(np.argmax(np.cumsum(self.case_drops[order]) >= total)) + 1
        return [int(row) for row in self.rows[order[: min(count, limit)]]]

    @cached_property
    def p_value(self) -> float:
        """The one-sided p-value of `drop` under permutation of each case's draws; 1 if small."""
        pooled = np.hstack([self._old, self._new])
        varies = np.fmax.reduce(pooled, axis=1, initial=-inf) > np.fmin.reduce(
            pooled, axis=1, initial=inf
        )
        pooled, new_counts = pooled[varies], _count_draws(self._new[varies])
        counts = _count_draws(pooled)
        weights = 1 / new_counts + 1 / (counts - new_counts)
        # A case's drop is the sum of these terms over its new draws.
        terms = (_average_draws(pooled)[:, None] - pooled) * weights[:, None]
        deviation = sqrt(float((np.nansum(terms**2, axis=1) / weights / (counts - 1)).sum()))
        total = float(self.case_drops[varies].sum())
        if not deviation or total <= deviation / 2:
            return 1.0
        return _compute_tail_probability(terms / deviation, new_counts, total / deviation)


def compute_min_drop(scale: tuple[float, float] | None, level: float) -> float:
    """Return the smallest drop that alerts: a share of `scale`, or without one of `level`."""
    return _MIN_DROP_SHARE * (scale[1] - scale[0] if scale else abs(level))


def decide_metrics(
    tests: Sequence[MetricTest],
    redraw: Callable[[int], object] | None,
    *,
    metric_counts: Counter[Family] | None = None,
) -> MetricDecision:
    """Return the drops and recoveries among `tests`.

    `redraw(n)` draws every case `n` more times for each draw that it had in the run. It is called
    once a round, for all tests together; None allows no redraws. `metric_counts` is the size of
    each family, for a caller that has left out metrics that did not fall.
    """
    sizes = metric_counts or Counter(test.family for test in tests if test.recovery_limit is None)

    def get_error_rates(test: MetricTest) -> list[float]:
        return [rate / sizes[test.family] for rate in _ERROR_RATES[test.family]]

    # The status that each undecided test has if its redraws cannot be measured.
    pending: dict[MetricTest, DropStatus | None] = {}
    for test in tests:
        draws = test.load_draws()
        sample = PairedSample(draws.baseline, draws.initial)
        if test.recovery_limit is not None:
            if len(sample.rows) and sample.drop < test.recovery_limit:
                pending[test] = None
            continue
        false_alarm, suspicion = get_error_rates(test)
        if draws.baseline.shape[1] < _SHORT_BASELINE_RUNS * draws.initial.shape[1]:
            suspicion *= _SHORT_BASELINE_FACTOR
        if sample.is_significant(min(_MAX_SUSPICION, suspicion), test.scale):
            is_established = sample.is_significant(false_alarm * _ROUND_SHARES[0], test.scale)
            pending[test] = "significant" if is_established else "unconfirmed"

    decision, drawn = MetricDecision({}, []), 0
    for index, total in enumerate(REDRAW_TOTALS):
        if not (pending and redraw):
            break
        redraw(total - drawn)
        drawn = total
        for test, fallback in list(pending.items()):
            draws = test.load_draws()
            sample = PairedSample(draws.baseline, draws.redraws)
            if not _is_complete(draws, total):
                if fallback:
                    decision.drops[test] = fallback
            elif test.recovery_limit is not None:
                is_recovered = _evaluate_recovery(test, sample, total == REDRAW_TOTALS[-1])
                if is_recovered is None:
                    continue
                decision.recoveries.extend([test] * is_recovered)
            elif sample.is_significant(get_error_rates(test)[0] * _ROUND_SHARES[index], test.scale):
                decision.drops[test] = "confirmed"
            elif sample.p_value < _MAX_P_VALUES_TO_CONTINUE[index]:
                continue
            del pending[test]
    decision.drops.update({test: status for test, status in pending.items() if status})
    return decision


def is_caused_by_commit(baseline: DrawMatrix, good: DrawMatrix, head: DrawMatrix) -> bool | None:
    """Return True if the last `good` commit, redrawn now, is still better than `head`.

    False means that it has fallen from `baseline` too. None means that it lacks draws.
    """
    total, gap = PairedSample(baseline, head), PairedSample(good, head)
    if len(gap.rows) < max(1, _MIN_COMPLETION * len(total.rows)):
        return None
    return gap.drop >= total.drop / 2 or gap.is_significant(_STILL_BELOW_P_VALUE / 2, None)


def decide_paired_drop(
    case_count: int, redraw: Callable[[int], PairedSample | None]
) -> bool | None:
    """Return whether a commit is worse than an earlier one on fresh draws of `case_count` cases.

    `redraw(n)` draws each case `n` more times on both commits, and returns all those draws, or
    None if it fell short. The result is None if draws are missing, or show neither.
    """
    drawn = 0
    for total in _FOCUSED_TOTALS if case_count <= _MAX_FOCUSED_CASES else REDRAW_TOTALS:
        sample, drawn = redraw(total - drawn), total
        if sample is None or len(sample.rows) < _MIN_COMPLETION * case_count:
            return None
        if sample.is_significant(_PAIRED_FALSE_ALARM_RATE, None):
            return True
        if sample.p_value >= _MIN_EQUAL_P_VALUE:
            return False
    return None


def _evaluate_recovery(test: MetricTest, sample: PairedSample, is_last_round: bool) -> bool | None:
    """Return whether the redraws in `sample` show a recovery, or None if more are needed."""
    assert test.recovery_limit is not None
    margin = test.recovery_limit - sample.drop
    if margin <= 0 or sample.is_significant(_STILL_BELOW_P_VALUE, test.scale):
        return False
    return True if is_last_round or margin > _RECOVERY_Z * sample.standard_error else None


def _is_complete(draws: MetricDraws, total: int) -> bool:
    """Return True if there are about `total` redraws for each initial draw with a baseline."""
    has_baseline = _count_draws(draws.baseline) > 0
    expected = total * _count_draws(draws.initial)[has_baseline]
    measured = np.minimum(_count_draws(draws.redraws)[has_baseline], expected)
    return bool(measured.sum() >= _MIN_COMPLETION * expected.sum())


def _compute_tail_probability(terms: DrawMatrix, sizes: NDArray[np.int_], total: float) -> float:
    """Return the chance that random subsets of `sizes` terms, one for each row, reach `total`.

    This is a saddlepoint approximation. Where a few cases dominate the sum, as with deterministic
    or heavy-tailed values, it rises to the Chernoff bound, which holds for any distribution.
    """
    log_subset_counts = _sum_subset_weights(terms, sizes, np.zeros(1))[0]
    tilt, low, high = total, 0.0, inf
    for _ in range(_MAX_NEWTON_STEPS):
        step = tilt / 1000
        tilts = tilt + step * np.array([-1, 0, 1])
        below, cumulants, above = _sum_subset_weights(terms, sizes, tilts) - log_subset_counts
        log_bound = float(cumulants.sum()) - tilt * total
        slope = float((above - below).sum()) / (2 * step) - total
        variances = np.maximum((above - 2 * cumulants + below) / step**2, 1e-15)
        variance = float(variances.sum())
        tilted_z = tilt * sqrt(variance)
        if slope**2 < 1e-3 * variance or abs(slope) * tilt < 1e-4:
            break
        low, high = (low, tilt) if slope > 0 else (tilt, high)
        tilt = min(tilt - slope / variance, 4 * tilt)
        if not low < tilt < high:
            tilt = (low + high) / 2
    if not 1 < tilted_z < 30:
        return exp(min(0.0, log_bound))
    normal_factor = exp(tilted_z**2 / 2) * erfc(tilted_z / sqrt(2)) / 2
    concentration = sqrt(float(variances @ variances)) / variance
    return exp(min(0.0, log_bound)) * min(1.0, normal_factor + concentration)


def _sum_subset_weights(
    terms: DrawMatrix, sizes: NDArray[np.int_], tilts: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return, by tilt and row, the log of the sum of exp(tilt * subset sum) over all subsets."""
    # Indexed by subset size, tilt and row.
    sums = np.full((int(sizes.max()) + 1, len(tilts), len(terms)), -inf)
    sums[0] = 0
    for column in terms.T:
        exponents = np.where(np.isnan(column), -inf, tilts[:, None] * column)
        sums[1:] = np.logaddexp(sums[1:], sums[:-1] + exponents)
    return sums[sizes, :, np.arange(len(terms))].T


def _count_draws(matrix: DrawMatrix) -> NDArray[np.int_]:
    return np.asarray(np.count_nonzero(~np.isnan(matrix), axis=1))


def _average_draws(matrix: DrawMatrix) -> NDArray[np.float64]:
    return np.asarray(np.nansum(matrix, axis=1) / _count_draws(matrix))
