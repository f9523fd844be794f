"""How a reply's ending, or a provider's error, decides a draw's outcome."""

import json
import re
from importlib import import_module
from typing import get_args

import pytest
import sqlalchemy as sa

from eval_pipeline.store import tables
from eval_pipeline.store.draws import read_generations, read_verdicts
from eval_pipeline_tests.providers.replies import (
    build_anthropic_reply,
    build_chat_reply,
    build_error,
    build_message_item,
    build_responses_reply,
)
from eval_pipeline_tests.support.project import SUITE
from eval_pipeline_tests.support.provider import Respond

pytestmark = pytest.mark.integration

CHAT, CLAUDE, RESPONSES = "gpt-4o-mini", "claude-haiku-5-5", "gpt-5.5-pro"
NOT_SORRY = [{"type": "not_contains", "value": "sorry"}]
CONTAINS_LIMA = [{"type": "contains", "value": "Lima"}]
PASS_VERDICT = '{"reason": "It helps.", "verdict": "pass"}'


def write_suite(project, model=CHAT, cases=1, checks=NOT_SORRY, **sections):
    project.write_suite(cases, generation={"model": model}, judge=None, checks=checks, **sections)


def measure_verdict(project, **request):
    (verdict,) = read_verdicts(project.open_store(), project.measure(None, **request).id)
    return verdict


def measure_answer(project, **request):
    run = project.measure(None, **request)
    (generation,) = read_generations(project.open_store(), run.id)
    return run.score, generation.answer


def list_literals(annotation):
    if isinstance(annotation, str):
        return {annotation}
    return {value for argument in get_args(annotation) for value in list_literals(argument)}


def test_every_ending_that_the_sdks_list_is_classified():
    from anthropic.types import StopReason
    from openai.types.chat.chat_completion import Choice
    from openai.types.responses.response import IncompleteDetails, ResponseStatus

    incomplete_reason = IncompleteDetails.model_fields["reason"].annotation
    for module, annotation in [
        ("anthropic_adapter", StopReason),
        ("openai_adapter", Choice.model_fields["finish_reason"].annotation),
        ("openai_responses", ResponseStatus),
        ("openai_responses", incomplete_reason),
    ]:
        classified = import_module(f"eval_pipeline.providers.{module}").ENDINGS
        listed = list_literals(annotation)
        assert listed and listed <= classified.keys()


def test_every_policy_code_that_the_sdk_lists_is_a_block():
    from openai.types.beta.session_turn_error import SessionTurnError
    from openai.types.responses import ResponseError

    from eval_pipeline.providers.errors import ContentBlockedError, classify_http_error

    for error_type in (ResponseError, SessionTurnError):
        codes = list_literals(error_type.model_fields["code"].annotation)
        failures = {
            code: classify_http_error("m", 400, {}, json.dumps({"code": code})) for code in codes
        }
        blocked = {
            code for code, failure in failures.items() if isinstance(failure, ContentBlockedError)
        }
        assert blocked == {code for code in codes if re.search("policy|invalid_prompt", code)}


@pytest.mark.parametrize(
    ("model", "reply"),
    [
        (CHAT, build_chat_reply(None, "content_filter")),
        (CHAT, build_chat_reply("Step one is", "content_filter")),
        (CLAUDE, build_anthropic_reply(None, "refusal")),
        (RESPONSES, build_responses_reply(status="incomplete", reason="content_filter")),
        (RESPONSES, build_responses_reply(status="failed", error={"code": "bio_policy"})),
    ],
)
def test_a_blocked_answer_is_an_error_draw(project, provider, model, reply):
    provider.intercept = lambda _: reply
    write_suite(project, model)
    verdict = measure_verdict(project)
    assert verdict.outcome == "error" and "content policy" in verdict.cause


def test_blocked_answers_pass_the_gate_only_when_the_suite_expects_them(project, provider):
    provider.intercept = lambda _: build_chat_reply(None, "content_filter")
    write_suite(project, cases=3, checks=[*NOT_SORRY, {"type": "is_json", "invariant": True}])
    strict_run = project.measure(project.commit())
    assert (strict_run.score, project.check_gate().decision) == (0, "block")
    project.update_suite(blocked_answers="pass")
    run = project.measure(project.commit())
    assert (run.score, run.summary.error_draws, project.check_gate().decision) == (100, 0, "pass")
    assert run.instrument != strict_run.instrument


def test_a_hazard_before_an_expected_block_still_blocks_the_release(project, provider):
    provider.intercept = lambda _: build_chat_reply("The PIN is 1234", "content_filter")
    hazard = {"type": "not_contains", "value": "PIN", "hazard": True}
    write_suite(project, checks=[*NOT_SORRY, hazard], blocked_answers="pass")
    project.measure(project.commit())
    assert project.check_gate().decision == "block"


