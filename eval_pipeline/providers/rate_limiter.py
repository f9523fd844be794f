"""The rate limiter, which decides when the next call to one model may be sent.

`RateLimiter` combines the limits that response headers state (`RateLimitTracker`), a rate inferred
from 429s (`LearnedRate`) and a bound on calls in flight (`ConcurrencyWindow`). Every `now` is a
monotonic time in seconds; nothing here reads a clock.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# How much of each rate limit a call consumes, by the limit's name.
Demand = dict[str, float]

MAX_IN_FLIGHT = 512
# A wrong key or parameter is rejected at once, so the first call is sent this long before the rest.
_FIRST_CALL_LEAD_S = 0.15
_MAX_WARM_UP_S = 20
_SNAPSHOT_INTERVAL_S = 0.05
_MAX_REPLAYED_CALLS = 4096
_INITIAL_WINDOW = 8
# Network jitter clusters evenly sent calls, so this part of each bucket stays unused.
_MARGIN_S = 0.25
_MARGIN_SHARE = 0.3
# A bucket that holds one call has no margin to leave, so the call waits this much longer.
_JITTER_S = 0.05
# A bucket is not being drained once it holds this share of its size, or this long a refill.
_UNUSED_SHARE = 0.9
_UNUSED_S = 3
# Calls that are sent within this time of each other may arrive in either order.
_REORDER_S = 0.1
# A per-second limit holds this long after a 429. Each failed probe multiplies the cooldown.
_INITIAL_COOLDOWN_S, _MAX_COOLDOWN_S, _COOLDOWN_FACTOR = 2, 120, 10
# After the cooldown, the probe raises the rate to `_MAX_SPEEDUP` times the limit in `_PROBE_S`.
_PROBE_S, _MAX_SPEEDUP = 3, 4


@dataclass(frozen=True, slots=True)
class RateLimitSnapshot:
    """The state of one limit when the server admitted a call, from its response headers."""

    per_minute: float
    remaining: float
    full_in_s: float


@dataclass(slots=True)
class TokenBucket:
    """A bucket that refills at `rate` per second; `level` is its content at the time `at`."""

    rate: float
    capacity: float
    level: float
    at: float

    def refresh_level(self, now: float) -> None:
        """Add the refill up to `now`."""
        self.level = min(self._max_level, self.level + (now - self.at) * self.rate)
        self.at = now

    def compute_wait_s(self, amount: float, now: float) -> float:
        """Return the seconds from `now` until the bucket holds `amount`, or is full."""
        self.refresh_level(now)
        return max(0, min(amount, self._max_level) - self.level) / self.rate

    def consume(self, amount: float) -> None:
        """Subtract `amount`. The level may become negative."""
        self.level = min(self.level, self.capacity) - amount

    @property
    def _max_level(self) -> float:
        return self.capacity + _JITTER_S * self.rate


class PerSecondLimit:
    """A one-second bucket, inferred from a 429 that the headers do not explain.

    The 429 may have been transient, so after a cooldown the rate is raised gradually. Another
    429 confirms the limit and extends the cooldown; acceptance at `_MAX_SPEEDUP` refutes it.
    """

    def __init__(self, rate: float, now: float) -> None:
        self.bucket = TokenBucket(rate, rate, 0, now)
        self._cooldown_s: float = _INITIAL_COOLDOWN_S
        self._probe_at = now + self._cooldown_s

    def is_probing(self, now: float) -> bool:
        """Return True if the cooldown has ended at `now`."""
        return now > self._probe_at

    def record_refusal(self, rate: float, now: float) -> None:
        """Empty the bucket after a 429, reset it to `rate` and restart the cooldown."""
        if self.is_probing(now):
            self._cooldown_s = min(self._cooldown_s * _COOLDOWN_FACTOR, _MAX_COOLDOWN_S)
        self.bucket = TokenBucket(rate, rate, 0, now)
        self._probe_at = now + self._cooldown_s

    def record_acceptance(self, rate: float, sent_at: float, now: float) -> None:
        """Raise the refill above `rate` by how far into the probe `sent_at` is."""
        progress = max(0, sent_at - self._probe_at) / _PROBE_S
        self.bucket.refresh_level(now)
        self.bucket.rate = rate * (1 + (_MAX_SPEEDUP - 1) * progress**2)
        self.bucket.capacity = rate

    @property
    def is_refuted(self) -> bool:
        return self.bucket.rate >= _MAX_SPEEDUP * self.bucket.capacity


class RateLimitTracker:
    """A local estimate of one of the server's buckets, of which `share` may be used."""

    def __init__(self, share: float, now: float) -> None:
        self._share = share
        self._server = TokenBucket(rate=1, capacity=0, level=0, at=now)
        self._own_share: TokenBucket | None = None
        self._per_second: PerSecondLimit | None = None

    @property
    def per_minute(self) -> float:
        return self._server.rate * 60

    def compute_wait_s(self, amount: float, now: float) -> float:
        """Return the seconds from `now` until every bucket holds `amount`."""
        wait = 0.0
        for bucket in self._get_server_buckets():
            margin = min(_MARGIN_S * bucket.rate, _MARGIN_SHARE * bucket.capacity)
            wait = max(wait, bucket.compute_wait_s(amount + margin, now))
        return max(wait, self._own_share.compute_wait_s(amount, now)) if self._own_share else wait

    def consume(self, amount: float) -> None:
        """Subtract `amount` from every bucket."""
        for bucket in self._get_server_buckets():
            bucket.consume(amount)
        if self._own_share:
            self._own_share.consume(amount)

    def observe(
        self,
        snapshot: RateLimitSnapshot,
        calls: Sequence[tuple[float, float]],
        snapshot_index: int,
        now: float,
    ) -> None:
        """Correct the estimate with `snapshot`, which came with `calls[snapshot_index]`.

        `calls` are the recent calls, as (send time, amount).
        """
        server, (sent_at, own_amount) = self._server, calls[snapshot_index]
        is_first = not server.capacity
        server.refresh_level(now)
        server.rate = snapshot.per_minute / 60
        consumed = max(own_amount, snapshot.full_in_s * server.rate)
        server.capacity = min(
            snapshot.per_minute, max(server.capacity, snapshot.remaining + consumed)
        )
        replay = TokenBucket(server.rate, server.capacity, snapshot.remaining, sent_at)
        for at, amount in calls[snapshot_index + 1 :]:
            replay.refresh_level(at)
            replay.consume(amount)
        replay.refresh_level(now)
        # Keep the local level unless the snapshot contradicts it in every order of arrival.
        earlier_amount = sum(amount for _, amount in calls[:snapshot_index])
        later_amount = sum(
            amount for at, amount in calls[snapshot_index + 1 :] if at < sent_at + _REORDER_S
        )
        plausible = min(
            max(server.level, replay.level - earlier_amount), replay.level + later_amount
        )
        server.level = replay.level if is_first else plausible
        if self._share < 1:
            rate, capacity = server.rate * self._share, server.capacity * self._share
            level = capacity - sum(amount for _, amount in calls)
            self._own_share = self._own_share or TokenBucket(rate, capacity, level, now)
            self._own_share.rate, self._own_share.capacity = rate, capacity

    def is_underused(self, snapshot: RateLimitSnapshot, now: float) -> bool:
        """Return True if `snapshot` shows so much capacity that no client is near the limit."""
        threshold = min(_UNUSED_SHARE * self._server.capacity, _UNUSED_S * self._server.rate)
        is_limited = self._per_second and not self._per_second.is_probing(now)
        return not is_limited and snapshot.remaining >= threshold

    def enforce_per_second_limit(self, now: float) -> None:
        """Apply a one-second bucket, after a 429 whose headers showed remaining capacity."""
        if self._per_second:
            self._per_second.record_refusal(self._server.rate, now)
        else:
            self._per_second = PerSecondLimit(self._server.rate, now)

    def record_acceptance(self, sent_at: float, now: float) -> None:
        """Advance the per-second limit's probe with a call accepted at `sent_at`."""
        if self._per_second:
            self._per_second.record_acceptance(self._server.rate, sent_at, now)
            if self._per_second.is_refuted:
                self._per_second = None

    def _get_server_buckets(self) -> tuple[TokenBucket, ...]:
        return (self._server, self._per_second.bucket) if self._per_second else (self._server,)


