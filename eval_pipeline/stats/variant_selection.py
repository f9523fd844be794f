"""Decides which variant of an experiment to recommend, from its paired changes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from eval_pipeline.stats.metric_intervals import compute_mean_change_interval
from eval_pipeline.stats.paired import PairedComparison, compare_pass_counts
from eval_pipeline.stats.pass_counts import (
    PassCountsByCase,
    SegmentByCase,
    compute_change_interval,
)

type CostVerdict = Literal["cheaper", "costlier", "similar", "unknown"]
type QualityVerdict = Literal["within_margin", "worse", "undecided"]

DEFAULT_MARGIN = 3.0
# Over all variants: the probability that any interval of the score excludes the true change.
SCORE_ERROR_RATE = 0.05
# The same for the cost. It is lower, so that both tests together err less than 5% of the time.
_COST_ERROR_RATE = 0.01


@dataclass(frozen=True, slots=True)
class VariantSample:
    """One variant's measurements, by case id. `costs_usd` is None if any cost is unknown."""

    pass_counts: PassCountsByCase
    costs_usd: Mapping[str, float] | None

    @property
    def mean_cost_usd(self) -> float | None:
        """The mean cost of a case, or None if it is unknown."""
        return sum(self.costs_usd.values()) / len(self.costs_usd) if self.costs_usd else None


@dataclass(frozen=True, slots=True)
class VariantComparison:
    """One variant against the baseline."""

    result: PairedComparison
    # The smallest margin, in points, within which the evidence shows it to be.
    required_margin: float
    quality: QualityVerdict
    cost: CostVerdict
    mean_cost_usd: float | None
    # Regressions that the total can hide, such as a new hazard. Any of them excludes it.
    regressions: tuple[str, ...] = ()

    @property
    def has_regression(self) -> bool:
        """Whether a segment or anything in `regressions` is worse than in the baseline."""
        has_segments = len(self.result.segments) > 1
        return bool(self.regressions or (has_segments and self.result.regressed_segments))

    @property
    def is_acceptable(self) -> bool:
        """Whether it is shown to be within the margin, with no other regression."""
        return self.quality == "within_margin" and not self.has_regression


@dataclass(frozen=True, slots=True)
class Selection:
    """Variant names. None means that the evidence names no variant."""

    # The cheapest that is not worse than the baseline by more than the margin.
    winner: str | None
    # The highest score among those that are shown to be better than the baseline.
    best: str | None


def compute_confidence(variant_count: int, error_rate: float = SCORE_ERROR_RATE) -> float:
    """Return the confidence of one comparison with the baseline among `variant_count` variants."""
    return 1 - error_rate / (variant_count - 1)


def compare_variant(
    baseline: VariantSample,
    variant: VariantSample,
    segments: SegmentByCase | None,
    variant_count: int,
    margin: float,
    regressions: Sequence[str] = (),
) -> VariantComparison:
    """Return `variant` against `baseline`, corrected for `variant_count`, at `margin` points."""
    confidence = compute_confidence(variant_count)
    result = compare_pass_counts(baseline.pass_counts, variant.pass_counts, segments, confidence)
    # Unmeasured cases count as failures here, so that losing the hard ones cannot qualify it.
    changes = [
        (count.rate if (count := variant.pass_counts.get(case)) else 0) - baseline_count.rate
        for case, baseline_count in baseline.pass_counts.items()
    ]
    required_margin = max(0.0, -compute_change_interval(changes, confidence).low)
    quality: QualityVerdict = "within_margin" if required_margin <= margin else "undecided"
    if result.overall.interval.high < -margin:
        quality = "worse"
    cost = _compare_costs(baseline, variant, compute_confidence(variant_count, _COST_ERROR_RATE))
    return VariantComparison(
        result, required_margin, quality, cost, variant.mean_cost_usd, tuple(regressions)
    )


def select_variant(
    baseline_name: str, comparisons: Mapping[str, VariantComparison | None]
) -> Selection:
    """Return the recommended variants. `comparisons` has None for each incomplete variant.

    The baseline wins only if every other variant is shown to cost more or to be worse.
    """
    complete = {name: each for name, each in comparisons.items() if each}
    acceptable = {name: each for name, each in complete.items() if each.is_acceptable}
    costs = {name: x.mean_cost_usd or 0 for name, x in acceptable.items() if x.cost == "cheaper"}
    gains = {
        name: each.result.overall.delta
        for name, each in acceptable.items()
        if each.result.overall.verdict == "improved"
    }
    winner = min(costs, key=costs.__getitem__, default=None)
    if all(x and (x.cost == "costlier" or x.quality == "worse") for x in comparisons.values()):
        winner = baseline_name
    return Selection(winner, max(gains, key=gains.__getitem__, default=None))


def _compare_costs(
    baseline: VariantSample, variant: VariantSample, confidence: float
) -> CostVerdict:
    before, after = baseline.costs_usd or {}, variant.costs_usd or {}
    if not (cases := [case for case in after if case in before]):
        return "unknown"
    interval = compute_mean_change_interval(
        [before[case] for case in cases], [after[case] for case in cases], None, confidence
    )
    return "cheaper" if interval.high < 0 else "costlier" if interval.low > 0 else "similar"
