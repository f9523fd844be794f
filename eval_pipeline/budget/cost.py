"""Computes the cost and rate-limit usage of a run, and of a month by lane and by trigger."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Literal

from croniter import CroniterError, croniter

from eval_pipeline.answer import Usage
from eval_pipeline.budget.usage_history import MONTH, WEEKS_PER_MONTH, CommitActivity
from eval_pipeline.errors import InvalidInputError
from eval_pipeline.git import CommitChanges
from eval_pipeline.providers.prices import BATCH_DISCOUNT, compute_price_usd
from eval_pipeline.stats.paired import compute_detectable_drop
from eval_pipeline.suite.schema import Price
from eval_pipeline.suite.vendors import compute_limit_demand

EstimateSource = Literal["stated", "measured", "rendered", "unknown"]

_PROBE_TOKENS = 1000

# The weekly regrade of `judge.labels`: the judge alone, once a row.
REGRADE = "regrade"
TRAFFIC = "traffic"
# Whole weeks of a daily, weekday or weekly schedule.
_TICKS_AVERAGED = 70

NIGHTS_PER_MONTH = MONTH / timedelta(days=1)
ASSUMED_BURST = 6
_HOURS_PER_MONTH = MONTH / timedelta(hours=1)
# A limit binds when a run spends about all of its time waiting on that limit.
_MIN_BINDING_SHARE = 0.8


@dataclass(frozen=True, slots=True)
class CallProfile:
    """The generator's or the judge's calls. Tokens are those of the average call."""

    model: str | None
    source: EstimateSource
    per_draw: float = 1
    input_tokens: float = 0
    output_tokens: float = 0
    # The part of the input that is in the prompt cache, and the calls of a run that write it.
    cached_tokens: float = 0
    cache_writes: float = 1
    # Calls that are paid for again, as a share of the first attempts.
    retry_share: float = 0
    price: Price | None = None
    # What an application's call costs, where its tokens and model do not explain it.
    flat_usd: float | None = None
    can_batch: bool = False
    max_tokens: int | None = None
    # By name, the per-minute limits that the provider last stated, times the suite's share.
    rate_limits: dict[str, float] = field(default_factory=dict)

    def count_paid_calls(self, draws: float) -> float:
        """Return the number of billed calls for `draws`, including retries."""
        return draws * self.per_draw * (1 + self.retry_share)

    def compute_demand(self, limit_name: str) -> float:
        """Return how much of the rate limit `limit_name` one call consumes."""
        tokens = (self.input_tokens, self.cached_tokens, self.output_tokens)
        return compute_limit_demand(limit_name, *tokens, self.max_tokens)


@dataclass(frozen=True, slots=True)
class CostBreakdown:
    """`usd` is input, output and retries, minus the cache's saving. None is unknown."""

    usd: float | None = None
    input_usd: float | None = None
    output_usd: float | None = None
    retries_usd: float | None = None
    cache_saving_usd: float | None = None


@dataclass(frozen=True, slots=True)
class RateLimitUsage:
    """One run's usage of one rate limit."""

    role: str
    name: str
    per_minute: float
    # How many minutes of this limit's capacity one run uses.
    minutes: float

    @property
    def minutes_alone(self) -> float:
        """The usage of a run that is not queued, which starts with one minute's capacity."""
        return self.minutes - 1


@dataclass(frozen=True, slots=True)
class LaneFrequency:
    """What starts a lane, its runs per month, and their size."""

    trigger: str
    runs: float
    cases: int
    batch: bool = False
    redraw_share: float = 0


@dataclass(frozen=True, slots=True)
class MonthlyLaneCost:
    """One lane's cost per month, and the smallest drop that it detects."""

    lane: str
    trigger: str
    runs: float
    cases: int
    draws_per_case: int
    batch: bool
    smallest_drop: float | None
    usd: float | None


