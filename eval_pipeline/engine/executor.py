"""Runs asynchronous jobs with bounded concurrency, and the event loop that they run on."""

import asyncio
import math
import resource
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import uvloop

from eval_pipeline.errors import EvalsError, RunStoppedError

# More consecutive unmeasured jobs than this indicate an outage, so further jobs would be wasted.
MAX_UNMEASURED_STREAK = 40
# Calls that are in flight at a stop are already paid for, so they get this long to complete.
_GRACE_PERIOD_S = 10
_PAUSE_POLL_INTERVAL_S = 0.05
_MIN_OPEN_FILE_LIMIT = 8192

# A job, and the number of bytes that it holds while it runs.
type SizedJob = tuple[Callable[[], Awaitable[None]], int]


class BoundedExecutor:
    """Runs jobs until one fails, starting none beyond `max_jobs` or `max_bytes` in flight.

    No job starts while `is_paused()`. The first EvalsError stops it and calls `on_stop`.
    """

    def __init__(
        self,
        max_jobs: int,
        on_stop: Callable[[RunStoppedError], None],
        *,
        max_bytes: float = math.inf,
        max_unmeasured_streak: float = MAX_UNMEASURED_STREAK,
        is_paused: Callable[[], bool] = lambda: False,
    ) -> None:
        self.stop_error: EvalsError | None = None
        self.unmeasured_streak = 0
        self._max_jobs, self._max_bytes = max_jobs, max_bytes
        self._max_unmeasured_streak = max_unmeasured_streak
        self._on_stop, self._is_paused = on_stop, is_paused
        self._tasks: set[asyncio.Task[None]] = set()
        self._bytes_in_flight = 0
        self._job_ended = asyncio.Event()
        self._crash: Exception | None = None

    @property
    def in_flight_count(self) -> int:
        """The number of jobs that have started and not ended."""
        return len(self._tasks)

    async def run_jobs(self, jobs: Iterable[SizedJob]) -> None:
        """Run `jobs`, which are read lazily, and raise the first error of any.

        After an EvalsError, jobs in flight get a grace period. Any other error cancels them.
        """
        try:
            for job, size in jobs:
                while self._is_running() and not self._has_capacity():
                    await self._wait_for_job_end(_PAUSE_POLL_INTERVAL_S)
                if not self._is_running():
                    break
                self._bytes_in_flight += size
                self._tasks.add(asyncio.create_task(self._run_job(job, size)))
            while self._tasks and self._is_running():
                await self._wait_for_job_end(None)
            if self._tasks and not self._crash:
                await asyncio.wait(self._tasks, timeout=_GRACE_PERIOD_S)
        finally:
            await _cancel_tasks(*self._tasks)
        if error := self._crash or self.stop_error:
            raise error

    def detect_outage(self, *, is_unmeasured: bool) -> bool:
        """Count one job's outcome. Return whether `unmeasured_streak` exceeds its maximum."""
        self.unmeasured_streak = self.unmeasured_streak + 1 if is_unmeasured else 0
        return self.unmeasured_streak > self._max_unmeasured_streak

    async def _run_job(self, job: Callable[[], Awaitable[None]], size: int) -> None:
        try:
            await job()
        except EvalsError as error:
            if not self.stop_error:
                self.stop_error = error
                self._on_stop(RunStoppedError(str(error)))
        except Exception as crash:
            self._crash = crash
        finally:
            self._bytes_in_flight -= size
            self._tasks.discard(asyncio.current_task())
            self._job_ended.set()

    def _is_running(self) -> bool:
        return not (self.stop_error or self._crash)

    def _has_capacity(self) -> bool:
        is_full = len(self._tasks) >= self._max_jobs or self._bytes_in_flight >= self._max_bytes
        return not (is_full or self._is_paused())

    async def _wait_for_job_end(self, timeout_s: float | None) -> None:
        self._job_ended.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._job_ended.wait()


async def run_with_background(
    foreground: Coroutine[Any, Any, None], background: Coroutine[Any, Any, None]
) -> None:
    """Run both until `foreground` ends or either raises, then cancel `foreground` first."""
    background_task = asyncio.create_task(background)
    foreground_task = asyncio.create_task(foreground)
    try:
        tasks = (background_task, foreground_task)
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
    finally:
        # In this order, `background` still stores what arrives while calls are being cancelled.
        await _cancel_tasks(foreground_task)
        await _cancel_tasks(background_task)


async def run_uncancellable(coroutine: Coroutine[Any, Any, None]) -> None:
    """Await `coroutine`. If the caller is cancelled, it continues and its error is dropped."""
    task = asyncio.create_task(coroutine)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    await asyncio.shield(task)


def run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the result of `coroutine`, run on a new event loop, also inside a notebook's loop.

    SIGINT and SIGTERM cancel it, let it clean up, and raise KeyboardInterrupt.
    """
    _raise_open_file_limit()
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_in_thread(coroutine)
    try:
        return uvloop.run(_cancel_on_signal(coroutine))
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None


def _run_in_thread[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the result of `coroutine`. A KeyboardInterrupt in the caller's thread cancels it."""
    interrupted: Future[None] = Future()

    async def run_until_interrupted() -> T:
        task = asyncio.create_task(coroutine)
        asyncio.wrap_future(interrupted).add_done_callback(lambda _: task.cancel())
        return await task

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(lambda: run_coroutine(run_until_interrupted())).result()
        except KeyboardInterrupt:
            interrupted.set_result(None)
            raise


async def _cancel_tasks(*tasks: asyncio.Task[None]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _raise_open_file_limit() -> None:
    """Each call in flight holds a socket, and macOS allows 256 by default."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_unlimited = hard == resource.RLIM_INFINITY
    required = _MIN_OPEN_FILE_LIMIT if is_unlimited else min(hard, _MIN_OPEN_FILE_LIMIT)
    if 0 <= soft < required:
        resource.setrlimit(resource.RLIMIT_NOFILE, (required, hard))


async def _cancel_on_signal[T](coroutine: Coroutine[Any, Any, T]) -> T:
    if threading.current_thread() is not threading.main_thread():
        return await coroutine
    task, loop = asyncio.create_task(coroutine), asyncio.get_running_loop()
    is_interrupted = False

    def handle_signal(*_: object) -> None:
        nonlocal is_interrupted
        if not is_interrupted:
            is_interrupted = True
            loop.call_soon_threadsafe(task.cancel)

    previous_handlers = {
        number: signal.signal(number, handle_signal) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        result = await task
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if is_interrupted:
        # The signal arrived too late to cancel the task.
        raise asyncio.CancelledError
    return result
