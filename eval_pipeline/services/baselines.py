"""Brings stored runs up to today's instrument: a lane's baseline, and a commit's own runs.

They are outdated after the instrument changes, or after the pipeline's scoring is corrected.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import islice

from eval_pipeline.alerts.history import MAX_BASELINE_RUNS
from eval_pipeline.analysis.baselines import Mainline, iter_merge_runs
from eval_pipeline.analysis.case_sets import CaseSet
from eval_pipeline.analysis.eligibility import Use, is_usable
from eval_pipeline.engine.attempt import PreparedRun
from eval_pipeline.engine.request import LATEST, RESCORING_OCCASION, RunRequest
from eval_pipeline.engine.runner import EvaluationRunner
from eval_pipeline.errors import CouldNotMeasure, InvalidInputError
from eval_pipeline.formatting import format_count
from eval_pipeline.services.post_run import finalize_run
from eval_pipeline.store.alerts import IncidentState, load_incident_state
from eval_pipeline.store.events import read_model_resolutions
from eval_pipeline.store.queue import mark_run_without_alerts
from eval_pipeline.store.records import Run, is_recent
from eval_pipeline.store.runs import find_runs
from eval_pipeline.suite.lanes import MERGE_LANE

_MAX_SEARCHED_RUNS = 200


def update_outdated_runs(runner: EvaluationRunner, prepared_run: PreparedRun) -> Run | None:
    """Extend the commit's runs from before a dataset edit with the cases that they lack.

    Every run that the gate would pool is updated, so that an edit cannot discard a bad one.
    Return the update that satisfies `prepared_run`, or None if it still needs a run of its own.
    """
    store, suite, request = runner.store, runner.suite, prepared_run.request
    lane, system = prepared_run.plan.lane, prepared_run.system
    is_full_run = request.purpose == "lane" and not prepared_run.plan.partial
    is_experiment = system.dirty or request.model or request.cache or request.replay_retrieval
    if not (lane.feeds_gate and is_full_run) or is_experiment:
        return None
    if request.rejudge not in (None, LATEST):
        return None
    runs = find_runs(store, suite=suite.name, sha=system.sha, system=system.fingerprint)
    result = None
    for outdated in CaseSet.from_suite(store, suite, lane).list_outdated_runs(runs):
        source = outdated.run
        if not _is_fresh(runner, source):
            continue
        runner.observer.notice(
            f"the dataset changed, so {source.id} is updated: it lacks "
            f"{format_count(outdated.missing_count, 'case')}, and its other verdicts are kept"
        )
        run = runner.run(replace(request, lane=source.lane, rejudge=source.id))
        if run.status != "complete":
            return run
        # The caller finalizes only the run that is returned.
        if superseded := result if run.lane == lane.name else run:
            finalize_run(runner, superseded)
        if run.lane == lane.name:
            result = run
    return result


def _is_fresh(runner: EvaluationRunner, run: Run) -> bool:
    """Return True if the answers of `run` are recent, with today's named inputs and models."""
    max_age = timedelta(days=runner.suite.spec.thresholds.max_score_age_days)
    resolutions = read_model_resolutions(runner.store, list(run.aliases.values()))
    return (
        is_recent(run.measured_at, datetime.now(UTC), max_age)
        and run.inputs == runner.suite.read_named_inputs()
        and not run.find_newer_resolution(resolutions)
    )


def measure_baseline(runner: EvaluationRunner) -> Run | None:
    """Return a run of the last good commit under the new instrument; None if none is needed."""
    store, suite = runner.store, runner.suite
    earlier = Mainline(runner.repository, suite).list_before(runner.system.sha)
    latest = next(iter_merge_runs(store, suite.name, earlier, None), None)
    if latest is None:
        return None
    earlier_runs = iter_merge_runs(store, suite.name, earlier, CaseSet.from_run(store, latest))
    # The nearest run that raised no alert, or else the nearest.
    good = next(
        (run for run in islice(earlier_runs, _MAX_SEARCHED_RUNS) if run.alerts == []), latest
    )
    since_good = earlier[: earlier.index(good.sha) + 1]
    if next(iter_merge_runs(store, suite.name, since_good, suite.instrument.fingerprint), None):
        return None
    runner.observer.notice(f"the instrument changed, so {good.sha[:7]} is measured first")
    with runner.with_commit(good.sha) as baseline_runner:
        try:
            run = baseline_runner.run(RunRequest(MERGE_LANE.name, rejudge=good.id))
        except InvalidInputError:  # Its answers were made with other named inputs.
            return baseline_runner.run(RunRequest(MERGE_LANE.name))
        return run if run.purpose == "lane" else baseline_runner.run(RunRequest(MERGE_LANE.name))


