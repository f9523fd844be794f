"""Combines the labels from the review page with a suite's labels file, and exports them."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from eval_pipeline.answer import Json
from eval_pipeline.curation.calibration import load_labels
from eval_pipeline.curation.labels import (
    OVERALL,
    REVIEW_COLUMN,
    LabelFile,
    LabelledRow,
    parse_labelled_row,
    read_labels,
)
from eval_pipeline.engine.judge_runner import JudgeSetup
from eval_pipeline.errors import InvalidInputError
from eval_pipeline.judge.rubric import RubricJudge
from eval_pipeline.store.database import Store
from eval_pipeline.store.labels import read_current_labels
from eval_pipeline.suite.files import read_text, replace_atomically
from eval_pipeline.suite.loading import Suite
from eval_pipeline.suite.row_reader import detect_format

# The `line` of a row that is in the store and not in the file.
STORED_LINE = 0


def read_stored_rows(store: Store, suite_name: str) -> list[Json]:
    """Return the latest label of each distinct answer in `suite_name`, as rows of a labels file."""
    rows = {}
    for label, content in read_current_labels(store, suite_name):
        record = {
            "who": label.who,
            "at": label.created_at.isoformat(timespec="seconds"),
            "design": label.design,
            "run_id": label.run_id,
            "draw": label.draw,
            "verdict": label.verdict,
            "note": label.note,
        }
        row = content | {"criterion": OVERALL, "label": label.label, REVIEW_COLUMN: record}
        rows[json.dumps(content, sort_keys=True)] = row
    return list(rows.values())


def format_jsonl(rows: Iterable[Json]) -> str:
    """Return `rows` as JSON Lines."""
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def load_suite_labels(suite: Suite, store: Store | None) -> LabelFile | None:
    """Return `judge.labels` of `suite` with the reviewed labels in `store`; None if there are none.

    A file of pairs is returned alone, since reviewed labels are of single answers.
    """
    if not suite.spec.judge:
        return None
    file = load_labels(suite) if suite.spec.judge.labels else None
    rows = read_stored_rows(store, suite.name) if store else []
    if not rows or (file and file.holds_pairs):
        return file
    setup = JudgeSetup.from_suite(suite)
    merged = _merge_stored_labels(suite, RubricJudge(setup.settings, setup.rubric), file, rows)
    return merged if merged.items else None


def _merge_stored_labels(
    suite: Suite, judge: RubricJudge, file: LabelFile | None, rows: list[Json]
) -> LabelFile:
    """Return `file` with the stored `rows` added. Where both label an answer, `file` wins.

    A row that `judge` can no longer grade is counted in `unusable`.
    """
    merged = replace(file, items=dict(file.items)) if file else LabelFile(suite.path)
    merged.has_file = file is not None
    for row in rows:
        try:
            key, item = _parse_stored_row(suite, judge, row)
        except ValueError, InvalidInputError:
            merged.unusable += 1
            continue
        merged.stored_keys.add(key)
        existing = merged.items.get(key, item)
        merged.overridden += existing.labels.get(OVERALL, row["label"]) != row["label"]
        merged.items[key] = replace(existing, labels=item.labels | existing.labels)
    return merged


def append_stored_labels(suite: Suite, judge: RubricJudge, path: Path, rows: list[Json]) -> int:
    """Append those of `rows` that the JSONL file at `path` lacks, and return their number."""
    if detect_format(path) != "jsonl":
        raise InvalidInputError(
            f"{path} is not a .jsonl file. A table cannot hold every answer unchanged"
        )
    text = read_text(path, path.stat().st_size) if path.exists() else ""
    existing_keys: set[str] = set()
    if text.strip():
        file = read_labels(suite, judge, path)
        if file.holds_pairs:
            raise InvalidInputError(f"{path} labels pairs of answers. Export to another file")
        existing_keys = {key for key, item in file.items.items() if OVERALL in item.labels}
    new_rows = {}
    for row in rows:
        try:
            key, _ = _parse_stored_row(suite, judge, row)
        except ValueError, InvalidInputError:
            continue
        if key not in existing_keys:
            new_rows[key] = row
    if new_rows:
        separator = "\n" if text and not text.endswith("\n") else ""
        with replace_atomically(path) as temporary_path:
            temporary_path.write_text(text + separator + format_jsonl(new_rows.values()), "utf-8")
    return len(new_rows)


def _parse_stored_row(suite: Suite, judge: RubricJudge, row: Json) -> tuple[str, LabelledRow]:
    key, item = parse_labelled_row(suite, STORED_LINE, row, {OVERALL: row["label"]})
    judge.rubric.render(item.case)
    if not any(each.role == "score" for each in judge.list_questions(suite.get_checks(item.case))):
        raise ValueError("the judge gives no verdict on this case")
    return key, item
