"""A reply in the wire format of each API."""

import itertools
import json
import secrets
import time
from collections import Counter
from typing import Any

from eval_pipeline_tests.support.provider.recorded import CHAT, MESSAGES, RESPONSES, Json, Recorded
from eval_pipeline_tests.support.provider.script import Say

OPENAI_STOPS = {
    "end_turn": "stop",
    "max_tokens": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}
ANTHROPIC_STOPS = {theirs: ours for ours, theirs in OPENAI_STOPS.items()}
RESPONSE_STATUSES = ("completed", "incomplete", "failed", "cancelled", "in_progress", "queued")
# The `Say.stop` values that each SDK lists, after translation. Any other is deliberately invalid.
LISTED_STOPS = {
    CHAT: {*OPENAI_STOPS.values(), "function_call"},
    RESPONSES: {
        *OPENAI_STOPS.values(),
        *RESPONSE_STATUSES,
        "max_output_tokens",
        "max_messages",
        "steered",
        "reasoning_deadline_exceeded",
    },
    MESSAGES: {
        *OPENAI_STOPS,
        "stop_sequence",
        "pause_turn",
        "model_context_window_exceeded",
        "schema_enforcement_failed",
    },
}

_serial = itertools.count(1)


def generate_id(prefix: str) -> str:
    return f"{prefix}{next(_serial)}"


def stop_word(scripted_reply: Say, translations: dict[str, str]) -> str:
    stop = scripted_reply.stop or ("tool_use" if scripted_reply.tool_calls else "end_turn")
    return translations.get(stop, stop)


def build_function_call(name: str, arguments: Any) -> Json:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"name": name, "arguments": text}


def has_listed_stop(path: str, scripted_reply: Say) -> bool:
    translations = ANTHROPIC_STOPS if path == MESSAGES else OPENAI_STOPS
    return stop_word(scripted_reply, translations) in LISTED_STOPS[path]


def count_input_tokens(usage: Counter[str]) -> int:
    cached = usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"]
    return usage["input_tokens"] + cached


def build_openai_cache_usage(usage: Counter[str]) -> Json:
    return {
        "cached_tokens": usage["cache_read_input_tokens"],
        "cache_write_tokens": usage["cache_creation_input_tokens"],
    }


def build_message(request: Recorded, scripted_reply: Say, usage: Counter[str]) -> Json:
    content: list[Json] = []
    if scripted_reply.reasoning or request.uses_reasoning:
        signature = secrets.token_urlsafe()
        content.append(
            {"type": "thinking", "thinking": scripted_reply.reasoning or "", "signature": signature}
        )
    if scripted_reply.text:
        content.append({"type": "text", "text": scripted_reply.text})
    for name, arguments in scripted_reply.list_tool_calls():
        content.append(
            {"type": "tool_use", "id": generate_id("toolu_"), "name": name, "input": arguments}
        )
    stop = "refusal" if scripted_reply.refusal else stop_word(scripted_reply, ANTHROPIC_STOPS)
    details = {
        "type": "refusal",
        "category": "general_harms",
        "explanation": scripted_reply.refusal,
    }
    written = usage["cache_creation_input_tokens"]
    written_1h = written if request.cache_write_ttl == "1h" else 0
    return {
        "id": generate_id("msg_"),
        "type": "message",
        "role": "assistant",
        "content": content,
        "stop_reason": stop,
        "stop_details": details if stop == "refusal" else None,
        "stop_sequence": None,
        "usage": {
            "input_tokens": usage["input_tokens"],
            "output_tokens": usage["output_tokens"],
            "cache_read_input_tokens": usage["cache_read_input_tokens"],
            "cache_creation_input_tokens": written,
            "cache_creation": {
                "ephemeral_5m_input_tokens": written - written_1h,
                "ephemeral_1h_input_tokens": written_1h,
            },
            "output_tokens_details": {"thinking_tokens": usage["reasoning_tokens"]},
        },
    }


