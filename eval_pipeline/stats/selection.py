"""Selects the cases of the smoke lane and the tripwire from past runs and regressions."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple
from zlib import crc32

import numpy as np

from eval_pipeline.stats.pass_counts import (
    NO_DRAWS,
    Interval,
    PassCount,
    PassCountsByCase,
    SegmentByCase,
    compute_rate_interval,
    group_by_segment,
)

Regression = Collection[str]
"""The cases that one confirmed regression broke."""

_FOLDS = 5
# The exponent applied to a case's pass rate. A flaky case causes false alarms, and the higher
# threshold that those require hides real regressions.
_FLAKINESS_PENALTY = 6
_TARGET_PASS_RATE = 0.85


class CatchRate(NamedTuple):
    """How many of the past regressions a selection caught, with an interval in points."""

    caught: int
    regressions: int
    interval: Interval


def select_smoke(
    cases: Sequence[str],
    healthy: PassCountsByCase,
    regressions: Sequence[Regression],
    segments: SegmentByCase | None = None,
    size: int = 24,
) -> list[str]:
    """Return the `size` of `cases` most likely to detect the next regression, best first.

    `healthy` pools runs without a regression. The next regression is assumed to resemble one of
    `regressions` or to affect one segment. Each greedy step takes the case that detects most of
    what the earlier ones miss, so without history the selection is stratified.
    """
    cases = sorted(set(cases), key=_hash_case_id)
    if not cases:
        return []
    names = [(segments or {}).get(case, "") for case in cases]
    _, segment = np.unique(names, return_inverse=True)
    members = segment == np.arange(segment.max() + 1)[:, None]
    hit = np.array(
        [[case in broken_cases for case in cases] for broken_cases in map(set, regressions)]
    )
    hit = hit.reshape(len(regressions), len(cases))

    # A case that broke more often than the others of its segment is fragile.
    breaks = hit.sum(axis=0) + 1.0
    fragility = breaks / (members @ breaks / members.sum(axis=1))[segment]
    share = (hit.astype(float) @ members.T / members.sum(axis=1))[:, segment]
    catch_like_past = 0.1 * hit + 0.9 * np.minimum(share * fragility, 1)
    catches = np.vstack([catch_like_past, members * np.minimum(0.4 * fragility, 0.9)])
    missed = np.concatenate([np.ones(len(hit)), np.full(len(members), 5 / len(members))])

    reliability = np.array([_compute_reliability(healthy.get(case, NO_DRAWS)) for case in cases])
    chosen = []
    for _ in range(min(size, len(cases))):
        best = int(np.argmax(np.where(reliability < 0, -1, reliability * (missed @ catches))))
        chosen.append(cases[best])
        missed *= 1 - catches[:, best]
        reliability[best] = -1
    return chosen


def compute_held_out_catch_rate(
    cases: Sequence[str],
    healthy: PassCountsByCase,
    regressions: Sequence[Regression],
    segments: SegmentByCase | None = None,
    size: int = 24,
) -> CatchRate:
    """Return how many `regressions` break a case of a selection made without them (5-fold)."""
    caught = []
    for fold in range(min(_FOLDS, len(regressions))):
        others = [
            broken_cases for index, broken_cases in enumerate(regressions) if index % _FOLDS != fold
        ]
        chosen = set(select_smoke(cases, healthy, others, segments, size))
        caught += [
            not chosen.isdisjoint(broken_cases) for broken_cases in regressions[fold::_FOLDS]
        ]
    return CatchRate(sum(caught), len(caught), compute_rate_interval(caught))


def select_tripwire(
    healthy: PassCountsByCase,
    segments: SegmentByCase,
    regressions: Sequence[Regression] = (),
    size: int = 8,
) -> dict[str, list[str]]:
    """Return for each segment the `size` cases that pass in `healthy` by the smallest margin.

    The order is: pass rates from 0.75 to below 1, then cases that always pass (most often in
    `regressions` first), then unmeasured cases, then pass rates below 0.75.
    """
    breaks = Counter(case for broken_cases in regressions for case in broken_cases)

    def rank_case(case: str) -> tuple[int, float, int, int]:
        count = healthy.get(case, NO_DRAWS)
        if not count.draws:
            return 2, 0, 0, _hash_case_id(case)
        tier = 1 if count.rate == 1 else 0 if count.rate >= 0.75 else 3
        return tier, abs(count.rate - _TARGET_PASS_RATE), -breaks[case], _hash_case_id(case)

    groups = group_by_segment(segments, segments)
    return {name: sorted(cases, key=rank_case)[:size] for name, cases in sorted(groups.items())}


def _compute_reliability(count: PassCount) -> float:
    return float(((count.passes + 0.9) / (count.draws + 1)) ** _FLAKINESS_PENALTY)


def _hash_case_id(case: str) -> int:
    """Return a sort key that is the same on every machine and independent of the file's order."""
    return crc32(case.encode())
