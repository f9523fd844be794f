"""Reads and writes reviewers' labels. They are append-only, and no score depends on them."""

from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa

from eval_pipeline.answer import Json
from eval_pipeline.store import tables
from eval_pipeline.store.database import Store

SamplingDesign = Literal["random", "doubtful"]
LabelValue = Literal["pass", "fail", "skip"]
_LABELS = tables.labels


@dataclass(frozen=True, slots=True)
class Label:
    """One reviewer's decision on one draw, and how that draw was selected."""

    suite: str
    run_id: str
    case_id: str
    draw: int
    design: SamplingDesign
    # The draw's index in the random order of the run's `population_size` judged draws.
    sample_index: int
    population_size: int
    # The judge's verdict.
    verdict: str
    label: LabelValue
    who: str
    note: str
    created_at: datetime


_COLUMNS = [_LABELS.c[field.name] for field in fields(Label)]


def add_label(store: Store, label: Label, content: Json | None) -> None:
    """Insert `label`. `content` has its case and answer, or is None if they cannot be regraded."""
    row = {column.name: getattr(label, column.name) for column in _COLUMNS}
    with store._begin() as connection:
        connection.execute(_LABELS.insert(), row | {"content": content})


def read_run_labels(store: Store, suite: str, run_id: str) -> list[Label]:
    """Return the labels of `run_id` in `suite`, oldest first, including superseded ones."""
    query = sa.select(*_COLUMNS).where(_LABELS.c.suite == suite, _LABELS.c.run_id == run_id)
    return [Label(*row) for row in store.fetch_rows(query.order_by(_LABELS.c.id))]


def read_current_labels(store: Store, suite: str) -> list[tuple[Label, Json]]:
    """Return the latest pass or fail of each draw in `suite` with its content, oldest first.

    A later skip withdraws a label of the same design.
    """
    latest_ids = (
        sa.select(sa.func.max(_LABELS.c.id))
        .where(_LABELS.c.suite == suite)
        .group_by(_LABELS.c.run_id, _LABELS.c.case_id, _LABELS.c.draw, _LABELS.c.design)
    )
    query = sa.select(*_COLUMNS, _LABELS.c.content).where(
        _LABELS.c.id.in_(latest_ids), _LABELS.c.label != "skip", _LABELS.c.content.is_not(None)
    )
    rows = store.fetch_rows(query.order_by(_LABELS.c.id))
    return [(Label(*values), content) for *values, content in rows]


def list_sampled_run_ids(store: Store, suite: str) -> list[str]:
    """Return the runs of `suite` that have a random sample, most recently reviewed first."""
    query = (
        sa.select(_LABELS.c.run_id)
        .where(_LABELS.c.suite == suite, _LABELS.c.design == "random")
        .group_by(_LABELS.c.run_id)
        .order_by(sa.func.max(_LABELS.c.id).desc())
    )
    return [row.run_id for row in store.fetch_rows(query)]


def can_add_labels(store: Store) -> bool:
    """Return False if the Postgres role or server of `store` is read-only."""
    if store.is_sqlite:
        return True
    query = sa.select(
        sa.func.has_table_privilege(_LABELS.name, "INSERT"),
        sa.func.current_setting("transaction_read_only") == "off",
    )
    return all(store.fetch_rows(query)[0])


def read_draw_checks(store: Store, run_id: str) -> list[tuple[str, int, str, list[dict[str, Any]]]]:
    """Return the case id, index, outcome and JSON checks of each measured draw of `run_id`."""
    verdicts = tables.verdicts.c
    query = sa.select(verdicts.case_id, verdicts.draw, verdicts.outcome, verdicts.checks).where(
        verdicts.run_id == run_id, verdicts.outcome != "unmeasured"
    )
    return [tuple(row) for row in store.fetch_rows(query)]
