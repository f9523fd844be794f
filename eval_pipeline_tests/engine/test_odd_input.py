import json

import pytest

from eval_pipeline.errors import InvalidInputError
from eval_pipeline.store.draws import read_generations
from eval_pipeline_tests.engine.fixtures import CHECKS_ONLY, build_completion
from eval_pipeline_tests.support.provider import Respond, Say, failure

pytestmark = pytest.mark.integration

SINGLE_CASE = [{"id": "a", "input": "Where is it?"}]
HUGE_INTEGER = 10**30


def read_answer(project, run):
    return read_generations(project.open_store(), run.id)[0].answer


@pytest.mark.parametrize("batch", [False, True])
def test_a_lone_surrogate_in_a_reply_loses_no_case(project, provider, batch):
    provider.intercept = lambda r: Say("It is here\0 \ud83d") if r.is_model_call else None
    project.write_suite(SINGLE_CASE, **CHECKS_ONLY)
    run = project.measure(None, batch=batch)
    assert (run.score, read_answer(project, run).output) == (100, "It is here\0 ?")
    assert provider.ledger()["generator"]["answered"] == 1


@pytest.mark.parametrize(
    "usage",
    [
        {"total_tokens": 5},
        {"prompt_tokens": None, "completion_tokens": None},
        {"prompt_tokens": 0, "completion_tokens": 0},
        {"prompt_tokens": -5, "completion_tokens": 1},
        {"prompt_tokens": 1e30, "completion_tokens": 1},
        {"prompt_tokens": 1, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 9}},
    ],
)
def test_invalid_usage_keeps_the_answer_and_makes_the_cost_unknown(project, provider, usage):
    provider.intercept = lambda _: Respond(200, build_completion(usage=usage))
    project.write_suite(
        SINGLE_CASE, **CHECKS_ONLY, prices={"gpt-4o-mini": {"input": 1, "output": 1}}
    )
    run = project.measure(None)
    assert (run.score, run.summary.cost_usd, len(provider.requests)) == (100, None, 1)


def test_an_applications_huge_integer_is_stored_and_judged(project, provider):
    reply = {
        "output": "Done.",
        "tool_calls": [{"name": "pay", "arguments": {"cents": HUGE_INTEGER}}],
    }
    project.write("app.py", f"def answer(case):\n    return {reply!r}\n")
    checks = [{"tool_called": "pay"}]
    project.write_suite(SINGLE_CASE, generation={"python": "app:answer"}, checks=checks)
    provider.intercept = lambda _: Say("pass")
    run = project.measure(None)
    assert run.score == 100 and str(HUGE_INTEGER) in provider.requests[0].prompt
    assert json.loads(read_answer(project, run).tool_calls[0].arguments) == {"cents": HUGE_INTEGER}


def test_a_models_deeply_nested_arguments_are_kept_as_text(project, provider):
    nested = "[" * 300 + "]" * 300
    replies = iter([Say(tool_calls=[("find", nested)]), Say("It is here.")])
    provider.intercept = lambda _: next(replies)
    generation = {"model": "gpt-4o-mini", "tools": [{"name": "find"}]}
    project.write_suite(SINGLE_CASE, generation=generation, **CHECKS_ONLY)
    run = project.measure(None)
    assert (run.score, read_answer(project, run).tool_calls[0].arguments) == (100, nested)


@pytest.mark.parametrize("first", [[], [{"type": "text", "text": "\n"}]])
def test_an_empty_answer_is_not_sent_back_to_anthropic(project, provider, first):
    empty = Respond(200, {"content": first, "stop_reason": "end_turn"})
    provider.intercept = lambda r: Say("It is here.") if "Well?" in r.prompt else empty
    cases = [SINGLE_CASE[0] | {"turns": ["Well?"]}]
    project.write_suite(cases, generation={"model": "claude-haiku-5-5"}, **CHECKS_ONLY)
    assert project.measure(None).score == 100
    assert [m["role"] for m in provider.requests[-1].body["messages"]] == ["user", "user"]


def test_a_tool_call_that_was_truncated_is_not_sent_back_without_its_result(project, provider):
    truncated = Say("Let me look", stop="length", tool_calls=[("find", '{"ord')])
    provider.intercept = lambda r: Say("It is here.") if "Well?" in r.prompt else truncated
    generation = {"model": "gpt-4o-mini", "tools": [{"name": "find"}]}
    project.write_suite(
        [SINGLE_CASE[0] | {"turns": ["Well?"]}], generation=generation, **CHECKS_ONLY
    )
    assert project.measure(None).score == 100
    assistant_message = provider.requests[-1].body["messages"][1]
    assert assistant_message == {"role": "assistant", "content": "Let me look"}


def test_a_cases_images_and_tool_messages_reach_anthropic_in_its_format(project, provider):
    urls = ["data:image/png;base64,AAAA", "https://example.com/parcel.png"]
    call = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"id": 7}'}}
    messages = [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": u}} for u in urls]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "shipped"},
    ]
    project.write_suite(
        [{"input": messages}], generation={"model": "claude-haiku-5-5"}, **CHECKS_ONLY
    )
    project.measure(None)
    images, call_message, result_message = provider.requests[0].body["messages"]
    assert [block["source"] for block in images["content"]] == [
        {"type": "base64", "media_type": "image/png", "data": "AAAA"},
        {"type": "url", "url": urls[1]},
    ]
    use = {"type": "tool_use", "id": "c1", "name": "find", "input": {"id": 7}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "shipped"}
    assert call_message == {"role": "assistant", "content": [use]}
    assert result_message == {"role": "user", "content": [result]}


def test_a_rejected_request_names_its_case(project, provider):
    rejected = failure(400, "invalid_request_error", "invalid_image")
    provider.intercept = lambda r: rejected if "order 3?" in r.prompt else None
    project.write_suite(5, **CHECKS_ONLY)
    assert "case-3" in project.measure(None).summary.stop_reason


@pytest.mark.parametrize(
    "params",
    [
        {"model": "gpt-6-luna"},
        {"messages": []},
        {"stream": True},
        {"n": 3},
        {"tools": []},
        {"system": "Be brief."},
        {"max_tokens": "many"},
        {"output_config": "low"},
    ],
)
def test_conflicting_params_are_refused(project, params):
    generation = {"model": "gpt-4o-mini", "prompt": "system.md", "tools": [{"name": "find"}]}
    project.write_suite(SINGLE_CASE, generation=generation | {"params": params})
    with pytest.raises(InvalidInputError, match=f"params: .*{next(iter(params))}"):
        project.load_suite()


def test_a_token_limit_in_params_is_the_systems_own(project, provider):
    provider.intercept = lambda _: Say("It is here, and", stop="max_tokens")
    generation = {"model": "claude-haiku-5-5", "params": {"max_tokens": 5}}
    project.write_suite(SINGLE_CASE, generation=generation, **CHECKS_ONLY)
    assert project.measure(None).score == 100


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("OPENAI_API_KEY", "sk-pasted\u200bkey"),
        ("OPENAI_API_KEY", "sk-pasted\nkey"),
        ("OPENAI_BASE_URL", "http://127.0.0.1:port/v1"),
        ("OPENAI_BASE_URL", "127.0.0.1:9/v1"),
        ("EVALS_DATABASE_URL", "postgresql://evals:half@pasted@127.0.0.1:9/evals"),
    ],
)
def test_an_invalid_variable_is_named_without_its_value(project, variable, value):
    project.write_suite(SINGLE_CASE)
    project.set_environment(**{variable: value})
    with pytest.raises(InvalidInputError, match=variable) as error:
        project.measure(None)
    assert "pasted" not in str(error.value)
