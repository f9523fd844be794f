"""Estimates and tests a drop in pass rates, from a run, its redraws and the cases' history.

The exact tests need no estimate of any pass rate. Under the null hypothesis a case's passes fall at
random among its earlier and later draws; a drop leaves more of them in the earlier draws.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from math import copysign, exp, inf, lgamma, sqrt
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eval_pipeline.stats.pass_counts import NO_DRAWS, NORMAL, PassCount, PassCountsByCase

# Above this variance the sum is close to normal, and convolving would be slow.
_MAX_EXACT_VARIANCE = 60
# The variance, in cases squared, that a history of one draw per case may hide. With it, five
# broken cases and no other flip are just significant; by chance, under 0.5% of runs have that.
_HIDDEN_VARIANCE = 3.0
_MAX_CERTAIN_LOSS_P_VALUE = 0.0005
SIGNIFICANCE_LEVEL = 0.005
"""The p-value below which a diagnosis treats a difference as real."""

Surprises = Literal["failures", "passes"]


class ContingencyTable(NamedTuple):
    """One case's earlier and later draws."""

    earlier: PassCount
    later: PassCount
    impossible: int = -1
    """A count of earlier passes with which the case would not have been drawn again."""


class _Distribution(NamedTuple):
    """The distribution of a case's earlier passes, given its total."""

    lowest: int
    probabilities: NDArray[np.float64]
    mean: float
    variance: float


def compute_drop_p_value(tables: Iterable[ContingencyTable]) -> float:
    """Return the one-sided mid-p value of the exact Mantel-Haenszel test on `tables`."""
    distributions = [
        (table, _compute_distribution(table), count) for table, count in Counter(tables).items()
    ]
    variance = sum(count * distribution.variance for _, distribution, count in distributions)
    if variance > _MAX_EXACT_VARIANCE:
        excess = sum(
            count * (table.earlier.passes - distribution.mean)
            for table, distribution, count in distributions
        )
        return NORMAL.cdf(-excess / sqrt(variance))
    return _compute_upper_tail(
        sum(
            count * (table.earlier.passes - distribution.lowest)
            for table, distribution, count in distributions
        ),
        [
            distribution.probabilities
            for _, distribution, count in distributions
            if distribution.variance
            for _ in range(count)
        ],
    )


def compute_paired_p_value(earlier: PassCountsByCase, later: PassCountsByCase) -> float:
    """Return the p-value for a drop from `earlier` to `later`, over the cases in both."""
    return compute_drop_p_value(
        ContingencyTable(earlier[case], later[case]) for case in earlier if case in later
    )


def compute_surprise_p_value(tables: Iterable[ContingencyTable]) -> float:
    """Return the p-value for the number of `tables` that always passed earlier and now fail.

    Flaky cases add no variance here, so this detects a few broken cases that the total hides.
    """
    observed, expected, variance = 0, 0.0, 0.0
    for table, count in Counter(tables).items():
        distribution = _compute_distribution(table)
        if distribution.lowest + len(distribution.probabilities) - 1 == table.earlier.draws:
            probability = float(distribution.probabilities[-1])
            observed += count * (table.earlier.passes == table.earlier.draws)
            expected += count * probability
            variance += count * probability * (1 - probability)
    return NORMAL.cdf((expected - observed) / sqrt(variance)) if variance else 0.5


@dataclass
class DrawCounts:
    """Every draw of the commit under test."""

    first: PassCountsByCase
    targeted: PassCountsByCase = field(default_factory=dict)
    """Redraws of cases that were picked for being flaky or surprising."""
    census: PassCountsByCase = field(default_factory=dict)
    """Redraws of whole sets of cases, whatever their first draws were."""

    def get_total(self, case: str) -> PassCount:
        """Return the initial draws and all redraws of `case`, summed."""
        redraws = [run[case] for run in (self.targeted, self.census) if case in run]
        return _sum_counts(self.first[case], *redraws) if redraws else self.first[case]


class ScoreEstimate(NamedTuple):
    """Mean pass rates in points, and their variances in points squared."""

    before: float
    now: float
    before_variance: float
    now_variance: float
    hidden_variance: float

    @property
    def drop(self) -> float:
        return round(self.before - self.now, 9)

    @property
    def drop_z(self) -> float:
        return _compute_z(self.drop, self.before_variance + self.now_variance)

    @property
    def conservative_drop_z(self) -> float:
        """As `drop_z`, allowing for flakiness that a short history has not shown yet."""
        return _compute_z(
            self.drop, self.before_variance + self.now_variance + self.hidden_variance
        )

    def compute_z_below(self, floor: float) -> float:
        """Return by how many standard errors the current score is below `floor`."""
        return _compute_z(round(floor - self.now, 9), self.now_variance)