def rescore_baseline(runner: EvaluationRunner, prepared_run: PreparedRun) -> None:
    """Rescore the lane's recent good runs, and the last good run of each open condition.

    Only runs of the unchanged suite qualify. Raises InvalidInputError or CouldNotMeasure.
    """
    store, suite, lane = runner.store, runner.suite, prepared_run.plan.lane
    if not lane.alerts or prepared_run.plan.partial:
        return
    if prepared_run.request.rejudge and lane.baseline != "commits":
        # The rescored run would replace the one that the request names.
        return
    fingerprint = suite.get_instrument(lane).fingerprint
    incident_state = load_incident_state(store, suite.name)
    good_ids = [
        each.good_run for _, each in incident_state.iter_lane_conditions(lane.name) if each.good_run
    ]
    sources = {run.id: run for run in find_runs(store, id=good_ids) if is_usable(run, Use.BASELINE)}
    comparable = (
        run
        for run in islice(_list_earlier_runs(runner, prepared_run), _MAX_SEARCHED_RUNS)
        if run.instrument == fingerprint or suite.is_unchanged_since(run.instrument_parts, lane)
    )
    # `evals prune` keeps the answers of runs that are younger than this.
    since = datetime.now(UTC) - timedelta(days=suite.spec.thresholds.max_score_age_days)
    sources |= {run.id: run for run in _select_good_runs(comparable, incident_state, since)}
    for source in sorted(sources.values(), key=lambda run: run.started_at):
        if source.instrument == fingerprint:
            continue
        origin = source.answers_from or source.id
        rescored_runs = find_runs(
            store, suite=suite.name, instrument=fingerprint, answers_from=origin
        )
        is_unchanged = suite.is_unchanged_since(source.instrument_parts, lane)
        if is_unchanged and not any(run.status == "complete" for run in rescored_runs):
            _rescore_run(runner, source)


def _list_earlier_runs(runner: EvaluationRunner, prepared_run: PreparedRun) -> Iterator[Run]:
    """The eligible runs that could be the baseline under any instrument, nearest first."""
    store, suite, lane = runner.store, runner.suite, prepared_run.plan.lane
    mainline, sha = Mainline(runner.repository, suite), prepared_run.system.sha
    if lane.baseline == "commits":
        commits = (
            mainline.list_through(sha) if prepared_run.system.dirty else mainline.list_before(sha)
        )
        return iter_merge_runs(store, suite.name, commits, None)
    window = timedelta(days=suite.spec.thresholds.tripwire.window_days)
    since = datetime.now(UTC) - window if lane.baseline == "window" else None
    runs = find_runs(
        store,
        suite=suite.name,
        lane=lane.name,
        purpose="lane",
        since=since,
        limit=_MAX_SEARCHED_RUNS,
    )
    shas = {sha, *mainline.list_through(sha)}
    return (run for run in runs if is_usable(run, Use.BASELINE) and run.sha in shas)


def _select_good_runs(
    nearest_first: Iterator[Run], incident_state: IncidentState, since: datetime
) -> list[Run]:
    """The last good run and those before it back to `since`; with no good run, the nearest.

    A good run has no alert, or an accepted score. A baseline of one run would miss small drops.
    """
    good: list[Run] = []
    nearest: list[Run] = []
    for run in nearest_first:
        if good and (run.started_at < since or len(good) == MAX_BASELINE_RUNS):
            break
        if incident_state.acceptance and run.started_at <= incident_state.acceptance.at:
            return [*good, run]
        if run.alerts == []:
            good.append(run)
        nearest = nearest or [run]
    return good or nearest


def _rescore_run(runner: EvaluationRunner, source: Run) -> None:
    runner.observer.notice(
        f"the pipeline's scoring was corrected, so the baseline at {source.sha[:7]} is rescored "
        "from its stored answers"
    )
    request = RunRequest(source.lane, rejudge=source.id, occasion=RESCORING_OCCASION, batch=False)
    with runner.with_commit(source.sha) as earlier:
        run = earlier.run(request)
    if run.status != "complete":
        raise CouldNotMeasure(f"its baseline is incomplete: {run.incomplete_reason}")
    # Old answers say nothing about the present, so they open and close no incident.
    mark_run_without_alerts(runner.store, run.id)
