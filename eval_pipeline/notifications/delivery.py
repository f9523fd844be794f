"""Delivers the outbox to every channel: at least once, in order, and with retries.

Each channel has its own thread, time limit and stored state, so that one channel's outage
neither delays nor repeats another's messages.
"""

import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from eval_pipeline.notifications.channel import Channel, DeliveryError, list_configured_channels
from eval_pipeline.redaction import Redactor
from eval_pipeline.store import outbox
from eval_pipeline.store.database import Store
from eval_pipeline.store.outbox import MessageContent, OutboxMessage
from eval_pipeline.store.records import is_pending
from eval_pipeline.suite.schema import SuiteFile

# By suite name. A suite that is absent or None gets each channel's shared destination.
SuiteSpecs = Mapping[str, SuiteFile | None]

# No new attempt starts after this time.
_TIME_LIMIT_S = 5
# A killed sender's message is retried after this time.
_LEASE_DURATION = timedelta(seconds=60)
_MAX_RETRY_DELAY = timedelta(hours=1)
# A message is stale once its alert has been closed for this long.
_STALE_AFTER = timedelta(days=1)
_MAX_DIGEST_TITLES = 10


class DeliveryResult(NamedTuple):
    """How many messages some channel accepted, how many remain, and the redacted errors."""

    sent: int
    pending: int
    errors: list[str]


def deliver_messages(
    store: Store, specs: SuiteSpecs, now: datetime, override: str | None = None
) -> DeliveryResult:
    """Send the messages that are due at `now`. Those that fail or have no destination remain.

    `override` replaces the destination of reports, in the channels that support it.
    """
    messages, channels = outbox.list_undelivered_messages(store), list_configured_channels()
    if not (messages and channels):
        return DeliveryResult(0, len(messages), [])
    senders = [_ChannelSender(store, channel, specs, now, override) for channel in channels]
    with ThreadPoolExecutor(len(senders)) as executor:
        list(executor.map(lambda sender: sender.send_messages(messages), senders))
    # Completion is derived from stored state, so the next call repeats it after a kill.
    messages = outbox.list_undelivered_messages(store)
    if delivered_ids := [each.id for each in messages if _is_delivered(each, senders, now)]:
        outbox.mark_delivered(store, delivered_ids, now)
    return DeliveryResult(
        sent=len({message_id for sender in senders for message_id in sender.sent_ids}),
        pending=len(messages) - len(delivered_ids),
        errors=[error for sender in senders for error in sender.errors],
    )


def drain_outbox(store: Store, specs: SuiteSpecs, override: str | None) -> DeliveryResult:
    """Repeat `deliver_messages` while it makes progress, and return the total sent."""
    sent_count = 0
    while True:
        result = deliver_messages(store, specs, datetime.now(UTC), override)
        sent_count += result.sent
        if not (result.sent and result.pending):
            return result._replace(sent=sent_count)


def send_page_directly(specs: SuiteSpecs, content: MessageContent, now: datetime) -> None:
    """Send `content` once to each page destination of `specs`, with no outbox and no retry."""
    template = OutboxMessage(0, "", "store", "alert", True, content, now)

    def send_to_channel(channel: Channel[Any]) -> None:
        suites = {
            channel.resolve_destination(spec, page=True): name for name, spec in specs.items()
        }
        for destination, suite in suites.items():
            if destination is not None:
                with suppress(DeliveryError):
                    channel.send_message(destination, replace(template, suite=suite), specs[suite])

    with ThreadPoolExecutor() as executor:
        list(executor.map(send_to_channel, list_configured_channels()))


