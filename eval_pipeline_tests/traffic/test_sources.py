"""Tables and the SQL request log, and the daily sample that is drawn from them."""

import gzip
import json
import random
from datetime import UTC, date, datetime

import pytest
import sqlalchemy as sa

from eval_pipeline.answer import Passage, ToolCall
from eval_pipeline.errors import InvalidInputError
from eval_pipeline.store.database import POSTGRES_DRIVER
from eval_pipeline.traffic.sampling import sample_traffic

DAY = date(2027, 1, 5)
HEADER = "timestamp,input,output\n"


def build_rows(count, start=0):
    return [
        {
            "id": f"r{n}",
            "timestamp": f"2027-01-05T10:{n // 60 % 60:02}:{n % 60:02}Z",
            "input": f"Question {n}",
            "output": f"Answer {n}",
            "segment": ("Returns", "billing")[n % 2],
            "model": "gpt-4o",
        }
        for n in range(start, start + count)
    ]


def to_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def sample_file(project):
    def sample(content, name="log.csv", size=100, days=None, **settings):
        project.write_suite(cases=2, traffic=settings)
        path = project.root / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return sample_traffic(project.load_suite(), [path], size=size, days=days)

    return sample


def test_the_sample_is_stable_under_order_repeats_and_late_records(sample_file):
    def list_ids(rows, size=50):
        (day,) = sample_file(to_json_lines(rows), "log.jsonl", size)
        return [record.id for record in day.records]

    rows, late_rows = build_rows(1000), build_rows(10, start=1000)
    ids = list_ids(rows)
    assert list_ids(random.Random(0).sample(rows * 2, 2000)) == ids
    assert list_ids(rows, size=300)[:50] == ids
    assert list_ids(rows + late_rows) == sorted(ids + list_ids(late_rows))[:50]


def test_the_sample_is_uniform_over_the_day(sample_file):
    (day,) = sample_file(to_json_lines(build_rows(3000)), "log.jsonl", size=500)
    indexes = [int(record.input.split()[1]) for record in day.records]
    # Three standard errors of the mean index are 106.
    assert abs(sum(indexes) / 500 - 1500) < 106


def test_counts(sample_file):
    rows = build_rows(10)
    pending = [rows[0] | {"output": None}, build_rows(1, start=10)[0] | {"output": " "}]
    (day,) = sample_file(to_json_lines([*pending, *rows, rows[3]]), "log.jsonl")
    assert (day.total_count, day.repeated_count, day.no_content_count) == (11, 2, 1)
    assert day.segment_counts == {"returns": 5, "billing": 5}
    assert (day.model_counts, len(day.records)) == ({"gpt-4o": 11}, 10)


def test_equal_rows_are_repeats_only_with_a_time_of_day(sample_file):
    first, second = sample_file(HEADER + "2027-01-05,Hi,Hello\n2027-01-06 10:00,Hi,Hello\n" * 3)
    assert (first.total_count, second.total_count, second.repeated_count) == (3, 1, 2)


def test_a_requested_day_without_records_is_empty(sample_file):
    (day,) = sample_file(HEADER + "2027-01-06 10:00,Hi,Hello\n", days=[DAY])
    assert (day.date, day.total_count) == (DAY, 0)


@pytest.mark.parametrize(
    "line", [b'{"timestamp": "2027', b"[1]", b'{"input": "\xff"}', b'{"timestamp": "soon"}', b"\0"]
)
def test_a_malformed_json_line_is_located_and_loses_no_other(sample_file, line):
    rows = to_json_lines(build_rows(2)).encode().splitlines()
    (day,) = sample_file(b"\n".join([line, rows[0], b"", line, rows[1]]), "log.jsonl")
    assert len(day.records) == 2
    assert [each.location for each in day.malformed] == ["log.jsonl:1", "log.jsonl:4"]


@pytest.mark.parametrize(
    "line",
    [b'2027-01-05,Hi,"cut', b"2027-01-05,Hi", b"2027-01-05,a,b,c", b"2027-01-05,\x81,b", b"x,a,b"],
)
@pytest.mark.parametrize("last_line", [b'2027-01-05,"c, d","two\nlines"', b"2027-01-05,c,d"])
def test_a_malformed_csv_row_is_located_and_loses_no_other(sample_file, line, last_line):
    (day,) = sample_file(HEADER.encode() + b"\n".join([line, b"2027-01-05,a,b", last_line]))
    assert sorted(record.origin for record in day.records) == ["log.csv:3", "log.csv:4"]
    assert [each.location for each in day.malformed] == ["log.csv:2"]


