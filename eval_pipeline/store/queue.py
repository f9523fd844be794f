"""The task queue: the runs that merges, events and schedules have requested."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa

from eval_pipeline.store import tables
from eval_pipeline.store.database import Store, upsert
from eval_pipeline.store.events import write_state
from eval_pipeline.store.tables import tasks

# Only a "queued" task blocks the tasks after it. One is "waiting" for a provider's batch, and
# "parked" when it has failed too often.
TaskState = Literal["queued", "waiting", "parked", "done", "dropped"]
OPEN_STATES: tuple[TaskState, ...] = ("queued", "waiting", "parked")


@dataclass(frozen=True, slots=True)
class Task:
    """A request to evaluate `sha` in one lane, with its lease and retry state."""

    suite: str
    lane: str
    sha: str
    due_at: datetime
    occasion: str | None = None
    # A stored run whose alerts are still to be evaluated; nothing is measured.
    run_id: str | None = None
    # Once batches are submitted, the commit whose suite they were built from.
    suite_sha: str | None = None
    state: TaskState = "queued"
    failures: int = 0
    error: str | None = None
    owner: str | None = None
    heartbeat_at: datetime | None = None
    # The Dagster run that last executed it.
    runner: str | None = None

    @property
    def key(self) -> str:
        """The unique key, which makes enqueueing idempotent."""
        return f"{self.suite}:{self.lane}:{self.run_id or self.occasion or self.sha}"


def enqueue_tasks(
    store: Store,
    new_tasks: Collection[Task],
    *,
    cursor: tuple[str, str, object] | None = None,
    obsolete_tasks: Collection[Task] = (),
) -> None:
    """In one transaction, insert `new_tasks`, delete `obsolete_tasks` and store `cursor`.

    Existing keys and leased tasks are left unchanged.
    `cursor` is the suite, name and value of the state that records what has been enqueued.
    """
    with store._begin() as connection:
        if obsolete_tasks:
            is_obsolete = tasks.c.key.in_([task.key for task in obsolete_tasks])
            connection.execute(tasks.delete().where(is_obsolete, tasks.c.owner.is_(None)))
        for task in new_tasks:
            upsert(connection, tasks, [asdict(task) | {"key": task.key}], update=[])
        if cursor:
            write_state(connection, *cursor)


def find_tasks(store: Store, **filters: Collection[str]) -> list[Task]:
    """Return tasks in queue order. Each of `filters` names a column and lists allowed values."""
    query = sa.select(*(tasks.c[field.name] for field in fields(Task))).order_by(tasks.c.id)
    query = query.where(*(tasks.c[name].in_(values) for name, values in filters.items()))
    return [Task(*row) for row in store.fetch_rows(query)]


def update_task(store: Store, task: Task, **values: Any) -> bool:
    """Set `values` on `task`. Return False if another process has leased or ended it since."""
    unchanged = (
        tasks.c.owner.is_not_distinct_from(task.owner),
        tasks.c.state == task.state,
        tasks.c.failures == task.failures,
    )
    update = tasks.update().where(tasks.c.key == task.key, *unchanged).values(values)
    with store._begin() as connection:
        return connection.execute(update).rowcount == 1


def find_unevaluated_run_ids(
    store: Store, suite: str, lanes: Collection[str], since: datetime
) -> list[str]:
    """Return the complete runs in `lanes`, started after `since`, with unevaluated alerts."""
    runs = tables.runs.c
    query = sa.select(runs.id).where(runs.suite == suite, runs.lane.in_(lanes))
    query = query.where(runs.started_at > since, runs.purpose == "lane")
    query = query.where(runs.status == "complete", runs.alerts.is_(None))
    return [row.id for row in store.fetch_rows(query)]


def reset_alerts(store: Store, run_id: str, notices: list[str]) -> None:
    """Mark the alerts of `run_id` as unevaluated, and replace its `notices`."""
    update = tables.runs.update().where(tables.runs.c.id == run_id)
    with store._begin() as connection:
        connection.execute(update.values(alerts=None, notices=notices))


def mark_run_without_alerts(store: Store, run_id: str) -> None:
    """Record that the run `run_id` raised no alert, so that no task evaluates its alerts."""
    with store._begin() as connection:
        connection.execute(tables.runs.update().where(tables.runs.c.id == run_id).values(alerts=[]))
