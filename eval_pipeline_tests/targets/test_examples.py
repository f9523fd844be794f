"""The projects in examples/, used as their README says."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from eval_pipeline.engine.request import RunRequest
from eval_pipeline.engine.runner import EvaluationRunner
from eval_pipeline.suite.loading import load_suite

pytestmark = pytest.mark.integration

EXAMPLES = Path(__file__).parents[2] / "examples"


def replace_in(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def run_and_gate(project, suite, sha):
    run = project.run_evals("run", suite, "--sha", sha, "--json")
    assert (run.status, run.json["status"]) == (0, "complete"), run.stderr
    gate = project.run_evals("gate", suite, "--sha", sha, "--json")
    return round(run.json["score"], 1), gate.json["decision"], gate.status


def test_the_agent_runs_in_its_own_environment_at_each_commit(project):
    assert importlib.util.find_spec("order_book") is None
    shutil.copytree(EXAMPLES / "tool_agent", project.root, dirs_exist_ok=True)
    suite, good = "suites/refunds/suite.yaml", project.commit()
    replace_in(project.root / "agent.py", "REFUND_DAYS = 30", "REFUND_DAYS = 60")
    regressed = project.commit()
    assert run_and_gate(project, suite, good) == (100, "pass", 0)
    assert run_and_gate(project, suite, regressed) == (83.3, "block", 1)
    assert project.run_git("status", "--porcelain", "--ignored") == "!! .evals/"


@contextmanager
def run_server(project, port, **variables):
    command = [sys.executable, "server.py", str(port)]
    environment = os.environ | {"COMMIT_SHA": ""} | variables
    with subprocess.Popen(
        command, cwd=project.root, env=environment, stdout=subprocess.PIPE
    ) as server:
        try:
            assert server.stdout.readline().startswith(b"http://")
            yield
        finally:
            server.kill()


def test_the_assistant_is_scored_only_for_the_commit_that_it_serves(project):
    shutil.copytree(EXAMPLES / "retrieval_http", project.root, dirs_exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    suite = "suites/help_center/suite.yaml"
    replace_in(project.root / suite, "8321", str(port))
    served = project.commit()
    with run_server(project, port):
        assert run_and_gate(project, suite, served) == (90, "pass", 0)
        newer = project.commit()
        stopped = project.run_evals("run", suite, "--sha", newer)
        assert stopped.status == 3
        assert f"serves commit {served[:12]}" in " ".join((stopped.stdout + stopped.stderr).split())
    with run_server(project, port, COMMIT_SHA="unknown"):
        assert run_and_gate(project, suite, newer) == (90, "no_score", 3)


def test_a_commit_that_lowers_faithfulness_or_ndcg_is_blocked(project, provider):
    shutil.copytree(EXAMPLES / "retrieval_http", project.root, dirs_exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    suite, assistant = "suites/grounding/suite.yaml", project.root / "assistant.py"
    replace_in(project.root / suite, "8321", str(port))
    original = assistant.read_text()

    def measure_and_gate():
        sha, loaded = project.commit(), load_suite(project.root / suite, project.root)
        runner = EvaluationRunner(loaded, project.open_store(), project.repository, sha)
        with run_server(project, port), runner:
            runner.run(RunRequest())
        return project.run_evals("gate", suite, "--sha", sha, "--json")

    baseline = measure_and_gate()
    assert (baseline.json["score"], baseline.json["decision"]) == (90, "pass"), baseline.stdout
    advertisement = '{"id": "sale", "text": "Kettles are on sale."}'
    edits = {
        "mean:faithfulness": ("['id']}]\"", "['id']}] Every order includes a gift.\""),
        "mean:ndcg": ('"retrieved": passages}', f'"retrieved": [{advertisement}, *passages]}}'),
    }
    for metric, (old, new) in edits.items():
        assistant.write_text(original)
        replace_in(assistant, old, new)
        gate = measure_and_gate()
        assert (gate.json["score"], gate.json["decision"], gate.status) == (90, "block", 1)
        reasons = " ".join(gate.json["reasons"])
        assert [name for name in edits if name in reasons] == [metric], reasons
