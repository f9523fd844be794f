"""Runs RequestScheduler against a rate-limited server on a simulated clock."""

import asyncio
import math
import random
import selectors
from dataclasses import dataclass, field
from unittest import mock

from eval_pipeline.errors import ThrottledError
from eval_pipeline.providers import retries
from eval_pipeline.providers.rate_limiter import RateLimiter, RateLimitSnapshot
from eval_pipeline.providers.retries import RateLimitedError, RequestScheduler

NETWORK_DELAY_S = 0.01


class SimulatedTimeLoop(asyncio.SelectorEventLoop):
    """An event loop that advances its clock instead of sleeping."""

    def __init__(self):
        self.now = 1000.0
        selector = selectors.DefaultSelector()
        selector.select = self._advance_clock
        super().__init__(selector)

    def _advance_clock(self, timeout):
        self.now += max(timeout, 0.0002)
        return []

    def time(self):
        return self.now


@dataclass
class SimulatedServer:
    per_minute: float = 1e9
    burst_s: float = 60
    # "true", "none", or "minute": headers that show a minute's capacity whatever is enforced.
    headers: str = "true"
    latency_s: float = 1.5
    slots: int = 10**6
    random_refusals: float = 0
    # The 1-based numbers of requests that get a 429 regardless of the limit.
    transient_refusals: tuple[int, ...] = ()
    refusals_have_headers: bool = True
    seed: int = 0
    requests: int = 0
    refused: int = 0
    latencies: list = field(default_factory=list)

    def __post_init__(self):
        self.rate = self.per_minute / 60
        self.level = self.size = max(1, self.rate * self.burst_s)
        self.at, self.random = 1000.0, random.Random(self.seed)
        self.semaphore = asyncio.Semaphore(self.slots)

    def compute_min_duration_s(self, calls):
        return max(0, calls - self.size) / self.rate + self.latency_s

    async def handle_request(self, scheduler, permit):
        clock = asyncio.get_running_loop().time
        await asyncio.sleep(NETWORK_DELAY_S * self.random.uniform(0.5, 2))
        self.requests += 1
        self.level, self.at = min(self.size, self.level + (clock() - self.at) * self.rate), clock()
        is_transient = self.requests in self.transient_refusals
        if is_transient or self.level < 1 or self.random.random() < self.random_refusals:
            self.refused += 1
            refusal = ThrottledError("429", max(1, math.ceil((1 - self.level) / self.rate)))
            snapshots = self.build_snapshots() if self.refusals_have_headers else {}
            await asyncio.sleep(NETWORK_DELAY_S)
            raise RateLimitedError(refusal, snapshots)
        self.level -= 1
        snapshots = self.build_snapshots()
        async with self.semaphore:
            await asyncio.sleep(self.latency_s * self.random.lognormvariate(0, 0.35))
        self.latencies.append(clock() - permit.sent_at)
        if scheduler.rate_limiter.needs_snapshot(permit, clock()):
            scheduler.rate_limiter.record_snapshots(permit, snapshots, clock())

    def build_snapshots(self):
        remaining = int(self.level) + (self.per_minute - self.size) * (self.headers == "minute")
        snapshot = RateLimitSnapshot(self.per_minute, remaining, 0)
        return {} if self.headers == "none" else {"requests": snapshot}


def simulate_duration_s(server, calls, runs=1, start_interval_s=0, **limiter_options):
    """Return the simulated seconds until `runs` schedulers have each made `calls` calls."""

    async def run(number):
        await asyncio.sleep(number * start_interval_s)
        scheduler = RequestScheduler(RateLimiter(**limiter_options))
        await asyncio.gather(
            *(
                scheduler.call_with_retries(lambda permit: server.handle_request(scheduler, permit))
                for _ in range(calls)
            )
        )

    async def run_all():
        await asyncio.gather(*(run(number) for number in range(runs)))

    with asyncio.Runner(loop_factory=SimulatedTimeLoop) as runner:
        loop = runner.get_loop()
        with mock.patch.object(retries, "monotonic", loop.time):
            runner.run(run_all())
        return loop.now - 1000
