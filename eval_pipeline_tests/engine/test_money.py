import itertools

import pytest

from eval_pipeline.store.draws import read_verdicts
from eval_pipeline_tests.engine.fixtures import CHECKS_ONLY, build_completion
from eval_pipeline_tests.support.provider import Hang, Respond, failure

pytestmark = pytest.mark.integration


def build_message(speed):
    usage = {"input_tokens": 1000, "output_tokens": 100, "speed": speed}
    return {"content": [], "stop_reason": "end_turn", "usage": usage}


@pytest.mark.parametrize(
    ("model", "reply", "usd"),
    [
        ("gpt-6-luna", build_completion(model="gpt-6-luna", service_tier="default"), 0.00015),
        ("gpt-6-luna", build_completion(model="gpt-6-luna", service_tier="priority"), 0.0003),
        ("claude-opus-5-6", build_message("standard"), 0.006),
        ("claude-opus-5-6", build_message("fast"), 0.012),
    ],
)
def test_a_call_is_priced_at_the_tier_that_served_it(project, provider, model, reply, usd):
    provider.intercept = lambda _: Respond(200, reply)
    project.write_suite(1, generation={"model": model}, **CHECKS_ONLY)
    assert project.measure(None).summary.cost_usd == pytest.approx(usd)


@pytest.mark.parametrize("params", [{"max_completion_tokens": 16000}, {"service_tier": "priority"}])
def test_a_cap_allows_for_params_that_raise_the_cost(project, provider, params):
    generation = {"model": "gpt-6-luna", "params": params}
    project.write_suite(1, generation=generation, limits={"run_usd": 0.003}, **CHECKS_ONLY)
    assert "limits.run_usd" in project.measure(None).summary.stop_reason
    assert not provider.requests


def test_calls_that_timed_out_count_against_a_cap(project, provider):
    provider.intercept = lambda _: Hang()
    generation = {"model": "house", "max_tokens": 1000, "timeout_s": 0.3}
    prices = {"house": {"input": 0, "output": 1000}}
    project.write_suite(
        9, generation=generation, prices=prices, limits={"run_usd": 3}, **CHECKS_ONLY
    )
    assert "timed out" in project.measure(None).summary.stop_reason
    assert len(provider.requests) <= 3


def test_a_batch_does_not_halve_what_the_system_costs_to_run(project, provider):
    project.write_suite(3, **CHECKS_ONLY)
    runs = [project.measure(None, batch=batch) for batch in (False, True)]
    direct, batched = (
        sum(v.cost_usd for v in read_verdicts(project.open_store(), r.id)) for r in runs
    )
    assert batched == pytest.approx(direct)
    assert runs[1].summary.cost_usd == pytest.approx(direct / 2, abs=1e-8)


@pytest.mark.parametrize("fault", [failure(503, "x", "busy"), Respond(200, "<html>Sign in</html>")])
def test_an_outage_does_not_discard_an_overdue_batch(project, provider, fault):
    project.write_suite(3, **CHECKS_ONLY)
    project.commit()
    provider.options.hold_batches = True
    project.measure(lane="weekly", wait_for_batches=False)
    provider.release_batches()
    project.advance_time(days=2)
    provider.intercept = lambda r: None if r.is_model_call else fault
    assert "batch" in project.measure(lane="weekly").summary.stop_reason
    provider.intercept = None
    assert project.measure(lane="weekly").status == "complete"
    assert not any(request.is_model_call for request in provider.requests)


def test_a_key_that_is_refused_while_waiting_for_a_batch_is_named(project, provider):
    project.write_suite(3, **CHECKS_ONLY)
    provider.options.hold_batches, polls = True, itertools.count()
    unauthorized = failure(401, "authentication_error", "revoked")
    provider.intercept = lambda r: unauthorized if r.method == "GET" and next(polls) else None
    run = project.measure(project.commit(), lane="weekly")
    assert run.status == "incomplete" and "revoked" in run.incomplete_reason


def test_a_verdict_is_reused_when_another_check_is_retried(project, provider, tmp_path):
    marker = tmp_path / "marker"
    project.write("rules.py", f"def fine(case, answer):\n    return bool(open({str(marker)!r}))\n")
    checks = [{"type": "python", "value": "rules:fine"}, {"rubric": "No leak.", "hazard": True}]
    project.write_suite(5, checks=checks)
    first = project.measure(project.commit())
    marker.touch()
    second = project.measure()
    assert (first.status, second.id, second.score) == ("incomplete", first.id, 80)
    assert provider.ledger()["judge"]["answered"] == 5
    assert all(v.judge_reply for v in read_verdicts(project.open_store(), first.id, replies=True))
