"""The Dagster definitions that `dagster dev` and `evals serve` load."""

import dagster as dg

from eval_pipeline.orchestration.assets import EVALUATION_ASSETS, EVALUATION_JOB
from eval_pipeline.orchestration.automation import (
    build_heartbeat_assets,
    build_schedules,
    build_sensors,
    filter_schedulable,
    monthly_smoke_selection,
)
from eval_pipeline.orchestration.resources import (
    RESOURCE_KEY,
    define_evaluation_resource,
    get_watched_repository,
)
from eval_pipeline.orchestration.run_events import build_series_assets
from eval_pipeline.orchestration.traffic import build_traffic_definitions
from eval_pipeline.scheduling.suite_discovery import discover_suites

suites = filter_schedulable(discover_suites(get_watched_repository()))

defs = dg.Definitions.merge(
    dg.Definitions(
        assets=[
            *EVALUATION_ASSETS,
            *build_heartbeat_assets(suites),
            *build_series_assets(suite.name for suite in suites),
        ],
        jobs=[EVALUATION_JOB],
        sensors=build_sensors(),
        schedules=[*build_schedules(suites), monthly_smoke_selection],
        resources={RESOURCE_KEY: define_evaluation_resource()},
        # The UI's Materialize button creates its own job, whose steps must also share one checkout.
        executor=dg.in_process_executor,
    ),
    build_traffic_definitions(suites),
)
