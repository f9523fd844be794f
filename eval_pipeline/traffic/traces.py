"""Assembles the spans of one trace into one conversation with its tool calls and passages."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

from eval_pipeline.answer import Json
from eval_pipeline.conversions import as_text, decode_cell
from eval_pipeline.traffic.messages import (
    Message,
    RecordedCall,
    collect_calls,
    decode_json_text,
    get_answer_text,
    get_first_value,
    parse_messages,
    parse_passages,
    split_last_turn,
)
from eval_pipeline.traffic.records import TrafficRecord
from eval_pipeline.traffic.spans import Span

# The keys under which chains and decorated functions record their request and their answer.
_REQUEST_KEYS = ("input", "question", "query", "message", "prompt", "text")
_ANSWER_KEYS = ("output", "answer", "response", "result", "reply", "text")


class _ModelCall(NamedTuple):
    span: Span
    conversation: list[Json]
    # The input messages after the user's last one: this turn's earlier tool calls and results.
    context: list[Message]
    output: list[Message]


def assemble_record(record_id: str, spans: Iterable[Span], origin: str) -> TrafficRecord | None:
    """Return the last turn of the trace with `spans`, or None if it has no request or no answer.

    The outermost agent or chain span gives the request and the answer if it recorded them.
    Otherwise the last model call does.
    """
    by_id = _merge_spans(spans)
    steps = [span for span in by_id.values() if not _has_ancestor(span, by_id, "auxiliary")]
    # What a tool or a retriever does internally, such as a sub-agent's calls, is not the dialogue.
    dialogue = [span for span in steps if not _has_ancestor(span, by_id, "tool", "retrieval")]
    calls = [_parse_model_call(span) for span in dialogue if span.kind == "model"]
    calls.sort(key=lambda call: call.span.end_s)
    conversation = next((call.conversation for call in reversed(calls) if call.conversation), [])
    turn_start_s = _find_turn_start(calls, conversation)
    calls = [call for call in calls if call.span.end_s > turn_start_s]
    last_output = calls[-1].output if calls else []
    output = get_answer_text(last_output)
    has_ended = any(span.parent_id == "" for span in by_id.values())
    if not has_ended and any(message.calls for message in last_output):
        # The spans that follow the tool call have not been exported yet.
        return None
    agent_messages: list[Message] = []
    if agent := _find_outermost_agent(dialogue, by_id):
        conversation = _read_request(agent, calls) or conversation
        agent_messages = parse_messages(agent.read_output()) or []
        output = get_answer_text(agent_messages) or _read_answer(agent, output)
    requested = _list_requested_calls(calls) or collect_calls(split_last_turn(agent_messages)[1])
    tools = [span for span in dialogue if span.kind == "tool" and span.end_s > turn_start_s]
    tool_calls = _merge_tool_spans(requested, tools)
    is_answered = output or any(message.calls for message in last_output)
    if not conversation or not is_answered:
        return None
    retrievals = [
        span
        for span in steps
        if span.kind == "retrieval"
        and span.end_s > turn_start_s
        and not _has_ancestor(span, by_id, "retrieval")
    ]
    passages = (passage for span in retrievals for passage in parse_passages(span.read_output()))
    answering_call = next((c for c in reversed(calls) if get_answer_text(c.output) == output), None)
    models = [call.span.model for call in (*calls, answering_call) if call and call.span.model]
    return TrafficRecord(
        id=record_id,
        timestamp=datetime.fromtimestamp(min(span.start_s for span in by_id.values()), UTC),
        conversation=conversation,
        output=output,
        tool_calls=[call.to_tool_call() for call in tool_calls],
        retrieved=list(dict.fromkeys(passages)) if retrievals else None,
        model=models[-1] if models else None,
        origin=origin,
        are_tool_calls_recorded=bool(tool_calls or last_output),
    )


def _merge_spans(spans: Iterable[Span]) -> dict[str, Span]:
    """Return `spans` by id in order of start, without repeats and with their log events merged."""
    by_id: dict[str, Span] = {}
    for span in sorted(spans, key=lambda span: span.parent_id is None):
        known = by_id.setdefault(span.span_id, span)
        by_id[span.span_id] = replace(known, attributes=known.attributes | span.attributes)
    return dict(sorted(by_id.items(), key=lambda item: (item[1].start_s, item[1].end_s, item[0])))


def _has_ancestor(span: Span, by_id: dict[str, Span], *kinds: str) -> bool:
    # The bound ends the loop if parent ids form a cycle.
    for _ in by_id:
        if (parent := by_id.get(span.parent_id or "")) is None:
            break
        if (span := parent).kind in kinds:
            return True
    return False


def _parse_model_call(span: Span) -> _ModelCall:
    def parse_value(value: Any, role: str) -> list[Message]:
        return parse_messages(value) or ([] if value is None else [Message(role, as_text(value))])

    messages = parse_value(span.read_input(), "user")
    if system_prompt := span.read_system_prompt():
        messages.insert(0, Message("system", system_prompt))
    output = [] if span.error else parse_value(span.read_output(), "assistant")
    return _ModelCall(span, *split_last_turn(messages), output)


def _find_turn_start(calls: list[_ModelCall], conversation: list[Json]) -> float:
    """Return the end of the last of `calls` that answered an earlier turn of `conversation`."""
    return max(
        (
            call.span.end_s
            for call in calls
            if 0 < len(call.conversation) < len(conversation)
            and call.conversation == conversation[: len(call.conversation)]
        ),
        default=0,
    )


def _find_outermost_agent(spans: list[Span], by_id: dict[str, Span]) -> Span | None:
    """Return the last agent span with content that encloses every model call in `spans`."""
    agents = [
        span
        for span in spans
        if span.kind in ("agent", "other")
        and (span.has_input or span.has_output)
        and not _has_ancestor(span, by_id, "model")
    ]
    outermost = max(agents, key=lambda span: (span.parent_id == "", span.end_s), default=None)
    if outermost is None or outermost.parent_id == "":
        return outermost
    model_starts = [span.start_s for span in spans if span.kind == "model"]
    is_enclosing = not model_starts or outermost.start_s <= model_starts[-1] <= outermost.end_s
    return outermost if is_enclosing else None


def _unwrap_arguments(value: Any) -> Any:
    """Return the arguments in `value`, which Langfuse's decorator records as args and kwargs."""
    if isinstance(value, dict) and value.keys() == {"args", "kwargs"}:
        if not value["args"]:
            return value["kwargs"]
        if not value["kwargs"] and isinstance(value["args"], list) and len(value["args"]) == 1:
            return value["args"][0]
    return value


