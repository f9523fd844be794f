"""Days of recorded requests with a known number of refusals, and a suite that scores them."""

import json
from datetime import UTC, datetime, timedelta

from eval_pipeline.store.outbox import list_undelivered_messages
from eval_pipeline_tests.scheduling.fixtures import NO_VENDORS, run_in_process

REFUSAL_CHECK = {"type": "not_contains", "value": "cannot help"}
# By segment, the number of records and of refusals among them.
USUAL_DAY = {"returns": (40, 8), "shipping": (60, 3)}
BAD_RETURNS_DAY = {"returns": (40, 32), "shipping": (60, 3)}
# It stands in every request and answer, and must reach no channel.
CUSTOMER_TEXT = "zebra"


def get_date(age):
    return datetime.now(UTC).date() - timedelta(days=age)


def build_records(age, counts, *, with_segment=True):
    """Return the records of the day `age` days ago. The fake judge fails each refusal too."""
    return [
        {
            "timestamp": f"{get_date(age)}T00:00:00Z",
            "input": f"{segment} question {index} on day {age} about my {CUSTOMER_TEXT}",
            "output": f"{CUSTOMER_TEXT}: " + ("ANSWER-BAD, I cannot help" if index < bad else "ok"),
        }
        | ({"segment": segment} if with_segment else {})
        for segment, (count, bad) in counts.items()
        for index in range(count)
    ]


def write_days(project, days, **options):
    """Write requests.jsonl. `days` maps an age in days to its counts."""
    records = [r for age, counts in days.items() for r in build_records(age, counts, **options)]
    write_records(project, records)


def write_records(project, records):
    project.write("requests.jsonl", "".join(json.dumps(record) + "\n" for record in records))


def write_traffic_suite(project, traffic=None, **sections):
    """With no `judge` in `sections`, a mechanical check scores the records."""
    scoring = {"judge": None, "checks": [REFUSAL_CHECK]} if "judge" not in sections else {}
    settings = {"files": "requests.jsonl", "hour": 0} | (traffic or {})
    project.write(".gitignore", "requests.jsonl\n__pycache__\n")
    project.write_suite(4, **{"traffic": settings, "watch": NO_VENDORS} | scoring | sections)
    return project.commit("Add the suite")


def run_traffic(project, *options):
    return run_in_process(project, "traffic", "shop", "--json", *options)


def list_messages(project, kind):
    return [m for m in list_undelivered_messages(project.open_store()) if m.kind == kind]
