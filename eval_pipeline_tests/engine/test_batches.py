import pytest

from eval_pipeline_tests.engine.fixtures import list_direct_calls
from eval_pipeline_tests.support.provider import Say, failure

pytestmark = pytest.mark.integration


def test_the_weekly_lane_costs_half(project, provider):
    project.write_suite(30)
    direct = project.measure(project.commit())
    provider.requests.clear()
    weekly = project.measure(lane="weekly")
    assert (weekly.status, weekly.score, list_direct_calls(provider)) == ("complete", 80, [])
    assert weekly.summary.cost_usd == pytest.approx(direct.summary.cost_usd / 2, rel=0.02)
    total = weekly.summary.cost_usd + direct.summary.cost_usd
    assert total == pytest.approx(provider.ledger()["usd"], rel=0.002)


@pytest.mark.parametrize("option", ["batch_drop", "batch_error", "batch_expire"])
def test_a_resumed_run_collects_its_batches_and_calls_only_for_missing_items(
    project, provider, option
):
    provider.options.hold_batches = True
    setattr(provider.options, option, 1)
    project.write_suite(20)
    project.commit()
    waiting = [project.measure(lane="weekly", wait_for_batches=False) for _ in range(2)]
    assert [run.status for run in waiting] == ["waiting", "waiting"]
    assert project.measure(lane="smoke").status == "complete"
    provider.requests.clear()
    provider.release_batches()
    run = project.measure(lane="weekly")
    assert (run.id, run.score, len(provider.batch_items)) == (waiting[0].id, 80, 40)
    assert sorted(request.is_judge for request in list_direct_calls(provider)) == [False, True]


def test_a_server_without_batches_is_called_directly(project, provider):
    provider.intercept = lambda r: (
        None if r.is_model_call else failure(404, "not_found_error", "no")
    )
    project.write_suite(10)
    run = project.measure(project.commit(), lane="weekly")
    assert (run.score, len(list_direct_calls(provider))) == (80, 20)
    assert "full price" in run.notices[0]


def test_an_unreadable_batched_verdict_is_retried_directly(project, provider):
    provider.intercept = lambda r: Say("Hmm.") if r.is_judge and r.custom_id else None
    project.write_suite(5)
    assert project.measure(project.commit(), lane="weekly").score == 80
    assert len(list_direct_calls(provider)) == 5


def test_a_cap_holds_in_batches(project, provider):
    project.write_suite(100, limits={"run_usd": 0.1})
    run = project.measure(project.commit(), lane="weekly")
    assert "limits.run_usd" in run.summary.stop_reason
    assert 0.03 < provider.ledger()["usd"] <= 0.1
