"""Simulated systems: each case passes with its own probability."""

from collections.abc import Mapping
from functools import cache

import numpy as np
from numpy.typing import NDArray

from eval_pipeline.stats.pass_counts import PassCount

Rates = NDArray[np.float64]
Rng = np.random.Generator
_ONE_DRAW = (PassCount(0, 1), PassCount(1, 1))


@cache
def list_case_ids(cases: int) -> list[str]:
    """Return the ids of `cases` cases: each one's index, as a string."""
    return [str(index) for index in range(cases)]


def build_segments(cases: int, count: int) -> dict[str, str]:
    """Return each case's segment, for `count` contiguous segments of equal size."""
    return {case: f"s{int(case) * count // cases}" for case in list_case_ids(cases)}


def generate_rates(rng: Rng, cases: int = 400, flaky: float = 0.24) -> Rates:
    """Return pass rates that score about 80 and flip 10% of verdicts; `flaky=0.75` flips 30%."""
    steady = 1 - flaky
    kind = rng.choice(3, cases, p=[steady * 66 / 76, steady * 10 / 76, flaky])
    return np.choose(kind, [0.997, 0.003, rng.beta(2.6, 1.9, cases)])


def break_cases(rng: Rng, rates: Rates, points: float, weights: Rates | None = None) -> Rates:
    """Return `rates` with random cases, chosen by `weights`, set to 0 until `points` are lost."""
    weights = np.ones(len(rates)) if weights is None else weights
    candidates = np.flatnonzero(weights)
    order = candidates[np.argsort(rng.exponential(1 / weights[candidates]))]
    lost = np.cumsum(rates[order]) - rates[order] / 2
    after = rates.copy()
    after[order[: np.searchsorted(lost, points * len(rates) / 100)]] = 0
    return after


def break_flaky_cases(rng: Rng, rates: Rates, points: float) -> Rates:
    """As `break_cases`, among the flaky cases only."""
    return break_cases(rng, rates, points, ((rates > 0.003) & (rates < 0.997)).astype(float))


def scale_rates(rng: Rng, rates: Rates, points: float) -> Rates:
    """Return `rates` with every case scaled down equally, so that `points` are lost."""
    return rates * (1 - points / 100 / rates.mean())


def swap_cases(rng: Rng, rates: Rates, points: float) -> Rates:
    """Return `rates` with `points` broken, and other cases fixed until the score is unchanged."""
    after = break_cases(rng, rates, points)
    deficit = rates.sum() - after.sum()
    for case in rng.permutation(np.flatnonzero(after == rates)):
        gain = min(deficit, 1 - after[case])
        after[case] += gain
        deficit -= gain
    return after


def draw(rng: Rng, rates: Rates, draws: int = 1) -> dict[str, PassCount]:
    """Return one run of `rates`, with `draws` per case."""
    if draws == 1:
        counts = [_ONE_DRAW[passed] for passed in (rng.random(len(rates)) < rates).tolist()]
    else:
        counts = [PassCount(passes, draws) for passes in rng.binomial(draws, rates).tolist()]
    return dict(zip(list_case_ids(len(rates)), counts, strict=True))


def draw_history(rng: Rng, rates: Rates, runs: int) -> list[dict[str, PassCount]]:
    """Return `runs` earlier runs as one pooled run, which is faster to draw."""
    return [draw(rng, rates, runs)] if runs else []


def redraw(rng: Rng, rates: Rates, requested: Mapping[str, int]) -> dict[str, PassCount]:
    """Return new pass counts for the `requested` draw count of each case."""
    passes = rng.binomial(
        list(requested.values()), rates[[int(case) for case in requested]]
    ).tolist()
    return {
        case: PassCount(passed, requested[case])
        for case, passed in zip(requested, passes, strict=True)
    }