@dataclass(frozen=True, slots=True)
class LaneSetup:
    """A set of lanes, with the call profiles and draw count that they share."""

    lanes: dict[str, LaneFrequency]
    roles: dict[str, CallProfile]
    draws_per_case: int
    flip_rate: float

    def compute_monthly_costs(self) -> list[MonthlyLaneCost]:
        """Return the monthly cost of each lane."""
        return [
            self._compute_monthly_cost(name, frequency) for name, frequency in self.lanes.items()
        ]

    @property
    def usd(self) -> float | None:
        known = [lane.usd for lane in self.compute_monthly_costs() if lane.usd is not None]
        return sum(known) if len(known) == len(self.lanes) else None

    def compute_detectable_drop(self, cases: int) -> float:
        """Return the smallest drop, in points, that a run of `cases` detects."""
        return compute_detectable_drop(cases, self.flip_rate, self.draws_per_case)

    def with_lane(self, name: str, frequency: LaneFrequency) -> LaneSetup:
        """Return a copy in which the lane `name` has `frequency`."""
        return replace(self, lanes=self.lanes | {name: frequency})

    def _compute_monthly_cost(self, name: str, frequency: LaneFrequency) -> MonthlyLaneCost:
        roles, draws = self.roles, self.draws_per_case
        drop: float | None = self.compute_detectable_drop(frequency.cases)
        if name in (REGRADE, TRAFFIC):
            roles, draws, drop = {"judge": replace(roles["judge"], per_draw=1)}, 1, None
        usd = compute_run_usd(
            roles, frequency.cases * draws * (1 + frequency.redraw_share), batch=frequency.batch
        )
        month_usd = None if usd is None else usd * frequency.runs
        return MonthlyLaneCost(
            name,
            frequency.trigger,
            frequency.runs,
            frequency.cases,
            draws,
            frequency.batch,
            drop,
            month_usd,
        )


@dataclass(frozen=True, slots=True)
class TriggerCost:
    """The monthly cost and detection delay of running the suite on one trigger."""

    trigger: str
    runs: float
    usd: float | None
    # At worst, from a bad change to its score. None for a trigger that never fires.
    hours_to_detection: float | None
    commits_under_suspicion: float | None
    queue_wait_minutes: float
    binding_limit: RateLimitUsage | None


@dataclass(frozen=True, slots=True)
class RunCost:
    """The cost and duration of one full run."""

    usd: float | None
    minutes: float
    tightest_limit: RateLimitUsage | None
    # Confirming a drop adds this share to a run that may alert.
    redraw_share: float


def compute_cost(calls: CallProfile, draws: float) -> CostBreakdown:
    """Return the cost of one role's `calls` for `draws`."""
    first_attempts, price = draws * calls.per_draw, calls.price
    if calls.flat_usd is not None:
        usd = first_attempts * calls.flat_usd
        return CostBreakdown(usd * (1 + calls.retry_share), retries_usd=usd * calls.retry_share)
    if price is None:
        return CostBreakdown()
    input_usd = first_attempts * calls.input_tokens * price.input / 1e6
    output_usd = first_attempts * calls.output_tokens * price.output / 1e6
    retries_usd = (input_usd + output_usd) * calls.retry_share
    writes = min(calls.cache_writes, calls.count_paid_calls(draws))
    uses = ((calls.count_paid_calls(draws) - writes, price.cache_read), (writes, price.cache_write))
    saved = sum(count * (price.input - rate) for count, rate in uses if rate is not None)
    saving = saved * calls.cached_tokens / 1e6
    usd = input_usd + output_usd + retries_usd - saving
    return CostBreakdown(usd, input_usd, output_usd, retries_usd, saving)


def compute_run_usd(
    roles: Mapping[str, CallProfile], draws: float, *, batch: bool = False
) -> float | None:
    """Return the cost of `draws` over all `roles`, at `batch` rates if set; None if unknown."""
    total = 0.0
    for calls in roles.values():
        if (usd := compute_cost(calls, draws).usd) is None:
            return None
        total += usd * (BATCH_DISCOUNT if batch and calls.can_batch else 1)
    return total


def find_tightest_limit(roles: Mapping[str, CallProfile], draws: float) -> RateLimitUsage | None:
    """Return the rate limit of `roles` that `draws` use for longest, or None if none is known."""
    limits = (
        RateLimitUsage(
            role,
            name,
            per_minute,
            calls.count_paid_calls(draws) * calls.compute_demand(name) / per_minute,
        )
        for role, calls in roles.items()
        for name, per_minute in calls.rate_limits.items()
    )
    return max(limits, key=lambda limit: limit.minutes, default=None)


