"""Measures the noise of an unchanged system, from fresh or stored repeats."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, expm1, floor, fsum, hypot, log10, sqrt
from statistics import fmean, stdev

from eval_pipeline.analysis.comparison import deduplicate_by_answers, list_comparable_lanes
from eval_pipeline.analysis.eligibility import Use, filter_usable, select_pool
from eval_pipeline.analysis.metrics import (
    DrawTable,
    MetricData,
    load_metric_verdicts,
    load_pass_counts,
)
from eval_pipeline.engine.request import RunRequest, System
from eval_pipeline.errors import CouldNotMeasure
from eval_pipeline.stats.paired import Noise, measure_noise
from eval_pipeline.stats.pass_counts import NORMAL
from eval_pipeline.store.database import Store
from eval_pipeline.store.records import Run
from eval_pipeline.store.runs import find_runs
from eval_pipeline.suite.lanes import get_lane
from eval_pipeline.suite.loading import Suite
from eval_pipeline.suite.metrics import Metric

_MAX_RUNS_READ = 30
# A paired test at the 5% level finds a change of this many standard errors 80% of the time.
_DETECTABLE_Z = NORMAL.inv_cdf(0.975) + NORMAL.inv_cdf(0.8)
_BOUND_Z = NORMAL.inv_cdf(0.999)
# A few flaky cases give a variance with few degrees of freedom. Fewer would leave no useful bound.
_MIN_DEGREES_OF_FREEDOM = 4
_MIN_LATENCY_RUNS = 3


@dataclass(frozen=True, slots=True)
class MetricSpread:
    """The noise of `metric` in an unchanged system, in the metric's units."""

    metric: Metric
    mean: float
    # One run's standard deviation.
    spread: float
    # The smallest change that a comparison of two runs finds 80% of the time.
    smallest_change: float
    # A gate's `min`, or its `max` if lower is better, that about 1 run in 1,000 fails at most.
    # None if the metric has no direction, or a latency has too few runs.
    bound: float | None


@dataclass(frozen=True, slots=True)
class NoiseStudy:
    """The repeats, oldest first, and the noise that they show."""

    runs: list[Run]
    noise: Noise
    metrics: list[MetricSpread]


def run_repeats(launch: Callable[[RunRequest], Run], lane: str, times: int) -> list[Run]:
    """Return `times` fresh runs of `lane`, newest first. They feed no gate or baseline."""
    runs: list[Run] = []
    for _ in range(times):
        run = launch(RunRequest(lane, purpose="noise", cache=False, batch=False))
        if run.status != "complete":
            raise CouldNotMeasure(
                f"repeat {len(runs) + 1} of {times} is incomplete ({run.incomplete_reason}). "
                "Repeat the command, or read the finished repeats with --history"
            )
        runs.insert(0, run)
    return runs


def find_stored_repeats(store: Store, suite: Suite, system: System, lane: str) -> list[Run]:
    """Return the latest usable runs of `system` in `lane`, at any commit that left it unchanged."""
    runs = find_runs(
        store,
        suite=suite.name,
        system=system.fingerprint,
        instrument=suite.get_instrument(get_lane(lane)).fingerprint,
        lane=list_comparable_lanes(lane),
        purpose=("lane", "noise"),
        status="complete",
        limit=_MAX_RUNS_READ,
    )
    return deduplicate_by_answers(filter_usable(runs, Use.NOISE_STUDY))


def compute_noise_study(
    store: Store, runs: list[Run], draws_per_case: int, suite: Suite | None = None
) -> NoiseStudy:
    """Return the noise among `runs`, scaled to runs of `draws_per_case`.

    Runs whose model or named inputs differ from the newest's show a change and are left out.
    Without `suite`, only the score is measured.
    """
    pooled = select_pool(runs)[::-1]
    if len(pooled) * draws_per_case < 2:
        raise CouldNotMeasure(
            f"noise needs two fresh runs of one system on the same models; found {len(pooled)}. "
            "Run: evals noise SUITE --repeats 5"
        )
    loaded = [load_pass_counts(store, run.id) for run in pooled]
    noise = measure_noise([each for each, _ in loaded], loaded[-1][1], draws_per_case)
    metrics = _measure_metric_noise(store, suite, pooled, draws_per_case) if suite else []
    return NoiseStudy(pooled, noise, metrics)


