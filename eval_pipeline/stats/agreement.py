"""Statistics of a judge: agreement with labels, and pairwise preferences in both orders."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import atanh, fsum, sqrt, tanh
from random import Random
from statistics import correlation, fmean
from typing import Literal, NamedTuple

from eval_pipeline.errors import CouldNotMeasure
from eval_pipeline.stats.metric_intervals import compute_mean_change_interval
from eval_pipeline.stats.paired import ChangeVerdict, classify_change
from eval_pipeline.stats.pass_counts import (
    Interval,
    compute_change_interval,
    compute_critical_z,
    compute_rate_interval,
)

Choice = Literal["base", "head", "tie"]
# A label and the judge's grade, on one scale.
GradePair = tuple[float, float]

_MAX_JACKKNIFE_GROUPS = 100
# About the effect of one row at opposite ends of the scale, times the row count. A sample can miss
# such rare rows, so a lower bound includes the variance of one.
_OUTLIER_EFFECT = 5
_MIN_INTERVAL_ROWS = 6
_MAX_CORRELATION = 1 - 1e-9
_PERMUTATION_COUNT = 19_999


@dataclass(frozen=True)
class Agreement[Label: Hashable]:
    """How often a judge's verdicts match the labels."""

    judged: int
    no_verdict: int
    """Items that the judge gave no verdict on. They are in no other figure."""
    agreement: float
    """In points."""
    agreement_interval: Interval
    kappa: float | None
    """Cohen's, from -1 to 1. None when both sides only ever gave one and the same label."""
    kappa_interval: Interval | None
    confusion: dict[tuple[Label, Label], int]
    """Counts by (label, verdict), with zeros."""


def measure_agreement[Label: Hashable](
    pairs: Iterable[tuple[Label, Label | None]], confidence: float = 0.95
) -> Agreement[Label]:
    """Return the agreement over (label, verdict) `pairs`. A verdict of None means no verdict."""
    items = list(pairs)
    judged = [(label, verdict) for label, verdict in items if verdict is not None]
    if not judged:
        raise CouldNotMeasure("the judge gave no verdict on any labelled item. Read its replies.")
    counts = Counter(judged)
    labels = sorted({label for pair in counts for label in pair}, key=str)
    confusion = {(row, column): counts[row, column] for row in labels for column in labels}
    agreed = [float(label == verdict) for label, verdict in judged]
    kappa = interval = None
    if len(labels) > 1:
        kappa, _ = _compute_kappa(confusion)
        interval = _compute_kappa_interval(confusion, kappa, confidence)
    return Agreement(
        judged=len(judged),
        no_verdict=len(items) - len(judged),
        agreement=100 * sum(agreed) / len(agreed),
        agreement_interval=compute_rate_interval(agreed, confidence),
        kappa=kappa,
        kappa_interval=interval,
        confusion=confusion,
    )


@dataclass(frozen=True)
class GradeAgreement:
    """How closely a judge's grades follow the labels on a scale. None is undefined."""

    judged: int
    agreement: float
    """Grades that equal their label, in points."""
    agreement_interval: Interval
    weighted_kappa: float | None
    """Cohen's, with each disagreement weighted by its squared distance on the scale."""
    weighted_kappa_interval: Interval | None
    rank_correlation: float | None
    """Spearman's, with average ranks for ties."""
    rank_correlation_interval: Interval | None
    bias: float
    """The mean of the grade minus the label."""
    bias_interval: Interval
    mean_absolute_error: float


def measure_grade_agreement(
    pairs: Sequence[GradePair], scale: tuple[float, float], confidence: float = 0.95
) -> GradeAgreement:
    """Return the agreement over one or more (label, grade) `pairs` on `scale`."""
    labels, grades = zip(*pairs, strict=True)
    matches = [float(label == grade) for label, grade in pairs]
    kappa, kappa_interval = _estimate_correlation(_compute_weighted_kappa, pairs, confidence)
    spearman, spearman_interval = _estimate_correlation(_compute_spearman, pairs, confidence)
    return GradeAgreement(
        judged=len(pairs),
        agreement=100 * fmean(matches),
        agreement_interval=compute_rate_interval(matches, confidence),
        weighted_kappa=kappa,
        weighted_kappa_interval=kappa_interval,
        rank_correlation=spearman,
        rank_correlation_interval=spearman_interval,
        bias=fmean(grade - label for label, grade in pairs),
        bias_interval=compute_mean_change_interval(labels, grades, scale, confidence),
        mean_absolute_error=fmean(abs(grade - label) for label, grade in pairs),
    )


