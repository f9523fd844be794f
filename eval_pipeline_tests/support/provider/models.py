"""The two simulated models: what they say, how fast, within which limits and at what price."""

import asyncio
import math
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from eval_pipeline_tests.support.provider.envelopes import (
    ENVELOPES,
    build_message_events,
    has_listed_stop,
    map_calls_to_reasoning,
)
from eval_pipeline_tests.support.provider.limits import RateLimits
from eval_pipeline_tests.support.provider.options import Options
from eval_pipeline_tests.support.provider.recorded import (
    CHARACTERS_PER_TOKEN,
    MESSAGES,
    Json,
    Recorded,
    count_tokens,
)
from eval_pipeline_tests.support.provider.request_rules import check_request
from eval_pipeline_tests.support.provider.script import (
    Drop,
    InvalidRequestError,
    Respond,
    Say,
    failure,
)
from eval_pipeline_tests.support.provider.sdk_types import validate_reply, validate_request
from eval_pipeline_tests.support.provider.verdicts import build_verdict

CACHE_WRITE_PRICE, ONE_HOUR_CACHE_WRITE_PRICE, BATCH_PRICE = 1.25, 2, 0.5
LATENCY_SIGMA = 0.35
REASONING_FRACTION = 0.25


@dataclass
class Model:
    calls: Counter[str] = field(default_factory=Counter)
    rate_limits_by_settings: dict[tuple[float, float, float], RateLimits] = field(
        default_factory=dict
    )

    def get_rate_limits(self, *limits: float) -> RateLimits:
        """Limits may change while the server runs; new ones start with full buckets."""
        if limits not in self.rate_limits_by_settings:
            self.rate_limits_by_settings[limits] = RateLimits(*limits)
        return self.rate_limits_by_settings[limits]


def count_metered_tokens(request: Recorded, usage: Counter[str]) -> int:
    uncached = usage["input_tokens"] + usage["cache_creation_input_tokens"]
    if request.path == MESSAGES:
        return uncached
    return max(uncached, request.output_cap or 0)


