"""Appends cases to a suite's dataset, in the dataset's own format."""

import csv
import io
import json
import re
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from eval_pipeline.answer import Json
from eval_pipeline.conversions import as_text
from eval_pipeline.errors import InvalidInputError
from eval_pipeline.suite.case import (
    FIELDS,
    Case,
    compute_digest_and_size,
    derive_case_id,
    parse_case,
)
from eval_pipeline.suite.case_limit import require_case_limit
from eval_pipeline.suite.delimited import find_layout, normalize_column_name, read_cells
from eval_pipeline.suite.files import read_text, replace_atomically
from eval_pipeline.suite.loading import Suite
from eval_pipeline.suite.lock import read_lock
from eval_pipeline.suite.row_reader import (
    FORMATS,
    detect_format,
    has_text_cells,
    read_case_rows,
    read_document,
)


@dataclass(frozen=True)
class AddedCases:
    """The ids of the added cases, and the suite's resulting version."""

    ids: list[str]
    version: int
    # Those of `ids` that no run scores until their label is confirmed.
    held_out_ids: list[str] = field(default_factory=list)


def read_new_cases(path: Path | None, overrides: Json) -> list[tuple[str, Case]]:
    """Return (location, case) for each record at `path`, with `overrides` applied.

    Without `path`, the only case consists of `overrides`.
    """
    rows = [("the new case", Json())]
    if path:
        require_case_limit(path, FIELDS)
        rows = [(f"{path}:{line}", values) for line, values in read_case_rows(path, FIELDS)]
    if not rows:
        raise InvalidInputError(f"{path} has no cases.")
    if len(rows) > 1 and (single_case_keys := overrides.keys() & {"id", "input"}):
        raise InvalidInputError(
            f"--{min(single_case_keys)} is for one case, and {path} has {len(rows)}. Remove it."
        )
    from_cells = bool(path and path.suffix.lower() in FORMATS and has_text_cells(path))
    cases = []
    for location, values in rows:
        retained = {
            key: value
            for key, value in values.items()
            if normalize_column_name(key) not in overrides
        }
        try:
            case = parse_case(retained | overrides, from_cells=from_cells)
            compute_digest_and_size(case)
        except ValueError as error:
            raise InvalidInputError(f"{location} is not valid: {error}") from None
        cases.append((location, case))
    return cases


def add_cases(
    suite: Suite, cases: list[tuple[str, Case]], notes: Sequence[Json] = ()
) -> AddedCases:
    """Append all `cases` to `suite` and raise its version, or change nothing and raise.

    `notes`, if given, has further keys for the row of each case, such as its origin.
    """
    path = suite.dataset.path
    ids = _assign_ids(suite, cases)
    lock = read_lock(suite)
    # Until it is frozen, the next version takes any number of cases.
    is_open = lock is not None and suite.spec.version > lock.version
    version = suite.spec.version + (not is_open)
    suite_text = _replace_version(suite.path, version)
    with replace_atomically(path) as temporary_path:
        rows = [{"id": id, **case.dump_content()} for id, (_, case) in zip(ids, cases, strict=True)]
        for row, note in zip(rows, notes, strict=False):
            row.update(note)
        _write_with_rows(path, temporary_path, rows)
        try:
            extended, _ = suite.load_cases(str(temporary_path))
        except InvalidInputError as error:
            problem = str(error).replace(str(temporary_path), str(path))
            raise InvalidInputError(f"Nothing was added: {problem}") from None
        held_out = {case.id: case for case in extended.held_out_cases.values()}
        written = held_out | {ref.id: case for ref, case in extended.iter_cases(set(ids))}
        is_unchanged = all(
            id in written
            and compute_digest_and_size(written[id])[0] == compute_digest_and_size(case)[0]
            for id, (_, case) in zip(ids, cases, strict=True)
        )
        if extended.refs[: len(suite.dataset.refs)] != suite.dataset.refs or not is_unchanged:
            raise InvalidInputError(
                f"{path} cannot hold the new cases unchanged. Convert it: evals import"
            )
        with replace_atomically(suite.path) as temporary_suite_path:
            temporary_suite_path.write_bytes(suite_text.encode())
    return AddedCases(ids, version, [id for id in ids if id in held_out])


