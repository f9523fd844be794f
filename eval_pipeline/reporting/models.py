"""The output models: the keys of `--json` and the attributes of the Python API's results.

They are a public interface, so each field is declared here and none has a default: renaming an
internal attribute fails validation and cannot silently change or empty a key. The gate imports
this module, so it must not import the renderers or the engine.
"""

from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

from eval_pipeline.answer import CheckRole, Json, Outcome

type ChangeVerdictName = Literal["improved", "regressed", "no_evidence", "unconfirmed"]


class OutputModel(BaseModel):
    """A public result: its fields are the keys of `--json` and the attributes in the Python API.

    `model_validate(value)` copies the declared attributes of an internal object, recursively.
    """

    model_config = ConfigDict(frozen=True, from_attributes=True, extra="forbid", defer_build=True)


class RunSummaryOutput(OutputModel):
    """The statistics of a run. All are None for a run that has no summary yet."""

    score: float | None
    gate_score: float | None
    cases: int | None
    unmeasured: int | None
    draws: int | None
    unmeasured_draws: int | None
    error_draws: int | None
    segments: dict[str, float | None]
    segment_cases: dict[str, int] | None
    checks: dict[str, float] | None
    guards: dict[str, dict[str, list[str]]] | None
    unguarded: list[str] | None
    unmeasured_causes: dict[str, int] | None
    error_causes: dict[str, int] | None
    cost_usd: float | None
    latency_p50_s: float | None
    latency_p95_s: float | None
    duration_s: float | None
    throttled_s: float | None
    retries: int | None
    rate_limited: int | None
    rate_limits: dict[str, dict[str, float]] | None
    stop_reason: str | None
    over_month_cap: bool | None


class RunAttributesOutput(OutputModel):
    """What a run measured, and under which conditions."""

    suite: str
    sha: str
    lane: str
    suite_version: int
    instrument: str
    models: dict[str, list[str]]
    inputs: dict[str, str]
    notices: list[str]
    dirty: bool
    cached: bool
    partial: bool
    unverified: str | None


class IntervalOutput(NamedTuple):
    """A confidence interval, in its metric's unit; a pair in JSON."""

    low: float
    high: float


class ConfusionCellOutput(OutputModel):
    """The cases with one expected and one predicted label. None is no known label."""

    expected: str
    predicted: str | None
    cases: float


class RunMetricsOutput(OutputModel):
    """A run's metrics and their 95% intervals, by name. All are empty for an incomplete run."""

    metrics: dict[str, float]
    metric_intervals: dict[str, IntervalOutput]
    confusion_matrix: list[ConfusionCellOutput]


class RunOutput(RunMetricsOutput, RunSummaryOutput, RunAttributesOutput):
    """`evals run --json`. The costs include the run's redraws; an incomplete run has no `score`."""

    run_id: str
    status: Literal["complete", "incomplete"]
    waiting_for_batches: bool
    # For an incomplete run this is not the commit's score.
    measured_cases_score: float | None
    possible_cost_usd: float
    application_uncounted: bool
    # As stored, so their keys change only with a migration.
    alerts: list[Json]


class ReportOutput(RunOutput):
    """`evals report --json`: the run, and the files that were written."""

    files: list[Path]


class RunResultOutput(RunMetricsOutput, RunAttributesOutput):
    """The result of `run` and `assert_gates` in the Python API."""

    id: str
    status: str
    started_at: datetime
    finished_at: datetime | None
    score: float | None
    summary: RunSummaryOutput
    alerts: list[Json] | None


class RunRowOutput(OutputModel):
    """One run in `evals history --json` and in the DataFrame that `history` returns."""

    run_id: str
    started_at: datetime
    sha: str
    lane: str
    purpose: str
    status: str
    suite_version: int
    instrument: str
    score: float | None
    cases: int | None
    unmeasured: int | None
    error_draws: int | None
    cost_usd: float | None
    duration_s: float | None
    latency_p95_s: float | None
    metrics: dict[str, float]
    dirty: bool
    partial: bool
    cached: bool
    void: bool
    # The reason of each alert.
    alerts: list[str]


