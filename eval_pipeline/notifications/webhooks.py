"""The channels that post JSON to another program: a signed webhook and PagerDuty's Events API.

Both name cases by id. Neither sends a case's text, a model's answer or a customer's request.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from eval_pipeline.answer import Json
from eval_pipeline.notifications.channel import (
    SEND_TIMEOUT_S,
    Channel,
    DeliveryError,
    build_http_error,
    build_message_url,
    format_title,
)
from eval_pipeline.settings import has_variable_with_prefix, read_variable
from eval_pipeline.store.outbox import OutboxMessage
from eval_pipeline.suite.schema import SuiteFile

_PAGERDUTY_URL = "https://events.pagerduty.com/v2/enqueue"
# PagerDuty's limit on a summary is 1,024, and that on an event is 512 KB.
_MAX_SUMMARY_BYTES = 1024
_MAX_DETAIL_LINES, _MAX_DETAIL_LENGTH = 40, 700
# Statuses that reject one message, so that the next may still succeed.
_PAYLOAD_STATUSES = (400, 413, 422)


@dataclass(frozen=True, slots=True)
class JsonDestination:
    """A webhook's URL or a routing key. Pages and reports are delivered independently."""

    address: str = field(repr=False)
    is_for_pages: bool = True


class WebhookChannel(Channel[JsonDestination]):
    """Posts every message to EVALS_WEBHOOK_URL, signed as Standard Webhooks specifies."""

    name = "webhook"
    setup_hint = "For a webhook, set EVALS_WEBHOOK_URL and EVALS_WEBHOOK_SECRET"
    summarizes_stale_messages = False

    def is_configured(self) -> bool:
        """Return True if EVALS_WEBHOOK_URL is set. A missing secret fails each delivery."""
        return read_variable("EVALS_WEBHOOK_URL") is not None

    def resolve_destination(
        self, spec: SuiteFile | None, *, page: bool, override: str | None = None
    ) -> JsonDestination | None:
        """Return the URL, which all suites share."""
        return JsonDestination(url, page) if (url := read_variable("EVALS_WEBHOOK_URL")) else None

    def send_message(
        self, destination: JsonDestination, message: OutboxMessage, spec: SuiteFile | None
    ) -> None:
        """Post `message`. A retry has the same `webhook-id`, and a new timestamp and signature."""
        alert_id = None if message.kind == "report" else _build_alert_id(message)
        data = {"page": message.page, "alert_id": alert_id} | _build_details(message, spec)
        event = {"type": message.kind, "timestamp": message.queued_at.isoformat(), "data": data}
        body, now = json.dumps(event), datetime.now(UTC)
        message_id = "msg_" + _compute_digest(message.id, message.suite, message.queued_at)
        headers = {
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": _sign_body(message_id, now, body),
        }
        _post_json("The webhook", destination.address, body, headers)


class PagerDutyChannel(Channel[JsonDestination]):
    """Triggers a PagerDuty alert for each page, and resolves it with the page's recovery."""

    name = "pagerduty"
    setup_hint = "PagerDuty takes only pages"
    summarizes_stale_messages = False

    def is_configured(self) -> bool:
        """Return True if any EVALS_PAGERDUTY_ variable is set: a suite may name its own key."""
        return has_variable_with_prefix("EVALS_PAGERDUTY_")

    def resolve_destination(
        self, spec: SuiteFile | None, *, page: bool, override: str | None = None
    ) -> JsonDestination | None:
        """Return the suite's routing key, else the shared one. Reports have no destination."""
        suite_key = read_variable(spec.pagerduty.routing_key_env if spec else None)
        routing_key = suite_key or read_variable("EVALS_PAGERDUTY_ROUTING_KEY")
        return JsonDestination(routing_key) if page and routing_key else None

    def send_message(
        self, destination: JsonDestination, message: OutboxMessage, spec: SuiteFile | None
    ) -> None:
        """Send a trigger or a resolve event. An alert that has already closed triggers nothing."""
        event: Json = {"routing_key": destination.address, "dedup_key": _build_alert_id(message)}
        if message.kind == "recovery":
            event["event_action"] = "resolve"
        elif message.closed_at is None:
            event |= _build_trigger(message, spec)
        else:
            return
        url = read_variable("EVALS_PAGERDUTY_URL") or _PAGERDUTY_URL
        _post_json("PagerDuty", url, json.dumps(event), {}, expected_status=202)


def _build_trigger(message: OutboxMessage, spec: SuiteFile | None) -> Json:
    details = _build_details(message, spec)
    summary = format_title(message).encode()[:_MAX_SUMMARY_BYTES].decode(errors="ignore")
    return {
        "event_action": "trigger",
        "payload": {
            "summary": summary,
            "source": message.suite or "evals",
            "severity": "error",
            "timestamp": message.queued_at.isoformat(),
            "custom_details": details,
        },
        "links": [{"href": details["url"], "text": "Read the cases"}] if details["url"] else [],
    }


def _build_details(message: OutboxMessage, spec: SuiteFile | None) -> Json:
    content = message.content
    return {
        "suite": message.suite,
        "title": content.title[:_MAX_DETAIL_LENGTH],
        "lines": [line[:_MAX_DETAIL_LENGTH] for line in content.lines[:_MAX_DETAIL_LINES]],
        "case_ids": list(content.cases),
        "run_id": content.run_id,
        "url": build_message_url(content, spec),
    }


def _build_alert_id(message: OutboxMessage) -> str:
    """Return the id that an alert shares with its repeats and its recovery."""
    return "evals_" + _compute_digest(message.suite, message.key)


def _compute_digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def _sign_body(message_id: str, now: datetime, body: str) -> str:
    from standardwebhooks.webhooks import EmptyWebhookSecretError, Webhook

    try:
        return Webhook(read_variable("EVALS_WEBHOOK_SECRET") or "").sign(message_id, now, body)
    except EmptyWebhookSecretError, ValueError:
        raise DeliveryError(
            "EVALS_WEBHOOK_SECRET is missing or is not base64, so the webhook cannot be signed. "
            "Generate one with: openssl rand -base64 32"
        ) from None


def _post_json(
    service: str,
    url: str,
    body: str,
    headers: Mapping[str, str],
    expected_status: int | None = None,
) -> None:
    """Raise `DeliveryError` unless `url` answers with `expected_status`, by default any 2xx."""
    import httpx

    headers = {"content-type": "application/json", **headers}
    try:
        response = httpx.post(url, content=body, headers=headers, timeout=SEND_TIMEOUT_S)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # The exception's text may contain the URL, which is a secret.
        raise DeliveryError(f"{service} cannot be reached: {type(error).__name__}") from None
    status = response.status_code
    if not response.is_success or expected_status not in (None, status):
        is_specific = status in _PAYLOAD_STATUSES
        raise build_http_error(
            service, status, response.text, response.headers, is_message_specific=is_specific
        )
