"""Validation of request and reply bodies against the SDKs' own types.

Each validator is built on first use, so a test pays only for the endpoints that it calls.
"""

import json
from functools import cache
from pkgutil import resolve_name
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import SchemaValidator

from eval_pipeline_tests.support.provider.recorded import CHAT, MESSAGES, RESPONSES, Json
from eval_pipeline_tests.support.provider.script import InvalidRequestError

REQUEST_TYPES = {
    CHAT: "openai.types.chat.completion_create_params:CompletionCreateParamsBase",
    RESPONSES: "openai.types.responses.response_create_params:ResponseCreateParamsBase",
    MESSAGES: "anthropic.types.message_create_params:MessageCreateParamsBase",
    "/v1/batches": "openai.types.batch_create_params:BatchCreateParams",
}
REPLY_TYPES = {
    CHAT: "openai.types.chat:ChatCompletion",
    RESPONSES: "openai.types.responses:Response",
    MESSAGES: "anthropic.types:Message",
    "/v1/batches": "openai.types:Batch",
    "/v1/messages/batches": "anthropic.types.messages:MessageBatch",
}


def _make_eager(schema: Any) -> Any:
    """Replace each `Iterable` in a core schema, which pydantic validates lazily, with a list."""
    if isinstance(schema, list):
        return [_make_eager(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    converted = {key: _make_eager(value) for key, value in schema.items()}
    if converted.get("type") == "generator":
        return {"type": "list", "items_schema": converted["items_schema"]}
    if converted.get("type") == "model":
        # Anthropic's param unions admit its reply models, which JSON input must not match.
        return {"type": "is-instance", "cls": converted["cls"]} | {
            key: converted[key] for key in ("ref",) if key in converted
        }
    return converted


@cache
def _get_request_validator(path: str) -> SchemaValidator:
    # TypeAdapter accepts a config only for a type that cannot carry its own, hence the list.
    config = ConfigDict(arbitrary_types_allowed=True)
    adapter = TypeAdapter(list[resolve_name(REQUEST_TYPES[path])], config=config)
    return SchemaValidator(_make_eager(adapter.core_schema))


def validate_request(path: str, body: Json) -> None:
    """Raise InvalidRequestError for an unknown field, a missing field or a wrong type."""
    fields = {name: value for name, value in body.items() if name != "stream"}
    if path == CHAT and isinstance(fields.get("messages"), list):
        # The API accepts its own reply as a message, though the param type omits `annotations`.
        fields["messages"] = [
            {name: value for name, value in message.items() if name != "annotations"}
            for message in fields["messages"]
        ]
    try:
        _get_request_validator(path).validate_python([fields], strict=True, extra="forbid")
    except ValidationError as error:
        details = error.errors(include_url=False)
        # A union reports every member. A member with the wrong tag is not the intended one.
        wrong_members = {
            detail["loc"][:-1]
            for detail in details
            if detail["type"] == "literal_error" and detail["loc"][-1] in ("type", "role")
        }
        relevant = [
            detail
            for detail in details
            if not any(detail["loc"][: len(member)] == member for member in wrong_members)
        ]
        detail = max(relevant or details, key=lambda each: len(each["loc"]))
        parts = map(str, detail["loc"][1:])
        param = ".".join(
            part for part in parts if (part.islower() and "[" not in part) or part.isdigit()
        )
        if detail["type"] == "extra_forbidden" and path != MESSAGES:
            message = f"Unknown parameter: '{param}'."
            raise InvalidRequestError(message, param, "unknown_parameter") from None
        raise InvalidRequestError(f"{param}: {detail['msg']}", param, "invalid_value") from None


def validate_reply(path: str, body: Json) -> None:
    """Raise pydantic's ValidationError if the SDK's model does not describe `body` exactly."""
    resolve_name(REPLY_TYPES[path]).model_validate_json(
        json.dumps(body).replace("\\ud", "\\u0"),  # pydantic cannot parse a lone surrogate.
        strict=True,
        extra="forbid",
    )