def _read_request(agent: Span, calls: list[_ModelCall]) -> list[Json]:
    """Return the conversation that `agent` received, with its history if one of `calls` has it."""
    value = _unwrap_arguments(decode_cell(agent.read_input()))
    if isinstance(value, dict) and not parse_messages(value):
        value = get_first_value(value, *_REQUEST_KEYS) or value
    if value is None or (calls and not isinstance(value, str) and not parse_messages(value)):
        return []
    conversation = split_last_turn(parse_messages(value) or [Message("user", as_text(value))])[0]
    histories = [call.conversation for call in calls if call.conversation[-1:] == conversation[-1:]]
    return max([conversation, *histories], key=len)


def _read_answer(agent: Span, model_output: str) -> str:
    """Return the answer that `agent` recorded, or `model_output` if it recorded no text."""
    recorded = agent.read_output()
    if recorded is None or parse_messages(recorded):
        return model_output
    value = decode_cell(recorded)
    if isinstance(value, str):
        return value
    if model_output and value == decode_cell(model_output):
        return model_output
    text = get_first_value(value, *_ANSWER_KEYS) if isinstance(value, dict) else None
    return text if isinstance(text, str) else model_output or as_text(recorded)


def _list_requested_calls(calls: list[_ModelCall]) -> list[RecordedCall]:
    """Return the tool calls that the models in `calls` requested, each once."""
    messages = [message for call in calls for message in (*call.context, *call.output)]
    if any(each.id is None for message in messages for each in message.calls):
        # Without ids, repeats cannot be matched. The last call's input holds the whole turn.
        return collect_calls([*calls[-1].context, *calls[-1].output])
    distinct: dict[str | None, RecordedCall] = {}
    for requested in collect_calls(messages):
        distinct.setdefault(requested.id, requested)
    return list(distinct.values())


def _merge_tool_spans(requested: list[RecordedCall], spans: list[Span]) -> list[RecordedCall]:
    """Return `requested` completed from the tool `spans`, and the calls that only a span shows."""
    calls, unmatched, index = list(requested), list(requested), 0
    for span in spans:
        call_id = get_first_value(span.attributes, "gen_ai.tool.call.id", "tool.id")
        name = str(get_first_value(span.attributes, "gen_ai.tool.name", "tool.name") or span.name)
        arguments = _unwrap_arguments(decode_json_text(span.read_input()))
        result = {"error": span.error} if span.error else decode_json_text(span.read_output())
        call = max(
            (each for each in unmatched if each.name == name),
            key=lambda each: (each.id == call_id, each.arguments == arguments),
            default=None,
        )
        if call is None:
            calls.insert(index, call := RecordedCall(call_id, name, arguments))
        unmatched = [each for each in unmatched if each is not call]
        index = 1 + next(i for i, each in enumerate(calls) if each is call)
        if not call.is_answered:
            call.result = result
    return calls