def compute_rise_p_value(rows: Iterable[Sequence[float]]) -> float:
    """Return the one-sided p-value for a rise in the last value of `rows` over the earlier ones.

    It is a seeded permutation test: with no rise, any of a row's values could be its last.
    """
    import numpy as np

    generator, excess = np.random.default_rng(0), np.zeros(_PERMUTATION_COUNT)
    for values in rows:
        if len(set(values)) > 1:
            excess += generator.choice(values, _PERMUTATION_COUNT) - values[-1]
    return (1 + int((excess.round(9) >= 0).sum())) / (1 + _PERMUTATION_COUNT)


class BothOrders(NamedTuple):
    """The answer that the judge chose, never its position. None where it gave no verdict."""

    base_first: Choice | None
    head_first: Choice | None

    @property
    def outcome(self) -> Choice | None:
        """A split is a tie. A pair that lacks a verdict is unmeasured."""
        if None in self:
            return None
        return self.base_first if self.base_first == self.head_first else "tie"


@dataclass(frozen=True)
class PreferenceCounts:
    """Counts of a judge's choices over pairs of answers, each shown in both orders."""

    head_wins: int
    base_wins: int
    ties: int
    unmeasured: int
    null_verdicts: int
    """Missing verdicts; an unmeasured pair has one or two."""
    order_agreement: int
    """Measured pairs with the same choice in both orders."""
    always_first: int
    always_second: int

    @property
    def measured(self) -> int:
        return self.head_wins + self.base_wins + self.ties

    @property
    def same_reply(self) -> int:
        """As `order_agreement`, but two missing verdicts agree too, as LLMBar counts them."""
        return self.order_agreement + self.null_verdicts - self.unmeasured

    @property
    def win_rate(self) -> float | None:
        """Head's, in points, with a tie as half a win."""
        return 100 * (self.head_wins + self.ties / 2) / self.measured if self.measured else None

    @property
    def win_rate_interval(self) -> Interval:
        low, high = self._compute_lead_interval(self.head_wins, self.base_wins)
        return Interval(50 + low / 2, 50 + high / 2)

    @property
    def verdict(self) -> ChangeVerdict:
        return classify_change(self._compute_lead_interval(self.head_wins, self.base_wins))

    @property
    def position_bias(self) -> float | None:
        """Pairs decided for the first position minus those for the second, in points."""
        lead = self.always_first - self.always_second
        return 100 * lead / self.measured if self.measured else None

    @property
    def position_bias_interval(self) -> Interval:
        return self._compute_lead_interval(self.always_first, self.always_second)

    def _compute_lead_interval(self, ahead: int, behind: int) -> Interval:
        tie_count = self.measured - ahead - behind
        return compute_change_interval([1.0] * ahead + [-1.0] * behind + [0.0] * tie_count)


def count_preferences(pairs: Iterable[BothOrders]) -> PreferenceCounts:
    """Return the wins, ties and position effects among `pairs`."""
    counts = Counter(pairs)
    outcomes = Counter(pair.outcome for pair in counts.elements())
    return PreferenceCounts(
        head_wins=outcomes["head"],
        base_wins=outcomes["base"],
        ties=outcomes["tie"],
        unmeasured=outcomes[None],
        null_verdicts=sum(pair.count(None) * count for pair, count in counts.items()),
        order_agreement=outcomes["head"] + outcomes["base"] + counts[BothOrders("tie", "tie")],
        always_first=counts[BothOrders("base", "head")],
        always_second=counts[BothOrders("head", "base")],
    )


class PairwiseAccuracy(NamedTuple):
    """Counts of pairs judged as labelled, in each order. A missing verdict is incorrect."""

    pairs: int
    correct_base_first: int
    correct_head_first: int

    @property
    def points(self) -> float | None:
        correct_count = self.correct_base_first + self.correct_head_first
        return 50 * correct_count / self.pairs if self.pairs else None


def compute_pairwise_accuracy(labelled: Iterable[tuple[Choice, BothOrders]]) -> PairwiseAccuracy:
    """Return how many of the `labelled` (expected choice, choices) pairs were judged correctly."""
    items = list(labelled)
    return PairwiseAccuracy(
        pairs=len(items),
        correct_base_first=sum(pair.base_first == label for label, pair in items),
        correct_head_first=sum(pair.head_first == label for label, pair in items),
    )


