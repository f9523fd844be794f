"""Decides whether a stored run is usable for a given use, and which runs may be pooled.

Defects are properties of the run alone. Checks that need the clock or today's suite (age,
instrument, staleness) belong to the caller, such as `gate/decision.py`.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto

from eval_pipeline.store.records import APPLICATION, Run


class Defect(Enum):
    """A way in which a run is not a complete, fresh measurement of its commit."""

    VOIDED = auto()
    DIRTY = auto()
    # The application's code, or a model target's prompt, may not be the commit's.
    UNVERIFIED_CODE = auto()
    UNVERIFIED_PROMPT = auto()
    CACHED = auto()
    # The purposes other than "lane". DIAGNOSTIC is any purpose without a member of its own.
    REDRAW = auto()
    REJUDGE = auto()
    NOISE = auto()
    EXPERIMENT = auto()
    DIAGNOSTIC = auto()
    PARTIAL = auto()
    INCOMPLETE = auto()


class Use(Enum):
    """What a caller needs a run for. `_TOLERATED_DEFECTS` has one row for each."""

    BASELINE = auto()
    GATE_SCORE = auto()
    GATE_GUARDS = auto()
    LIVENESS = auto()
    ALERTING = auto()
    DROP_DETECTION = auto()
    RECOVERY_DETECTION = auto()
    PUBLISHING = auto()
    COMMIT_COMPARISON = auto()
    WORKING_TREE_COMPARISON = auto()
    RUN_ID_COMPARISON = auto()
    VARIANT_COMPARISON = auto()
    EDIT_BASELINE = auto()
    EDIT_COMMIT = auto()
    PAIRWISE_JUDGING = auto()
    NOISE_STUDY = auto()
    TREND_CHART = auto()
    REVIEW = auto()
    TOKEN_ESTIMATE = auto()
    CALL_COUNT_ESTIMATE = auto()
    AWAITING_RESULT = auto()


_ALL = set(Defect)
_UNVERIFIED = {Defect.UNVERIFIED_CODE, Defect.UNVERIFIED_PROMPT}
_TOLERATED_DEFECTS: dict[Use, set[Defect]] = {
    Use.BASELINE: set(),
    Use.GATE_SCORE: set(),
    # One violated invariant or hazard blocks, even in a run that has no usable score.
    Use.GATE_GUARDS: {Defect.REDRAW, Defect.PARTIAL, Defect.INCOMPLETE},
    Use.LIVENESS: set(),
    # An incomplete run is itself an alert condition. An unverified run opens no incident, but
    # its notices say so and its spend can page.
    Use.ALERTING: {*_UNVERIFIED, Defect.INCOMPLETE},
    # A run that cannot page still lists its drops.
    Use.DROP_DETECTION: {Defect.VOIDED, Defect.DIRTY, *_UNVERIFIED, Defect.CACHED},
    # The runs of an open condition were usable when it recorded them, but may be voided later.
    Use.RECOVERY_DETECTION: _ALL - {Defect.VOIDED, Defect.EXPERIMENT},
    Use.PUBLISHING: {*_UNVERIFIED, Defect.CACHED, Defect.INCOMPLETE},
    # Two commits that both ran some other code would always compare as equal.
    Use.COMMIT_COMPARISON: {Defect.UNVERIFIED_PROMPT, Defect.CACHED, Defect.REJUDGE},
    Use.WORKING_TREE_COMPARISON: {Defect.DIRTY, *_UNVERIFIED, Defect.CACHED, Defect.REJUDGE},
    Use.RUN_ID_COMPARISON: _ALL - {Defect.INCOMPLETE},
    # What a working-tree run is compared with: the last run, or a run of the commit `--against`.
    Use.EDIT_BASELINE: {Defect.DIRTY, *_UNVERIFIED, Defect.CACHED, Defect.REJUDGE, Defect.PARTIAL},
    Use.EDIT_COMMIT: {Defect.UNVERIFIED_PROMPT, Defect.CACHED, Defect.REJUDGE, Defect.PARTIAL},
    Use.PAIRWISE_JUDGING: {Defect.CACHED},
    Use.NOISE_STUDY: {Defect.DIRTY, *_UNVERIFIED, Defect.NOISE},
    Use.TREND_CHART: _ALL - {Defect.EXPERIMENT, Defect.PARTIAL, Defect.INCOMPLETE},
    Use.VARIANT_COMPARISON: _ALL - {Defect.VOIDED, Defect.INCOMPLETE},
    # A random sample needs a set of draws that no longer changes.
    Use.REVIEW: _ALL - {Defect.VOIDED, Defect.INCOMPLETE},
    Use.TOKEN_ESTIMATE: {Defect.DIRTY, *_UNVERIFIED, Defect.CACHED, Defect.PARTIAL},
    Use.CALL_COUNT_ESTIMATE: {Defect.DIRTY, *_UNVERIFIED},
    # A queued task waits for such a run in progress, instead of starting another.
    Use.AWAITING_RESULT: {Defect.VOIDED, *_UNVERIFIED, Defect.CACHED, Defect.INCOMPLETE},
}
_PURPOSE_DEFECTS = {
    "redraw": Defect.REDRAW,
    "rejudge": Defect.REJUDGE,
    "noise": Defect.NOISE,
    "experiment": Defect.EXPERIMENT,
}


def is_usable(run: Run, use: Use) -> bool:
    """Return True if `use` tolerates every defect of `run`."""
    return describe_defect(run, use) is None


def filter_usable(runs: Iterable[Run], use: Use) -> list[Run]:
    """Return the `runs` that are usable for `use`, in their order."""
    return [run for run in runs if is_usable(run, use)]


def describe_defect(run: Run, use: Use) -> str | None:
    """Return the first defect of `run` that `use` does not tolerate, or None.

    The text continues a sentence whose subject is the run: "was voided by ...".
    """
    tolerated = _TOLERATED_DEFECTS[use]
    return next((text for defect, text in _iter_defects(run) if defect not in tolerated), None)


def has_same_conditions(first: Run, second: Run) -> bool:
    """Return True if both runs have the same system, instrument, named inputs and models.

    A role with no resolved model, such as a judge that was never called, matches any model.
    """
    same_models = all(
        not ids or not second.models.get(role) or set(ids) & set(second.models[role])
        for role, ids in first.models.items()
    )
    identities = [(run.system, run.instrument, run.inputs) for run in (first, second)]
    return same_models and identities[0] == identities[1]


def select_pool(runs: Sequence[Run]) -> list[Run]:
    """Return the `runs` (newest first) that have the same conditions as the newest."""
    return [run for run in runs if has_same_conditions(runs[0], run)]


def _iter_defects(run: Run) -> Iterator[tuple[Defect, str]]:
    """Yield each defect of `run` with its message, in the order in which they are reported."""
    if run.void:
        yield Defect.VOIDED, f"was voided by {run.void['who']} ({run.void['why']})"
    if run.dirty:
        yield Defect.DIRTY, "measured a dirty working tree, not the commit"
    if run.unverified:
        is_application = run.aliases.get("generation", "").startswith(APPLICATION)
        defect = Defect.UNVERIFIED_CODE if is_application else Defect.UNVERIFIED_PROMPT
        yield defect, f"may not have measured this commit: {run.unverified}"
    if run.cached:
        yield Defect.CACHED, f"may have used cached results, in the {run.lane} lane"
    if run.purpose != "lane":
        defect = _PURPOSE_DEFECTS.get(run.purpose, Defect.DIAGNOSTIC)
        article = "an" if run.purpose[0] in "aeiou" else "a"
        yield defect, f"is {article} {run.purpose} run, which the gate never uses"
    if run.partial:
        yield Defect.PARTIAL, "is partial: it left out some of the cases"
    if run.status != "complete":
        yield Defect.INCOMPLETE, f"is incomplete ({run.incomplete_reason})"
