"""The fake provider's settings: command-line flags that a test may change at any time."""

from dataclasses import dataclass, field
from typing import Any

UNLIMITED = 1e12
OPENAI_MODELS = dict.fromkeys(["gpt-6-luna", "gpt-4o-mini"])
ANTHROPIC_MODELS = dict.fromkeys(["claude-sonnet-5-5", "claude-haiku-5-5", "claude-sonnet-4-5"])
MODEL_LIST = {"help": "the model list, as JSON: each id to its last day (YYYY-MM-DD) or null"}


def define_option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(slots=True)
class Options:
    gen_latency: float = define_option(1.0, "median seconds, log-normal")
    judge_latency: float = define_option(1.5, "median seconds, log-normal")
    gen_output_tokens: int = define_option(
        400, "tokens in each reply, up to the request's output cap"
    )
    judge_output_tokens: int = define_option(
        150, "tokens in each reply, up to the request's output cap"
    )
    no_type_validation: bool = define_option(False, "skip validation against the SDKs' types")
    gen_rpm: float = define_option(UNLIMITED, "requests a minute")
    gen_tpm: float = define_option(
        UNLIMITED, "tokens a minute: the larger of the prompt and output cap"
    )
    judge_rpm: float = define_option(UNLIMITED, "requests a minute")
    judge_itpm: float = define_option(
        UNLIMITED, "input tokens a minute; cache reads are not metered"
    )
    burst_s: float = define_option(60.0, "seconds of the limit that a bucket holds")
    no_headers: bool = define_option(False, "send no rate-limit headers but retry-after")
    fault_rate: float = define_option(0.0, "share of 503s, 529s and dropped connections")
    snapshot: str = define_option("2024-07-18", "suffix of the resolved model id")
    seed: int = define_option(0, "of latencies, faults and the order of batch results")
    batch_seconds: float = define_option(0.0, "how long a batch takes")
    hold_batches: bool = define_option(False, "end no batch until POST /release")
    batch_drop: int = define_option(0, "items of each batch that are missing from its results")
    batch_error: int = define_option(0, "items of each batch that end in a server error")
    batch_expire: int = define_option(0, "items of each batch that expire")
    batch_token_limit: float = define_option(
        UNLIMITED, "input tokens in open OpenAI batches; a batch over it ends failed"
    )
    batch_failure_code: str = define_option(
        "", "every OpenAI batch ends failed with this error code"
    )
    batch_create_504_count: int = define_option(
        0, "the next batch creations that succeed but are answered with 504"
    )
    openai_models: dict[str, str | None] = field(
        default_factory=OPENAI_MODELS.copy, metadata=MODEL_LIST
    )
    anthropic_models: dict[str, str | None] = field(
        default_factory=ANTHROPIC_MODELS.copy, metadata=MODEL_LIST
    )
