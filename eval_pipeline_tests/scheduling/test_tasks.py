"""The queue's runs, made by `evals poll` through the same Dagster job as the daemon's."""

import subprocess
import sys
from datetime import timedelta

import dagster as dg
import pytest

from eval_pipeline.engine.request import RunRequest
from eval_pipeline.orchestration import automation
from eval_pipeline.orchestration.assets import EVALUATION_ASSETS, EVALUATION_JOB
from eval_pipeline.orchestration.automation import (
    build_schedules,
    filter_schedulable,
    validate_cron,
)
from eval_pipeline.orchestration.instance import open_instance_for_command
from eval_pipeline.orchestration.resources import define_evaluation_resource
from eval_pipeline.scheduling import triggers
from eval_pipeline.scheduling.suite_discovery import discover_suites
from eval_pipeline.services.evaluation import measure_and_finalize
from eval_pipeline.store.queue import find_tasks, mark_run_without_alerts, update_task
from eval_pipeline.store.runs import find_runs
from eval_pipeline_tests.scheduling.fixtures import (
    APPLICATION,
    NO_VENDORS,
    get_utc_now,
    list_queued_titles,
    list_scored_shas,
    publish,
    run_in_process,
    write_application,
)
from eval_pipeline_tests.support.project import SUITE, Project
from eval_pipeline_tests.support.provider.script import failure
from eval_pipeline_tests.support.servers import wait_until

pytestmark = pytest.mark.integration


def poll(project, *options):
    return run_in_process(project, "poll", "--json", *options)


def list_states(result):
    return [task["state"] for task in result.json["tasks"]]


def test_a_commit_that_ci_scored_or_is_scoring_is_not_paid_for_again(project, provider):
    project.write_suite(6, watch=NO_VENDORS)
    project.commit()
    run_in_process(project, "run", SUITE)
    assert list_states(poll(project, "--merges")) == ["done"]
    sha, store = project.commit(), project.open_store()
    provider.options.gen_latency = 1.5
    with project.start("run", SUITE) as ci:
        wait_until(lambda: find_runs(store, sha=sha))
        assert list_states(poll(project, "--merges")) == ["done"]
        ci.communicate()
    assert (len(list_scored_shas(store, "merge")), len(provider.requests)) == (2, 24)


def test_a_new_instrument_rejudges_the_last_good_commit_first(project, provider):
    thresholds = {"alert_on_drop_from_trailing_mean": 4}
    project.write_suite(20, watch=NO_VENDORS, thresholds=thresholds)
    good, store = project.commit(), project.open_store()
    poll(project, "--merges")
    project.write("suites/shop/rubric.md", "Pass an answer that really helps.")
    project.write("suites/shop/system.md", "Answer. #bad")
    bad = project.commit()
    project.write("suites/shop/rubric.md", "An edit that is not committed.")
    assert list_states(poll(project, "--merges")) == ["done"]
    before, baseline, after = list_scored_shas(store, "merge")
    assert (baseline.sha, baseline.answers_from, after.sha) == (good, before.id, bad)
    assert baseline.instrument == after.instrument != before.instrument
    assert after.alerts
    assert not any("not committed" in request.prompt for request in provider.requests)
    # The good commit generates its first run, and the redraws that tell a regression from drift.
    redraws = sum(run.summary.draws for run in find_runs(store, sha=good, purpose="redraw"))
    generations = sum("Answer questions" in r.prompt and not r.is_judge for r in provider.requests)
    assert generations == 20 + redraws


def test_a_commit_that_can_never_be_measured_does_not_block_the_next(project, provider):
    project.write_suite(4, watch=NO_VENDORS)
    project.commit()
    poll(project, "--merges")
    project.run_git("rm", "-q", "suites/shop/system.md")
    broken = project.commit()
    project.write("suites/shop/system.md", "It is back.")
    project.commit()
    result = poll(project, "--merges")
    assert (result.status, list_states(result)) == (3, ["dropped", "done"])
    assert list_states(poll(project, "--merges")) == []
    assert list_queued_titles(project.open_store()) == [
        f"could not measure {broken[:7]} in the merge lane"
    ]


def test_a_commit_scored_on_its_branch_pages_once_it_is_on_main(project):
    write_application(project, thresholds={"alert_below": 78})
    project.commit()
    poll(project, "--merges")
    project.run_git("switch", "-qc", "feature")
    project.write("shop.py", APPLICATION.format(broken=True))
    bad, store = project.commit(), project.open_store()
    run_in_process(project, "run", SUITE)
    assert list_queued_titles(store) == []
    project.run_git("branch", "-f", "main", "feature")
    poll(project, "--merges")
    assert (len(list_queued_titles(store)), len(list_scored_shas(store, "merge", sha=bad))) == (
        1,
        1,
    )


