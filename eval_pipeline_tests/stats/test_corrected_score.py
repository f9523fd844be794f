import numpy as np
import pytest

from eval_pipeline.stats.corrected_score import Stratum, estimate_corrected_score
from eval_pipeline_tests.support.simulations.corrected_score import SCENARIOS, simulate_corrections


@pytest.mark.parametrize("name", [name for name in SCENARIOS if "cases" not in SCENARIOS[name]])
def test_interval_covers_the_true_score(name):
    outcome = simulate_corrections(np.random.default_rng(2027), 200, **SCENARIOS[name])
    assert outcome.coverage >= 0.94
    if not SCENARIOS[name]:
        assert abs(outcome.bias) < 0.5 < outcome.judge_bias
        assert outcome.width < outcome.labels_only_width


def test_labelling_every_draw_gives_the_exact_score():
    strata = [Stratum(6, 10, True, passes=5, failures=1), Stratum(3, 10, False, 1, 2)]
    assert estimate_corrected_score(strata, fixed_points=10) == (70, (70, 70))


def test_a_skipped_draw_may_have_either_label():
    assert estimate_corrected_score([Stratum(10, 10, True, passes=8, skips=2)]) == (100, (80, 100))


def test_a_stratum_without_labels_keeps_the_verdict_and_may_be_all_wrong():
    strata = [Stratum(8, 10, True, passes=8), Stratum(2, 10, False)]
    assert estimate_corrected_score(strata) == (80, (80, 100))
