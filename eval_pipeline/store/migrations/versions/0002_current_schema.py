"""Adds possible spend, reservations, pending batches, delivery state by channel and predictions.

Masks the credentials in stored named inputs.
Outdates the runs that scored inline reasoning or a possibly blocked reply.
"""

import hashlib
import json
import re

import sqlalchemy as sa
from alembic import op

# The one import of product code: a stored input must be masked exactly as a new run masks it,
# or the two would not compare as equal.
from eval_pipeline.redaction import mask_input

revision = "0002"
down_revision = "0001"

# The JSON columns whose messages may quote a named input, with each table's primary key.
_MESSAGE_COLUMNS = [
    ("evals_runs", "alerts", ["id"]),
    ("evals_alerts", "title", ["suite", "key"]),
    ("evals_incident_boards", "value", ["suite"]),
    ("evals_outbox", "content", ["id"]),
]
# In an answer, these may end or start a model's inline reasoning.
_REASONING_MARKER = re.compile(
    r"</?(\w+:)?(think|thinking|thoughts?|reasoning|reflection|scratchpad|analysis)>"
    r"|\[THINK\]|◁think▷|<\|(begin_of_thought|START_THINKING|channel)",
    re.IGNORECASE,
)
_REPLY_READING_PART = "the pipeline's reading of replies"


def upgrade() -> None:
    """Upgrade a store from revision 0001."""
    _add_spend_columns()
    _add_deliveries()
    _add_snapshots()
    _add_labels()
    _add_traffic_tables()
    op.add_column("evals_verdicts", sa.Column("prediction", sa.JSON(none_as_null=True)))
    _mask_named_inputs(op.get_bind())
    _outdate_misread_runs(op.get_bind())


def _mask_named_inputs(connection: sa.Connection) -> None:
    if connection.dialect.name == "sqlite":
        # Otherwise the old values stay in the file's free space.
        connection.exec_driver_sql("PRAGMA secure_delete = ON")
    runs = sa.table("evals_runs", sa.column("id"), sa.column("inputs", sa.JSON))
    replacements: dict[str, str] = {}
    for run_id, inputs in connection.execute(sa.select(runs)).all():
        masked = {name: mask_input(name, value) for name, value in inputs.items()}
        if masked != inputs:
            connection.execute(runs.update().where(runs.c.id == run_id).values(inputs=masked))
            replacements |= {
                old: masked[name] for name, old in inputs.items() if old != masked[name]
            }
    if replacements:
        for table_name, column_name, key_names in _MESSAGE_COLUMNS:
            columns = [sa.column(column_name, sa.JSON), *map(sa.column, key_names)]
            _replace_text(connection, sa.table(table_name, *columns), replacements)


def _replace_text(
    connection: sa.Connection, table: sa.TableClause, replacements: dict[str, str]
) -> None:
    """Apply `replacements` in the first column of `table`. Its other columns are the key."""
    column, *key_columns = table.c
    for value, *key in connection.execute(sa.select(table)).all():
        text = original = json.dumps(value)
        for old in sorted(replacements, key=len, reverse=True):
            text = text.replace(json.dumps(old)[1:-1], json.dumps(replacements[old])[1:-1])
        if text != original:
            update = table.update().where(sa.tuple_(*key_columns) == tuple(key))
            connection.execute(update.values({column.name: json.loads(text)}))


def _add_spend_columns() -> None:
    for column in (
        sa.Column("possible_calls", sa.Integer(), nullable=False, server_default="0"),
        sa.Column("possible_usd", sa.Float(), nullable=False, server_default="0"),
        sa.Column("reserved_usd", sa.Float(), nullable=False, server_default="0"),
        sa.Column("largest_call_usd", sa.Float(), nullable=False, server_default="0"),
        sa.Column("owner", sa.Text()),
        sa.Column("heartbeat_at", sa.DateTime()),
    ):
        op.add_column("evals_spend", column)
    op.add_column("evals_batches", sa.Column("submission_key", sa.Text()))
    op.add_column("evals_batches", sa.Column("error", sa.JSON(none_as_null=True)))


