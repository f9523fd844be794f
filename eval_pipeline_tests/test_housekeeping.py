"""What follows the weekly run, and the monthly choice of smoke cases."""

import json
import shutil
from datetime import UTC, datetime

import pytest

from eval_pipeline.curation.health import check_health
from eval_pipeline.orchestration.automation import monthly_smoke_selection, select_smoke
from eval_pipeline.services.post_run import finalize_run
from eval_pipeline.store.alerts import list_open_alerts
from eval_pipeline.store.events import SMOKE_CASES, read_state, save_state
from eval_pipeline.suite.loading import load_suite
from eval_pipeline_tests.support.project import SUITE
from eval_pipeline_tests.support.provider import Say

pytestmark = pytest.mark.integration


def measure_and_finalize(project, **request):
    with project.create_runner() as runner:
        return finalize_run(runner, project.measure(**request))


def test_the_weekly_lane_distinguishes_judge_drift_from_application_drift(project, provider):
    judge = {"model": "claude-sonnet-5-5", "prompt": "rubric.md", "labels": "labels.jsonl"}
    project.write_suite(10, judge=judge)
    rows = [{"input": f"Question {n}", "output": "LABELLED", "label": "pass"} for n in range(30)]
    project.write("suites/shop/labels.jsonl", "\n".join(map(json.dumps, rows)))
    project.commit()
    measure_and_finalize(project, lane="weekly")
    assert list_open_alerts(project.open_store()) == []
    stricter = Say('{"reason": "", "verdict": "fail"}')
    provider.intercept = lambda request: stricter if "LABELLED" in request.prompt else None
    assert measure_and_finalize(project, lane="weekly").alerts == []
    assert [alert.key for alert in list_open_alerts(project.open_store())] == ["judge drift"]
    provider.intercept = None
    measure_and_finalize(project, lane="weekly")
    assert list_open_alerts(project.open_store()) == []


def test_health_finds_the_cases_history_from_a_checkout(project):
    project.write_suite(10)
    with project.repository.checkout(project.commit()) as directory:
        suite = load_suite(directory / SUITE, directory)
        health = check_health(suite, project.open_store(), project.repository, datetime.now(UTC))
    assert health.days_since_curation == 0


def test_a_bare_number_is_kept(project):
    save_state(project.open_store(), "shop", "seconds", 600.5)
    assert read_state(project.open_store(), "shop", "seconds") == 600.5


def test_a_schedule_chooses_the_smoke_cases_each_month(project):
    project.write_suite(60)
    project.commit()
    project.set_environment(EVALS_REPOSITORY=str(project.root))
    assert monthly_smoke_selection.cron_schedule == "0 5 1 * *"
    assert select_smoke.execute_in_process().success
    assert len(read_state(project.open_store(), "shop", SMOKE_CASES)) == 24


def test_a_repository_on_master_has_baselines_and_incidents(project, provider):
    project.write_suite(50)
    project.commit()
    project.run_git("branch", "-m", "master")
    measure_and_finalize(project)
    project.write("suites/shop/system.md", "Answer #bad")
    project.commit()
    assert measure_and_finalize(project).alerts[0]["incident"]


def test_a_directory_outside_git_can_be_measured_but_not_released(project):
    shutil.rmtree(project.root / ".git")
    project.write("app.py", "def answer(case):\n    return 'here'\n")
    checks = [{"type": "equals", "value": "here"}]
    project.write_suite(3, generation={"python": "app:answer"}, judge=None, checks=checks)
    run = project.run_evals("run", SUITE, "--json").json
    assert (run["score"], run["dirty"]) == (100, True)