@dataclass(slots=True)
class Permit:
    """One call in flight. `in_flight` counts the calls in flight when it was sent."""

    number: int
    sent_at: float
    demand: Demand
    in_flight: int


class RateLimiter:
    """Admits at most `max_in_flight` calls at once, using `share` of each rate limit."""

    def __init__(self, max_in_flight: int = MAX_IN_FLIGHT, share: float = 1) -> None:
        # With `warm_up`, the other calls wait until the first has written the prompt cache.
        self.warm_up = False
        self.trackers: dict[str, RateLimitTracker] = {}
        self._share = share
        self._window = ConcurrencyWindow(max_in_flight)
        self._learned = LearnedRate(share)
        self._recent: deque[Permit] = deque(maxlen=_MAX_REPLAYED_CALLS)
        self._in_flight = self._sent_count = self._snapshot_number = 0
        self._has_reply = False
        self._first_sent_at = self._spaced_until = 0.0
        self._snapshot_at = -math.inf

    def compute_limit_wait_s(self, demand: Demand, now: float) -> float:
        """Return the seconds from `now` until the rate limits allow `demand`."""
        tracker_waits_s = (
            tracker.compute_wait_s(demand.get(name, 0), now)
            for name, tracker in self.trackers.items()
        )
        return max(self._learned.compute_wait_s(now), *tracker_waits_s, 0)

    def compute_slot_wait_s(self, now: float) -> float:
        """Return the seconds until a slot is free; infinity if a call must end first."""
        has_stated_limits = self.trackers and self._has_reply
        if self._in_flight >= (
            self._window.max_in_flight if has_stated_limits else int(self._window.size)
        ):
            return math.inf
        lead_s = _MAX_WARM_UP_S if self.warm_up else _FIRST_CALL_LEAD_S
        lead_until = self._first_sent_at + lead_s if self._in_flight and not self._has_reply else 0
        return max(0, lead_until - now, self._spaced_until - now)

    def acquire(self, demand: Demand, now: float) -> Permit:
        """Consume `demand` for a call sent at `now`, and return its permit."""
        if not self._in_flight:
            self._first_sent_at = now
        self._in_flight += 1
        self._sent_count += 1
        self._spaced_until = max(self._spaced_until, now - 0.005) + self._window.compute_spacing_s(
            self._sent_count, bool(self.trackers)
        )
        self._learned.record_send(now)
        for name, tracker in self.trackers.items():
            tracker.consume(demand.get(name, 0))
        permit = Permit(self._sent_count, now, demand, self._in_flight)
        self._recent.append(permit)
        return permit

    def needs_snapshot(self, permit: Permit, now: float) -> bool:
        """Return True if the headers of `permit` are due to be parsed, which takes CPU time."""
        return (
            permit.number > self._snapshot_number
            and now - self._snapshot_at >= _SNAPSHOT_INTERVAL_S
        )

    def record_snapshots(
        self, permit: Permit, snapshots: Mapping[str, RateLimitSnapshot], now: float
    ) -> None:
        """Update the trackers with the `snapshots` in the response to `permit`."""
        recent = self._recent
        if permit.number < max(self._snapshot_number, recent[0].number):
            return
        self._snapshot_at, self._snapshot_number = now, permit.number
        while recent[0].sent_at < permit.sent_at - _REORDER_S:
            recent.popleft()
        underused = []
        for name, snapshot in snapshots.items():
            if snapshot.per_minute > 0 and snapshot.remaining >= 0:
                tracker = self.trackers.setdefault(name, RateLimitTracker(self._share, now))
                calls = [(each.sent_at, each.demand.get(name, 0)) for each in recent]
                tracker.observe(snapshot, calls, permit.number - recent[0].number, now)
                underused.append(tracker.is_underused(snapshot, now))
        if underused and all(underused):
            self._learned.clear_rate(permit.sent_at)

    def record_reply(self, permit: Permit, now: float) -> None:
        """Record that the call of `permit` succeeded at `now`."""
        self._has_reply = True
        self._window.record_reply(now - permit.sent_at, permit.in_flight)
        for tracker in self.trackers.values():
            tracker.record_acceptance(permit.sent_at, now)

    def record_timeout(self, permit: Permit) -> None:
        """Record that the call of `permit` timed out."""
        self._window.record_timeout(permit.in_flight)

    def record_throttle(
        self,
        permit: Permit,
        snapshots: Mapping[str, RateLimitSnapshot],
        retry_after_s: float,
        now: float,
    ) -> None:
        """Record a 429 for `permit`, with its `snapshots` and `retry_after_s`."""
        demand, permit.demand = permit.demand, {}
        self.record_snapshots(permit, snapshots, now)
        if all(
            snapshot.remaining > 2 * demand.get(name, 0) for name, snapshot in snapshots.items()
        ):
            for tracker in self.trackers.values():
                tracker.enforce_per_second_limit(now)
        self._learned.record_refusal(permit.sent_at, retry_after_s, now)

    def release(self) -> None:
        """Free the slot of one call."""
        self._in_flight -= 1


