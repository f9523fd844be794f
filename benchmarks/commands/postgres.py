"""Copies a benchmark's SQLite store to a new Postgres server."""

import csv
import io
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from eval_pipeline.store.database import Store
from eval_pipeline.store.tables import metadata
from eval_pipeline_tests.support.postgres import PostgresServer, find_binaries

NULL_MARKER = "\\N"


@contextmanager
def copy_to_postgres(root: Path, directory: Path | None = None) -> Iterator[str]:
    """Point EVALS_DATABASE_URL at a Postgres server with a copy of the store of `root`.

    Yields its URL. Dagster's history is not copied. With `directory`, the copy is kept and reused.
    """
    with tempfile.TemporaryDirectory(prefix="evals-postgres-") as scratch:
        directory = directory or Path(scratch)
        directory.mkdir(exist_ok=True)
        server, marker_path = PostgresServer(find_binaries(), directory), directory / "copied"
        server.start()
        os.environ["EVALS_DATABASE_URL"] = server.get_url()
        try:
            if not marker_path.exists():
                copy_tables(root)
                # In a deployment, autovacuum does this.
                server.execute("VACUUM ANALYZE")
                marker_path.touch()
            yield server.get_url()
        finally:
            os.environ.pop("EVALS_DATABASE_URL", None)
            server.stop()


def copy_tables(root: Path) -> None:
    """Replace the rows in EVALS_DATABASE_URL with those of the SQLite store of `root`."""
    with (
        closing(Store.open(root)) as store,
        closing(store.engine.raw_connection()) as target,
        closing(sqlite3.connect(root / ".evals/evals.db")) as source,
    ):
        for table in metadata.tables.values():
            target.cursor().execute(f"TRUNCATE {table.name}")
            columns = ", ".join(f'"{column.name}"' for column in table.c)
            rows = source.execute(f"SELECT {columns} FROM {table.name}")
            copy = f"COPY {table.name} ({columns}) FROM STDIN CSV NULL '{NULL_MARKER}'"
            while chunk := rows.fetchmany(10_000):
                target.cursor().copy_expert(copy, format_csv(chunk))
            if (column := table.autoincrement_column) is not None:
                sequence = f"pg_get_serial_sequence('{table.name}', '{column.name}')"
                query = f"SELECT setval({sequence}, max({column.name})) FROM {table.name}"
                target.cursor().execute(query)
        target.commit()


def format_csv(rows: list[tuple]) -> io.StringIO:
    text = io.StringIO()
    csv.writer(text).writerows([NULL_MARKER if v is None else v for v in row] for row in rows)
    text.seek(0)
    return text
