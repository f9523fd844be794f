"""The life of a batch, which is the same for both vendors."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from eval_pipeline_tests.support.provider.models import Models
from eval_pipeline_tests.support.provider.recorded import Json, Recorded
from eval_pipeline_tests.support.provider.script import Action, Drop, Hang, Respond, Say, failure

WINDOW_S = 24 * 3600


@dataclass
class Result:
    custom_id: str
    kind: Literal["succeeded", "errored", "expired", "canceled"]
    response: Respond | None = None


@dataclass
class Batch:
    id: str
    items: list[Recorded]
    submitted: Json = field(default_factory=dict)
    created_at: float = field(default_factory=time.time)
    ended_at: float | None = None
    canceled: bool = False
    error_code: str | None = None
    results: list[Result] = field(default_factory=list)

    def count(self, kind: str) -> int:
        return sum(result.kind == kind for result in self.results)


class Batches:
    def __init__(self, models: Models, intercept: Callable[[Recorded], Action | None]) -> None:
        self.models = models
        self.intercept = intercept
        self.by_id: dict[str, Batch] = {}

    def list_newest_first(self, id_prefix: str) -> list[Batch]:
        return [batch for batch in reversed(self.by_id.values()) if batch.id.startswith(id_prefix)]

    def cancel(self, batch: Batch) -> None:
        if not batch.ended_at:
            batch.canceled, batch.ended_at = True, time.time()
            batch.results = [Result(item.custom_id, "canceled") for item in batch.items]

    def finish_due_batches(self) -> None:
        options, now = self.models.options, time.time()
        for batch in self.by_id.values():
            if batch.ended_at:
                continue
            if batch.error_code:
                batch.ended_at = now
            elif not options.hold_batches and now >= batch.created_at + options.batch_seconds:
                batch.ended_at, batch.results = now, self._process_items(batch.items)

    def _process_items(self, items: list[Recorded]) -> list[Result]:
        options = self.models.options
        mishaps = iter(
            [Drop()] * options.batch_drop
            + [failure(500, "api_error", "server_error")] * options.batch_error
            + [Hang()] * options.batch_expire
        )
        results = []
        for item in items:
            action = next(mishaps, None) or self.intercept(item)
            if action is None or isinstance(action, Say):
                action = self.models.call_in_batch(item, action)
            if isinstance(action, Respond):
                kind = "succeeded" if action.status == 200 else "errored"
                results.append(Result(item.custom_id, kind, action))
            elif isinstance(action, Hang):
                results.append(Result(item.custom_id, "expired"))
        # The first goes last, so that the order is never the submitted one by luck.
        rest = results[1:]
        self.models.random.shuffle(rest)
        return rest + results[:1]
