"""Executes the evaluation job in the calling process, for `evals run`, `poll` and the API."""

import os
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from unittest.mock import patch

import dagster as dg
from dagster._core.remote_origin import (
    RegisteredCodeLocationOrigin,
    RemoteJobOrigin,
    RemoteRepositoryOrigin,
)

from eval_pipeline.engine.attempt import PreparedRun
from eval_pipeline.engine.runner import EvaluationRunner
from eval_pipeline.errors import EvalsError
from eval_pipeline.git import Repository
from eval_pipeline.orchestration.assets import EVALUATION_ASSETS, EVALUATION_JOB
from eval_pipeline.orchestration.instance import (
    LOCATION_NAME,
    open_instance_for_command,
    translate_storage_errors,
)
from eval_pipeline.orchestration.resources import (
    REPOSITORY_VARIABLE,
    RESOURCE_KEY,
    EvaluationConfig,
    EvaluationResource,
    define_evaluation_resource,
)
from eval_pipeline.orchestration.run_requests import (
    Partition,
    build_logger_config,
    build_task_tags,
)
from eval_pipeline.scheduling.queue import list_due_tasks
from eval_pipeline.store.database import Store
from eval_pipeline.store.queue import Task, find_tasks
from eval_pipeline.store.records import Run

_JOB_ORIGIN = RemoteJobOrigin(
    RemoteRepositoryOrigin(RegisteredCodeLocationOrigin(LOCATION_NAME), "__repository__"),
    EVALUATION_JOB.name,
)


class _RecordingResource(EvaluationResource):
    """Its steps wait for `result`, which another thread measures and finalizes."""

    def __init__(self, runner: EvaluationRunner, prepared_run: PreparedRun, result: Future[Run]):
        super().__init__(EvaluationConfig.from_prepared_run(prepared_run))
        self.runner, self.prepared_run, self._result = runner, prepared_run, result

    def measure_run(self, *, rejudge: bool) -> Run:
        return self.finalize_run()

    def finalize_run(self) -> Run:
        self.run = self._result.result()
        return self.run


def record_run(runner: EvaluationRunner, prepared_run: PreparedRun, result: Future[Run]) -> None:
    """Execute the Dagster run of `prepared_run`, whose steps take their outcome from `result`."""
    system, suite_name = prepared_run.system, prepared_run.suite.name
    ref = None if system.dirty else system.sha
    partition = Partition(suite_name, prepared_run.plan.lane.name, ref)
    config = EvaluationConfig.from_prepared_run(prepared_run)
    resource = _RecordingResource(runner, prepared_run, result)
    with (
        translate_storage_errors(runner.store),
        open_instance_for_command(runner.repository.root, runner.store) as instance,
    ):
        try:
            _execute_job(instance, partition, config, resource=resource)
        except dg.Failure:
            if resource.run is None:
                raise


def execute_due_tasks(
    repository: Repository, store: Store, suites: Collection[str], lanes: Collection[str]
) -> Iterator[Task]:
    """Attempt each due task of `suites` and `lanes` once, in order, and yield its new state."""
    os.environ[REPOSITORY_VARIABLE] = str(repository.root)
    attempted_keys: set[str] = set()
    with open_instance_for_command(repository.root, store) as instance:
        while due_tasks := [
            task
            for task in list_due_tasks(store, suites, lanes, datetime.now(UTC))
            if task.key not in attempted_keys
        ]:
            task = due_tasks[0]
            attempted_keys.add(task.key)
            # The task's row records a failure.
            with suppress(dg.Failure, EvalsError):
                partition, tags = Partition.from_task(task), build_task_tags(task)
                _execute_job(instance, partition, EvaluationConfig(), tags=tags)
            yield from find_tasks(store, key=[task.key])


def _execute_job(
    instance: dg.DagsterInstance,
    partition: Partition,
    config: EvaluationConfig,
    *,
    resource: EvaluationResource | None = None,
    tags: Mapping[str, str] | None = None,
) -> None:
    resources = {RESOURCE_KEY: define_evaluation_resource(resource)}
    definitions = dg.Definitions(EVALUATION_ASSETS, jobs=[EVALUATION_JOB], resources=resources)
    resource_config = {RESOURCE_KEY: {"config": config.model_dump(exclude_defaults=True)}}
    partition.register(instance)
    try:
        with _record_job_origin(instance):
            definitions.resolve_job_def(EVALUATION_JOB.name).execute_in_process(
                run_config=build_logger_config("CRITICAL") | {"resources": resource_config},
                instance=instance,
                partition_key=partition.key,
                tags=tags,
            )
    except dg.DagsterExecutionInterruptedError:
        raise KeyboardInterrupt from None


@contextmanager
def _record_job_origin(instance: dg.DagsterInstance) -> Iterator[None]:
    """The UI re-executes only runs with an origin, and `execute_in_process` has no such option."""
    create_run = partial(instance.create_run_for_job, remote_job_origin=_JOB_ORIGIN)
    with patch.object(instance, "create_run_for_job", create_run):
        yield
