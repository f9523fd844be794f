"""Runs users' Python checks in subprocesses, so that a timeout can terminate them."""

import asyncio
import itertools
import sys
from dataclasses import asdict
from pathlib import Path

from eval_pipeline.answer import Answer, Json
from eval_pipeline.checks.base import FunctionResult
from eval_pipeline.settings import build_application_environment
from eval_pipeline.suite.case import Case
from eval_pipeline.suite.loading import Suite
from eval_pipeline.targets.process import WORKER_SCRIPT, ProcessPool, PythonWorker

_MAX_WORKERS = 4
_IMPORT_TIMEOUT_S = 120


class PythonCheckRunner:
    """Runs the Python checks of `suite`. No process starts before the first call."""

    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._pool = ProcessPool(lambda: _CheckWorker(suite.root), _IMPORT_TIMEOUT_S, _MAX_WORKERS)
        # The pool wakes all its waiters on each release. The semaphore wakes only one.
        self._semaphore = asyncio.Semaphore(_MAX_WORKERS)

    async def run(
        self, function: str, arguments: Json, timeout_s: float, case: Case, answer: Answer
    ) -> FunctionResult:
        """Return the result of `function`, such as "rules:short", for `answer`.

        It has no verdict and no score if the check crashed or exceeded `timeout_s`.
        """
        module = self._suite.check_files.modules[function]
        request = {
            "function": function.rpartition(":")[2],
            "module": module,
            "arguments": arguments,
            "case": case.model_dump(exclude={"checks"}),
            "answer": asdict(answer),
        }
        async with self._semaphore, self._pool.acquire(request) as worker:
            try:
                if module not in worker.imported_modules:
                    reply = await worker.call(self._build_import_request(module), _IMPORT_TIMEOUT_S)
                    if reply["passed"] is None:
                        return FunctionResult(None, reply["reason"])
                    worker.imported_modules.add(module)
                reply = await worker.call(request, timeout_s)
            except ChildProcessError as error:
                return FunctionResult(None, f"{function} {error}")
        score = float(reply["score"]) if "score" in reply else None
        return FunctionResult(reply["passed"], reply["reason"], score, "is_binary" in reply)

    async def close(self) -> None:
        """Kill the worker processes. Call this in the event loop that called `run`."""
        await self._pool.close(grace_period_s=0)

    def _build_import_request(self, module: str) -> Json:
        return {
            "module": module,
            "import_roots": list(map(str, self._suite.search_paths.directories)),
            "sources": self._suite.check_files.sources,
        }


class _CheckWorker(PythonWorker):
    def __init__(self, directory: Path) -> None:
        argv = [sys.executable, "-B", "-P", WORKER_SCRIPT, "--checks"]
        super().__init__(argv, directory, build_application_environment(), inherit_stderr=True)
        self.imported_modules: set[str] = set()
        self._call_ids = itertools.count()

    async def start(self, first_request: Json) -> None:
        """Return at once: the timeout of the first import covers start-up."""

    async def call(self, request: Json, timeout_s: float) -> Json:
        """Return the reply to `request`. Raise ChildProcessError on exit or after `timeout_s`."""
        call_id, reply = next(self._call_ids), None
        # Unlike asyncio.timeout, this accepts a reply that arrived while the loop was blocked.
        timer = self._loop.call_later(timeout_s, self._resolve_call, call_id, None)
        try:
            reply = await self._send_request(call_id, request)
        finally:
            timer.cancel()
            self._pending.pop(call_id, None)
            self.retired = reply is None
        if reply is None:
            has_exited = self.process.exited.done()
            raise ChildProcessError(
                "ended its process" if has_exited else f"timed out after {timeout_s:g} s"
            )
        return reply
