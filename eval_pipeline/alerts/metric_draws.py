"""Reads the draws of runs into the matrices that the tests of metrics need."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from eval_pipeline.alerts.history import RunHistory
from eval_pipeline.analysis.metrics import DrawTable, load_metric_verdicts
from eval_pipeline.stats.metric_drops import (
    DrawMatrix,
    PairedSample,
)
from eval_pipeline.stats.metric_intervals import Cell, ConfusionMatrix
from eval_pipeline.store.database import Store
from eval_pipeline.store.records import Run
from eval_pipeline.suite.loading import Suite
from eval_pipeline.suite.metrics import Metric


class Baseline(NamedTuple):
    """The runs that a test compares with, nearest first."""

    runs: Sequence[Run]
    # The runs of an open drop are used whole: without the filters of `RunHistory.build_baseline`.
    is_filtered: bool = True


class DrawLoader:
    """Reads each run once, into matrices with a row for each of `case_ids`."""

    def __init__(
        self,
        store: Store,
        suite: Suite,
        history: RunHistory,
        case_ids: list[str],
        metrics: Iterable[Metric],
    ) -> None:
        self._store, self._suite, self._history, self.case_ids = store, suite, history, case_ids
        self._means = [metric for metric in metrics if not metric.is_classification]
        self._cell_indexes: dict[Cell, int] = {}
        # By run id and metric name. Under None, each draw's index in `_cell_indexes`.
        self._matrices: dict[str, dict[str | None, DrawMatrix]] = {}
        self._masks: dict[tuple[str, ...], list[list[bool]]] = {}
        self._references: dict[bytes, ConfusionMatrix] = {}

    def load_values(
        self, metric: Metric, baseline: Baseline, *groups: Sequence[Run]
    ) -> list[DrawMatrix]:
        """Return the draws of `metric` in `baseline` and in each of `groups`. Higher is better."""
        matrices = self._stack_runs(metric, baseline, groups)
        if not metric.is_classification:
            return [get_sign(metric) * matrix for matrix in matrices]
        # A reference of all the draws favours no group, so the draws stay exchangeable.
        pooled = np.hstack(matrices)
        if (key := pooled.tobytes()) not in self._references:
            self._references[key] = self._build_confusion_matrix(pooled)
        linearize = partial(self._references[key].linearize, metric.kind, metric.subject)
        values = np.array([*map(linearize, self._cell_indexes), np.nan])
        return [values[np.nan_to_num(matrix, nan=-1).astype(int)] for matrix in matrices]

    def compute_levels(
        self, metric: Metric, baseline: Baseline, runs: Sequence[Run]
    ) -> list[float]:
        """Return `metric` in `baseline` and in `runs`, over their common cases."""
        old, new = self._stack_runs(metric, baseline, [runs])
        sample = PairedSample(old, new)
        if not metric.is_classification:
            return [float(sample.old_means.mean()), float(sample.new_means.mean())]
        matrices = (self._build_confusion_matrix(cells[sample.rows]) for cells in (old, new))
        return [matrix.compute_value(metric.kind, metric.subject) or 0.0 for matrix in matrices]

    def _stack_runs(
        self, metric: Metric, baseline: Baseline, groups: Iterable[Sequence[Run]]
    ) -> list[DrawMatrix]:
        name = None if metric.is_classification else metric.name
        parts = [[self._read_run(run)[name] for run in runs] for runs in (baseline.runs, *groups)]
        if baseline.is_filtered:
            for index, mask in enumerate(self._load_masks(baseline.runs)):
                parts[0][index] = np.where(np.array(mask)[:, None], parts[0][index], np.nan)
        return [np.hstack([np.empty((len(self.case_ids), 0)), *matrices]) for matrices in parts]

    def _load_masks(self, runs: Sequence[Run]) -> list[list[bool]]:
        """Return, for each of `runs`, which rows count towards a baseline."""
        if (key := tuple(run.id for run in runs)) not in self._masks:
            included = reversed(self._history.build_baseline(runs))
            self._masks[key] = [[case in each for case in self.case_ids] for each in included]
        return self._masks[key]

    def _read_run(self, run: Run) -> dict[str | None, DrawMatrix]:
        if run.id not in self._matrices:
            verdicts = load_metric_verdicts(self._store, self._suite, run.id)
            table = DrawTable(self._history.cases.filter_verdicts(run, verdicts))
            indexes = self._cell_indexes
            values: dict[str | None, Mapping[str, Sequence[float]]] = {
                metric.name: table.get_values(metric) for metric in self._means
            }
            values[None] = {
                case_id: [indexes.setdefault(cell, len(indexes)) for cell in cells]
                for case_id, cells in table.cells.items()
            }
            self._matrices[run.id] = {name: self._pad_rows(rows) for name, rows in values.items()}
        return self._matrices[run.id]

    def _pad_rows(self, values: Mapping[str, Sequence[float]]) -> DrawMatrix:
        rows = [values.get(case_id, ()) for case_id in self.case_ids]
        width = max(map(len, rows), default=0)
        padded = [[*row, *[np.nan] * (width - len(row))] for row in rows]
        return np.array(padded, dtype=float).reshape(len(rows), width)

    def _build_confusion_matrix(self, indexes: DrawMatrix) -> ConfusionMatrix:
        """Return the matrix of the cell `indexes`, in which each case counts once."""
        is_measured = ~np.isnan(indexes)
        weights = is_measured / np.maximum(1, is_measured.sum(axis=1, keepdims=True))
        counts = np.bincount(indexes[is_measured].astype(int), weights[is_measured])
        cells = zip(self._cell_indexes, counts.tolist(), strict=False)
        return ConfusionMatrix({cell: count for cell, count in cells if count})


def get_sign(metric: Metric) -> int:
    """Return the factor that makes higher values of `metric` better."""
    return 1 if metric.higher_is_better else -1
