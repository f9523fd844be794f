"""The suite file's sections for unattended runs and their notifications."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, Field, create_model, model_validator

from eval_pipeline.config_section import ConfigSection, InvalidKeyError
from eval_pipeline.suite.lanes import LANES, SCHEDULED_LANES, DefaultSchedule

_CRON_DESCRIPTION = "The schedule: a cron expression with five fields, in UTC."
_SILENCE_DESCRIPTION = "Page if the lane completes no run for this many hours."
_CRON_FIELD = re.compile(r"[\w*,/#?-]+")


def _validate_private_variable(name: str) -> str:
    # The message omits `name`, because a common mistake is to paste the URL itself.
    if not (name.isidentifier() and name.startswith("EVALS_")):
        raise ValueError(
            "takes the name of an environment variable that starts with EVALS_, since those "
            "are withheld from the application"
        )
    return name


def _validate_webhook_variable(name: str) -> str:
    # Such names are withheld from applications and redacted. The value may be the secret itself.
    if not (name.isidentifier() and name.startswith("SLACK_") and "WEBHOOK" in name):
        raise ValueError(
            "takes the name of an environment variable that starts with SLACK_ and holds "
            "WEBHOOK, such as SLACK_ORDERS_WEBHOOK_URL"
        )
    return name


def _validate_routing_key_variable(name: str) -> str:
    if not re.fullmatch(r"EVALS_PAGERDUTY_(\w+_)?KEY", name):
        raise ValueError(
            "takes the name of an environment variable that starts with EVALS_PAGERDUTY_ and "
            "ends with _KEY, such as EVALS_PAGERDUTY_ORDERS_KEY"
        )
    return name


WebhookVariable = Annotated[str, AfterValidator(_validate_webhook_variable)]
Name = Annotated[str, Field(min_length=1)]


class LaneSchedule(ConfigSection):
    enabled: bool = Field(True, description="Run this lane on its schedule.")
    cron: str = Field(description=_CRON_DESCRIPTION)
    ref: Name | None = Field(
        None, description="The branch or tag to measure. Default: `watch.branch`."
    )
    silent_after_hours: float = Field(gt=0, description=_SILENCE_DESCRIPTION)

    @model_validator(mode="after")
    def _validate_cron(self) -> Self:
        fields = self.cron.split()
        if len(fields) != 5 or not all(map(_CRON_FIELD.fullmatch, fields)):
            raise InvalidKeyError("cron", 'needs five fields, as in "0 3 * * *"')
        # The default of `silent_after_hours` fits a cron that restricts no further date field.
        default_fields = type(self).model_fields["cron"].default.split()
        is_less_frequent = any(
            default == "*" != field
            for default, field in zip(default_fields[2:], fields[2:], strict=True)
        )
        if is_less_frequent and "silent_after_hours" not in self.model_fields_set:
            raise InvalidKeyError(
                "cron", "runs less often than the default schedule. Set silent_after_hours too"
            )
        return self


def _build_schedule_field(lane_name: str, default: DefaultSchedule) -> Any:
    """Return the type and the field of the `watch` key of the lane called `lane_name`."""
    section = create_model(
        default.schema_title or lane_name.title(),
        __base__=LaneSchedule,
        cron=(str, Field(default.cron, description=_CRON_DESCRIPTION)),
        silent_after_hours=(
            float,
            Field(default.silent_after_hours, gt=0, description=_SILENCE_DESCRIPTION),
        ),
    )
    schedule = section.model_construct(
        set(), cron=default.cron, silent_after_hours=default.silent_after_hours
    )
    return section, Field(schedule, description=f"The {lane_name} lane's schedule.")


class FeedSettings(ConfigSection):
    url: str = Field(
        pattern=r"^https?://[^\s/]\S*$",
        description="The URL of an RSS feed, an Atom feed or a web page.",
    )
    keywords: list[Name] = Field(
        [], description="An entry counts only if it contains one of these, or a model's name."
    )


class RequestLogSettings(ConfigSection):
    """The application's own table of model calls. It is only read."""

    url_env: Annotated[str, AfterValidator(_validate_private_variable)] = Field(
        "EVALS_REQUEST_LOG_URL",
        description="The variable that holds the database URL. It must start with `EVALS_`.",
    )
    table: Name = Field(description="The table, as TABLE or SCHEMA.TABLE.")
    model_column: Name = Field(
        "response_model", description="The column of the id of the model that answered."
    )
    time_column: Name = Field("created_at", description="The column of the call's time.")
    window_hours: float = Field(24, gt=0, description="How many recent hours to read.")
    min_calls: int = Field(
        50,
        ge=1,
        description="The number of calls in the window at which a new model id is an event.",
    )
    models: list[Name] = Field(
        [], description="Patterns of the model ids to watch, such as `gpt-*`. Default: every id."
    )


