"""The output models of `evals watchdog`, `poll`, `event` and `prune`."""

from datetime import datetime

from eval_pipeline.analysis.eligibility import Use, is_usable
from eval_pipeline.answer import Json
from eval_pipeline.reporting.models import OutputModel
from eval_pipeline.reporting.traffic import TrafficOutput
from eval_pipeline.store.database import Store
from eval_pipeline.store.queue import Task
from eval_pipeline.store.runs import find_runs


class LivenessOutput(OutputModel):
    """One scheduled lane or the daemon. `run_id` is the lane's latest eligible run."""

    suite: str
    lane: str
    silent: bool
    detail: str
    run_id: str | None


class WatchdogOutput(OutputModel):
    """The result of `evals watchdog`. `problems` are the errors in suite files."""

    silent: bool
    lanes: list[LivenessOutput]
    problems: list[str]

    def format_lines(self) -> list[str]:
        """Return a line for each lane."""
        return [
            f"{'SILENT' if lane.silent else 'ok':6}  {lane.suite} {lane.lane}: {lane.detail}"
            for lane in self.lanes
        ]


class ProviderEventOutput(OutputModel):
    """A provider event that a poll found."""

    key: str
    kind: str
    title: str
    at: datetime
    suite: str | None
    alias: str | None
    model: str | None
    ages_scores: bool
    url: str | None
    id: int | None


class TaskOutput(OutputModel):
    """A task of the queue, with the score and alerts of its run once it is done."""

    suite: str
    lane: str
    sha: str
    state: str
    error: str | None
    run_id: str | None
    score: float | None
    alerts: list[Json]

    def format_lines(self) -> list[str]:
        """Return the task's outcome, then a line for each alert."""
        outcome = self.error or self.state
        if self.score is not None:
            outcome += f", score {self.score:.1f} ({self.run_id})"
        reasons = (f"  {alert['kind']}: {alert['reason']}" for alert in self.alerts)
        return [f"{self.suite} {self.lane} {self.sha[:7]}: {outcome}", *reasons]


class PolledAlertOutput(OutputModel):
    """An alert that is open after a poll."""

    suite: str
    key: str
    title: str
    page: bool
    opened_at: datetime


class PollOutput(OutputModel):
    """The result of `evals poll`."""

    events: list[ProviderEventOutput]
    warnings: list[str]
    tasks: list[TaskOutput]
    traffic: list[TrafficOutput]
    open: list[PolledAlertOutput]

    def format_lines(self) -> list[str]:
        """Return the events, the tasks, the days of traffic and the open alerts."""
        lines = [f"{event.suite}: {event.title}" for event in self.events]
        lines += [line for task in self.tasks for line in task.format_lines()]
        for output in self.traffic:
            lines += [f"{output.suite} traffic:"]
            lines += [f"  {line}" for day in output.days for line in day.format_lines()]
        return (lines or ["Nothing new."]) + [
            f"OPEN  {alert.suite}  since {alert.opened_at:%Y-%m-%d %H:%M}  {alert.title}"
            for alert in self.open
        ]


class EventOutput(OutputModel):
    """The result of `evals event`."""

    title: str
    suites: list[str]
    ages_scores: bool

    def format_lines(self) -> list[str]:
        """Return the confirmation."""
        names = ", ".join(self.suites)
        return [f"Recorded for {names}. The daemon or evals poll will run the tripwire."]


class PruneOutput(OutputModel):
    """The result of `evals prune`. `removed` has a count for each kind of data."""

    before: datetime
    dry_run: bool
    spared_suites: list[str]
    removed: dict[str, int]

    def format_lines(self) -> list[str]:
        """Return the counts, then a line for each suite that was not pruned."""
        verb = "Would remove" if self.dry_run else "Removed"
        counts = (f"{count:,} {kind.replace('_', ' ')}" for kind, count in self.removed.items())
        return [f"{verb} from before {self.before:%Y-%m-%d}: {', '.join(counts)}."] + [
            f"{suite} has an open alert, so its answers are not pruned."
            for suite in self.spared_suites
        ]


def build_task_output(store: Store, task: Task) -> TaskOutput:
    """Return `task` with the score and alerts of its complete run in `store`, if it is done."""
    filters = {"suite": task.suite, "lane": task.lane, "sha": task.sha}
    filters |= {"occasion": task.occasion} if task.occasion else {}
    filters |= {"id": task.run_id} if task.run_id else {}
    runs = find_runs(store, since=None, limit=None, purpose="lane", status="complete", **filters)
    # The commit may also have dirty or partial runs that a user started.
    runs.sort(key=lambda run: not is_usable(run, Use.BASELINE))
    run = runs[0] if runs and task.state == "done" else None
    return TaskOutput(
        suite=task.suite,
        lane=task.lane,
        sha=task.sha,
        state=task.state,
        error=task.error,
        run_id=run.id if run else None,
        score=run.score if run else None,
        alerts=[dict(alert) for alert in run.alerts or []] if run else [],
    )
