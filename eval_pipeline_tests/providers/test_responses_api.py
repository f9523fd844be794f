"""OpenAI's Responses API, and the choice between it and Chat Completions."""

import shutil
from pathlib import Path

import pytest

from eval_pipeline.store.draws import read_generations
from eval_pipeline_tests.providers.replies import (
    build_chat_reply,
    build_error,
    build_message_item,
    build_responses_reply,
)
from eval_pipeline_tests.support.project import SUITE
from eval_pipeline_tests.support.provider import Say

pytestmark = pytest.mark.integration

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
TOOLS = [{"name": "find", "result": "Lima"}]
CONTAINS_LIMA = [{"type": "contains", "value": "Lima"}]
NEEDS_RESPONSES = build_error(
    400,
    "Function tools with reasoning_effort are not supported for gpt-6-luna in /v1/chat/completions",
)


def reply_with_lima(request):
    if request.path == RESPONSES:
        return build_responses_reply(build_message_item("Lima"))
    return build_chat_reply("Lima")


def measure_generation(project, cases=1, **generation):
    project.write_suite(cases, generation=generation, judge=None, checks=CONTAINS_LIMA)
    return project.measure(None)


@pytest.mark.parametrize(
    ("generation", "expected_path"),
    [
        ({"model": "gpt-6-luna", "tools": TOOLS}, RESPONSES),
        ({"model": "gpt-5.6-sol", "tools": TOOLS}, RESPONSES),
        ({"model": "gpt-5.5-pro"}, RESPONSES),
        ({"model": "gpt-5.1-codex-max"}, RESPONSES),
        ({"model": "gpt-4o-mini", "api": "responses"}, RESPONSES),
        ({"model": "gpt-6-luna"}, CHAT),
        ({"model": "gpt-6-luna", "tools": TOOLS, "params": {"reasoning_effort": "none"}}, CHAT),
        ({"model": "gpt-5.5", "tools": TOOLS}, CHAT),
        ({"model": "openai/gpt-6-luna", "tools": TOOLS}, CHAT),
        ({"model": "gemini-3-pro"}, CHAT),
    ],
)
def test_the_default_api_is_the_one_that_works(project, provider, generation, expected_path):
    provider.intercept = reply_with_lima
    assert measure_generation(project, **generation).score == 100
    assert [request.path for request in provider.requests] == [expected_path]


def test_the_shipped_suite_runs_with_reasoning_on(project, provider):
    for directory in ("suites/order_assist", "datasets"):
        shutil.copytree(Path(__file__).parents[2] / directory, project.root / directory)
    project.commit()

    def call_tool_once(request):
        if request.path == RESPONSES and "call_id" not in request.body["input"][-1]:
            return Say(tool_calls=[("get_order", {"order_id": "123456"})])
        return None

    provider.intercept = call_tool_once
    result = project.run_evals("run", "suites/order_assist/suite.yaml", "--lane", "smoke", "--json")
    assert result.status == 0, result.stderr
    bodies = [request.body for request in provider.requests if request.path == RESPONSES]
    assert sum("call_id" in body["input"][-1] for body in bodies) >= 24
    assert not any("reasoning" in body for body in bodies)
    assert any(item.get("encrypted_content") for item in bodies[-1]["input"])


def test_a_gateway_that_accepts_tools_on_chat_stays_on_chat(project, provider):
    provider.intercept = reply_with_lima
    measure_generation(project, model="gpt-6-luna", tools=TOOLS, base_url=f"{provider.url}/v1")
    assert [request.path for request in provider.requests] == [CHAT]


def test_a_deployment_name_moves_to_responses_when_chat_is_rejected(project, provider):
    provider.intercept = lambda r: NEEDS_RESPONSES if r.path == CHAT else reply_with_lima(r)
    assert measure_generation(project, 30, model="support-prod", tools=TOOLS).score == 100
    assert sum(request.path == RESPONSES for request in provider.requests) == 30


def test_an_explicit_api_is_never_changed(project, provider):
    provider.intercept = lambda r: NEEDS_RESPONSES if r.path == CHAT else reply_with_lima(r)
    run = measure_generation(project, model="gpt-6-luna", tools=TOOLS, api="chat")
    assert "Function tools" in run.summary.stop_reason


def test_a_server_without_responses_falls_back_to_chat(project, provider):
    provider.intercept = lambda r: (
        reply_with_lima(r) if r.path == CHAT else build_error(404, "No route")
    )
    assert measure_generation(project, 30, model="gpt-6-luna", tools=TOOLS).score == 100