class _BranchSettings(ConfigSection):
    branch: Name = Field(
        "main",
        description="The branch whose commits are scored. By default `master` is used if there is "
        "no `main`.",
    )
    remote: Name | None = Field(
        None, description="The remote to fetch from. Default: `origin`, if the repository has it."
    )
    fetch: bool = Field(
        True, description="Fetch the branch on each tick. With false, watch the local branch."
    )
    paths: list[Name] = Field(
        [], description="Score only merges that change one of these paths. Default: every merge."
    )


# One key for each scheduled lane, such as `watch.tripwire`.
_LANE_FIELDS = {
    lane.name: _build_schedule_field(lane.name, lane.schedule)
    for lane in LANES.values()
    if lane.schedule
}
if TYPE_CHECKING:

    class _LaneSettings(_BranchSettings): ...

else:
    _LaneSettings = create_model("_LaneSettings", __base__=_BranchSettings, **_LANE_FIELDS)


class WatchSettings(_LaneSettings):
    default_feeds: bool = Field(
        True, description="Watch the announcement feeds of the vendors that the suite uses."
    )
    feeds: list[FeedSettings] = Field(
        [], description="Additional feeds to watch for provider events."
    )
    model_lists: bool = Field(
        True,
        description="Read the providers' model lists, to warn before a model in use is retired.",
    )
    request_log: RequestLogSettings | None = Field(
        None, description="The application's own table of model calls, read for new model ids."
    )

    @property
    def branch_names(self) -> list[str]:
        """Return the candidate branches. The first that the repository has is watched."""
        return [self.branch] if "branch" in self.model_fields_set else [self.branch, "master"]

    @property
    def schedules(self) -> dict[str, LaneSchedule]:
        """Return the enabled schedules, by lane name."""
        lanes = {name: getattr(self, name) for name in SCHEDULED_LANES}
        return {lane: schedule for lane, schedule in lanes.items() if schedule.enabled}


class PagerDutySettings(ConfigSection):
    routing_key_env: Annotated[str, AfterValidator(_validate_routing_key_variable)] | None = Field(
        None, description="The variable that holds the owning team's integration key."
    )


class SlackSettings(ConfigSection):
    pages_channel: str | None = Field(
        None, description="The channel for pages. Needs `SLACK_BOT_TOKEN`."
    )
    pages_webhook_env: WebhookVariable | None = Field(
        None, description="The variable that holds the webhook URL for pages."
    )
    reports_channel: str | None = Field(
        None, description="The channel for routine reports. Needs `SLACK_BOT_TOKEN`."
    )
    reports_webhook_env: WebhookVariable | None = Field(
        None, description="The variable that holds the webhook URL for routine reports."
    )
    include_case_text: bool = Field(
        True, description="Include inputs and answers in messages. With false, send only case ids."
    )
    ui_url: str | None = Field(
        None,
        pattern=r"^https?://[^\s<>|]+$",
        description="The web app's URL, for links. Default: `EVALS_UI_URL`.",
    )
