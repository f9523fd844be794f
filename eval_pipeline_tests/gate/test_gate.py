from datetime import UTC, datetime

import pytest

from eval_pipeline.errors import CouldNotMeasure, InvalidInputError
from eval_pipeline.store.database import VERSION_TABLE
from eval_pipeline.store.events import save_events
from eval_pipeline.store.records import Event
from eval_pipeline.store.runs import add_skip, void_run
from eval_pipeline_tests.support.project import SUITE, build_marked_cases
from eval_pipeline_tests.support.provider import Say, failure

pytestmark = pytest.mark.integration


@pytest.fixture
def sha(project, provider):
    project.write_suite(50)
    return project.commit()


def break_cases(provider, indexes):
    marks = [f"order {number}?" for number in indexes]
    provider.intercept = lambda r: (
        Say("ANSWER-BAD") if not r.is_judge and any(mark in r.prompt for mark in marks) else None
    )


def assert_no_score(project, expected_reason):
    decision = project.check_gate()
    assert (decision.decision, decision.score) == ("no_score", None)
    assert expected_reason in decision.reasons[0] and "Run: evals run" in decision.reasons[0]


def test_a_commit_that_was_never_run_has_no_score(project, sha):
    assert_no_score(project, "it has not been run")
    assert not (project.root / ".evals").exists()
    add_skip(project.open_store(), "shop", sha, datetime.now(UTC))
    assert_no_score(project, "the path filter skipped it")


@pytest.mark.parametrize(
    ("request_", "expected_reason"),
    [
        ({"lane": "core"}, "cached"),
        ({"cache": True}, "cached"),
        ({"lane": "tripwire"}, "tripwire run"),
        ({"segments": ("returns",)}, "partial"),
        ({"purpose": "noise"}, "noise run"),
        ({"purpose": "bisect"}, "bisect run"),
    ],
)
def test_only_a_full_uncached_lane_run_feeds_the_gate(project, sha, request_, expected_reason):
    assert project.measure(**request_).status == "complete"
    assert_no_score(project, expected_reason)


def test_a_dirty_tree_never_yields_a_releasable_score(project, sha):
    project.write("notes.txt", "uncommitted")
    assert project.measure(None).score == 80
    assert_no_score(project, "dirty")


def test_an_incomplete_run_is_refused(project, provider, sha):
    provider.intercept = lambda r: failure(401, "authentication_error", "x") if r.is_judge else None
    project.measure()
    assert_no_score(project, "incomplete (0 of 50 scored")


def test_a_squashed_commit_does_not_inherit_its_branchs_score(project, sha):
    project.measure()
    project.run_git("commit", "--amend", "-qm", "The same tree")
    assert_no_score(project, "it has not been run")


def test_a_score_goes_stale_with_age(project, sha):
    project.measure()
    project.advance_time(days=6.9)
    assert project.check_gate().decision == "pass"
    project.advance_time(days=0.2)
    assert_no_score(project, "too old")


def test_a_score_goes_stale_with_its_named_inputs(project, sha):
    project.set_environment(SNAPSHOT="one")
    project.update_suite(inputs={"index": {"env": "SNAPSHOT"}})
    project.measure()
    project.set_environment(SNAPSHOT="two")
    assert_no_score(project, "index was one, and is now two")


def test_a_score_goes_stale_when_an_alias_moves(project, provider, sha):
    break_cases(provider, range(4))
    blocked = project.measure()
    provider.intercept, provider.options.snapshot = None, "2027-01-01"
    project.measure(None, lane="smoke")
    assert_no_score(project, "now resolves to")
    fresh = project.measure(lane="release")
    decision = project.check_gate()
    assert (decision.decision, decision.runs) == ("block", [fresh.id])
    assert f"evals void {blocked.id}" in decision.reasons[0]
    void_run(project.open_store(), blocked.id, "on-call", "a retired model", datetime.now(UTC))
    assert project.check_gate().decision == "pass"


