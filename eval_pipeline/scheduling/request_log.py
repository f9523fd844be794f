"""Finds model ids that are new in the application's own log of calls."""

from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from pathlib import Path

from eval_pipeline.errors import InvalidInputError
from eval_pipeline.scheduling.liveness import PollResult, SourceHealth, close_unused_sources
from eval_pipeline.scheduling.suite_discovery import MonitoredSuite
from eval_pipeline.store.database import Store
from eval_pipeline.store.events import read_state, save_state
from eval_pipeline.store.records import Event
from eval_pipeline.store.request_log import RequestLogReader, open_request_log
from eval_pipeline.suite.watch import RequestLogSettings

_SEEN_STATE = "request_log"
_SOURCE_NAME = "the request log"


def poll_request_logs(store: Store, root: Path, suites: list[MonitoredSuite]) -> PollResult:
    """Return an event for each new model id in the logs of `suites`. Paths start at `root`."""
    result = PollResult()
    for suite in suites:
        if settings := suite.watch.request_log:
            error = None
            try:
                with open_request_log(settings, root) as log:
                    result.events += _record_new_ids(store, suite.name, settings, log)
            except InvalidInputError as cause:
                error = str(cause)
            result.record_health(
                store, SourceHealth(suite.name, _SOURCE_NAME, timedelta(hours=1)), error
            )
        elif suite.spec:
            close_unused_sources(store, suite.name, _SOURCE_NAME, [])
    return result


def _record_new_ids(
    store: Store, suite: str, settings: RequestLogSettings, log: RequestLogReader
) -> list[Event]:
    window_start = datetime.now(UTC) - timedelta(hours=settings.window_hours)
    stored = read_state(store, suite, _SEEN_STATE)
    # History ends where polling began, so an id that came during downtime is still new.
    history_end = datetime.fromisoformat(stored["past_until"]) if stored else window_start
    # A later `past_until` came from a wrong clock, and would make every id look old.
    history_end = min(history_end, window_start)
    seen = stored["ids"] if stored else []
    unseen = {
        model: calls
        for model, calls in log.count_calls_since(window_start, settings.min_calls).items()
        if model not in seen and any(fnmatchcase(model, glob) for glob in settings.models or "*")
    }
    if stored and not unseen:
        return []
    # A log that begins inside the first window cannot distinguish old ids from new ones.
    has_history = stored or log.has_calls(history_end, 1)
    new_ids = [
        m for m in unseen if has_history and not log.has_calls(history_end, settings.min_calls, m)
    ]
    now = datetime.now(UTC)
    events = [
        Event(
            key=f"request log {suite} {model}",
            kind="model_id",
            title=f"new model id in the request log: {model} ({unseen[model]} calls)",
            at=now,
            suite=suite,
            model=model,
            ages_scores=True,
        )
        for model in new_ids
    ]
    state = {"past_until": history_end.isoformat(), "ids": [*seen, *unseen]}
    save_state(store, suite, _SEEN_STATE, state, events)
    return events
