"""Small seeded versions of the `redraws` simulation, and the rules for missing draws."""

import numpy as np
import pytest

from eval_pipeline.stats.paired import compare_pass_counts
from eval_pipeline.stats.paired_redraws import apply_redraw_result, compare_with_redraws
from eval_pipeline.stats.pass_counts import PassCount
from eval_pipeline_tests.support.simulations import comparisons, populations
from eval_pipeline_tests.support.simulations.comparisons import simulate_comparisons


@pytest.fixture
def rng():
    return np.random.default_rng(13)


def test_unchanged_commits_have_few_false_alarms_and_redraws(rng):
    outcome = simulate_comparisons(rng, 200, 0)
    assert outcome.any_regressed <= 0.01 and outcome.draws <= 1.4


def test_small_drops_are_caught_with_a_fifth_of_the_fixed_repeats(rng):
    outcome = simulate_comparisons(rng, 80, 2.2)
    assert outcome.total_regressed >= 0.95
    assert comparisons.find_fixed_repeats(rng, 300, 2.2, 400, 0.98, 0.001) >= 5 * outcome.draws
    assert simulate_comparisons(rng, 100, 3, cases=120).total_regressed >= 0.85


@pytest.mark.parametrize("change", [comparisons.swap_whole_cases, populations.swap_cases])
def test_offsetting_fixes_are_no_drop(rng, change):
    assert simulate_comparisons(rng, 60, 2.2, change).any_regressed <= 0.02


def test_the_stated_detectable_drop_is_found_about_80_percent_of_the_time(rng):
    points = simulate_comparisons(rng, 10, 0).detectable_drop
    assert 0.7 <= simulate_comparisons(rng, 100, points).total_regressed <= 0.93

    def compare_runs(points):
        base = populations.generate_rates(rng)
        head = populations.break_cases(rng, base, points)
        return compare_pass_counts(populations.draw(rng, base), populations.draw(rng, head)).overall

    points = np.mean([compare_runs(0).detectable_drop for _ in range(10)])
    assert 0.7 <= np.mean([compare_runs(points).verdict == "regressed" for _ in range(150)]) <= 0.93


@pytest.mark.parametrize("broken_count", [1, 30])
def test_missing_redraws_are_never_no_evidence(broken_count):
    base = {str(index): PassCount(1, 1) for index in range(40)}
    head = base | {str(index): PassCount(0, 1) for index in range(broken_count)}
    result = compare_with_redraws(base, head, lambda _: ({}, {}))
    comparison = apply_redraw_result(compare_pass_counts(base, head), base, head, result)
    assert comparison.verdict == "unconfirmed" and not result.is_complete
