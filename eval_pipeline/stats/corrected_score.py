"""Estimates the score that a run would have if a reviewer had labelled every judged draw.

The labels are a simple random sample of the draws, post-stratified by the judge's verdict. Each
stratum gets exact hypergeometric bounds, and the bounds are combined by the method of variance
estimates recovery (MOVER). A normal interval would collapse when no label disagrees.
"""

from bisect import bisect_left
from collections.abc import Sequence
from math import exp, fsum, hypot, lgamma
from typing import NamedTuple

from eval_pipeline.stats.pass_counts import Interval


class Stratum(NamedTuple):
    """The judged draws with one verdict and one weight, and the sample that fell among them."""

    size: int
    # The points that one passing draw adds to the score.
    weight: float
    judge_passed: bool
    passes: int = 0
    failures: int = 0
    skips: int = 0


class CorrectedScore(NamedTuple):
    """A score in points, corrected for the judge's errors."""

    score: float
    interval: Interval


def estimate_corrected_score(
    strata: Sequence[Stratum], fixed_points: float = 0, confidence: float = 0.95
) -> CorrectedScore:
    """Return the score from `strata`, plus the `fixed_points` that the judge did not decide.

    A reviewer may skip the hardest draws, so skips are not assumed to be random: they count as
    failures for the lower bound and as passes for the upper bound.
    """
    tail = (1 - confidence) / 2
    score = fixed_points + fsum(each.weight * _estimate_passes(each) for each in strata)
    total = fixed_points + fsum(each.weight * each.size for each in strata)
    low = fixed_points + _compute_lower_bound([(each, each.passes) for each in strata], tail)
    high = total - _compute_lower_bound([(each, each.failures) for each in strata], tail)
    low, score, high = (min(100.0, max(0.0, round(value, 8))) for value in (low, score, high))
    return CorrectedScore(score, Interval(min(low, score), max(high, score)))


def _estimate_passes(stratum: Stratum) -> float:
    """Return the estimated passing draws of `stratum`. A skip keeps the judge's verdict."""
    if sample_size := stratum.passes + stratum.failures + stratum.skips:
        return stratum.size * (stratum.passes + stratum.skips * stratum.judge_passed) / sample_size
    return stratum.size * stratum.judge_passed


def _compute_lower_bound(counts: Sequence[tuple[Stratum, int]], tail: float) -> float:
    """Return a lower bound on the points of all draws with some label, from its sample `counts`."""
    estimates, margins = [], []
    for stratum, count in counts:
        if count:
            sample_size = stratum.passes + stratum.failures + stratum.skips
            estimate = stratum.size * count / sample_size
            bound = _find_smallest_total(stratum.size, sample_size, count, tail)
            estimates.append(stratum.weight * estimate)
            margins.append(stratum.weight * (estimate - bound))
    return fsum(estimates) - hypot(*margins)


def _find_smallest_total(size: int, sample_size: int, count: int, tail: float) -> int:
    """Return the fewest of `size` draws with a label for which a sample's `count` is plausible."""

    def is_plausible(total: int) -> bool:
        all_samples = _compute_log_binomial(size, sample_size)
        return tail < fsum(
            exp(
                _compute_log_binomial(total, drawn)
                + _compute_log_binomial(size - total, sample_size - drawn)
                - all_samples
            )
            for drawn in range(count, min(sample_size, total) + 1)
        )

    totals = range(count, size - (sample_size - count) + 1)
    return count + bisect_left(totals, True, key=is_plausible)


def _compute_log_binomial(total: int, chosen: int) -> float:
    return lgamma(total + 1) - lgamma(chosen + 1) - lgamma(total - chosen + 1)