class HistoryOutput(OutputModel):
    """`evals history --json`. `total` counts the matching runs, including those past `--limit`."""

    suite: str
    runs: list[RunRowOutput]
    total: int


class ExportOutput(OutputModel):
    """`evals export --json`: the file, and the ids of the runs in it."""

    file: Path
    runs: list[str]


class MetricOutput(OutputModel):
    """A gated metric with its bounds. `passed` is None if the value is unknown."""

    metric: str
    segment: str | None
    min: float | None
    max: float | None
    value: float | None
    previous: float | None
    passed: bool | None
    name: str = Field(exclude=True)


class OverrideOutput(OutputModel):
    """The override that let a commit pass the gate."""

    suite: str
    sha: str
    who: str
    why: str
    created_at: datetime
    until: datetime


class GateOutput(OutputModel):
    """`evals gate --json`, and the result of `check_gate`."""

    sha: str
    decision: Literal["pass", "block", "no_score"]
    score: float | None
    reasons: list[str]
    metrics: list[MetricOutput]
    runs: list[str]
    override: OverrideOutput | None
    interval: IntervalOutput | None
    notes: list[str]
    exit_status: int = Field(exclude=True)


class ChangeOutput(OutputModel):
    """A paired change in points, with the ids of the cases that broke and were fixed."""

    cases: int
    base: float
    head: float
    delta: float
    interval: IntervalOutput
    verdict: ChangeVerdictName
    detectable_drop: float
    broke: tuple[str, ...]
    fixed: tuple[str, ...]


class MetricChangeOutput(OutputModel):
    """A metric's paired change. `interval` is None if too few cases bound a percentile."""

    base: float
    head: float
    delta: float
    interval: IntervalOutput | None
    verdict: Literal["improved", "regressed", "changed", "no_evidence"]
    cases: int
    # None for an application's number that the suite does not declare.
    higher_is_better: bool | None


class ComparisonResultOutput(OutputModel):
    """The result of `compare` in the Python API."""

    overall: ChangeOutput
    segments: dict[str, ChangeOutput]
    metric_changes: dict[str, MetricChangeOutput]
    regressed_metrics: list[str]
    regressed_segments: list[str]
    unpaired: int
    detectable_drop: float
    redraws: int


class ChangeCountsOutput(OutputModel):
    """A paired change in points, with the counts of cases that broke and were fixed."""

    delta: float
    interval: IntervalOutput
    verdict: ChangeVerdictName
    detectable_drop: float
    broke: int
    fixed: int
    cases: int


class ComparisonSideOutput(OutputModel):
    """The base or head of a comparison, with the ids of its pooled runs."""

    sha: str
    lane: str
    score: float | None
    runs: list[str]


class ComparisonOutput(ChangeCountsOutput):
    """`evals compare --json`. The inherited fields describe the total."""

    segments: dict[str, ChangeCountsOutput]
    metric_changes: dict[str, MetricChangeOutput]
    regressed_metrics: list[str]
    regressed_segments: list[str]
    broke_cases: list[str]
    fixed_cases: list[str]
    # On both sides together; 0 without --confirm.
    redraws: int
    unpaired: int
    # True if the datasets differ. The lists are empty if a side ran only a sample of its dataset.
    common_cases_only: bool
    added_cases: list[str]
    removed_cases: list[str]
    edited_cases: list[str]
    instrument: str
    base: ComparisonSideOutput
    head: ComparisonSideOutput


class PassCountOutput(OutputModel):
    """How many of a case's measured draws passed."""

    passes: int
    draws: int


class MetricNoiseOutput(OutputModel):
    """One metric's noise, in its own units. `min` or `max` is a gate's suggested bound."""

    mean: float
    spread: float
    smallest_change: float
    min: float | None
    max: float | None


class NoiseOutput(OutputModel):
    """`evals noise --json`. Statistics are in points, except `flip_rate` and `metrics`."""

    cases: int
    mean: float
    scores: list[float]
    spread: float
    flip_rate: float
    flaky: dict[str, PassCountOutput]
    smallest_drop: float
    floor: float
    segment_floors: dict[str, float]
    metrics: dict[str, MetricNoiseOutput]
    runs: list[str]


