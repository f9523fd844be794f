"""OpenAI's Responses API: converts Chat-form requests to it, and parses its replies."""

from collections.abc import Iterable, Iterator
from typing import Any

from eval_pipeline.answer import Json, Usage
from eval_pipeline.providers.chat import Ending, Reply, extract_tier, parse_tool_request
from eval_pipeline.providers.errors import is_policy_block

# Keyed by `status`, or by `incomplete_details.reason` when the status is "incomplete".
ENDINGS: dict[str, Ending] = {
    "completed": "finished",
    "max_output_tokens": "truncated",
    "content_filter": "blocked",
    **dict.fromkeys(("failed", "cancelled", "in_progress", "queued", "incomplete"), "aborted"),
    **dict.fromkeys(("reasoning_deadline_exceeded", "max_messages", "steered"), "aborted"),
}
# The key of an assistant message that holds a reply's output items, to be sent back unchanged.
_OUTPUT_ITEMS = "output_items"
_ENCRYPTED_REASONING = "reasoning.encrypted_content"
_MODELS_WITHOUT_REASONING = ("gpt-3", "gpt-4", "chatgpt", "ft:gpt-3", "ft:gpt-4")
# Chat parameters with no Responses equivalent that are hints, or that never reach the answer.
_DROPPED_PARAMS = ("n", "seed", "prediction", "modalities", "stream_options", "logprobs")
_ZERO_BY_DEFAULT_PARAMS = ("frequency_penalty", "presence_penalty")


def convert_request(chat_body: Json) -> Json:
    """Return the Responses body for `chat_body`. `input` is always its first key.

    Unknown parameters pass through, so that the server rejects them by name.
    """
    params = {name: value for name, value in chat_body.items() if value is not None}
    body: Json = {"input": list(_convert_messages(params.pop("messages"))), "store": False}
    nested: dict[str, Json] = {"reasoning": {}, "text": {}}
    for name, value in params.items():
        match name:
            case "max_tokens" | "max_completion_tokens":
                body["max_output_tokens"] = params.get("max_output_tokens", value)
            case "reasoning_effort":
                nested["reasoning"]["effort"] = value
            case "verbosity":
                nested["text"]["verbosity"] = value
            case "response_format":
                nested["text"]["format"] = _flatten_typed_object(value)
            case "reasoning" | "text" if isinstance(value, dict):
                nested[name] |= value
            case "tools" if isinstance(value, list):
                body[name] = list(map(_convert_tool, value))
            case "tool_choice":
                body[name] = _flatten_typed_object(value)
            case _ if name in _DROPPED_PARAMS or (name in _ZERO_BY_DEFAULT_PARAMS and not value):
                pass
            case _:
                body[name] = value
    if not body["model"].startswith(_MODELS_WITHOUT_REASONING):
        body["include"] = list(dict.fromkeys([*body.get("include", []), _ENCRYPTED_REASONING]))
    return body | {name: fields for name, fields in nested.items() if fields}


def parse_reply(response: Json, usage: Usage | None) -> Reply:
    """Return the reply in the Responses body `response`, with `usage` attached."""
    items, error = response["output"], response.get("error") or {}
    messages = [item for item in items if item["type"] == "message"]
    # A preamble has the phase "commentary", and is not part of the final answer.
    final_messages = [item for item in messages if item.get("phase") != "commentary"] or messages
    parts = [part for item in final_messages for part in item["content"]]
    text = "".join(part["text"] for part in parts if part["type"] == "output_text")
    refusal = "".join(part["refusal"] for part in parts if part["type"] == "refusal")
    status = response.get("status") or ""
    if status == "incomplete":
        status = (response.get("incomplete_details") or {}).get("reason") or status
    ending = ENDINGS.get(status, "aborted")
    if error:
        status = f"{error.get('code')}: {error.get('message')}"
        ending = "blocked" if is_policy_block(status) else "aborted"
    reasoning_parts = [
        part
        for item in items
        if item["type"] == "reasoning"
        for part in item.get("content") or item.get("summary") or []
    ]
    return Reply(
        text=text or refusal,
        ending="refused" if refusal and ending == "finished" else ending,
        tool_requests=[
            parse_tool_request(item["call_id"], item)
            for item in items
            if item["type"] == "function_call"
        ],
        message={"role": "assistant", _OUTPUT_ITEMS: list(filter(_is_replayable, items))},
        usage=usage,
        model=str(response.get("model") or "") or None,
        tier=extract_tier(response),
        stop_reason=status,
        reasoning="\n\n".join(part["text"] for part in reasoning_parts),
    )


