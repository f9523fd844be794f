"""Writes a run's results: its draws, its cache entries and the model ids that answered.

They are redacted and buffered, and stored periodically off the event loop.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from datetime import UTC, datetime
from time import monotonic
from typing import Any

import orjson

from eval_pipeline.answer import Json
from eval_pipeline.engine.executor import run_uncancellable
from eval_pipeline.engine.group import RunGroup
from eval_pipeline.engine.lease import Lease
from eval_pipeline.engine.request import hash_parts
from eval_pipeline.engine.spend_limiter import SpendLimiter
from eval_pipeline.errors import RunStoppedError
from eval_pipeline.redaction import Redactor
from eval_pipeline.store.database import Store, StoreUnavailableError
from eval_pipeline.store.draws import ResultBuffer, read_cached_result
from eval_pipeline.store.events import read_model_resolutions
from eval_pipeline.store.records import APPLICATION, Generation, Role, Run, Verdict

FLUSH_INTERVAL_S = 0.1
_STORE_RETRY_DELAY_S = 0.5
_STORE_OUTAGE_TIMEOUT_S = 30
_MAX_BUFFERED_ROWS, _MAX_BUFFERED_CHARACTERS = 4000, 12 * 2**20
# Fields that are looked up or compared, and so are never redacted.
_ANSWER_IDENTIFIERS = ("model", "tool_calls.name", "transcript.role")
_CHECK_IDENTIFIERS = ("name", "role")
_DOCUMENT_IDENTIFIERS = ("id", "segment", "tags", "checks.name", "checks.type", "generation.model")


class ModelVersionChangedError(RunStoppedError):
    """A resumed run's stored answers came from another model than the one that answers now."""


class StoreRetrier:
    """Retries periodic writes through a short outage of the store, such as a restart."""

    def __init__(self) -> None:
        self.is_retrying = False
        self._succeeded_at = monotonic()

    async def run(self, write: Callable[[], Awaitable[None]]) -> None:
        """Call `write` until it succeeds. Raises StoreUnavailableError 30 s after the last one."""
        while True:
            try:
                await write()
            except StoreUnavailableError:
                self.is_retrying = True
                if monotonic() - self._succeeded_at > _STORE_OUTAGE_TIMEOUT_S:
                    raise
                await asyncio.sleep(_STORE_RETRY_DELAY_S)
            else:
                self.is_retrying, self._succeeded_at = False, monotonic()
                return


class ResultWriter:
    """Writes the results of `run` and renews its lease. It survives a database restart."""

    def __init__(self, store: Store, run: Run, limiter: SpendLimiter, redactor: Redactor) -> None:
        self._store, self._run, self._limiter, self._redactor = store, run, limiter, redactor
        self._lease = Lease(run.owner)
        self._buffer, self._buffered_characters = ResultBuffer(run), 0
        self._flush_lock = asyncio.Lock()
        self._retrier = StoreRetrier()
        resolutions = read_model_resolutions(store, list(run.aliases.values()))
        self._known_aliases = {resolution.alias for resolution in resolutions}

    def is_backlogged(self) -> bool:
        """Return whether new calls must wait, because their results might not be stored."""
        return (
            self._retrier.is_retrying
            or self._buffer.row_count > _MAX_BUFFERED_ROWS
            or self._buffered_characters > _MAX_BUFFERED_CHARACTERS
        )

    def add_generation(self, generation: Generation) -> bool:
        """Buffer `generation`. Return False if a secret was redacted from its answer."""
        answer = self._encode(generation.answer, _ANSWER_IDENTIFIERS)
        if is_redacted := isinstance(answer, dict):
            answer["redacted"] = True
        error = self._redact_error(generation.error)
        self._buffer.add_generation(generation, answer=answer, error=error)
        return not is_redacted

    def add_verdict(self, verdict: Verdict) -> None:
        """Buffer `verdict`."""
        self._buffer.add_verdict(
            verdict,
            checks=self._encode(verdict.checks, _CHECK_IDENTIFIERS),
            judge_reply=self._encode(verdict.judge_reply, ()),
            cause=self._redact_error(verdict.cause),
        )

    def add_document(self, digest: str, content: Json) -> None:
        """Buffer `content`, a case or a system description, under `digest`."""
        self._buffer.add_document(digest, self._encode(content, _DOCUMENT_IDENTIFIERS))

    def add_cached_result(self, key: str, value: object) -> None:
        """Buffer `value` as the cache entry `key`, unless redaction would change it."""
        if isinstance(encoded := self._encode(value, _ANSWER_IDENTIFIERS), orjson.Fragment):
            self._buffer.add_cached_result(key, encoded, datetime.now(UTC))

    def add_model_resolution(self, role: Role, resolved: str) -> None:
        """Buffer the observation that the alias of `role` resolves to the model id `resolved`."""
        alias = self._run.aliases[role]
        suite = self._run.suite if alias.startswith(APPLICATION) else None
        # An application may use several models, so none that its first run sees is an event.
        announce = suite is None or alias in self._known_aliases
        self._buffer.add_model_resolution(alias, resolved, announce=announce, suite=suite)

    def update_run(self, **values: Any) -> None:
        """Buffer changes to the run's fields, by field name."""
        self._buffer.update_run(**values)

    async def flush_periodically(self, after_flush: Callable[[], None]) -> None:
        """Flush and call `after_flush` about ten times a second, until cancelled."""
        while True:
            await asyncio.sleep(FLUSH_INTERVAL_S)
            # A write that has begun must complete, or the final one could overtake it.
            # After a cancellation, the final flush meets any failure again and reports it.
            await run_uncancellable(self.flush())
            after_flush()

    async def flush(self) -> None:
        """Store the spend and the buffer. Raises StoreUnavailableError after a long outage."""
        async with self._flush_lock:
            buffer = self._buffer
            self._buffer, self._buffered_characters = ResultBuffer(self._run), 0
            await self._retrier.run(lambda: self._save(buffer))

    async def _save(self, buffer: ResultBuffer) -> None:
        # Spend is stored first, so that no stored result lacks its cost.
        await self._limiter.save()
        if not buffer.is_empty or self._lease.is_renewal_due:
            await asyncio.to_thread(buffer.save, self._store, datetime.now(UTC))
            self._lease.mark_renewed()

    def _redact_error(self, error: str | None) -> str | None:
        if not error:
            return error
        self._buffered_characters += len(error)
        return self._redactor.redact_error(error)

    def _encode(self, value: object, identifiers: tuple[str, ...]) -> Any:
        """Return `value` as an orjson.Fragment, or as a JSON value if a secret was redacted."""
        if value is None:
            return None
        text = orjson.dumps(value, default=str).decode()
        self._buffered_characters += len(text)
        if self._redactor.may_match(text):
            original = orjson.loads(text)
            if (redacted := self._redactor.redact_json(original, identifiers)) != original:
                return redacted
        return orjson.Fragment(text)


