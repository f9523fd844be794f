"""Selects the cases of the smoke and tripwire lanes from the history of merge runs."""

import sys
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice
from pathlib import PurePosixPath

import yaml

from eval_pipeline.analysis.baselines import Mainline, iter_merge_runs
from eval_pipeline.analysis.case_sets import CaseSet, select_distinct_runs
from eval_pipeline.analysis.metrics import load_pass_counts
from eval_pipeline.errors import CouldNotMeasure, InvalidInputError
from eval_pipeline.git import Repository
from eval_pipeline.stats.pass_counts import NO_DRAWS, Interval, PassCount, pool_pass_counts
from eval_pipeline.stats.selection import compute_held_out_catch_rate, select_smoke, select_tripwire
from eval_pipeline.store.database import Store
from eval_pipeline.store.events import SMOKE_CASES, read_state, save_state
from eval_pipeline.store.records import Run
from eval_pipeline.suite.files import replace_atomically
from eval_pipeline.suite.lanes import SMOKE_LANE, TRIPWIRE_LANE
from eval_pipeline.suite.loading import Suite
from eval_pipeline.suite.selection import TRIPWIRE_FILE, select_cases

_DROP_KINDS = ("drop", "anchor", "segment")
_REGRESSION_KINDS = (*_DROP_KINDS, "invariant", "hazard")
_UNHEALTHY_KINDS = (*_DROP_KINDS, "unconfirmed")
_MAX_REGRESSION_AGE = timedelta(days=365)
RUNS_POOLED = 20

_HEADING = "# The tripwire's cases by segment, from `evals select-tripwire`. Edit it as you like.\n"
_MIN_DRAWS = 4
_MIN_PASS_RATE = 0.75


@dataclass(frozen=True)
class CaseHistory:
    """What the watched branch's merge runs show about each case."""

    # The latest runs that were in no drop, pooled, and their number.
    healthy: dict[str, PassCount]
    healthy_runs: int
    # For each confirmed regression, those of today's cases that it broke.
    regressions: list[set[str]]


@dataclass(frozen=True)
class SmokeChoice:
    """The smoke lane's new cases, and their held-out catch rate."""

    cases: list[str]
    # Those that were not in the lane before.
    added: list[str]
    # With none, the cases are stratified and there is no catch rate.
    regressions: int
    # Regressions that were caught in cross-validation.
    caught: int | None = None
    catch_rate: float | None = None
    interval: Interval | None = None

    def format_lines(self) -> list[str]:
        """Return the selection's summary as text."""
        summary = f"The smoke lane has {len(self.cases)} cases, {len(self.added)} of them new"
        if self.interval is None:
            return [
                f"{summary}. They are a sample of each segment: main has had no confirmed "
                "regression yet."
            ]
        return [
            f"{summary}, chosen from {self.regressions} confirmed regressions.",
            f"{self.caught} of {self.regressions} were caught in cross-validation: "
            f"{self.catch_rate:.0f}% (95% interval {self.interval.low:.0f} to "
            f"{self.interval.high:.0f}).",
        ]


@dataclass(frozen=True)
class TripwireChoice:
    """The cases written to tripwire.yaml, by segment."""

    path: str
    segments: dict[str, list[str]]
    runs: int
    # Chosen cases that pass three times in four or more, but not always.
    only_just: int
    # Segments that had to take cases which often fail, or were never measured.
    weak_segments: list[str]

    def format_lines(self) -> list[str]:
        """Return the selection's summary as text."""
        cases = sum(map(len, self.segments.values()))
        lines = [
            f"Wrote {self.path}: {cases} cases in {len(self.segments)} segments, from {self.runs} "
            f"merge runs. {self.only_just} of them pass usually but not always. Review it, "
            "and commit it."
        ]
        if self.runs < _MIN_DRAWS and not self.only_just:
            lines.append(f"Selection needs {_MIN_DRAWS} draws of a case to estimate its pass rate.")
        if self.weak_segments:
            lines.append(f"Too few cases are known to pass in: {', '.join(self.weak_segments)}")
        return lines


