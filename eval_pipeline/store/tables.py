"""The tables of the store, with column types that behave alike on SQLite and Postgres.

Free text is kept in JSON columns, which accept any character.
"""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Date,
    DateTime,
    Dialect,
    Float,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)

# Every table's name starts with "evals_", since Dagster may keep its own in the same database.
metadata = MetaData()


class UTCDateTime(TypeDecorator[datetime]):
    """An aware datetime, kept as UTC, because SQLite has no time zones."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


def _build_draw_key_columns() -> list[Column[Any]]:
    return [
        Column("run_id", Text, primary_key=True),
        Column("case_id", Text, primary_key=True),
        Column("draw", Integer, primary_key=True, autoincrement=False),
    ]


runs = Table(
    "evals_runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("suite", Text, nullable=False),
    Column("lane", Text, nullable=False),
    Column("purpose", Text, nullable=False),
    Column("sha", Text, nullable=False),
    Column("suite_version", Integer, nullable=False),
    Column("instrument", Text, nullable=False),
    Column("instrument_parts", JSON, nullable=False),
    Column("system", Text, nullable=False),
    Column("inputs", JSON, nullable=False),
    Column("aliases", JSON, nullable=False),
    Column("models", JSON, nullable=False),
    Column("dirty", Boolean, nullable=False),
    Column("partial", Boolean, nullable=False),
    Column("cached", Boolean, nullable=False),
    Column("unverified", JSON),
    Column("unchecked_tree", Text),
    Column("parent_id", Text, index=True),
    Column("answers_from", Text),
    Column("occasion", Text),
    Column("resume_key", Text, nullable=False, index=True),
    Column("status", Text, nullable=False),
    Column("owner", Text),
    Column("heartbeat_at", UTCDateTime),
    Column("started_at", UTCDateTime, nullable=False),
    Column("measured_at", UTCDateTime, nullable=False),
    Column("finished_at", UTCDateTime),
    Column("notices", JSON, nullable=False),
    Column("score_id", Integer),
    Column("alerts", JSON(none_as_null=True)),
    Column("void", JSON(none_as_null=True)),
    Index("ix_evals_runs_sha", "suite", "sha"),
    Index("ix_evals_runs_lane", "suite", "lane", "started_at"),
)

# Append-only: finishing a resumed run adds a row, and the run points at its latest.
scores = Table(
    "evals_scores",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("run_id", Text, nullable=False),
    Column("created_at", UTCDateTime, nullable=False),
    Column("status", Text, nullable=False),
    Column("score", Float),
    Column("summary", JSON, nullable=False),
)

# Cases and prompts by the hash of their content, so that a report needs no checkout.
documents = Table(
    "evals_documents",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("content", JSON, nullable=False),
)

generations = Table(
    "evals_generations",
    metadata,
    *_build_draw_key_columns(),
    Column("input_digest", Text, nullable=False),
    Column("created_at", UTCDateTime, nullable=False),
    Column("answer", JSON(none_as_null=True)),
    Column("error", JSON(none_as_null=True)),
)

verdicts = Table(
    "evals_verdicts",
    metadata,
    *_build_draw_key_columns(),
    Column("case_digest", Text, nullable=False),
    Column("segment", Text, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("checks", JSON, nullable=False),
    Column("cause", JSON(none_as_null=True)),
    Column("latency_s", Float),
    Column("cost_usd", Float),
    Column("judge_reply", JSON(none_as_null=True)),
    Column("prediction", JSON(none_as_null=True)),
)

# Running totals of one attempt at a run. A write replaces the row, so it is idempotent.
spend = Table(
    "evals_spend",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("attempt", Text, primary_key=True),
    Column("role", Text, primary_key=True),
    Column("month", Text, primary_key=True),
    Column("batch", Boolean, primary_key=True),
    Column("suite", Text, nullable=False),
    Column("lane", Text, nullable=False),
    Column("calls", Integer, nullable=False),
    Column("unpriced_calls", Integer, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("cache_read_tokens", BigInteger, nullable=False),
    Column("cache_write_tokens", BigInteger, nullable=False),
    Column("usd", Float, nullable=False),
    Column("possible_calls", Integer, nullable=False, server_default="0"),
    Column("possible_usd", Float, nullable=False, server_default="0"),
    Column("reserved_usd", Float, nullable=False, server_default="0"),
    Column("largest_call_usd", Float, nullable=False, server_default="0"),
    Column("owner", Text),
    Column("heartbeat_at", UTCDateTime),
    Index("ix_evals_spend_month", "suite", "month"),
)

model_resolutions = Table(
    "evals_sightings",
    metadata,
    Column("alias", Text, primary_key=True),
    Column("resolved", Text, primary_key=True),
    Column("first_seen", UTCDateTime, nullable=False),
    Column("last_seen", UTCDateTime, nullable=False),
)

events = Table(
    "evals_events",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("key", Text, nullable=False, unique=True),
    Column("kind", Text, nullable=False),
    Column("suite", Text),
    Column("alias", Text),
    Column("model", Text),
    Column("ages_scores", Boolean, nullable=False),
    Column("at", UTCDateTime, nullable=False, index=True),
    Column("title", JSON, nullable=False),
    Column("url", JSON),
)

cached_results = Table(
    "evals_cached_results",
    metadata,
    Column("key", Text, primary_key=True),
    Column("created_at", UTCDateTime, nullable=False),
    Column("value", JSON, nullable=False),
)

batches = Table(
    "evals_batches",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("batch_id", Text, primary_key=True),
    Column("role", Text, nullable=False),
    Column("items", JSON, nullable=False),
    Column("submitted_at", UTCDateTime, nullable=False),
    Column("collected", Boolean, nullable=False),
    Column("submission_key", Text),
    Column("error", JSON(none_as_null=True)),
)

batch_replies = Table(
    "evals_batch_replies",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("item", Text, primary_key=True),
    Column("response", JSON, nullable=False),
)

overrides = Table(
    "evals_overrides",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("suite", Text, nullable=False),
    Column("sha", Text, nullable=False),
    Column("who", Text, nullable=False),
    Column("why", Text, nullable=False),
    Column("created_at", UTCDateTime, nullable=False),
    Column("until", UTCDateTime, nullable=False),
)

# Append-only: reviewers' labels of draws. The case and the answer are copied, to outlive pruning.
labels = Table(
    "evals_labels",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("suite", Text, nullable=False, index=True),
    Column("run_id", Text, nullable=False),
    Column("case_id", Text, nullable=False),
    Column("draw", Integer, nullable=False),
    Column("design", Text, nullable=False),
    Column("sample_index", Integer, nullable=False),
    Column("population_size", Integer, nullable=False),
    Column("verdict", Text, nullable=False),
    Column("label", Text, nullable=False),
    Column("who", JSON, nullable=False),
    Column("note", JSON, nullable=False),
    Column("created_at", UTCDateTime, nullable=False),
    Column("content", JSON(none_as_null=True)),
)

# Merges that the path filter left unscored.
skips = Table(
    "evals_skips",
    metadata,
    Column("suite", Text, primary_key=True),
    Column("sha", Text, primary_key=True),
    Column("at", UTCDateTime, nullable=False),
)

# Key-value state by suite, such as cursors and case selections.
state = Table(
    "evals_state",
    metadata,
    Column("suite", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", JSON, nullable=False),
    Column("updated_at", UTCDateTime, nullable=False),
)

# A row exists while its alert is open.
alerts = Table(
    "evals_alerts",
    metadata,
    Column("suite", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("title", JSON, nullable=False),
    Column("page", Boolean, nullable=False),
    Column("opened_at", UTCDateTime, nullable=False),
)

# A suite's incidents, as one value. The revision is for optimistic locking.
incident_states = Table(
    "evals_incident_boards",
    metadata,
    Column("suite", Text, primary_key=True),
    Column("revision", Integer, nullable=False),
    Column("value", JSON, nullable=False),
)

quarantines = Table(
    "evals_quarantines",
    metadata,
    Column("suite", Text, primary_key=True),
    Column("case_id", Text, primary_key=True),
    Column("who", JSON, nullable=False),
    Column("why", JSON, nullable=False),
    Column("until", UTCDateTime, nullable=False),
)

outbox = Table(
    "evals_outbox",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("suite", Text, nullable=False),
    Column("key", Text, nullable=False, index=True),
    # Set on messages that may be queued only once.
    Column("once", Text, unique=True),
    Column("kind", Text, nullable=False),
    Column("page", Boolean, nullable=False),
    Column("content", JSON, nullable=False),
    Column("queued_at", UTCDateTime, nullable=False),
    Column("closed_at", UTCDateTime),
    # The next three are the delivery state of revision 0001. `deliveries` has replaced them.
    Column("held_until", UTCDateTime),
    Column("attempts", Integer, nullable=False, default=0),
    Column("error", JSON(none_as_null=True)),
    # When the last channel received it.
    Column("done_at", UTCDateTime, index=True),
    Column("channel", Text),
)

# One row for each outbox message and each channel that has attempted it.
deliveries = Table(
    "evals_deliveries",
    metadata,
    Column("message_id", Integer, primary_key=True, autoincrement=False),
    Column("channel", Text, primary_key=True),
    Column("attempts", Integer, nullable=False),
    Column("held_until", UTCDateTime),
    Column("error", JSON(none_as_null=True)),
    Column("done_at", UTCDateTime),
)

# The queue of unattended runs. It is in the store so that it outlives Dagster's processes.
tasks = Table(
    "evals_tasks",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("key", Text, nullable=False, unique=True),
    Column("suite", Text, nullable=False),
    Column("lane", Text, nullable=False),
    Column("sha", Text, nullable=False),
    Column("due_at", UTCDateTime, nullable=False),
    Column("occasion", Text),
    Column("run_id", Text),
    Column("suite_sha", Text),
    Column("state", Text, nullable=False, index=True),
    Column("failures", Integer, nullable=False),
    Column("error", JSON(none_as_null=True)),
    Column("owner", Text),
    Column("heartbeat_at", UTCDateTime),
    Column("runner", Text),
)

# One summary for each day of production traffic and each set of checks that scored it.
traffic_days = Table(
    "evals_traffic_days",
    metadata,
    Column("suite", Text, primary_key=True),
    Column("date", Date, primary_key=True),
    Column("instrument", Text, primary_key=True),
    Column("updated_at", UTCDateTime, nullable=False),
    Column("summary", JSON, nullable=False),
)

traffic_records = Table(
    "evals_traffic_records",
    metadata,
    Column("suite", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("date", Date, nullable=False),
    Column("result", JSON, nullable=False),
    Column("stored_at", UTCDateTime, nullable=False),
    # Customers' text and the reasons that may quote it. Both columns are cleared at `expires_at`.
    Column("text", JSON(none_as_null=True)),
    Column("expires_at", UTCDateTime, index=True),
    Index("ix_evals_traffic_records_date", "suite", "date"),
)

traffic_leases = Table(
    "evals_traffic_leases",
    metadata,
    Column("suite", Text, primary_key=True),
    Column("owner", Text),
    Column("heartbeat_at", UTCDateTime),
)

# What `evals run` records beside a run; see `Snapshot`.
snapshots = Table(
    "evals_snapshots",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("suite", Text, nullable=False),
    Column("clone_id", Text, nullable=False),
    Column("created_at", UTCDateTime, nullable=False),
    Column("name", Text),
    Column("baseline_id", Text),
    Column("diff", JSON(none_as_null=True)),
    Column("diff_warnings", JSON, nullable=False),
    Index("ix_evals_snapshots_clone", "suite", "clone_id", "created_at"),
)