def get_price(
    input_tokens: float,
    models: tuple[str | None, ...],
    overrides: Mapping[str, Price],
    base_url: str | None,
) -> Price | None:
    """Return the rates of `models` for a call of `input_tokens`, or None if unknown.

    Long prompts have higher rates.
    """
    size = max(round(input_tokens), _PROBE_TOKENS)
    probes = [
        Usage(size),
        Usage(size, _PROBE_TOKENS),
        Usage(size, 0, size),
        Usage(size, 0, 0, size),
    ]
    prices = (compute_price_usd(usage, models, overrides, base_url=base_url) for usage in probes)
    known = [usd for usd in prices if usd is not None]
    if len(known) < len(probes):
        return None
    input_only, with_output, cache_read_cost, cache_write_cost = (usd * 1e6 for usd in known)
    return Price(
        input=round(input_only / size, 9),
        output=round((with_output - input_only) / _PROBE_TOKENS, 9),
        cache_read=round(cache_read_cost / size, 9),
        cache_write=round(cache_write_cost / size, 9),
    )


def count_monthly_ticks(cron: str, now: datetime) -> float:
    """Return how often the schedule `cron` fires per month, averaged from `now`."""
    try:
        schedule = croniter(cron, now)
        ticks = [schedule.get_next(float) for _ in range(_TICKS_AVERAGED + 1)]
    except CroniterError as error:
        raise InvalidInputError(
            f"the schedule {cron!r} cannot be read: {error}. Correct it under `watch`."
        ) from None
    return _TICKS_AVERAGED * MONTH.total_seconds() / (ticks[-1] - ticks[0])


def compute_queue_wait_minutes(
    commits: Sequence[CommitChanges], run_minutes: float, burst: int | None
) -> float:
    """Return the longest wait of serial runs of `run_minutes`, for `commits` or a `burst`."""
    if burst:
        return (burst - 1) * run_minutes
    max_wait, free_at = 0.0, 0.0
    for arrival in sorted(commit.committed_at.timestamp() / 60 for commit in commits):
        max_wait = max(max_wait, free_at - arrival)
        free_at = max(free_at, arrival) + run_minutes
    return max_wait


def compute_trigger_costs(
    run: RunCost, activity: CommitActivity, patterns: Sequence[str], burst: int | None
) -> list[TriggerCost]:
    """Return the monthly cost of `run` on each trigger. `patterns` filter the merges."""
    limit = run.tightest_limit
    queued_minutes = max(run.minutes, limit.minutes if limit else 0)

    def compute_trigger_cost(
        name: str, runs: float, commits: Sequence[CommitChanges] | None = None
    ) -> TriggerCost:
        """With no `commits` the trigger is a schedule, whose runs never queue."""
        usd = None if run.usd is None else runs * run.usd * (1 + run.redraw_share)
        if not runs:
            return TriggerCost(name, 0, usd, None, None, 0, None)
        wait = 0 if commits is None else compute_queue_wait_minutes(commits, queued_minutes, burst)
        hours = (_HOURS_PER_MONTH / runs if commits is None else 0) + (wait + run.minutes) / 60
        limited = (limit.minutes if wait else limit.minutes_alone) if limit else 0
        binding = limit if limited >= _MIN_BINDING_SHARE * run.minutes else None
        return TriggerCost(name, runs, usd, hours, max(1, activity.merges / runs), wait, binding)

    return [
        compute_trigger_cost("every push", activity.pushes, activity.mainline + activity.branches),
        compute_trigger_cost("every merge", activity.merges, activity.mainline),
        compute_trigger_cost(
            "filtered merges",
            activity.count_filtered_merges(patterns),
            activity.filter_commits(patterns),
        ),
        compute_trigger_cost("nightly", NIGHTS_PER_MONTH),
        compute_trigger_cost("weekly", WEEKS_PER_MONTH),
        compute_trigger_cost("per release", activity.releases),
    ]
