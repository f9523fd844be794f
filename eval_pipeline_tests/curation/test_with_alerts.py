"""Selection and attribution beside the alerts that real runs raise."""

import pytest

from eval_pipeline.analysis.eligibility import Use, is_usable
from eval_pipeline.curation.selection import choose_smoke, choose_tripwire
from eval_pipeline.engine.request import RunRequest
from eval_pipeline.services.post_run import finalize_run
from eval_pipeline.suite.lanes import LANES
from eval_pipeline.suite.selection import select_cases
from eval_pipeline_tests.curation.fixtures import open_project
from eval_pipeline_tests.support.faulty_application import FaultyApplication, run_attribution

pytestmark = pytest.mark.integration


def run_and_list_alerts(project, lane="tripwire"):
    project.advance_time(hours=20)
    with project.create_runner() as runner:
        run = finalize_run(runner, runner.run(RunRequest(lane)))
    assert is_usable(run, Use.BASELINE)
    return run.alerts


def list_tripwire_indices(project):
    return {int(ref.id[1:]) for ref in select_cases(project.load_suite(), LANES["tripwire"])}


def test_a_new_selection_raises_no_false_alert_and_still_detects_a_drop(project):
    application = FaultyApplication(project, [1] * 80)
    old = list_tripwire_indices(project)
    assert [run_and_list_alerts(project) for _ in range(4)] == [[]] * 4
    # Four cases of each segment that only just pass, and fail on the first night of the new list.
    new_indices = [n for odd in (0, 1) for n in [n for n in range(odd, 80, 2) if n not in old][:4]]
    for failing in ([], [], [], new_indices):
        application.inject_fault("model", failing)
        project.measure()
    project.write("suites/shop/tripwire.yaml", "")
    choose_tripwire(*open_project(project), replace=True)
    project.commit()
    assert list_tripwire_indices(project) >= {*new_indices}
    assert run_and_list_alerts(project) == []

    application.inject_fault("model", [])
    assert [run_and_list_alerts(project) for _ in range(3)] == [[]] * 3
    application.inject_fault("retrieval", [n for n in list_tripwire_indices(project) if n % 2])
    assert "s1" in {alert["segment"] for alert in run_and_list_alerts(project) if alert["new"]}
    assert run_attribution(project).cause == "retrieval"


def test_cases_that_stay_on_the_list_keep_their_window(project):
    application = FaultyApplication(project, [1] * 80)
    kept = sorted(n for n in list_tripwire_indices(project) if n % 2)[:5]
    others = [n for n in range(0, 80, 2) if n not in list_tripwire_indices(project)][:8]
    assert [run_and_list_alerts(project) for _ in range(4)] == [[]] * 4
    listing = {"s0": [f"c{n}" for n in others], "s1": [f"c{n}" for n in kept]}
    project.write("suites/shop/tripwire.yaml", str(listing))
    project.commit()
    application.inject_fault("model", kept)
    assert "s1" in {alert["segment"] for alert in run_and_list_alerts(project)}


def test_a_confirmed_drop_counts_as_one_regression_for_smoke_selection(project):
    application = FaultyApplication(project, [1] * 200)
    for broken in ([], [], range(10), range(10)):
        application.inject_fault("code", broken)
        project.commit()
        run_and_list_alerts(project, "merge")
    choice = choose_smoke(*open_project(project))
    assert choice.regressions == 1
    assert {f"c{n}" for n in range(10)} & {*choice.cases}