def test_rows_that_excel_saved_as_windows_1252_are_read(sample_file):
    content = f"{HEADER}2027-01-05,Café?,I can’t help\n2027-01-05,Tea?,Yes\n"
    (day,) = sample_file(content.encode("cp1252"))
    assert sorted(record.output for record in day.records) == ["I can’t help", "Yes"]


def test_model_ids_are_masked(sample_file):
    (row,) = build_rows(1)
    (day,) = sample_file(to_json_lines([row | {"model": "ft:ann@example.com"}]), "log.jsonl")
    assert day.model_counts == {"ft:[EMAIL]": 1} and "example.com" not in repr(day)


def test_a_truncated_archive_keeps_its_readable_rows(sample_file):
    content = gzip.compress(to_json_lines(build_rows(9000)).encode())
    (day,) = sample_file(content[:-100], "log.jsonl.gz", size=1)
    assert day.total_count > 7000 and day.malformed_count == 1


def test_a_table_as_a_spreadsheet_saves_it(sample_file):
    content = (
        "\ufeffSupport log;;\r\n;;\r\nAsked At;User Message;REPLY\r\n"
        '05.01.2027 00:30;"Grüße; ann@example.com";Hallo\r\n;;\r\n'
    )
    columns = {"timestamp": "asked_at", "input": "user message", "output": "reply"}
    (day,) = sample_file(content, columns=columns, time_zone="Europe/Berlin")
    (record,) = day.records
    assert record.timestamp == datetime(2027, 1, 4, 23, 30, tzinfo=UTC)
    assert (record.input, record.origin, day.malformed) == ("Grüße; [EMAIL]", "log.csv:4", [])


@pytest.mark.parametrize(
    "text",
    [
        "2027-01-15T16:30:00+02:00",
        "2027-01-15 14:30:00 UTC",
        "2027/01/15 14:30",
        "15/01/2027 14:30",
        "1/15/27 2:30 PM",
        "January 15, 2027 at 9:30 am EST",
        "Fri, 15 Jan 2027 14:30:00 GMT",
        "Fri Jan 15 2027 15:30:00 GMT+0100 (Central European Time)",
        "15/Jan/2027:06:30:00 -0800",
        "1800023400",
        "1800023400000",
        "1800023400000000000",
        "46402.6041666667",
    ],
)
def test_timestamp_spellings(sample_file, text):
    (day,) = sample_file(f'{HEADER}"{text}",Hi,Hello\n')
    assert day.records[0].timestamp == datetime(2027, 1, 15, 14, 30, tzinfo=UTC)


def test_an_ambiguous_date_needs_an_order_or_a_row_that_shows_it(sample_file):
    content = HEADER + "05/01/2027 10:00,Hi,Hello\n"
    with pytest.raises(
        InvalidInputError, match=r"log.csv:2: .*05/01/2027 is ambiguous.*date_order"
    ):
        sample_file(content)
    assert sample_file(content, date_order="month_first")[0].date == date(2027, 5, 1)
    assert sample_file(content + "13/01/2027 10:00,Hi,Hello\n")[0].date == DAY


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("timestamp,input,outpt\n2027-01-05,a,b\n", "no column 'output'.*output: outpt"),
        (HEADER + "January 5,a,b\n", "log.csv:2: the timestamp lacks its year"),
        (HEADER + "2027-01-05 10:00 IST,a,b\n", "set traffic.time_zone"),
    ],
)
def test_a_file_with_no_readable_record_is_an_error(sample_file, content, message):
    with pytest.raises(InvalidInputError, match=message):
        sample_file(content)


def test_cells_may_hold_request_and_response_bodies(sample_file):
    call = {"id": "1", "function": {"name": "find", "arguments": '{"order": "A1"}'}}
    messages = [
        {"role": "user", "content": "Where is A1?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Lyon"},
    ]
    row = {
        "created_at": 1799150400,
        "request": {"model": "gpt-4o", "messages": messages},
        "response": {"choices": [{"message": {"role": "assistant", "content": '{"at": "Lyon"}'}}]},
        "retrieved": ["A1 left Paris."],
        "tags": {"topic": "shipping"},
    }
    (day,) = sample_file(to_json_lines([row]), "log.jsonl", columns={"segment": "tags.topic"})
    (record,) = day.records
    assert (record.input, record.output) == ("Where is A1?", '{"at": "Lyon"}')
    assert record.tool_calls == [ToolCall("find", {"order": "A1"}, "Lyon")]
    assert (record.retrieved, record.segment) == ([Passage(None, "A1 left Paris.")], "shipping")


