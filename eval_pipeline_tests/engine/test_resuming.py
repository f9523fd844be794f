import itertools

import pytest

from eval_pipeline.store.runs import find_runs
from eval_pipeline_tests.support.provider import failure

pytestmark = pytest.mark.integration

NO_QUOTA = failure(429, "insufficient_quota", "insufficient_quota")


def limit_judge_calls(provider, calls):
    count = itertools.count()
    provider.intercept = lambda r: NO_QUOTA if r.is_judge and next(count) >= calls else None


def count_answers(provider):
    ledger = provider.ledger()
    return ledger["generator"]["answered"], ledger["judge"]["answered"]


def test_no_finished_call_is_repeated_and_the_cost_covers_every_attempt(project, provider):
    project.write_suite(10)
    project.commit()
    limit_judge_calls(provider, 6)
    first = project.measure()
    limit_judge_calls(provider, 0)
    second = project.measure()
    provider.intercept = None
    third = project.measure()
    assert (
        "6 of 10 scored" in first.incomplete_reason and "6 of 10 scored" in second.incomplete_reason
    )
    assert (third.id, third.status, third.score) == (first.id, "complete", 80)
    assert count_answers(provider) == (10, 10)
    assert third.summary.cost_usd == pytest.approx(provider.ledger()["usd"], rel=0.001)
    assert third.measured_at == first.measured_at
    assert project.measure().id != first.id


@pytest.mark.parametrize("change", ["rubric", "input", "model", "occasion", "age"])
def test_a_run_is_resumed_only_under_the_same_conditions(project, provider, change):
    project.set_environment(SNAPSHOT="one")
    project.write_suite(10, inputs={"index": {"env": "SNAPSHOT"}})
    project.commit()
    limit_judge_calls(provider, 2)
    first = project.measure(occasion="monday")
    provider.intercept = None
    match change:
        case "rubric":
            project.write("suites/shop/rubric.md", "Pass a kind answer.")
        case "input":
            project.set_environment(SNAPSHOT="two")
        case "model":
            provider.options.snapshot = "2027-01-01"
        case "age":
            project.advance_time(days=8)
    second = project.measure(occasion="tuesday" if change == "occasion" else "monday")
    assert second.id != first.id and (second.status, second.score) == ("complete", 80)
    assert [len(ids) for ids in second.models.values()] == [1, 1]


def test_a_run_stops_before_its_cap_and_resumes_under_a_higher_one(project, provider):
    project.write_suite(100, limits={"run_usd": 0.15})
    project.commit()
    stopped = project.measure()
    assert stopped.status == "incomplete" and "limits.run_usd" in stopped.summary.stop_reason
    assert 0.05 < provider.ledger()["usd"] <= 0.15
    project.update_suite(limits={"run_usd": 5})
    finished = project.measure()
    assert (finished.id, finished.score, count_answers(provider)) == (stopped.id, 80, (100, 100))


def test_the_monthly_cap_stops_every_lane_but_the_release(project, provider):
    project.write_suite(40, limits={"month_usd": 0.25})
    project.commit()
    runs = [project.measure() for _ in range(2)]
    assert [run.status for run in runs] == ["complete", "incomplete"]
    assert runs[1].summary.over_month_cap and provider.ledger()["usd"] <= 0.25
    release = project.measure(lane="release")
    assert release.status == "complete" and release.summary.over_month_cap
    assert len(find_runs(project.open_store())) == 3
