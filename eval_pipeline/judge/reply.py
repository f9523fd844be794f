"""Reads a judge's reply. A verdict has no default, and quoted text is never the verdict."""

import json
import re
import unicodedata
from collections.abc import Callable, Collection
from typing import Any

from eval_pipeline.answer import Json
from eval_pipeline.errors import UnmeasuredError
from eval_pipeline.providers.chat import ChatRequest, Reply
from eval_pipeline.providers.model import Complete, complete_turn

_MAX_ATTEMPTS = 2
_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)
_MAX_OPENING_BRACES = 200


class UnreadableVerdictError(UnmeasuredError):
    """The judge's `reply` contains no verdict."""

    def __init__(self, cause: str, reply: Reply) -> None:
        super().__init__(cause)
        self.reply = reply


async def request_verdict[T](
    complete: Complete, request: ChatRequest, read: Callable[[str], T]
) -> tuple[T, Reply]:
    """Return the verdict that `read` parses from the reply to `request`, and that reply.

    The request is repeated if `read` raises ValueError. Raises UnreadableVerdictError.
    """
    for _ in range(_MAX_ATTEMPTS):
        reply = (await complete_turn(complete, request))[-1]
        if reply.ending == "truncated":
            raise UnreadableVerdictError(
                "the judge's reply was truncated: raise judge.max_tokens", reply
            )
        if reply.ending == "refused":
            raise UnreadableVerdictError("the judge refused to grade the answer", reply)
        if reply.ending == "blocked":
            cause = "the judge's verdict was blocked by its provider's content policy"
            raise UnreadableVerdictError(cause, reply)
        try:
            return read(reply.text), reply
        except (ValueError, RecursionError) as error:
            cause = f"the judge's reply is unreadable: {error}"
    raise UnreadableVerdictError(cause, reply)


def read_word(value: object, allowed: Collection[str]) -> str:
    """Return the word of `allowed` that `value` is, ignoring case and invisible characters."""
    text = unicodedata.normalize("NFKC", value) if isinstance(value, str) else ""
    word = "".join(c for c in text if unicodedata.category(c) != "Cf").strip().casefold()
    if word not in allowed:
        raise ValueError(f"its verdict is not one of {', '.join(allowed)}")
    return word


def read_object(text: str, material: str) -> Json:
    """Return the JSON object that ends `text`, unless it is quoted from `material`.

    Raises ValueError if there is none.
    """
    text = text.strip()
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    text = text.removesuffix("```").rstrip()
    openings = [match.start() for match in re.finditer(r"\{", text)][:_MAX_OPENING_BRACES]
    for start in openings:
        try:
            value: Json = json.loads(text[start:], object_pairs_hook=_reject_duplicate_keys)
        except json.JSONDecodeError:
            continue
        if "{" in material and _normalize_quotation(text[start:]) in _normalize_quotation(material):
            raise ValueError("its verdict may be quoted from the answer")
        return value
    raise ValueError("it is not the JSON that was asked for")


def _normalize_quotation(text: str) -> str:
    """Remove what a quotation may change: spacing, quotes, escapes and letter case."""
    return re.sub(r"""[\s\\"']""", "", text).casefold()


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> Json:
    value = dict(pairs)
    if len(value) != len(pairs):
        raise ValueError("it gives one key twice")
    return value
