"""How often bisection names the correct commit, and what it spends."""

from typing import NamedTuple

from eval_pipeline.stats.bisection import bisect_commits, estimate_draws
from eval_pipeline_tests.support.simulations import populations
from eval_pipeline_tests.support.simulations.alerts import ChangeFunction
from eval_pipeline_tests.support.simulations.populations import Rng

SUSPECTS, CASES = 30, 400


class SearchRates(NamedTuple):
    correct: float
    wrong: float
    quoted_runs: float
    mean_runs: float
    max_runs: float


def simulate_searches(
    rng: Rng, trials: int, points: float, change: ChangeFunction = populations.break_cases
) -> SearchRates:
    """Return the accuracy and the cost in full runs, with one stored run at each end."""
    ids = populations.list_case_ids(CASES)
    correct = wrong = quoted = 0
    costs = []
    for _ in range(trials):
        good = populations.generate_rates(rng)
        bad = change(rng, good, points)
        culprit = int(rng.integers(1, SUSPECTS + 1))
        rates = [good] * culprit + [bad] * (SUSPECTS + 1 - culprit)
        stored = {0: populations.draw(rng, good), SUSPECTS: populations.draw(rng, bad)}
        quoted += estimate_draws(len(rates), ids, stored).expected_draws
        result = bisect_commits(
            len(rates),
            ids,
            stored,
            lambda commit, requested, rates=rates: populations.redraw(
                rng, rates[commit], requested
            ),
        )
        is_correct = points > 0 and result.culprit == culprit
        correct += is_correct
        wrong += result.culprit is not None and not is_correct
        costs.append(result.draws / CASES)
    mean = sum(costs) / trials
    return SearchRates(correct / trials, wrong / trials, quoted / trials / CASES, mean, max(costs))