def test_the_tripwire_pages_for_a_tag_that_is_off_main(project, monkeypatch, tmp_path):
    project.set_environment(EVALS_DATABASE_URL=f"sqlite:///{tmp_path}/store.db")
    watch = NO_VENDORS | {"tripwire": {"ref": "live"}}
    write_application(project, watch=watch, thresholds={"tripwire": {"alert_below": 78}})
    project.commit()
    server = Project(publish(project)("server"), monkeypatch)
    project.run_git("switch", "-qc", "hotfix")
    project.write("shop.py", APPLICATION.format(broken=True))
    hotfix, store = project.commit(), project.open_store()
    project.run_git("tag", "-am", "Released", "live")
    project.run_git("push", "-q", "origin", "live")
    poll(server, "--start", "tripwire")
    assert [run.sha for run in list_scored_shas(store, "tripwire")] == [hotfix]
    assert len(list_queued_titles(store)) == 1


def test_an_outage_pages_once_and_the_merge_is_scored_when_it_ends(project, provider):
    project.write_suite(2, watch=NO_VENDORS)
    project.commit()
    store = project.open_store()
    provider.intercept = lambda request: failure(429, "insufficient_quota", "insufficient_quota")
    for state in ("queued", "queued", "parked"):
        assert list_states(poll(project, "--merges")) == [state]
        update_task(store, find_tasks(store)[0], due_at=get_utc_now())
    assert len(list_queued_titles(store)) == 1
    provider.intercept = None
    assert list_states(poll(project, "--merges")) == ["done"]
    assert len(find_runs(store)) == len(list_queued_titles(store, "recovery")) == 1


def test_a_run_stored_without_its_alerts_is_finalized(project):
    write_application(project, thresholds={"alert_below": 78})
    project.write("shop.py", APPLICATION.format(broken=True))
    project.commit()
    assert project.measure().alerts is None
    project.advance_time(minutes=5)
    poll(project, "--merges")
    (run,) = list_scored_shas(project.open_store(), "merge")
    assert run.alerts


def test_a_run_finalized_during_a_poll_gets_no_task(project, monkeypatch):
    write_application(project)
    project.commit()
    run, find_run_ids = project.measure(), triggers.find_unevaluated_run_ids

    def find_then_finalize(store, *arguments):
        ids = find_run_ids(store, *arguments)
        assert ids == [run.id]
        mark_run_without_alerts(store, run.id)
        return ids

    monkeypatch.setattr(triggers, "find_unevaluated_run_ids", find_then_finalize)
    assert list_states(poll(project)) == []
    assert find_tasks(project.open_store()) == []
    assert list_scored_shas(project.open_store(), "merge")[0].alerts == []


def test_each_event_starts_a_new_run_and_a_new_model_id_makes_the_score_stale(project, provider):
    project.write_suite(4, watch=NO_VENDORS, thresholds={"block_release_below": 50})
    project.commit()
    project.measure()
    for title in ("A notice", "A notice", "Another"):
        assert run_in_process(project, "event", title, "--key", title).status == 0
    assert (list_states(poll(project)), list_states(poll(project))) == (["done"], [])
    assert project.check_gate().decision == "pass"
    run_in_process(
        project, "event", "The alias moves", "--model", "gpt-4o-mini-2027", "--suite", "shop"
    )
    assert list_states(poll(project)) == ["done"]
    assert project.check_gate().decision == "no_score"

    provider.options.snapshot = "2027-01-01"
    project.measure()
    assert list_states(poll(project)) == ["done"]
    # The tripwire that first sees a new id is itself the run that the event asks for.
    provider.options.snapshot = "2027-02-02"
    assert (list_states(poll(project, "--start", "tripwire")), list_states(poll(project))) == (
        ["done"],
        [],
    )
    assert len({run.occasion for run in list_scored_shas(project.open_store(), "tripwire")}) == 4


def test_a_weekly_run_holds_no_process_while_its_batches_are_pending(project, provider):
    project.write_suite(6, watch=NO_VENDORS | {"weekly": {"ref": "released"}})
    released = project.commit()
    project.run_git("tag", "released")
    project.commit()
    provider.options.hold_batches = True
    assert list_states(poll(project, "--start", "weekly")) == ["waiting"]
    assert list_states(poll(project)) == []
    project.write("suites/shop/rubric.md", "A change while the batch is out.")
    project.commit()
    provider.release_batches()
    while find_tasks(project.open_store(), state=["waiting"]):
        project.advance_time(minutes=11)
        poll(project)
    (run,) = list_scored_shas(project.open_store(), "weekly")
    assert (run.sha, len(provider.batch_items)) == (released, 12)


def test_the_schedules_and_a_cron_line_that_dagster_refuses(project):
    write_application(project)
    project.write("suites/a.b/suite.yaml", (project.root / SUITE).read_text())
    project.write(
        "suites/late/suite.yaml",
        (project.root / SUITE)
        .read_text()
        .replace("watch:", "watch:\n  tripwire: {cron: 0 25 * * *}"),
    )
    project.commit()
    project.set_environment(EVALS_REPOSITORY=str(project.root))
    suites = discover_suites(project.repository)
    assert "0 25" in validate_cron(suites[1]).problem
    *_, daily, weekly = schedules = build_schedules(filter_schedulable(suites))
    assert len(schedules) == 4
    assert (daily.cron_schedule, weekly.cron_schedule) == ("0 3 * * *", "0 4 * * 0")
    assert (daily.execution_timezone, daily.default_status.name) == ("UTC", "RUNNING")