class UsageOutput(OutputModel):
    """The tokens and billed tool calls of one answer."""

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    cache_write_1h_tokens: int
    web_searches: int
    file_searches: int
    reported_usd: float


class ToolCallOutput(OutputModel):
    """A tool call that the system made."""

    name: str
    arguments: Any
    result: Any


class PassageOutput(OutputModel):
    """A passage that the system retrieved."""

    id: str | None
    text: str


class AnswerOutput(OutputModel):
    """What the system answered in one draw."""

    output: str
    tool_calls: list[ToolCallOutput]
    retrieved: list[PassageOutput] | None
    transcript: list[Json]
    usage: UsageOutput | None
    model: str | None
    truncated: bool
    latency_s: float | None
    cost_usd: float | None
    redacted: bool
    reasoning: str | None
    blocked: bool
    scores: dict[str, float | str] | None


class CheckResultOutput(OutputModel):
    """The result of one check or judge criterion. `value` is its number, if it has one.

    `passed` is None if it was not measured, or if `role` is "report".
    """

    name: str
    passed: bool | None
    reason: str
    role: CheckRole
    judged: bool
    value: float | None


class VerdictOutput(OutputModel):
    """The outcome of one draw of a case."""

    case_id: str
    draw: int
    case_digest: str
    segment: str
    outcome: Outcome
    checks: list[CheckResultOutput]
    cause: str | None
    latency_s: float | None
    cost_usd: float | None
    judge_reply: str | None


class DrawOutput(VerdictOutput):
    """A verdict with its answer, which is None if there was none or it was pruned."""

    answer: AnswerOutput | None


class CaseOutput(OutputModel):
    """`evals show --json`: the stored case, the first request for it, and its draws."""

    run_id: str
    sha: str
    case: Json
    request: Json
    draws: list[DrawOutput]


class SparseOutputModel(OutputModel):
    """An output model with conditional keys: a field that was not set is left out of the JSON."""

    @model_serializer(mode="wrap")
    def _omit_unset_fields(self, serialize: SerializerFunctionWrapHandler) -> Json:
        return {
            key: value for key, value in serialize(self).items() if key in self.model_fields_set
        }


class SmokeSelectionOutput(OutputModel):
    """`evals select-smoke --json`. The last three fields are None with no regression."""

    cases: list[str]
    added: list[str]
    regressions: int
    caught: int | None
    catch_rate: float | None
    interval: tuple[float, float] | None


class TripwireSelectionOutput(OutputModel):
    """`evals select-tripwire --json`."""

    path: str
    segments: dict[str, list[str]]
    runs: int
    only_just: int
    weak_segments: list[str]


class ScoreGapOutput(OutputModel):
    """The scores of the frozen and the large set, and the interval of their difference."""

    weekly_run: str
    frozen: float
    large: float
    interval: tuple[float, float]


class SegmentShareOutput(OutputModel):
    """One segment's share of the cases and of the traffic, in percent."""

    suite: float
    traffic: float
    off: bool


class SegmentMixOutput(OutputModel):
    """The suite's segments compared with a sample of traffic."""

    requests: int
    unlabelled: int
    segments: dict[str, SegmentShareOutput]


class HealthOutput(OutputModel):
    """`evals health --json`."""

    cases: int
    gap: ScoreGapOutput | None
    mix: SegmentMixOutput | None
    uncovered: list[str]
    runs: int
    always_pass: list[str]
    never_pass: list[str]
    duplicates: list[list[str]]
    days_since_curation: int | None
    warnings: list[str]
    unchecked: list[str]


class RegradeOutput(OutputModel):
    """`evals regrade --json`. `drifted` is None if `problem` prevented the measurement."""

    at: datetime
    problem: str | None
    rows: int
    agreement: float | None
    baseline: int
    shifts: list[str]
    models: list[str]
    baseline_models: list[str]
    drifted: bool | None