class ResultCache:
    """Cached answers and judge replies. A role is cached only if `scopes` has a hash for it.

    That hash covers all that its entries share, such as the model settings. The runs of
    `group` see each other's judge replies at once, before they are stored.
    """

    def __init__(
        self,
        store: Store,
        run: Run,
        writer: ResultWriter,
        scopes: dict[Role, str],
        group: RunGroup | None = None,
    ) -> None:
        self._store, self._writer, self._scopes, self._group = store, writer, scopes, group
        resolutions = read_model_resolutions(store, list(run.aliases.values())) if scopes else []
        # The ids whose alias was last seen to resolve to another.
        self._outdated_model_ids = {
            old.resolved
            for old in resolutions
            if any(new.alias == old.alias and new.last_seen > old.last_seen for new in resolutions)
        }

    def read(self, role: Role, content: object, draw: int) -> Any:
        """Return the entry of `role` for the input `content` and the index `draw`, or None."""
        if role not in self._scopes:
            return None
        key = hash_parts(self._scopes[role], content, draw)
        if self._group and key in self._group.replies:
            return self._group.replies[key]
        value = read_cached_result(self._store, key)
        return None if value is None or value["model"] in self._outdated_model_ids else value

    def write(self, role: Role, content: object, draw: int, value: object) -> None:
        """Buffer `value` as the entry of `role` for the input `content` and the index `draw`."""
        if role in self._scopes:
            key = hash_parts(self._scopes[role], content, draw)
            self._writer.add_cached_result(key, value)
            if self._group and role == "judge":
                self._group.replies[key] = value

    def lock_judge_entry(self, content: object, draw: int) -> AbstractAsyncContextManager[None]:
        """Return the lock that the group's runs hold while they read or compute this entry."""
        if not self._group:
            return nullcontext()
        return self._group.reply_locks[hash_parts(self._scopes["judge"], content, draw)]

    def disable_role(self, role: Role) -> None:
        """Stop reading and writing the entries of `role`."""
        self._scopes.pop(role, None)


class ResolvedModels:
    """Tracks the model ids that the aliases of `run` resolve to."""

    def __init__(self, run: Run, writer: ResultWriter) -> None:
        self._run, self._writer = run, writer
        self._model_ids = {role: set(ids) for role, ids in run.models.items()}

    def record(self, role: Role, resolved: str | None, *, is_live: bool) -> None:
        """Record that the model `resolved` answered for `role`.

        A cached or batched reply is not live: it does not show what the alias resolves to now.
        Raises ModelVersionChangedError if a resumed run gets a live reply from another model.
        """
        if resolved is None:
            return
        if is_live:
            self._writer.add_model_resolution(role, resolved)
        if resolved in self._model_ids.setdefault(role, set()):
            return
        if is_live and self._run.models.get(role) and not self._run.answers_from:
            raise ModelVersionChangedError(f"{self._run.aliases[role]} now resolves to {resolved}")
        self._model_ids[role].add(resolved)
        self._writer.update_run(models={role: sorted(ids) for role, ids in self._model_ids.items()})
