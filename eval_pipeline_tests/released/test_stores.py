"""Stores and locks that the released code wrote keep working."""

import json

import openai
import pytest

pytestmark = pytest.mark.integration
SUITE = "suites/shop/suite.yaml"
TABLES = (
    "alerts batches cached_results documents events generations incident_boards outbox overrides "
    "quarantines runs scores sightings spend state tasks verdicts"
)


def test_migration_keeps_every_row_and_value(project, store):
    before = {table: store.execute(f"SELECT * FROM evals_{table}") for table in TABLES.split()}
    assert project.run_evals("migrate").status == 0
    for table, rows in before.items():
        assert rows, f"the fixture has no row in evals_{table}"
        after = store.execute(
            f"SELECT {', '.join(f'"{name}"' for name in rows[0])} FROM evals_{table}"
        )
        assert [row for row in rows if row not in after] == [], table


def test_history_gate_override_void_and_quarantine_are_read(project, store):
    runs = project.run_evals("history", SUITE, "--all", "--limit", 100, "--json").json["runs"]
    stored = store.execute("SELECT id, void FROM evals_runs WHERE suite = 'shop'")
    assert {run["run_id"] for run in runs} == {run["id"] for run in stored}
    assert {run["lane"] for run in runs} == {
        "smoke",
        "core",
        "merge",
        "release",
        "tripwire",
        "weekly",
    }
    good, bad, first = (
        project.run_evals("gate", SUITE, "--sha", tag, "--json").json
        for tag in ("good", "bad", "first")
    )
    assert (good["decision"], good["score"]) == ("pass", 80)
    assert (bad["decision"], bad["score"], bad["override"]["who"]) == ("pass", 0, "developer")
    [voided] = (run["id"] for run in stored if run["void"])
    assert len(first["runs"]) == 1 and voided not in first["runs"]
    quarantined = project.run_evals("quarantine", SUITE, "--json").json["quarantined"]
    assert [entry["case_id"] for entry in quarantined] == ["case-4"]


def test_page_is_delivered_and_queued_tasks_close_the_incident(project, provider, store):
    alerts = project.run_evals("alerts", SUITE, "--json").json
    [page] = (message for message in alerts["undelivered"] if message["page"])
    assert len(alerts["open"]) == 1
    project.write("suites/shop/system.md", "Answer questions about orders.")
    fixed = project.commit()
    tasks = project.run_evals("poll", "shop", "--merges", "--no-providers", "--json").json["tasks"]
    assert [(task["sha"], task["state"]) for task in tasks[-2:]] == [
        (project.run_git("rev-parse", "queued"), "done"),
        (fixed, "done"),
    ]
    assert project.run_evals("alerts", SUITE, "--json").json == {"open": [], "undelivered": []}
    assert page["content"]["title"] in json.dumps(provider.posts)


def test_waiting_batch_is_collected_and_not_submitted_again(project, provider, store):
    items = store.manifest["waiting_batch"]
    endpoint = "/v1/chat/completions"
    lines = "\n".join(json.dumps(item | {"method": "POST", "url": endpoint}) for item in items)
    with openai.OpenAI() as client:
        file = client.files.create(file=("batch.jsonl", lines.encode()), purpose="batch")
        batch = client.batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window="24h"
        )
    store.execute(f"UPDATE evals_batches SET batch_id = '{batch.id}' WHERE NOT collected")
    [waiting] = store.execute("SELECT id FROM evals_runs WHERE status = 'waiting'")
    run = project.run_evals("run", SUITE, "--sha", "bad", "--lane", "weekly", "--json").json
    assert (run["run_id"], run["status"], run["score"]) == (waiting["id"], "complete", 0)
    assert len([item for item in provider.batch_items if not item.is_judge]) == len(items)
    [spend] = store.execute(
        f"SELECT sum(calls) AS call_count FROM evals_spend "
        f"WHERE run_id = '{waiting['id']}' AND role = 'generation'"
    )
    assert spend["call_count"] == len(items)


@pytest.mark.parametrize("name", ["shop", "quiz", "cities"])
def test_lock_is_accepted_until_a_case_changes(project, sqlite_store, name):
    suite_path = f"suites/{name}/suite.yaml"
    assert project.run_evals("validate", suite_path).status == 0
    [dataset] = project.root.glob(f"suites/{name}/cases.*")
    dataset.write_text(dataset.read_text().rsplit("\n", 2)[0] + "\n")
    refused = project.run_evals("validate", suite_path)
    assert refused.status == 2 and "frozen at version 1" in refused.stderr