def _add_snapshots() -> None:
    op.create_table(
        "evals_snapshots",
        sa.Column("run_id", sa.Text(), primary_key=True),
        sa.Column("suite", sa.Text(), nullable=False),
        sa.Column("clone_id", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("name", sa.Text()),
        sa.Column("baseline_id", sa.Text()),
        sa.Column("diff", sa.JSON(none_as_null=True)),
        sa.Column("diff_warnings", sa.JSON(), nullable=False),
        sa.Index("ix_evals_snapshots_clone", "suite", "clone_id", "created_at"),
    )


def _add_deliveries() -> None:
    """Copy the outbox's delivery state to a table by channel. Revision 0001 had only Slack."""
    op.create_table(
        "evals_deliveries",
        sa.Column("message_id", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("channel", sa.Text(), primary_key=True),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("held_until", sa.DateTime()),
        sa.Column("error", sa.JSON(none_as_null=True)),
        sa.Column("done_at", sa.DateTime()),
    )
    op.execute(
        "INSERT INTO evals_deliveries (message_id, channel, attempts, held_until, error) "
        "SELECT id, 'slack', attempts, held_until, error FROM evals_outbox "
        "WHERE done_at IS NULL AND attempts > 0"
    )
    op.add_column("evals_outbox", sa.Column("channel", sa.Text()))


def _add_traffic_tables() -> None:
    op.create_table(
        "evals_traffic_days",
        sa.Column("suite", sa.Text(), primary_key=True),
        sa.Column("date", sa.Date(), primary_key=True),
        sa.Column("instrument", sa.Text(), primary_key=True),
        sa.Column("updated_at", sa.DateTime(), nullable=False),
        sa.Column("summary", sa.JSON(), nullable=False),
    )
    op.create_table(
        "evals_traffic_records",
        sa.Column("suite", sa.Text(), primary_key=True),
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("date", sa.Date(), nullable=False),
        sa.Column("result", sa.JSON(), nullable=False),
        sa.Column("stored_at", sa.DateTime(), nullable=False),
        sa.Column("text", sa.JSON(none_as_null=True)),
        sa.Column("expires_at", sa.DateTime(), index=True),
        sa.Index("ix_evals_traffic_records_date", "suite", "date"),
    )
    op.create_table(
        "evals_traffic_leases",
        sa.Column("suite", sa.Text(), primary_key=True),
        sa.Column("owner", sa.Text()),
        sa.Column("heartbeat_at", sa.DateTime()),
    )


def _add_labels() -> None:
    op.create_table(
        "evals_labels",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("suite", sa.Text(), nullable=False, index=True),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("case_id", sa.Text(), nullable=False),
        sa.Column("draw", sa.Integer(), nullable=False),
        sa.Column("design", sa.Text(), nullable=False),
        sa.Column("sample_index", sa.Integer(), nullable=False),
        sa.Column("population_size", sa.Integer(), nullable=False),
        sa.Column("verdict", sa.Text(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("who", sa.JSON(), nullable=False),
        sa.Column("note", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("content", sa.JSON(none_as_null=True)),
    )


def _outdate_misread_runs(connection: sa.Connection) -> None:
    """Assign another instrument to each run of a model whose replies are now parsed differently.

    Such a run then reaches no gate and no baseline until it has been rescored.
    """
    json_columns = (sa.column(name, sa.JSON) for name in ("instrument_parts", "aliases"))
    runs = sa.table("evals_runs", sa.column("id"), sa.column("instrument"), *json_columns)
    outdated: dict[str, str] = {}
    for run_id, instrument, parts, aliases in connection.execute(sa.select(runs)).all():
        is_model = not aliases["generation"].startswith("the application of ")
        if is_model and _has_misread_reply(connection, run_id):
            outdated[run_id] = hashlib.sha256(instrument.encode()).hexdigest()[:16]
            update = runs.update().where(runs.c.id == run_id)
            parts |= {_REPLY_READING_PART: "1"}
            connection.execute(update.values(instrument=outdated[run_id], instrument_parts=parts))
    states = sa.table("evals_incident_boards", sa.column("suite"), sa.column("value", sa.JSON))
    for suite, state in connection.execute(sa.select(states)).all():
        for incident in state["incidents"]:
            for condition in incident["conditions"]:
                for run_id in outdated.keys() & {*condition["before"], *condition["since"]}:
                    condition["instrument"] = outdated[run_id]
                    connection.execute(
                        states.update().where(states.c.suite == suite).values(value=state)
                    )


def _has_misread_reply(connection: sa.Connection, run_id: str) -> bool:
    """Return True if the run scored inline reasoning, or passed a possibly blocked empty reply."""
    keys = ("run_id", "case_id", "draw")
    answers = sa.table("evals_generations", sa.column("answer", sa.JSON), *map(sa.column, keys))
    verdicts = sa.table("evals_verdicts", sa.column("outcome"), *map(sa.column, keys))
    rows = connection.execute(
        sa.select(answers.c.answer, verdicts.c.outcome)
        .join(verdicts, sa.and_(*(answers.c[key] == verdicts.c[key] for key in keys)))
        .where(answers.c.run_id == run_id, verdicts.c.outcome.in_(["pass", "fail"]))
    )
    return any(
        _REASONING_MARKER.search(answer["output"]) or (outcome == "pass" and not answer["output"])
        for answer, outcome in rows.all()
        if answer
    )
