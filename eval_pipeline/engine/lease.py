"""Leases on stored rows: runs, spend reservations and queued tasks.

A leased row has an `owner` and a `heartbeat_at` column. The lease is active while the heartbeat
is recent and the owner's process is not known to have exited.
"""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from time import monotonic
from typing import Protocol
from uuid import uuid4

import psutil

from eval_pipeline.store.database import StoreUnavailableError
from eval_pipeline.store.records import is_recent

HEARTBEAT_INTERVAL_S = 5
_LEASE_TIMEOUT = timedelta(seconds=60)


class LeasedRecord(Protocol):
    """A stored row that a process can lease."""

    @property
    def owner(self) -> str | None: ...

    @property
    def heartbeat_at(self) -> datetime | None: ...


class Lease:
    """This process's lease on a row. `owner` defaults to a new owner id.

    A holder that already writes periodically renews it with those writes, using
    `is_renewal_due` and `mark_renewed`. Any other holder calls `start_heartbeat`.
    """

    def __init__(self, owner: str | None = None) -> None:
        self.owner = owner or create_owner_id()
        self._renewed_at = monotonic()
        self._released = threading.Event()

    @property
    def is_renewal_due(self) -> bool:
        """Whether HEARTBEAT_INTERVAL_S has passed since the last renewal."""
        return monotonic() - self._renewed_at >= HEARTBEAT_INTERVAL_S

    def mark_renewed(self) -> None:
        """Record that the row's `heartbeat_at` has just been written."""
        self._renewed_at = monotonic()

    def start_heartbeat(self, write_heartbeat: Callable[[datetime], object]) -> None:
        """Call `write_heartbeat(now)` from a thread until `release`, also through store outages."""

        def renew_until_released() -> None:
            while not self._released.wait(HEARTBEAT_INTERVAL_S):
                with suppress(StoreUnavailableError):
                    write_heartbeat(datetime.now(UTC))

        threading.Thread(target=renew_until_released, daemon=True).start()

    def release(self) -> bool:
        """Stop the heartbeat. Return True for the first call only; its caller clears `owner`."""
        was_held = not self._released.is_set()
        self._released.set()
        return was_held


def create_owner_id() -> str:
    """Return a unique id of the form "HOST PID TOKEN"."""
    return f"{socket.gethostname()} {os.getpid()} {uuid4().hex[:12]}"


def has_active_lease(record: LeasedRecord, now: datetime) -> bool:
    """Return whether a live process holds the lease on `record` at `now`."""
    if not record.owner or not is_recent(record.heartbeat_at, now, _LEASE_TIMEOUT):
        return False
    host, pid, _ = record.owner.split()
    if host != socket.gethostname():
        return True
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