def _assign_ids(suite: Suite, cases: list[tuple[str, Case]]) -> list[str]:
    """Return the ids of `cases`. Raises InvalidInputError for a duplicate."""
    by_id, by_content = {}, {}
    for case in suite.dataset.iter_all_cases():
        by_id[case.id] = by_content[derive_case_id(case)] = (
            f"{suite.dataset.path} has this case as {case.id!r}"
        )
    ids = []
    for location, case in cases:
        content = derive_case_id(case)
        id = case.id or content
        if duplicate := by_id.get(id) or (not case.id and by_content.get(content)):
            raise InvalidInputError(f"{location}: {duplicate}. Edit that, or give a new id.")
        by_id[id] = by_content[content] = f"it repeats {location}"
        ids.append(id)
    return ids


def _replace_version(path: Path, version: int) -> str:
    text = path.read_bytes().decode()
    line, column = read_document(path).positions.get(("version",), (0, 0))
    lines = re.split(r"(?<=\n)", text)
    if 0 < line <= len(lines):
        before, rest = lines[line - 1][: column - 1], lines[line - 1][column - 1 :]
        rest, match_count = re.subn(
            r"""(version["']?\s*:\s*["']?)\d+""", rf"\g<1>{version}", rest, count=1
        )
        if match_count:
            return "".join([*lines[: line - 1], before + rest, *lines[line:]])
    raise InvalidInputError(
        f"{path}: write the version as `version: 7`, on one line, so it can be raised."
    )


def _write_with_rows(path: Path, temporary_path: Path, rows: list[Json]) -> None:
    file_format = detect_format(path)
    if file_format == "xlsx":
        raise InvalidInputError(
            f"{path} is a workbook, and rewriting it would lose its formulas and formatting. "
            "Add the rows in a spreadsheet program, or convert it: evals import"
        )
    if file_format == "parquet":
        _append_parquet(path, temporary_path, rows)
        return
    with path.open("rb") as file:
        head = file.readline()
        file.seek(-1, io.SEEK_END)
        lacks_final_newline = file.read() != b"\n"
    line_end = "\r\n" if head.endswith(b"\r\n") else "\n"
    if file_format == "jsonl":
        shutil.copyfile(path, temporary_path)
        with temporary_path.open("a", encoding="utf-8", newline=line_end) as output:
            output.write("\n" * lacks_final_newline)
            output.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        return
    text = read_text(path, path.stat().st_size) + "\n" * lacks_final_newline
    append_rows = {"json": _append_json, "yaml": _append_yaml, "csv": _append_csv}[file_format]
    encoding = "utf-8-sig" if head.startswith("\ufeff".encode()) else "utf-8"
    temporary_path.write_text(append_rows(path, text, rows), encoding=encoding, newline=line_end)


def _append_json(path: Path, text: str, rows: list[Json]) -> str:
    records, _, closing = text.rpartition("]")
    added = "".join(f",\n  {json.dumps(row, ensure_ascii=False)}" for row in rows)
    return f"{records.rstrip()}{added}\n]{closing}"


def _append_yaml(path: Path, text: str, rows: list[Json]) -> str:
    if not (first_item := re.search(r"^( *)-\s", text, re.MULTILINE)):
        return _append_json(path, text, rows)
    item = yaml.safe_dump(rows, sort_keys=False, allow_unicode=True)
    return text + textwrap.indent(item, first_item[1])


def _append_csv(path: Path, text: str, rows: list[Json]) -> str:
    layout = find_layout(path, FIELDS)
    keys = [normalize_column_name(name.strip(' "')) for name in layout.header]
    added = list({key: None for row in rows for key in row if key not in keys})
    output = io.StringIO()
    writer = csv.writer(output, delimiter=layout.separator, lineterminator="\n")
    if added:
        for index, (_, cells) in enumerate(read_cells(path, io.StringIO(text), layout)):
            writer.writerow(cells + (added if index == layout.rows_above else [""] * len(added)))
    else:
        output.write(text)
    writer.writerows([as_text(row.get(key, "")) for key in keys + added] for row in rows)
    return output.getvalue()


def _append_parquet(path: Path, temporary_path: Path, rows: list[Json]) -> None:
    import pyarrow
    import pyarrow.parquet

    existing = pyarrow.parquet.read_table(path)
    names = {normalize_column_name(name): name for name in existing.column_names}
    if "checks" not in names:
        rows = [
            row | {"checks": as_text(row["checks"])} if "checks" in row else row for row in rows
        ]
    keys = {key: None for row in rows for key in row}
    columns = {names.get(key, key): [row.get(key) for row in rows] for key in keys}
    try:
        tables = [existing, pyarrow.table(columns)]
        extended = pyarrow.concat_tables(tables, promote_options="permissive")
        pyarrow.parquet.write_table(extended, temporary_path)
    except pyarrow.ArrowException as error:
        raise InvalidInputError(
            f"The columns of {path} cannot hold the new cases: {error}. Convert it: evals import"
        ) from None
