"""Each suite's daily-partitioned traffic asset, with its job, its schedule and the catch-up sensor.

The store says which days are due. Dagster's schedules do not catch up, so the sensor requests
missed days, retries, and the collection of batches.
"""

from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, date, datetime

import dagster as dg

from eval_pipeline.engine.lease import has_active_lease
from eval_pipeline.errors import EvalsError
from eval_pipeline.orchestration.automation import (
    build_name_prefix,
    create_monitor,
    get_default_status,
)
from eval_pipeline.reporting.traffic import TrafficDayOutput
from eval_pipeline.scheduling.queue import POLL_TICKS, get_tick_interval
from eval_pipeline.scheduling.suite_discovery import MonitoredSuite, find_monitored_suite
from eval_pipeline.scheduling.traffic_schedule import get_scheduled_settings, list_due_days
from eval_pipeline.services.monitoring import Monitor
from eval_pipeline.store.traffic import read_traffic_lease

DAILY_PARTITIONS = dg.DailyPartitionsDefinition(start_date="2026-01-01", timezone="UTC")
_RANGE_TAGS = ("dagster/asset_partition_range_start", "dagster/asset_partition_range_end")
_PENDING_STATUSES = [dg.DagsterRunStatus.QUEUED, dg.DagsterRunStatus.STARTING]


def build_traffic_definitions(suites: Iterable[MonitoredSuite]) -> dg.Definitions:
    """Return the definitions for those `suites` that have a source of traffic."""
    assets, jobs, schedules = [], {}, []
    for suite in suites:
        if settings := get_scheduled_settings(suite):
            assets.append(_build_asset(suite.name))
            jobs[suite.name] = dg.define_asset_job(
                _build_job_name(suite.name),
                selection=[assets[-1]],
                description=f"Scores days of the production traffic of {suite.name}.",
                executor_def=dg.in_process_executor,
            )
            schedules.append(
                dg.ScheduleDefinition(
                    name=f"{build_name_prefix(suite.name)}_traffic",
                    description=f"Scores the previous day's traffic of {suite.name}.",
                    cron_schedule=f"0 {settings.hour} * * *",
                    execution_timezone="UTC",
                    job=jobs[suite.name],
                    execution_fn=_build_schedule_function(suite.name),
                    default_status=dg.DefaultScheduleStatus[get_default_status()],
                )
            )
    if not jobs:
        return dg.Definitions()
    interval = POLL_TICKS * get_tick_interval()

    @dg.sensor(
        name="traffic_catch_up",
        jobs=list(jobs.values()),
        minimum_interval_seconds=interval.seconds,
        default_status=dg.DefaultSensorStatus[get_default_status()],
    )
    def request_missed_days(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Scores the days that the schedule missed or could not finish, and collects batches."""
        # The delay leaves a newly due day to the schedule.
        due_at = datetime.now(UTC) - interval
        requests = list(_request_due_days(context.instance, create_monitor(), jobs, due_at))
        return dg.SensorResult(requests, None if requests else "nothing is due")

    return dg.Definitions(
        assets=assets, jobs=list(jobs.values()), schedules=schedules, sensors=[request_missed_days]
    )


def _build_asset(suite_name: str) -> dg.AssetsDefinition:
    key = dg.AssetKey(["traffic", suite_name])

    # The days are scored in order, since each is the next one's baseline, and in one read.
    @dg.multi_asset(
        name=f"score_{build_name_prefix(suite_name)}_days",
        specs=[
            dg.AssetSpec(
                key,
                description=f"The score of a sample of one day's answers of {suite_name}.",
                group_name="traffic",
                skippable=True,
            )
        ],
        partitions_def=DAILY_PARTITIONS,
        backfill_policy=dg.BackfillPolicy.single_run(),
    )
    def score_partitions(context: dg.AssetExecutionContext) -> Iterator[dg.AssetMaterialization]:
        # Deferred: the sensors' process needs no reader of traffic.
        from eval_pipeline.services.traffic import score_monitored_traffic

        workspace = create_monitor().workspace
        dates = [date.fromisoformat(each) for each in context.partition_keys]
        try:
            suite = find_monitored_suite(workspace.repository, suite_name, fetch=True)
            # Notices may quote a record, and Dagster's logs outlast `traffic.retention_days`.
            output = score_monitored_traffic(workspace, suite, dates, lambda _notice: None)
        except EvalsError as error:
            raise dg.Failure(str(error)) from None
        # An output would mark every partition of the range, including those with no score.
        for day in output.days:
            context.log.info("\n".join(day.format_lines()))
            if day.score is not None:
                metadata = _build_metadata(day)
                yield dg.AssetMaterialization(key, partition=str(day.date), metadata=metadata)
        if failed := [day for day in output.days if day.status == "unmeasured"]:
            command = f"evals traffic {suite_name} --day {failed[0].date}"
            raise dg.Failure(f"{failed[0].cause}. To see the cause, run: {command}")

    return score_partitions


def _build_job_name(suite_name: str) -> str:
    return f"score_{build_name_prefix(suite_name)}_traffic"


def _build_schedule_function(
    suite_name: str,
) -> Callable[[dg.ScheduleEvaluationContext], dg.RunRequest | dg.SkipReason]:
    def request_days(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        due_at = context.scheduled_execution_time.astimezone(UTC)
        requests = _request_due_days(context.instance, create_monitor(), [suite_name], due_at)
        return next(requests, dg.SkipReason("nothing is due"))

    return request_days


def _request_due_days(
    instance: dg.DagsterInstance, monitor: Monitor, suite_names: Iterable[str], due_at: datetime
) -> Iterator[dg.RunRequest]:
    """Yield a request for the range of the days due at `due_at`, for each idle suite."""
    for suite in monitor.suites:
        if suite.name not in suite_names or not (
            days := list_due_days(monitor.store, suite, due_at)
        ):
            continue
        job_name = _build_job_name(suite.name)
        pending = instance.get_runs(dg.RunsFilter(job_name=job_name, statuses=_PENDING_STATUSES))
        if pending or has_active_lease(
            read_traffic_lease(monitor.store, suite.name), datetime.now(UTC)
        ):
            continue
        # `evals traffic` can leave a day waiting that has no partition.
        if keys := [str(day) for day in days if DAILY_PARTITIONS.has_partition_key(str(day))]:
            tags = dict(zip(_RANGE_TAGS, (keys[0], keys[-1]), strict=True))
            yield dg.RunRequest(job_name=job_name, tags=tags)


def _build_metadata(day: TrafficDayOutput) -> dict[str, float | int | str | None]:
    metadata: dict[str, float | int | str | None] = {
        "score": day.score,
        "expected": day.expected,
        "sampled": day.sampled,
        "records": day.records,
        "uncovered": day.uncovered,
        "alerts": " ".join(alert.reason for alert in day.alerts),
        "mix": day.mix.reason if day.mix else "",
    }
    return metadata | {f"score in {name}": each.score for name, each in day.segments.items()}
