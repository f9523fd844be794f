"""Subprocesses that run users' code and cannot outlive the pipeline, and a pool of them."""

import asyncio
import copy
import fcntl
import json
import os
import signal
import subprocess
import termios
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from eval_pipeline.answer import Json, decode_json
from eval_pipeline.errors import ApplicationError, EvalsError, RunStoppedError, TransientError
from eval_pipeline.targets.base import MAX_REPLY_BYTES

WORKER_SCRIPT = str(Path(__file__).resolve().with_name("worker.py"))
# Start-up may take this long even if the timeout of a call is shorter.
MIN_STARTUP_TIMEOUT_S = 30
TAIL_BYTES = 2000
_GRACE_PERIOD_S = 1
# The worker script escapes a reply a second time, which can double its size.
_MAX_LINE_BYTES = 3 * MAX_REPLY_BYTES
# Only the pipeline holds the write end of the watchdog's stdin, so `read` returns when it dies.
_WATCHDOG_ARGV = ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -9 0"]


class ProcessGroup:
    """Runs `argv` in a process group that is killed by `kill`, or when the pipeline dies."""

    def __init__(
        self,
        argv: Sequence[str],
        directory: Path,
        environment: Mapping[str, str],
        streams: tuple[int, int, int | None],
    ) -> None:
        self._watchdog = subprocess.Popen(
            _WATCHDOG_ARGV,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={},
            process_group=0,
        )
        stdin, stdout, stderr = streams
        try:
            self.process = subprocess.Popen(
                argv,
                cwd=directory,
                env=environment,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                process_group=self._watchdog.pid,
            )
        except (OSError, ValueError) as error:
            self._watchdog.communicate()
            raise RunStoppedError(
                f"cannot start {argv[0]}: {error}. Check that it is installed and executable."
            ) from None

    def kill(self) -> None:
        """Kill the process and all its descendants. Idempotent."""
        import psutil  # Slow to import, and most runs start no subprocess.

        if self._watchdog.returncode is not None:
            return
        descendants = []  # Some may have left the group.
        with suppress(psutil.Error):
            if self.process.returncode is None:
                descendants = psutil.Process(self.process.pid).children(recursive=True)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._watchdog.pid, signal.SIGKILL)
        self.process.kill()
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()
        self._watchdog.communicate()


