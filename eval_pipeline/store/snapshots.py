"""Reads and writes snapshots: a run's name, its uncommitted changes and its chosen baseline."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from datetime import datetime

import sqlalchemy as sa

from eval_pipeline.store import tables
from eval_pipeline.store.database import Store, upsert

_SNAPSHOTS = tables.snapshots


@dataclass(frozen=True, slots=True)
class Snapshot:
    """What `evals run` records beside the run `run_id`."""

    run_id: str
    suite: str
    # A hash of the host and the repository's directory, since a team may share one store.
    clone_id: str
    created_at: datetime
    name: str | None
    # The run that the report compares with, instead of the main branch's.
    baseline_id: str | None
    # The patch from the run's commit to the measured tree; None if the tree had no changes.
    diff: str | None
    # By path: why `diff` does not restore that file exactly.
    diff_warnings: dict[str, str]


def save_snapshot(store: Store, snapshot: Snapshot) -> None:
    """Store `snapshot`, replacing that of an earlier attempt at its run."""
    with store._begin() as connection:
        upsert(connection, _SNAPSHOTS, [asdict(snapshot)])


def find_snapshot(store: Store, run_id: str) -> Snapshot | None:
    """Return the snapshot of `run_id`, or None if it has none."""
    rows = store.fetch_rows(sa.select(_SNAPSHOTS).filter_by(run_id=run_id))
    return Snapshot(**rows[0]._asdict()) if rows else None


def list_snapshot_run_ids(store: Store, limit: int | None = None, **filters: str) -> list[str]:
    """Return the run ids of the newest `limit` snapshots whose columns equal `filters`."""
    query = sa.select(_SNAPSHOTS.c.run_id).filter_by(**filters)
    rows = store.fetch_rows(query.order_by(_SNAPSHOTS.c.created_at.desc()).limit(limit))
    return [row.run_id for row in rows]


def read_run_names(store: Store, run_ids: Collection[str]) -> dict[str, str]:
    """Return the name of each of `run_ids` that has one."""
    query = sa.select(_SNAPSHOTS.c.run_id, _SNAPSHOTS.c.name).where(_SNAPSHOTS.c.name.is_not(None))
    # Few runs have names, and `run_ids` may exceed the limit on bound parameters.
    names = {row.run_id: row.name for row in store.fetch_rows(query)}
    return {run_id: names[run_id] for run_id in run_ids if run_id in names}