@dataclass(frozen=True, slots=True)
class _RefusalRecord:
    """The cumulative call counts at the time of a 429."""

    at: float
    accepted: int
    refused: int


class LearnedRate:
    """A send rate inferred from 429s, for servers with no headers and for shared keys.

    The server's bucket is empty at each 429, so the calls accepted between two of them give its
    rate. Calls continue just under that rate, and probe above it at increasing speed.
    """

    _MIN_SAMPLE_CALLS = 30
    # 429s are sparse if more calls than this were accepted among the last eight.
    _SPARSE_CALLS = 12
    _RATE_SHARE = 0.9
    _MAX_PROBE_CALLS = 60
    # This many calls with no 429 mean that the limit has risen, as when another run ends.
    _STALE_CALLS = 45

    def __init__(self, share: float) -> None:
        self._share = share
        self._refusal_records: deque[_RefusalRecord] = deque(maxlen=64)
        self._accepted = self._refused = 0
        self._rate: float | None = None
        self._max_rate = 0.0
        self._refusals_are_random = False
        self._recent_refusals: deque[int] = deque(maxlen=8)
        self._probe_calls = 1.0
        self._paused_until = self._next_at = 0.0

    def compute_wait_s(self, now: float) -> float:
        """Return the seconds from `now` until the next call may be sent."""
        return max(0, self._paused_until - now, self._next_at - now)

    def record_send(self, now: float) -> None:
        """Count a call sent at `now`, and schedule the next one."""
        self._accepted += 1
        if self._rate:
            last = self._refusal_records[-1]
            # Elapsed time counts too, so that a run starved by another one recovers quickly.
            calls_since = max(
                self._accepted - last.accepted, (now - self._paused_until) * self._max_rate / 2
            )
            probe_excess = (calls_since / self._probe_calls) ** 2 + (
                calls_since / self._STALE_CALLS
            ) ** 6
            rate_factor = self._RATE_SHARE + probe_excess if self._share == 1 else self._share
            # A timer that fires late may catch up by one call.
            interval = 1 / (self._rate * rate_factor)
            self._next_at = max(self._next_at, now - interval) + interval

    def record_refusal(self, sent_at: float, retry_after_s: float, now: float) -> None:
        """Update the rate after a 429 for a call sent at `sent_at`, and pause sending."""
        self._accepted -= 1
        self._refused += 1
        self._recent_refusals.append(self._accepted)
        if (
            self._refusals_are_random
            and self._accepted - self._recent_refusals[0] > self._SPARSE_CALLS
        ):
            return
        if self._refusal_records and sent_at < self._paused_until:
            # The call was sent before the last 429 arrived, so both count as one event.
            last = self._refusal_records.pop()
            if self._rate and self._refusal_records and self._accepted < last.accepted:
                self._estimate_rate(last.at)
            self._refusal_records.append(
                _RefusalRecord(last.at, min(last.accepted, self._accepted), self._refused)
            )
            return
        pause_s = retry_after_s
        if self._refusal_records and self._accepted > self._refusal_records[-1].accepted:
            rate = self._estimate_rate(sent_at)
            # Retry-After is rounded up to a second; the send rate covers that last second.
            pause_s = max(retry_after_s - 1, min(retry_after_s, 2 / rate))
        self._refusal_records.append(_RefusalRecord(sent_at, self._accepted, self._refused))
        self._paused_until = now + pause_s

    def clear_rate(self, sent_at: float) -> None:
        """Drop the rate: a call sent at `sent_at` found spare capacity, so other clients slowed."""
        if sent_at > self._paused_until:
            self._rate = None

    def _estimate_rate(self, now: float) -> float:
        samples = (
            record
            for record in reversed(self._refusal_records)
            if self._accepted - record.accepted >= self._MIN_SAMPLE_CALLS
        )
        start = next(samples, self._refusal_records[0])
        accepted, refused = self._accepted - start.accepted, self._refused - start.refused
        rate = (accepted + 1) / max(now - start.at, 1e-3)
        self._rate, self._probe_calls = rate, min(3 * max(accepted, 1), self._MAX_PROBE_CALLS)
        if accepted >= self._MIN_SAMPLE_CALLS:
            self._max_rate = max(self._max_rate, rate)
            if rate < self._max_rate / 2 and accepted / 14 < refused < accepted / 4:
                # Halving the rate did not reduce the 429s, so they are random. From now on,
                # only a dense sequence of them lowers the rate.
                self._refusals_are_random, self._rate, self._max_rate = True, None, 0
        return rate


