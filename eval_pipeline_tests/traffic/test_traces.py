"""Traces become conversations: OTLP JSON from real instrumentations, and Langfuse exports."""

import gzip
import json
import os
import random
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest

from eval_pipeline.answer import Passage, ToolCall
from eval_pipeline.errors import InvalidInputError
from eval_pipeline.traffic.sampling import sample_traffic

NOON_NS = 1_799_150_400 * 10**9  # 2027-01-05T12:00:00Z


@pytest.fixture(scope="module")
def recorded_traces(tmp_path_factory):
    directory = tmp_path_factory.mktemp("traces")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OTEL_")}
    command = [sys.executable, "-m", "eval_pipeline_tests.traffic.traced_agent", directory]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True)
    return directory


@pytest.fixture
def suite(project):
    project.write_suite(cases=2)
    return project.load_suite()


def read_records(suite, *paths):
    days = sample_traffic(suite, paths, size=100)
    return sorted((record for day in days for record in day.records), key=lambda r: r.timestamp)


@pytest.mark.integration
def test_real_traces_are_read_as_the_conversations_that_took_place(suite, recorded_traces):
    conversations = json.loads((recorded_traces / "conversations.json").read_text())
    del conversations["genai-no-content"]
    assert len(conversations) == 6
    system_message = {"role": "system", "content": "You handle refunds."}
    for setup, turns in conversations.items():
        records = read_records(suite, recorded_traces / setup)
        assert len(turns) == 7
        assert [
            (record.conversation, record.output, [asdict(call) for call in record.tool_calls])
            for record in records
        ] == [
            ([system_message, *turn["conversation"]], turn["output"], turn["tool_calls"])
            for turn in turns
        ], setup
        passages = [Passage("policy-1", "Refunds are possible for 30 days.")]
        for record in records:
            assert record.retrieved == (passages if setup.endswith("-chat") else None), setup
            assert record.model.startswith(("gpt-4o-mini-", "claude-haiku-4-5"))


@pytest.mark.integration
def test_traces_without_content_are_counted_and_not_sampled(suite, recorded_traces):
    days = sample_traffic(suite, [recorded_traces / "genai-no-content"], size=100)
    assert sum(day.no_content_count for day in days) == sum(day.total_count for day in days) == 7
    assert not any(day.records for day in days)


@pytest.mark.integration
@pytest.mark.parametrize("setup", ["genai-chat", "openinference-chat"])
def test_spans_may_be_shuffled_repeated_and_split(suite, recorded_traces, tmp_path, setup):
    lines = (recorded_traces / setup / "spans.jsonl").read_text().splitlines(keepends=True) * 2
    random.Random(0).shuffle(lines)
    (tmp_path / "a.json").write_text("".join(lines[:30]) + lines[0][:99] + "\n")
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress("".join(lines[30:]).encode()))
    paths = tmp_path / "a.json", tmp_path / "b.jsonl.gz"
    actual, expected = read_records(suite, *paths), read_records(suite, recorded_traces / setup)
    assert [asdict(r) | {"origin": ""} for r in actual] == [
        asdict(r) | {"origin": ""} for r in expected
    ]
    days = sample_traffic(suite, paths, size=1)
    assert sum(day.repeated_count for day in days) == 7
    assert [each.location for day in days for each in day.malformed] == [f"{paths[0]}:31"]


def build_span(span_id, parent_id, start_s, end_s, attributes, **fields):
    return {
        "traceId": "ab" * 16,
        "spanId": span_id,
        "parentSpanId": parent_id,
        "name": span_id,
        "startTimeUnixNano": str(NOON_NS + start_s * 10**9),
        "endTimeUnixNano": str(NOON_NS + end_s * 10**9),
        "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in attributes.items()],
        **fields,
    }


def build_step(kind, request, reply):
    return {"openinference.span.kind": kind, "input.value": request, "output.value": reply}


def write_spans(tmp_path, *spans):
    path = tmp_path / "trace.json"
    path.write_text(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}, indent=2))
    return path


