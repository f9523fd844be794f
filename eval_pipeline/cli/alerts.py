"""The commands `publish`, `alerts`, `accept` and `quarantine`, with their `--json` models."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Self

import typer

from eval_pipeline.cli.common import (
    JsonOption,
    ReasonOption,
    SuiteArgument,
    WhoOption,
    print_json,
    print_stderr,
    print_stdout,
    resolve_author_and_reason,
)
from eval_pipeline.errors import CouldNotMeasure
from eval_pipeline.reporting.models import OutputModel
from eval_pipeline.services import alerts as alert_service
from eval_pipeline.services.workspace import Workspace, open_suite
from eval_pipeline.store.outbox import OutboxMessage

_DATE_FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%Y-%m-%dT%H:%M", "%Y-%m-%d %H:%M"]


class PublishOutput(OutputModel):
    """The output of `evals publish`."""

    sha: str
    runs: list[str]
    sent: int
    pending: int
    errors: list[str]


class ConditionOutput(OutputModel):
    """One condition of an incident."""

    lane: str
    kind: str
    subject: str | None
    metric: str | None
    reason: str
    cases: list[str]
    cause: str
    recovery_blocker: str | None


class OpenAlertOutput(OutputModel):
    """An open alert."""

    suite: str
    key: str
    title: str
    page: bool
    opened_at: datetime
    conditions: list[ConditionOutput]


class MessageContentOutput(OutputModel):
    """The text of a message."""

    title: str
    lines: list[str]
    cases: dict[str, str]
    run_id: str | None
    partition: str | None


class UndeliveredMessageOutput(OutputModel):
    """An outbox message. The last three fields cover the channels that have not received it."""

    id: int
    suite: str
    key: str
    kind: str
    page: bool
    content: MessageContentOutput
    queued_at: datetime
    closed_at: datetime | None
    held_until: datetime | None
    attempts: int
    error: str | None

    @classmethod
    def from_message(cls, message: OutboxMessage) -> Self:
        """Return the output for `message`."""
        pending = [state for state in message.deliveries.values() if not state.done_at]
        return cls(
            id=message.id,
            suite=message.suite,
            key=message.key,
            kind=message.kind,
            page=message.page,
            content=MessageContentOutput.model_validate(message.content),
            queued_at=message.queued_at,
            closed_at=message.closed_at,
            held_until=max((each.held_until for each in pending if each.held_until), default=None),
            attempts=sum(each.attempts for each in pending),
            error="; ".join(each.error for each in pending if each.error) or None,
        )


class AlertsOutput(OutputModel):
    """The output of `evals alerts`."""

    open: list[OpenAlertOutput]
    undelivered: list[UndeliveredMessageOutput]


class QuarantinedCaseOutput(OutputModel):
    """One case's quarantine."""

    suite: str
    case_id: str
    who: str
    why: str
    until: datetime


class QuarantineOutput(OutputModel):
    """The output of `evals quarantine`."""

    quarantined: list[QuarantinedCaseOutput]


