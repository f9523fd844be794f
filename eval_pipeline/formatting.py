"""Formats text, counts and amounts for messages."""

import re
from collections.abc import Sequence

_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff\ufffe\uffff]"
)


def strip_control_characters(text: str) -> str:
    """Return `text` with U+FFFD for characters that XML forbids or a terminal would execute.

    The two directional overrides are replaced too, because they display "4000" as "0004".
    """
    return _CONTROL_CHARACTER.sub("\ufffd", text)


def truncate(text: str, length: int) -> str:
    """Return `text` cut to `length` characters, with an ellipsis if it was longer."""
    return text if len(text) <= length else text[: length - 1] + "…"


def to_single_line(text: str, length: int = 300) -> str:
    """Return `text` with its whitespace collapsed, truncated to `length`."""
    return truncate(" ".join(text[: 4 * length].split()), length)


def format_count(number: int, noun: str) -> str:
    """Return `number` and `noun`, in the plural unless `number` is 1."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_names(names: Sequence[str], max_names: int = 3) -> str:
    """Return the first `max_names` of `names`, and the count of the others."""
    suffix = f" and {len(names) - max_names:,} more" if len(names) > max_names else ""
    return ", ".join(to_single_line(name, 200) for name in names[:max_names]) + suffix


def format_usd(usd: float | None) -> str:
    """Return `usd` as dollars, with four decimals below $0.10, or "unknown" for None."""
    if usd is None:
        return "unknown"
    if 0 < usd < 0.0001:
        return "under $0.0001"
    return f"${usd:.4f}" if 0 < usd < 0.1 else f"${usd:,.2f}"


def excerpt_change(before: str, after: str, context_length: int = 50) -> tuple[str, str]:
    """Return both texts from about `context_length` characters before their first difference."""
    pairs = enumerate(zip(before, after, strict=False))
    index = next((index for index, (old, new) in pairs if old != new), min(len(before), len(after)))
    if before == after or index <= context_length:
        return before, after
    start = before.find(" ", index - context_length, index) + 1 or index - context_length
    return f"…{before[start:]}", f"…{after[start:]}"
