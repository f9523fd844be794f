"""Reads the stored days and records of production traffic. It scores nothing."""

from datetime import date, datetime

from eval_pipeline.reporting.traffic import TrafficDayOutput, TrafficRecordOutput
from eval_pipeline.store.database import Store
from eval_pipeline.store.traffic import NO_SEGMENT, read_day_records, read_traffic_days
from eval_pipeline.suite.loading import Suite


def list_traffic_days(store: Store, suite: Suite, since: date = date.min) -> list[TrafficDayOutput]:
    """Return the stored days of `suite` from `since` on, in ascending order."""
    segments = {ref.segment for ref in suite.dataset.refs}
    days = read_traffic_days(store, suite.name, since=since)
    return [TrafficDayOutput.from_day(day, segments) for day in days]


def list_example_records(
    store: Store, suite: Suite, day: TrafficDayOutput, limit: int, now: datetime
) -> tuple[list[TrafficRecordOutput], list[TrafficRecordOutput]]:
    """Return up to `limit` failures of `day`, dropped segments first, and as many uncovered."""
    segments = {NO_SEGMENT, *(ref.segment for ref in suite.dataset.refs)}
    records = [each for each in read_day_records(store, suite.name, day.date, now) if each.content]
    dropped_segments = {alert.segment for alert in day.alerts}
    failures = [each for each in records if each.outcome == "fail"]
    failures.sort(key=lambda each: each.segment not in dropped_segments)
    uncovered = [each for each in records if each.segment not in segments]
    return (
        [TrafficRecordOutput.from_record(each) for each in failures[:limit]],
        [TrafficRecordOutput.from_record(each) for each in uncovered[:limit]],
    )
