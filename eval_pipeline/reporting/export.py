"""Exports draws as rows, for CSV and Parquet files and for DataFrames."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import batched
from pathlib import Path

from eval_pipeline.answer import Json
from eval_pipeline.conversions import as_list, as_text
from eval_pipeline.errors import InvalidInputError
from eval_pipeline.formatting import strip_control_characters
from eval_pipeline.reporting.cases import StoredDraw, read_draws
from eval_pipeline.store.database import Store
from eval_pipeline.store.draws import read_outcomes
from eval_pipeline.store.records import Run
from eval_pipeline.suite.delimited import escape_formula
from eval_pipeline.suite.metrics import parse_metric

_CASE_FIELDS = ("input", "expected", "context", "metadata")
# Name to Arrow type. A list or mapping in a text column is JSON, so no character is special.
COLUMNS = {
    **dict.fromkeys(("run_id", "sha", "lane", "id", "segment"), "string"),
    "draw": "int64",
    "outcome": "string",
    "passed": "bool",
    **dict.fromkeys(("input", "expected"), "string"),
    "context": "passages",
    **dict.fromkeys(("metadata", "output", "tool_calls", "retrieved"), "string"),
    **dict.fromkeys(("check_results", "cause", "judge_reply", "model"), "string"),
    **dict.fromkeys(("latency_s", "cost_usd"), "double"),
    "run_status": "string",
}
_ROW_GROUP_SIZE = 200


def list_columns(runs: Iterable[Run]) -> dict[str, str]:
    """Return `COLUMNS`, then the labels and a `value:NAME` for each number that `runs` have."""
    columns = dict(COLUMNS)
    for summary in filter(None, (run.summary for run in runs)):
        if summary.classifier:
            columns |= dict.fromkeys(("expected_label", "predicted_label"), "string")
        for totals in summary.totals.values():
            metrics = map(parse_metric, totals.numbers)
            columns |= {
                f"value:{each.subject}": "double" for each in metrics if each.kind == "mean"
            }
    return columns


def iter_draw_rows(store: Store, runs: Sequence[Run]) -> Iterator[Json]:
    """Yield a row for each draw of `runs`, with the keys of `list_columns`."""
    columns = list_columns(runs)
    for run in runs:
        for draw in read_draws(store, run.id, read_outcomes(store, run.id)):
            yield _build_draw_row(run, draw, columns)


def write_rows(rows: Iterator[Json], path: Path, columns: Mapping[str, str] = COLUMNS) -> None:
    """Write the `columns` of `rows` to `path`, as CSV or Parquet according to its extension."""
    writers = {".csv": _write_csv, ".parquet": _write_parquet}
    if path.suffix.lower() not in writers:
        raise InvalidInputError(
            f"unknown format for {path}: its extension must be .csv or .parquet"
        )
    writers[path.suffix.lower()](rows, path, columns)


def _build_draw_row(run: Run, draw: StoredDraw, columns: Mapping[str, str]) -> Json:
    verdict, answer = draw.verdict, draw.answer
    values: Json = {"run_id": run.id, "sha": run.sha, "lane": run.lane, "id": verdict.case_id}
    values["run_status"] = run.status
    values |= {name: draw.case.get(name) for name in _CASE_FIELDS}
    verdict_fields = ("segment", "draw", "outcome", "cause", "judge_reply", "latency_s", "cost_usd")
    values |= {name: getattr(verdict, name) for name in verdict_fields}
    values["passed"] = None if verdict.outcome == "unmeasured" else verdict.outcome == "pass"
    values["check_results"] = [asdict(check) for check in verdict.checks]
    values |= {f"value:{check.name}": check.value for check in verdict.checks}
    if prediction := verdict.prediction:
        values |= {"expected_label": prediction.expected, "predicted_label": prediction.predicted}
    if answer:
        values |= {"output": answer.output, "model": answer.model}
        values["tool_calls"] = [asdict(call) for call in answer.tool_calls] or None
        values["retrieved"] = answer.retrieved and [asdict(passage) for passage in answer.retrieved]
    return {
        name: as_text(value) if kind == "string" and value is not None else value
        for name, kind in columns.items()
        for value in [values.get(name)]
    }


def _write_csv(rows: Iterator[Json], path: Path, columns: Mapping[str, str]) -> None:
    # Excel reads a file as UTF-8 only if it starts with the byte-order mark.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_escape_cell, columns))
        writer.writerows(map(_escape_cell, row.values()) for row in rows)


def _escape_cell(cell: object) -> object:
    """Return `cell` with an apostrophe prefix if a spreadsheet would run it as a formula."""
    if cell is None or isinstance(cell, int | float):
        return cell
    return strip_control_characters(escape_formula(as_text(cell)))


def _write_parquet(rows: Iterator[Json], path: Path, columns: Mapping[str, str]) -> None:
    import pyarrow
    from pyarrow import parquet

    schema = pyarrow.schema({**columns, "context": pyarrow.list_(pyarrow.string())}.items())
    with parquet.ParquetWriter(path, schema, compression="zstd") as writer:
        for group in batched(rows, _ROW_GROUP_SIZE, strict=False):
            for row in group:
                if row["context"] is not None:
                    row["context"] = [as_text(passage) for passage in as_list(row["context"])]
            writer.write_table(pyarrow.Table.from_pylist(list(group), schema))