class _CaseRecord(NamedTuple):
    """The counts of one case. Many cases have equal records, so each record is computed once."""

    history: PassCount
    first: PassCount
    targeted: PassCount
    census: PassCount
    assumed_flaky: bool

    @property
    def steady(self) -> bool:
        passes, draws = self.history
        return draws > 0 and passes in (0, draws) and not self.assumed_flaky

    @property
    def uncertain(self) -> bool:
        """Whether the case is flaky, surprising, new or assumed flaky."""
        return not self.steady or self.first.rate != self.history.rate

    def estimate_rate(self, must_repeat: Surprises | None) -> tuple[float, float, int]:
        """Return the current pass rate, the variance of one draw, and the rate's draw count."""
        if not self.steady:
            fresh = _sum_counts(self.targeted, self.census)
            sample = fresh if fresh.draws else self.first
            return (
                sample.rate,
                _estimate_draw_variance(_sum_counts(self.history, self.first, fresh)),
                sample.draws,
            )
        if self.census.draws:
            return self.census.rate, _estimate_draw_variance(self.census), self.census.draws
        if not self.uncertain:
            return self.first.rate, 0.0, self.first.draws
        surprise = abs(self.first.rate - self.history.rate)
        # A surprise is noise, except as far as its redraws repeat it.
        repeated = abs(self.targeted.rate - self.history.rate) if self.targeted.draws else 0
        rate = self.first.rate
        if must_repeat == ("failures" if self.history.passes else "passes"):
            rate = self.history.rate + repeated * (rate - self.history.rate)
        return rate, surprise * (1 - repeated), self.first.draws


class DropEstimator:
    """Estimates and p-values for `cases`, from their `history` and the current `draws`."""

    def __init__(
        self,
        cases: Iterable[str],
        history: PassCountsByCase,
        draws: DrawCounts,
        assumed_flaky: Collection[str] = (),
    ) -> None:
        """`assumed_flaky` cases are treated as flaky, however steady their history."""
        self._records = {
            case: _CaseRecord(
                history.get(case, NO_DRAWS),
                draws.first[case],
                draws.targeted.get(case, NO_DRAWS),
                draws.census.get(case, NO_DRAWS),
                case in assumed_flaky,
            )
            for case in cases
        }
        self._counts = Counter(self._records.values())

    def list_uncertain_cases(self) -> list[str]:
        """Return the cases that a targeted round redraws."""
        uncertain = {record for record in self._counts if record.uncertain}
        return [case for case, record in self._records.items() if record in uncertain]

    def estimate(self, must_repeat: Surprises | None = None) -> ScoreEstimate:
        """Return the score before and now, without the selection bias of targeted redraws.

        A steady case is redrawn only if it surprises, so only its first draws are a fair sample.
        Surprises of the kind `must_repeat` count only as far as the redraws repeat them. That is
        biased towards no change, so a change that remains is not transient.
        """
        before = now = before_variance = now_variance = history_draws = 0.0
        for record, count in self._counts.items():
            rate, noise, draws = record.estimate_rate(must_repeat)
            now += count * rate
            now_variance += count * noise / draws
            if past := record.history.draws:
                before += count * record.history.rate
                before_variance += (
                    count * (_estimate_draw_variance(record.history) if past > 1 else noise) / past
                )
                history_draws += count * past
        cases = len(self._records)
        points = 100 / cases
        inverse_history_length = cases / max(history_draws, 1)
        # The variance is itself a count of flips, and too low just when the drop looks too large.
        before_variance += inverse_history_length * sqrt(before_variance + now_variance)
        hidden = inverse_history_length * _HIDDEN_VARIANCE
        variances = (variance * points**2 for variance in (before_variance, now_variance, hidden))
        return ScoreEstimate(before * points, now * points, *variances)

    def get_initial_counts(self, cases: Iterable[str]) -> list[PassCount]:
        """Return the run's own draws of each of `cases`."""
        return [self._records[case].first for case in cases]

    def get_redraw_counts(self, cases: Iterable[str]) -> list[PassCount]:
        """Return the targeted redraws of each of `cases` that has any."""
        return [count for case in cases if (count := self._records[case].targeted).draws]

    def count_net_broken_cases(self) -> int:
        """Return the cases that mostly passed and fail every redraw, minus the reverse."""
        return sum(
            count * (1 if record.history.rate > 0.5 else -1)
            for record, count in self._counts.items()
            if record.targeted.draws
            and record.targeted.rate in (0, 1)
            and abs(record.history.rate - record.targeted.rate) > 0.5
        )

    def estimate_certain_loss(self, cases: Iterable[str]) -> float:
        """Return the points lost by those of `cases` whose own redraws are significantly lower."""
        loss = 0.0
        for record, count in Counter(self._records[case] for case in cases).items():
            table = ContingencyTable(record.history, record.targeted)
            if record.targeted.draws and compute_drop_p_value([table]) < _MAX_CERTAIN_LOSS_P_VALUE:
                loss += count * (record.history.rate - record.targeted.rate)
        return 100 * loss / len(self._records)

    def compute_initial_p_value(self) -> float:
        """Return the exact test's p-value for the history against the initial draws."""
        return compute_drop_p_value(self._build_initial_tables())

    def compute_surprise_p_value(self) -> float:
        """Return the p-value for new failures of steady cases in the initial draws."""
        return compute_surprise_p_value(self._build_initial_tables())

    def compute_redraw_p_value(self) -> float:
        """Return the p-value of the redraws alone, conditional on the draws that selected them."""
        tables = []
        for record, count in self._counts.items():
            if record.uncertain and record.targeted.draws:
                first, past = record.first, record.history.draws
                impossible = {0: 0, first.draws: past}.get(first.passes, -1)
                tables += [ContingencyTable(record.history, record.targeted, impossible)] * count
        return compute_drop_p_value(tables)

    def _build_initial_tables(self) -> list[ContingencyTable]:
        return [
            table
            for record, count in self._counts.items()
            if record.uncertain
            for table in [ContingencyTable(record.history, record.first)] * count
        ]


