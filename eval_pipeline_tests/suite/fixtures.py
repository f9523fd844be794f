"""Writes suites and datasets for tests, and runs their checks."""

import asyncio
import csv
import json

import pyarrow
import pyarrow.parquet
import yaml

from eval_pipeline.conversions import as_text
from eval_pipeline.engine.checker import Checker
from eval_pipeline.suite.loading import load_suite

CASES = [
    {"id": "a", "input": "Where is my parcel?", "expected": "shipped", "segment": "orders"},
    {"id": "b", "input": "Refund, please", "expected": "refunded", "segment": "refunds"},
]
JUDGE = {"model": "claude-judge", "prompt": "rubric.md"}
SUFFIXES = ["jsonl", "json", "yaml", "csv", "tsv", "parquet"]


def write_rows(path, rows):
    columns = list({key: None for row in rows for key in row})
    if path.suffix == ".parquet":
        table = pyarrow.table({key: [row.get(key) for row in rows] for key in columns})
        pyarrow.parquet.write_table(table, path)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, columns, delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows({key: as_text(value) for key, value in row.items()} for row in rows)
    elif path.suffix == ".yaml":
        path.write_text(
            yaml.safe_dump(rows, sort_keys=False, default_style='"').replace("!!int ", "")
        )
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def build_suite(root, cases=CASES, files=None, **sections):
    """Write suites/shop/ under `root`, and load it. A section given as None is left out."""
    directory = root / "suites" / "shop"
    directory.mkdir(parents=True, exist_ok=True)
    spec = {"version": 1, "dataset": "cases.jsonl", "generation": {"model": "gpt-test"}}
    spec = {k: v for k, v in (spec | {"checks": ["equals"]} | sections).items() if v is not None}
    write_rows(directory / spec["dataset"], cases)
    for name, text in ({"rubric.md": "Pass a helpful answer.\n"} | (files or {})).items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)
    (directory / "suite.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    return reload_suite(root)


def reload_suite(root):
    return load_suite(root / "suites/shop/suite.yaml", root)


def build_one_case_suite(root, checks, expected=None, **sections):
    case = {"input": "q", "expected": expected, "context": "We open at 9:00."}
    return build_suite(root, [case], checks=checks, **sections)


def run_checks(suite, *answers):
    """Return the check results of the only case of `suite`, for each of `answers` in turn."""

    async def check_answers():
        [(_, case)] = suite.dataset.iter_cases()
        checker = Checker(suite)
        try:
            return [result for answer in answers for result in await checker.run(case, answer)]
        finally:
            await checker.close()

    return asyncio.run(check_answers())