def _compute_weighted_kappa(pairs: Sequence[GradePair]) -> float | None:
    """Return the quadratic-weighted kappa of `pairs`, or None if all values are equal."""
    if len({value for pair in pairs for value in pair}) < 2:
        return None
    label_mean, grade_mean = map(fmean, zip(*pairs, strict=True))
    observed = fmean([(label - grade) ** 2 for label, grade in pairs])
    variances = fmean([(x - label_mean) ** 2 + (y - grade_mean) ** 2 for x, y in pairs])
    return 1 - observed / (variances + (label_mean - grade_mean) ** 2)


def _compute_spearman(pairs: Sequence[GradePair]) -> float | None:
    """Return the rank correlation of `pairs`, or None if either side is constant."""
    labels, grades = [label for label, _ in pairs], [grade for _, grade in pairs]
    if len(set(labels)) < 2 or len(set(grades)) < 2:
        return None
    return correlation(labels, grades, method="ranked")


def _estimate_correlation(
    compute_statistic: Callable[[Sequence[GradePair]], float | None],
    pairs: Sequence[GradePair],
    confidence: float,
) -> tuple[float | None, Interval | None]:
    """Return a statistic of `pairs` from -1 to 1, and its jackknife interval on Fisher's z scale.

    The standard error is at least that of normal theory, so that ties do not collapse it.
    """
    if (estimate := compute_statistic(pairs)) is None:
        return None, None
    # Sorting first makes the groups independent of the file's order.
    shuffled = Random(0).sample(sorted(pairs), len(pairs))
    group_count = min(len(pairs), _MAX_JACKKNIFE_GROUPS)
    subsamples = (
        [pair for index, pair in enumerate(shuffled) if index % group_count != group]
        for group in range(group_count)
    )
    replicates = [value for each in subsamples if (value := compute_statistic(each)) is not None]
    if len(pairs) < _MIN_INTERVAL_ROWS or len(replicates) < group_count:
        return estimate, Interval(-1.0, 1.0)
    mean = fmean(replicates)
    variance = fsum((value - mean) ** 2 for value in replicates) * (group_count - 1) / group_count
    clamped = max(-_MAX_CORRELATION, min(_MAX_CORRELATION, estimate))
    error = max(sqrt(variance) / (1 - clamped**2), 1 / sqrt(len(pairs) - 3))
    z = compute_critical_z(confidence)
    outlier_margin = z * sqrt(variance + (_OUTLIER_EFFECT / len(pairs)) ** 2)
    low = min(tanh(atanh(clamped) - z * error), estimate - outlier_margin)
    high = max(tanh(atanh(clamped) + z * error), estimate + z * sqrt(variance))
    return estimate, Interval(max(-1.0, low), min(1.0, high))


def _compute_kappa_interval[Label: Hashable](
    confusion: Mapping[tuple[Label, Label], int], kappa: float, confidence: float
) -> Interval:
    """Pseudo-counts in every cell keep perfect agreement from giving a zero-width interval."""
    z = compute_critical_z(confidence)
    padding = z * z / len(confusion)
    center, error = _compute_kappa({cell: count + padding for cell, count in confusion.items()})
    return Interval(
        max(-1.0, min(kappa, center - z * error)), min(1.0, max(kappa, center + z * error))
    )


def _compute_kappa[Label: Hashable](
    table: Mapping[tuple[Label, Label], float],
) -> tuple[float, float]:
    """Return Cohen's kappa for `table` and its standard error, by the delta method."""
    total = sum(table.values())
    shares = {cell: count / total for cell, count in table.items()}
    labels = {row for row, _ in shares}
    rows = {label: sum(shares[label, other] for other in labels) for label in labels}
    columns = {label: sum(shares[other, label] for other in labels) for label in labels}
    expected_agreement = sum(rows[label] * columns[label] for label in labels)
    kappa = (sum(shares[label, label] for label in labels) - expected_agreement) / (
        1 - expected_agreement
    )
    influence = {
        (row, column): (row == column) - (1 - kappa) * (columns[row] + rows[column])
        for row, column in shares
    }
    mean = sum(shares[cell] * value for cell, value in influence.items())
    variance = sum(shares[cell] * (value - mean) ** 2 for cell, value in influence.items())
    return kappa, sqrt(variance / total) / (1 - expected_agreement)
