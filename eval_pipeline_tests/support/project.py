"""A user's repository in a temporary directory, and the helpers that tests drive it with."""

import json
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
import sqlalchemy as sa
import yaml

from eval_pipeline.engine.request import RunRequest
from eval_pipeline.engine.runner import EvaluationRunner
from eval_pipeline.git import Repository
from eval_pipeline.services.release import check_release
from eval_pipeline.services.workspace import Workspace
from eval_pipeline.store.database import Store
from eval_pipeline.store.tables import UTCDateTime, metadata
from eval_pipeline.suite.loading import load_suite
from eval_pipeline_tests.support.fork_server import run_evals, run_evals_until_killed

SUITE = "suites/shop/suite.yaml"
EVALS = [sys.executable, "-m", "eval_pipeline.cli"]
# An application's traceback may be printed. One with a frame of the pipeline's own code is a crash.
PIPELINE_TRACEBACK = re.compile(r'File "[^"]*/eval_pipeline/[^"]*", line \d+')


@dataclass
class CommandResult:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.stdout.strip(), self.stderr
        return json.loads(self.stdout)


def build_marked_cases(count, bad_every=5):
    """Return `count` cases. Against the fake provider, each that contains #bad fails."""
    return [
        {
            "id": f"case-{n}",
            "input": f"Where is order {n}?" + " #bad" * (n % bad_every == bad_every - 1),
            "segment": ("returns", "shipping")[n % 2],
        }
        for n in range(count)
    ]


class Project:
    def __init__(self, root, monkeypatch):
        self.root, self._monkeypatch, self._stores = Path(root), monkeypatch, []
        self.root.mkdir(parents=True, exist_ok=True)
        self.repository = Repository(self.root)
        self.run_git("init", "-qb", "main")

    def set_environment(self, **variables):
        for name, value in variables.items():
            self._monkeypatch.setenv(name, value)

    def run_git(self, *arguments):
        identity = ["-c", "user.name=Developer", "-c", "user.email=developer@example.com"]
        command = ["git", *identity, "-c", "commit.gpgsign=false", *arguments]
        return subprocess.check_output(command, cwd=self.root, text=True).strip()

    def write(self, path, text):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))
        return file

    def write_suite(self, cases=20, **sections):
        """A model and a judge unless `sections` says otherwise; None leaves a section out."""
        rows = build_marked_cases(cases) if isinstance(cases, int) else cases
        self.write("suites/shop/cases.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        self.write("suites/shop/system.md", "Answer questions about orders.")
        self.write("suites/shop/rubric.md", "Pass an answer that helps.")
        spec = {
            "version": 1,
            "dataset": "cases.jsonl",
            "generation": {"model": "gpt-4o-mini", "prompt": "system.md"},
            "judge": {"model": "claude-sonnet-4-5", "prompt": "rubric.md"},
            "thresholds": {"block_release_below": 78},
        }
        self.write(SUITE, yaml.safe_dump(spec))
        self.update_suite(**sections)

    def update_suite(self, **sections):
        spec = yaml.safe_load((self.root / SUITE).read_text()) | sections
        kept = {name: value for name, value in spec.items() if value is not None}
        self.write(SUITE, yaml.safe_dump(kept))

    def commit(self, message="Change the application"):
        self.run_git("add", "-A")
        self.run_git("commit", "-q", "--allow-empty", "-m", message)
        return self.run_git("rev-parse", "HEAD")

    def start(self, *arguments, **variables):
        """The command as a process of its own."""
        return subprocess.Popen(
            [*EVALS, *map(str, arguments)],
            cwd=self.root,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run_until_killed(self, *arguments):
        """Return a context manager that runs `evals` with `arguments`, and kills it on exit."""
        return run_evals_until_killed(list(map(str, arguments)), self.root, dict(os.environ))

    def run_evals(self, *arguments, **variables):
        arguments, environment = list(map(str, arguments)), os.environ | variables
        # Only a new interpreter reads PYTHON variables, such as PYTHONPATH.
        if any(name.startswith("PYTHON") for name in variables):
            options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
            process = subprocess.run(
                [*EVALS, *arguments], cwd=self.root, env=environment, timeout=300, **options
            )
        else:
            process = run_evals(arguments, self.root, environment)
        assert not PIPELINE_TRACEBACK.search(process.stderr), process.stderr
        return CommandResult(process.returncode, process.stdout, process.stderr)

    def load_suite(self):
        return load_suite(self.root / SUITE, self.root)

    def open_store(self):
        self._stores.append(Store.open(self.root))
        return self._stores[-1]

    def create_runner(self, sha="HEAD"):
        return EvaluationRunner(self.load_suite(), self.open_store(), self.repository, sha)

    def measure(self, sha="HEAD", **request):
        """The engine alone, in this process: no Dagster run and no alerts, and much quicker."""
        with self.create_runner(sha) as evaluator:
            return evaluator.run(RunRequest(**request))

    def check_gate(self, sha="HEAD"):
        with Workspace(self.root) as workspace:
            return check_release(workspace, self.load_suite(), sha)

    def advance_time(self, **span):
        """Move every stored timestamp back by `span`, as if that time had elapsed."""
        with self.open_store().engine.begin() as connection:
            for table in metadata.tables.values():
                for column in (c for c in table.c if isinstance(c.type, UTCDateTime)):
                    timestamps = connection.scalars(sa.select(column).distinct().order_by(column))
                    for timestamp in filter(None, timestamps.all()):
                        earlier = {column.name: timestamp - timedelta(**span)}
                        connection.execute(
                            table.update().where(column == timestamp).values(earlier)
                        )

    def close(self):
        for store in self._stores:
            store.engine.dispose()


@pytest.fixture
def project(tmp_path, monkeypatch, request):
    """Asking for `provider` too points the project at it."""
    # Fixtures that skip only outside CI must see the variable before it goes.
    for name in {"postgres_server", "postgres_url"} & {*request.fixturenames}:
        request.getfixturevalue(name)
    monkeypatch.delenv("CI", raising=False)
    created = Project(tmp_path / "project", monkeypatch)
    if "provider" in request.fixturenames:
        created.set_environment(**request.getfixturevalue("provider").env)
    yield created
    created.close()
