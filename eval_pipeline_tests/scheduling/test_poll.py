"""What `evals poll` runs and prints."""

import shutil

import dagster as dg
import pytest

from eval_pipeline.orchestration.automation import build_schedules
from eval_pipeline.scheduling.suite_discovery import discover_suites
from eval_pipeline_tests.scheduling.fixtures import (
    APPLICATION,
    NO_VENDORS,
    get_utc_now,
    list_queued_titles,
    list_scored_shas,
    run_in_process,
    write_application,
)

pytestmark = pytest.mark.integration


@pytest.fixture
def missing_ref(project):
    """The suite `shop` names a branch that does not exist; `warehouse` is valid."""
    write_application(project, cases=4)
    shutil.copytree(project.root / "suites/shop", project.root / "suites/warehouse")
    project.update_suite(watch=NO_VENDORS | {"tripwire": {"ref": "production"}})
    project.commit()


@pytest.mark.parametrize("trigger", ["start", "event"])
def test_a_missing_ref_pages_and_the_other_suites_run(project, missing_ref, trigger):
    options = ["--start", "tripwire"] if trigger == "start" else []
    if trigger == "event":
        run_in_process(project, "event", "The alias moved")
    result, store = run_in_process(project, "poll", *options), project.open_store()
    assert [run.suite for run in list_scored_shas(store, "tripwire")] == ["warehouse"]
    assert result.status == 2
    assert "no branch or tag production" in result.stderr
    (alert,) = run_in_process(project, "alerts", "--json").json["open"]
    assert (alert["suite"], alert["page"]) == ("shop", True)

    project.run_git("branch", "production")
    assert run_in_process(project, "poll", "shop", "--no-run", *options).status == 0
    assert run_in_process(project, "alerts", "--json").json["open"] == []


def test_a_schedule_with_a_missing_ref_pages(project, missing_ref):
    project.set_environment(EVALS_REPOSITORY=str(project.root))
    schedules = {each.name: each for each in build_schedules(discover_suites(project.repository))}
    context = dg.build_schedule_context(scheduled_execution_time=get_utc_now())
    result = schedules["shop_tripwire"].evaluate_tick(context)
    assert "no branch or tag production" in result.skip_message
    assert list_queued_titles(project.open_store()) == ["cannot read the ref of lane tripwire"]


def test_poll_prints_scores_and_alerts(project):
    write_application(project, thresholds={"block_release_below": 78, "alert_below": 78})
    project.commit()
    (task,) = run_in_process(project, "poll", "--merges", "--json").json["tasks"]
    assert (task["score"], task["alerts"]) == (100, [])
    project.write("shop.py", APPLICATION.format(broken=True))
    project.commit()
    output = run_in_process(project, "poll", "--merges").stdout
    assert f"score 50.0 ({list_scored_shas(project.open_store(), 'merge')[-1].id})" in output
    assert "under the alert floor of 78" in output
    assert "OPEN  shop" in run_in_process(project, "poll", "--merges").stdout
