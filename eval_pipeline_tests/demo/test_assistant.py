"""The demo's scores must come from the assistant's real behaviour at each commit."""

import numpy as np
import pytest

from eval_pipeline.demo.repository import BROKEN_SEGMENT
from eval_pipeline_tests.support.simulations.demo import load_demo_history, simulate_demo


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    return load_demo_history(tmp_path_factory.mktemp("demo"))


def test_the_second_commit_changes_no_pass_rate_and_verdicts_flip(history):
    first, harmless, _ = history.rates
    assert harmless == pytest.approx(first)
    assert 2 * np.mean(first * (1 - first)) > 0.05


def test_the_last_commit_loses_three_points_in_one_segment_and_stays_above_the_floor(history):
    _, harmless, faulty = history.rates
    changed_indexes = np.flatnonzero(harmless != faulty)
    assert {history.segments[str(index)] for index in changed_indexes} == {BROKEN_SEGMENT}
    assert 100 * (harmless - faulty).mean() == pytest.approx(3)
    assert 100 * faulty.mean() > history.floor + 10


def test_redraws_pass_the_harmless_commit_and_blame_the_faulty_one(history):
    rng = np.random.default_rng(2027)
    assert {simulate_demo(rng, history) for _ in range(100)} == {"expected"}
