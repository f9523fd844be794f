"""Times loading and mechanical checks: python benchmarks/suite_loading.py

Times are this process's CPU time, but for the Python check, which runs in another.
"""

import asyncio
import csv
import json
import resource
import tempfile
import time
from pathlib import Path

from eval_pipeline.answer import Answer
from eval_pipeline.engine.checker import Checker
from eval_pipeline.suite.loading import load_suite


def generate_rows(count, context_bytes=0):
    for number in range(count):
        row = {"id": f"case-{number}", "input": f"Where is my order {number}, please?"}
        row |= {"expected": "shipped", "segment": f"segment-{number % 40}"}
        yield row | ({"context": "policy " * (context_bytes // 7)} if context_bytes else {})


def write_cases(path, cases):
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(cases)), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["id", "input", "expected", "segment"])
            writer.writeheader()
            writer.writerows(cases)
        else:
            item = "- " if path.suffix == ".yaml" else ""
            file.writelines(f"{item}{json.dumps(case)}\n" for case in cases)


def load(directory, dataset, check="equals"):
    spec = {"version": 1, "dataset": dataset, "generation": {"model": "m"}, "checks": [check]}
    (directory / "suite.yaml").write_text(json.dumps(spec))
    return load_suite(directory / "suite.yaml", directory)


async def measure_check(suite, clock, count=3000):
    checker, answer = Checker(suite), Answer("Order 7 has shipped, and arrives on Monday.")
    _, case = next(suite.dataset.iter_cases())
    await checker.run(case, answer)
    start = clock()
    for _ in range(count):
        await checker.run(case, answer)
    elapsed = clock() - start
    await checker.close()
    return elapsed / count * 1e6


def main(directory):
    write_cases(directory / "big.jsonl", generate_rows(5000, 200_000))
    start = time.process_time()
    load(directory, "big.jsonl")
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"5,000 cases of 200 kB: {seconds:.1f} s, peak memory {peak / 1024:.0f} MB")
    for suffix in ("jsonl", "csv", "yaml", "parquet"):
        for count in (30_000, 400):
            write_cases(directory / f"cases.{suffix}", generate_rows(count))
            start = time.process_time()
            load(directory, f"cases.{suffix}")
            print(f"{count:,} cases, {suffix}: {time.process_time() - start:.3f} s")
    (directory / "rule.py").write_text("def short(output):\n    return len(output) < 99\n")
    for check in ("equals", "contains", {"number": 7}, "regex", {"python": "rule:short"}):
        clock = time.perf_counter if "python" in check else time.process_time
        micros = asyncio.run(measure_check(load(directory, "cases.jsonl", check), clock))
        print(f"check {check}: {micros:.0f} µs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