def test_a_deployment_gets_the_token_parameter_that_it_asks_for(project, provider):
    error = build_error(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    provider.intercept = lambda r: error if "max_tokens" in r.body else reply_with_lima(r)
    assert measure_generation(project, model="support-prod", max_tokens=50).score == 100
    assert provider.requests[-1].body["max_completion_tokens"] == 50


def test_api_is_refused_for_an_anthropic_model(project):
    project.write_suite(1, generation={"model": "claude-haiku-5-5", "api": "responses"})
    result = project.run_evals("validate", SUITE)
    assert result.status == 2 and "provider: openai" in result.stdout + result.stderr


def test_reasoning_items_are_carried_through_tools_and_turns(project, provider):
    reasoning = {
        "type": "reasoning",
        "id": "rs_1",
        "summary": [{"type": "summary_text", "text": "Look it up."}],
        "encrypted_content": "opaque",
    }
    call = {"type": "function_call", "call_id": "c1", "name": "find", "arguments": '{"q": 1}'}
    preamble = build_message_item("Checking.", phase="commentary")
    first_answer = build_message_item("Found it.")
    replies = [
        build_responses_reply(reasoning, call),
        build_responses_reply(first_answer),
        build_responses_reply(preamble, build_message_item("Lima", phase="final_answer")),
    ]
    provider.intercept = lambda _: replies.pop(0)
    cases = [{"input": "Find it", "turns": ["Where?"]}]
    run = measure_generation(project, cases, model="gpt-6-luna", tools=TOOLS)
    body = provider.requests[-1].body
    assert body["input"] == [
        {"role": "user", "content": "Find it"},
        reasoning,
        call,
        {"type": "function_call_output", "call_id": "c1", "output": "Lima"},
        first_answer,
        {"role": "user", "content": "Where?"},
    ]
    assert (body["store"], body["tools"][0]["strict"]) == (False, False)
    (generation,) = read_generations(project.open_store(), run.id)
    answer = generation.answer
    assert (answer.output, answer.reasoning) == ("Lima", "Look it up.")
    assert [(call.name, call.arguments) for call in answer.tool_calls] == [("find", {"q": 1})]


def test_chat_params_and_messages_are_converted(project, provider):
    provider.intercept = reply_with_lima
    image_url = "data:image/png;base64,AAAA"
    call = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    content = [
        {"type": "text", "text": "Where?"},
        {"type": "image_url", "image_url": {"url": image_url, "detail": "low"}},
    ]
    messages = [
        {"role": "user", "content": content},
        {"role": "assistant", "content": "Checking.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Lima"},
    ]
    schema = {"name": "city", "schema": {"type": "object"}}
    params = {
        "reasoning_effort": "low",
        "max_completion_tokens": 900,
        "verbosity": "low",
        "seed": 1,
        "response_format": {"type": "json_schema", "json_schema": schema},
        "tool_choice": {"type": "function", "function": {"name": "find"}},
    }
    measure_generation(
        project, [{"input": messages}], model="gpt-6-luna", tools=TOOLS, params=params
    )
    body = provider.requests[0].body
    assert body.keys() & params.keys() == {"tool_choice"}
    assert (body["reasoning"], body["max_output_tokens"]) == ({"effort": "low"}, 900)
    assert body["text"] == {"verbosity": "low", "format": {"type": "json_schema"} | schema}
    assert body["tool_choice"] == {"type": "function", "name": "find"}
    assert body["input"][0]["content"] == [
        {"type": "input_text", "text": "Where?"},
        {"type": "input_image", "image_url": image_url, "detail": "low"},
    ]
    assert body["input"][1:] == [
        {"type": "message", "role": "assistant", "content": "Checking."},
        {"type": "function_call", "call_id": "c1", "name": "find", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": "Lima"},
    ]


@pytest.mark.parametrize("batch", [False, True])
def test_generation_and_judge_run_on_responses(project, provider, batch):
    generation = {"model": "gpt-6-luna", "prompt": "system.md", "tools": TOOLS}
    judge = {"model": "gpt-6-luna", "api": "responses", "prompt": "rubric.md"}
    project.write_suite(5, generation=generation, judge=judge)
    project.write("suites/shop/rubric.md", "Pass an answer that helps. " * 200)
    run = project.measure(None, batch=batch)
    direct_calls = [request for request in provider.requests if request.is_model_call]
    calls = provider.batch_items if batch else direct_calls
    assert (run.score, bool(direct_calls)) == (80, not batch)
    assert {call.path for call in calls} == {RESPONSES}
    assert calls[-1].body["text"]["format"]["strict"]
    assert calls[-1].body["input"][0]["content"][0]["prompt_cache_breakpoint"]


@pytest.mark.parametrize(("batch", "discount"), [(False, 1), (True, 0.5)])
def test_responses_are_priced_from_their_usage(project, provider, batch, discount):
    generation = {"model": "gpt-6-luna", "api": "responses"}
    project.write_suite(1, generation=generation, judge=None, checks=CONTAINS_LIMA)
    run = project.measure(None, batch=batch)
    (generation,) = read_generations(project.open_store(), run.id)
    usage = generation.answer.usage
    expected_usd = discount * (usage.input_tokens * 0.1 + usage.output_tokens * 0.5) / 1e6
    assert expected_usd > 0 and run.summary.cost_usd == pytest.approx(expected_usd, abs=1e-8)


def test_cache_reads_and_writes_are_priced(project, provider):
    usage = {
        "input_tokens": 1000,
        "input_tokens_details": {"cached_tokens": 800, "cache_write_tokens": 100},
        "output_tokens": 50,
        "output_tokens_details": {"reasoning_tokens": 40},
    }
    provider.intercept = lambda _: build_responses_reply(build_message_item("Lima"), usage=usage)
    run = measure_generation(project, model="gpt-6-luna", api="responses")
    expected_usd = (100 * 0.1 + 800 * 0.01 + 100 * 0.125 + 50 * 0.5) / 1e6
    assert run.summary.cost_usd == pytest.approx(expected_usd)
