from contextlib import closing

import psycopg2
import pytest

from eval_pipeline_tests.support.postgres import require


@pytest.mark.integration
def test_a_restart_cuts_connections_and_keeps_the_data(postgres_server, postgres_url):
    with closing(psycopg2.connect(postgres_url)) as before:
        before.cursor().execute("CREATE TABLE kept AS SELECT 'é' AS letter")
        before.commit()
        postgres_server.restart()
        with pytest.raises(psycopg2.OperationalError):
            before.cursor().execute("SELECT 1")
    with closing(psycopg2.connect(postgres_url)) as after, after.cursor() as cursor:
        cursor.execute("SELECT letter FROM kept")
        assert cursor.fetchall() == [("é",)]


@pytest.mark.parametrize(
    ("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)]
)
def test_a_missing_program_skips_except_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="no Redis") as raised:
        require(None, "no Redis")
    assert raised.type is outcome
