"""A request as the fake provider reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from eval_pipeline_tests.support.provider.model_specs import ModelSpec, get_model_spec

Json = dict[str, Any]

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
CHARACTERS_PER_TOKEN = 4
OUTPUT_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def extract_text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(extract_text(part) for part in content)
    if isinstance(content, dict):
        return extract_text(content.get("text") or content.get("content") or content.get("output"))
    return content or ""


def count_tokens(text: str) -> int:
    return len(text) // CHARACTERS_PER_TOKEN


@dataclass
class Recorded:
    """`body` is the parsed JSON, or empty. `custom_id` is set for an item of a batch."""

    path: str
    body: Json
    headers: Mapping[str, str] = field(default_factory=dict)
    method: str = "POST"
    custom_id: str | None = None

    @cached_property
    def prompt(self) -> str:
        return extract_text(
            [self.body.get(k) for k in ("instructions", "system", "messages", "input")]
        )

    @property
    def is_model_call(self) -> bool:
        return self.path in (CHAT, RESPONSES, MESSAGES)

    @property
    def asks_claude(self) -> bool:
        return str(self.body.get("model")).startswith("claude")

    @property
    def is_judge(self) -> bool:
        offers_schema = bool(self.schema or self.forced_tool)
        return offers_schema or (self.asks_claude and not self.body.get("tools"))

    @property
    def schema(self) -> Json | None:
        if not self.is_model_call:
            return None
        for holder in (
            (self.body.get("output_config") or {}).get("format"),
            self.body.get("output_format"),
            (self.body.get("response_format") or {}).get("json_schema"),
            (self.body.get("text") or {}).get("format"),
        ):
            if holder and "schema" in holder:
                return holder["schema"]
        return None

    @property
    def forced_tool(self) -> Json | None:
        """The older way to offer Anthropic a schema: a tool that the model must call."""
        if self.path != MESSAGES:
            return None
        forced = (self.body.get("tool_choice") or {}).get("type") in ("any", "tool")
        return self.body["tools"][0] if forced else None

    @property
    def model_spec(self) -> ModelSpec:
        return get_model_spec(str(self.body.get("model")))

    @property
    def output_cap(self) -> int | None:
        return next((self.body[k] for k in OUTPUT_CAPS if self.body.get(k) is not None), None)

    @property
    def reasoning_effort(self) -> str | None:
        return self.body.get("reasoning_effort") or (self.body.get("reasoning") or {}).get("effort")

    @property
    def uses_reasoning(self) -> bool:
        thinking_type = (self.body.get("thinking") or {}).get("type")
        if setting := self.reasoning_effort or thinking_type:
            return self.model_spec.supports_reasoning and setting not in ("none", "disabled")
        return self.model_spec.reasons_by_default

    @cached_property
    def content_blocks(self) -> list[Json]:
        """The prompt's content blocks in order. String content counts as one text block."""
        contents = [self.body.get("instructions"), self.body.get("system")]
        messages = self.body.get("messages") or self.body.get("input")
        if isinstance(messages, list):
            contents += [message.get("content") or message.get("output") for message in messages]
        else:
            contents.append(messages)
        return [
            block
            for content in filter(None, contents)
            for block in (content if isinstance(content, list) else [{"text": content}])
        ]

    def cache_prefixes(self) -> list[str]:
        """The prompt up to each cache breakpoint, shortest first."""
        if self.path == MESSAGES:
            marker, caches_whole_prompt = "cache_control", self.body.get("cache_control")
        elif self.model_spec.has_openai_cache_controls:
            mode = (self.body.get("prompt_cache_options") or {}).get("mode")
            marker, caches_whole_prompt = "prompt_cache_breakpoint", mode != "explicit"
        else:
            return []
        blocks = self.content_blocks
        ends = [index + 1 for index, block in enumerate(blocks) if block.get(marker)]
        prefixes = (
            extract_text(blocks[:end]) for end in ends + [len(blocks)] * bool(caches_whole_prompt)
        )
        return [p for p in prefixes if count_tokens(p) >= self.model_spec.min_cached_tokens]

    @property
    def cache_write_ttl(self) -> str | None:
        controls = (b.get("cache_control") for b in [self.body, *self.content_blocks])
        return next((control.get("ttl") for control in controls if control), None)