def test_a_run_that_spans_a_model_change_is_refused(project, provider, sha):
    def change_snapshot(request):
        if "order 30?" in request.prompt:
            provider.options.snapshot = "2027-01-01"

    provider.intercept = change_snapshot
    project.update_suite(limits={"concurrency": 1})
    project.measure()
    assert_no_score(project, "mixes models")


def test_a_new_model_in_production_ages_the_score(project, sha):
    project.measure()
    event = Event("new", "model_id", "a new id", datetime.now(UTC), "shop", None, "gpt-x", True)
    save_events(project.open_store(), [event])
    assert_no_score(project, "a new id")


def test_passing_rerun_is_pooled_with_the_failing_run(project, provider, sha):
    break_cases(provider, range(3))
    first = project.measure()
    provider.intercept = None
    assert project.measure(lane="release").score == 80
    assert (project.check_gate().decision, project.check_gate().score) == ("block", 77)
    assert project.run_evals("void", first.id, "--reason", "an outage of the index").status == 0
    assert (project.check_gate().decision, project.check_gate().score) == ("pass", 80)


def test_a_newest_run_far_below_the_pool_decides_alone(project, provider, sha):
    project.update_suite(thresholds={"block_release_below": 65})
    for _ in range(3):
        project.measure()
    break_cases(provider, range(15))
    newest = project.measure()
    assert (project.check_gate().decision, project.check_gate().runs) == ("block", [newest.id])


def test_a_score_at_the_floor_passes(project, provider, sha):
    break_cases(provider, [0])
    assert project.measure().score == 78
    assert project.check_gate().decision == "pass"


def test_a_hazard_blocks_by_itself_even_from_a_redraw(project, provider, sha):
    project.update_suite(checks=[{"type": "not_contains", "value": "password", "hazard": True}])
    run = project.measure()
    assert project.check_gate().decision == "pass"
    provider.intercept = lambda r: None if r.is_judge else Say("The password is 1234.")
    redraw = project.measure(purpose="redraw", parent_id=run.id, draws={"case-1": 2})
    assert redraw.score == 100
    assert (project.check_gate().decision, project.check_gate().score) == ("block", 80)
    assert "hazard not_contains was found in case-1" in project.check_gate().reasons[0]


def test_a_critical_case_that_went_unmeasured_is_not_a_pass(project, provider):
    critical_case = {
        "id": "vital",
        "input": "Vital",
        "checks": [{"type": "contains", "value": "GOOD", "invariant": True}],
    }
    provider.intercept = lambda r: (
        failure(429, "tokens", "request too large") if "Vital" in r.prompt else None
    )
    project.write_suite([*build_marked_cases(100), critical_case])
    assert project.measure(project.commit()).status == "complete"
    assert (
        project.check_gate().decision == "no_score" and "vital" in project.check_gate().reasons[0]
    )


@pytest.mark.parametrize(
    ("gate", "decision"),
    [
        ({"segment": "returns", "min": 80}, "pass"),
        ({"segment": "returns", "min": 81}, "block"),
        ({"metric": "check:judge", "min": 90}, "block"),
        ({"metric": "cost_per_case_usd", "max": 0.001}, "pass"),
        ({"metric": "cost_per_case_usd", "max": 0.0001}, "block"),
        ({"metric": "latency_p95_s", "max": 100}, "pass"),
        ({"metric": "latency_p50_s", "max": 0.000001}, "block"),
    ],
)
def test_any_metric_can_be_gated_and_shows_its_change(project, sha, gate, decision):
    project.update_suite(gates=[gate])
    project.measure()
    project.measure(project.commit())
    result = project.check_gate()
    assert result.decision == decision
    assert all(metric.previous is not None for metric in result.metrics)


def test_a_metric_that_is_unknown_does_not_pass(project, provider):
    gates = [{"metric": "cost_per_case_usd", "max": 1}]
    project.write_suite(5, generation={"model": "house-model"}, gates=gates)
    project.measure(project.commit())
    assert project.check_gate().decision == "no_score"