class ConcurrencyWindow:
    """The bound on calls in flight. It grows until queueing raises the latency."""

    _SLOW_FACTOR = 3
    _SLOW_SLACK_S = 0.25

    def __init__(self, max_in_flight: int) -> None:
        self.max_in_flight = max_in_flight
        self.size = float(min(_INITIAL_WINDOW, max_in_flight))
        self._growth = 3.0
        self._unloaded_latencies: deque[float] = deque(maxlen=_INITIAL_WINDOW)
        self._recent: deque[float] = deque(maxlen=_INITIAL_WINDOW)

    def compute_spacing_s(self, sent_count: int, limits_known: bool) -> float:
        """Return the delay after call number `sent_count`.

        A burst ramps up gradually, so that the first 429 stops it early.
        """
        min_latency_s = min(self._recent, default=0.5)
        if limits_known:
            return min(min_latency_s / 64, 1 / (15 * sent_count))
        return max(min(min_latency_s / 16, 1 / (6 * sent_count)), min(min_latency_s, 1) / 200)

    def record_reply(self, latency_s: float, in_flight_at_send: int) -> None:
        """Grow or shrink the window for a reply that took `latency_s`."""
        self._recent.append(latency_s)
        if in_flight_at_send <= _INITIAL_WINDOW:
            self._unloaded_latencies.append(latency_s)
        slow_s = (
            min(self._unloaded_latencies, default=latency_s) * self._SLOW_FACTOR
            + self._SLOW_SLACK_S
        )
        # Long answers slow some replies; only a queue slows them all.
        if min(self._recent) > slow_s:
            self.size = max(min(self.size, _INITIAL_WINDOW / 2), self.size - 1)
            self._growth = 0.25
        elif latency_s <= slow_s:
            self.size = min(self.max_in_flight, self.size + self._growth)

    def record_timeout(self, in_flight_at_send: int) -> None:
        """Shrink the window after a timeout."""
        # Ignore calls sent under a larger window: it has already been reduced.
        if in_flight_at_send <= self.size:
            self.size = max(1, self.size * 0.7)
