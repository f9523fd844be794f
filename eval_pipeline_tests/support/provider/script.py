"""What a test's `intercept` may return in place of the usual answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Respond:
    """A raw, unbilled HTTP response. A text body is sent as HTML, anything else as JSON.

    In a batch, the item ends as an error.
    """

    status: int
    body: Any = ""
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Say:
    """A model's reply, wrapped in the vendor's envelope and billed.

    `stop` is either vendor's word ("length" and "max_tokens" mean the same). A tool call is a
    (name, arguments) pair or a dict with those two keys; arguments given as text are sent as is.
    Any other `stop` is sent verbatim. On Responses it is the `status` if it is one ("failed",
    "cancelled"), and otherwise `incomplete_details.reason`.

    `refusal` is OpenAI's refusal text, or Anthropic's `stop_details.explanation`. `reasoning` is
    Chat's `reasoning_content`, a reasoning item or a thinking block; a tool loop must send it back.
    `error_code` makes a Responses reply `failed`. `output_tokens` and `latency_s` override the
    options for this call. With no text, stop, refusal, error or tool call, the usual text is sent.
    """

    text: str | None = None
    stop: str | None = None
    tool_calls: Sequence[Any] = ()
    refusal: str | None = None
    reasoning: str | None = None
    error_code: str | None = None
    output_tokens: int | None = None
    latency_s: float | None = None

    @property
    def has_content(self) -> bool:
        scripted = (self.stop, self.tool_calls, self.refusal, self.error_code)
        return self.text is not None or any(scripted)

    def list_tool_calls(self) -> list[tuple[str, Any]]:
        return [
            (call["name"], call.get("arguments", {})) if isinstance(call, Mapping) else call
            for call in self.tool_calls or ()
        ]


@dataclass(frozen=True)
class Hang:
    """Never answer. In a batch, the item expires.

    With `billed`, the model runs first, so the ledger has a call that the client never receives.
    """

    billed: bool = False


@dataclass(frozen=True)
class Drop:
    """Close the connection without an answer. In a batch, the item is missing from the results.

    With `billed`, the model runs first, so the ledger has a call that the client never receives.
    """

    billed: bool = False


Action = Respond | Say | Hang | Drop


def failure(status: int, kind: str, code: str, headers: Mapping[str, str] | None = None) -> Respond:
    """An error whose type and code both SDKs can read."""
    detail = {"type": kind, "code": code, "message": code, "details": {"error_code": code}}
    return Respond(status, {"type": "error", "error": detail}, headers or {})


NOT_FOUND = failure(404, "not_found_error", "not_found")


class InvalidRequestError(Exception):
    """A request that the vendor rejects. `param` and `code` appear only in OpenAI's error body."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    def build_response(self, is_anthropic: bool) -> Respond:
        detail = {"type": "invalid_request_error", "message": str(self)}
        if is_anthropic:
            return Respond(self.status, {"type": "error", "error": detail})
        return Respond(self.status, {"error": detail | {"param": self.param, "code": self.code}})


# The HTTP errors with which each service blocks a single prompt.
CONTENT_FILTER_ERRORS = {
    "openai": InvalidRequestError(
        "Invalid prompt: it was flagged as potentially violating our usage policy.",
        code="invalid_prompt",
    ).build_response(is_anthropic=False),
    "openai_cyber": InvalidRequestError(
        "This request was flagged for possible cybersecurity risk.", code="cyber_policy"
    ).build_response(is_anthropic=False),
    "azure": InvalidRequestError(
        "The response was filtered by the content management policy.", "prompt", "content_filter"
    ).build_response(is_anthropic=False),
    "anthropic": InvalidRequestError("Output blocked by content filtering policy").build_response(
        is_anthropic=True
    ),
    "openrouter": Respond(
        403,
        {
            "error": {
                "code": 403,
                "message": "This model requires moderation, and the input was flagged.",
                "metadata": {"reasons": ["harassment"], "flagged_input": "..."},
            }
        },
    ),
}
