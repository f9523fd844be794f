"""The judge's choice between two answers to one case, in one order."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from eval_pipeline.answer import Answer, Json
from eval_pipeline.checks.base import Check
from eval_pipeline.judge.questions import JudgeQuestion, build_verdict_schema
from eval_pipeline.judge.reply import read_object, read_word, request_verdict
from eval_pipeline.judge.rubric import (
    DATA_NOTICE,
    OVERALL_CRITERION,
    RubricJudge,
    build_answer_blocks,
    build_case_blocks,
    build_judge_request,
)
from eval_pipeline.providers.chat import ChatRequest
from eval_pipeline.providers.model import Complete
from eval_pipeline.suite.case import Case

AnswerSide = Literal["base", "head", "tie"]

_VERDICT_WORDS = ("first", "second", "tie")
_SCHEMA = build_verdict_schema(_VERDICT_WORDS)
_INSTRUCTIONS = (
    "You compare two answers to one case, and say which meets a rubric better. The rubric speaks "
    "of one answer: apply it to each. Neither their order nor their length is a merit. "
    f"{DATA_NOTICE}\n"
    'Reply with JSON only: {"reason": a sentence or two, "verdict": "first", "second" or "tie"}.'
)


class PairwiseChoice(NamedTuple):
    """The answer that the judge chose, never its position."""

    side: AnswerSide
    reason: str


class PairwiseJudge:
    """Compares two answers with the rubric and fields of `judge`."""

    def __init__(self, judge: RubricJudge) -> None:
        self._judge = judge

    def is_indistinguishable(self, base: Answer, head: Answer) -> bool:
        """Return True if `base` and `head` would be shown to the judge identically."""
        return self._build_answer_blocks(base) == self._build_answer_blocks(head)

    def build_request(
        self, case: Case, checks: Sequence[Check], first: Answer, second: Answer
    ) -> ChatRequest:
        """Return the request that compares the answers `first` and `second` to `case`."""
        questions = [
            each for each in self._judge.list_questions(checks) if each.name != OVERALL_CRITERION
        ]
        blocks = build_case_blocks(case, self._judge.fields)
        for position, answer in (("first", first), ("second", second)):
            blocks |= {
                f"{position}_{name}": value
                for name, value in self._build_answer_blocks(answer).items()
            }
        instructions = _INSTRUCTIONS + _format_criteria([q for q in questions if not q.from_check])
        rubric = self._judge.rubric
        request = build_judge_request(instructions, rubric, case, blocks, _SCHEMA, case.id)
        request.varying += _format_criteria(
            [question for question in questions if question.from_check]
        )
        return request

    async def choose(
        self,
        case: Case,
        checks: Sequence[Check],
        answers: tuple[Answer, Answer],
        base_first: bool,
        complete: Complete,
    ) -> PairwiseChoice:
        """Return the judge's choice of `answers` (base, head), shown base first if `base_first`.

        Raises UnmeasuredError if there is no verdict.
        """
        sides: list[AnswerSide] = ["base", "head", "tie"] if base_first else ["head", "base", "tie"]
        request = self.build_request(case, checks, *(answers if base_first else answers[::-1]))
        material = request.messages[0]["content"]
        (word, reason), _ = await request_verdict(
            complete, request, lambda text: _parse_choice(text, material)
        )
        return PairwiseChoice(sides[_VERDICT_WORDS.index(word)], reason)

    def _build_answer_blocks(self, answer: Answer) -> Json:
        return build_answer_blocks(answer, self._judge.fields)


def _parse_choice(text: str, material: str) -> tuple[str, str]:
    if "{" not in text:
        with suppress(ValueError):
            return read_word(text, _VERDICT_WORDS), ""
    parsed = read_object(text, material)
    reason = str(parsed.get("reason") or "").encode(errors="replace").decode()
    return read_word(parsed.get("verdict"), _VERDICT_WORDS), reason


def _format_criteria(questions: Sequence[JudgeQuestion]) -> str:
    return "".join(f"\n{question.format_preference()}" for question in questions)
