"""Passwords that the released code stored in named inputs."""

import json

import pytest

from eval_pipeline_tests.support.project import SUITE

pytestmark = pytest.mark.integration
INDEX_URL = "https://search:first-s3cret@index.example.com/v7"


def test_migration_masks_stored_passwords_and_the_gate_still_compares_them(project, store):
    message = {"title": "a drop", "lines": [f"the input index changed from {INDEX_URL} to v8"]}
    store.execute(f"UPDATE evals_runs SET inputs = '{json.dumps({'index': INDEX_URL})}'")
    store.execute(f"UPDATE evals_outbox SET content = '{json.dumps(message)}'")
    project.update_suite(inputs={"index": {"env": "INDEX_URL"}})
    assert project.run_evals("migrate").status == 0
    rows = store.execute("SELECT * FROM evals_runs") + store.execute("SELECT * FROM evals_outbox")
    assert "s3cret" not in str(rows) and "index.example.com/v7" in str(rows[-1])
    gate = ("gate", SUITE, "--sha", "good")
    assert project.run_evals(*gate, INDEX_URL=INDEX_URL).status == 0
    stale = project.run_evals(*gate, INDEX_URL=INDEX_URL.replace("first", "second"))
    assert stale.status == 3 and "named input" in stale.stdout and "s3cret" not in stale.stdout


def test_a_stored_token_is_masked_after_a_migration_without_its_variable(project, sqlite_store):
    sqlite_store.execute("""UPDATE evals_runs SET inputs = '{"index": "first-s3cret"}'""")
    project.update_suite(inputs={"index": {"env": "INDEX_TOKEN"}})
    assert project.run_evals("migrate").status == 0
    project.set_environment(INDEX_TOKEN="first-s3cret")
    assert project.run_evals("gate", SUITE, "--sha", "good").status == 0
    assert "s3cret" not in project.run_evals("history", SUITE, "--json").stdout
