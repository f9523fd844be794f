"""Builds the card that shows one case in a list: its input, its answers and their difference."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from eval_pipeline.conversions import as_text
from eval_pipeline.formatting import truncate
from eval_pipeline.reporting.cases import CaseExample, StoredDraw, format_question
from eval_pipeline.reporting.diff import DiffSpan, build_unchanged_spans, diff_words

_MAX_REASONS, _MAX_REASON_LENGTH = 5, 500
_MAX_QUESTION_LENGTH, _MAX_EXPECTED_LENGTH = 800, 400
_MATCH_CONTEXT_LENGTH = 80


@dataclass(frozen=True, slots=True)
class AnswerPane:
    """One side of a case: the answer as diff spans, with its outcome and reasons."""

    outcome: str
    spans: list[DiffSpan]
    reasons: list[str]


class TextMatch(NamedTuple):
    """The first occurrence of a search text in a case's `field`, with the text around it."""

    field: str
    prefix: str
    text: str
    suffix: str


@dataclass(frozen=True, slots=True)
class CaseCard:
    """A case as a list shows it. `before` is None if there is no earlier draw to compare."""

    kind: str
    case_id: str
    segment: str
    run_id: str
    question: str
    expected: str
    before: AnswerPane | None
    after: AnswerPane
    match: TextMatch | None


def build_card(example: CaseExample, max_length: int, search_text: str | None = None) -> CaseCard:
    """Return the card of `example`, with at most `max_length` characters of each answer."""
    before, after = example.before, example.after
    if before and before.verdict.case_digest != after.verdict.case_digest:
        # The earlier answer is to another version of the case.
        before = None
    old_pane, new_pane = build_panes(before, after, max_length)
    return CaseCard(
        kind=example.kind,
        case_id=after.verdict.case_id,
        segment=after.verdict.segment,
        run_id=after.run_id,
        question=truncate(format_question(after.case), _MAX_QUESTION_LENGTH),
        expected=truncate(_format_expected(after), _MAX_EXPECTED_LENGTH),
        before=old_pane,
        after=new_pane,
        match=next(_iter_matches(after, search_text), None) if search_text else None,
    )


def build_panes(
    before: StoredDraw | None, after: StoredDraw, max_length: int | None
) -> tuple[AnswerPane | None, AnswerPane]:
    """Return the panes of `before` and `after`. A `max_length` of None keeps the whole answers."""
    if before and before.answer and after.answer:
        old, new = diff_words(_format_answer(before), _format_answer(after), max_length)
    else:
        old = _build_plain_spans(before, max_length) if before else []
        new = _build_plain_spans(after, max_length)
    return _build_pane(before, old) if before else None, _build_pane(after, new)


def _format_answer(draw: StoredDraw) -> str:
    if draw.answer is None:
        return ""
    calls = (f"\u2192 {call.name}({as_text(call.arguments)})\n" for call in draw.answer.tool_calls)
    return "".join(calls) + draw.answer.output


def _format_expected(draw: StoredDraw) -> str:
    expected = draw.case.get("expected")
    return "" if expected is None else as_text(expected)


def _build_plain_spans(draw: StoredDraw, max_length: int | None) -> list[DiffSpan]:
    if draw.answer is None:
        return [DiffSpan(draw.missing_answer_reason, "gap")]
    return build_unchanged_spans(_format_answer(draw), max_length)


def _build_pane(draw: StoredDraw, spans: list[DiffSpan]) -> AnswerPane:
    reasons = [truncate(reason, _MAX_REASON_LENGTH) for reason in draw.reasons[:_MAX_REASONS]]
    if not any(span.text for span in spans):
        spans = [DiffSpan("empty answer", "gap")]
    return AnswerPane(draw.verdict.outcome, spans, reasons)


def _iter_matches(draw: StoredDraw, search_text: str) -> Iterator[TextMatch]:
    texts = {
        "answer": _format_answer(draw),
        "input": "\n".join([format_question(draw.case), *draw.case.get("turns", ())]),
        "expected answer": _format_expected(draw),
        "reasons": "\n".join(check.reason for check in draw.verdict.checks),
    }
    for field, text in texts.items():
        if match := re.search(re.escape(search_text), text, re.IGNORECASE):
            start = max(0, match.start() - _MATCH_CONTEXT_LENGTH)
            prefix = "…" * bool(start) + text[start : match.start()]
            suffix = truncate(text[match.end() :], _MATCH_CONTEXT_LENGTH)
            yield TextMatch(field, prefix, match[0], suffix)