class _ChannelSender:
    """One pass over the outbox for one channel."""

    def __init__(
        self,
        store: Store,
        channel: Channel[Any],
        specs: SuiteSpecs,
        now: datetime,
        override: str | None,
    ) -> None:
        self._store, self._channel, self._specs = store, channel, specs
        self._now, self._override = now, override
        self._deadline = time.monotonic() + _TIME_LIMIT_S
        self.sent_ids: list[int] = []
        self.errors: list[str] = []

    def is_outstanding(self, message: OutboxMessage) -> bool:
        """Return True if this channel has a destination for `message`, and has not received it."""
        name = self._channel.name
        if message.channel not in (None, name) or message.get_delivery(name).done_at:
            return False
        return self._resolve_destination(message) is not None

    def send_messages(self, messages: Sequence[OutboxMessage]) -> None:
        """Send the outstanding `messages`. A failure blocks those that must not overtake it."""
        outstanding = list(filter(self.is_outstanding, messages))
        if self._channel.summarizes_stale_messages and self._summarize_stale_messages(outstanding):
            messages = outbox.list_undelivered_messages(self._store)
        blocked_destinations: set[Hashable] = set()
        blocked_alerts: set[tuple[str, str]] = set()
        # Pages go first, so that an unreachable report destination cannot use up the time limit.
        for message in sorted(
            filter(self.is_outstanding, messages), key=lambda each: not each.page
        ):
            destination, alert = self._resolve_destination(message), (message.suite, message.key)
            if time.monotonic() > self._deadline:
                return
            if destination in blocked_destinations or alert in blocked_alerts:
                continue
            held_until = message.get_delivery(self._channel.name).held_until
            is_held = is_pending(held_until, self._now, _MAX_RETRY_DELAY)
            try:
                if is_held or not self._send_with_retries(message, destination):
                    blocked_destinations.add(destination)
            except DeliveryError as error:
                self.errors.append(Redactor()(str(error)))
                if error.is_message_specific:
                    blocked_alerts.add(alert)
                else:
                    blocked_destinations.add(destination)

    def _resolve_destination(self, message: OutboxMessage) -> Hashable:
        spec = self._specs.get(message.suite)
        return self._channel.resolve_destination(spec, page=message.page, override=self._override)

    def _send_with_retries(self, message: OutboxMessage, destination: Hashable) -> bool:
        """Return False if another process has claimed `message`.

        A requested delay is awaited only if it ends within the time limit.
        """
        store, name, now = self._store, self._channel.name, self._now
        attempts = message.get_delivery(name).attempts
        while outbox.claim_delivery(store, message.id, name, attempts, now + _LEASE_DURATION):
            attempts += 1
            try:
                self._channel.send_message(destination, message, self._specs.get(message.suite))
            except DeliveryError as error:
                delay = min(timedelta(seconds=error.retry_after_s), _MAX_RETRY_DELAY)
                retry_at = now + delay if delay else None
                outbox.mark_failed(store, message.id, name, Redactor()(str(error)), retry_at)
                if not delay or time.monotonic() + error.retry_after_s > self._deadline:
                    raise
                time.sleep(error.retry_after_s)
            else:
                outbox.mark_sent(store, message.id, name, now)
                self.sent_ids.append(message.id)
                return True
        return False

    def _summarize_stale_messages(self, messages: Sequence[OutboxMessage]) -> bool:
        """Replace each suite's stale `messages` with one digest. Return True if any were."""
        by_suite: dict[str, list[OutboxMessage]] = defaultdict(list)
        unsent_alerts: set[tuple[str, str]] = set()
        for message in messages:
            if _is_stale(message, self._now):
                if message.kind == "alert":
                    unsent_alerts.add((message.suite, message.key))
                # The recovery of an alert that was sent is always sent, however late.
                if message.kind != "recovery" or (message.suite, message.key) in unsent_alerts:
                    by_suite[message.suite].append(message)
        backlogs = [backlog for backlog in by_suite.values() if len(backlog) > 1]
        for backlog in backlogs:
            latest = backlog[-_MAX_DIGEST_TITLES:]
            lines = [f"{each.queued_at:%Y-%m-%d}: {each.content.title}" for each in latest]
            title = f"{len(backlog)} earlier messages were not delivered; their alerts are closed"
            digest = MessageContent(title, ["The latest:", *lines])
            outbox.replace_with_digest(self._store, backlog, self._channel.name, digest, self._now)
        return bool(backlogs)


def _is_stale(message: OutboxMessage, now: datetime) -> bool:
    return message.closed_at is not None and now - message.closed_at > _STALE_AFTER


def _is_delivered(message: OutboxMessage, senders: Sequence[_ChannelSender], now: datetime) -> bool:
    """Return True if some channel has received `message`, and no other still needs it.

    A channel that failed in another process may not be configured in this one. Since it may
    also have been removed, it keeps the message only until that is stale.
    """
    is_done = [state.done_at is not None for state in message.deliveries.values()]
    if not any(is_done) or any(sender.is_outstanding(message) for sender in senders):
        return False
    return all(is_done) or _is_stale(message, now)
