"""Times the sampling of a day of traffic: python -m benchmarks.traffic_sampling [RECORD_COUNT]

Each source is sampled in a new process, whose wall time, CPU time and peak memory are printed.
Every file has one malformed line. The limits are 30 s and 400 MB for a million records.
"""

import csv
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from datetime import date
from pathlib import Path

import orjson

from eval_pipeline.suite.loading import load_suite
from eval_pipeline.traffic.sampling import sample_traffic

DAY = date(2027, 1, 5)
MIDNIGHT_S = 1_799_107_200
SAMPLE_SIZE = 2500
SOURCES = ("log.jsonl", "log.csv", "postgres", "spans.jsonl")
COLUMNS = ("id", "timestamp", "input", "output", "segment", "model")
SUITE = {
    "version": 1,
    "dataset": "cases.jsonl",
    "generation": {"model": "m"},
    "checks": [{"type": "not_contains", "value": "cannot help"}],
    "watch": {"request_log": {"table": "requests", "time_column": "timestamp"}},
}


def generate_rows(count):
    """Yield `count` rows of about 500 bytes, spread over the day."""
    for n in range(count):
        minutes, seconds = divmod(n * 86_400 // count, 60)
        yield (
            f"request-{n}",
            f"{DAY}T{minutes // 60:02}:{minutes % 60:02}:{seconds:02}Z",
            f"Where is my order {n}? I placed it last week, and my address is user{n}@example.com.",
            f"Order {n} has shipped. " + "It should arrive within three working days. " * 6,
            f"segment-{n % 12}",
            "gpt-4o-mini",
        )


def build_otlp_export(index, row):
    def encode_message(role, text):
        return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])

    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.response.model": row[5],
        "gen_ai.input.messages": encode_message("user", row[2]),
        "gen_ai.output.messages": encode_message("assistant", row[3]),
        "segment": row[4],
    }
    span = {
        "traceId": f"{index:032x}",
        "spanId": f"{index:016x}",
        "startTimeUnixNano": f"{MIDNIGHT_S + index % 86_400}000000000",
        "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in attributes.items()],
    }
    return {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}


def write_file(path, count):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        if path.suffix == ".csv":
            writer.writerow(COLUMNS)
        for index, row in enumerate(generate_rows(count)):
            if index == count // 2:
                file.write('request-0,"a truncated line\n')
            if path.suffix == ".csv":
                writer.writerow(row)
            elif path.stem == "spans":
                file.write(orjson.dumps(build_otlp_export(index, row)).decode() + "\n")
            else:
                file.write(orjson.dumps(dict(zip(COLUMNS, row, strict=True))).decode() + "\n")


def measure_source(directory, source, count):
    """Sample `source` in this process, and verify its counts."""
    suite = load_suite(directory / "suite.yaml", directory)
    files = [] if source == "postgres" else [directory / source]
    (day,) = sample_traffic(suite, files, size=SAMPLE_SIZE, days=[DAY])
    assert (day.total_count, day.malformed_count) == (count, len(files)), day.malformed
    assert len(day.records) == min(count, SAMPLE_SIZE)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    located = "".join(f", malformed {each.location}" for each in day.malformed)
    print(f"{usage.ru_utime + usage.ru_stime:.1f} s CPU, {usage.ru_maxrss / 1024:.0f} MB{located}")


def run_measurement(directory, source, count, **variables):
    command = [sys.executable, "-m", __spec__.name, str(count), directory, source]
    start = time.perf_counter()
    output = subprocess.check_output(command, env=os.environ | variables, text=True)
    print(f"{count:,} records, {source}: {time.perf_counter() - start:.1f} s, {output}", end="")


def measure_postgres(directory, count):
    import psycopg2

    from eval_pipeline_tests.support.postgres import PostgresServer, find_binaries

    with tempfile.TemporaryDirectory() as server_directory:
        server = PostgresServer(find_binaries(), Path(server_directory))
        server.start()
        try:
            server.execute(
                "CREATE UNLOGGED TABLE requests (id text, timestamp timestamptz, input text, "
                "output text, segment text, response_model text)"
            )
            with (
                closing(psycopg2.connect(server.get_url())) as connection,
                tempfile.TemporaryFile("w+", newline="") as file,
            ):
                csv.writer(file).writerows(generate_rows(count))
                file.seek(0)
                connection.cursor().copy_expert("COPY requests FROM STDIN CSV", file)
                connection.commit()
            run_measurement(directory, "postgres", count, EVALS_REQUEST_LOG_URL=server.get_url())
        finally:
            server.stop()


def main(directory, count):
    (directory / "suite.yaml").write_text(json.dumps(SUITE))
    (directory / "cases.jsonl").write_text('{"input": "Hello"}\n')
    for source in SOURCES:
        if source == "postgres":
            measure_postgres(directory, count)
        else:
            write_file(directory / source, count)
            run_measurement(directory, source, count)
            (directory / source).unlink()


if __name__ == "__main__":
    record_count = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    if sys.argv[2:]:
        measure_source(Path(sys.argv[2]), sys.argv[3], record_count)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch), record_count)
