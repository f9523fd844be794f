"""A score within the suite's noise of a rule waits for a release run, which is then final."""

import numpy as np
import pytest

from eval_pipeline.gate.thresholds import CaseMean, estimate_noise
from eval_pipeline.store.draws import list_case_ids
from eval_pipeline.store.runs import find_runs
from eval_pipeline_tests.support.project import SUITE
from eval_pipeline_tests.support.provider import Say
from eval_pipeline_tests.support.simulations.gate import simulate_gate

FLAKY = range(4)


def set_failing_cases(provider, indexes):
    marks = [f"order {index}?" for index in indexes]
    provider.intercept = lambda request: Say(
        "BAD" if any(mark in request.prompt for mark in marks) else "GOOD"
    )


def create_close_call(project, provider, **sections):
    """Return a run that scores 90, after three runs in which the FLAKY cases alternate."""
    sections = {"thresholds": {"block_release_below": 88}} | sections
    project.write_suite(20, judge=None, checks=[{"contains": "GOOD"}], **sections)
    for failing in ([0, 1], [2, 3], [0, 1], [2, 3]):
        set_failing_cases(provider, failing)
        run = project.measure(project.commit())
    return run


def run_release(project, *options):
    return project.run_evals("run", SUITE, "--sha", "HEAD", "--lane", "release", *options)


@pytest.mark.integration
def test_release_run_redraws_the_uncertain_cases_and_is_final(project, provider):
    run = create_close_call(project, provider)
    result = project.run_evals("gate", SUITE, "--sha", "HEAD", "--json")
    assert (result.status, result.json["decision"]) == (3, "no_score")
    assert result.json["interval"][0] < 88 < result.json["interval"][1]
    assert "too close to call" in result.stderr and "--lane release" in result.stderr
    set_failing_cases(provider, [0, 1, 2])
    assert run_release(project).status == 0
    redraws = find_runs(project.open_store(), lane="release")
    assert {each.parent_id for each in redraws} == {run.id}
    case_ids = {case for each in redraws for case in list_case_ids(project.open_store(), each.id)}
    assert case_ids == {f"case-{index}" for index in FLAKY}
    assert sum(each.summary.draws for each in redraws) == 30
    final = project.check_gate()
    assert final.decision == "block" and any("is final" in note for note in final.notes)
    set_failing_cases(provider, [])
    for _ in range(2):
        project.measure(lane="release")
    assert (project.check_gate().decision, project.check_gate().score) == ("block", final.score)


@pytest.mark.integration
def test_spend_cap_ends_the_release_run(project, provider):
    run = create_close_call(project, provider)
    cap_usd = run.summary.cost_usd
    assert run_release(project, "--max-usd", cap_usd).status == 0
    redraws = find_runs(project.open_store(), lane="release")
    assert sum(each.summary.cost_usd or 0 for each in redraws) <= cap_usd
    decision = project.check_gate()
    assert decision.decision == "pass" and any("spend cap" in note for note in decision.notes)


@pytest.mark.integration
def test_segment_and_check_rules_can_be_too_close(project, provider):
    gates = [{"segment": "*", "min": 88}, {"metric": "check:contains", "min": 88}]
    create_close_call(project, provider, thresholds=None, gates=gates)
    names = [metric.name for metric in project.check_gate().metrics if metric.is_too_close]
    assert names == ["score in returns", "score in shipping", "check:contains"]


@pytest.mark.parametrize(
    "scores", [(100, 100, 100, 100), (100, 100, 0, 0), (100, 100, 0, 100, 100, 100)]
)
def test_changes_between_commits_of_a_deterministic_suite_are_not_noise(scores):
    history = [(str(index), {"a": CaseMean(score, 1)}) for index, score in enumerate(scores)]
    assert estimate_noise(history).get_variance("a") == 0


def test_release_run_is_more_accurate_than_one_run():
    rates = simulate_gate(np.random.default_rng(0), 40, 1)
    assert rates.final_error <= 0.05 < rates.single_run_error
    assert rates.max_draws <= 2.5
