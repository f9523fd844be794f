import numpy as np

from eval_pipeline_tests.support.simulations.dataset_edits import simulate_quarter


def test_weekly_edits_neither_page_nor_hide_a_small_drop():
    totals = simulate_quarter(np.random.default_rng(1), weeks=13, merges_per_week=1)
    assert (totals["edit_merges"], totals["paged"]) == (13, 0)
    assert totals["caught"] >= 12
