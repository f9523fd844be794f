"""The fake provider inside a test's own process."""

import asyncio
import socket
import threading
from collections.abc import Callable
from typing import Any, Self

from aiohttp import web

from eval_pipeline_tests.support.provider.options import Options
from eval_pipeline_tests.support.provider.recorded import Json, Recorded
from eval_pipeline_tests.support.provider.script import Action, failure
from eval_pipeline_tests.support.provider.server import BACKLOG, HOST, Server


def build_provider_environment(url: str) -> dict[str, str]:
    """The variables that point both SDKs at a fake provider."""
    return {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "sk-fake provider-openai",
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "sk-fake provider-anthropic",
    }


class FakeProvider:
    """A context manager that serves on a free loopback port, with no latency unless asked.

    `intercept` sees every request and every item of a batch, on the server's thread. It returns
    None for the usual answer. If it raises, the `with` block raises the same when it ends,
    as it does for a reply of the server's own that fails validation against the SDK's type.
    `requests` holds the HTTP requests, and `batch_items` what was submitted in batches.
    """

    def __init__(self, **options: Any) -> None:
        self.options = Options(**{"gen_latency": 0, "judge_latency": 0, **options})
        self.intercept: Callable[[Recorded], Action | None] | None = None
        self.requests: list[Recorded] = []
        self._server = Server(self.options, self._record_request)
        self.posts = self._server.posts
        self._intercept_errors: list[Exception] = []

    def __enter__(self) -> Self:
        # Listening first means that a client may connect before the thread has started.
        listener = socket.create_server((HOST, 0), backlog=BACKLOG)
        self.url = f"http://{HOST}:{listener.getsockname()[1]}"
        self.env = build_provider_environment(self.url)
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=(listener,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
        if errors := self._intercept_errors + self._server.invalid_replies:
            raise errors[0]

    @property
    def batch_items(self) -> list[Recorded]:
        return [item for batch in list(self._server.batches.by_id.values()) for item in batch.items]

    def release_batches(self) -> None:
        self.options.hold_batches = False

    def ledger(self) -> Json:
        """As GET /ledger, but a count that never moved reads as 0."""
        if not self._thread.is_alive():
            return self._server.build_ledger()

        async def read() -> Json:
            return self._server.build_ledger()

        return asyncio.run_coroutine_threadsafe(read(), self._loop).result()

    def _record_request(self, request: Recorded) -> Action | None:
        if request.custom_id is None:
            self.requests.append(request)
        try:
            return self.intercept(request) if self.intercept else None
        except Exception as error:
            self._intercept_errors.append(error)
            return failure(400, "invalid_request_error", f"the test's intercept raised {error!r}")

    def _run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        runner = web.AppRunner(
            self._server.build_application(), access_log=None, shutdown_timeout=0.01
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=BACKLOG).start()
        await self._closing.wait()
        await runner.cleanup()
