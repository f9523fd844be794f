"""Use cases that maintain a suite from its run history: case selection, health, judge and cost."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from eval_pipeline.analysis.preferences import Preferences, judge_preferences
from eval_pipeline.analysis.references import is_run_id
from eval_pipeline.budget.plan import CostPlan, build_cost_plan
from eval_pipeline.budget.usage_history import PlanOverrides
from eval_pipeline.curation.calibration import (
    Calibration,
    build_judge_variant,
    calibrate_judge,
    load_labels,
)
from eval_pipeline.curation.health import SuiteHealth, check_health
from eval_pipeline.curation.regrading import RegradeResult, regrade_labels
from eval_pipeline.curation.selection import (
    SmokeChoice,
    TripwireChoice,
    choose_smoke,
    choose_tripwire,
)
from eval_pipeline.curation.stored_labels import (
    append_stored_labels,
    load_suite_labels,
    read_stored_rows,
)
from eval_pipeline.engine.judge_runner import JudgeSetup
from eval_pipeline.judge.rubric import RubricJudge
from eval_pipeline.services.workspace import Workspace
from eval_pipeline.store.database import EmptyStoreError
from eval_pipeline.suite.loading import Suite
from eval_pipeline.traffic.grading import TrafficGrader


@dataclass(frozen=True, slots=True)
class JudgeVariant:
    """A second judge to calibrate: that of `suite`, with the other fields replaced where set."""

    suite: Suite
    model: str | None = None
    prompt: Path | None = None
    fields: str | None = None


def select_smoke_cases(workspace: Workspace, suite: Suite) -> SmokeChoice:
    """Select, store and return the cases of the smoke lane of `suite`."""
    return choose_smoke(suite, workspace.store, workspace.repository, datetime.now(UTC))


def select_tripwire_cases(workspace: Workspace, suite: Suite, *, replace: bool) -> TripwireChoice:
    """Write the tripwire file of `suite` and return its cases. Only `replace` overwrites one."""
    now = datetime.now(UTC)
    return choose_tripwire(suite, workspace.store, workspace.repository, now, replace=replace)


def check_suite_health(workspace: Workspace, suite: Suite, traffic: Path | None) -> SuiteHealth:
    """Return the health of `suite`. `traffic` replaces its `traffic_sample`."""
    return check_health(suite, workspace.store, workspace.repository, datetime.now(UTC), traffic)


def judge_answer_pairs(
    workspace: Workspace, suite: Suite, base: str, head: str, lane: str | None
) -> Preferences:
    """Return the judge's preferences between the stored answers of `base` and `head`.

    Each is a git reference or a run id. `lane` restricts the runs that a reference may select.
    """
    resolve = workspace.repository.resolve
    base, head = (ref if is_run_id(ref) else resolve(ref) for ref in (base, head))
    return judge_preferences(suite, workspace.store, base, head, lane)


def calibrate_judges(
    workspace: Workspace,
    suite: Suite,
    labels: Path | None = None,
    variant: JudgeVariant | None = None,
    repeats: int | None = None,
    notify: Callable[[str], None] = lambda _: None,
) -> list[Calibration]:
    """Return the calibration of the judge of `suite` on `labels`, then that of `variant`.

    `labels` defaults to `judge.labels` and the reviewed labels, and `repeats` to the number of
    judges. `notify` receives the size of the job before the first paid call.
    """
    setups = [JudgeSetup.from_suite(suite)]
    if variant:
        setups.append(
            build_judge_variant(variant.suite, variant.model, variant.prompt, variant.fields)
        )
    if labels and not labels.exists():
        labels = suite.resolve(str(labels))
    suite_labels = None if labels else load_suite_labels(suite, workspace.store)
    file, repeats = suite_labels or load_labels(suite, labels), repeats or len(setups)
    notify(
        f"grading {len(file.items):,} rows {repeats} time(s) with {len(setups)} judge "
        "configuration(s)"
    )
    return calibrate_judge(suite, workspace.store, file, setups, repeats)


def export_reviewed_labels(workspace: Workspace, suite: Suite, path: Path) -> int:
    """Append the reviewed labels of `suite` that the file at `path` lacks; return their number."""
    setup, rows = (
        JudgeSetup.from_suite(suite),
        read_stored_rows(workspace.read_only_store, suite.name),
    )
    return append_stored_labels(suite, RubricJudge(setup.settings, setup.rubric), path, rows)


def check_judge_drift(workspace: Workspace, suite: Suite, *, new_baseline: bool) -> RegradeResult:
    """Regrade the labelled answers of `suite`, and return the drift test's result.

    `new_baseline` discards the earlier regrades. An invalid file raises InvalidInputError here,
    whereas a scheduled regrade reports it in its result.
    """
    if not load_suite_labels(suite, workspace.store):
        load_labels(suite)
    result = regrade_labels(suite, workspace.store, datetime.now(UTC), new_baseline=new_baseline)
    assert result
    return result


def plan_costs(workspace: Workspace, suite: Suite, overrides: PlanOverrides) -> CostPlan:
    """Return the cost plan of `suite` with `overrides` applied. It creates no store."""
    store, regrade_calls = None, 0
    with suppress(EmptyStoreError):
        store = workspace.read_only_store
    if file := load_suite_labels(suite, store):
        regrade_calls = sum(len(item.answers) for item in file.items.values())
    judges_traffic = bool(suite.spec.traffic and TrafficGrader(suite).judge_settings)
    return build_cost_plan(
        suite, store, overrides, datetime.now(UTC), regrade_calls, judges_traffic
    )