def test_configured_patterns_match_files_beside_the_suite_or_at_the_root(project):
    project.write_suite(cases=2, traffic={"files": ["logs/*.jsonl", "extra.jsonl"]})
    with pytest.raises(InvalidInputError, match="no traffic file"):
        sample_traffic(project.load_suite(), size=9)
    project.write("logs/a.jsonl", to_json_lines(build_rows(2)))
    project.write("suites/shop/extra.jsonl", to_json_lines(build_rows(2, start=1)))
    (day,) = sample_traffic(project.load_suite(), size=9)
    assert (day.total_count, day.repeated_count) == (3, 1)


def test_the_traffic_section_changes_no_fingerprint(project):
    project.write_suite(cases=2)
    instrument = project.load_suite().instrument
    project.update_suite(traffic={"checks": [{"type": "not_contains", "value": "cannot help"}]})
    assert project.load_suite().instrument == instrument


@pytest.mark.parametrize("backend", ["sqlite", pytest.param("pg", marks=pytest.mark.integration)])
def test_the_request_log_gives_the_same_sample_as_its_export(
    request, sample_file, project, backend
):
    url = f"sqlite:///{project.root}/log.db"
    if backend == "pg":
        url = request.getfixturevalue("postgres_url").replace("postgresql", POSTGRES_DRIVER)
    rows = [*build_rows(40), build_rows(1, start=40)[0] | {"timestamp": "2027-01-06T00:00:00Z"}]
    (expected,) = sample_file(to_json_lines(rows), "log.jsonl", size=10, days=[DAY])
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql(
            'CREATE TABLE calls (id text, created_at timestamptz, "User Text" text, output text, '
            "segment text, response_model text)"
        )
        insert = "INSERT INTO calls VALUES (:id, :timestamp, :input, :output, :segment, :model)"
        connection.execute(sa.text(insert), rows)
    project.set_environment(EVALS_REQUEST_LOG_URL=url)
    project.update_suite(watch={"request_log": {"table": "calls"}})
    with pytest.raises(InvalidInputError, match="calls has no column 'input'"):
        sample_traffic(project.load_suite(), size=10, days=[DAY])
    project.update_suite(traffic={"columns": {"input": "user_text"}})
    (day,) = sample_traffic(project.load_suite(), size=10, days=[DAY])
    assert [(r.id, r.output) for r in day.records] == [(r.id, r.output) for r in expected.records]
    assert (day.total_count, day.model_counts) == (40, {"gpt-4o": 40})


def test_an_unreadable_file_loses_no_record_of_another(project):
    project.write_suite(cases=2)
    paths = [
        project.write("a.jsonl", '{"cut'),
        project.write("b.jsonl", to_json_lines(build_rows(2))),
    ]
    (day,) = sample_traffic(project.load_suite(), paths, size=9)
    assert (len(day.records), day.malformed[0].location) == (2, "a.jsonl:1")


def test_no_shape_of_a_cell_stops_the_sampling(sample_file):
    generator = random.Random(0)
    keys = [
        "role",
        "type",
        "content",
        "parts",
        "tool_calls",
        "function",
        "messages",
        "choices",
        "id",
        "name",
        "text",
    ]
    leaves = [
        None,
        3,
        1.5,
        True,
        "",
        "user",
        "assistant",
        "tool",
        "tool_call",
        "tool_result",
        "text",
    ]

    def generate_value(depth):
        if (shape := generator.randrange(4) if depth else 0) == 0:
            return generator.choice(leaves)
        if shape == 1:
            return [generate_value(depth - 1) for _ in range(generator.randrange(3))]
        return {key: generate_value(depth - 1) for key in generator.sample(keys, 4)}

    rows = [
        row | {key: generate_value(3) for key in ("input", "output", "tool_calls", "retrieved")}
        for row in build_rows(600)
    ]
    rows.append(build_rows(1, start=600)[0] | {"input": '{"a":' * 3000 + "1" + "}" * 3000})
    (day,) = sample_file(to_json_lines(rows), "log.jsonl", size=1000)
    assert len(day.records) + day.no_content_count == 600 and day.malformed_count == 1