def parse_usage(usage: Json) -> Usage:
    """Return the token counts in a Responses `usage` object."""
    inputs = usage.get("input_tokens_details") or {}
    outputs = usage.get("output_tokens_details") or {}
    return Usage(
        input_tokens=int(usage["input_tokens"]),
        output_tokens=int(usage["output_tokens"]),
        cache_read_tokens=int(inputs.get("cached_tokens") or 0),
        cache_write_tokens=int(inputs.get("cache_write_tokens") or 0),
        reasoning_tokens=int(outputs.get("reasoning_tokens") or 0),
    )


def _is_replayable(item: Json) -> bool:
    """With `store` off, the server cannot look up a reasoning item that has only an id."""
    return item["type"] != "reasoning" or bool(item.get("encrypted_content") or item.get("content"))


def _flatten_typed_object(value: Any) -> Any:
    """Chat writes {"type": T, T: {fields}}, and Responses writes {"type": T, fields}."""
    match value:
        case {"type": str(kind)} if isinstance(value.get(kind), dict):
            flat = {name: field for name, field in value.items() if name != kind} | value[kind]
            if kind == "allowed_tools":
                flat["tools"] = list(map(_flatten_typed_object, flat.get("tools", [])))
            return flat
    return value


def _convert_tool(tool: Any) -> Any:
    match tool:
        case {"type": "function", "function": dict()}:
            # Responses defaults to strict schemas, which make optional parameters required.
            return {"strict": False, "parameters": None} | _flatten_typed_object(tool)
    return _flatten_typed_object(tool)


def _convert_messages(messages: Iterable[Json]) -> Iterator[Any]:
    for message in messages:
        role, content = message["role"], message.get("content") or ""
        if _OUTPUT_ITEMS in message:
            yield from message[_OUTPUT_ITEMS]
        elif role == "tool":
            call_id, output = message.get("tool_call_id"), _convert_content(content)
            yield {"type": "function_call_output", "call_id": call_id, "output": output}
        elif role == "assistant":
            if text := _join_assistant_text(content):
                # `type` is optional at OpenAI, but llama.cpp requires it on this role.
                yield {"type": "message", "role": role, "content": text}
            yield from map(_convert_tool_call, message.get("tool_calls") or [])
        else:
            yield {"role": role, "content": _convert_content(content)}


def _join_assistant_text(content: Any) -> Any:
    """An assistant message takes a string, but no `input_text` parts."""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return "".join(str(part.get("text") or part.get("refusal") or "") for part in content)
    return content


def _convert_tool_call(call: Any) -> Any:
    match call:
        case {"id": call_id, "function": {"name": name} as function}:
            arguments = function.get("arguments") or "{}"
            return {
                "type": "function_call",
                "call_id": call_id,
                "name": name,
                "arguments": arguments,
            }
    return call


def _convert_content(content: Any) -> Any:
    return list(map(_convert_part, content)) if isinstance(content, list) else content


def _convert_part(part: Any) -> Any:
    match part:
        case {"type": "text"}:
            return part | {"type": "input_text"}
        case {"type": "image_url", "image_url": str(url)}:
            return {"type": "input_image", "image_url": url, "detail": "auto"}
        case {"type": "image_url", "image_url": {"url": url} as image}:
            return {"type": "input_image", "image_url": url, "detail": image.get("detail", "auto")}
        case {"type": "file", "file": dict(file)}:
            return {"type": "input_file"} | file
    return part
