"""Each model's prices and capabilities, derived from its name."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Literal


@dataclass(frozen=True)
class Prices:
    """USD per million tokens. They are independent of the price library that the product uses."""

    input: float
    cache_read: float
    output: float


PRICES = {
    "gpt-4o-mini": Prices(0.15, 0.075, 0.60),
    "gpt-6-luna": Prices(0.10, 0.01, 0.50),
    "claude-haiku-5-5": Prices(0.10, 0.01, 0.50),
    "claude-sonnet-4-5": Prices(3, 0.30, 15),
    "claude-sonnet-5-5": Prices(2, 0.10, 10),
    "claude-sonnet-5-6": Prices(2, 0.10, 10),
    "claude-opus-5-6": Prices(4, 0.20, 20),
}


@dataclass(frozen=True)
class ModelSpec:
    """`vendor` is None for a model on a compatible server, to which no vendor rule applies."""

    vendor: Literal["openai", "anthropic"] | None
    prices: Prices
    version: tuple[int, int] = (0, 0)
    supports_reasoning: bool = False
    reasons_by_default: bool = False
    requires_reasoning: bool = False
    requires_responses_api: bool = False
    min_cached_tokens: int = 1024

    @property
    def has_openai_cache_controls(self) -> bool:
        return self.vendor == "openai" and self.version >= (5, 6)


@cache
def get_model_spec(name: str) -> ModelSpec:
    fallback = "claude-sonnet-4-5" if name.startswith("claude") else "gpt-4o-mini"
    prices = PRICES[next((known for known in PRICES if name.startswith(known)), fallback)]
    if name.startswith("claude"):
        match = re.match(r"claude-[a-z]+-(\d)(?:-(\d)\b)?", name)
        version = (int(match[1]), int(match[2] or 0)) if match else (0, 0)
        always_thinks = version >= (5, 5) and "haiku" not in name
        minimum = 512 if version >= (5, 5) else 4096 if "haiku-4-5" in name else 1024
        return ModelSpec(
            "anthropic",
            prices,
            version,
            supports_reasoning=True,
            reasons_by_default=always_thinks,
            requires_reasoning=always_thinks,
            min_cached_tokens=minimum,
        )
    if match := re.match(r"gpt-(\d)(?!\d)(?:\.(\d+))?|o\d", name):
        version = (int(match[1] or 0), int(match[2] or 0))
        supports_reasoning = (name[0] == "o" or version >= (5, 0)) and "-chat" not in name
        is_pro = "-pro" in name
        always_reasons = supports_reasoning and (version < (5, 1) or is_pro or "astra" in name)
        return ModelSpec(
            "openai",
            prices,
            version,
            supports_reasoning=supports_reasoning,
            reasons_by_default=always_reasons or (supports_reasoning and version >= (5, 5)),
            requires_reasoning=always_reasons,
            requires_responses_api=is_pro,
        )
    return ModelSpec(None, prices)
