"""Paired statistics: the change between two runs, and the noise between repeats of one system."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import floor, fsum, sqrt
from operator import sub
from typing import Literal

from eval_pipeline.errors import CouldNotMeasure
from eval_pipeline.stats.pass_counts import (
    NORMAL,
    Interval,
    PassCount,
    PassCountsByCase,
    SegmentByCase,
    compute_change_interval,
    compute_critical_z,
    compute_score,
    group_by_segment,
    pool_pass_counts,
)

ChangeVerdict = Literal["improved", "regressed", "no_evidence", "unconfirmed"]

# Even with no noise, the paired interval needs this many broken cases to exclude zero.
_MIN_DETECTABLE_CASES = 6
# In points: the upper bound of a regression that other evidence has established.
_REGRESSED_UPPER_BOUND = -0.1
# The probability that an unchanged system scores below a suggested floor.
_FLOOR_RISK = 0.001


@dataclass(frozen=True)
class Change:
    """Head against base in points, over the cases that both measured."""

    cases: int
    base: float
    head: float
    delta: float
    interval: Interval
    broke: tuple[str, ...]
    """Cases whose pass rate fell by a half or more, largest fall first."""
    fixed: tuple[str, ...]
    detectable_drop: float
    """The smallest drop that the comparison finds 80% of the time; 100 if there is none."""
    is_unconfirmed: bool = False
    """Whether a drop is suspected, and the draws that would decide it are missing."""

    @property
    def verdict(self) -> ChangeVerdict:
        return "unconfirmed" if self.is_unconfirmed else classify_change(self.interval)

    def align_with_decision(self, decision: ChangeVerdict) -> Change:
        """Return this change with an interval that agrees with `decision`, made on more draws.

        "regressed" removes the values from zero up, which that test has rejected; a change whose
        `delta` is among them becomes unconfirmed. Any other `decision` extends a negative interval
        to zero.
        """
        low, high = self.interval
        if decision == "regressed" and self.delta < 0:
            high = high if high < 0 else max(self.delta, _REGRESSED_UPPER_BOUND)
            return replace(self, interval=Interval(low, high), is_unconfirmed=False)
        is_unconfirmed = decision in ("regressed", "unconfirmed")
        return replace(self, interval=Interval(low, max(0.0, high)), is_unconfirmed=is_unconfirmed)


@dataclass(frozen=True)
class PairedComparison:
    """The change from base to head, overall and by segment."""

    overall: Change
    segments: dict[str, Change]
    """Largest change first. The intervals have a Bonferroni correction."""
    unpaired: int
    """Cases that only one run measured, which are left out."""

    @property
    def regressed_segments(self) -> list[str]:
        return [name for name, change in self.segments.items() if change.verdict == "regressed"]

    @property
    def verdict(self) -> ChangeVerdict:
        """The total's verdict, unless the total or any segment is regressed or unconfirmed."""
        verdicts = {change.verdict for change in (self.overall, *self.segments.values())}
        if "regressed" in verdicts:
            return "regressed"
        return "unconfirmed" if "unconfirmed" in verdicts else self.overall.verdict


@dataclass(frozen=True)
class Noise:
    """The variation between repeats of one system. All in points, except `flip_rate`."""

    cases: int
    """Cases with two draws or more. The others show nothing about noise and are left out."""
    mean: float
    scores: tuple[float, ...]
    """Each run's own score."""
    spread: float
    """The standard deviation of one run's score."""
    flip_rate: float
    """The share of verdicts, from 0 to 1, that differ between two draws."""
    flaky: dict[str, PassCount]
    """The cases that both passed and failed, flakiest first."""
    smallest_drop: float
    floor: float
    segment_floors: dict[str, float]


def classify_change(change: Interval) -> ChangeVerdict:
    """Return the direction of `change`, or `no_evidence` if the interval includes zero."""
    if change.high < 0:
        return "regressed"
    return "improved" if change.low > 0 else "no_evidence"


def compare_pass_counts(
    base: PassCountsByCase,
    head: PassCountsByCase,
    segments: SegmentByCase | None = None,
    confidence: float = 0.95,
) -> PairedComparison:
    """Return the change from `base` to `head`, overall and in each of `segments`.

    Raises CouldNotMeasure if no case was measured in both.
    """
    old, new = (
        {case: passes / draws for case, (passes, draws) in run.items() if draws}
        for run in (base, head)
    )
    paired = [case for case in new if case in old]
    if not paired:
        raise CouldNotMeasure(
            "the two runs have no measured case in common. Run both on the same cases."
        )
    groups = group_by_segment(paired, segments)
    corrected = 1 - (1 - confidence) / max(1, len(groups))
    changes = {name: _compute_change(old, new, cases, corrected) for name, cases in groups.items()}
    return PairedComparison(
        overall=_compute_change(old, new, paired, confidence),
        segments=dict(sorted(changes.items(), key=lambda item: (-abs(item[1].delta), item[0]))),
        unpaired=len(old) + len(new) - 2 * len(paired),
    )