class Flip(NamedTuple):
    """A case that passes much less often than it did."""

    case_id: str
    before: PassCount
    now: PassCount
    """The run's own draws and the redraws together."""


def find_flipped_cases(
    cases: Iterable[str], history: PassCountsByCase, draws: DrawCounts
) -> tuple[Flip, ...]:
    """Return the `cases` whose pass rate fell by 0.5 or more from `history`, by p-value."""
    known = (Flip(case, history[case], draws.get_total(case)) for case in cases if case in history)
    flips = [flip for flip in known if round(flip.before.rate - flip.now.rate, 9) >= 0.5]
    probabilities = {
        pair: compute_drop_p_value([ContingencyTable(*pair)])
        for pair in {(flip.before, flip.now) for flip in flips}
    }
    return tuple(
        sorted(flips, key=lambda flip: (probabilities[flip.before, flip.now], flip.case_id))
    )


def _compute_upper_tail(observed: int, terms: list[NDArray[np.float64]]) -> float:
    probabilities = np.ones(1)
    for term in terms:
        probabilities = np.convolve(probabilities, term)
    return float(probabilities[observed] / 2 + probabilities[observed + 1 :].sum())


@lru_cache(maxsize=8192)
def _compute_distribution(table: ContingencyTable) -> _Distribution:
    earlier, later = table.earlier.draws, table.later.draws
    passes = table.earlier.passes + table.later.passes
    counts = [
        count
        for count in range(max(0, passes - later), min(earlier, passes) + 1)
        if count != table.impossible
    ]
    logs = [
        _compute_log_binomial(earlier, count) + _compute_log_binomial(later, passes - count)
        for count in counts
    ]
    largest = max(logs)
    probabilities = np.array([exp(log - largest) for log in logs])
    probabilities /= probabilities.sum()
    mean = float(probabilities @ counts)
    return _Distribution(
        counts[0], probabilities, mean, float(probabilities @ (np.array(counts) - mean) ** 2)
    )


def _compute_log_binomial(total: int, chosen: int) -> float:
    return lgamma(total + 1) - lgamma(chosen + 1) - lgamma(total - chosen + 1)


def _sum_counts(*counts: PassCount) -> PassCount:
    return PassCount(sum(count.passes for count in counts), sum(count.draws for count in counts))


def _estimate_draw_variance(count: PassCount) -> float:
    return count.flip_chance / 2 if count.draws > 1 else 0.25


def _compute_z(difference: float, variance: float) -> float:
    if variance:
        return difference / sqrt(variance)
    return copysign(inf, difference) if difference else 0.0
