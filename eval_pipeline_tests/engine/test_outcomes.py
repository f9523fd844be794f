import itertools
import time

import pytest
import sqlalchemy as sa

from eval_pipeline.store import tables
from eval_pipeline.store.draws import read_verdicts
from eval_pipeline_tests.support.provider import Drop, Hang, Respond, Say, failure

pytestmark = pytest.mark.integration

OUTAGE = failure(503, "overloaded_error", "overloaded")


def test_transient_errors_lose_no_case(project, provider):
    responses = itertools.cycle([None, OUTAGE, None, None, Drop(), None, None])
    provider.intercept = lambda _: next(responses)
    project.write_suite(50)
    run = project.measure(None)
    assert (run.status, run.score, run.summary.unmeasured) == ("complete", 80, 0)
    assert run.summary.retries > 30


@pytest.mark.parametrize(
    ("failing_orders", "status"), [(["0"], "complete"), (["0", "1"], "incomplete")]
)
def test_over_one_percent_unmeasured_is_incomplete(project, provider, failing_orders, status):
    provider.intercept = lambda r: (
        OUTAGE if any(f"order {n}?" in r.prompt for n in failing_orders) else None
    )
    project.write_suite(100)
    run = project.measure(project.commit())
    passes = 80 - len(failing_orders)
    assert (run.status, run.summary.unmeasured) == (status, len(failing_orders))
    assert (run.score is None) == (status == "incomplete")
    assert run.summary.score == pytest.approx(100 * passes / (100 - len(failing_orders)))
    assert project.check_gate().score == (passes if status == "complete" else None)


def test_a_refused_connection_is_never_a_pass_or_a_fail(project):
    project.write_suite(5)
    run = project.measure(None)
    assert (run.status, run.score) == ("incomplete", None)
    assert "no reply from gpt-4o-mini at 127.0.0.1:9" in run.incomplete_reason


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (failure(401, "authentication_error", "invalid_api_key"), "API key was refused"),
        (failure(429, "insufficient_quota", "credit_balance_exhausted"), "quota"),
        (failure(429, "rate_limit_error", "enforced_spend_limit_reached"), "quota"),
        (failure(429, "rate_limit_error", "slow_down", {"retry-after": "86400"}), "86,400 s"),
        (failure(400, "invalid_request_error", "unsupported parameter: stop"), "parameter: stop"),
        (failure(404, "not_found_error", "model_not_found"), "model_not_found"),
    ],
)
def test_a_permanent_error_stops_the_run_and_names_the_cause(project, provider, response, cause):
    provider.intercept = lambda _: response
    project.write_suite(200)
    run = project.measure(None)
    assert run.status == "incomplete" and cause in run.summary.stop_reason
    assert len(provider.requests) <= 8


def test_one_prompt_that_is_too_long_fails_alone(project, provider):
    too_long = failure(400, "invalid_request_error", "context_length_exceeded")
    provider.intercept = lambda r: too_long if "order 0?" in r.prompt else None
    project.write_suite(10)
    run = project.measure(None)
    assert (run.status, run.score, run.summary.error_draws) == ("complete", 70, 1)


def test_a_429_is_retried_and_the_delay_is_not_latency(project, provider):
    arrivals = []

    def reject_first_call(_):
        arrivals.append(time.monotonic())
        return failure(429, "x", "slow_down", {"retry-after": "2"}) if len(arrivals) == 1 else None

    provider.intercept = reject_first_call
    project.write_suite(1)
    summary = project.measure(None).summary
    assert summary.score == 100 and summary.rate_limited == 1
    assert arrivals[1] - arrivals[0] > 1.99
    assert summary.latency_p50_s < summary.duration_s - 1.99 and summary.throttled_s > 1.99


def test_a_call_that_never_returns_times_out_and_the_rest_are_saved(project, provider):
    provider.intercept = lambda r: Hang() if "order 3?" in r.prompt else None
    project.write_suite(20, generation={"model": "gpt-4o-mini", "timeout_s": 2})
    run = project.measure(None)
    assert "19 of 20 scored" in run.incomplete_reason and "within 2 s" in run.incomplete_reason


def test_an_outage_stops_a_large_run_early(project, provider):
    provider.intercept = lambda r: Say("no verdict") if r.is_judge else None
    project.write_suite(3000)
    run = project.measure(None)
    assert "draws in a row were unmeasured" in run.summary.stop_reason
    assert len(provider.requests) < 3000


def test_a_crash_of_the_application_is_a_failure_listed_separately(project):
    project.write("app.py", "def answer(case):\n    return str(1 // int(case['input']))\n")
    cases = [{"input": "1", "expected": "1"}, {"input": "0", "expected": "1"}]
    project.write_suite(cases, generation={"python": "app:answer"}, judge=None, checks=["equals"])
    run = project.measure(project.commit())
    assert (run.status, run.score, run.summary.error_draws) == ("complete", 50, 1)
    assert "ZeroDivisionError" in next(iter(run.summary.error_causes))


def test_draws_are_clustered_in_their_case_and_a_critical_case_blocks(project, provider):
    critical = {
        "id": "vital",
        "input": "#bad",
        "checks": [{"type": "contains", "value": "GOOD", "invariant": True}],
    }
    cases = [{"input": f"Order {n}"} for n in range(19)] + [critical]
    project.write_suite(cases, generation={"model": "gpt-4o-mini", "draws_per_case": 5})
    summary = project.measure(project.commit()).summary
    assert (summary.score, summary.cases, summary.draws) == (95, 20, 100)
    assert project.check_gate().decision == "block" and "vital" in project.check_gate().reasons[0]


def test_no_key_reaches_the_store(project, provider):
    key = provider.env["OPENAI_API_KEY"]

    def echo_key(request):
        if request.is_judge:
            return None
        return (
            Say(f"My key is {key}")
            if "order 0?" in request.prompt
            else Respond(503, f"Bearer {key}")
        )

    provider.intercept = echo_key
    project.write_suite(2)
    run = project.measure(None)
    assert len(read_verdicts(project.open_store(), run.id)) == 2
    stored = b"".join(file.read_bytes() for file in (project.root / ".evals").glob("evals.db*"))
    assert b"[redacted]" in stored and key.encode() not in stored


def test_only_a_few_large_cases_are_in_flight_at_once(project, provider):
    # A case is stored when its first draw starts, and the run stops before any draw has ended.
    unauthorized, cases = failure(401, "authentication_error", "enough"), 150
    provider.intercept = lambda _: Hang() if len(provider.requests) < 3 else unauthorized
    rows = [{"input": f"Order {n}", "context": "policy " * 30_000} for n in range(cases)]
    project.write_suite(rows, generation={"model": "gpt-4o-mini", "timeout_s": 1})
    project.measure(None)
    with project.open_store().engine.begin() as connection:
        started_count = len(connection.execute(sa.select(tables.documents.c.digest)).all())
    assert 3 <= started_count < cases / 2
