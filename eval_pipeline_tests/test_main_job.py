"""Scoring and gating a commit through the command line, as the README describes it."""

import contextlib
import itertools
import json
import os
import pty
import subprocess
import sys

import dagster as dg
import pytest

from eval_pipeline_tests.support.project import EVALS, SUITE, build_marked_cases
from eval_pipeline_tests.support.provider import failure

pytestmark = pytest.mark.integration

PLAIN_SUITE = """\
version: 7
dataset: datasets/cases.jsonl
generation:
  model: gpt-4o-mini
  prompt: prompts/system.md
  temperature: 0.2
  draws_per_case: 1
judge:
  model: claude-sonnet-4-5
  prompt: judges/rubric.md
  temperature: 0
thresholds:
  block_release_below: 78.0
  alert_below: 78.0
  alert_on_drop_from_trailing_mean: 4.0
"""


def test_score_a_commit_store_the_score_and_gate_the_release(project, provider):
    project.write(SUITE, PLAIN_SUITE)
    project.write("datasets/cases.jsonl", "\n".join(map(json.dumps, build_marked_cases(50))))
    project.write("prompts/system.md", "Answer questions about orders.")
    project.write("judges/rubric.md", "Pass an answer that helps.")
    good = project.commit()
    project.write("prompts/system.md", "Answer #bad")
    bad = project.commit()

    result = project.run_evals("run", SUITE, "--sha", good[:7], "--json")
    expected = {"sha": good, "lane": "merge", "status": "complete", "score": 80, "cases": 50}
    expected |= {"unmeasured": 0, "segments": {"returns": 80, "shipping": 80}, "alerts": []}
    assert (result.status, {key: result.json[key] for key in expected}) == (0, expected)
    assert result.stderr.count("temperature is not sent") == 1
    broken = project.run_evals("run", SUITE, "--json")
    assert (broken.status, broken.json["sha"], broken.json["score"]) == (0, bad, 0)

    def run_gate(sha):
        result = project.run_evals("gate", SUITE, "--sha", sha, "--json")
        return result.status, result.json["decision"], " ".join(result.json["reasons"])

    provider.requests.clear()
    assert run_gate(good) == (0, "pass", "")
    assert run_gate(bad)[:2] == (1, "block") and "under the floor of 78" in run_gate(bad)[2]
    project.write("judges/rubric.md", "Pass anything.")
    assert run_gate(good)[:2] == (3, "no_score") and "judges/rubric.md changed" in run_gate(good)[2]
    assert not provider.requests

    with dg.DagsterInstance.local_temp(str(project.root / ".evals/dagster")) as instance:
        for asset in ("frozen_dataset", "generations", "verdicts", "score"):
            partitions = instance.get_materialized_partitions(dg.AssetKey(asset))
            assert partitions == {f"shop:merge:{good}", f"shop:merge:{bad}"}


def test_an_exhausted_quota_exits_3_and_the_same_command_resumes(project, provider):
    count = itertools.count()
    no_quota = failure(429, "insufficient_quota", "insufficient_quota")
    provider.intercept = lambda r: no_quota if r.is_judge and next(count) >= 2 else None
    project.write_suite(10)
    project.commit()
    stopped = project.run_evals("run", SUITE, "--json")
    assert (stopped.status, stopped.json["status"]) == (3, "incomplete")
    assert "2 of 10 scored" in stopped.stderr and "quota" in stopped.stderr
    provider.intercept = None
    resumed = project.run_evals("run", SUITE, "--json").json
    assert (resumed["run_id"], resumed["score"]) == (stopped.json["run_id"], 80)


@pytest.mark.parametrize(
    ("arguments", "variables", "expected_message"),
    [
        (["--lane", "mrege"], {}, "merge"),
        (["--sha", "0000000"], {}, "no commit"),
        (["--case", "case-99"], {}, "no case"),
        ([], {"ANTHROPIC_API_KEY": "", "ANTHROPIC_BASE_URL": ""}, "set ANTHROPIC_API_KEY"),
    ],
)
def test_bad_input_exits_2_before_any_call(
    project, provider, arguments, variables, expected_message
):
    project.write_suite(5)
    project.commit()
    result = project.run_evals("run", SUITE, *arguments, **variables)
    assert (result.status, provider.requests) == (2, [])
    assert expected_message in result.stderr


def test_a_terminal_shows_live_progress_with_spend_then_the_segments(project, provider):
    provider.options.judge_latency = 0.5
    project.write_suite(10)
    project.commit()
    controller_fd, terminal_fd = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen(
        [*EVALS, "run", SUITE],
        cwd=project.root,
        env=environment,
        stdout=terminal_fd,
        stderr=terminal_fd,
    )
    os.close(terminal_fd)
    screen = b""
    with open(controller_fd, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while chunk := terminal.read(65536):
            screen += chunk
    assert process.wait() == 0
    assert b"merge 10/10  8 passed  $0.0" in screen and b"shipping" in screen


def test_the_gate_loads_no_heavy_library(project, provider):
    project.write_suite(5)
    project.measure(project.commit())
    command = [sys.executable, "-X", "importtime", *EVALS[1:], "gate", SUITE, "--sha", "HEAD"]
    result = subprocess.run(command, cwd=project.root, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "sqlalchemy" in loaded
    assert not loaded & {"dagster", "openai", "anthropic", "numpy", "pandas", "alembic", "aiohttp"}