def read_case_history(
    suite: Suite, store: Store, repository: Repository, now: datetime
) -> CaseHistory:
    """Return the pass counts of `suite`, and its regressions in the year before `now`."""
    runs = list(iter_merge_runs(store, suite.name, Mainline(repository, suite).shas, None))
    case_ids = {ref.id for ref in suite.dataset.refs}
    # By commit, so that measuring one twice does not count its regression twice.
    broken: dict[str, set[str]] = {}
    for run in runs:
        for alert in run.alerts or () if now - run.started_at <= _MAX_REGRESSION_AGE else ():
            if alert["kind"] in _REGRESSION_KINDS and alert["new"]:
                broken.setdefault(run.sha, set()).update(case_ids.intersection(alert["cases"]))
    healthy_runs = [
        run for run in runs if not any(a["kind"] in _UNHEALTHY_KINDS for a in run.alerts or ())
    ]
    regressions = [ids for ids in broken.values() if ids]
    cases = CaseSet.from_suite(store, suite)
    distinct_runs = select_distinct_runs(healthy_runs, cases.instrument)
    if latest := list(islice(filter(cases.is_comparable, distinct_runs), RUNS_POOLED)):
        counts = pool_pass_counts(cases.load_counts(run)[0] for run in latest)
        return CaseHistory(counts, len(latest), regressions)
    # Until the current checks and judge have a run, use the runs of earlier ones.
    latest = distinct_runs[:RUNS_POOLED]
    return CaseHistory(pool_runs(store, latest), len(latest), regressions)


def pool_runs(store: Store, runs: list[Run]) -> dict[str, PassCount]:
    """Return the pass counts of `runs`, summed by case."""
    return pool_pass_counts(load_pass_counts(store, run.id)[0] for run in runs)


def choose_smoke(suite: Suite, store: Store, repository: Repository, now: datetime) -> SmokeChoice:
    """Select, store and return the smoke cases of `suite`. The lane's next run uses them."""
    lane = SMOKE_LANE
    assert lane.size
    history = read_case_history(suite, store, repository, now)
    previous_ids = {
        r.id for r in select_cases(suite, lane, read_state(store, suite.name, SMOKE_CASES))
    }
    segments = {ref.id: ref.segment for ref in suite.dataset.refs}
    selection_inputs = list(segments), history.healthy, history.regressions, segments, lane.size
    if history.regressions or history.healthy:
        cases = select_smoke(*selection_inputs)
    else:
        cases = [ref.id for ref in select_cases(suite, lane)]
    save_state(store, suite.name, SMOKE_CASES, cases)
    added = [case for case in cases if case not in previous_ids]
    if not history.regressions:
        return SmokeChoice(cases, added, 0)
    caught, regressions, interval = compute_held_out_catch_rate(*selection_inputs)
    return SmokeChoice(cases, added, regressions, caught, 100 * caught / regressions, interval)


def choose_tripwire(
    suite: Suite, store: Store, repository: Repository, now: datetime, *, replace: bool = False
) -> TripwireChoice:
    """Select and return the tripwire cases of `suite`, and write them to tripwire.yaml.

    An existing file is overwritten only with `replace`.
    """
    path, size = suite.path.with_name(TRIPWIRE_FILE), TRIPWIRE_LANE.per_segment
    assert size
    label = str(PurePosixPath(suite.relative_path).with_name(TRIPWIRE_FILE))
    if path.exists() and not replace:
        raise InvalidInputError(
            f"{label} is frozen, and may have been edited. To overwrite it, add --replace"
        )
    history = read_case_history(suite, store, repository, now)
    if not history.healthy_runs:
        raise CouldNotMeasure(
            "the watched branch has no complete merge run outside a drop to select from. "
            f"Run: evals run {suite.relative_path}"
        )
    segments = {ref.id: ref.segment for ref in suite.dataset.refs}
    chosen = select_tripwire(history.healthy, segments, history.regressions, size)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(_format_tripwire_file(chosen, history), encoding="utf-8")
    rates = {case: count.rate for case, count in history.healthy.items()}
    return TripwireChoice(
        path=label,
        segments=chosen,
        runs=history.healthy_runs,
        only_just=sum(
            _MIN_PASS_RATE <= rates.get(c, 0) < 1 for ids in chosen.values() for c in ids
        ),
        weak_segments=[
            name
            for name, ids in chosen.items()
            if any(rates.get(c, 0) < _MIN_PASS_RATE for c in ids)
        ],
    )


def _format_tripwire_file(chosen: dict[str, list[str]], history: CaseHistory) -> str:
    lines = []
    for segment, cases in chosen.items():
        lines.append(f"{_quote_yaml(segment)}:\n")
        for case in sorted(cases):
            passes, draws = history.healthy.get(case, NO_DRAWS)
            lines.append(f"  - {_quote_yaml(case)}  # passed {passes} of {draws}\n")
    return _HEADING + "".join(lines)


def _quote_yaml(name: str) -> str:
    return yaml.safe_dump(name, default_style='"', allow_unicode=True, width=sys.maxsize).strip()
