"""The Dagster resource of the evaluation job, and its run config.

The partition key gives a run's suite, lane and commit; `EvaluationConfig` gives the rest.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

import dagster as dg
from pydantic import Field

from eval_pipeline.engine.attempt import PreparedRun, RunObserver
from eval_pipeline.engine.request import RunRequest
from eval_pipeline.engine.runner import EvaluationRunner
from eval_pipeline.errors import CouldNotMeasure, EvalsError, InvalidInputError
from eval_pipeline.git import Repository, find_root
from eval_pipeline.orchestration.run_events import describe_commit
from eval_pipeline.orchestration.run_requests import COMMIT_TAG, PARTITION_HELP, TASK_TAG, Partition
from eval_pipeline.redaction import Redactor
from eval_pipeline.scheduling.queue import TaskLease
from eval_pipeline.services import evaluation
from eval_pipeline.services.post_run import finalize_run
from eval_pipeline.services.workspace import Workspace
from eval_pipeline.settings import Settings
from eval_pipeline.store.queue import find_tasks
from eval_pipeline.store.records import Run

REPOSITORY_VARIABLE = "EVALS_REPOSITORY"
RESOURCE_KEY = "evaluations"


class EvaluationConfig(dg.Config):
    """The options of `evals run`, stored with the Dagster run so that re-execution keeps them."""

    suite_path: str | None = Field(default=None, description="A suite file in the working tree.")
    cases: list[str] = Field(default=[], description="Only these cases.")
    segments: list[str] = Field(default=[], description="Only these segments.")
    rejudge: str | None = Field(
        default=None, description="Score the answers of this run, or `latest`."
    )
    cache: bool | None = Field(default=None, description="Default: the lane's.")
    batch: bool | None = Field(default=None, description="Default: the lane's.")
    wait_for_batches: bool = True
    concurrency: int | None = Field(default=None, ge=1, description="Overrides limits.concurrency.")
    run_usd: float | None = Field(default=None, gt=0, description="Overrides limits.run_usd.")

    @classmethod
    def from_prepared_run(cls, prepared_run: PreparedRun) -> Self:
        """Return the config that reproduces `prepared_run`."""
        suite, request = prepared_run.suite, prepared_run.request
        return cls(
            suite_path=os.path.relpath(suite.path, suite.root),
            cases=list(request.cases),
            segments=list(request.segments),
            rejudge=request.rejudge,
            cache=request.cache,
            batch=request.batch,
            wait_for_batches=request.wait_for_batches,
            concurrency=suite.spec.limits.concurrency,
            run_usd=suite.spec.limits.run_usd,
        )

    def to_request(self, lane: str) -> RunRequest:
        """Return the engine's request for a run in `lane`."""
        return RunRequest(
            lane,
            cases=tuple(self.cases),
            segments=tuple(self.segments),
            rejudge=self.rejudge,
            cache=self.cache,
            batch=self.batch,
            wait_for_batches=self.wait_for_batches,
        )


