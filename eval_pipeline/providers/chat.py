"""The vendor-neutral request and reply types, and the parsing that all adapters share."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from eval_pipeline.answer import Json, Usage, decode_json, to_storable

CHARACTERS_PER_TOKEN = 4
# "refused": the model declined in its own words. "blocked": the provider's filter stopped it.
# "paused": the turn must be continued. "aborted": any other ending, including an unknown one.
Ending = Literal["finished", "truncated", "refused", "blocked", "paused", "aborted"]
# What selects other than the standard rates, such as (("service_tier", "priority"),).
Tier = tuple[tuple[str, str], ...]
BATCH: Tier = (("processing", "batch"),)


def extract_tier(fields: Json) -> Tier:
    """Return the price tier that the request or reply `fields` name, in the price list's terms."""
    return tuple((key, str(fields[key])) for key in ("service_tier", "speed") if fields.get(key))


@dataclass(slots=True)
class ChatRequest:
    """One request to a model. `messages` are in the Chat Completions form."""

    # The system prompt in two parts. The stable one is the same for every case, and is cached.
    stable: str
    varying: str
    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    schema: Json | None = None
    # Distinguishes requests with the same content, such as two draws of one case.
    label: str = ""
    # False if it cannot be rebuilt from stored results, and so cannot be sent in a batch.
    repeatable: bool = True


@dataclass(frozen=True, slots=True)
class ToolRequest:
    """A tool call that a model requested."""

    id: str
    name: str
    arguments: object


def parse_tool_request(call_id: str, function: Json) -> ToolRequest:
    """Return the call `call_id` of `function`, which has a `name` and JSON `arguments`."""
    arguments = function.get("arguments") or "{}"
    # Arguments that are not JSON are the model's mistake, and stay as it wrote them.
    with suppress(ValueError):
        arguments = decode_json(arguments) if isinstance(arguments, str) else arguments
    return ToolRequest(call_id, function["name"], to_storable(arguments))


@dataclass(slots=True)
class Reply:
    """One response from a model."""

    text: str
    ending: Ending
    tool_requests: list[ToolRequest]
    # The reply as a message in the vendor's own form, to be sent back with tools' results.
    message: Json
    usage: Usage | None
    model: str | None
    tier: Tier = ()
    # None when unknown: a batch has no latency, and a model may have no price.
    latency_s: float | None = None
    cost_usd: float | None = None
    # The provider's own term for the ending, with any explanation that it gave.
    stop_reason: str = ""
    reasoning: str = ""


_MAX_AMOUNT = 10**9


def add_billed_extras(usage: Usage, counts: Json, output_items: Any = None) -> Usage:
    """Return `usage` plus what is billed outside the plain input and output counts.

    `counts` is the reply's `usage` object, and `output_items` a Responses API `output`.
    """
    # xAI and Gemini count reasoning in total_tokens, but not in completion_tokens.
    total_tokens = int(_get_amount(counts, "total_tokens"))
    hidden_tokens = max(0, total_tokens - usage.input_tokens - usage.output_tokens)
    one_hour_tokens = int(_get_amount(counts, "cache_creation", "ephemeral_1h_input_tokens"))
    items = output_items if isinstance(output_items, list) else []
    item_types = [item.get("type") for item in items if isinstance(item, dict)]
    web_searches = int(_get_amount(counts, "server_tool_use", "web_search_requests"))
    reported_usd = _get_amount(counts, "cost")
    if counts.get("is_byok"):
        # With the user's own vendor key, a router's `cost` is only its fee.
        reported_usd += _get_amount(counts, "cost_details", "upstream_inference_cost")
    return replace(
        usage,
        output_tokens=usage.output_tokens + hidden_tokens,
        reasoning_tokens=usage.reasoning_tokens or hidden_tokens,
        cache_write_1h_tokens=min(one_hour_tokens, usage.cache_write_tokens),
        web_searches=web_searches or item_types.count("web_search_call"),
        file_searches=item_types.count("file_search_call"),
        reported_usd=reported_usd,
    )


def _get_amount(value: Any, *path: str) -> float:
    """Return the number at `path` in `value`, or 0 if it is missing or invalid."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if type(value) in (int, float) and 0 < value < _MAX_AMOUNT else 0
