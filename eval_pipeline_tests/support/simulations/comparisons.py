"""Simulates `evals compare --confirm` on two commits, and the fixed repeats that it replaces."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from eval_pipeline.stats.paired import compare_pass_counts
from eval_pipeline.stats.paired_redraws import (
    apply_redraw_result,
    compare_with_redraws,
    compute_default_max_redraws,
)
from eval_pipeline.stats.pass_counts import NORMAL, PassCountsByCase
from eval_pipeline_tests.support.simulations import populations
from eval_pipeline_tests.support.simulations.populations import Rates, Rng

type ChangeFunction = Callable[[Rng, Rates, float], Rates]

_SEGMENT_COUNT = 8


class ComparisonOutcome(NamedTuple):
    """Means over the trials. `draws` is a multiple of the draws of the two runs."""

    total_regressed: float
    any_regressed: float
    unconfirmed: float
    draws: float
    detectable_drop: float
    # The share of intervals that contain the true change.
    coverage: float


def swap_whole_cases(rng: Rng, rates: Rates, points: float) -> Rates:
    """Return `rates` with `points` of passing cases broken, and as many failing cases fixed."""
    passing, failing = np.flatnonzero(rates == 0.997), np.flatnonzero(rates == 0.003)
    count = min(round(points * len(rates) / 100), len(failing))
    after = rates.copy()
    after[rng.choice(passing, count, replace=False)] = 0.003
    after[rng.choice(failing, count, replace=False)] = 0.997
    return after


def simulate_comparisons(
    rng: Rng,
    trials: int,
    points: float,
    change: ChangeFunction = populations.break_cases,
    *,
    cases: int = 400,
    flaky: float = 0.24,
    history_runs: int = 0,
) -> ComparisonOutcome:
    """Return the outcome of `trials` comparisons in which `change` costs head `points`."""
    rows = []
    for _ in range(trials):
        base = populations.generate_rates(rng, cases, flaky)
        head = change(rng, base, points) if points else base
        rows.append(_simulate_comparison(rng, base, head, history_runs))
    return ComparisonOutcome(*np.mean(rows, axis=0).tolist())


def find_fixed_repeats(
    rng: Rng, trials: int, points: float, cases: int, power: float, false_alarm_rate: float
) -> int:
    """Return the draws per case with which one test of the total reaches `power`.

    The test is a permutation test stratified by case, at the level `false_alarm_rate`. It is more
    powerful than the paired interval, and spends none of its level on segments.
    """
    base = np.array([populations.generate_rates(rng, cases) for _ in range(trials)])
    head = np.array([populations.break_cases(rng, rates, points) for rates in base])
    repeats = 0
    while True:
        repeats += 1
        base_passes, head_passes = rng.binomial(repeats, base), rng.binomial(repeats, head)
        passes = base_passes + head_passes
        variance = (passes * (2 * repeats - passes) / (2 * repeats - 1)).sum(axis=1)
        z = (base_passes - head_passes).sum(axis=1) / np.sqrt(variance)
        if np.mean(z > -NORMAL.inv_cdf(false_alarm_rate)) >= power:
            return repeats


def _simulate_comparison(rng: Rng, base: Rates, head: Rates, history_runs: int) -> list[float]:
    remaining_draws = compute_default_max_redraws(len(base))

    def redraw(requested: Mapping[str, int]) -> tuple[PassCountsByCase, PassCountsByCase]:
        nonlocal remaining_draws
        remaining_draws -= 2 * sum(requested.values())
        if remaining_draws < 0:
            return {}, {}
        return populations.redraw(rng, base, requested), populations.redraw(rng, head, requested)

    segments = populations.build_segments(len(base), _SEGMENT_COUNT)
    counts = populations.draw(rng, base), populations.draw(rng, head)
    history = populations.draw(rng, base, history_runs) if history_runs else None
    result = compare_with_redraws(*counts, redraw, segments=segments, history=history)
    comparison = apply_redraw_result(compare_pass_counts(*counts, segments), *counts, result)
    for change in (comparison.overall, *comparison.segments.values()):
        assert change.interval.low <= change.delta <= change.interval.high
    total = comparison.overall
    return [
        total.verdict == "regressed",
        comparison.verdict == "regressed",
        comparison.verdict == "unconfirmed",
        1 + result.redraw_count / (2 * len(base)),
        total.detectable_drop,
        total.interval.low - 1e-9 <= 100 * (head - base).mean() <= total.interval.high + 1e-9,
    ]
