"""Which variant is named, from given measurements."""

import numpy as np
import pytest

from eval_pipeline.stats.pass_counts import PassCount
from eval_pipeline.stats.variant_selection import (
    Selection,
    VariantSample,
    compare_variant,
    select_variant,
)
from eval_pipeline_tests.support.simulations.experiments import simulate_experiments

CASES = range(400)
SEGMENTS = {str(case): "refunds" if case < 40 else "orders" for case in CASES}


def build_sample(usd, failed=range(300, 400), unmeasured=()):
    counts = {str(n): PassCount(n not in failed, 1) for n in CASES if n not in unmeasured}
    return VariantSample(counts, None if usd is None else dict.fromkeys(counts, usd))


def select(baseline, **variants):
    comparisons = {
        name: sample and compare_variant(baseline, sample, SEGMENTS, len(variants) + 1, 3)
        for name, sample in variants.items()
    }
    return select_variant("baseline", comparisons)


def test_the_cheapest_variant_within_the_margin_wins():
    worse = build_sample(0.1, failed=range(200, 400))
    selection = select(build_sample(9), medium=build_sample(3), small=build_sample(1), tiny=worse)
    assert selection == Selection("small", None)


def test_an_unknown_price_is_never_the_cheapest():
    assert select(build_sample(9), unpriced=build_sample(None)).winner is None
    assert select(build_sample(None), priced=build_sample(0.01)).winner is None
    assert (
        select(build_sample(9), unpriced=build_sample(None), small=build_sample(1)).winner
        == "small"
    )


def test_the_baseline_wins_only_if_every_other_variant_is_ruled_out():
    assert select(build_sample(1), large=build_sample(9)).winner == "baseline"
    assert select(build_sample(1), large=build_sample(9), incomplete=None).winner is None
    undecided = build_sample(0.1, failed=range(290, 400))
    assert select(build_sample(1), large=build_sample(9), small=undecided).winner is None


def test_a_better_variant_is_named_beside_the_cheapest():
    better = build_sample(9, failed=range(380, 400))
    assert select(build_sample(1), large=better) == Selection("baseline", "large")


def test_a_regressed_segment_excludes_a_variant_with_a_higher_total():
    uneven = build_sample(1, failed=range(30))
    assert select(build_sample(9), small=uneven) == Selection(None, None)


def test_unmeasured_cases_count_against_the_margin():
    assert select(build_sample(9), small=build_sample(1, unmeasured=range(50, 62))).winner is None


def test_intervals_widen_with_the_number_of_variants():
    baseline, variant = build_sample(1), build_sample(1, failed=range(292, 400))
    verdicts = [compare_variant(baseline, variant, None, n, 3).result.verdict for n in (2, 20)]
    assert verdicts == ["regressed", "no_evidence"]


@pytest.mark.parametrize("variant_count", [2, 6])
def test_identical_variants_name_a_winner_at_most_5_percent_of_the_time(variant_count):
    named = simulate_experiments(np.random.default_rng(1), 300, [(0, 1)] * variant_count, cases=200)
    assert named[None] >= 0.95 * 300


def test_a_cheap_variant_beyond_the_margin_rarely_wins_and_an_equal_one_usually_does():
    rng = np.random.default_rng(2)
    assert simulate_experiments(rng, 200, [(0, 1), (3, 0.2)])[1] <= 0.05 * 200
    assert simulate_experiments(rng, 50, [(0, 1), (0, 0.2)], cases=1500)[1] >= 0.8 * 50
