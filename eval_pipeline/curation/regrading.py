"""Tests a judge for drift, by grading the same labelled answers again."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import datetime
from statistics import fmean

from eval_pipeline.answer import Json
from eval_pipeline.conversions import hash_content
from eval_pipeline.curation.calibration import REGRADE_LANE, calibrate_judge
from eval_pipeline.curation.stored_labels import load_suite_labels
from eval_pipeline.engine.judge_runner import (
    JudgeSetup,
)
from eval_pipeline.errors import CouldNotMeasure, EvalsError
from eval_pipeline.redaction import Redactor
from eval_pipeline.stats.agreement import (
    compute_rise_p_value,
)
from eval_pipeline.stats.estimators import ContingencyTable, compute_drop_p_value
from eval_pipeline.stats.pass_counts import PassCount, compute_score, pool_pass_counts
from eval_pipeline.store.database import Store
from eval_pipeline.store.events import read_state, save_state
from eval_pipeline.suite.instrument import BUILTIN_RUBRIC_PREFIX
from eval_pipeline.suite.loading import Suite

# A criterion's name to a row's key to its label or verdict.
VerdictsByCriterion = Mapping[str, Mapping[str, str]]

# The first regrades stay the baseline, since a moving one would absorb a slow drift.
_BASELINE_REGRADES = 8
_FALSE_ALARM_RATE = 0.01


@dataclass(frozen=True)
class RegradeResult:
    """The outcome of one regrade. `shifts` describes each significant change."""

    at: datetime
    # Why it could not be measured.
    problem: str | None = None
    rows: int = 0
    # Agreement with the labels, in points.
    agreement: float | None = None
    # The number of earlier regrades that it was tested against.
    baseline: int = 0
    shifts: list[str] = field(default_factory=list)
    models: list[str] = field(default_factory=list)
    baseline_models: list[str] = field(default_factory=list)

    @property
    def measured(self) -> bool:
        return self.problem is None

    @property
    def drifted(self) -> bool | None:
        """Whether any shift is significant; None if it was not measured."""
        return bool(self.shifts) if self.measured else None

    def format_lines(self) -> list[str]:
        """Return the result as text, for the terminal and for alerts."""
        if not self.measured:
            return [f"judge drift could not be measured: {self.problem}"]
        summary = f"it agrees with {self.agreement:.1f}% of {self.rows} labels"
        if not self.baseline:
            return [f"the first regrade of this judge and these labels is the baseline: {summary}"]
        reference = f"against {self.baseline} earlier regrade(s)"
        lines = [f"no evidence of judge drift {reference}: {summary}"]
        if self.drifted:
            lines = [
                f"the judge has drifted {reference}, on answers that did not change: {summary}"
            ]
        if self.models != self.baseline_models:
            current, previous = ", ".join(self.models), ", ".join(self.baseline_models)
            return [*lines, *self.shifts, f"the judge now resolves to {current}; it was {previous}"]
        return [*lines, *self.shifts]


def regrade_labels(
    suite: Suite, store: Store, now: datetime, *, new_baseline: bool = False
) -> RegradeResult | None:
    """Grade the labelled answers of `suite`, and return the drift test's result; None if none.

    A failure is returned in `problem`. `new_baseline` discards the earlier regrades.
    """
    try:
        if not (file := load_suite_labels(suite, store)):
            return None
        setup = JudgeSetup.from_suite(suite)
        (graded,) = calibrate_judge(suite, store, file, [setup], lane=REGRADE_LANE)
        if not graded.complete:
            raise CouldNotMeasure(graded.incomplete_reason)
    except EvalsError as error:
        return RegradeResult(now, Redactor()(str(error)))
    parts = suite.instrument.parts
    builtin_rubrics = [parts[label] for label in parts if label.startswith(BUILTIN_RUBRIC_PREFIX)]
    series = hash_content(
        [parts["judge settings"], parts[setup.rubric.label], file.digest, *builtin_rubrics]
    )
    labels: dict[str, dict[str, str]] = defaultdict(dict)
    verdicts: dict[str, dict[str, str]] = defaultdict(dict)
    for name in graded.criteria:
        for key, item in file.items.items():
            if name in item.labels and (verdict := graded.grades[key][0].verdicts.get(name)):
                labels[name][key], verdicts[name][key] = item.labels[name], verdict
    return record_regrade(
        store, suite.name, series, now, labels, verdicts, graded.models, new_baseline, file.scales
    )


def find_shifts(
    labels: VerdictsByCriterion,
    earlier: list[VerdictsByCriterion],
    current: VerdictsByCriterion,
    graded_names: Collection[str] = (),
) -> list[str]:
    """Return a description of each significant change from `earlier` to `current` verdicts.

    A stricter judge moves the score even if its agreement with `labels` holds, so both are tested.
    The verdicts of the criteria in `graded_names` are grades on a scale.
    """
    tests: list[tuple[str, float]] = []
    for name, verdicts in current.items():
        iter_tests = _iter_grade_drift_tests if name in graded_names else _iter_drift_tests
        tests += iter_tests(name, labels[name], [each.get(name, {}) for each in earlier], verdicts)
    return [text for text, p_value in tests if p_value < _FALSE_ALARM_RATE / len(tests)]


def record_regrade(
    store: Store,
    suite: str,
    series: str,
    now: datetime,
    labels: VerdictsByCriterion,
    verdicts: VerdictsByCriterion,
    models: list[str],
    new_baseline: bool,
    graded_names: Collection[str],
) -> RegradeResult:
    """Test `verdicts` against the stored baseline of `series`, extend it, and return the result.

    `series` is a hash of the judge's set-up and the labels. `graded_names` are on a scale.
    """
    state_name = f"regrade baseline {series[:16]}"
    baseline: list[Json] = [] if new_baseline else read_state(store, suite, state_name, [])
    first = next(iter(verdicts))
    result = RegradeResult(
        now,
        rows=len(verdicts[first]),
        agreement=100
        * fmean(labels[first][key] == verdict for key, verdict in verdicts[first].items()),
        baseline=len(baseline),
        shifts=find_shifts(labels, [each["verdicts"] for each in baseline], verdicts, graded_names),
        models=models,
        baseline_models=baseline[0]["models"] if baseline else models,
    )
    # Exclude another snapshot's regrades, which would absorb a drift too small to detect at once.
    if not result.drifted and models == result.baseline_models:
        save_state(store, suite, state_name, _extend_baseline(baseline, verdicts, models))
    return result


def _extend_baseline(
    baseline: list[Json], verdicts: VerdictsByCriterion, models: list[str]
) -> list[Json]:
    """Return `baseline` with each of `verdicts` in the first regrade that lacks its row.

    A row that was labelled after the baseline was full thus gets a baseline of its own.
    """
    extended = deepcopy(baseline)
    if len(extended) < _BASELINE_REGRADES:
        extended.append({"verdicts": {}, "models": models})
    for name, verdicts_by_key in verdicts.items():
        regrades = [each["verdicts"].setdefault(name, {}) for each in extended]
        for key, verdict in verdicts_by_key.items():
            if incomplete := [each for each in regrades if key not in each]:
                incomplete[0][key] = verdict
    return extended


def _iter_drift_tests(
    name: str, labels: Mapping[str, str], past: list[Mapping[str, str]], current: Mapping[str, str]
) -> Iterator[tuple[str, float]]:
    """Yield a description and a p-value for each way that the verdicts on `name` can shift."""
    keys = [key for key in current if any(key in each for each in past)]
    targets = {"agreed with the label": labels} | {
        f"said {verdict}": dict.fromkeys(keys, verdict)
        for verdict in sorted({verdict for each in past for verdict in each.values()})
    }
    for title, target in targets.items() if keys else ():
        *earlier, after = (
            {key: PassCount(int(each[key] == target[key]), 1) for key in keys if key in each}
            for each in (*past, current)
        )
        before = pool_pass_counts(earlier)
        yield (
            f"{name}: it {title} {compute_score(before):.1f}% of the time then, "
            f"and {compute_score(after):.1f}% now",
            compute_drop_p_value(ContingencyTable(before[key], after[key]) for key in after),
        )


def _iter_grade_drift_tests(
    name: str, labels: Mapping[str, str], past: list[Mapping[str, str]], current: Mapping[str, str]
) -> Iterator[tuple[str, float]]:
    """Yield a description and a p-value for a higher mean, a lower mean and a larger error."""
    grades_by_key = {
        key: [float(each[key]) for each in (*past, current) if key in each]
        for key in sorted(current)
        if any(key in each for each in past)
    }
    grades = list(grades_by_key.values())
    errors = [
        [abs(grade - float(labels[key])) for grade in row] for key, row in grades_by_key.items()
    ]
    tests = (("grade", grades, 1), ("grade", grades, -1), ("distance from the label", errors, 1))
    for title, rows, sign in tests if grades else ():
        before, after = fmean(fmean(row[:-1]) for row in rows), fmean(row[-1] for row in rows)
        yield (
            f"{name}: its mean {title} was {before:.2f} then, and is {after:.2f} now",
            compute_rise_p_value([sign * value for value in row] for row in rows),
        )
