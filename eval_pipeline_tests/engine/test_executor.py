"""The bounded executor and the lease, without a store or a provider."""

import asyncio
import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from eval_pipeline.engine import executor, lease
from eval_pipeline.engine.executor import BoundedExecutor
from eval_pipeline.engine.lease import Lease, has_active_lease
from eval_pipeline.errors import RunStoppedError
from eval_pipeline.store.database import StoreUnavailableError


@dataclass
class LeasedRow:
    owner: str | None
    heartbeat_at: datetime | None


@pytest.mark.parametrize(("max_jobs", "max_bytes", "expected_peak"), [(3, 1000, 3), (50, 45, 5)])
def test_jobs_in_flight_are_bounded_by_count_and_size(max_jobs, max_bytes, expected_peak):
    bounded, in_flight_counts = BoundedExecutor(max_jobs, pytest.fail, max_bytes=max_bytes), []

    async def record_count():
        in_flight_counts.append(bounded.in_flight_count)
        await asyncio.sleep(0)

    asyncio.run(bounded.run_jobs([(record_count, 10)] * 20))
    assert (len(in_flight_counts), max(in_flight_counts)) == (20, expected_peak)


def test_a_stop_awaits_jobs_in_flight_only_for_the_grace_period(monkeypatch):
    monkeypatch.setattr(executor, "_GRACE_PERIOD_S", 0.2)
    stops, completed = [], []

    async def complete_after(delay_s):
        await asyncio.sleep(delay_s)
        completed.append(delay_s)

    async def raise_stop():
        raise RunStoppedError("no quota")

    jobs = [partial(complete_after, 0.01), partial(complete_after, 600), raise_stop]
    jobs.append(partial(complete_after, 0))
    with pytest.raises(RunStoppedError, match="no quota"):
        asyncio.run(BoundedExecutor(3, stops.append).run_jobs((job, 0) for job in jobs))
    assert (completed, list(map(str, stops))) == ([0.01], ["no quota"])


def test_a_measured_job_resets_the_outage_streak():
    bounded = BoundedExecutor(1, pytest.fail, max_unmeasured_streak=2)
    outcomes = [True, True, False, True, True, True]
    detections = [bounded.detect_outage(is_unmeasured=outcome) for outcome in outcomes]
    assert detections == [False] * 5 + [True]


def test_a_lease_expires_without_a_heartbeat():
    now = datetime.now(UTC)
    row = LeasedRow(Lease().owner, now)
    assert has_active_lease(row, now + timedelta(seconds=59))
    assert not has_active_lease(row, now + timedelta(seconds=61))


def test_the_heartbeat_survives_a_store_outage_and_is_released_once(monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_INTERVAL_S", 0.001)
    held, errors, renewed = Lease(), [StoreUnavailableError("restarting")], threading.Event()

    def write_heartbeat(_now):
        if errors:
            raise errors.pop()
        renewed.set()

    held.start_heartbeat(write_heartbeat)
    assert renewed.wait(60)
    assert [held.release(), held.release()] == [True, False]
