import json

import pytest

from eval_pipeline.answer import Usage
from eval_pipeline.errors import InvalidInputError
from eval_pipeline.providers.prices import compute_price_usd
from eval_pipeline.store.draws import read_generations, read_verdicts
from eval_pipeline_tests.support.provider import Respond, Say

pytestmark = pytest.mark.integration

LONG = "Keep to the shop's policies. " * 200
ONE = [{"id": "a", "input": "Where is it?", "expected": "here"}]


def test_both_vendors_bill_cached_tokens_as_cached(project, provider):
    openai = {
        "model": "gpt-4o-mini",
        "choices": [{"finish_reason": "stop", "message": {"content": "hello"}}],
        "usage": {
            "prompt_tokens": 1000,
            "completion_tokens": 0,
            "prompt_tokens_details": {"cached_tokens": 800},
        },
    }
    anthropic = {
        "model": "claude-sonnet-4-5",
        "stop_reason": "end_turn",
        "content": [{"type": "thinking", "thinking": "fail"}, {"type": "text", "text": "pass"}],
        "usage": {"input_tokens": 200, "cache_read_input_tokens": 800, "output_tokens": 0},
    }
    provider.intercept = lambda request: Respond(200, anthropic if request.is_judge else openai)
    project.write_suite(ONE)
    run = project.measure(None)
    assert run.score == 100
    expected = (200 * 0.15 + 800 * 0.075 + 200 * 3 + 800 * 0.3) / 1e6
    assert run.summary.cost_usd == pytest.approx(expected)


def test_later_requests_have_the_headers_that_the_sdk_built_for_the_first(project, provider):
    cases = [{"id": f"c{n}", "input": "Where? " * 10**n, "expected": "here"} for n in range(3)]
    project.write_suite(cases, limits={"concurrency": 1})
    assert project.measure(None).score == 100
    for is_judge in (False, True):
        headers = [dict(each.headers) for each in provider.requests if each.is_judge == is_judge]
        assert len({each.pop("Content-Length") for each in headers}) == 3
        assert headers[1:] == [headers[0]] * 2


def test_an_unknown_price_is_never_zero_and_a_cap_asks_for_one(project, provider):
    project.write_suite(5, generation={"model": "house-model"})
    assert project.measure(None).summary.cost_usd is None
    assert compute_price_usd(Usage(10, 10), ("house-model",), {}) is None
    project.update_suite(limits={"run_usd": 1})
    provider.requests.clear()
    with pytest.raises(InvalidInputError, match="house-model has no known price"):
        project.measure(None)
    assert not provider.requests
    project.update_suite(
        judge=None,
        checks=[{"type": "contains", "value": "GOOD"}],
        prices={"house-model": {"input": 0, "output": 10}},
    )
    assert project.measure(None).summary.cost_usd == pytest.approx(5 * 400 * 10 / 1e6)


def test_the_rubric_is_written_to_the_prompt_cache_once(project, provider):
    provider.options.judge_latency = 0.05
    project.write_suite(30)
    project.write("suites/shop/rubric.md", LONG)
    run = project.measure(None)
    judge = provider.ledger()["judge"]
    assert judge["cache_read_input_tokens"] == 29 * judge["cache_creation_input_tokens"] > 0
    assert run.summary.cost_usd == pytest.approx(provider.ledger()["usd"], rel=0.001)


def test_a_single_call_does_not_pay_to_write_the_cache(project, provider):
    project.write_suite(ONE)
    project.write("suites/shop/rubric.md", LONG)
    project.measure(None)
    assert provider.ledger()["judge"]["cache_creation_input_tokens"] == 0


def test_newer_openai_models_cache_only_the_marked_prefix(project, provider):
    project.write_suite(
        3, generation={"model": "gpt-6-luna", "prompt": "system.md", "max_tokens": 900}
    )
    project.write("suites/shop/system.md", LONG + "The case is {{ id }}.")
    project.measure(None)
    body = provider.requests[0].body
    stable, varying = body["messages"][0]["content"]
    assert body["prompt_cache_options"] == {"mode": "explicit"}
    assert body["max_completion_tokens"] == 900
    assert stable["prompt_cache_breakpoint"] and "case-0" in varying["text"]


def test_anthropics_temperature_is_not_sent_and_the_run_says_so(project, provider):
    judge = {"model": "claude-sonnet-5-5", "prompt": "rubric.md", "temperature": 0}
    project.write_suite(5, judge=judge, generation={"model": "gpt-4o-mini", "temperature": 0.2})
    run = project.measure(project.commit())
    assert run.notices == ["judge.temperature is not sent: Anthropic's API does not accept it"]
    assert {r.body.get("temperature") for r in provider.requests if r.is_judge} == {None}
    assert {r.body.get("temperature") for r in provider.requests if not r.is_judge} == {0.2}


def test_a_vendors_key_does_not_go_to_another_server(project, provider):
    project.set_environment(OPENAI_BASE_URL="http://127.0.0.1:9/v1", LOCAL_KEY="local-key-1234")
    generation = {"model": "local", "base_url": f"{provider.url}/v1"}
    project.write_suite(ONE, generation=generation, judge=None, checks=["contains"])
    project.measure(None)
    project.update_suite(generation=generation | {"api_key_env": "LOCAL_KEY"})
    project.measure(None)
    sent = [
        {k.lower(): v for k, v in r.headers.items()}["authorization"] for r in provider.requests
    ]
    assert sent == ["Bearer unused", "Bearer local-key-1234"]


@pytest.mark.parametrize("model", ["gpt-4o-mini", "claude-haiku-5-5"])
def test_tools_are_stubbed_through_a_scripted_conversation(project, provider, model):
    def run_agent_step(request):
        last = json.dumps(request.body["messages"][-1])
        if "Refund it" in last:
            return Say(tool_calls=[("refund", {"order": 7})])
        return Say("Refunded as R-99." if "R-99" in last else "It is late.")

    provider.intercept = run_agent_step
    case = {
        "id": "a",
        "input": "Where is 7?",
        "turns": ["Refund it"],
        "tool_results": {"refund": "R-99"},
    }
    generation = {"model": model, "tools": [{"name": "refund", "result": "R-0"}]}
    project.write_suite(
        [case], generation=generation, judge=None, checks=[{"type": "contains", "value": "R-99"}]
    )
    run = project.measure(None)
    (generation,) = read_generations(project.open_store(), run.id)
    assert run.score == 100
    assert [(c.name, c.arguments, c.result) for c in generation.answer.tool_calls] == [
        ("refund", {"order": 7}, "R-99")
    ]
    assert [turn["content"] for turn in generation.answer.transcript] == [
        "Where is 7?",
        "It is late.",
        "Refund it",
    ]
    assert generation.answer.cost_usd == pytest.approx(run.summary.cost_usd, abs=1e-8)


def test_a_model_that_never_stops_calling_tools_fails(project, provider):
    provider.intercept = lambda _: Say(tool_calls=[("poll", {})])
    generation = {"model": "gpt-4o-mini", "tools": [{"name": "poll"}], "max_steps": 3}
    project.write_suite(
        ONE, generation=generation, judge=None, checks=[{"type": "not_contains", "value": "x"}]
    )
    (verdict,) = read_verdicts(project.open_store(), project.measure(None).id)
    assert (verdict.outcome, len(provider.requests)) == ("error", 3)
