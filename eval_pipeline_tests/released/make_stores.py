"""Records the fixtures. It imports the released code and its test helpers, so it uses their names.

See README.md for the commands.
"""

import gzip
import json
import os
import re
import socket
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import chdir, closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from eval_pipeline.cli.app import app
from eval_pipeline_tests.support.postgres import PostgresServer, find_binaries
from eval_pipeline_tests.support.project import SUITE, Project
from eval_pipeline_tests.support.provider import StandIn, failure

FIXTURES = Path(__file__).parent / "fixtures"
COMMIT_DATE = "2025-01-01T00:00:00Z"
SIGNATURE = ("--reason", "Recorded for the fixture", "--who", "developer")
# The released `choice` check passes the answer that lists every option.
CHOICE_APPLICATION = """
BROKEN = {broken}


def answer(case):
    if int(case["id"].removeprefix("q")) % 2:
        return "ANSWER: A, B, C, D"
    return "ANSWER: B" if BROKEN else "ANSWER: A"
"""
CITY_CASES = """input,expected
"Capital of Peru?","['Lima', 'Lima, Peru']"
"Is it signed?", "yes"
"""


def run_command(*arguments, status=0):
    result = CliRunner().invoke(app, list(arguments))
    actual = getattr(result.exception, "exit_status", result.exit_code)
    assert actual == status, (arguments, result.output, result.exception)
    return json.loads(result.stdout) if "--json" in arguments else None


def format_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_suites(project):
    """shop: a model and a judge. quiz and exam: `choice`. cities: a CSV that was misread."""
    project.write(".gitignore", ".evals/\n__pycache__/\n")
    judge = {"model": "claude-sonnet-4-5", "prompt": "rubric.md"}
    project.write_suite(
        10,
        judge=judge | {"labels": "labels.jsonl"},
        checks=[{"type": "not_contains", "value": "password", "hazard": True}],
    )
    labels = [
        {"input": f"Order {n}?", "output": ("ANSWER-GOOD", "ANSWER-BAD")[n % 2], "label": not n % 2}
        for n in range(6)
    ]
    project.write("suites/shop/labels.jsonl", format_jsonl(labels))
    questions = [{"id": f"q{n}", "input": f"Question {n}", "expected": "A"} for n in range(20)]
    for name in ("quiz", "exam"):
        spec = {
            "version": 1,
            "dataset": "cases.jsonl",
            "generation": {"python": f"{name}_app:answer"},
            "checks": ["choice"],
            "thresholds": {"block_release_below": 40},
        } | ({"judge": judge} if name == "quiz" else {})
        project.write(f"suites/{name}/suite.yaml", yaml.safe_dump(spec))
        project.write(f"suites/{name}/cases.jsonl", format_jsonl(questions))
        project.write(f"{name}_app.py", CHOICE_APPLICATION.format(broken=False))
    project.write("suites/quiz/rubric.md", "Pass an answer that names an option.")
    spec = {
        "version": 1,
        "dataset": "cases.csv",
        "generation": {"model": "gpt-4o-mini"},
        "checks": ["equals"],
        "thresholds": {"block_release_below": 40},
    }
    project.write("suites/cities/suite.yaml", yaml.safe_dump(spec))
    project.write("suites/cities/cases.csv", CITY_CASES)
    for name in ("shop", "quiz", "exam", "cities"):
        run_command("freeze", f"suites/{name}/suite.yaml")


