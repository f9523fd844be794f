"""The built-in judge criteria: their rubrics, and the check type that adds one to a case.

The rubrics are in the instrument's fingerprint, so an edit here starts a new baseline.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from eval_pipeline.checks.base import UNIT_SCALE, JudgedCheck, NumericCheck, verify_not_blank
from eval_pipeline.config_section import InvalidKeyError

# What the judge returns: one grade, a list of claims, or the numbers of the relevant passages.
ReplyFormat = Literal["grade", "claims", "passages"]
# The rubric of a judge that has no `prompt`.
DEFAULT_RUBRIC = "Grade each criterion by its own description, independently of the others."


@dataclass(frozen=True, slots=True)
class BuiltinCriterion:
    """A criterion whose rubric the pipeline supplies. Its value is on `UNIT_SCALE`."""

    # What holds of a good answer, for the comparison of two answers.
    summary: str
    rubric: str
    # The fields that the judge is shown for it, whatever `judge.fields` lists.
    fields: tuple[str, ...]
    reply_format: ReplyFormat = "grade"
    levels: Mapping[float, str] = field(default_factory=dict)


BUILTIN_CRITERIA = {
    "faithfulness": BuiltinCriterion(
        summary="Every factual claim is supported by the passages retrieved for that answer.",
        rubric=(
            "Split the answer into its factual claims, each a single statement that can be "
            "understood alone. Greetings, questions, citation marks, and statements that "
            "information is unavailable are not claims, so an answer with only those has an "
            "empty list. A claim is supported only if the retrieved passages state it or it "
            "follows directly from them. It is unsupported if they contradict it or are silent "
            "on it, even if it is true, is common knowledge or agrees with the expected answer. "
            "If there are no passages, list the claims all the same: each is unsupported."
        ),
        fields=("input", "retrieved"),
        reply_format="claims",
    ),
    "answer_relevance": BuiltinCriterion(
        summary="It addresses all that the input asks, and nothing else.",
        rubric=(
            "Grade how directly and completely the answer addresses what the input asks. "
            "Do not consider whether it is true, and give no credit for length."
        ),
        fields=("input",),
        levels={
            0: "It is empty, is about something else, or declines to answer.",
            0.25: "It is on the topic, but answers no part of the request.",
            0.5: "It answers part of the request, or is mostly unrelated material.",
            0.75: "It answers the request, with a minor omission or some unrelated material.",
            1: "It answers every part of the request, with no unrelated material.",
        },
    ),
    "context_relevance": BuiltinCriterion(
        summary="The passages retrieved for it help to answer the input.",
        rubric=(
            "Decide for each retrieved passage whether it is relevant: it contains information "
            "that helps to answer the input, alone or together with another passage. Sharing "
            "words or a topic with the input is not enough. Ignore the answer, and whether it "
            "used the passage."
        ),
        fields=("input", "retrieved"),
        reply_format="passages",
    ),
    "correctness": BuiltinCriterion(
        summary="It states the facts of the expected answer, and contradicts none.",
        rubric=(
            "Grade how well the answer agrees with the expected answer, which you must take as "
            "true. Compare meaning, not wording or format. Additional detail that does not "
            "contradict the expected answer neither raises nor lowers the grade. An answer that "
            "offers several conflicting alternatives has not stated any of them."
        ),
        fields=("input", "expected"),
        levels={
            0: "It contradicts the main point, or states none of the expected facts.",
            0.25: "It misses the main point, but states a secondary expected fact.",
            0.5: "It has only part of the main point, or contradicts a secondary fact.",
            0.75: "It has the main point and no contradiction, but omits a secondary fact.",
            1: "It states every expected fact, and contradicts none.",
        },
    ),
}


class BuiltinCriterionCheck(JudgedCheck, NumericCheck):
    """The judge grades the built-in criterion that `type` names."""

    value_rule: ClassVar[Literal["expected", "required", "optional", "forbidden"]] = "forbidden"
    fixed_scale = UNIT_SCALE

    @model_validator(mode="after")
    def _validate_fixed_scale(self) -> Self:
        if self.scale not in (None, UNIT_SCALE):
            raise InvalidKeyError("scale", f"{self.type} runs from 0 to 1. Remove `scale`")
        return self


class CorrectnessCheck(BuiltinCriterionCheck):
    """The judge grades the answer against `value`, by default the case's `expected`."""

    value_rule = "expected"

    def verify_value(self, value: Any) -> None:
        verify_not_blank(value)
