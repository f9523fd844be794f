"""Checks of the retrieved passages against a case's relevant ids. None of them calls the judge.

The ranking metrics follow trec_eval's definitions. The rank of a passage is its index in the
application's list, after repeated ids are removed.
"""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any

from pydantic import Field

from eval_pipeline.answer import Passage
from eval_pipeline.checks.base import (
    NO_RETRIEVAL,
    UNIT_SCALE,
    CheckContext,
    CheckOutcome,
    NumericCheck,
    Threshold,
    verify_not_blank,
    verify_scalars,
)
from eval_pipeline.conversions import as_list, as_text, quote_excerpt


class RetrievalCheck(NumericCheck):
    """A number from 0 to 1 about the retrieved passages, or about the list at `path`."""

    fixed_scale = UNIT_SCALE

    def apply_path(self, context: CheckContext, selected: Any) -> CheckContext:
        items = (item.get("id") if isinstance(item, dict) else item for item in as_list(selected))
        passages = [Passage(as_text(item)) for item in items]
        return replace(context, answer=replace(context.answer, retrieved=passages))


class Retrieved(RetrievalCheck):
    """The recall of the listed passages is at least `threshold`. Default: all of them."""

    threshold: Threshold = None
    has_own_verdict = True

    def verify_value(self, value: Any) -> None:
        verify_not_blank(value)
        verify_scalars(value)

    async def evaluate(self, context: CheckContext) -> CheckOutcome:
        if context.answer.retrieved is None:
            return NO_RETRIEVAL
        expected = {as_text(item) for item in as_list(self.get_value(context))}
        found = {
            item
            for item in expected
            for passage in context.answer.retrieved
            if _matches_passage(item, passage)
        }
        recall = len(found) / len(expected)
        if self.negate and self.threshold is None and not self.has_bounds:
            return CheckOutcome(bool(found), f"retrieved {quote_excerpt(sorted(found))}", recall)
        reason = f"retrieved {len(found)} of {len(expected)} passages"
        if missing := sorted(expected - found):
            reason += f", without {quote_excerpt(missing)}"
        return CheckOutcome(self.has_bounds or recall >= (self.threshold or 1), reason, recall)


class RankingCheck(RetrievalCheck):
    """A ranking metric. The value lists the relevant ids, or maps each id to its grade."""

    k: int | None = Field(None, ge=1, description="Count only the first `k` results. Default: all.")

    @abstractmethod
    def compute_metric(self, gains: list[float], grades: list[float]) -> float:
        """Return the metric from the grade at each rank, and all positive `grades`, descending."""

    def verify_value(self, value: Any) -> None:
        if ids := list(value) if isinstance(value, dict) else as_list(value):
            verify_not_blank(ids)
            verify_scalars(ids)
        for name, grade in value.items() if isinstance(value, dict) else ():
            if not isinstance(grade, int | float) or not 0 <= grade < 2**53:
                raise ValueError(
                    f"the grade of {quote_excerpt(name)} is {quote_excerpt(grade)}, not a number "
                    "of 0 or more. List the relevant ids, or select them with `expected_path`"
                )

    async def evaluate(self, context: CheckContext) -> CheckOutcome:
        if context.answer.retrieved is None:
            return NO_RETRIEVAL
        value = self.get_value(context)
        pairs = value.items() if isinstance(value, dict) else ((id, 1) for id in as_list(value))
        remaining = {as_text(id): float(grade) for id, grade in pairs if grade > 0}
        grades = sorted(remaining.values(), reverse=True)
        unique = {each.id or (None, each.text): each for each in context.answer.retrieved}
        gains = []
        for passage in list(unique.values())[: self.k]:
            matches = [item for item in remaining if _matches_passage(item, passage)]
            # A rank is credited with one relevant id, and a relevant id is credited once.
            gains.append(remaining.pop(max(matches, key=remaining.__getitem__)) if matches else 0)
        ranks = [rank for rank, gain in enumerate(gains, 1) if gain]
        reason = f"{len(ranks)} of {len(grades)} relevant passages among {len(gains)}"
        if ranks:
            reason += f", at ranks {quote_excerpt(ranks)}"
        return CheckOutcome(None, reason, self.compute_metric(gains, grades) if ranks else 0.0)


class RecallAtK(RankingCheck):
    """The share of the relevant passages that are among the first `k`."""

    def compute_metric(self, gains: list[float], grades: list[float]) -> float:
        return sum(gain > 0 for gain in gains) / len(grades)


class PrecisionAtK(RankingCheck):
    """The share of the first `k` ranks that hold a relevant passage. An empty rank holds none."""

    def compute_metric(self, gains: list[float], grades: list[float]) -> float:
        return sum(gain > 0 for gain in gains) / (self.k or len(gains))


class ReciprocalRank(RankingCheck):
    """One over the rank of the first relevant passage."""

    def compute_metric(self, gains: list[float], grades: list[float]) -> float:
        return next(1 / rank for rank, gain in enumerate(gains, 1) if gain)


class Ndcg(RankingCheck):
    """The discounted cumulative gain, over that of the ideal ranking. A gain is a grade."""

    def compute_metric(self, gains: list[float], grades: list[float]) -> float:
        return _compute_dcg(gains) / _compute_dcg(grades[: self.k])


def _compute_dcg(gains: list[float]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, 1))


def _matches_passage(item: str, passage: Passage) -> bool:
    """Return whether `item` is the id of `passage` or, if that has no id, part of its text."""
    return item in passage.text if passage.id is None else item == passage.id
