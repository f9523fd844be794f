"""Finds the stored answers and verdicts that a run over an earlier run's answers can reuse.

After a dataset edit, such a run is an update: it copies the verdicts of unchanged cases, scores
the stored answers of relabelled cases, and generates answers only for new inputs.
"""

from collections.abc import Collection
from dataclasses import dataclass

from eval_pipeline.checks.base import flatten_checks
from eval_pipeline.engine.request import hash_case_input
from eval_pipeline.store.database import Store
from eval_pipeline.store.draws import read_generations, stream_verdicts
from eval_pipeline.store.records import Generation, Run, Verdict
from eval_pipeline.store.runs import find_runs, get_run
from eval_pipeline.suite.case import Case
from eval_pipeline.suite.dataset import CaseRef
from eval_pipeline.suite.instrument import (
    REPLY_READING_PART,
    differs_only_by_cases,
    is_revision_only_change,
    list_unshared_check_types,
)

# A case id and the index of one of its draws.
DrawKey = tuple[str, int]


@dataclass(slots=True)
class ReusableDraw:
    """One draw's reusable answer and verdict. A pruned run has verdicts but no answers."""

    generation: Generation | None = None
    verdict: Verdict | None = None


class StoredDrawReader:
    """Reads the draws that `run` can reuse from the other runs that have the same answers."""

    def __init__(self, store: Store, run: Run) -> None:
        self._store, self._run = store, run
        self._sources = _list_runs_with_same_answers(store, run)

    def read_draws(
        self, cases: Collection[tuple[CaseRef, Case]], *, include_own: bool
    ) -> dict[DrawKey, ReusableDraw]:
        """Return the reusable draws of `cases`, each from the oldest run that has it.

        With `include_own`, the answers of the run's earlier attempts take precedence.
        """
        draws: dict[DrawKey, ReusableDraw] = {}
        if not (self._sources or include_own):
            return draws
        input_digests = {ref.id: hash_case_input(case) for ref, case in cases}
        for source in self._sources:
            generations = self._read_generations(source, input_digests)
            for key, generation in generations.items():
                draws.setdefault(key, ReusableDraw(generation))
            for verdict in self._read_verdicts(source, cases):
                key = verdict.case_id, verdict.draw
                earlier = draws.get(key, ReusableDraw())
                if not (earlier.verdict and is_final(earlier.verdict)):
                    draws[key] = ReusableDraw(generations.get(key, earlier.generation), verdict)
        if include_own:
            for key, generation in self._read_generations(self._run, input_digests).items():
                draws.setdefault(key, ReusableDraw()).generation = generation
        return draws

    def _read_generations(
        self, source: Run, input_digests: dict[str, str]
    ) -> dict[DrawKey, Generation]:
        return {
            (generation.case_id, generation.draw): generation
            for generation in read_generations(self._store, source.id, input_digests)
            if generation.input_digest == input_digests[generation.case_id]
        }

    def _read_verdicts(self, source: Run, cases: Collection[tuple[CaseRef, Case]]) -> list[Verdict]:
        if not _is_update_of(self._run, source):
            return []
        revised = list_unshared_check_types(source.instrument_parts, self._run.instrument_parts)
        digests = {
            ref.id: ref.digest
            for ref, case in cases
            if revised.isdisjoint(check.type for check in flatten_checks(case.checks))
        }
        verdicts = stream_verdicts(self._store, source.id, digests, replies=True)
        return [verdict for verdict in verdicts if verdict.case_digest == digests[verdict.case_id]]


def is_final(verdict: Verdict) -> bool:
    """Return True if nothing in `verdict` is unmeasured, so that its draw is never retried."""
    return verdict.cause is None or verdict.outcome == "error"


def find_updated_run(store: Store, run: Run) -> Run | None:
    """Return the oldest run whose verdicts `run` copies for unchanged cases, or None."""
    sources = _list_runs_with_same_answers(store, run)
    return next((source for source in sources if _is_update_of(run, source)), None)


def find_reusable_judging(store: Store, run: Run) -> Run | None:
    """Return the run that generated the answers of `run`, if its judge requests were the same."""
    if run.purpose != "lane" or not run.answers_from:
        return None
    origin = get_run(store, run.answers_from)
    has_same_answers = REPLY_READING_PART not in origin.instrument_parts
    is_correction = is_revision_only_change(origin.instrument_parts, run.instrument_parts)
    return origin if has_same_answers and is_correction else None


def _is_update_of(run: Run, source: Run) -> bool:
    is_dataset_edit = differs_only_by_cases(source.instrument_parts, run.instrument_parts)
    return run.purpose == "lane" and is_dataset_edit


def _list_runs_with_same_answers(store: Store, run: Run) -> list[Run]:
    """Return the run that `run` takes its answers from, then its valid updates, oldest first."""
    if not run.answers_from:
        return []
    later_runs = find_runs(store, suite=run.suite, sha=run.sha, answers_from=run.answers_from)
    return [get_run(store, run.answers_from)] + [
        other
        for other in reversed(later_runs)
        if other.id != run.id and other.purpose == "lane"
        if not (other.void or other.dirty or other.unverified or other.unchecked_tree)
    ]
