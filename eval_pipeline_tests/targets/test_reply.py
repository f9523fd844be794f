import pytest

from eval_pipeline.answer import Passage, ToolCall, Usage
from eval_pipeline.errors import ApplicationError, ThrottledError
from eval_pipeline.targets.base import parse_reply


@pytest.mark.parametrize(
    "usage",
    [
        {
            "prompt_tokens": 1000,
            "completion_tokens": 7,
            "prompt_tokens_details": {"cached_tokens": 800},
        },
        {"input_tokens": 1000, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 800}},
        {"input_tokens": 200, "output_tokens": 7, "cache_read_input_tokens": 800},
        {"input_tokens": 1000, "output_tokens": 7, "cache_read_tokens": 800},
    ],
)
def test_every_usage_format_gives_the_same_counts(usage):
    assert parse_reply({"output": "", "usage": usage}, 0).usage == Usage(1000, 7, 800)


def test_what_is_not_reported_stays_unknown():
    answer = parse_reply({"output": "a", "usage": {"total_tokens": 9}, "try_later": False}, 0)
    assert (answer.usage, answer.cost_usd, answer.retrieved) == (None, None, None)
    assert parse_reply({"output": "a", "retrieved": []}, 0).retrieved == []


def test_tool_calls_and_passages_in_either_vendor_s_shape():
    calls = [
        {"name": "refund", "arguments": {"order": 1}},
        {"type": "function", "function": {"name": "refund", "arguments": '{"order": 1}'}},
        {"type": "tool_use", "name": "refund", "input": {"order": 1}},
    ]
    answer = parse_reply({"output": None, "tool_calls": calls, "retrieved": [{"id": 7}, "b"]}, 0)
    assert (answer.output, answer.tool_calls) == ("", [ToolCall("refund", {"order": 1})] * 3)
    assert answer.retrieved == [Passage("7"), Passage(None, "b")]


@pytest.mark.parametrize(("try_later", "seconds"), [(True, None), (0, 0), (2.5, 2.5)])
def test_try_later_takes_precedence_over_output(try_later, seconds):
    with pytest.raises(ThrottledError) as raised:
        parse_reply({"try_later": try_later, "output": "Sorry, busy."}, 0)
    assert raised.value.retry_after_s == seconds


@pytest.mark.parametrize(
    "extra",
    [
        {"output": None},
        {"tool_calls": "refund"},
        {"tool_calls": [{}]},
        {"retrieved": [{"score": 1}]},
        {"usage": {"input_tokens": -1}},
        {"cost_usd": "free"},
        {"model": 4},
    ],
)
def test_a_malformed_reply_is_the_application_s_error(extra):
    with pytest.raises(ApplicationError, match="must be"):
        parse_reply({"output": "a"} | extra, 0)