def test_the_root_span_gives_the_request_and_the_answer(suite, tmp_path):
    root = build_step("CHAIN", '{"question": "Where is A1?"}', '{"answer": "In Lyon."}')
    failure = {"status": {"code": 2, "message": "no account for ann@example.com"}}
    path = write_spans(
        tmp_path,
        build_span("root", "", 0, 9, root | {"metadata": '{"segment": "Shipping"}'}),
        build_span("rewrite", "root", 1, 2, build_step("LLM", "Rewrite: Where is A1?", "A1")),
        build_span("find", "root", 3, 4, build_step("TOOL", '{"order": "A1"}', ""), **failure),
        build_span("reply", "root", 5, 6, build_step("LLM", "Context: ...", "In Lyon.")),
        build_span("title", "root", 7, 8, build_step("LLM", "Write a title", "Order A1")),
    )
    (record,) = read_records(suite, path)
    assert (record.input, record.output, record.segment) == ("Where is A1?", "In Lyon.", "shipping")
    error = {"error": "no account for [EMAIL]"}
    assert record.tool_calls == [ToolCall("find", {"order": "A1"}, error)]


def test_a_guardrail_is_not_the_answer_and_midnight_splits_no_trace(suite, tmp_path):
    path = write_spans(
        tmp_path,
        build_span("reply", "root", 43_199, 43_201, build_step("LLM", "Hello", "Hi")),
        build_span("guard", "root", 43_202, 43_205, build_step("GUARDRAIL", "Hi", "safe")),
        build_span("check", "guard", 43_203, 43_204, build_step("LLM", "Is it safe?", "yes")),
    )
    (day,) = sample_traffic(suite, [path], size=5)
    assert (str(day.date), [record.output for record in day.records]) == ("2027-01-05", ["Hi"])


def test_a_trace_that_stops_at_a_tool_call_is_not_scored_yet(suite, tmp_path):
    reply = json.dumps({"role": "assistant", "tool_calls": [{"id": "1", "name": "find"}]})
    path = write_spans(tmp_path, build_span("a", "root", 0, 1, build_step("LLM", "Hello", reply)))
    (day,) = sample_traffic(suite, [path], size=5)
    assert (day.records, day.no_content_count) == ([], 1)


def test_a_malformed_span_loses_no_other_span_of_its_line(suite, tmp_path):
    span = build_span("a", "", 0, 1, build_step("LLM", "Hello", "Hi"))
    (day,) = sample_traffic(suite, [write_spans(tmp_path, {"spanId": 3}, span)], size=5)
    assert (len(day.records), day.malformed_count) == (1, 1)


def test_traces_without_model_calls_are_an_error(suite, tmp_path):
    path = write_spans(tmp_path, build_span("a", "", 0, 1, {"http.route": "/health"}))
    with pytest.raises(InvalidInputError, match="GenAI or OpenInference attributes"):
        sample_traffic(suite, [path], size=5)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "json"])
def test_langfuse_export(project, tmp_path, suffix):
    project.write_suite(cases=2, traffic={"time_zone": "Pacific/Auckland"})
    question = [{"role": "user", "content": "Refund A1"}]
    call = {"id": "c1", "function": {"name": "refund", "arguments": '{"order": "A1"}'}}
    observations = [
        ("SPAN", "chat", {"args": ["Refund A1"], "kwargs": {}}, "Done."),
        ("RETRIEVER", "search", "refunds", [{"id": "p1", "page_content": "30 days"}]),
        ("GENERATION", "plan", question, {"role": "assistant", "tool_calls": [call]}),
        ("TOOL", "refund", {"args": [], "kwargs": {"order": "A1"}}, {"refunded": 39}),
        ("GENERATION", "reply", {"messages": question}, {"role": "assistant", "content": "Done."}),
    ]
    frame = pd.DataFrame(
        {
            "id": f"o{index}",
            "trace_id": "t1",
            "parent_observation_id": "o0" if index else "",
            "type": observation_type,
            "name": name,
            "start_time": f"2027-01-05 01:00:0{index}.000000",
            "end_time": f"2027-01-05 01:00:0{index or 9}.500000",
            "input": json.dumps(request),
            "output": json.dumps(reply),
            "metadata": '{"segment": "returns"}',
            "provided_model_name": "gpt-4o" if observation_type == "GENERATION" else "",
        }
        for index, (observation_type, name, request, reply) in enumerate(observations)
    )[::-1]
    path = tmp_path / f"observations.{suffix}"
    if suffix == "json":
        camel_case = {"trace_id": "traceId", "start_time": "startTime"}
        frame.rename(columns=camel_case).to_json(path, orient="records")
    elif suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix}")(path, index=False)
    (record,) = read_records(project.load_suite(), path)
    assert (record.input, record.output) == ("Refund A1", "Done.")
    assert record.tool_calls == [ToolCall("refund", {"order": "A1"}, {"refunded": 39})]
    assert record.retrieved == [Passage("p1", "30 days")]
    assert (record.segment, record.model, record.timestamp.hour) == ("returns", "gpt-4o", 1)
