"""The sensors, schedules and heartbeat assets. Each tick calls `services.monitoring.Monitor`.

Schedules and sensors only insert tasks into the store's queue. Two sensors, `merges` and
`events_and_retries`, launch the due tasks. Each tick rediscovers the suites.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any
from zlib import crc32

import dagster as dg

from eval_pipeline.git import Repository
from eval_pipeline.orchestration.assets import EVALUATION_JOB
from eval_pipeline.orchestration.resources import get_watched_repository, is_development
from eval_pipeline.orchestration.run_events import build_run_metadata, report_materialization
from eval_pipeline.orchestration.run_requests import (
    PARTITIONS_NAME,
    Partition,
    build_due_run_requests,
)
from eval_pipeline.scheduling.liveness import LivenessStatus, PollResult
from eval_pipeline.scheduling.queue import (
    MERGE_QUEUE_LANES,
    POLL_TICKS,
    SCHEDULED_QUEUE_LANES,
    get_tick_interval,
)
from eval_pipeline.scheduling.suite_discovery import MonitoredSuite, discover_suites
from eval_pipeline.services.monitoring import Monitor
from eval_pipeline.services.workspace import Workspace
from eval_pipeline.settings import Settings
from eval_pipeline.suite.lanes import LANES

_FAILURE_GRACE_PERIOD = timedelta(minutes=10)
# Dagster rejects a shorter freshness window.
_MIN_FRESHNESS_WINDOW = timedelta(minutes=1)


def launch_merges(context: dg.SensorEvaluationContext) -> dg.SensorResult:
    """Scores each new commit of the watched branch, one at a time and in order."""
    monitor = create_monitor(fetch=True)
    notes = monitor.enqueue_merges(_FAILURE_GRACE_PERIOD).warnings
    notes += [f"{suite.name}: {suite.status_message}" for suite in monitor.suites]
    return _launch_due_tasks(context, monitor, MERGE_QUEUE_LANES, notes)


def launch_scheduled_lanes(context: dg.SensorEvaluationContext) -> dg.SensorResult:
    """Starts the runs that schedules and provider events queued, and their retries."""
    monitor = create_monitor()
    notes = monitor.enqueue_event_tasks(_FAILURE_GRACE_PERIOD).warnings
    return _launch_due_tasks(context, monitor, SCHEDULED_QUEUE_LANES, notes)


def poll_provider_feeds() -> dg.SkipReason:
    """Reads the providers' feeds and model lists. Each new entry becomes an event."""
    return _format_poll_result(create_monitor().poll_providers())


def poll_model_ids() -> dg.SkipReason:
    """Reads the request log. A model id never seen before becomes an event."""
    return _format_poll_result(create_monitor().poll_request_logs())


def check_liveness(context: dg.SensorEvaluationContext) -> dg.SkipReason:
    """Pages when a scheduled lane is silent or a suite file is broken."""
    monitor = create_monitor()
    monitor = Monitor(monitor.workspace, [validate_cron(suite) for suite in monitor.suites])
    statuses, warnings = monitor.check_liveness_as_daemon()
    for warning in warnings:
        context.log.warning(warning)
    notes = [f"{status.suite} {status.lane}: {status.detail}" for status in statuses]
    _report_heartbeats(context.instance, monitor.workspace.repository, statuses)
    _register_branch_partitions(context.instance, monitor.suites)
    return dg.SkipReason("\n".join(notes) or "no lane is watched")


def deliver_messages() -> dg.SkipReason:
    """Sends pages and reports to every channel, and retries those that were not delivered."""
    result = create_monitor().deliver_messages()
    summary = f"{result.sent} sent, {result.pending} waiting"
    return dg.SkipReason("\n".join([summary, *result.errors]))


def build_sensors() -> list[dg.SensorDefinition]:
    """Return the sensors, under their documented names."""
    # Name, function, interval in ticks, and whether it launches runs.
    rows: list[tuple[str, Callable[..., Any], int, bool]] = [
        ("merges", launch_merges, 1, True),
        ("events_and_retries", launch_scheduled_lanes, 1, True),
        ("provider_feeds", poll_provider_feeds, POLL_TICKS, False),
        ("new_model_ids", poll_model_ids, POLL_TICKS, False),
        ("dead_mans_switch", check_liveness, 2, False),
        ("slack_outbox", deliver_messages, 1, False),
    ]
    return [
        dg.sensor(
            name=name,
            job=EVALUATION_JOB if launches_runs else None,
            description=function.__doc__,
            minimum_interval_seconds=tick_count * get_tick_interval().seconds,
            default_status=dg.DefaultSensorStatus[get_default_status()],
        )(function)
        for name, function, tick_count, launches_runs in rows
    ]


def build_schedules(suites: Iterable[MonitoredSuite]) -> list[dg.ScheduleDefinition]:
    """Return a schedule for each enabled scheduled lane of `suites`."""
    return [
        _build_lane_schedule(suite.name, lane, schedule.cron)
        for suite in suites
        for lane, schedule in suite.watch.schedules.items()
    ]


def build_heartbeat_assets(suites: Iterable[MonitoredSuite]) -> list[dg.AssetSpec]:
    """Return an asset for each scheduled lane of `suites`, so that merges cannot keep it fresh."""
    return [
        dg.AssetSpec(
            _build_heartbeat_key(suite.name, lane),
            deps=["score"],
            group_name="heartbeats",
            description=f"The latest complete {lane} run of {suite.name}, whoever started it.",
            freshness_policy=dg.FreshnessPolicy.time_window(
                fail_window=max(timedelta(hours=schedule.silent_after_hours), _MIN_FRESHNESS_WINDOW)
            ),
        )
        for suite in suites
        for lane, schedule in suite.watch.schedules.items()
    ]