class EvaluationResource:
    """The state that the steps of one Dagster run share: its runner, its task lease and its run."""

    runner: EvaluationRunner
    prepared_run: PreparedRun

    def __init__(self, config: EvaluationConfig) -> None:
        self.run: Run | None = None
        self._config = config
        self._lease: TaskLease | None = None
        self._exit_stack = ExitStack()

    @contextmanager
    def enter_step(self, context: dg.AssetExecutionContext) -> Iterator[None]:
        """Open the runner on first use, and fail the task if the step `context` raises.

        Opening inside a step, not at resource initialization, shows errors on the asset.
        """
        try:
            if not hasattr(self, "prepared_run"):
                self._open_runner(context)
            yield
        except Exception as error:
            # Dagster stores the message of each exception in the chain.
            Redactor().redact_exception(error)
            if self._lease:
                self._lease.fail(str(error) if isinstance(error, EvalsError) else repr(error))
            raise

    def measure_run(self, *, rejudge: bool) -> Run:
        """Return the measured run. With `rejudge`, stored answers are scored again."""
        runner, prepared_run = self.runner, self.prepared_run
        if self._lease:
            self.run = evaluation.measure_task(runner, prepared_run, self._lease, rejudge=rejudge)
        else:
            self.run = evaluation.measure_run(runner, prepared_run, rejudge=rejudge)
        return self.run

    def finalize_run(self) -> Run:
        """Return the partition's run with its alerts, measuring it unless a step has done so.

        That step may belong to an earlier Dagster run, which materialized only the verdicts.
        """
        run = self.run or evaluation.find_latest_measured_run(self.runner, self.prepared_run)
        if not self.run and not (run and run.status == "complete" and run.alerts is None):
            run = self.measure_run(rejudge=False)
        assert run
        if run.status == "waiting":
            return run
        self.run = finalize_run(self.runner, run)
        if self._lease:
            evaluation.record_task_outcome(self.runner, self.run, self._lease)
        return self.run

    def get_latest_run(self) -> Run:
        """Return the partition's latest measured run. Raises CouldNotMeasure if it has none."""
        if run := self.run or evaluation.find_latest_measured_run(self.runner, self.prepared_run):
            return run
        raise CouldNotMeasure("this partition has no run to check: materialize `score` first")

    def close(self) -> None:
        """Remove the checkouts, release the lease and close the store, if this opened them."""
        self._exit_stack.close()

    def _open_runner(self, context: dg.AssetExecutionContext) -> None:
        partition, config = _resolve_partition(context), self._config
        workspace = self._exit_stack.enter_context(Workspace(get_watched_repository().root))
        observer = RunObserver(notice=context.log.info)
        for task in find_tasks(workspace.store, key=[context.run.tags.get(TASK_TAG, "")]):
            # Tags can be copied to a run of another partition, which is then not the task's.
            if Partition.from_task(task) == partition:
                self._lease = TaskLease(workspace.store, task, context.run.run_id)
                self._exit_stack.callback(self._lease.release)
        if self._lease:
            opener = evaluation.open_task_run(workspace, self._lease, observer)
        else:
            opener = evaluation.open_manual_run(
                workspace,
                partition.suite,
                partition.ref,
                config.to_request(partition.lane),
                observer,
                suite_path=config.suite_path,
                use_watched_branch=partition.ref is not None and not is_development(),
                limits={"concurrency": config.concurrency, "run_usd": config.run_usd},
            )
        self.runner, self.prepared_run = self._exit_stack.enter_context(opener)
        system = self.prepared_run.system
        commit = describe_commit(self.runner.repository, None if system.dirty else system.sha)
        context.instance.add_run_tags(context.run.run_id, {COMMIT_TAG: commit})


def _resolve_partition(context: dg.AssetExecutionContext) -> Partition:
    """Return the partition of the step `context`.

    The UI's Execute button sends none. Its checks then apply to the latest `score`.
    """
    if context.has_partition_key:
        return Partition.parse(context.partition_key)
    if context.selected_asset_keys:
        raise InvalidInputError(f"this run has no partition. {PARTITION_HELP}")
    event = context.instance.get_latest_materialization_event(dg.AssetKey("score"))
    materialization = event.asset_materialization if event else None
    if not (materialization and materialization.partition):
        raise CouldNotMeasure("there is no run to check: materialize `score` first")
    partition = Partition.parse(materialization.partition)
    # A branch may have moved since it was scored.
    sha = materialization.metadata.get("sha")
    return partition._replace(ref=str(sha.value)) if partition.ref and sha else partition


def define_evaluation_resource(resource: EvaluationResource | None = None) -> dg.ResourceDefinition:
    """Return the definition that builds an `EvaluationResource` from the run config.

    An in-process caller passes the `resource` that it built from the same config instead.
    """

    @dg.resource(
        config_schema=EvaluationConfig.to_config_schema(),
        description="Opens the suite, the commit and the store of the run's partition.",
    )
    def provide_resource(context: dg.InitResourceContext) -> Iterator[EvaluationResource]:
        provided = resource or EvaluationResource(EvaluationConfig(**context.resource_config))
        try:
            yield provided
        finally:
            provided.close()

    return provide_resource


def get_watched_repository() -> Repository:
    """Return the repository at EVALS_REPOSITORY, by default that of the working directory."""
    return Repository(find_root(Path(Settings().repository or ".")))


def is_development() -> bool:
    """Return True under a bare `dagster dev`, which must not start runs unless asked to."""
    settings = Settings()
    return bool(settings.dagster_is_dev_cli) and not settings.repository
