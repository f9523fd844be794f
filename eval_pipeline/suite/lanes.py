"""The lane table. A new scheduled lane is one more row in `LANES`."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from eval_pipeline.conversions import format_suggestion
from eval_pipeline.errors import InvalidInputError


@dataclass(frozen=True, slots=True)
class DefaultSchedule:
    """A scheduled lane's defaults, which `watch.LANE` in the suite file overrides."""

    cron: str
    silent_after_hours: float
    # The section's name in the suite file's JSON Schema. Default: the lane's name.
    schema_title: str | None = None


@dataclass(frozen=True, slots=True)
class Lane:
    """What a lane runs, what starts it, and what its runs are used for."""

    name: str
    # Its cases: `size` in all, `per_segment` from each segment, or else a whole dataset.
    size: int | None = None
    per_segment: int | None = None
    large_set: bool = False
    # Whether the stored selection of early detectors comes first.
    uses_stored_selection: bool = False
    cache: bool = False
    batch: bool = False
    needs_lock: bool = True
    # Whether it serves the edit loop: a run of the working tree then has no Dagster run.
    is_interactive: bool = False
    # In CI it requires a database URL, because a lost history would silence its alerts.
    needs_history: bool = False
    # An unfinished run is resumed up to this age; None means `max_score_age_days`.
    resume_within: timedelta | None = None
    exempt_from_month_cap: bool = False
    runs_on_merges: bool = False
    runs_on_events: bool = False
    schedule: DefaultSchedule | None = None
    feeds_gate: bool = False
    alerts: bool = False
    # What a run is compared with: merge runs of earlier commits, this lane's runs in the last
    # `window_days` (under the tripwire's thresholds), or this lane's latest runs.
    baseline: Literal["commits", "window", "lane"] = "commits"
    # Whether the judge's regrade and the suite's health check follow each run.
    reviews_suite: bool = False


SMOKE_LANE = Lane(
    "smoke", size=24, uses_stored_selection=True, cache=True, needs_lock=False, is_interactive=True
)
CORE_LANE = Lane("core", size=120, cache=True, needs_lock=False, is_interactive=True)
MERGE_LANE = Lane("merge", needs_history=True, runs_on_merges=True, feeds_gate=True, alerts=True)
RELEASE_LANE = Lane("release", exempt_from_month_cap=True, feeds_gate=True)
TRIPWIRE_LANE = Lane(
    "tripwire",
    per_segment=8,
    needs_history=True,
    resume_within=timedelta(hours=12),
    runs_on_events=True,
    schedule=DefaultSchedule("0 3 * * *", silent_after_hours=30, schema_title="Daily"),
    alerts=True,
    baseline="window",
)
WEEKLY_LANE = Lane(
    "weekly",
    large_set=True,
    batch=True,
    needs_history=True,
    resume_within=timedelta(days=6),
    # A week, a day for each of the two batches, and the tripwire's grace period of six hours.
    schedule=DefaultSchedule("0 4 * * 0", silent_after_hours=222),
    alerts=True,
    baseline="lane",
    reviews_suite=True,
)
LANES = {
    lane.name: lane
    for lane in (SMOKE_LANE, CORE_LANE, MERGE_LANE, RELEASE_LANE, TRIPWIRE_LANE, WEEKLY_LANE)
}
GATE_LANES = [lane.name for lane in LANES.values() if lane.feeds_gate]
SCHEDULED_LANES = [lane.name for lane in LANES.values() if lane.schedule]


def get_lane(name: str) -> Lane:
    """Return the lane called `name`, in any letter case. Raises InvalidInputError."""
    if lane := LANES.get(name.strip().lower()):
        return lane
    raise InvalidInputError(f"There is no lane {name!r}. {format_suggestion(name, LANES)}")
