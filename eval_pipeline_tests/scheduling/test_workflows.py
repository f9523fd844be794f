"""The GitHub workflows. Their scripts are executed unmodified."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from eval_pipeline_tests.scheduling.fixtures import (
    APPLICATION,
    list_scored_shas,
    publish,
    write_application,
)
from eval_pipeline_tests.support.github import serve_github
from eval_pipeline_tests.support.project import EVALS

ROOT = Path(__file__).parents[2]
WORKFLOW_DIRECTORY = ROOT / "deploy/github"


@pytest.fixture
def github(project, tmp_path):
    with serve_github(tmp_path) as server:
        project.set_environment(**server.environment, EVALS_GITHUB_TOKEN=server.token)
        yield server


def read_steps(file):
    jobs = yaml.safe_load(file.read_text())["jobs"]
    return [step for job in jobs.values() for step in job["steps"]]


def run_step(directory, workflow, name, **variables):
    (step,) = (
        s for s in read_steps(WORKFLOW_DIRECTORY / workflow) if s.get("name", "").startswith(name)
    )
    script = f'evals() {{ {shlex.join(EVALS)} "$@"; }}\n{step["run"]}'
    command, env = (
        ["bash", "-eo", "pipefail", "-c", script],
        os.environ | variables | {"CI": "true"},
    )
    return subprocess.run(command, cwd=directory, env=env).returncode


@pytest.mark.parametrize(
    "file",
    [*WORKFLOW_DIRECTORY.iterdir(), *(ROOT / ".github/workflows").iterdir()],
    ids=lambda f: f.name,
)
def test_least_access_and_no_outside_text_in_a_script(file):
    assert yaml.safe_load(file.read_text())["permissions"] == {"contents": "read"}
    assert not any("${{" in step.get("run", "") for step in read_steps(file))


def test_a_pull_request_holds_no_store_or_slack_secret():
    text = (WORKFLOW_DIRECTORY / "evals-pull-request.yml").read_text()
    assert not any(word in text for word in ("DATABASE_URL", "SLACK_", "pull_request_target"))
    assert "secrets." not in str(yaml.safe_load(text)["jobs"]["validate"])


@pytest.mark.integration
def test_validate_passes_with_no_variables_or_secrets(project, tmp_path, monkeypatch):
    """A pull request from a fork gets neither."""
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "EVALS_DATABASE_URL"):
        monkeypatch.delenv(name, raising=False)
    package_url = "git+https://example.com/eval-pipeline.git@abc123"
    project.write_suite(inputs={"index": {"env": "INDEX_VERSION"}})
    project.write(".github/evals-package-url", f"{package_url}\r\n")
    project.commit()
    workflow = yaml.safe_load((WORKFLOW_DIRECTORY / "evals-pull-request.yml").read_text())
    steps = [step["run"] for step in workflow["jobs"]["validate"]["steps"] if "run" in step]
    pip_log = tmp_path / "pip.log"
    functions = [
        f'python() {{ echo "$@" > {shlex.quote(str(pip_log))}; }}',
        f'evals() {{ {shlex.join(EVALS)} "$@"; }}',
    ]
    command = ["bash", "-eo", "pipefail", "-c", "\n".join(functions + steps)]
    environment = os.environ | {"SOURCE": "", "CI": "true"}
    assert subprocess.run(command, cwd=project.root, env=environment).returncode == 0
    assert pip_log.read_text() == f"-m pip install eval-pipeline @ {package_url}\n"


def test_the_job_that_needs_secrets_is_skipped_for_forks_and_dependabot():
    workflow = yaml.safe_load((WORKFLOW_DIRECTORY / "evals-pull-request.yml").read_text())
    assert workflow["jobs"]["compare"]["if"].split(" && ") == [
        "github.event.pull_request.head.repo.full_name == github.repository",
        "github.actor != 'dependabot[bot]'",
    ]


def test_each_cron_line_of_the_drift_workflow_starts_its_lane():
    file = WORKFLOW_DIRECTORY / "evals-drift.yml"
    # YAML 1.1 reads the key `on` as true.
    daily, weekly, _ = (each["cron"] for each in yaml.safe_load(file.read_text())[True]["schedule"])
    lines = [line for step in read_steps(file) for line in step.get("run", "").splitlines()]
    for cron, lane in ((daily, "tripwire"), (weekly, "weekly")):
        assert any(f'"{cron}"' in line and f"--start {lane}" in line for line in lines)


@pytest.mark.integration
def test_a_replaced_job_loses_no_merge_and_the_release_is_gated(project, github, tmp_path):
    project.set_environment(EVALS_DATABASE_URL=f"sqlite:///{tmp_path}/store.db")
    write_application(project, cases=4)
    shas, clone = [project.commit()], publish(project)
    assert run_step(clone("first job"), "evals-merge.yml", "Score") == 0
    shas += [project.commit("Its job was replaced"), project.commit()]
    project.run_git("push", "-q", "origin", "main")
    assert run_step(job := clone("second job"), "evals-merge.yml", "Score") == 0
    assert [run.sha for run in list_scored_shas(project.open_store(), "merge")] == shas

    assert run_step(job, "evals-merge.yml", "Post") == 0
    assert run_step(job, "evals-release.yml", "Gate") == 0
    project.write("shop.py", APPLICATION.format(broken=True))
    hotfix = project.commit()
    assert run_step(project.root, "evals-release.yml", "Gate") == 1
    assert [run.sha for run in list_scored_shas(project.open_store(), "release")] == [hotfix]
    posted = [(status["sha"], status["state"]) for status in github.statuses]
    assert posted == [(shas[-1], "success")] * 2 + [(hotfix, "pending"), (hotfix, "failure")]


@pytest.mark.integration
def test_a_pull_request_measures_its_own_base(project, github, tmp_path):
    write_application(project, cases=40)
    project.commit()
    project.write("shop.py", APPLICATION.format(broken=True))
    project.commit()
    summary = tmp_path / "summary.md"
    status = run_step(
        project.root, "evals-pull-request.yml", "Measure", GITHUB_STEP_SUMMARY=str(summary)
    )
    assert status == 1
    assert "regressed" in summary.read_text().lower()
    (comment,) = github.comments
    assert "Redraws" in comment["body"] and "| returns |" in comment["body"]
