"""What monitoring records: provider events, model resolutions, and each suite's named state."""

from collections.abc import Collection
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from eval_pipeline.store import tables
from eval_pipeline.store.database import Store, upsert
from eval_pipeline.store.records import Event, ModelResolution

# The state that lists the smoke lane's case ids, once they have been selected from history.
SMOKE_CASES = "smoke_cases"
_EVENTS, _RESOLUTIONS, _STATE = tables.events, tables.model_resolutions, tables.state


def read_events(
    store: Store, suite: str, aliases: Collection[str], since: datetime | None = None
) -> list[Event]:
    """Return the events after `since` that concern `suite` or its `aliases`, oldest first."""
    is_shared = _EVENTS.c.suite.is_(None) & (
        _EVENTS.c.alias.is_(None) | _EVENTS.c.alias.in_(aliases)
    )
    query = sa.select(_EVENTS).where((_EVENTS.c.suite == suite) | is_shared).order_by(_EVENTS.c.id)
    if since:
        query = query.where(_EVENTS.c.at > since)
    return [Event(**row._asdict()) for row in store.fetch_rows(query)]


def read_model_resolutions(store: Store, aliases: Collection[str]) -> list[ModelResolution]:
    """Return the model ids that `aliases` have resolved to, in order of first observation."""
    query = sa.select(_RESOLUTIONS).where(_RESOLUTIONS.c.alias.in_(aliases))
    return [
        ModelResolution(*row) for row in store.fetch_rows(query.order_by(_RESOLUTIONS.c.first_seen))
    ]


def record_model_resolution(
    connection: sa.Connection,
    alias: str,
    resolved: str,
    now: datetime,
    *,
    announce: bool = True,
    suite: str | None = None,
) -> None:
    """Record that `alias` is `resolved`. With `announce`, a known alias's new id adds an event."""
    query = sa.select(_RESOLUTIONS.c.resolved).where(_RESOLUTIONS.c.alias == alias)
    known_ids = set(connection.scalars(query)) if announce else set()
    row = {"alias": alias, "resolved": resolved, "first_seen": now, "last_seen": now}
    upsert(connection, _RESOLUTIONS, [row], update=["last_seen"])
    if known_ids and resolved not in known_ids:
        title = f"{alias} now resolves to {resolved}"
        _insert_events(connection, [Event(title, "model_id", title, now, suite, alias, resolved)])


def read_state(store: Store, suite: str, name: str, default: Any = None) -> Any:
    """Return the state `name` of `suite` as plain JSON, or `default` if it is unset."""
    rows = store.fetch_rows(sa.select(_STATE).where(_STATE.c.suite == suite, _STATE.c.name == name))
    return rows[0].value if rows else default


def load_state[ValueT](
    store: Store, suite: str, name: str, value_type: type[ValueT]
) -> ValueT | None:
    """Return the state `name` of `suite`, validated as `value_type`, or None if it is unset."""
    value = read_state(store, suite, name)
    return None if value is None else TypeAdapter(value_type).validate_python(value)


def get_state_update_time(store: Store, suite: str, name: str) -> datetime | None:
    """Return when the state `name` of `suite` was last written; None if it is unset or false."""
    rows = store.fetch_rows(sa.select(_STATE).where(_STATE.c.suite == suite, _STATE.c.name == name))
    return rows[0].updated_at if rows and rows[0].value else None


def write_state(connection: sa.Connection, suite: str, name: str, value: Any) -> None:
    """Set the state `name` of `suite` to `value` as JSON, in the caller's transaction."""
    row = {
        "suite": suite,
        "name": name,
        "value": to_jsonable_python(value),
        "updated_at": datetime.now(UTC),
    }
    upsert(connection, _STATE, [row])


def save_state(
    store: Store, suite: str, name: str, value: Any, events: Collection[Event] = ()
) -> None:
    """Set the state `name` of `suite` to `value` and insert `events`, in one transaction."""
    with store._begin() as connection:
        _insert_events(connection, events)
        write_state(connection, suite, name, value)


def save_events(store: Store, events: Collection[Event]) -> None:
    """Insert each of `events` whose key is not stored yet."""
    with store._begin() as connection:
        _insert_events(connection, events)


def _insert_events(connection: sa.Connection, events: Collection[Event]) -> None:
    """Insert each of `events` whose key is new, in the caller's transaction."""
    rows = [
        {name: value for name, value in asdict(event).items() if name != "id"} for event in events
    ]
    upsert(connection, _EVENTS, rows, update=[])