def filter_schedulable(suites: Iterable[MonitoredSuite]) -> list[MonitoredSuite]:
    """Return the valid `suites`, one per name. An invalid cron line would fail all definitions."""
    validated_suites = map(validate_cron, suites)
    return list({suite.name: suite for suite in validated_suites if not suite.problem}.values())


def validate_cron(suite: MonitoredSuite) -> MonitoredSuite:
    """Return `suite`, with `problem` set if Dagster rejects one of its cron lines."""
    try:
        build_schedules([suite])
    except dg.DagsterInvalidDefinitionError as error:
        return replace(suite, problem=f"{suite.path}: {error}")
    return suite


def build_name_prefix(suite_name: str) -> str:
    """Return `suite_name` without the dots and dashes that Dagster forbids, and still unique."""
    prefix = re.sub(r"\W", "_", suite_name)
    return prefix if prefix == suite_name else f"{prefix}_{crc32(suite_name.encode()):08x}"


def get_default_status() -> str:
    """Return the name of the status in which sensors and schedules start."""
    return "STOPPED" if is_development() else "RUNNING"


@dg.op(description="Chooses the smoke lane's cases from past regressions. Calls no model.")
def choose_smoke_cases(context: dg.OpExecutionContext) -> None:
    """Select the smoke cases of every suite, and log the result to `context`."""
    for line in create_monitor(fetch=True).select_smoke_cases():
        context.log.info(line)


@dg.job(executor_def=dg.in_process_executor, run_tags={"dagster/max_runtime": 3600})
def select_smoke() -> None:
    """Chooses every suite's smoke cases."""
    choose_smoke_cases()


monthly_smoke_selection = dg.ScheduleDefinition(
    name="monthly_smoke_selection",
    job=select_smoke,
    cron_schedule="0 5 1 * *",
    execution_timezone="UTC",
    default_status=dg.DefaultScheduleStatus[get_default_status()],
)


def create_monitor(*, fetch: bool = False) -> Monitor:
    """Return a monitor of the watched repository's suites. `fetch` updates their branches."""
    workspace = _get_shared_workspace(get_watched_repository().root, Settings().database_url)
    return Monitor(workspace, discover_suites(workspace.repository, fetch=fetch))


@cache
def _get_shared_workspace(root: Path, _database_url: str | None) -> Workspace:
    """All the ticks of a process share one connection pool."""
    return Workspace(root)


def _launch_due_tasks(
    context: dg.SensorEvaluationContext, monitor: Monitor, lanes: Sequence[str], notes: list[str]
) -> dg.SensorResult:
    # The tasks of a broken suite stay in the queue until it is fixed.
    suite_names = [suite.name for suite in monitor.runnable_suites]
    if requests := build_due_run_requests(context.instance, monitor.store, suite_names, lanes):
        return dg.SensorResult(run_requests=requests)
    return dg.SensorResult(skip_reason="\n".join(["nothing is due", *notes]))


def _format_poll_result(result: PollResult) -> dg.SkipReason:
    lines = [f"{event.suite}: {event.title}" for event in result.events] + result.warnings
    return dg.SkipReason("\n".join(lines) or "nothing new")


def _build_lane_schedule(suite_name: str, lane: str, cron: str) -> dg.ScheduleDefinition:
    def enqueue_task(context: dg.ScheduleEvaluationContext) -> dg.SkipReason:
        monitor = create_monitor()
        for suite in monitor.suites:
            if suite.name == suite_name and lane in suite.watch.schedules:
                if not suite.tip:
                    return dg.SkipReason(suite.status_message)
                tick_time = context.scheduled_execution_time
                warnings = monitor.enqueue_scheduled_task(suite, lane, tick_time).warnings
                return dg.SkipReason("\n".join(warnings) or "queued for events_and_retries")
        return dg.SkipReason(f"{suite_name} no longer has a {lane} schedule")

    return dg.ScheduleDefinition(
        name=f"{build_name_prefix(suite_name)}_{lane}",
        description=f"Queues a {lane} run of {suite_name}, which events_and_retries starts.",
        cron_schedule=cron,
        execution_timezone="UTC",
        job=EVALUATION_JOB,
        execution_fn=enqueue_task,
        default_status=dg.DefaultScheduleStatus[get_default_status()],
    )


def _report_heartbeats(
    instance: dg.DagsterInstance, repository: Repository, statuses: Iterable[LivenessStatus]
) -> None:
    """Record each latest run that `instance` lacks, CI's included, at the time of that run."""
    for status in statuses:
        if not (run := status.run):
            continue
        key = _build_heartbeat_key(status.suite, status.lane)
        latest_event = instance.get_latest_materialization_event(key)
        latest = latest_event.asset_materialization if latest_event else None
        if not latest or latest.metadata.get("run_id") != dg.MetadataValue.text(run.id):
            metadata = build_run_metadata(repository, run)
            report_materialization(instance, key, metadata, run.measured_at)


def _register_branch_partitions(
    instance: dg.DagsterInstance, suites: Iterable[MonitoredSuite]
) -> None:
    """Offer each lane of the watched branches in the Materialize dialog, which has no help text."""
    partitions = [
        Partition(suite.name, lane, suite.source.ref)
        for suite in suites
        if suite.tip
        for lane in LANES
    ]
    instance.add_dynamic_partitions(PARTITIONS_NAME, [partition.key for partition in partitions])


def _build_heartbeat_key(suite_name: str, lane: str) -> dg.AssetKey:
    return dg.AssetKey(["heartbeat", suite_name, lane])