class LineProcess:
    """A subprocess that reads lines, and whose stdout lines are passed to `on_line`.

    Its stderr goes to `output_tail`, or with `inherit_stderr` to the pipeline's stderr.
    """

    def __init__(
        self,
        argv: Sequence[str],
        directory: Path,
        environment: Mapping[str, str],
        on_line: Callable[[bytes], None],
        inherit_stderr: bool = False,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_line = on_line
        self._write_buffer, self._partial_line, self._tail = bytearray(), bytearray(), b""
        self.overflowed = False
        self._unread_bytes_at_exit = 0
        self.exited: asyncio.Future[int] = self._loop.create_future()
        # The parent keeps the child's end of stdin open, to count the unread bytes.
        self._child_stdin, self._stdin = os.pipe()
        (self._stdout, child_stdout), (self._stderr, child_stderr) = os.pipe(), os.pipe()
        self._open_descriptors = [self._child_stdin, self._stdin, self._stdout, self._stderr]
        try:
            streams = (self._child_stdin, child_stdout, None if inherit_stderr else child_stderr)
            self._group = ProcessGroup(argv, directory, environment, streams)
        except BaseException:
            self._close_descriptors(*self._open_descriptors)
            raise
        finally:
            os.close(child_stdout)
            os.close(child_stderr)
        for descriptor in (self._stdin, self._stdout, self._stderr):
            os.set_blocking(descriptor, False)
        for descriptor in (self._stdout, self._stderr):
            self._loop.add_reader(descriptor, self._read_pipe, descriptor)
        threading.Thread(target=self._wait_for_exit, daemon=True).start()

    def send_line(self, line: bytes) -> None:
        """Write `line` and a newline to stdin, without blocking."""
        if self._stdin in self._open_descriptors:
            self._write_buffer += line + b"\n"
            self._flush_stdin()

    def count_unread_bytes(self) -> int:
        """Return the number of bytes that were sent and that the process has not read."""
        if self._child_stdin not in self._open_descriptors:
            return self._unread_bytes_at_exit
        count_buffer = bytearray(4)
        fcntl.ioctl(self._child_stdin, termios.FIONREAD, count_buffer)
        return memoryview(count_buffer).cast("i")[0] + len(self._write_buffer)

    def append_to_tail(self, output: bytes) -> None:
        """Add `output` to `output_tail`, which keeps the last `TAIL_BYTES` bytes."""
        self._tail = (self._tail + output)[-TAIL_BYTES:]

    def clear_tail(self) -> None:
        """Empty `output_tail`."""
        self._tail = b""

    @property
    def output_tail(self) -> str:
        """The end of the process's diagnostic output."""
        return self._tail.decode(errors="replace").strip()

    def describe_exit(self) -> str:
        """Return an error message with the exit status and `output_tail`."""
        status = self.exited.result()
        cause = f"status {status}" if status >= 0 else f"signal: {signal.strsignal(-status)}"
        return f"the application's process ended ({cause})\n{self.output_tail}".strip()

    def kill(self) -> None:
        """Kill the process and all its descendants."""
        self._group.kill()

    async def close(self, grace_period_s: float) -> None:
        """Close stdin, wait up to `grace_period_s` for logs to be flushed, and kill the process."""
        self._close_descriptors(self._stdin)
        try:
            await asyncio.wait([self.exited], timeout=grace_period_s)
        finally:
            self.kill()
        await asyncio.wait([self.exited])

    def _flush_stdin(self) -> None:
        with suppress(BlockingIOError):
            del self._write_buffer[: os.write(self._stdin, self._write_buffer)]
        if self._write_buffer:
            self._loop.add_writer(self._stdin, self._flush_stdin)
        else:
            self._loop.remove_writer(self._stdin)

    def _read_pipe(self, descriptor: int) -> bool:
        try:
            chunk = os.read(descriptor, 1 << 16)
        except BlockingIOError:
            return False
        if not chunk:
            self._close_descriptors(descriptor)
        elif descriptor == self._stderr:
            self.append_to_tail(chunk)
        elif not self.overflowed:
            self._partial_line += chunk
            if b"\n" in chunk:
                *lines, self._partial_line = self._partial_line.split(b"\n")
                for line in lines:
                    self._on_line(bytes(line))
            if len(self._partial_line) > _MAX_LINE_BYTES:
                self.overflowed, self._partial_line = True, bytearray()
                self.kill()
        return bool(chunk)

    def _wait_for_exit(self) -> None:
        # End of file on stdout is not a signal of exit: a descendant may keep the pipe open.
        status = self._group.process.wait()
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._handle_exit, status)

    def _handle_exit(self, status: int) -> None:
        self.kill()
        for descriptor in (self._stdout, self._stderr):
            while descriptor in self._open_descriptors and self._read_pipe(descriptor):
                pass
        if self._partial_line:
            self._on_line(bytes(self._partial_line))
        self._unread_bytes_at_exit = self.count_unread_bytes()
        self._close_descriptors(*self._open_descriptors)
        self.exited.set_result(status)

    def _close_descriptors(self, *descriptors: int) -> None:
        for descriptor in descriptors:
            if descriptor in self._open_descriptors:
                self._open_descriptors.remove(descriptor)
                self._loop.remove_reader(descriptor)
                self._loop.remove_writer(descriptor)
                os.close(descriptor)


class WorkerProcess(ABC):
    """A member of a `ProcessPool`."""

    process: LineProcess
    started = False
    # Set when a call is abandoned. The worker gets no new call, and is killed after its last one.
    retired = False
    active_calls = 0

    @abstractmethod
    async def start(self, first_request: Json) -> None:
        """Wait for start-up, or raise its error. `first_request` is that of the first call."""

    @property
    def available(self) -> bool:
        """Whether the worker may be given a new call."""
        return not self.retired and not self.process.exited.done()


