import pytest

from eval_pipeline.errors import CouldNotMeasure
from eval_pipeline.stats.agreement import (
    BothOrders,
    compute_pairwise_accuracy,
    count_preferences,
    measure_agreement,
)


def test_kappa_and_the_confusion_table():
    table = {(True, True): 20, (True, False): 5, (False, True): 10, (False, False): 15}
    pairs = [pair for pair, count in table.items() for _ in range(count)]
    result = measure_agreement([*pairs, (True, None)])
    assert (result.judged, result.no_verdict, result.agreement, result.confusion) == (
        50,
        1,
        70,
        table,
    )
    assert result.kappa == pytest.approx(0.4)
    assert result.kappa_interval == pytest.approx((0.15, 0.65), abs=0.04)


def test_a_judge_that_passes_everything_has_no_kappa_to_show():
    assert measure_agreement([(True, True)] * 9 + [(False, True)]).kappa == pytest.approx(0)
    assert measure_agreement([(True, True)] * 9).kappa is None
    with pytest.raises(CouldNotMeasure):
        measure_agreement([(True, None)])


def test_perfect_agreement_on_few_items_has_a_wide_interval():
    low, high = measure_agreement([("a", "a"), ("b", "b")] * 5).kappa_interval
    assert low < 0.6 and high == 1


def test_a_split_is_a_tie_and_shows_the_position_bias():
    result = count_preferences([BothOrders("base", "head")] * 30 + [BothOrders("head", "head")] * 2)
    assert (result.ties, result.head_wins, result.always_first, result.always_second) == (
        30,
        2,
        30,
        0,
    )
    assert result.verdict == "no_evidence"
    assert result.position_bias == 93.75 and result.position_bias_interval.low > 0


def test_consistent_preference_for_base_is_a_regression():
    result = count_preferences([BothOrders("base", "base")] * 16 + [BothOrders("head", "head")] * 4)
    assert (result.win_rate, result.verdict) == (20, "regressed")
    assert result.win_rate_interval.low < 20 < result.win_rate_interval.high < 50


def test_a_missing_verdict_is_no_win_no_tie_and_not_right():
    pairs = [BothOrders("head", None), BothOrders(None, None)]
    result = count_preferences(pairs)
    assert (result.measured, result.unmeasured, result.null_verdicts) == (0, 2, 3)
    assert (result.order_agreement, result.same_reply) == (0, 1)
    assert (result.win_rate, result.verdict) == (None, "no_evidence")
    assert compute_pairwise_accuracy(("head", pair) for pair in pairs).points == 25
