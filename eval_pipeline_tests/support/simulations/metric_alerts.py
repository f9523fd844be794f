"""False pages, power and cost of the drop alerts on numeric metrics."""

from collections.abc import Callable
from functools import partial

import numpy as np

from eval_pipeline.stats.metric_drops import (
    DrawMatrix,
    MetricDraws,
    MetricTest,
    decide_metrics,
)
from eval_pipeline_tests.support.simulations.alerts import AlertRates, simulate_merges
from eval_pipeline_tests.support.simulations.populations import Rng

# Returns that many draws of each case, after a fall of that size in the mean.
type Sampler = Callable[[int, float], DrawMatrix]


def create_grades(rng: Rng, cases: int, *, is_intermittent: bool = False) -> Sampler:
    """Whole grades from 1 to 5. Each case takes two adjacent ones, with a deviation of 0.5.

    A fall takes a point from random cases or, if `is_intermittent`, from random draws.
    """
    lower, ranks = rng.integers(2, 5, (cases, 1)), rng.permutation(cases)[:, None] / cases

    def draw(count: int, fall: float) -> DrawMatrix:
        has_fallen = (rng.random((cases, count)) if is_intermittent else ranks) < fall
        return 1.0 * lower + (rng.random((cases, count)) < 0.5) - has_fallen

    return draw


def create_additive(noise: Callable[[Rng, tuple[int, int]], DrawMatrix], rng: Rng, cases: int):
    means = rng.uniform(2, 4.5, (cases, 1))
    return lambda count, fall: means - fall + noise(rng, (cases, count))


DISTRIBUTIONS: dict[str, Callable[[Rng, int], Sampler]] = {
    "whole grades": create_grades,
    "intermittent": partial(create_grades, is_intermittent=True),
    "normal": partial(create_additive, lambda rng, shape: rng.normal(0, 0.5, shape)),
    "rare failures": partial(create_additive, lambda rng, shape: -3.0 * (rng.random(shape) < 0.03)),
    "log-normal": partial(create_additive, lambda rng, shape: -0.23 * rng.lognormal(0, 1, shape)),
    "Cauchy": partial(create_additive, lambda rng, shape: 0.1 * rng.standard_cauchy(shape)),
    "deterministic": partial(create_additive, lambda _, shape: np.zeros(shape)),
}


class SimulatedRun:
    """A run of one metric for each of `samplers`, of which the first has fallen by `fall`."""

    def __init__(self, samplers: list[Sampler], fall: float, runs: int) -> None:
        self._samplers = [
            partial(lambda draw, size, count: draw(count, size), draw, fall * (index == 0))
            for index, draw in enumerate(samplers)
        ]
        self._initial = [draw(1) for draw in self._samplers]
        self._redraws = [draw(0) for draw in self._samplers]
        self.redraw_count = 0
        self.tests = [
            MetricTest(str(index), family, partial(self._load, index, draw(runs, 0)), (1, 5))
            for index, draw in enumerate(samplers)
            for family in ("trailing", "anchor")[: 1 + (runs == 10)]
        ]

    def redraw(self, count: int) -> None:
        self.redraw_count += count
        pairs = zip(self._redraws, self._samplers, strict=True)
        self._redraws = [np.hstack([earlier, draw(count)]) for earlier, draw in pairs]

    def _load(self, index: int, baseline: DrawMatrix) -> MetricDraws:
        return MetricDraws(baseline, self._initial[index], self._redraws[index])


def simulate_metric_drops(
    rng: Rng,
    trials: int,
    fall: float,
    *,
    distribution: str = "whole grades",
    runs: int = 10,
    metrics: int = 10,
    cases: int = 400,
    with_score: bool = False,
) -> AlertRates:
    """Return how often the fallen metric is confirmed, or with no `fall` how often any pages.

    The metrics are independent, which is the worst case for false pages. `with_score` adds the
    pages and redraws of an unchanged score, with all of its conditions on.
    """
    pages = redraws = 0.0
    for _ in range(trials):
        samplers = [DISTRIBUTIONS[distribution](rng, cases) for _ in range(metrics)]
        run = SimulatedRun(samplers, fall, runs)
        drops = decide_metrics(run.tests, run.redraw).drops
        score = simulate_merges(rng, 1, 0, runs=runs) if with_score else AlertRates(0, 1)
        pages += bool(score.alerted) or any(test.metric == "0" or not fall for test in drops)
        redraws += run.redraw_count + score.draws - 1
    return AlertRates(pages / trials, 1 + redraws / trials)
