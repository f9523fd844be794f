from collections import Counter

import pytest

from eval_pipeline.curation.selection import choose_smoke, choose_tripwire
from eval_pipeline.engine.request import RunRequest
from eval_pipeline.errors import CouldNotMeasure, InvalidInputError
from eval_pipeline.suite.lanes import LANES
from eval_pipeline.suite.selection import select_cases
from eval_pipeline_tests.curation.fixtures import build_alert, build_cases, open_project, store_run
from eval_pipeline_tests.support.project import SUITE


def test_smoke_is_stratified_until_a_regression_is_confirmed(project):
    project.write_suite(build_cases(100))
    assert choose_smoke(*open_project(project)).added == []
    store_run(project, ["c1"], alerts=[build_alert("floor", ["c1"]), build_alert("incomplete", [])])
    store_run(project, ["c1"], alerts=[build_alert("drop", ["c1"], new=False)])
    store_run(project, ["c1"], alerts=[build_alert("drop", ["c1"])], purpose="bisect")
    project.run_git("checkout", "-qb", "experiment")
    store_run(project, ["c1"], alerts=[build_alert("drop", ["c1"])])

    choice = choose_smoke(*open_project(project))

    assert (choice.regressions, choice.catch_rate) == (0, None)
    assert Counter(int(case[1:]) % 4 for case in choice.cases) == dict.fromkeys(range(4), 6)
    assert "c1" not in choice.cases


def test_the_smoke_lane_runs_the_fragile_cases(project):
    project.write_suite(build_cases(200))
    store_run(project, ["c9"])
    for n in range(6):
        broken_ids = ["c7", "c9", f"c{100 + n}", "since-removed"]
        store_run(
            project,
            broken_ids,
            alerts=[build_alert("drop", broken_ids), build_alert("anchor", broken_ids)],
        )

    choice = choose_smoke(*open_project(project))

    assert "c7" in choice.cases
    assert "c9" not in choice.cases
    assert (choice.regressions, choice.caught) == (6, 6)
    planned = project.create_runner().prepare(RunRequest("smoke")).plan.draws
    assert sorted(planned) == sorted(choice.cases)


def test_the_catch_rate_is_measured_on_held_out_regressions(project):
    project.write_suite(build_cases(200))
    for n in range(8):
        store_run(project, [f"c{n}"], alerts=[build_alert("drop", [f"c{n}"])])
    choice = choose_smoke(*open_project(project))
    assert {f"c{n}" for n in range(8)} <= set(choice.cases)
    assert choice.caught <= 3


def test_the_tripwire_file_is_frozen_and_read_back(project):
    unusual_ids = ["007", "no", 'a: "b" #c', "1e3", "größe 😀"]
    project.write_suite(
        build_cases(40, 2) + [{"id": id, "input": id, "segment": "yes"} for id in unusual_ids]
    )
    project.commit()
    with pytest.raises(CouldNotMeasure, match="no complete merge run outside a drop"):
        choose_tripwire(*open_project(project))
    for n in range(5):
        store_run(project, ["c38", f"c{n}"])

    choice = choose_tripwire(*open_project(project))

    chosen = {ref.id for ref in select_cases(project.load_suite(), LANES["tripwire"])}
    assert (len(chosen), choice.only_just) == (8 + 8 + len(unusual_ids), 5)
    assert chosen >= {"c0", "c1", "c2", "c3", "c4", *unusual_ids}
    assert "c38" not in chosen
    path = project.root / choice.path
    written = path.read_text()
    assert '"c3"  # passed 4 of 5' in written
    path.write_text("s0: [c0]")
    with pytest.raises(InvalidInputError, match="--replace"):
        choose_tripwire(*open_project(project))
    assert path.read_text() == "s0: [c0]"
    choose_tripwire(*open_project(project), replace=True)
    assert path.read_text() == written


@pytest.mark.integration
def test_selection_and_health_commands(project):
    project.write_suite(build_cases(40))
    store_run(project)
    assert len(project.run_evals("select-smoke", SUITE, "--json").json["cases"]) == 24
    assert "32 cases in 4 segments" in project.run_evals("select-tripwire", SUITE).stdout
    traffic = project.write("traffic.csv", "segment,count\ns0,90\ngifts,10\n")
    health = project.run_evals("health", SUITE, "--traffic", traffic, "--json")
    assert (health.status, health.json["uncovered"]) == (0, ["gifts"])