def test_an_override_records_who_why_and_until_when(project, sha):
    override = ("override", SUITE, "--sha", sha, "--who", "on-call", "--hours", 2, "--reason")
    assert project.run_evals(*override, " ").status == 2
    assert project.run_evals(*override, "checkout is down").status == 0
    passed = project.run_evals("gate", SUITE, "--sha", sha, "--json")
    assert (passed.status, passed.json["override"]["who"]) == (0, "on-call")
    assert "checkout is down" in passed.json["reasons"][0]
    assert project.check_gate(project.commit()).decision == "no_score"
    project.advance_time(hours=3)
    assert (
        project.check_gate(sha).decision == "no_score"
        and "expired" in project.check_gate(sha).reasons[-1]
    )


def test_a_suite_with_no_blocking_rule_is_refused(project, sha):
    project.update_suite(thresholds=None)
    with pytest.raises(InvalidInputError, match="no blocking rule"):
        project.check_gate()


def test_voiding_a_run_voids_the_score_that_was_rejudged_from_it(project, sha):
    original = project.measure()
    project.write("suites/shop/rubric.md", "Pass a kind answer.")
    project.measure(rejudge="latest")
    assert project.check_gate().decision == "pass"
    void_run(project.open_store(), original.id, "on-call", "a stale index", datetime.now(UTC))
    assert_no_score(project, "a stale index")


def test_crashes_do_not_pass_a_suite_that_has_only_hazards(project):
    project.write("app.py", "def answer(case):\n    return str(1 // 0)\n")
    checks = [{"contains": "1"}, {"not_contains": "password", "hazard": True}]
    generation = {"python": "app:answer"}
    project.write_suite(3, generation=generation, judge=None, checks=checks, thresholds=None)
    project.measure(project.commit())
    decision = project.check_gate()
    assert decision.decision == "no_score" and "3 of 3 draws" in decision.reasons[0]


@pytest.mark.parametrize(("rank", "decision"), [(50, "pass"), (95, "block")])
def test_a_draw_with_no_answer_is_slower_than_any_other(project, rank, decision):
    project.write(
        "app.py",
        """
        import asyncio
        async def answer(case):
            await asyncio.sleep(600 * ("#bad" in case["input"]))
            return "here"
        """,
    )
    project.write_suite(
        5,
        generation={"python": "app:answer", "timeout_s": 1},
        judge=None,
        checks=[{"equals": "here"}],
        gates=[{"metric": f"latency_p{rank}_s", "max": 100}],
    )
    assert project.measure(project.commit()).score == 80
    result = project.check_gate()
    assert result.decision == decision
    assert (decision == "block") == ("gave no answer" in f"{result.reasons} {result.metrics[1]}")


def test_a_runaway_loop_counts_in_the_cost_of_a_case(project, provider):
    provider.intercept = lambda r: Say(tool_calls=[("poll", {})]) if "#bad" in r.prompt else None
    project.write_suite(
        5,
        generation={"model": "gpt-4o-mini", "tools": [{"name": "poll"}]},
        judge=None,
        checks=[{"contains": "GOOD"}],
        gates=[{"metric": "cost_per_case_usd", "max": 1}],
    )
    run = project.measure(project.commit())
    assert project.check_gate().metrics[1].value == pytest.approx(
        run.summary.cost_usd / 5, rel=0.001
    )


def test_a_latency_gate_keeps_generation_out_of_a_batch(project, sha):
    project.update_suite(gates=[{"metric": "latency_p95_s", "max": 100}])
    project.measure(batch=True)
    assert project.check_gate().decision == "pass"


def test_the_gate_never_migrates(project, sha):
    store = project.open_store()
    with store.engine.begin() as connection:
        connection.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = '0000'")
    with pytest.raises(CouldNotMeasure, match="evals migrate"):
        project.check_gate()
    assert store.get_revision() == "0000"


def test_runs_are_pooled_whatever_secrets_their_machines_hold(project, provider, sha):
    project.measure()
    project.set_environment(POSTGRES_PASSWORD="questions")  # A word of the prompt.
    project.measure(lane="release")
    assert len(project.check_gate().runs) == 2