def test_the_merge_sensor_honours_a_cancel_and_retries_a_failed_launch(project):
    write_application(project)
    first = project.commit()
    project.set_environment(EVALS_REPOSITORY=str(project.root))
    with dg.instance_for_test() as instance:

        def run_tick(report_outcome=None):
            requests = (
                automation.launch_merges(dg.build_sensor_context(instance)).run_requests or []
            )
            for request in requests:
                run = dg.DagsterRun("evaluate", tags=dict(request.tags))
                instance.add_run(run)
                if report_outcome:
                    report_outcome(run)
            return [request.partition_key.rpartition(":")[2] for request in requests]

        assert run_tick(instance.report_run_failed) == [first]
        second = project.commit()
        assert run_tick() == run_tick() == []
        project.advance_time(minutes=1)
        assert run_tick(instance.report_run_canceled) == [first]
        assert [run_tick(), run_tick(), run_tick()] == [[], [second], []]


def test_a_schedule_enqueues_a_task_and_the_sensor_launches_one_run_per_lane(project):
    write_application(project)
    project.commit()
    project.set_environment(EVALS_REPOSITORY=str(project.root))
    schedule = build_schedules(discover_suites(project.repository))[0]
    earlier, later = get_utc_now() - timedelta(days=1), get_utc_now()
    for tick_time in (earlier, later, later):
        context = dg.build_schedule_context(scheduled_execution_time=tick_time)
        assert not schedule.evaluate_tick(context).run_requests
    first_task, _ = find_tasks(project.open_store(), lane=["tripwire"])
    with dg.instance_for_test() as instance:
        context = dg.build_sensor_context(instance)
        (request,) = automation.launch_scheduled_lanes(context).run_requests
        assert request.tags["evals/task"] == first_task.key
        instance.add_run(dg.DagsterRun("evaluate", tags=dict(request.tags)))
        assert not automation.launch_scheduled_lanes(context).run_requests


def test_the_run_config_of_a_command_reproduces_its_request(project, provider):
    project.write_suite(6, watch=NO_VENDORS)
    project.commit()
    options = ["--lane", "core", "--case", "case-4", "--segment", "shipping", "--no-cache"]
    options += ["--sha", "HEAD"]
    assert run_in_process(project, "run", SUITE, *options, "--max-usd", 5).status == 0
    store = project.open_store()
    resources = {"evaluations": define_evaluation_resource()}
    definitions = dg.Definitions(EVALUATION_ASSETS, jobs=[EVALUATION_JOB], resources=resources)
    with open_instance_for_command(project.root, store) as instance:
        (parent,) = instance.get_runs()
        assert parent.run_config["resources"]["evaluations"]["config"]["run_usd"] == 5
        definitions.resolve_job_def("evaluate").execute_in_process(
            parent.run_config, instance, parent.tags["dagster/partition"]
        )
    runs = [(run.lane, run.summary.cases, run.cached) for run in find_runs(store)]
    assert runs == [("core", 4, False)] * 2


def test_the_service_measures_and_finalizes_a_run_without_dagster(project):
    write_application(project, thresholds={"alert_below": 78})
    project.write("shop.py", APPLICATION.format(broken=True))
    project.commit()
    with project.create_runner() as runner:
        run = measure_and_finalize(runner, runner.prepare(RunRequest()))
    assert (run.score, bool(run.alerts)) == (50, True)
    assert not (project.root / ".evals/dagster").exists()


NEW_LANE_SCRIPT = """
import sys
from eval_pipeline.suite import lanes

schedule = lanes.DefaultSchedule("0 * * * *", silent_after_hours=2)
lanes.LANES["hourly"] = lanes.Lane("hourly", size=4, schedule=schedule, baseline="lane")
lanes.SCHEDULED_LANES.append("hourly")

from eval_pipeline.cli.app import app
from eval_pipeline.definitions import defs

assert defs.resolve_schedule_def("shop_hourly").cron_schedule == "0 * * * *"
assert defs.resolve_assets_def(["heartbeat", "shop", "hourly"])
for arguments in (["watchdog"], ["poll", "--start", "hourly"], ["watchdog"]):
    app(arguments, standalone_mode=False)
"""


def test_a_new_scheduled_lane_needs_only_its_row(project):
    write_application(project)
    project.commit()
    command = [sys.executable, "-c", NEW_LANE_SCRIPT]
    output = subprocess.check_output(command, cwd=project.root, text=True)
    lines = [line.split()[0] for line in output.splitlines() if "shop hourly:" in line]
    assert lines == ["SILENT", "ok"]
    assert [run.summary.cases for run in list_scored_shas(project.open_store(), "hourly")] == [4]
