"""The inputs of a cost plan: the user's overrides, commit frequency, and recent runs' usage."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from statistics import median

from eval_pipeline.analysis.eligibility import Use, is_usable
from eval_pipeline.analysis.noise import compute_noise_study, find_stored_repeats
from eval_pipeline.answer import Answer
from eval_pipeline.engine.request import System, get_model_alias
from eval_pipeline.errors import CouldNotMeasure
from eval_pipeline.git import CommitChanges, Repository
from eval_pipeline.store.costs import sum_spend_by_role
from eval_pipeline.store.database import Store
from eval_pipeline.store.draws import count_judged_draws, find_batched_run_ids, read_generations
from eval_pipeline.store.records import APPLICATION, Run, RunSummary, Spend
from eval_pipeline.store.runs import find_runs
from eval_pipeline.suite.lanes import GATE_LANES, MERGE_LANE
from eval_pipeline.suite.loading import Suite, matches_any_path
from eval_pipeline.suite.watch import WatchSettings

MONTH = timedelta(weeks=52) / 12
WEEKS_PER_MONTH = MONTH / timedelta(weeks=1)
_WINDOW, _MIN_SPAN, _DORMANT_AFTER = timedelta(weeks=13), timedelta(weeks=1), MONTH
_ASSUMED_MERGES_PER_WEEK, _ASSUMED_RELEASES_PER_WEEK = 30, 1

_MAX_RUNS_READ, _RUNS_AVERAGED = 30, 5


@dataclass(frozen=True, slots=True)
class PlanOverrides:
    """Values from the user. Each replaces the measured or assumed one."""

    # By role: input and output, as tokens per call and as dollars per million.
    tokens: dict[str, tuple[float, float]] = field(default_factory=dict)
    prices: dict[str, tuple[float, float]] = field(default_factory=dict)
    # Shares, from 0 to 1.
    retry_share: float | None = None
    flip_rate: float | None = None
    cases: int | None = None
    run_minutes: float | None = None
    merges_per_week: float | None = None
    pushes_per_merge: float | None = None
    releases_per_week: float | None = None
    burst: int | None = None
    paths: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class CommitActivity:
    """The watched branch's merges, pushes and releases per month, and its recent commits."""

    merges: float
    pushes: float
    releases: float
    # Oldest first: the commits of the first-parent history, and those of merged branches.
    mainline: list[CommitChanges]
    branches: list[CommitChanges]
    notes: list[str]

    def filter_commits(self, patterns: Sequence[str]) -> list[CommitChanges]:
        """Return the mainline commits that touch `patterns`, or all if there are none."""
        return [c for c in self.mainline if not patterns or matches_any_path(c.paths, patterns)]

    def count_filtered_merges(self, patterns: Sequence[str]) -> float:
        """Return the merges per month that touch `patterns`; all if there is no history."""
        kept = len(self.filter_commits(patterns)) / len(self.mainline) if self.mainline else 1
        return self.merges * kept


@dataclass(frozen=True, slots=True)
class ObservedCalls:
    """One role's calls in some runs, with every attempt and batch of each."""

    spend: Spend
    runs: int
    # Whether those were full runs of the current prompts and cases.
    current: bool
    # None where results came from the cache, so calls per draw are unknown.
    per_draw: float | None
    retry_share: float
    resolved: list[str]
    rate_limits: dict[str, float]


@dataclass(frozen=True, slots=True)
class UsageHistory:
    """What recent runs show of calls, duration, retries and noise."""

    observed: dict[str, ObservedCalls] = field(default_factory=dict)
    answers: dict[str, Answer] = field(default_factory=dict)
    seconds_per_draw: float | None = None
    # The draws that confirmed drops, as a share of the merge lane's own.
    redraw_share: float = 0
    # Calls that were tried again after a 429 or an outage, which are not billed.
    unbilled_retries: float = 0
    flip_rate: float | None = None


def read_activity(
    repository: Repository, watch: WatchSettings, overrides: PlanOverrides, now: datetime
) -> CommitActivity:
    """Return the activity on the branch in `watch` up to `now`, with `overrides` applied."""
    branch = repository.find_first_branch(watch.branch_names, watch.remote)
    tip = repository.resolve_tip(branch, watch.remote)
    name, tip = (branch, tip) if tip else ("HEAD", repository.get_head())
    end = now
    if tip and now - (latest := repository.get_commit(tip).committed_at) > _DORMANT_AFTER:
        end = latest
    other_commits = repository.list_commits_since(tip, end - _WINDOW) if tip else {}
    mainline: list[CommitChanges] = []
    span = _WINDOW
    while tip in other_commits:
        commit = other_commits.pop(tip)
        tip = commit.first_parent
        if tip:
            mainline.append(commit)
        else:  # The first commit, or a shallow clone's oldest: history starts here.
            span = max(end - commit.committed_at, _MIN_SPAN)
    mainline.reverse()
    months, tags = span / MONTH, sum(commit.tagged for commit in mainline)
    notes = []
    if mainline:
        notes.append(
            f"history: {len(mainline):,} merges, {len(other_commits):,} branch commits and "
            f"{tags} tagged releases on {name}, spread over the {span.days} days "
            f"to {end:%Y-%m-%d}"
        )
    merges, releases = len(mainline) / months, tags / months
    if overrides.merges_per_week is not None:
        merges = overrides.merges_per_week * WEEKS_PER_MONTH
    elif not mainline:
        merges = _ASSUMED_MERGES_PER_WEEK * WEEKS_PER_MONTH
        notes.append(
            f"this clone has no history of merges, so {_ASSUMED_MERGES_PER_WEEK} a week are "
            "assumed (--merges-per-week), and a path filter is assumed to skip none"
        )
    if overrides.releases_per_week is not None:
        releases = overrides.releases_per_week * WEEKS_PER_MONTH
    elif not tags:
        releases = _ASSUMED_RELEASES_PER_WEEK * WEEKS_PER_MONTH
        notes.append("no commit is tagged, so one release a week is assumed (--releases-per-week)")
    pushes = overrides.pushes_per_merge or 1 + len(other_commits) / max(1, len(mainline))
    if not (overrides.pushes_per_merge or other_commits):
        notes.append("git shows no branch commits, so pushes are undercounted (--pushes-per-merge)")
    return CommitActivity(
        merges, merges * pushes, releases, mainline, list(other_commits.values()), notes
    )