def _measure_metric_noise(
    store: Store, suite: Suite, runs: Sequence[Run], draws_per_case: int
) -> list[MetricSpread]:
    """Return the noise of each metric but the score among `runs`, for runs of `draws_per_case`."""
    verdicts_by_run = [load_metric_verdicts(store, suite, run.id) for run in runs]
    parts = [MetricData.from_verdicts(verdicts) for verdicts in verdicts_by_run]
    data = MetricData.pool(parts)
    table = DrawTable([verdict for verdicts in verdicts_by_run for verdict in verdicts])
    results = []
    for metric in data.list_metrics(suite):
        mean = data.get_value(metric)
        if mean is None or metric.kind == "score":
            continue
        if metric.kind == "latency":
            values = [value for part in parts if (value := part.get_value(metric)) is not None]
            results.append(_measure_run_spread(metric, mean, values))
        else:
            results.append(_measure_case_spread(metric, mean, table, draws_per_case))
    return [result for result in results if result]


def _measure_run_spread(metric: Metric, mean: float, values: list[float]) -> MetricSpread | None:
    """Return the noise among whole runs' `values`: a machine's load moves all cases together."""
    if len(values) < 2:
        return None
    spread, bound = stdev(values), None
    if len(values) >= _MIN_LATENCY_RUNS:
        margin = _compute_critical_t(len(values) - 1) * spread * sqrt(1 + 1 / len(values))
        bound = _compute_bound(metric, fmean(values), margin)
    return MetricSpread(metric, mean, spread, _DETECTABLE_Z * sqrt(2) * spread, bound)


def _measure_case_spread(
    metric: Metric, mean: float, table: DrawTable, draws_per_case: int
) -> MetricSpread | None:
    """Return the noise that the variance within each case of `table` gives the metric."""
    cases = [draws for draws in table.get_values(metric).values() if len(draws) > 1]
    if not cases:
        return None
    variances = list(map(_compute_variance, cases))
    draw_count, total_variance = fmean(map(len, cases)), fsum(variances)
    spread = sqrt(total_variance / draws_per_case) / len(cases)
    # The most that one case can move the metric. It stands for failures that no repeat showed.
    if metric.is_classification:
        effect = table.matrix.compute_largest_effect(metric.kind, metric.subject)
    else:
        low, high = metric.scale or (min(map(min, cases)), max(map(max, cases)))
        effect = (high - low) / len(cases)
    # Satterthwaite's degrees of freedom: few if outliers dominate the variance.
    shares = [variance / total_variance for variance in variances if variance]
    degrees = (draw_count - 1) / (fsum(share**2 for share in shares) or 1)
    critical_t = _compute_critical_t(max(_MIN_DEGREES_OF_FREEDOM, degrees))
    observed = critical_t * spread * sqrt(1 + draws_per_case / draw_count)
    margin = hypot(observed, _BOUND_Z * effect / sqrt(draw_count)) + effect / 2 / draws_per_case
    smallest_change = _DETECTABLE_Z * sqrt(2) * hypot(spread, effect)
    if metric.scale:
        smallest_change = min(smallest_change, metric.scale[1] - metric.scale[0])
    return MetricSpread(metric, mean, spread, smallest_change, _compute_bound(metric, mean, margin))


def _compute_variance(draws: list[float]) -> float:
    if min(draws) == max(draws):
        return 0.0
    mean = fmean(draws)
    return fsum((value - mean) ** 2 for value in draws) / (len(draws) - 1)


def _compute_critical_t(degrees_of_freedom: float) -> float:
    """Return Wallace's upper bound on the quantile of Student's t that matches _BOUND_Z."""
    return sqrt(degrees_of_freedom * expm1(_BOUND_Z**2 / (degrees_of_freedom - 0.5)))


def _compute_bound(metric: Metric, mean: float, margin: float) -> float | None:
    """Return the value `margin` worse than `mean`, rounded outwards and within the scale."""
    if not metric.has_direction:
        return None
    bound = mean - margin if metric.higher_is_better else mean + margin
    if margin:
        digits = 1 - floor(log10(margin))
        round_outwards = floor if metric.higher_is_better else ceil
        bound = round(round_outwards(bound * 10.0**digits) / 10.0**digits, digits)
    return min(max(bound, metric.scale[0]), metric.scale[1]) if metric.scale else bound
