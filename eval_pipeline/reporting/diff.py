"""Word-level differences between two answers of any length.

rapidfuzz is imported on first use, because most commands do not need it.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Literal, NamedTuple

from eval_pipeline.answer import Answer

_WORD = re.compile(r"[\u2e80-\u9fff]|\w+|\s+|.", re.DOTALL)
_SENTENCE = re.compile(r"[^.!?\n\u3002]+[.!?\n\u3002]*|[.!?\n\u3002]+")
_NUMBER = re.compile(r"\d+(?:[.,:]\d+)*")
# The alignment's time and memory grow with the product of both sides' token counts.
_MAX_ALIGNMENT_CELLS = 10**8
_MAX_SHOWN_LENGTH = 2_400
_MAX_SPANS = 160
_CONTEXT_LENGTH = 160
_MIN_MATERIAL_DISTANCE = 0.4


class DiffSpan(NamedTuple):
    """A run of text on one side of a diff."""

    text: str
    # "folded" is unchanged text far from any change. A "gap" is a note on omitted text.
    kind: Literal["same", "changed", "folded", "gap"] = "same"


def compute_materiality(before: Answer, after: Answer) -> float:
    """Return how much `after` differs from `before`: 0 for a rewording, 2 for other tool calls.

    Otherwise it is the word distance, if the numbers differ or the distance is at least 0.4.
    """
    from rapidfuzz.distance import Indel

    calls = [
        [(call.name, call.arguments) for call in answer.tool_calls] for answer in (before, after)
    ]
    if calls[0] != calls[1]:
        return 2
    if before.output == after.output:
        return 0
    old, new = before.output.lower(), after.output.lower()
    distance = Indel.normalized_distance(old.split(), new.split())
    numbers_differ = sorted(_NUMBER.findall(old)) != sorted(_NUMBER.findall(new))
    return distance if numbers_differ or distance >= _MIN_MATERIAL_DISTANCE else 0


def diff_words(
    before: str, after: str, max_length: int | None = _MAX_SHOWN_LENGTH
) -> tuple[list[DiffSpan], list[DiffSpan]]:
    """Return the spans of `before` and of `after`, which open at the first change.

    Each side shows at most `max_length` characters. With None, its spans hold the whole text.
    """
    if before == after:
        return build_unchanged_spans(before, max_length), build_unchanged_spans(after, max_length)
    blocks = _merge_blocks(_align_texts(before, after, (_WORD, _SENTENCE)))
    sides: tuple[list[DiffSpan], list[DiffSpan]] = ([], [])
    for index, (is_equal, *texts) in enumerate(blocks):
        for spans, text in zip(sides, texts, strict=True):
            if is_equal:
                spans += _fold_text(text, is_first=index == 0, is_last=index == len(blocks) - 1)
            elif text:
                spans.append(DiffSpan(text, "changed"))
    return _truncate_spans(sides[0], max_length), _truncate_spans(sides[1], max_length)


def build_unchanged_spans(text: str, max_length: int | None = _MAX_SHOWN_LENGTH) -> list[DiffSpan]:
    """Return `text` as spans with no change marked, truncated to `max_length` unless it is None."""
    return _truncate_spans([DiffSpan(text)], max_length)


def _align_texts(
    before: str, after: str, patterns: tuple[re.Pattern[str], ...]
) -> Iterator[tuple[bool, str, str]]:
    """Yield whether each block is equal, with its text in `before` and in `after`.

    It uses the finest of `patterns` whose tokens are few enough, then refines the changed blocks.
    """
    from rapidfuzz.distance import Indel, Postfix, Prefix

    for index, pattern in enumerate(patterns):
        old, new = pattern.findall(before), pattern.findall(after)
        start = Prefix.similarity(old, new)
        common_count = start + Postfix.similarity(old[start:], new[start:])
        if (len(old) - common_count) * (len(new) - common_count) > _MAX_ALIGNMENT_CELLS:
            continue
        blocks = _merge_blocks(
            (tag == "equal", "".join(old[old_start:old_end]), "".join(new[new_start:new_end]))
            for tag, old_start, old_end, new_start, new_end in Indel.opcodes(old, new).as_list()
        )
        for is_equal, removed, added in blocks:
            if is_equal:
                yield True, removed, added
            else:
                yield from _align_texts(removed, added, patterns[:index])
        return
    if patterns and min(len(before), len(after)) > 1:
        # Too many tokens of every size: align the first halves, then the second halves.
        old_middle, new_middle = len(before) // 2, len(after) // 2
        yield from _align_texts(before[:old_middle], after[:new_middle], patterns)
        yield from _align_texts(before[old_middle:], after[new_middle:], patterns)
    else:
        yield False, before, after


def _merge_blocks(blocks: Iterator[tuple[bool, str, str]]) -> list[tuple[bool, str, str]]:
    """Join adjacent `blocks` of one kind. Whitespace between two changes counts as changed."""
    items, merged = list(blocks), []
    flags = [
        is_equal and not (text.isspace() and 0 < index < len(items) - 1)
        for index, (is_equal, text, _) in enumerate(items)
    ]
    for is_equal, group in groupby(zip(flags, items, strict=True), key=lambda pair: pair[0]):
        _, removed, added = zip(*(block for _, block in group), strict=True)
        merged.append((is_equal, "".join(removed), "".join(added)))
    return merged


def _fold_text(text: str, *, is_first: bool, is_last: bool) -> list[DiffSpan]:
    """Return the unchanged `text`, folded except for the context next to a change."""
    if len(text) <= 3 * _CONTEXT_LENGTH:
        return [DiffSpan(text)]
    start = 0 if is_first else text.rfind(" ", 0, _CONTEXT_LENGTH) + 1 or _CONTEXT_LENGTH
    end = len(text) - _CONTEXT_LENGTH
    end = len(text) if is_last else text.find(" ", end, end + _CONTEXT_LENGTH // 2) + 1 or end
    spans = DiffSpan(text[:start]), DiffSpan(text[start:end], "folded"), DiffSpan(text[end:])
    return [span for span in spans if span.text]


def _truncate_spans(spans: list[DiffSpan], max_length: int | None) -> list[DiffSpan]:
    if max_length is None:
        return spans
    kept: list[DiffSpan] = []
    remaining_length, omitted_length, omitted_change_count = max_length, 0, 0
    for text, kind in spans:
        is_full = remaining_length == 0 or len(kept) >= _MAX_SPANS
        if kind == "folded" and not is_full:
            kept.append(DiffSpan(f"{len(text):,} unchanged characters", "gap"))
            continue
        shown = "" if is_full else text[:remaining_length]
        if shown:
            kept.append(DiffSpan(shown, kind))
        remaining_length -= len(shown)
        omitted_length += len(text) - len(shown)
        omitted_change_count += kind == "changed" and not shown
    if omitted_length:
        note = f"{omitted_length:,} more characters omitted"
        note += f", with {omitted_change_count:,} of the changes" * bool(omitted_change_count)
        kept.append(DiffSpan(note, "gap"))
    return kept
