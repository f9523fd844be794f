"""The assets frozen_dataset, generations, verdicts and score, and the job that runs them.

The command line, the Python API and the sensors all launch this job. Its assets call
`EvaluationResource` and attach metadata for the UI.
"""

from collections.abc import Iterator

import dagster as dg

from eval_pipeline.orchestration import run_events
from eval_pipeline.orchestration.resources import EvaluationResource
from eval_pipeline.orchestration.run_requests import EVALUATION_PARTITIONS, GATE_TAG, PARTITION_HELP
from eval_pipeline.reporting.report import build_run_report
from eval_pipeline.store.costs import sum_spend_by_role

# Without a limit, the run of a killed command would stay STARTED indefinitely.
MAX_RUN_DURATION_S = 6 * 3600
_GROUP_NAME = "evaluation"


@dg.asset(name="frozen_dataset", partitions_def=EVALUATION_PARTITIONS, group_name=_GROUP_NAME)
def freeze_dataset(
    context: dg.AssetExecutionContext, evaluations: dg.ResourceParam[EvaluationResource]
) -> dg.MaterializeResult[None]:
    """The lane's cases, checked against the suite's lock."""
    with evaluations.enter_step(context):
        suite, plan = evaluations.prepared_run.suite, evaluations.prepared_run.plan
    fingerprint = suite.get_instrument(plan.lane).fingerprint
    metadata: dict[str, str | int] = {
        "suite_version": suite.spec.version,
        "instrument": fingerprint,
        "cases": len(plan.refs),
        "segments": len({ref.segment for ref in plan.refs}),
    }
    return dg.MaterializeResult(metadata=metadata, data_version=dg.DataVersion(fingerprint))


@dg.multi_asset(
    specs=[
        dg.AssetSpec(
            "generations",
            deps=[freeze_dataset],
            description="The system's answers.",
            skippable=True,
        ),
        dg.AssetSpec(
            "verdicts",
            deps=["generations"],
            description="Checks and the judge's verdicts. Alone, it rejudges the stored answers.",
            skippable=True,
        ),
    ],
    partitions_def=EVALUATION_PARTITIONS,
    group_name=_GROUP_NAME,
    can_subset=True,
)
def answer_and_judge(
    context: dg.AssetExecutionContext, evaluations: dg.ResourceParam[EvaluationResource]
) -> Iterator[dg.MaterializeResult[None]]:
    """One step, so that each answer is judged as soon as it is generated."""
    selected_assets = {key.to_user_string() for key in context.selected_asset_keys}
    with evaluations.enter_step(context):
        run = evaluations.measure_run(rejudge="generations" not in selected_assets)
    if run.status == "waiting":
        context.log.info(f"{run.id} waits for its batches; a later run collects them")
        return
    spend_by_role = sum_spend_by_role(evaluations.runner.store, [run.id])
    for asset, role in (("generations", "generation"), ("verdicts", "judge")):
        if asset in selected_assets:
            metadata: dict[str, str | float | None] = {"run_id": run.id}
            metadata["models"] = ", ".join(run.models.get(role, []))
            if spend := spend_by_role.get(role):
                metadata |= {"calls": spend.calls, "cost_usd": spend.known_usd}
            yield dg.MaterializeResult(asset_key=asset, metadata=metadata)


@dg.multi_asset(
    name="score",
    specs=[
        dg.AssetSpec(
            "score",
            deps=["verdicts"],
            description=f"The score, from 0 to 100. Its plots are under `scores`. {PARTITION_HELP}",
            skippable=True,
        )
    ],
    check_specs=run_events.build_check_specs("score"),
    partitions_def=EVALUATION_PARTITIONS,
    group_name=_GROUP_NAME,
    can_subset=True,
)
def finalize_score(
    context: dg.AssetExecutionContext, evaluations: dg.ResourceParam[EvaluationResource]
) -> Iterator[dg.MaterializeResult[None] | dg.AssetCheckResult]:
    """Scores the partition. An incomplete run fails here. The checks alone call no model."""
    is_selected = bool(context.selected_asset_keys)
    with evaluations.enter_step(context):
        run = evaluations.finalize_run() if is_selected else evaluations.get_latest_run()
    if run.status == "waiting":
        context.log.info(f"{run.id} waits for its batches; a later run collects them")
        return
    runner = evaluations.runner
    report = build_run_report(runner.store, runner.repository, runner.suite, run)
    gate = run_events.decide_gate(runner, run, report)
    metadata = run_events.build_score_metadata(runner, run, report, gate)
    if is_selected and run.status == "complete":
        yield dg.MaterializeResult(asset_key="score", metadata=metadata)
        run_events.extend_score_series(context.instance, runner, run.lane)
    selected_checks = {key.name for key in context.selected_asset_check_keys}
    for result in run_events.iter_check_results(runner, run, gate):
        if result.check_name in selected_checks:
            yield result
    context.instance.add_run_tags(context.run.run_id, {GATE_TAG: gate.decision})
    if is_selected and run.status != "complete":
        raise dg.Failure(f"{run.id} is incomplete: {run.incomplete_reason}", metadata=metadata)


EVALUATION_ASSETS = [freeze_dataset, answer_and_judge, finalize_score]
EVALUATION_JOB = dg.define_asset_job(
    "evaluate",
    selection=EVALUATION_ASSETS,
    description=f"Scores one commit with one suite, in one lane. {PARTITION_HELP}",
    # The steps share one checkout, and a process for each would add seconds.
    executor_def=dg.in_process_executor,
    run_tags={"dagster/max_runtime": MAX_RUN_DURATION_S},
)
