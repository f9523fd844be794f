"""Read-only queries of the application's own log of calls, which is not part of the store."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import sqlalchemy as sa

from eval_pipeline.errors import InvalidInputError
from eval_pipeline.settings import read_variable
from eval_pipeline.store.database import POSTGRES_DRIVER
from eval_pipeline.suite.watch import RequestLogSettings

_TIMEOUT_S = 15
# As seconds, this would be past the year 5000.
_MAX_UNIX_SECONDS = 10**11
_ROWS_PER_FETCH = 2000


class RequestLogReader:
    """Queries the table that `settings` name, through the read-only `connection`."""

    def __init__(self, connection: sa.Connection, settings: RequestLogSettings) -> None:
        self._connection, self._settings = connection, settings
        schema, _, name = settings.table.rpartition(".")
        self._table = sa.table(name, schema=schema or None)
        self._first_times: dict[str, Any] = {}

    def list_columns(self) -> list[str]:
        """Return the names of the table's columns."""
        return list(self._connection.execute(self._select(sa.text("*")).limit(0)).keys())

    def count_calls_since(self, start: datetime, min_calls: int) -> dict[str, int]:
        """Return the number of calls since `start` of each model id with at least `min_calls`."""
        column, timestamp = self._convert_time(self._settings.time_column, start)
        model = self._get_model_column()
        query = self._select(model, sa.func.count()).where(column >= timestamp, model != "")
        query = query.group_by(model).having(sa.func.count() >= min_calls)
        return {row[0]: row[1] for row in self._connection.execute(query)}

    def has_calls(self, before: datetime, count: int, model: str | None = None) -> bool:
        """Return True if `count` calls, of `model` if given, are earlier than `before`."""
        column, timestamp = self._convert_time(self._settings.time_column, before)
        query = self._select(column).where(column < timestamp).offset(count - 1).limit(1)
        query = query.where(self._get_model_column() == model) if model else query
        return self._connection.execute(query).first() is not None

    def stream_rows(
        self, columns: Iterable[str], time_column: str, start: datetime, end: datetime
    ) -> Iterator[Sequence[Any]]:
        """Yield `columns` of the rows whose `time_column` is from `start` until before `end`."""
        column, lower_bound = self._convert_time(time_column, start)
        upper_bound = self._convert_time(time_column, end)[1]
        query = self._select(*map(self._get_column, columns))
        query = query.where(column >= lower_bound, column < upper_bound)
        result = self._connection.execute(query.execution_options(yield_per=_ROWS_PER_FETCH))
        for rows in result.partitions():
            yield from rows

    def _select(self, *columns: Any) -> sa.Select[*tuple[Any, ...]]:
        return sa.select(*columns).select_from(self._table)

    def _get_column(self, name: str) -> sa.ColumnClause[Any]:
        # SQLite reads an unknown quoted name as a string, unless the table qualifies it.
        if name not in self._table.c:
            self._table.append_column(sa.column(name))
        return self._table.c[name]

    def _get_model_column(self) -> sa.ColumnElement[str]:
        return sa.cast(self._get_column(self._settings.model_column), sa.Text)

    def _convert_time(self, name: str, timestamp: datetime) -> tuple[sa.ColumnElement[Any], Any]:
        """Return the time column `name` and `timestamp`, converted to one type."""
        column = self._get_column(name)
        if name not in self._first_times:
            query = self._select(column).where(column.is_not(None)).limit(1)
            self._first_times[name] = self._connection.scalar(query)
        sample = self._first_times[name]
        if sample is None or hasattr(sample, "isoformat"):
            return column, timestamp
        if not isinstance(sample, str):
            units_per_second = next(
                (unit for unit in (1, 10**3, 10**6) if sample <= _MAX_UNIX_SECONDS * unit), 10**9
            )
            return column, int(timestamp.timestamp() * units_per_second)
        if self._connection.dialect.name != "sqlite":
            return sa.cast(column, sa.DateTime(timezone=True)), timestamp
        if not self._connection.scalar(sa.select(sa.func.julianday(sample))):
            raise InvalidInputError(f"{name} must hold ISO 8601 times or Unix times")
        return sa.func.julianday(column), sa.func.julianday(timestamp.isoformat())


@contextmanager
def open_request_log(settings: RequestLogSettings, root: Path) -> Iterator[RequestLogReader]:
    """Yield a reader of the log in `settings`; a SQLite path starts at `root`.

    A database error raises InvalidInputError.
    """
    url = _read_database_url(settings.url_env, root)
    on_postgres = url.drivername == POSTGRES_DRIVER
    connect_options = {"connect_timeout" if on_postgres else "timeout": _TIMEOUT_S}
    engine = sa.create_engine(url, poolclass=sa.NullPool, connect_args=connect_options)
    try:
        with engine.connect() as connection:
            if on_postgres:
                connection.exec_driver_sql(
                    "SET TRANSACTION READ ONLY; SET LOCAL TIME ZONE 'UTC'; "
                    f"SET LOCAL statement_timeout = '{_TIMEOUT_S}s'"
                )
            yield RequestLogReader(connection, settings)
    except sa.exc.DBAPIError as error:
        cause = str(error.orig).strip().partition("\n")[0]
        raise InvalidInputError(
            f"{cause}. Check {settings.url_env} and watch.request_log"
        ) from None


def _read_database_url(variable: str, root: Path) -> sa.URL:
    advice = f"{variable} must be postgresql://USER:PASSWORD@HOST/NAME or sqlite:///PATH"
    try:
        url = sa.make_url(read_variable(variable) or "")
    except sa.exc.ArgumentError, ValueError:
        raise InvalidInputError(advice) from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername=POSTGRES_DRIVER)
    if url.get_backend_name() != "sqlite" or not url.database:
        raise InvalidInputError(advice)
    file = f"file:{quote(str(root / url.database))}"
    return sa.URL.create("sqlite", database=file, query={"mode": "ro", "uri": "true"})
