"""Compares failure rates within segments, so that a change in the mix is never read as a drop.

Counts map a segment to its number of records and of failures. Two samples are compared with
Mantel-Haenszel weights over their common segments. Days differ by more than sampling error, so
each test's variance is inflated by the within-day correlation that the earlier days show.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import copysign, log, sqrt
from statistics import NormalDist, median

type Counts = Mapping[str, tuple[int, int]]

# One-sided, for one day. The segments share one of each, by Bonferroni's correction.
SUSPICION_ALPHA, CONFIRMATION_ALPHA = 0.04, 0.002
# The lowest correlation that is assumed: a standard deviation of 1 point at 15% failures.
_MIN_CORRELATION = 0.0008
# With few days to estimate it from, it is shrunk towards 2 points, by the weight of two days.
_PRIOR_CORRELATION, _PRIOR_WEIGHT = 0.003, 2
_CHI_SQUARE_MEDIAN = 0.455
# One step between two levels, such as a fix, must not pass for daily variation.
_MAX_SQUARED_Z = 9
# A recovery regains this share of the drop, and is this many standard errors above it.
_RECOVERED_SHARE, _RECOVERY_Z = 2 / 3, 3
# The same against a sample that was selected for being low, which overstates the gain.
_SELECTED_RECOVERY_Z = 4.5
_MAX_RECOVERY_DAYS = 7
_MIN_SHARE_CHANGE, _SHARE_CHANGE_Z = 0.05, 3.5


@dataclass(frozen=True, slots=True)
class RateDifference:
    """A sample's failure rate and its baseline's, both at the same weights of segments."""

    rate: float
    baseline_rate: float
    # The signed root of the likelihood ratio, which stays accurate when failures are rare.
    z: float
    # The sum of the weights: nearly the sample's size if the baseline is much larger.
    effective_count: float

    @property
    def points(self) -> float:
        """The drop in the score, from 0 to 100. It is negative for an improvement."""
        return 100 * (self.rate - self.baseline_rate)


def pool_counts(samples: Iterable[Counts]) -> dict[str, tuple[int, int]]:
    """Return the sums of `samples`, by segment."""
    pooled: dict[str, tuple[int, int]] = {}
    for sample in samples:
        for segment, (count, failures) in sample.items():
            previous_count, previous_failures = pooled.get(segment, (0, 0))
            pooled[segment] = previous_count + count, previous_failures + failures
    return pooled


def select_segments(counts: Counts, segments: Collection[str]) -> dict[str, tuple[int, int]]:
    """Return the entries of `counts` for `segments`."""
    return {segment: each for segment, each in counts.items() if segment in segments}


def compare_rates(sample: Counts, baseline: Counts) -> RateDifference | None:
    """Return `sample` against `baseline`, or None if they have no segment in common."""
    weight_sum = rate_sum = baseline_sum = variance = expected = 0.0
    record_count = observed = 0
    for segment, (count, failures) in sample.items():
        baseline_count, baseline_failures = baseline.get(segment, (0, 0))
        if not (count and baseline_count):
            continue
        total = count + baseline_count
        weight, pooled_rate = count * baseline_count / total, (failures + baseline_failures) / total
        weight_sum += weight
        rate_sum += weight * failures / count
        baseline_sum += weight * baseline_failures / baseline_count
        variance += weight * pooled_rate * (1 - pooled_rate) * total / (total - 1)
        expected += count * pooled_rate
        record_count, observed = record_count + count, observed + failures
    if not record_count:
        return None
    z = 0.0
    if variance:
        cells = (observed, expected), (record_count - observed, record_count - expected)
        deviance = max(0, 2 * sum(seen * log(seen / mean) for seen, mean in cells if seen))
        binomial_variance = expected * (1 - expected / record_count)
        z = copysign(sqrt(deviance * binomial_variance / variance), observed - expected)
    return RateDifference(rate_sum / weight_sum, baseline_sum / weight_sum, z, weight_sum)


def estimate_correlation(days: Sequence[Counts]) -> float:
    """Return the correlation between records of one day, from consecutive pairs of `days`."""
    pairs = [each for first, second in pairwise(days) if (each := compare_rates(second, first))]
    if not pairs:
        return _PRIOR_CORRELATION
    squares = [pair.z**2 for pair in pairs]
    limit = _MAX_SQUARED_Z * max(1, median(squares) / _CHI_SQUARE_MEDIAN)
    excess = sum(min(square, limit) - 1 for square in squares)
    estimate = max(0, excess / sum(2 * pair.effective_count for pair in pairs))
    shrunk = (len(pairs) * estimate + _PRIOR_WEIGHT * _PRIOR_CORRELATION) / (
        len(pairs) + _PRIOR_WEIGHT
    )
    return max(_MIN_CORRELATION, shrunk)


def detect_drop(
    sample: Counts, days: Sequence[Counts], alpha: float, min_points: float
) -> RateDifference | None:
    """Return the difference if `sample` is at least `min_points` below `days`, at level `alpha`."""
    critical_z = NormalDist().inv_cdf(1 - alpha)
    days = [common for day in days if (common := select_segments(day, sample))]
    difference = compare_rates(sample, pool_counts(days))
    if not difference or difference.points < min_points or difference.z < critical_z:
        return None
    inflation = 1 + estimate_correlation(days) * difference.effective_count * (1 + 1 / len(days))
    # The inflation is an estimate, so the quantile is Student's, by its first-order expansion.
    degrees_of_freedom = (len(days) + _PRIOR_WEIGHT) / (1 - 1 / inflation)
    critical_z += (critical_z**3 + critical_z) / (4 * degrees_of_freedom)
    return difference if difference.z >= critical_z * sqrt(inflation) else None


def has_recovered(days: Sequence[Counts], dropped: Counts, baseline: Counts) -> bool:
    """Return True if the latest of `days`, or several of the latest, are back near `baseline`.

    `dropped` is the sample that confirmed the drop, and `days` are all that followed it. Too few
    records never show a recovery.
    """
    drop = compare_rates(dropped, baseline)
    assert drop
    for day_count in range(1, min(len(days), _MAX_RECOVERY_DAYS) + 1):
        recent = pool_counts(days[-day_count:])
        # `dropped` was selected for being low, so it overstates the gain. A full week outweighs
        # that, and ends a false alarm, whose later days are no worse than the latest.
        is_full_week = day_count == _MAX_RECOVERY_DAYS
        earlier = [] if is_full_week else days[:-day_count]
        remaining = compare_rates(recent, baseline)
        gain = compare_rates(pool_counts([dropped, *earlier]), recent)
        if not (remaining and gain) or remaining.points > (1 - _RECOVERED_SHARE) * drop.points:
            return False
        unbiased_gain = gain if is_full_week else compare_rates(pool_counts(earlier), recent)
        if gain.z >= _SELECTED_RECOVERY_Z or (unbiased_gain and unbiased_gain.z >= _RECOVERY_Z):
            return True
    return False


def find_share_changes(sample: Counts, baseline: Counts) -> dict[str, tuple[float, float]]:
    """Return the shares in `baseline` and in `sample`, in percent, of each segment that moved."""
    totals = [sum(count for count, _ in each.values()) for each in (baseline, sample)]
    changes = {}
    for segment in sorted({*sample, *baseline}) if all(totals) else ():
        counts = [each.get(segment, (0, 0))[0] for each in (baseline, sample)]
        before, after = (count / total for count, total in zip(counts, totals, strict=True))
        pooled = sum(counts) / sum(totals)
        error = sqrt(pooled * (1 - pooled) * sum(1 / total for total in totals))
        if abs(after - before) >= max(_MIN_SHARE_CHANGE, _SHARE_CHANGE_Z * error):
            changes[segment] = 100 * before, 100 * after
    return changes


def compute_pooled_score(counts: Counts) -> float | None:
    """Return the share of passes among all `counts`, from 0 to 100; None if there is no record."""
    total = sum(count for count, _ in counts.values())
    return 100 - 100 * sum(failures for _, failures in counts.values()) / total if total else None


def compute_expected_score(sample: Counts, baseline: Counts) -> float | None:
    """Return the score of `baseline` at the mix of `sample`; None with no segment in common.

    A segment that `baseline` lacks counts at its own rate, so that it is part of the mix.
    """
    if not any(segment in baseline for segment in sample):
        return None
    failures = 0.0
    for segment, own in sample.items():
        baseline_count, baseline_failures = baseline.get(segment, own)
        failures += own[0] * baseline_failures / baseline_count
    return 100 - 100 * failures / sum(count for count, _ in sample.values())
