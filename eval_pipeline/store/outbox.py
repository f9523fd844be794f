"""The outbox: queued messages, and the state of their delivery to each notification channel."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Literal

import sqlalchemy as sa
from pydantic import ConfigDict, TypeAdapter

from eval_pipeline.redaction import Redactor
from eval_pipeline.store.database import Store, upsert
from eval_pipeline.store.tables import deliveries, outbox

MessageKind = Literal["alert", "recovery", "report"]
_IDENTIFIER_FIELDS = ("run_id", "partition", "path")
_IS_UNDELIVERED = outbox.c.done_at.is_(None)


@dataclass(frozen=True, slots=True)
class MessageContent:
    """A message in plain text. A channel must never interpret any of it as markup."""

    title: str
    lines: list[str] = field(default_factory=list)
    # Case ids, each with the excerpt that may be shown.
    cases: dict[str, str] = field(default_factory=dict)
    # The run that the message refers to, and its partition in Dagster's UI.
    run_id: str | None = None
    partition: str | None = None
    # The web app's page that the message links to. Default: that of `run_id`.
    path: str | None = None
    # True for a recovery that the same run's page already states. People are not sent it.
    is_superseded: bool = False


@dataclass(frozen=True, slots=True)
class DeliveryState:
    """The state of one message's delivery to one channel."""

    attempts: int = 0
    # The end of a sender's lease, or of a delay that the channel requested.
    held_until: datetime | None = None
    error: str | None = None
    done_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class OutboxMessage:
    """A queued message. An alert and its recovery have the same `suite` and `key`."""

    id: int
    suite: str
    key: str
    kind: MessageKind
    page: bool
    content: MessageContent
    queued_at: datetime
    # When its alert was closed. Reports and recoveries are closed when queued.
    closed_at: datetime | None = None
    # The only channel that receives it; None means every channel.
    channel: str | None = None
    # By channel name, for the channels that have attempted it.
    deliveries: Mapping[str, DeliveryState] = field(default_factory=dict)

    def get_delivery(self, channel: str) -> DeliveryState:
        """Return the state of the delivery to `channel`, which may not have been attempted."""
        return self.deliveries.get(channel, DeliveryState())


_MESSAGES = TypeAdapter(list[OutboxMessage], config=ConfigDict(defer_build=True))


def enqueue_message(
    connection: sa.Connection,
    suite: str,
    key: str,
    kind: MessageKind,
    content: MessageContent,
    now: datetime,
    *,
    page: bool = False,
    channel: str | None = None,
    suppress: bool = False,
) -> None:
    """Queue `content` in the caller's transaction. A report is queued once for each `key`.

    With `suppress`, the message is recorded as done and never sent.
    """
    row = {
        "suite": suite,
        "key": key,
        "once": f"{suite} {key}" if kind == "report" else None,
        "kind": kind,
        "page": page,
        "channel": channel,
        "content": Redactor().redact_json(asdict(content), identifiers=_IDENTIFIER_FIELDS),
        "queued_at": now,
        "closed_at": None if kind == "alert" else now,
        "done_at": now if suppress else None,
    }
    upsert(connection, outbox, [row], update=[])


def enqueue_report(
    store: Store, suite: str, key: str, content: MessageContent, now: datetime, *, suppress: bool
) -> None:
    """Queue a report once for each `key`. With `suppress`, only record the key as used."""
    with store._begin() as connection:
        enqueue_message(connection, suite, key, "report", content, now, suppress=suppress)


def list_undelivered_messages(store: Store) -> list[OutboxMessage]:
    """Return the messages that some channel has yet to receive, in queue order."""
    rows = store.fetch_rows(sa.select(outbox).where(_IS_UNDELIVERED).order_by(outbox.c.id))
    if not rows:
        return []
    query = sa.select(deliveries).join(outbox, outbox.c.id == deliveries.c.message_id)
    states: dict[int, dict[str, object]] = defaultdict(dict)
    for state in store.fetch_rows(query.where(_IS_UNDELIVERED).order_by(deliveries.c.channel)):
        states[state.message_id][state.channel] = state._asdict()
    return _MESSAGES.validate_python(
        [row._asdict() | {"deliveries": states[row.id]} for row in rows]
    )


def claim_delivery(
    store: Store, message_id: int, channel: str, attempts: int, until: datetime
) -> bool:
    """Lease a delivery until `until`. Return False if its attempt count is no longer `attempts`."""
    with store._begin() as connection:
        return _update_unchanged(connection, message_id, channel, attempts, held_until=until)


def mark_sent(store: Store, message_id: int, channel: str, now: datetime) -> None:
    """Record that `channel` accepted the message."""
    _update_delivery(store, message_id, channel, done_at=now, held_until=None, error=None)


def mark_failed(
    store: Store, message_id: int, channel: str, error: str, retry_at: datetime | None
) -> None:
    """Record `error` and end the lease. No attempt starts before `retry_at`."""
    _update_delivery(store, message_id, channel, error=error, held_until=retry_at)


def mark_delivered(store: Store, message_ids: Collection[int], now: datetime) -> None:
    """Remove `message_ids` from the undelivered messages, once every channel has them."""
    with store._begin() as connection:
        update = outbox.update().where(outbox.c.id == sa.bindparam("message_id"), _IS_UNDELIVERED)
        rows = [{"message_id": message_id} for message_id in message_ids]
        connection.execute(update.values(done_at=now), rows)


def replace_with_digest(
    store: Store,
    messages: Sequence[OutboxMessage],
    channel: str,
    digest: MessageContent,
    now: datetime,
) -> None:
    """Give `channel` one `digest` in place of `messages`, unless another process did so first."""
    first, *others = messages
    with store._begin() as connection:
        attempts = first.get_delivery(channel).attempts
        if _update_unchanged(connection, first.id, channel, attempts, done_at=now):
            state = {"channel": channel, "attempts": 0, "done_at": now}
            rows = [state | {"message_id": message.id} for message in others]
            upsert(connection, deliveries, rows, update=["done_at"])
            key = f"backlog {messages[-1].id} {channel}"
            enqueue_message(connection, first.suite, key, "report", digest, now, channel=channel)


def _update_unchanged(
    connection: sa.Connection, message_id: int, channel: str, attempts: int, **values: object
) -> bool:
    """Count an attempt and set `values`, if the delivery is unfinished and has `attempts`."""
    key = {"message_id": message_id, "channel": channel}
    upsert(connection, deliveries, [key | {"attempts": 0}], update=[])
    update = deliveries.update().filter_by(**key, attempts=attempts, done_at=None)
    return connection.execute(update.values(attempts=attempts + 1, **values)).rowcount == 1


def _update_delivery(store: Store, message_id: int, channel: str, **values: object) -> None:
    update = deliveries.update().filter_by(message_id=message_id, channel=channel)
    with store._begin() as connection:
        connection.execute(update.values(values))