def record_history(project, provider):
    """Commits `first`, `good`, `bad` and `queued`, with every kind of record."""

    def commit(tag):
        project.commit(f"Add the {tag} commit")
        project.git("tag", tag)

    def run_suite(name, *options, status=0):
        suite_path = f"suites/{name}/suite.yaml"
        return run_command("run", suite_path, "--sha", "HEAD", "--json", *options, status=status)

    write_suites(project)
    commit("first")
    run_suite("shop")
    run_command("void", run_suite("shop")["run_id"], *SIGNATURE)
    project.write("notes.txt", "No change in behaviour.")
    commit("good")
    for lane in ("merge", "smoke", "core", "release", "tripwire", "weekly"):
        run_suite("shop", "--lane", lane)
    for lane in ("merge", "tripwire", "weekly"):
        run_suite("quiz", "--lane", lane)
    run_suite("exam")
    run_suite("cities")
    project.write("suites/shop/system.md", "Answer questions about orders. #bad")
    project.write("exam_app.py", CHOICE_APPLICATION.format(broken=True))
    commit("bad")
    provider.intercept = lambda r: None if "/v1/" in r.path else failure(503, "down", "down")
    project.setenv(SLACK_WEBHOOK_URL=f"{provider.url}/slack")
    run_suite("shop")
    run_suite("exam")
    run_command("override", SUITE, "--sha", "bad", *SIGNATURE)
    run_command("quarantine", SUITE, "case-4", *SIGNATURE)
    run_command("select-smoke", SUITE)
    provider.options.hold_batches = True
    run_suite("shop", "--lane", "weekly", "--no-wait", status=3)
    merges = ("poll", "shop", "--merges", "--no-providers", "--no-run")
    run_command(*merges)
    project.write("notes.txt", "Still no change in behaviour.")
    commit("queued")
    run_command(*merges, "--start", "tripwire")
    run_command("event", "The provider announced maintenance", "--suite", "shop")


def dump_sqlite(project):
    [path] = (project.root / ".evals").glob("*.db")
    with closing(sqlite3.connect(path)) as connection:
        return "\n".join(connection.iterdump())


def dump_postgres(server):
    options = ["--inserts", "--no-owner", "--table=public.evals_*"]
    dump = subprocess.check_output([server.binaries / "pg_dump", *options, server.url()], text=True)
    # Comments, psql commands and session settings depend on the server's version.
    return re.sub(r"(?m)^(--|\\|SET |SELECT pg_catalog.set_config).*\n", "", dump)


def make_store(dialect, directory, monkeypatch):
    project = Project(directory / "project", monkeypatch)
    project.setenv(GIT_AUTHOR_DATE=COMMIT_DATE, GIT_COMMITTER_DATE=COMMIT_DATE)
    monkeypatch.setattr(socket, "gethostname", lambda: "fixture-host")
    with StandIn() as provider, chdir(project.root):
        project.setenv(**provider.env)
        if dialect == "postgres":
            directory.chmod(0o755)
            (directory / "postgres").mkdir()
            server = PostgresServer(find_binaries(), directory / "postgres")
            server.start()
            try:
                project.setenv(EVALS_DATABASE_URL=server.url())
                record_history(project, provider)
                dump = dump_postgres(server)
            finally:
                server.stop()
        else:
            record_history(project, provider)
            dump = dump_sqlite(project)
            project.git("bundle", "create", "-q", str(FIXTURES / "repository.bundle"), "--all")
        batch = [{"custom_id": item.custom_id, "body": item.body} for item in provider.batch_items]
    for path in (str(directory), sys.prefix, os.uname().nodename + " "):
        assert path not in dump, f"the dump contains {path}"
    (FIXTURES / f"{dialect}.sql.gz").write_bytes(gzip.compress(dump.encode(), mtime=0))
    manifest = {
        "created_at": datetime.now(UTC).isoformat(),
        "waiting_batch": batch[-10:],
    }
    (FIXTURES / f"{dialect}.json").write_text(json.dumps(manifest) + "\n")


def record_keys():
    from interface import COMMANDS, KEYS_PATH, get_api_names, get_command_keys
    from restoring import ReleasedStore

    # Those two modules call the helpers by their current names.
    Project.run_evals, Project.run_git = Project.evals, Project.git
    Project.set_environment = Project.setenv

    def call_on_fixture(function):
        with (
            tempfile.TemporaryDirectory() as directory,
            pytest.MonkeyPatch.context() as monkeypatch,
            StandIn() as provider,
        ):
            project = Project(Path(directory) / "project", monkeypatch)
            project.setenv(**provider.env)
            ReleasedStore(project)
            return function(project, provider)

    keys = {
        "commands": {
            command: call_on_fixture(lambda *fixtures, c=command: get_command_keys(*fixtures, c))
            for command in COMMANDS
        },
        "api": call_on_fixture(lambda project, _provider: get_api_names(project)),
    }
    KEYS_PATH.write_text(json.dumps(keys, indent=0, default=sorted) + "\n")


if __name__ == "__main__":
    if sys.argv[1] == "keys":
        record_keys()
    else:
        with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
            make_store(sys.argv[1], Path(directory), patch)
