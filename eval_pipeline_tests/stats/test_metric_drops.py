from itertools import combinations

import numpy as np
import pytest

from eval_pipeline.stats.metric_drops import (
    MetricDraws,
    MetricTest,
    PairedSample,
    decide_metrics,
    is_caused_by_commit,
)
from eval_pipeline_tests.support.simulations.metric_alerts import (
    DISTRIBUTIONS,
    simulate_metric_drops,
)

BASELINE = np.full((100, 10), 4.0)


def decide(initial, redrawn, *, baseline=BASELINE, recovery_limit=None):
    """Return the decision and each round's size. A `redrawn` of None returns no draws."""
    rounds = []

    def load_draws():
        redraws = np.empty((100, 0)) if redrawn is None else np.tile(redrawn, sum(rounds))
        return MetricDraws(baseline, initial, redraws)

    test = MetricTest("grade", "trailing", load_draws, (1, 5), recovery_limit)
    return decide_metrics([test], rounds.append), rounds


def build_run(changes=()):
    return 4.0 + np.pad(np.array(changes, dtype=float), (0, 100 - len(changes)))[:, None]


def compute_exact_p_value(old, new):
    totals = np.zeros(1)
    for row in np.hstack([old, new]):
        sums = [sum(subset) for subset in combinations(row, new.shape[1])]
        totals = np.add.outer(totals, sums).ravel()
    return np.mean(totals <= new.sum() + 1e-9)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_p_value_is_close_to_full_enumeration_and_not_anticonservative(name):
    rng, ratios = np.random.default_rng(1), []
    for _ in range(25):
        draw = DISTRIBUTIONS[name](rng, 5)
        old, new = draw(3, 0), draw(2, rng.uniform(0.3, 1))
        if (exact := compute_exact_p_value(old, new)) < 0.05:
            ratios.append(PairedSample(old, new).p_value / exact)
    # With five cases the p-value is the Chernoff bound, a few times the exact one.
    assert min(ratios) > 0.99 and np.median(ratios) < 5


@pytest.mark.parametrize("runs", [1, 10])
def test_fall_of_0_15_is_caught_among_ten_metrics(runs):
    assert simulate_metric_drops(np.random.default_rng(2), 50, 0.15, runs=runs).alerted >= 0.9


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_unchanged_metrics_rarely_page(name):
    rates = simulate_metric_drops(np.random.default_rng(3), 100, 0, distribution=name, cases=50)
    assert rates.alerted <= 0.01 and rates.draws < 1.5


def test_deterministic_drop_is_confirmed_in_one_round():
    run = build_run([-2] * 5)
    decision, rounds = decide(run, run)
    assert (list(decision.drops.values()), rounds) == (["confirmed"], [1])


@pytest.mark.parametrize(
    "changes", [[], [-1e-9] * 100, [-1] * 24 + [1] * 20, [1] * 50], ids=lambda c: str(sum(c))
)
def test_negligible_or_offsetting_changes_cost_no_redraws(changes):
    decision, rounds = decide(build_run(changes), build_run(changes))
    assert (decision.drops, rounds) == ({}, [])


def test_transient_fault_in_the_run_is_dismissed():
    decision, rounds = decide(build_run([-3] * 100), build_run())
    assert (decision.drops, rounds) == ({}, [1])


@pytest.mark.parametrize(("case_count", "status"), [(2, "unconfirmed"), (20, "significant")])
def test_missing_redraws_never_dismiss_a_suspicion(case_count, status):
    decision, _ = decide(build_run([-3] * case_count), None)
    assert list(decision.drops.values()) == [status]


@pytest.mark.parametrize(
    ("redrawn", "is_recovered"),
    [(build_run(), True), (build_run([-1] * 10), False), (None, False)],
)
def test_recovery_needs_redraws_at_the_earlier_level(redrawn, is_recovered):
    decision, _ = decide(build_run(), redrawn, recovery_limit=0.25)
    assert bool(decision.recoveries) == is_recovered


@pytest.mark.parametrize(("good_loss", "expected"), [(0, True), (1, False), (0.8, True)])
def test_commit_is_the_cause_if_the_good_commit_is_still_better(good_loss, expected):
    good, head = build_run([-good_loss] * 50), build_run([-1] * 50)
    assert is_caused_by_commit(BASELINE, good, head) is expected
    assert is_caused_by_commit(BASELINE, np.empty((100, 0)), head) is None
