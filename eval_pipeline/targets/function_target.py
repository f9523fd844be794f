"""A function object of the calling process, such as a notebook's, as the system under test.

Unlike `PythonTarget`, it has no process of its own, so the function may use any of its globals.
"""

import asyncio
import inspect
import re
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

from eval_pipeline.answer import Answer, Json, decode_json
from eval_pipeline.errors import ApplicationError, RunStoppedError
from eval_pipeline.targets.base import (
    MAX_REPLY_BYTES,
    TOO_LARGE,
    ApplicationTarget,
    format_timeout_message,
    parse_reply,
)
from eval_pipeline.targets.error_classification import classify_exception
from eval_pipeline.targets.worker import encode_reply, serialize_error

type TargetFunction = Callable[[Json], Any]

_EVENT_LOOP_ERROR = re.compile(
    r"(bound|attached) to a different (event )?loop|Event loop is closed"
)


class FunctionTarget(ApplicationTarget):
    """Calls `function` in a thread, and awaits its result if that is awaitable.

    A call that exceeds `timeout_s` is an error. `directory` holds the application's own modules.
    """

    def __init__(self, function: TargetFunction, timeout_s: float, directory: Path) -> None:
        self._function, self._timeout_s, self._directory = function, timeout_s, directory

    @property
    def unverified(self) -> str | None:
        return "the target is a function of the calling process"

    async def call(self, request: Json) -> Answer:
        started_at, deadline = perf_counter(), asyncio.timeout(self._timeout_s)
        try:
            async with deadline:
                reply = await asyncio.wrap_future(self._start_call(request))
                if inspect.isawaitable(reply):
                    future = asyncio.run_coroutine_threadsafe(_await(reply), _get_function_loop())
                    reply = (await asyncio.wrap_future(future)).result()
            latency_s, text = perf_counter() - started_at, encode_reply(reply)
            reply = decode_json(text)
        except (Exception, SystemExit) as error:
            if deadline.expired():
                raise ApplicationError(format_timeout_message(self._timeout_s)) from None
            _raise_on_event_loop_error(error)
            raise classify_exception(serialize_error(error), self._directory) from None
        if len(text.encode(errors="replace")) > MAX_REPLY_BYTES:
            raise ApplicationError(TOO_LARGE)
        return parse_reply(reply, latency_s)

    async def close(self) -> None:
        """There is nothing to release: a thread ends with its call."""

    def _start_call(self, request: Json) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        # A copy, because the function may modify its argument.
        argument = decode_json(encode_reply(request))

        def call_function() -> None:
            try:
                future.set_result(self._function(argument))
            except StopIteration as error:
                # An asyncio future cannot hold this exception.
                future.set_exception(RuntimeError(f"the function raised {error!r}"))
            except BaseException as error:
                future.set_exception(error)

        # A daemon thread, so that a call that never returns does not block the interpreter's exit.
        threading.Thread(target=call_function, daemon=True).start()
        return future


@cache
def _get_function_loop() -> asyncio.AbstractEventLoop:
    """Return one loop for the process, so that async clients outlive an experiment."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _await(awaitable: Awaitable[Any]) -> Future[Any]:
    """Return the outcome of `awaitable` in a future, since SystemExit would stop the loop."""
    outcome: Future[Any] = Future()
    try:
        outcome.set_result(await awaitable)
    except (Exception, SystemExit) as error:
        outcome.set_exception(error)
    return outcome


def _raise_on_event_loop_error(error: BaseException) -> None:
    """Raise RunStoppedError if `error` comes from an object of the caller's own event loop."""
    text = "".join(traceback.format_exception(error))
    if match := _EVENT_LOOP_ERROR.search(text):
        raise RunStoppedError(
            f"the function uses a client or lock of another event loop ({match[0]}). "
            "Create a new one that no cell has awaited, or create it inside the function"
        )