def publish_scores(
    sha: Annotated[str, typer.Option(metavar="SHA", help="The commit: a sha, a branch or a tag.")],
    channel: Annotated[
        str | None,
        typer.Option(
            metavar="CHANNEL", help="The Slack channel for the report. Needs SLACK_BOT_TOKEN."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Post the scores of the commit `sha`, and every undelivered message."""
    with Workspace.open() as workspace:
        result = alert_service.publish_commit(workspace, sha, channel, datetime.now(UTC))
    for note in result.notes:
        print_stderr(f"note: {note}")
    sent, pending, errors = result.delivery
    if as_json:
        print_json(
            PublishOutput(
                sha=result.sha, runs=result.run_ids, sent=sent, pending=pending, errors=errors
            )
        )
    else:
        print_stdout(f"{result.sha[:7]}: {sent} sent, {pending} waiting")
    if result.failure:
        raise CouldNotMeasure(
            f"{result.failure}. They are kept: see `evals alerts`, and repeat this later"
        )


def list_alerts(
    suite: Annotated[
        Path | None,
        typer.Argument(metavar="[SUITE]", help="List only this suite's. Default: all suites."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Print the open alerts and the undelivered messages of `suite`, or of every suite."""
    with Workspace.open(suite) as workspace:
        listing = alert_service.list_alerts(workspace, suite)
    output = AlertsOutput(
        open=[OpenAlertOutput.model_validate(alert) for alert in listing.open],
        undelivered=[UndeliveredMessageOutput.from_message(each) for each in listing.undelivered],
    )
    if as_json:
        print_json(output)
        return
    for alert in output.open:
        print_stdout(f"OPEN  {alert.suite}  since {alert.opened_at:%Y-%m-%d %H:%M}  {alert.title}")
        for condition in alert.conditions:
            print_stdout(f"  {condition.lane}: {condition.reason}")
            if condition.recovery_blocker:
                print_stdout(f"    {condition.recovery_blocker}")
    for message in output.undelivered:
        cause = f" ({message.error})" if message.error else ""
        print_stdout(f"UNDELIVERED  {message.suite}  {message.content.title}{cause}")
    print_stdout(f"{len(output.open)} open, {len(output.undelivered)} undelivered")


def accept_score(
    suite: SuiteArgument,
    reason: ReasonOption,
    who: WhoOption = None,
    is_traffic: Annotated[
        bool,
        typer.Option(
            "--traffic",
            help="Accept a drop in production traffic instead. No gate is affected.",
        ),
    ] = False,
) -> None:
    """Accept the current score of `suite` as its new level, and print what was closed."""
    who, reason = resolve_author_and_reason(who, reason)
    accept = alert_service.accept_traffic_drops if is_traffic else alert_service.accept_alerts
    result = accept(suite, who, reason, datetime.now(UTC))
    for alert in result.closed:
        print_stdout(f"closed: {alert.title}")
    for label, conditions in (("accepted", result.accepted), ("stays open", result.remaining)):
        for condition in conditions:
            print_stdout(f"{label} ({condition.lane}): {condition.reason}")
    for error in result.delivery_errors:
        print_stderr(f"note: {error}")


def quarantine_cases(
    suite: SuiteArgument,
    cases: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CASE]...", help="The ids of the cases. With none, list the quarantined cases."
        ),
    ] = None,
    reason: Annotated[
        str,
        typer.Option("--reason", "--why", metavar="TEXT", help="The reason, which is recorded."),
    ] = "",
    days: Annotated[
        float, typer.Option(metavar="DAYS", help="How long the quarantine lasts.")
    ] = 14,
    until: Annotated[
        datetime | None,
        typer.Option(
            "--until",
            "--expires",
            formats=_DATE_FORMATS,
            metavar="DATE",
            help="When the quarantine ends, in UTC. Overrides --days.",
        ),
    ] = None,
    lift: Annotated[bool, typer.Option("--lift", help="End these cases' quarantine.")] = False,
    who: WhoOption = None,
    as_json: JsonOption = False,
) -> None:
    """Start or lift the quarantine of `cases`, then print the quarantined cases of `suite`."""
    now = datetime.now(UTC)
    with open_suite(suite) as (workspace, loaded_suite):
        store = workspace.store
        if cases and lift:
            who, reason = resolve_author_and_reason(who, reason or "lifted")
            alert_service.lift_quarantines(store, loaded_suite, cases, who, reason, now)
        elif cases:
            who, reason = resolve_author_and_reason(who, reason)
            days = (until.replace(tzinfo=UTC) - now) / timedelta(days=1) if until else days
            alert_service.quarantine_cases(store, loaded_suite, cases, who, reason, days, now)
            print_stderr(
                "note: the score, the floor, the gate, invariants and hazards still count them"
            )
        entries = alert_service.list_quarantines(store, loaded_suite, now)
    if as_json:
        print_json(QuarantineOutput.model_validate({"quarantined": entries}))
        return
    for entry in entries:
        print_stdout(
            f"{entry.case_id}  until {entry.until:%Y-%m-%d %H:%M} UTC, by {entry.who}: {entry.why}"
        )
    print_stdout(f"{len(entries)} in quarantine")