def build_chat_completion(request: Recorded, scripted_reply: Say, usage: Counter[str]) -> Json:
    reply: Json = {"role": "assistant", "content": scripted_reply.text}
    if scripted_reply.refusal or request.model_spec.vendor == "openai":
        reply |= {"refusal": scripted_reply.refusal, "annotations": []}
    if scripted_reply.reasoning and request.model_spec.vendor != "openai":
        reply["reasoning_content"] = scripted_reply.reasoning
    if scripted_reply.tool_calls:
        reply["tool_calls"] = [
            {"id": generate_id("call_"), "type": "function", "function": build_function_call(*call)}
            for call in scripted_reply.list_tool_calls()
        ]
    return {
        "id": generate_id("chatcmpl-"),
        "object": "chat.completion",
        "created": int(time.time()),
        "choices": [
            {"index": 0, "finish_reason": stop_word(scripted_reply, OPENAI_STOPS), "message": reply}
        ],
        "usage": {
            "prompt_tokens": count_input_tokens(usage),
            "completion_tokens": usage["output_tokens"],
            "total_tokens": count_input_tokens(usage) + usage["output_tokens"],
            "prompt_tokens_details": build_openai_cache_usage(usage),
            "completion_tokens_details": {"reasoning_tokens": usage["reasoning_tokens"]},
        },
    }


def build_response(request: Recorded, scripted_reply: Say, usage: Counter[str]) -> Json:
    stop = "failed" if scripted_reply.error_code else stop_word(scripted_reply, OPENAI_STOPS)
    if stop in ("stop", "tool_calls"):
        status = "completed"
    else:
        status = stop if stop in RESPONSE_STATUSES else "incomplete"
    item_status = "completed" if status == "completed" else "incomplete"
    output: list[Json] = []
    if scripted_reply.reasoning or request.uses_reasoning:
        summary = (
            [{"type": "summary_text", "text": scripted_reply.reasoning}]
            if scripted_reply.reasoning
            else []
        )
        item = {"id": generate_id("rs_"), "type": "reasoning", "summary": summary}
        output.append(item | {"encrypted_content": secrets.token_urlsafe()})
    parts: list[Json] = []
    if scripted_reply.text:
        parts.append(
            {"type": "output_text", "text": scripted_reply.text, "annotations": [], "logprobs": []}
        )
    if scripted_reply.refusal:
        parts.append({"type": "refusal", "refusal": scripted_reply.refusal})
    if parts:
        item = {"id": generate_id("msg_"), "type": "message", "role": "assistant"}
        output.append(item | {"status": item_status, "content": parts})
    for call in scripted_reply.list_tool_calls():
        item = {"id": generate_id("fc_"), "type": "function_call", "call_id": generate_id("call_")}
        output.append(item | {"status": item_status} | build_function_call(*call))
    reason = {"length": "max_output_tokens", "incomplete": None}.get(stop, stop)
    error_code = scripted_reply.error_code or "server_error"
    return {
        "id": generate_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "status": status,
        "incomplete_details": {"reason": reason} if status == "incomplete" else None,
        "error": {"code": error_code, "message": error_code} if status == "failed" else None,
        "output": output,
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "usage": {
            "input_tokens": count_input_tokens(usage),
            "output_tokens": usage["output_tokens"],
            "total_tokens": count_input_tokens(usage) + usage["output_tokens"],
            "input_tokens_details": build_openai_cache_usage(usage),
            "output_tokens_details": {"reasoning_tokens": usage["reasoning_tokens"]},
        },
    }


def map_calls_to_reasoning(path: str, reply: Json) -> dict[str, Any]:
    """The reasoning in `reply` that must accompany each of its tool calls in a later request."""
    if path == CHAT:
        assistant = reply["choices"][0]["message"]
        reasoning = assistant.get("reasoning_content")
        call_ids = [call["id"] for call in assistant.get("tool_calls", ())]
    else:
        items = reply["content" if path == MESSAGES else "output"]
        reasoning = next((i for i in items if i["type"] in ("thinking", "reasoning")), None)
        calls = (item for item in items if item["type"] in ("tool_use", "function_call"))
        call_ids = [call.get("call_id", call["id"]) for call in calls]
    return dict.fromkeys(call_ids, reasoning) if reasoning else {}


ENVELOPES = {CHAT: build_chat_completion, RESPONSES: build_response, MESSAGES: build_message}


def build_message_events(whole: Json) -> str:
    """An Anthropic message as server-sent events."""
    events = [{"type": "message_start", "message": {**whole, "content": [], "stop_reason": None}}]
    for index, block in enumerate(whole["content"]):
        if block["type"] == "text":
            opening, delta = {**block, "text": ""}, {"type": "text_delta", "text": block["text"]}
        elif block["type"] == "thinking":
            opening = {**block, "signature": ""}
            delta = {"type": "signature_delta", "signature": block["signature"]}
        else:
            opening = {**block, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        events += [
            {"type": "content_block_start", "index": index, "content_block": opening},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    events += [
        {"type": "message_delta", "delta": stop, "usage": whole["usage"]},
        {"type": "message_stop"},
    ]
    return "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)
