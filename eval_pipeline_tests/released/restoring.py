"""Restores the released repository and store with git and plain SQL."""

import gzip
import json
import os
import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"
TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d([ T])\d\d:\d\d:\d\d(\.\d+)?")


class ReleasedStore:
    """Fills `project` with the fixtures, as if they had been recorded just now."""

    def __init__(self, project, postgres_url=None):
        self._postgres_url, self._path = postgres_url, project.root / ".evals/evals.db"
        dialect = "postgres" if postgres_url else "sqlite"
        self.manifest = json.loads((FIXTURES / f"{dialect}.json").read_text())
        project.run_git("pull", "-q", "--tags", os.fspath(FIXTURES / "repository.bundle"), "main")
        dump = gzip.decompress((FIXTURES / f"{dialect}.sql.gz").read_bytes()).decode()
        dump = translate_timestamps(dump, datetime.fromisoformat(self.manifest["created_at"]))
        if postgres_url:
            project.set_environment(EVALS_DATABASE_URL=postgres_url)
            self.execute(dump)
        else:
            self._path.parent.mkdir()
            with closing(self._connect()) as connection:
                connection.executescript(dump)

    def execute(self, statement):
        """Execute `statement`, and return the result's rows as dicts."""
        with closing(self._connect()) as connection, connection:
            cursor = connection.cursor()
            cursor.execute(statement)
            if not cursor.description:
                return []
            names = [column[0] for column in cursor.description]
            return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def _connect(self):
        if not self._postgres_url:
            return sqlite3.connect(self._path)
        import psycopg2

        return psycopg2.connect(self._postgres_url)


def translate_timestamps(dump, created_at):
    """Move every timestamp and spend month in `dump` so that `created_at` becomes now."""
    now = datetime.now(UTC)

    def translate_timestamp(match):
        translated = datetime.fromisoformat(match[0]) + (now - created_at)
        return translated.isoformat(match[1], "microseconds" if match[2] else "seconds")

    return TIMESTAMP.sub(translate_timestamp, dump).replace(
        f"'{created_at:%Y-%m}'", f"'{now:%Y-%m}'"
    )