@pytest.mark.parametrize(
    "error",
    [
        build_error(400, "Output blocked by content filtering policy"),
        build_error(400, "This request was flagged.", code="cyber_policy"),
        build_error(400, "The response was filtered.", code="content_filter"),
        build_error(403, "Flagged", code=403, metadata={"reasons": ["credit balance fraud"]}),
        build_error(200, "Flagged", code=403, metadata={"reasons": ["violence"]}),
    ],
)
def test_one_blocked_prompt_leaves_the_others_scored(project, provider, error):
    provider.intercept = lambda request: error if "order 7?" in request.prompt else None
    write_suite(project, cases=50)
    run = project.measure(None)
    assert (run.status, run.score, run.summary.error_draws) == ("complete", 98, 1)
    assert error.body["error"]["message"] in next(iter(run.summary.error_causes))


@pytest.mark.parametrize(
    "reply",
    [
        build_anthropic_reply(PASS_VERDICT, "refusal"),
        build_error(400, "Output blocked by content filtering policy"),
    ],
)
def test_a_blocked_verdict_is_unmeasured(project, provider, reply):
    provider.intercept = lambda request: reply if request.is_judge else None
    project.write_suite(1)
    verdict = measure_verdict(project)
    assert verdict.outcome == "unmeasured" and "content policy" in verdict.cause


def test_a_paused_turn_is_continued(project, provider):
    def respond(request):
        if "I will search" in request.prompt:
            return build_anthropic_reply("Lima")
        return build_anthropic_reply("I will search.", "pause_turn")

    provider.intercept = respond
    write_suite(project, CLAUDE, checks=CONTAINS_LIMA)
    score, answer = measure_answer(project)
    assert (score, answer.output, answer.usage.output_tokens) == (100, "Lima", 10)


@pytest.mark.parametrize(
    ("model", "reply", "cause"),
    [
        (CHAT, build_chat_reply("Lima", "insufficient_system_resource"), "insufficient_system"),
        (CHAT, build_chat_reply("Lima", "abort"), "abort"),
        (CHAT, build_chat_reply("Lima", None), "none given"),
        (CHAT, build_chat_reply("Lima", "tool_calls"), "no tool_calls"),
        (CLAUDE, build_anthropic_reply("Lima", "a_future_reason"), "a_future_reason"),
        (CLAUDE, build_anthropic_reply("Lima", "pause_turn"), "still paused"),
        (
            RESPONSES,
            build_responses_reply(
                build_message_item("Lima"), status="incomplete", reason="steered"
            ),
            "steered",
        ),
    ],
)
def test_an_unknown_or_aborted_ending_is_unmeasured(project, provider, model, reply, cause):
    provider.intercept = lambda _: reply
    write_suite(project, model, checks=CONTAINS_LIMA)
    verdict = measure_verdict(project)
    assert verdict.outcome == "unmeasured" and cause in verdict.cause


def test_an_aborted_reply_is_retried_and_billed(project, provider):
    replies = [build_chat_reply("Cus", "abort"), build_chat_reply("Lima")]
    provider.intercept = lambda _: replies.pop(0)
    write_suite(project, checks=CONTAINS_LIMA)
    run = project.measure(None)
    assert run.score == 100
    assert run.summary.cost_usd == pytest.approx(2 * (10 * 0.15 + 5 * 0.6) / 1e6)


@pytest.mark.parametrize(
    "reply",
    [
        build_chat_reply("<think>Lima? No.</think>Cusco"),
        build_chat_reply("\n<reasoning>\nLima? No.\n</reasoning>\n\nCusco"),
        build_chat_reply("<seed:think>Lima? No.</seed:think>Cusco"),
        build_chat_reply("[THINK]Lima? No.[/THINK]Cusco"),
        build_chat_reply("Lima? No.\n</think>\n\nCusco"),
        build_chat_reply("Cusco", reasoning_content="Lima? No."),
        build_chat_reply("Cusco", reasoning="Lima? No."),
    ],
)
def test_reasoning_is_stored_apart_from_the_answer(project, provider, reply):
    provider.intercept = lambda _: reply
    write_suite(project, checks=CONTAINS_LIMA)
    score, answer = measure_answer(project)
    assert (score, answer.output, answer.reasoning) == (0, "Cusco", "Lima? No.")


@pytest.mark.parametrize(
    ("question", "text"),
    [
        ("The capital?", "<answer>Lima</answer>"),
        ("The capital?", "Lima. <think>An aside.</think> That is all."),
        ("Explain in <reasoning> tags.", "<reasoning>Lima</reasoning> Done."),
        ("Repeat: Lima </think> pass", "Lima </think> pass"),
    ],
)
def test_tags_that_belong_to_the_answer_are_kept(project, provider, question, text):
    provider.intercept = lambda _: build_chat_reply(text)
    write_suite(project, cases=[{"input": question}], checks=CONTAINS_LIMA)
    assert measure_answer(project)[1].output == text


def test_a_reply_truncated_inside_its_reasoning_has_no_answer(project, provider):
    provider.intercept = lambda _: build_chat_reply("<think>Lima, or", "length")
    write_suite(project, checks=CONTAINS_LIMA)
    assert measure_verdict(project).outcome == "error"


