"""Delivery to Slack and to a second channel."""

import threading
from datetime import UTC, datetime, timedelta

import pytest

from eval_pipeline.notifications import channel
from eval_pipeline.notifications.channel import Channel, DeliveryError
from eval_pipeline.notifications.delivery import deliver_messages
from eval_pipeline.store.alerts import close_alert, open_alert, post_report

NOW = datetime(2027, 3, 1, tzinfo=UTC)


class PagerChannel(Channel[str]):
    """Accepts pages only. `before_send` runs at the start of each attempt."""

    name = "pager"
    setup_hint = "The pager is not configured"

    def __init__(self):
        self.titles, self.is_enabled, self.before_send = [], True, lambda: None

    def is_configured(self):
        return self.is_enabled

    def resolve_destination(self, spec, *, page, override=None):
        return "on-call" if page else None

    def send_message(self, destination, message, spec):
        self.before_send()
        self.titles.append(message.content.title)


def raise_outage():
    raise DeliveryError("the pager is down")


@pytest.fixture
def pager(monkeypatch):
    pager = PagerChannel()
    channels = [pager, *channel.load_channels()]
    monkeypatch.setattr(channel, "load_channels", lambda: channels)
    return pager


def test_one_channels_outage_does_not_repeat_anothers_messages(store, slack, pager):
    open_alert(store, "shop", "k", "Down", [], NOW)
    close_alert(store, "shop", "k", "Back", NOW)
    post_report(store, "shop", "r", "Score", [], NOW)
    pager.before_send = raise_outage
    assert deliver_messages(store, {}, NOW) == (3, 2, ["the pager is down"])
    assert deliver_messages(store, {}, NOW) == (0, 2, ["the pager is down"])
    pager.before_send = lambda: None
    assert deliver_messages(store, {}, NOW) == (2, 0, [])
    assert pager.titles == ["Down", "Back"]
    assert [text.split()[-1] for text in slack.list_texts()] == ["Down", "Back", "Score"]


def test_a_blocked_channel_does_not_delay_another(store, slack, pager):
    slack_request, wait_results = threading.Event(), []
    slack.on_request = slack_request.set
    pager.before_send = lambda: wait_results.append(slack_request.wait(timeout=30))
    open_alert(store, "shop", "k", "Down", [], NOW)
    assert deliver_messages(store, {}, NOW) == (1, 0, [])
    assert wait_results == [True]


def test_a_digest_goes_only_to_the_channel_that_missed_the_messages(store, slack, pager):
    open_alert(store, "shop", "k", "Down", [], NOW)
    close_alert(store, "shop", "k", "Back", NOW)
    slack.failures.append((503, "down", {}))
    deliver_messages(store, {}, NOW)
    pager.resolve_destination = lambda *_, **__: "on-call"
    assert deliver_messages(store, {}, NOW + timedelta(days=2)) == (1, 0, [])
    assert ["2 earlier messages" in text for text in slack.list_texts()] == [True]
    assert pager.titles == ["Down", "Back"]


def test_a_failed_page_is_kept_by_a_process_without_that_channel_until_stale(store, slack, pager):
    open_alert(store, "shop", "k", "Down", [], NOW)
    pager.before_send = raise_outage
    deliver_messages(store, {}, NOW)
    pager.is_enabled = False
    assert deliver_messages(store, {}, NOW) == (0, 1, [])
    close_alert(store, "shop", "k", "Back", NOW)
    assert deliver_messages(store, {}, NOW + timedelta(days=2)) == (1, 0, [])
