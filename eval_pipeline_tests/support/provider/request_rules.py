"""The vendors' request rules that the SDKs' types cannot express."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from eval_pipeline_tests.support.provider.recorded import CHAT, MESSAGES, RESPONSES, Json, Recorded
from eval_pipeline_tests.support.provider.script import InvalidRequestError

FIRST_VERSION_WITHOUT_SAMPLING = "2026-10-21"
TOOL_NAME_PATTERN = "[a-zA-Z0-9_-]{1,64}"
MAX_CACHE_BREAKPOINTS = 4
MIN_RESPONSES_OUTPUT_TOKENS = 16
NUMERIC_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}


def check_request(request: Recorded, reasoning_by_call_id: Mapping[str, Any]) -> None:
    """Raise InvalidRequestError for the first rule that `request` breaks."""
    if request.body.get("stream") and request.path != MESSAGES:
        raise InvalidRequestError("streaming is not simulated", "stream")
    vendor = request.model_spec.vendor
    if request.path == MESSAGES:
        _check_anthropic_parameters(request)
        if vendor == "anthropic":
            _check_anthropic_messages(request, reasoning_by_call_id)
        return
    if vendor == "openai":
        _check_openai_parameters(request)
        _check_openai_schemas(request)
    if request.path == CHAT:
        _check_chat_messages(request.body["messages"], reasoning_by_call_id)
    else:
        _check_responses_input(request.body, reasoning_by_call_id)


def _check_openai_parameters(request: Recorded) -> None:
    body, spec, model = request.body, request.model_spec, request.body["model"]
    if request.path == CHAT and spec.requires_responses_api:
        message = "This model is only supported in v1/responses and not in v1/chat/completions."
        raise InvalidRequestError(message, "model", status=404)
    effort_param = "reasoning_effort" if request.path == CHAT else "reasoning.effort"
    unsupported = ["max_tokens", "stop"] if spec.supports_reasoning else ["reasoning_effort"]
    unsupported += ["n"] if spec.version >= (5, 6) else ["prompt_cache_options"]
    if request.uses_reasoning:
        unsupported += ["top_p", "logprobs", "top_logprobs"]
        unsupported += ["temperature"] if body.get("temperature") != 1 else []
    rejected = [name for name in unsupported if name in body]
    if request.reasoning_effort and not spec.supports_reasoning:
        rejected.append(effort_param)
    if rejected:
        message = f"Unsupported parameter: '{rejected[0]}' is not supported with this model."
        if rejected[0] == "max_tokens":
            message += " Use 'max_completion_tokens' instead."
        raise InvalidRequestError(message, rejected[0], "unsupported_parameter")
    is_null_effort = body.get("reasoning_effort", "") is None
    if is_null_effort or (request.reasoning_effort == "none" and spec.requires_reasoning):
        value = "null" if is_null_effort else "'none'"
        message = f"Unsupported value: '{effort_param}' does not support {value} with this model."
        raise InvalidRequestError(message, effort_param, "unsupported_value")
    has_chat_tools = request.path == CHAT and body.get("tools")
    if has_chat_tools and spec.version >= (5, 6) and request.uses_reasoning:
        message = (
            f"Function tools with reasoning_effort are not supported for {model} in {CHAT}. "
            f"To use function tools, use {RESPONSES} or set reasoning_effort to 'none'."
        )
        raise InvalidRequestError(message, "reasoning_effort")
    if body.get("max_output_tokens") in range(MIN_RESPONSES_OUTPUT_TOKENS):
        message = f"Invalid 'max_output_tokens': expected a value >= {MIN_RESPONSES_OUTPUT_TOKENS}."
        raise InvalidRequestError(message, "max_output_tokens", "integer_below_min_value")


def _iterate_subschemas(schema: Any) -> Iterator[Json]:
    if not isinstance(schema, dict):
        return
    yield schema
    children = [schema.get("items"), *schema.get("anyOf", ()), *schema.get("allOf", ())]
    for keyword in ("properties", "$defs", "definitions"):
        children += schema.get(keyword, {}).values()
    for child in children:
        yield from _iterate_subschemas(child)


def _check_strict_schema(schema: Json, param: str, vendor: str) -> None:
    problems = []
    if vendor == "openai" and schema.get("type") != "object":
        problems.append("the root must have type 'object'")
    for subschema in _iterate_subschemas(schema):
        is_object = subschema.get("type") == "object" or "properties" in subschema
        if is_object and subschema.get("additionalProperties") is not False:
            problems.append("'additionalProperties' is required to be supplied and to be false")
        if vendor == "openai":
            optional = subschema.get("properties", {}).keys() - set(subschema.get("required", ()))
            problems += [f"'required' must include '{name}'" for name in sorted(optional)]
            problems += [
                f"'{k}' is not permitted" for k in ("allOf", "oneOf", "not") if k in subschema
            ]
        else:
            problems += [f"'{name}' is not supported" for name in NUMERIC_BOUNDS & subschema.keys()]
            if subschema.get("$ref") == "#":
                problems.append("recursive schemas are not supported")
    if problems:
        message = f"Invalid schema for {param}: {problems[0]}."
        raise InvalidRequestError(message, param, "invalid_json_schema")


def _check_tool_name(tool: Json) -> None:
    if "name" in tool and not re.fullmatch(TOOL_NAME_PATTERN, tool["name"]):
        message = f"Invalid tool name {tool['name']!r}: it must match '^{TOOL_NAME_PATTERN}$'."
        raise InvalidRequestError(message, "tools", "invalid_value")


def _check_openai_schemas(request: Recorded) -> None:
    body = request.body
    if request.path == CHAT:
        param, output_format = "response_format", body.get("response_format") or {}
    else:
        param, output_format = "text.format", (body.get("text") or {}).get("format") or {}
    if output_format.get("json_schema", output_format).get("strict"):
        _check_strict_schema(request.schema or {}, param, "openai")
    if output_format.get("type") == "json_object" and "json" not in request.prompt.lower():
        message = f"The input must contain the word 'json' to use '{param}' of type 'json_object'."
        raise InvalidRequestError(message, param)
    for tool in body.get("tools") or ():
        function = tool.get("function", tool)
        _check_tool_name(function)
        if function.get("strict"):
            _check_strict_schema(function.get("parameters") or {}, "tools", "openai")


def _check_chat_messages(messages: list[Json], reasoning_by_call_id: Mapping[str, Any]) -> None:
    pending_ids: set[str] = set()
    for message in [*messages, {"role": "end"}]:
        if message["role"] == "tool":
            if message.get("tool_call_id") not in pending_ids:
                text = "A message with role 'tool' must respond to a preceding 'tool_calls'."
                raise InvalidRequestError(text, "messages")
            pending_ids.remove(message["tool_call_id"])
            continue
        if pending_ids:
            text = f"These tool_call_ids did not have response messages: {sorted(pending_ids)}"
            raise InvalidRequestError(text, "messages")
        pending_ids = {call["id"] for call in message.get("tool_calls") or ()}
        for call_id in pending_ids & reasoning_by_call_id.keys():
            if message.get("reasoning_content") != reasoning_by_call_id[call_id]:
                text = "In thinking mode, `reasoning_content` must be passed back to the API."
                raise InvalidRequestError(text, "messages")


def _check_responses_input(body: Json, reasoning_by_call_id: Mapping[str, Any]) -> None:
    if body.get("previous_response_id"):
        message = f"Previous response with id '{body['previous_response_id']}' not found."
        raise InvalidRequestError(message, "previous_response_id", "previous_response_not_found")
    items = body["input"] if isinstance(body.get("input"), list) else []
    encrypted_by_id: dict[str, str | None] = {}
    pending_ids: set[str] = set()
    for item in items:
        match item.get("type"):
            case "reasoning":
                encrypted_by_id[item["id"]] = item.get("encrypted_content")
                if body.get("store") is False and not item.get("encrypted_content"):
                    message = (
                        f"Item with id '{item['id']}' not found. "
                        "Items are not persisted when `store` is set to false."
                    )
                    raise InvalidRequestError(message, "input", status=404)
            case "function_call":
                pending_ids.add(item["call_id"])
                if issued := reasoning_by_call_id.get(item["call_id"]):
                    if issued["id"] not in encrypted_by_id:
                        message = (
                            f"Item '{item['call_id']}' of type 'function_call' was provided "
                            f"without its required 'reasoning' item: '{issued['id']}'."
                        )
                        raise InvalidRequestError(message, "input")
                    if encrypted_by_id[issued["id"]] not in (None, issued["encrypted_content"]):
                        message = f"The encrypted content for item {issued['id']} is invalid."
                        raise InvalidRequestError(message, "input", "invalid_encrypted_content")
            case "function_call_output":
                if item["call_id"] not in pending_ids:
                    message = f"No tool call found for function call output {item['call_id']}."
                    raise InvalidRequestError(message, "input")
                pending_ids.remove(item["call_id"])
    if pending_ids:
        message = f"No tool output found for function call {min(pending_ids)}."
        raise InvalidRequestError(message, "input")


def _check_anthropic_parameters(request: Recorded) -> None:
    body = request.body
    if request.headers.get("anthropic-version", "") >= FIRST_VERSION_WITHOUT_SAMPLING:
        for name in ("temperature", "top_p", "top_k"):
            if name in body:
                raise InvalidRequestError(f"{name} is not supported")
    if request.model_spec.vendor != "anthropic":
        return
    thinking = body.get("thinking") or {}
    if thinking.get("type") == "disabled" and request.model_spec.requires_reasoning:
        raise InvalidRequestError('"thinking.type.disabled" is not supported for this model.')
    if "budget_tokens" in thinking and thinking["budget_tokens"] >= body["max_tokens"]:
        raise InvalidRequestError("`max_tokens` must be greater than `thinking.budget_tokens`.")
    if body.get("max_tokens") == 0 and (request.schema or request.custom_id):
        raise InvalidRequestError("max_tokens: 0 is invalid with structured output or in a batch")
    if request.schema:
        _check_strict_schema(request.schema, "output_config.format.schema", "anthropic")
    for tool in body.get("tools") or ():
        _check_tool_name(tool)
        if tool.get("strict"):
            _check_strict_schema(tool["input_schema"], "tools", "anthropic")
    if sum("cache_control" in block for block in request.content_blocks) > MAX_CACHE_BREAKPOINTS:
        message = f"A maximum of {MAX_CACHE_BREAKPOINTS} blocks with cache_control may be provided."
        raise InvalidRequestError(message)


def _check_anthropic_messages(request: Recorded, reasoning_by_call_id: Mapping[str, Any]) -> None:
    messages = request.body["messages"]
    if not messages:
        raise InvalidRequestError("messages: at least one message is required")
    pending_ids: set[str] = set()
    for index, message in enumerate(messages):
        content = message["content"]
        if not content and (index < len(messages) - 1 or message["role"] != "assistant"):
            raise InvalidRequestError(f"messages.{index}: all messages must have non-empty content")
        blocks = content if isinstance(content, list) else []
        if any(block["type"] == "text" and not block["text"].strip() for block in blocks):
            raise InvalidRequestError(f"messages.{index}: text content blocks must be non-empty")
        result_ids = {block["tool_use_id"] for block in blocks if block["type"] == "tool_result"}
        if unmatched_ids := sorted(result_ids ^ pending_ids):
            text = "each `tool_use` must have a `tool_result` in the next message, and the reverse"
            raise InvalidRequestError(f"messages.{index}: {text}: {unmatched_ids}")
        pending_ids = {block["id"] for block in blocks if block["type"] == "tool_use"}
        for call_id in pending_ids & reasoning_by_call_id.keys():
            if reasoning_by_call_id[call_id] not in blocks:
                text = "`thinking` blocks must be passed back unmodified with their `tool_use`"
                raise InvalidRequestError(f"messages.{index}: {text}")
    if pending_ids:
        raise InvalidRequestError(f"`tool_use` ids have no `tool_result`: {sorted(pending_ids)}")
    # A paused turn is resumed by sending its blocks back, so only a string counts as a prefill.
    is_prefill = messages[-1]["role"] == "assistant" and isinstance(messages[-1]["content"], str)
    if is_prefill and request.model_spec.version >= (4, 6):
        raise InvalidRequestError("This model does not support assistant message prefill.")