class PythonWorker(WorkerProcess):
    """A process that runs `WORKER_SCRIPT`. Replies are matched to requests by their call id."""

    def __init__(
        self,
        argv: Sequence[str],
        directory: Path,
        environment: Mapping[str, str],
        inherit_stderr: bool = False,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._has_handshake = False
        # A result of None means that there will be no reply.
        self._pending: dict[int, asyncio.Future[Json | None]] = {}
        self.process = LineProcess(argv, directory, environment, self._parse_line, inherit_stderr)
        self.process.exited.add_done_callback(self._abort_pending_calls)

    def _send_request(self, call_id: int, request: Json) -> asyncio.Future[Json | None]:
        """Return the future reply to `request`. The caller removes it from `_pending`."""
        reply = self._pending[call_id] = self._loop.create_future()
        if self.process.exited.done():
            reply.set_result(None)
        self.process.send_line(json.dumps({"call": call_id, **request}, default=str).encode())
        return reply

    def _parse_line(self, line: bytes) -> None:
        if not self._has_handshake:  # Until then, site customisations may print anything.
            self._has_handshake = line.startswith(b'{"hello": true')
        if self._has_handshake and line.endswith(b"]}"):  # A crash may truncate the last line.
            self._handle_message(decode_json(line))

    def _handle_message(self, message: Json) -> None:
        self._resolve_call(message.get("call", -1), message)

    def _resolve_call(self, call_id: int, message: Json | None) -> None:
        reply = self._pending.get(call_id)
        if reply and not reply.done():
            reply.set_result(message)

    def _abort_pending_calls(self, _: object) -> None:
        for call_id in self._pending:
            self._resolve_call(call_id, None)


class ProcessPool[WorkerT: WorkerProcess]:
    """Starts up to `max_size` workers on demand. Unless `shared`, each has one call at a time."""

    def __init__(
        self,
        create_worker: Callable[[], WorkerT],
        timeout_s: float,
        max_size: int,
        shared: bool = False,
    ) -> None:
        self.max_size = max_size
        # Once a worker has started, a later failure to start is not attributed to the commit.
        self.has_started = False
        self._create_worker, self._shared = create_worker, shared
        self._startup_timeout_s = max(timeout_s, MIN_STARTUP_TIMEOUT_S)
        self._workers: list[WorkerT] = []
        self._changed = asyncio.Event()
        self._startup_error: Exception | None = None
        self._cannot_grow = False

    @asynccontextmanager
    async def acquire(self, request: Json) -> AsyncIterator[WorkerT]:
        """Yield a started worker for one call with `request`."""
        while True:
            worker = await self._select_worker()
            worker.active_calls += 1
            try:
                if worker.started or await self._start_worker(worker, request):
                    yield worker
                    return
            finally:
                worker.active_calls -= 1
                worker.retired |= not worker.started
                if worker.retired and not worker.active_calls:
                    worker.process.kill()
                self._changed.set()

    async def close(self, grace_period_s: float = _GRACE_PERIOD_S) -> None:
        """Stop every worker, after waiting up to `grace_period_s` for it to exit."""
        await asyncio.gather(*(worker.process.close(grace_period_s) for worker in self._workers))

    async def _select_worker(self) -> WorkerT:
        while not self._startup_error:
            available = [worker for worker in self._workers if worker.available]
            for worker in available:
                if worker.started and (self._shared or not worker.active_calls):
                    return worker
            # Start-ups compete for the CPU, and fast calls need few workers, so limit them.
            max_starting = (os.cpu_count() or 1) if self.has_started else 1
            has_capacity = len(available) < (1 if self._cannot_grow else self.max_size)
            if has_capacity and sum(not worker.started for worker in available) < max_starting:
                self._workers = [
                    worker for worker in self._workers if not worker.process.exited.done()
                ]
                self._workers.append(self._create_worker())
                return self._workers[-1]
            self._changed.clear()
            await self._changed.wait()
        raise copy.copy(self._startup_error)

    async def _start_worker(self, worker: WorkerT, request: Json) -> bool:
        """Return False if `worker` failed to start and another worker can take the call."""
        try:
            try:
                async with asyncio.timeout(self._startup_timeout_s):
                    await worker.start(request)
            except TimeoutError:
                message = f"the application did not start within {self._startup_timeout_s:g} s"
                raise ApplicationError(f"{message}\n{worker.process.output_tail}".strip()) from None
        except (ApplicationError, EvalsError) as failure:
            if not self.has_started:
                self._startup_error = failure
                raise
            if any(other.started and other.available for other in self._workers):
                self._cannot_grow = True  # For example, it binds a port or holds a lock.
                return False
            raise TransientError(f"the application failed to restart: {failure}") from None
        worker.started = self.has_started = True
        self._changed.set()
        return True
