"""Presents a run's snapshot: its name, its baseline, and the patch that restores its tree."""

from collections.abc import Iterator
from contextlib import suppress

from eval_pipeline.analysis.comparison import RunComparison, compare_sides, load_side
from eval_pipeline.errors import CouldNotMeasure, NotFoundError
from eval_pipeline.formatting import format_count, to_single_line
from eval_pipeline.reporting.summary_fields import SummaryField, build_change_fields, format_points
from eval_pipeline.store.database import Store
from eval_pipeline.store.records import Run
from eval_pipeline.store.runs import get_run
from eval_pipeline.store.snapshots import Snapshot, find_snapshot, read_run_names

_MAX_LISTED_WARNINGS = 3


def compare_with_selected_baseline(
    store: Store, run: Run, snapshot: Snapshot | None
) -> RunComparison | None:
    """Return the comparison of `run` with the baseline in its `snapshot`, or None."""
    if not (snapshot and snapshot.baseline_id):
        return None
    # Partial runs may have no measured case in common.
    with suppress(CouldNotMeasure):
        baseline = get_run(store, snapshot.baseline_id)
        return compare_sides(load_side(store, [baseline]), load_side(store, [run]))
    return None


def build_baseline_fields(
    store: Store, selected: RunComparison, mainline: RunComparison | None
) -> Iterator[SummaryField]:
    """Yield the `selected` comparison, and in one line that with the main branch, `mainline`."""
    baseline = selected.base.run
    name = read_run_names(store, [baseline.id]).get(baseline.id)
    label = f"{name} ({baseline.id})" if name else baseline.id
    yield SummaryField("Against", f"{label}, which scored {format_points(baseline.score)}")
    yield from build_change_fields(selected)
    if mainline:
        # A series of small edits can add up to a regression.
        yield next(build_change_fields(mainline))._replace(label="Main")


def build_snapshot_fields(snapshot: Snapshot) -> Iterator[SummaryField]:
    """Yield the name in `snapshot`, the command that prints its diff, and what that diff lacks."""
    if snapshot.name:
        yield SummaryField("Name", snapshot.name)
    if snapshot.diff is None:
        return
    yield SummaryField("Patch", f"evals report {snapshot.run_id} --diff")
    warnings = _format_warnings(snapshot)
    for warning in warnings[:_MAX_LISTED_WARNINGS]:
        yield SummaryField("", warning, "warn")
    if remaining := warnings[_MAX_LISTED_WARNINGS:]:
        yield SummaryField("", f"and {format_count(len(remaining), 'more file')}", "warn")


def render_patch(store: Store, run: Run) -> tuple[str, list[str]]:
    """Return the patch that `run` measured, for `git apply`, and the warnings about it.

    Raises `NotFoundError` if the run has no stored diff.
    """
    snapshot = find_snapshot(store, run.id)
    if not run.dirty:
        raise NotFoundError(f"{run.id} measured commit {run.sha[:7]} unchanged, so it has no diff")
    if not snapshot or snapshot.diff is None:
        raise NotFoundError(f"{run.id} has no stored diff: only `evals run` stores one")
    # Git ignores the text before the first file.
    heading = f"{run.id} measured these changes to {run.sha or 'an empty repository'}"
    return f"{heading}\n\n{snapshot.diff}", _format_warnings(snapshot)


def _format_warnings(snapshot: Snapshot) -> list[str]:
    return [f"{to_single_line(path, 200)}: {text}" for path, text in snapshot.diff_warnings.items()]