def compute_detectable_drop(cases: int, flip_rate: float, draws_per_case: int = 1) -> float:
    """Return the drop in points that a paired test on `cases` detects with 80% power at 5%."""
    if not cases:
        return 100.0
    error = sqrt(flip_rate / draws_per_case / cases)
    drop = max(
        (compute_critical_z(0.95) + NORMAL.inv_cdf(0.8)) * error, _MIN_DETECTABLE_CASES / cases
    )
    return 100 * min(1.0, drop)


def measure_noise(
    runs: Sequence[PassCountsByCase], segments: SegmentByCase | None = None, draws_per_case: int = 1
) -> Noise:
    """Return the noise among `runs` of one system, scaled to runs of `draws_per_case`."""
    repeated = {case: count for case, count in pool_pass_counts(runs).items() if count.draws > 1}
    if not repeated:
        raise CouldNotMeasure("noise needs two draws of the same case. Repeat the run.")
    counts = list(repeated.values())
    flip_rate = fsum(count.flip_chance for count in counts) / len(counts)
    flaky = [(case, count) for case, count in repeated.items() if count.flip_chance]
    groups = group_by_segment(repeated, segments)
    return Noise(
        cases=len(counts),
        mean=100 * fsum(count.rate for count in counts) / len(counts),
        scores=tuple(points for run in runs if (points := compute_score(run)) is not None),
        spread=100 * sqrt(flip_rate / 2 / draws_per_case / len(counts)),
        flip_rate=flip_rate,
        flaky=dict(sorted(flaky, key=lambda item: (-item[1].flip_chance, item[0]))),
        smallest_drop=compute_detectable_drop(len(counts), flip_rate, draws_per_case),
        floor=_compute_suggested_floor(counts, draws_per_case, _FLOOR_RISK),
        segment_floors={
            name: _compute_suggested_floor(
                [repeated[case] for case in cases], draws_per_case, _FLOOR_RISK / len(groups)
            )
            for name, cases in sorted(groups.items())
        },
    )


def _compute_change(
    base_rates: Mapping[str, float],
    head_rates: Mapping[str, float],
    cases: list[str],
    confidence: float,
) -> Change:
    before = [base_rates[case] for case in cases]
    after = [head_rates[case] for case in cases]
    changes = list(map(sub, after, before, strict=True))
    flipped = sorted(
        (-abs(change), case, change)
        for case, change in zip(cases, changes, strict=True)
        if change and round(abs(change), 9) >= 0.5
    )
    return Change(
        cases=len(cases),
        base=100 * fsum(before) / len(cases),
        head=100 * fsum(after) / len(cases),
        delta=100 * fsum(changes) / len(cases),
        interval=compute_change_interval(changes, confidence),
        broke=tuple(case for _, case, change in flipped if change < 0),
        fixed=tuple(case for _, case, change in flipped if change > 0),
        detectable_drop=_find_detectable_drop(changes, confidence),
    )


def _find_detectable_drop(changes: Sequence[float], confidence: float) -> float:
    """Return how many points of broken cases would exclude zero 80% of the time, in this noise."""
    noise, padded_count = fsum(change**2 for change in changes if change), len(changes) + 2
    z, shortfall = compute_critical_z(confidence), NORMAL.inv_cdf(0.8) * sqrt(noise)
    for broken_count in range(1, len(changes) + 1):
        # The Bonett-Price interval, in cases, at the 20th percentile of the observed drop.
        observed = broken_count - shortfall
        squares = min(noise + broken_count, len(changes)) + 2 - observed**2 / padded_count
        if observed > z * sqrt(squares * padded_count / (padded_count - 1)):
            return 100 * broken_count / len(changes)
    return 100.0


def _compute_suggested_floor(
    counts: Sequence[PassCount], draws_per_case: int, risk: float
) -> float:
    """Return a score that the next run is below with probability `risk`, rounded down to 0.1."""
    observed_variance = fsum(t.flip_chance / 2 * (1 / draws_per_case + 1 / t.draws) for t in counts)
    unobserved_variance = fsum(1 / count.draws for count in counts) / len(counts)
    # Continuity correction of half a draw: failure counts are discrete, with a longer tail.
    margin = (
        -NORMAL.inv_cdf(risk) * sqrt(observed_variance + unobserved_variance) + 0.5 / draws_per_case
    )
    passes = fsum(count.rate for count in counts) - margin
    return max(0.0, floor(1000 * passes / len(counts)) / 10)
