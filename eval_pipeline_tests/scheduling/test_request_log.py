import sqlite3
from contextlib import closing
from datetime import timedelta, timezone

import pytest

from eval_pipeline.store.events import read_state, save_state
from eval_pipeline_tests.scheduling.fixtures import (
    NO_VENDORS,
    RequestLog,
    get_utc_now,
    run_in_process,
    write_application,
)

UTC_MINUS_11 = timezone(timedelta(hours=-11))
SQLITE_TIMES = [
    ("TEXT", lambda at: at.strftime("%Y-%m-%d %H:%M:%S")),
    ("TEXT", lambda at: at.astimezone(UTC_MINUS_11).isoformat()),
    ("REAL", lambda at: at.timestamp()),
    ("INTEGER", lambda at: int(at.timestamp() * 1000)),
]
POSTGRES_TIMES = [
    ("TIMESTAMPTZ", lambda at: at),
    ("TIMESTAMP", lambda at: at.replace(tzinfo=None)),
    ("TEXT", lambda at: at.isoformat()),
    ("BIGINT", lambda at: int(at.timestamp())),
]


def configure_log(project, url, **settings):
    project.set_environment(EVALS_REQUEST_LOG_URL=url)
    log = {"table": "llm_requests", "min_calls": 5, "window_hours": 2} | settings
    write_application(project, watch=NO_VENDORS | {"request_log": log})
    project.commit()


def poll_without_running(project):
    return run_in_process(project, "poll", "--no-run", "--json").json


def poll_new_ids(project):
    result = poll_without_running(project)
    assert result["warnings"] == []
    return [event["model"] for event in result["events"]]


def assert_only_new_id_fires_once(project, url, time_type, format_time):
    log = RequestLog(url, time_type, format_time)
    configure_log(project, url)
    log.add("gpt-old", 6, days=30)
    log.add("gpt-new", 4)
    assert poll_new_ids(project) == []
    log.add("gpt-new", 1)
    log.add(None, 9)
    assert [poll_new_ids(project), poll_new_ids(project)] == [["gpt-new"], []]


@pytest.mark.parametrize("times", SQLITE_TIMES)
def test_on_sqlite(project, tmp_path, times):
    assert_only_new_id_fires_once(project, f"sqlite:///{tmp_path}/a log#1.db", *times)


@pytest.mark.integration
@pytest.mark.parametrize("times", POSTGRES_TIMES)
def test_on_postgres(project, postgres_url, times):
    assert_only_new_id_fires_once(project, postgres_url, *times)


def test_a_log_without_history_fires_nothing_and_ids_seen_during_downtime_fire(project, tmp_path):
    log = RequestLog(url := f"sqlite:///{tmp_path}/log.db", *SQLITE_TIMES[0])
    configure_log(project, url, models=["gpt-*"])
    log.add("gpt-old", 6)
    assert poll_new_ids(project) == []
    store = project.open_store()
    ten_days_ago = {"past_until": (get_utc_now() - timedelta(days=10)).isoformat()}
    state = read_state(store, "shop", "request_log") | ten_days_ago
    save_state(store, "shop", "request_log", state)
    log.add("gpt-new", 6, days=5)
    log.add("embedding-new", 6)
    assert poll_new_ids(project) == ["gpt-new"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"table": 'llm_requests"; DROP TABLE llm_requests; --'}, "no such table"),
        ({"model_column": "modle"}, "no such column"),
        ({"time_column": "response_model"}, "ISO 8601"),
        ({"url_env": "EVALS_UNSET"}, "EVALS_UNSET must be"),
    ],
)
def test_a_wrong_setting_is_named_and_changes_nothing(project, tmp_path, settings, cause):
    RequestLog(url := f"sqlite:///{tmp_path}/log.db", *SQLITE_TIMES[0]).add("gpt-old", 6)
    configure_log(project, url, **settings)
    assert cause in poll_without_running(project)["warnings"][0]
    with closing(sqlite3.connect(tmp_path / "log.db")) as connection:
        assert connection.execute("SELECT count(*) FROM llm_requests").fetchone() == (6,)
