"""Deletes old runs' bulky data. Scores, outcomes and all else that the gate reads are kept."""

from collections import Counter
from collections.abc import Collection
from datetime import datetime, timedelta

import sqlalchemy as sa

from eval_pipeline.store import tables
from eval_pipeline.store.database import Store
from eval_pipeline.store.tables import alerts

_RUNS_PER_TRANSACTION = 20
# Each lane keeps its newest runs unpruned, at any age: a new instrument rejudges their answers.
_MIN_RUNS_KEPT = 10
_MAX_HEARTBEAT_AGE = timedelta(minutes=5)
_runs = tables.runs.c


def find_prunable_run_ids(
    store: Store, before: datetime, excluded_suites: Collection[str]
) -> list[str]:
    """Return the runs with answers that were last active `before`, outside `excluded_suites`."""
    rank = sa.func.row_number().over(
        partition_by=(_runs.suite, _runs.lane, _runs.purpose, _runs.status),
        order_by=_runs.started_at.desc(),
    )
    ranked = sa.select(tables.runs, rank.label("rank")).subquery().c
    is_newest = (
        (ranked.rank <= _MIN_RUNS_KEPT) & (ranked.purpose == "lane") & (ranked.status == "complete")
    )
    query = sa.select(ranked.id).where(
        sa.func.coalesce(ranked.heartbeat_at, ranked.started_at) < before,
        ranked.suite.not_in(excluded_suites),
        ~is_newest,
        sa.exists().where(tables.generations.c.run_id == ranked.id),
    )
    return [row.id for row in store.fetch_rows(query)]


def find_suites_in_incident(store: Store) -> set[str]:
    """Return the suites with an open page, whose diagnosis may need any earlier run's answers."""
    return {row.suite for row in store.fetch_rows(sa.select(alerts.c.suite).where(alerts.c.page))}


def prune_store(
    store: Store, run_ids: list[str], before: datetime, now: datetime, *, dry_run: bool
) -> Counter[str]:
    """Prune `run_ids`, cache entries older than `before`, and unreferenced documents.

    Return the number of rows removed by kind. With `dry_run`, only count them.
    """
    removed = Counter(answers=0, judge_replies=0, batch_replies=0, cache_entries=0, documents=0)

    def apply_change(kind: str, statement: sa.Delete | sa.Update) -> None:
        assert statement.whereclause is not None
        count = sa.select(sa.func.count()).select_from(statement.table).where(statement.whereclause)
        with store._begin() as connection:
            if store.is_sqlite:
                # The expiry of traffic text leaves it ON, which would overwrite every freed page.
                connection.exec_driver_sql("PRAGMA secure_delete = FAST")
            result = connection.execute(count if dry_run else statement)
            removed[kind] += result.scalar_one() if dry_run else result.rowcount

    verdicts, documents = tables.verdicts, tables.documents
    for start in range(0, len(run_ids), _RUNS_PER_TRANSACTION):
        ids = run_ids[start : start + _RUNS_PER_TRANSACTION]
        has_reply = (verdicts.c.run_id.in_(ids), verdicts.c.judge_reply.is_not(None))
        apply_change("judge_replies", verdicts.update().where(*has_reply).values(judge_reply=None))
        # The whole row is deleted: one with no answer would be rejudged as an application error.
        for kind, table in (
            ("batch_replies", tables.batch_replies),
            ("answers", tables.generations),
        ):
            apply_change(kind, table.delete().where(table.c.run_id.in_(ids)))
    apply_change(
        "cache_entries",
        tables.cached_results.delete().where(tables.cached_results.c.created_at < before),
    )
    # A run in progress depends on a stored case before any verdict refers to it.
    if not store.fetch_rows(
        sa.select(_runs.id).where(_runs.heartbeat_at > now - _MAX_HEARTBEAT_AGE).limit(1)
    ):
        referenced = sa.union(sa.select(verdicts.c.case_digest), sa.select(_runs.system))
        apply_change("documents", documents.delete().where(documents.c.digest.not_in(referenced)))
    return removed
