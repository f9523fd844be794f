"""The suite file's `traffic` section: where recorded answers are, and how they are scored."""

from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, field_validator

from eval_pipeline.checks.parsing import AnyCheck
from eval_pipeline.config_section import ConfigSection
from eval_pipeline.suite.watch import Name

DEFAULT_RETENTION_DAYS = 14
DateOrder = Literal["day_first", "month_first"]


class TrafficColumns(ConfigSection):
    """The source's column for each field of a record. Default: the field's own name."""

    id: Name | None = Field(
        None, description="The column of the request's id, which identifies duplicates."
    )
    timestamp: Name | None = Field(None, description="The column of the time of the answer.")
    input: Name | None = Field(
        None, description="The column of the request: text or chat messages."
    )
    output: Name | None = Field(None, description="The column of the recorded answer.")
    segment: Name | None = Field(
        None, description="The column of the segment. In traces, an attribute or metadata key."
    )
    model: Name | None = Field(None, description="The column of the id of the model that answered.")
    tool_calls: Name | None = Field(None, description="The column of a JSON list of tool calls.")
    retrieved: Name | None = Field(
        None, description="The column of a JSON list of retrieved passages."
    )


class TrafficSettings(ConfigSection):
    """Production traffic. No key of this section is part of a fingerprint."""

    sample_per_day: int = Field(
        500, ge=1, le=100_000, description="The number of records to score for each day."
    )
    checks: list[AnyCheck] | None = Field(
        None,
        description="The checks for records. Default: the suite's checks and criteria that need "
        "no label.",
    )
    files: list[Name] = Field(
        [], description="Paths or patterns of tables and traces. Default: `watch.request_log`."
    )
    columns: TrafficColumns = Field(
        TrafficColumns.model_construct(),
        description="The source's column for each field. Default: the field's name.",
    )
    time_zone: str = Field("UTC", description="The zone of timestamps that have no offset.")
    date_order: DateOrder | None = Field(None, description="How to read a date like 03/04/2027.")
    retention_days: int = Field(
        DEFAULT_RETENTION_DAYS,
        ge=1,
        le=3650,
        description="How many days customers' text is stored.",
    )
    min_drop: float = Field(3, gt=0, le=100, description="Smaller drops, in points, do not page.")
    batch: bool = Field(True, description="Call the judge through its provider's batch API.")
    hour: int = Field(
        2, ge=0, le=23, description="The hour, in UTC, at which the previous day is scored."
    )
    # A day, the default `hour`, the timeout of a batch, and two hours to spare.
    silent_after_hours: float = Field(
        54, gt=0, description="The dead-man's switch pages this long after the last measured day."
    )

    @field_validator("files", mode="before", json_schema_input_type=list[str] | str)
    @classmethod
    def _wrap_single_pattern(cls, files: object) -> object:
        return [files] if isinstance(files, str) else files

    @field_validator("time_zone")
    @classmethod
    def _validate_time_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except ZoneInfoNotFoundError, ValueError, OSError:
            raise ValueError(f"{name!r} is not an IANA time zone, such as Europe/Paris") from None
        return name