def load_usage_history(
    store: Store, suite: Suite, system: System, case_ids: list[str]
) -> UsageHistory:
    """Return the usage of the recent runs of `suite`, with stored answers for `case_ids`."""
    latest = partial(find_runs, store, suite=suite.name, purpose="lane", status="complete")
    # A busy day of smoke runs must not hide the full ones.
    candidates = latest(limit=_MAX_RUNS_READ, lane=GATE_LANES) + latest(limit=_MAX_RUNS_READ)
    by_id = {
        run.id: run
        for run in candidates
        if is_usable(run, Use.TOKEN_ESTIMATE) and not run.answers_from
    }
    runs = sorted(by_id.values(), key=lambda run: run.started_at, reverse=True)
    if not runs:
        return UsageHistory()
    models = {"generation": system.generation, "judge": suite.spec.judge}
    observed = {}
    for role, settings in models.items():
        alias = get_model_alias(settings) if settings and settings.model else APPLICATION
        same_model_runs = [run for run in runs if _get_alias(run, role) == alias]
        if settings and same_model_runs:
            observed[role] = _summarize_calls(store, suite, system, role, same_model_runs)
    full_runs = [run for run in runs if _is_full_run(run)]
    batched = find_batched_run_ids(store, [run.id for run in full_runs])
    timed_summaries = _list_summaries(
        [run for run in full_runs if run.id not in batched][:_RUNS_AVERAGED]
    )
    merges = [run for run in full_runs if run.lane == MERGE_LANE.name]
    redraws = find_runs(store, parent_id=[run.id for run in merges], purpose="redraw")
    stored = read_generations(store, (full_runs or runs)[0].id, case_ids)
    return UsageHistory(
        observed,
        answers={each.case_id: each.answer for each in stored if each.answer},
        seconds_per_draw=median(each.duration_s / each.draws for each in timed_summaries)
        if timed_summaries
        else None,
        redraw_share=_count_draws(redraws) / max(1, _count_draws(merges)),
        unbilled_retries=sum(each.retries for each in timed_summaries)
        / max(1, len(timed_summaries)),
        flip_rate=_measure_flip_rate(store, suite, system),
    )


def _summarize_calls(
    store: Store, suite: Suite, system: System, role: str, same_model_runs: list[Run]
) -> ObservedCalls:
    # An application changes with every commit, so its latest runs are used whatever their commit.
    current = [
        run
        for run in same_model_runs
        if _is_full_run(run)
        and run.instrument == suite.instrument.fingerprint
        and (run.system == system.fingerprint or not system.generation.model)
    ]
    fresh = [run for run in same_model_runs if is_usable(run, Use.CALL_COUNT_ESTIMATE)]
    runs = (current or list(filter(_is_full_run, fresh)) or fresh or same_model_runs)[
        :_RUNS_AVERAGED
    ]
    ids = [run.id for run in runs]
    spend = sum_spend_by_role(store, ids).get(role, Spend())
    first_attempts = spend.calls
    if role == "judge" and fresh:
        first_attempts = min(count_judged_draws(store, ids), spend.calls)
    limits = (summary.rate_limits.get(role) for summary in _list_summaries(same_model_runs))
    return ObservedCalls(
        spend,
        len(runs),
        current=bool(current),
        per_draw=first_attempts / _count_draws(runs) if fresh else None,
        retry_share=spend.calls / first_attempts - 1 if first_attempts else 0,
        resolved=runs[0].models.get(role, []),
        rate_limits=next(filter(None, limits), {}),
    )


def _measure_flip_rate(store: Store, suite: Suite, system: System) -> float | None:
    with suppress(CouldNotMeasure):
        repeats = find_stored_repeats(store, suite, system, MERGE_LANE.name)[:_RUNS_AVERAGED]
        return compute_noise_study(store, repeats, system.generation.draws_per_case).noise.flip_rate
    return None


def _get_alias(run: Run, role: str) -> str:
    alias = run.aliases.get(role, "")
    return APPLICATION if alias.startswith(APPLICATION) else alias


def _is_full_run(run: Run) -> bool:
    return run.lane in GATE_LANES and is_usable(run, Use.CALL_COUNT_ESTIMATE)


def _list_summaries(runs: Sequence[Run]) -> list[RunSummary]:
    return [run.summary for run in runs if run.summary]


def _count_draws(runs: Sequence[Run]) -> int:
    return sum(summary.draws for summary in _list_summaries(runs))
