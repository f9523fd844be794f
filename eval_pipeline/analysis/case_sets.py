"""Decides which stored results are comparable, case by case.

Two results of a case are comparable if its content digest is equal, and so are the suite's checks,
judge and check revisions. The other cases of the dataset do not matter.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from eval_pipeline.analysis.eligibility import Use, filter_usable
from eval_pipeline.analysis.metrics import load_pass_counts
from eval_pipeline.checks.base import flatten_checks
from eval_pipeline.checks.parsing import parse_check
from eval_pipeline.formatting import format_count
from eval_pipeline.stats.pass_counts import PassCount
from eval_pipeline.store.database import Store
from eval_pipeline.store.draws import read_case_digests, read_documents
from eval_pipeline.store.records import Run, Verdict
from eval_pipeline.suite.instrument import differs_only_by_cases, list_unshared_check_types
from eval_pipeline.suite.lanes import GATE_LANES, MERGE_LANE, Lane
from eval_pipeline.suite.loading import Suite


@dataclass(frozen=True, slots=True)
class CaseChanges:
    """The sorted ids of the cases that differ between an earlier set of cases and a later one."""

    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    # On both sides, with another input, label, segment or check of their own.
    edited: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.edited)

    def __str__(self) -> str:
        groups = {"added": self.added, "removed": self.removed, "edited": self.edited}
        return ", ".join(
            f"{format_count(len(ids), 'case')} {name}" for name, ids in groups.items() if ids
        )


@dataclass(frozen=True, slots=True)
class OutdatedRun:
    """A gate lane's run under an earlier dataset, and the number of cases that it lacks."""

    run: Run
    missing_count: int


class CaseSet:
    """The cases of a run or of a suite, as the reference that other runs are compared with.

    `load_digests` returns each case's content digest by id. It is called at most once, and never
    for runs under the same `instrument` fingerprint, whose labelled hashes are `parts`.
    """

    def __init__(
        self,
        store: Store,
        instrument: str,
        parts: Mapping[str, str],
        load_digests: Callable[[], Mapping[str, str]],
    ) -> None:
        self.instrument, self._parts = instrument, parts
        self._store, self._load_digests = store, load_digests
        self._common_ids_by_run: dict[str, set[str]] = {}
        self._comparable_instruments = {instrument}

    @classmethod
    def from_run(cls, store: Store, run: Run) -> Self:
        """Return the cases that `run` drew."""
        return cls(
            store, run.instrument, run.instrument_parts, lambda: read_case_digests(store, run.id)
        )

    @classmethod
    def from_suite(cls, store: Store, suite: Suite, lane: Lane = MERGE_LANE) -> Self:
        """Return all the cases of the dataset that `lane` of `suite` draws from."""
        instrument, refs = suite.get_instrument(lane), suite.get_dataset(lane).refs
        return cls(
            store, instrument.fingerprint, instrument.parts, lambda: {r.id: r.digest for r in refs}
        )

    @cached_property
    def digests(self) -> Mapping[str, str]:
        """Each case's content digest, by id."""
        return self._load_digests()

    def is_comparable(self, run: Run) -> bool:
        """Return True if `run` has this instrument, or another dataset that shares a case."""
        if run.instrument not in self._comparable_instruments and self.find_common_ids(run):
            self._comparable_instruments.add(run.instrument)
        return run.instrument in self._comparable_instruments

    def find_common_ids(self, run: Run) -> set[str]:
        """Return the ids of the cases that `run` drew and whose results are comparable."""
        if run.id not in self._common_ids_by_run:
            self._common_ids_by_run[run.id] = self._read_common_ids(run)
        return self._common_ids_by_run[run.id]

    def load_counts(self, run: Run) -> tuple[dict[str, PassCount], dict[str, str]]:
        """Return the pass count and the segment of each comparable, measured case of `run`."""
        counts, segments = load_pass_counts(self._store, run.id)
        if run.instrument == self.instrument:
            return counts, segments
        common_ids = self.find_common_ids(run)
        counts = {case_id: count for case_id, count in counts.items() if case_id in common_ids}
        return counts, {case_id: segments[case_id] for case_id in counts}

    def filter_verdicts(self, run: Run, verdicts: Iterable[Verdict]) -> list[Verdict]:
        """Return the comparable ones of `verdicts`, which are from `run`."""
        if run.instrument == self.instrument:
            return list(verdicts)
        common_ids = self.find_common_ids(run)
        return [verdict for verdict in verdicts if verdict.case_id in common_ids]

    def list_changes_since(self, run: Run) -> CaseChanges:
        """Return how these cases differ from those that `run` drew, whatever its checks or judge.

        Under one instrument there is no change, even if `run` drew only some of the cases.
        """
        if run.instrument == self.instrument:
            return CaseChanges()
        old, new = read_case_digests(self._store, run.id), self.digests
        return CaseChanges(
            added=tuple(sorted(new.keys() - old.keys())),
            removed=tuple(sorted(old.keys() - new.keys())),
            edited=tuple(sorted(key for key in old.keys() & new.keys() if old[key] != new[key])),
        )

    def list_outdated_runs(self, runs: Sequence[Run]) -> list[OutdatedRun]:
        """Return those of one commit's `runs` that need an update to these cases, oldest first.

        `runs` are newest first. Staleness is not checked.
        """
        scored = [run for run in runs if run.lane in GATE_LANES and run.purpose == "lane"]
        updated_origin_ids = {
            get_origin_id(run)
            for run in scored
            if run.instrument == self.instrument and run.status == "complete" and not run.dirty
        }
        candidates = [
            run
            for run in filter_usable(scored, Use.GATE_SCORE)
            if get_origin_id(run) not in updated_origin_ids and self.is_comparable(run)
        ]
        outdated = []
        for run in select_distinct_runs(candidates, self.instrument):
            versions = (each for each in candidates if get_origin_id(each) == get_origin_id(run))
            missing_ids = set(self.digests).difference(*map(self.find_common_ids, versions))
            outdated.append(OutdatedRun(run, len(missing_ids)))
        return sorted(outdated, key=lambda each: each.run.started_at)

    def _read_common_ids(self, run: Run) -> set[str]:
        old_parts = run.instrument_parts
        if run.instrument != self.instrument and not differs_only_by_cases(old_parts, self._parts):
            return set()
        digests = read_case_digests(self._store, run.id)
        common = {key: digest for key, digest in digests.items() if self.digests.get(key) == digest}
        if check_types := list_unshared_check_types(old_parts, self._parts):
            documents = read_documents(self._store, common.values())
            return {
                case_id
                for case_id, digest in common.items()
                if check_types.isdisjoint(
                    check.type
                    for check in flatten_checks(
                        map(parse_check, documents[digest].get("checks", ()))
                    )
                )
            }
        return set(common)


def get_origin_id(run: Run) -> str:
    """Return the id of the run that first generated the answers of `run`, which may be its own."""
    return run.answers_from or run.id


def select_distinct_runs(runs: Iterable[Run], instrument: str) -> list[Run]:
    """Return one of `runs` for each set of answers, so that no draw counts twice.

    That is the newest under `instrument`, or else the oldest. `runs` are newest first.
    """
    selected: dict[str, Run] = {}
    for run in runs:
        origin_id = get_origin_id(run)
        if origin_id not in selected or selected[origin_id].instrument != instrument:
            selected[origin_id] = run
    return list(selected.values())