class Models:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.generator, self.judge = Model(), Model()
        self.random = random.Random(options.seed)
        self.cached: set[tuple[str, str]] = set()
        self.reasoning_by_call_id: dict[str, Any] = {}

    def select_model(self, request: Recorded) -> Model:
        return self.judge if request.asks_claude else self.generator

    async def call(self, request: Recorded, scripted_reply: Say | None) -> Respond | Drop:
        if rejection := self._find_rejection(request):
            return rejection
        scripted_reply = scripted_reply or Say()
        o, model, anthropic = self.options, self.select_model(request), request.path == MESSAGES
        if model is self.judge:
            rate_limits, latency = (
                model.get_rate_limits(o.judge_rpm, o.judge_itpm, o.burst_s),
                o.judge_latency,
            )
        else:
            rate_limits, latency = (
                model.get_rate_limits(o.gen_rpm, o.gen_tpm, o.burst_s),
                o.gen_latency,
            )
        prefixes = request.cache_prefixes()
        usage = self._compute_usage(request, scripted_reply, prefixes)

        wait = rate_limits.consume(count_metered_tokens(request, usage))
        headers = {} if o.no_headers else rate_limits.build_headers(anthropic)
        if wait:
            model.calls["rate_limited"] += 1
            headers["retry-after"] = str(math.ceil(wait))
            return failure(429, "rate_limit_error", "rate_limit_exceeded", headers)
        if self.random.random() < o.fault_rate:
            model.calls["faults"] += 1
            if self.random.random() < 1 / 3:
                return Drop()
            return failure(529 if anthropic else 503, "overloaded_error", "overloaded")

        self._charge_call(request, usage, price_factor=1)
        latency *= self.random.lognormvariate(0, LATENCY_SIGMA)
        await asyncio.sleep(
            latency if scripted_reply.latency_s is None else scripted_reply.latency_s
        )
        # An entry is readable only once its first reply is out.
        self.cached.update((request.body["model"], prefix) for prefix in prefixes)
        answer = self._build_reply(request, scripted_reply, usage)
        if request.body.get("stream"):
            headers["content-type"] = "text/event-stream"
            return Respond(200, build_message_events(answer), headers)
        return Respond(200, answer, headers)

    def call_in_batch(self, request: Recorded, scripted_reply: Say | None) -> Respond:
        if rejection := self._find_rejection(request):
            return rejection
        scripted_reply = scripted_reply or Say()
        prefixes = request.cache_prefixes()
        usage = self._compute_usage(request, scripted_reply, prefixes)
        self.cached.update((request.body["model"], prefix) for prefix in prefixes)
        self.select_model(request).calls["batched"] += 1
        self._charge_call(request, usage, price_factor=BATCH_PRICE)
        return Respond(200, self._build_reply(request, scripted_reply, usage))

    def _should_validate_types(self, request: Recorded) -> bool:
        return bool(request.model_spec.vendor) and not self.options.no_type_validation

    def _find_rejection(self, request: Recorded) -> Respond | None:
        try:
            if self._should_validate_types(request):
                validate_request(request.path, request.body)
            check_request(request, self.reasoning_by_call_id)
        except InvalidRequestError as error:
            self.select_model(request).calls["rejected"] += 1
            return error.build_response(is_anthropic=request.path == MESSAGES)
        return None

    def _compute_usage(
        self, request: Recorded, scripted_reply: Say, prefixes: list[str]
    ) -> Counter[str]:
        model_name, options = request.body["model"], self.options
        read = max((count_tokens(p) for p in prefixes if (model_name, p) in self.cached), default=0)
        written = (count_tokens(prefixes[-1]) if prefixes else 0) - read
        default = options.judge_output_tokens if request.asks_claude else options.gen_output_tokens
        output_tokens = (
            default if scripted_reply.output_tokens is None else scripted_reply.output_tokens
        )
        if request.output_cap is not None:
            output_tokens = min(output_tokens, request.output_cap)
        return Counter(
            input_tokens=count_tokens(request.prompt) - read - written,
            output_tokens=output_tokens,
            reasoning_tokens=int(output_tokens * REASONING_FRACTION * request.uses_reasoning),
            cache_read_input_tokens=read,
            cache_creation_input_tokens=written,
        )

    def _charge_call(self, request: Recorded, usage: Counter[str], price_factor: float) -> None:
        prices = request.model_spec.prices
        is_one_hour = request.cache_write_ttl == "1h"
        write_factor = ONE_HOUR_CACHE_WRITE_PRICE if is_one_hour else CACHE_WRITE_PRICE
        micro_usd = price_factor * (
            usage["input_tokens"] * prices.input
            + usage["cache_creation_input_tokens"] * prices.input * write_factor
            + usage["cache_read_input_tokens"] * prices.cache_read
            + usage["output_tokens"] * prices.output
        )
        self.select_model(request).calls.update(usage, billed=1, micro_usd=micro_usd)

    def _build_reply(self, request: Recorded, scripted_reply: Say, usage: Counter[str]) -> Json:
        self.select_model(request).calls["answered"] += 1
        if not scripted_reply.has_content:
            usual = build_verdict(request) if request.is_judge else self._generate(request, usage)
            scripted_reply = replace(scripted_reply, text=usual.text, tool_calls=usual.tool_calls)
        resolved = f"{request.body['model']}-{self.options.snapshot}"
        reply = ENVELOPES[request.path](request, scripted_reply, usage) | {"model": resolved}
        self.reasoning_by_call_id |= map_calls_to_reasoning(request.path, reply)
        # A script may deliberately send an ending or tool arguments that the SDK does not describe.
        has_raw_arguments = any(
            not isinstance(arguments, dict) for _, arguments in scripted_reply.list_tool_calls()
        )
        is_well_formed = has_listed_stop(request.path, scripted_reply) and not (
            scripted_reply.error_code or has_raw_arguments
        )
        if is_well_formed and self._should_validate_types(request):
            validate_reply(request.path, reply)
        return reply

    def _generate(self, request: Recorded, usage: Counter[str]) -> Say:
        mark = "ANSWER-BAD" if "#bad" in request.prompt else "ANSWER-GOOD"
        words = f"{mark} {self.random.getrandbits(48):012x} " + "word " * 400
        return Say(words[: max(usage["output_tokens"] * CHARACTERS_PER_TOKEN, len(mark))])