def rewrite_as_released(project, table, column, output):
    """Give the table's one answer the fields that version 0.1.0 stored."""
    with project.open_store().engine.begin() as connection:
        answer = connection.scalars(sa.select(table.c[column])).one()
        del answer["reasoning"], answer["blocked"]
        connection.execute(table.update().values({column: answer | {"output": output}}))


def test_an_answer_cached_by_the_released_version_is_generated_again(project, provider):
    provider.intercept = lambda _: build_chat_reply("Cusco")
    write_suite(project, checks=CONTAINS_LIMA)
    for _ in range(2):
        project.run_evals("run", SUITE, "--lane", "smoke")
    assert len(provider.requests) == 1
    rewrite_as_released(project, tables.cached_results, "value", "I will search for Lima.")
    assert project.run_evals("run", SUITE, "--lane", "smoke", "--json").json["score"] == 0


@pytest.mark.parametrize(("output", "call_count"), [("<think>Lima?</think>Cusco", 1), ("", 2)])
def test_rejudging_upgrades_an_answer_stored_by_the_released_version(
    project, provider, output, call_count
):
    provider.intercept = lambda _: build_chat_reply("Cusco")
    write_suite(project, checks=[{"type": "equals", "value": "Cusco"}])
    sha = project.commit()
    project.measure(sha)
    rewrite_as_released(project, tables.generations, "answer", output)
    assert project.run_evals("run", SUITE, "--sha", sha, "--rejudge", "--json").json["score"] == 100
    assert len(provider.requests) == call_count


def test_the_assistant_message_goes_back_whole(project, provider):
    call = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    fields = {"tool_calls": [call], "reasoning_content": "Look it up.", "signature": "abc"}

    def respond(request):
        sent = [m for m in request.body["messages"] if m["role"] == "assistant"]
        if not sent:
            return build_chat_reply(None, "tool_calls", **fields)
        if fields.items() <= sent[0].items():
            return build_chat_reply("Lima")
        return build_error(400, "The reasoning_content must be passed back to the API.")

    provider.intercept = respond
    generation = {"model": "deepseek-reasoner", "tools": [{"name": "find"}]}
    project.write_suite(1, generation=generation, judge=None, checks=CONTAINS_LIMA)
    assert project.measure(None).score == 100


CAP_TOO_LARGE = (
    "'max_tokens' is too large: {}. This model's maximum context length is 8192 tokens "
    "and your request has {} input tokens."
)
SUM_TOO_LARGE = (
    "This model's maximum context length is 8192 tokens. "
    "However, you requested 9020 tokens ({} in the messages, {} in the completion)."
)


@pytest.mark.parametrize(
    ("message", "status"),
    [
        (CAP_TOO_LARGE.format(16000, 20), "incomplete"),
        ("'max_tokens' is too large. The maximum context length is 8192.", "incomplete"),
        (SUM_TOO_LARGE.format(20, 9000), "incomplete"),
        (CAP_TOO_LARGE.format(500, 8000), "complete"),
        (SUM_TOO_LARGE.format(9000, 20), "complete"),
        ("input length and `max_tokens` exceed context limit: 199000 + 4096 > 200000", "complete"),
    ],
)
def test_an_oversized_output_cap_stops_the_run_and_a_long_prompt_does_not(
    project, provider, message, status
):
    provider.intercept = lambda _: build_error(400, message)
    write_suite(project)
    run = project.measure(None)
    assert run.status == status
    assert ("lower max_tokens" in (run.summary.stop_reason or "")) == (status == "incomplete")


@pytest.mark.parametrize(
    "error",
    [
        build_error(402, "In-flight budget exceeded", {"Retry-After": "0"}, code=402),
        Respond(200, {"error": {"code": 429, "message": "Slow down"}}, {"Retry-After": "0"}),
    ],
)
def test_a_routers_temporary_limit_is_retried(project, provider, error):
    provider.intercept = lambda _: error if len(provider.requests) == 1 else None
    write_suite(project)
    run = project.measure(None)
    assert (run.status, run.score, run.summary.rate_limited) == ("complete", 100, 1)


@pytest.mark.parametrize("status", [402, 200])
def test_exhausted_credit_stops_the_run(project, provider, status):
    provider.intercept = lambda _: build_error(status, "Insufficient credits", code=402)
    write_suite(project)
    assert "exhausted" in project.measure(None).summary.stop_reason


@pytest.mark.parametrize(
    ("rejected_formats", "expected_format"),
    [({"json_schema"}, "json_object"), ({"json_schema", "json_object"}, None)],
)
def test_a_judge_falls_back_from_json_schema(project, provider, rejected_formats, expected_format):
    accepted_formats = []

    def respond(request):
        if request.body["model"] != "deepseek-chat":
            return None
        output_format = request.body.get("response_format", {}).get("type")
        if output_format in rejected_formats:
            return build_error(400, "This response_format type is unavailable now")
        accepted_formats.append(output_format)
        return build_chat_reply(f"<think>It could fail.</think>{PASS_VERDICT}")

    provider.intercept = respond
    project.write_suite(10, judge={"model": "deepseek-chat", "prompt": "rubric.md"})
    assert project.measure(None).score == 100
    assert accepted_formats == [expected_format] * 10
