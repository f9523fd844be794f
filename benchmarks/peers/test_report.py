import pytest

from benchmarks.peers.measure import Result, measure
from benchmarks.peers.report import format_ratios, select_medians
from benchmarks.peers.rows import build_zero_latency_row


def build_result(tool, seconds, row="faulty", concurrency=None, lost=0, score=80.0):
    return Result(row, tool, concurrency, 400, seconds, 100, lost, score, 0, 2.3, 2.3)


def test_only_a_peer_with_every_case_and_the_right_score_sets_the_pace():
    results = [
        build_result("evals", 12),
        build_result("pydantic-evals", 3, lost=3),
        build_result("promptfoo", 4, concurrency=400, score=79.75),
        build_result("inspect", 10, concurrency=400),
        build_result("inspect", 48),
    ]
    _, against_best, against_inspect = format_ratios(results)
    assert against_best.startswith("MISSED faulty: 1.20 times the time of the best peer (inspect")
    assert against_inspect.startswith("met    4.0 times faster than Inspect's defaults")


def test_a_product_run_that_loses_cases_earns_no_ratio():
    results = [build_result("evals", 1, lost=400, score=None), build_result("inspect", 48)]
    assert list(format_ratios(results)) == ["MISSED faulty: no case lost, and the right score"]


def test_repeats_spare_a_peer_its_wrong_runs_but_not_the_product():
    ours = [build_result("evals", 8), build_result("evals", 9, lost=1), build_result("evals", 7)]
    theirs = [
        build_result("inspect", 1, lost=5),
        *(build_result("inspect", s) for s in (30, 10, 20)),
    ]
    assert [run.seconds for run in select_medians(ours + theirs)] == [9, 20]


@pytest.mark.integration
def test_the_product_is_measured_as_a_whole_process():
    measured = measure(build_zero_latency_row(10), "evals", None)
    assert (measured.score, measured.lost) == (80, 0)
    assert measured.reported_usd == pytest.approx(measured.bill_usd, rel=0.01)
