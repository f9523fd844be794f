"""False alarms, power and cost of the merge lane's and the tripwire's decisions."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from eval_pipeline.stats.regression_detection import (
    OpenDrop,
    OpenScoreConditions,
    decide_merge,
    decide_tripwire,
)
from eval_pipeline_tests.support.simulations import populations
from eval_pipeline_tests.support.simulations.populations import Rates, Rng

ChangeFunction = Callable[[Rng, Rates, float], Rates]


class AlertRates(NamedTuple):
    alerted: float
    draws: float
    """As a multiple of one run's."""


def simulate_merges(
    rng: Rng,
    trials: int,
    points: float,
    change: ChangeFunction = populations.break_cases,
    *,
    runs: int = 10,
    flaky: float = 0.24,
    cases: int = 400,
) -> AlertRates:
    """Return the alert rate and cost when `change` removes `points`, with every condition on.

    There are 8 segments, a 4-point threshold, an anchor and a floor. The floor is 2 points below
    the true score, within reach of noise. With a drop it is far lower, so that it adds no power.
    """
    segments = populations.build_segments(cases, 8)
    alerts = redraws = 0
    for _ in range(trials):
        before = populations.generate_rates(rng, cases, flaky)
        after = change(rng, before, points)
        decision = decide_merge(
            populations.draw(rng, after),
            populations.draw_history(rng, before, runs),
            partial(populations.redraw, rng, after),
            segments=segments,
            floor=100 * after.mean() - (2 if np.isclose(after.sum(), before.sum()) else 20),
            alert_on_drop=4,
            anchor=populations.draw_history(rng, before, runs) if runs == 10 else (),
        )
        # In a swap some segments really do regress; only the total is unchanged.
        ignored = "segment" if change is populations.swap_cases else None
        alerts += any(finding.condition != ignored for finding in decision.findings)
        redraws += decision.redraws
    return AlertRates(alerts / trials, 1 + redraws / trials / cases)


def simulate_gradual_drop(rng: Rng, trials: int) -> float:
    """Return the detection rate of a 3-point drop that is older than the trailing runs."""
    caught = 0
    for _ in range(trials):
        before = populations.generate_rates(rng)
        after = populations.break_cases(rng, before, 3)
        decision = decide_merge(
            populations.draw(rng, after),
            populations.draw_history(rng, after, 10),
            partial(populations.redraw, rng, after),
            anchor=populations.draw_history(rng, before, 10),
        )
        caught += any(finding.condition == "anchor" for finding in decision.findings)
    return caught / trials


class OpenAlertRates(NamedTuple):
    paged: float
    recovered: float
    draws: float


def simulate_open_alert(rng: Rng, trials: int, points: float, scenario: str) -> OpenAlertRates:
    """Simulate the fourth merge after a page; `scenario` is unchanged, reverted or worse."""
    paged = recovered = redraws = 0
    for _ in range(trials):
        good = populations.generate_rates(rng)
        bad = populations.break_cases(rng, good, points)
        now = {"unchanged": bad, "reverted": good, "worse": populations.break_cases(rng, bad, 3)}[
            scenario
        ]
        drop = OpenDrop(
            populations.draw_history(rng, good, 10), populations.draw_history(rng, bad, 4), points
        )
        decision = decide_merge(
            populations.draw(rng, now),
            [*drop.before, *drop.since],
            partial(populations.redraw, rng, now),
            segments=populations.build_segments(400, 8),
            alert_on_drop=4,
            open_alerts=OpenScoreConditions(overall=drop),
        )
        paged += bool(decision.findings)
        recovered += decision.overall == "recovered"
        redraws += decision.redraws
    return OpenAlertRates(paged / trials, recovered / trials, 1 + redraws / trials / 400)


def simulate_tripwire(rng: Rng, trials: int, break_segment: bool) -> AlertRates:
    """Simulate 40 segments of 8 cases after 7 runs; `break_segment` breaks half of the first."""
    segments = populations.build_segments(320, 40)
    alerts = redraws = 0
    for _ in range(trials):
        before = rng.uniform(0.8, 0.98, 320)
        after = before.copy()
        if break_segment:
            after[:4] = 0
        decision = decide_tripwire(
            populations.draw(rng, after),
            populations.draw_history(rng, before, 7),
            partial(populations.redraw, rng, after),
            segments=segments,
        )
        alerts += any(finding.segment == "s0" or not break_segment for finding in decision.findings)
        redraws += decision.redraws
    return AlertRates(alerts / trials, 1 + redraws / trials / 320)
