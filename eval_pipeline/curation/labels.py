"""Reads a labelled file: answers, or pairs of answers, with the verdict or grade of each."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from eval_pipeline.answer import Answer, Json
from eval_pipeline.config_section import NumberSpec
from eval_pipeline.conversions import (
    as_number,
    as_text,
    find_nearest_name,
    format_suggestion,
    hash_content,
    quote_excerpt,
)
from eval_pipeline.errors import ApplicationError, InvalidInputError
from eval_pipeline.judge.questions import JudgeQuestion
from eval_pipeline.judge.rubric import RubricJudge
from eval_pipeline.suite.case import (
    FIELDS,
    Case,
    compute_digest_and_size,
    decode_cells,
    derive_case_id,
    is_message_list,
    parse_case,
)
from eval_pipeline.suite.delimited import normalize_column_name
from eval_pipeline.suite.loading import Suite
from eval_pipeline.suite.row_reader import Row, decode_table_cell, has_text_cells, read_rows
from eval_pipeline.targets.base import parse_reply

# The label of an answer as a whole.
OVERALL = "overall"
CASE_COLUMNS = FIELDS
# Who gave an exported label, when, and from which sample. It is only for the record.
REVIEW_COLUMN = "review_record"
_SPELLINGS = {
    **{name: name for name in (*CASE_COLUMNS, "tool_calls", "retrieved", "criterion")},
    **{name: name for name in ("answer_transcript", REVIEW_COLUMN)},
    "id": "id case case_id",
    "output": "output answer response",
    "output_1": "output_1 output1 output_a answer_1 answer_a response_1 response_a",
    "output_2": "output_2 output2 output_b answer_2 answer_b response_2 response_b",
    "label": "label labels human human_label verdict pass overall winner",
}
_COLUMNS = {word: name for name, words in _SPELLINGS.items() for word in words.split()}
_PREFIX = "label."
_CRITERION_LABEL_COLUMN = re.compile(r"labels?[._:]+(.+)|(.+)_label")
_MIN_TYPO_SIMILARITY = 0.8

MAX_ROWS = 20_000
_VERDICTS = {
    "pass": "pass passed p yes y true t 1 correct good ok ✓ ✔ ✅ wahr vrai verdadero",
    "fail": "fail failed f no n false 0 incorrect wrong bad ✗ ✘ ❌ falsch faux falso",
}
_CHOICES = {
    "1": "1 a first output_1 output_a answer_1 answer_a",
    "2": "2 b second output_2 output_b answer_2 answer_b",
    "tie": "tie draw equal same",
}
_LABELS_BY_SPELLING = {
    is_pair: {word: label for label, words in table.items() for word in words.split()}
    for is_pair, table in ((False, _VERDICTS), (True, _CHOICES))
}
_NO_LABEL = ("", "-", "–", "—", "?", "n/a", "#n/a", "na", "nan", "null", "none", "skip")


class LabelColumns:
    """Maps a file's column names to canonical ones, given the judge's `criteria`.

    Its methods raise ValueError for an ambiguous or misspelled column.
    """

    def __init__(self, criteria: list[str]) -> None:
        self._criteria = {normalize_column_name(name): name for name in criteria}
        self.names = [*_COLUMNS, *self._criteria]
        self.unread: set[str] = set()
        self._canonical_names: dict[str, str | None] = {}

    def normalize_row(self, row: Json) -> Json:
        """Return `row` under canonical names, with a criterion's label under `label.NAME`."""
        values: Json = {}
        sources: dict[str, str] = {}
        for column, value in row.items():
            if column not in self._canonical_names:
                self._canonical_names[column] = self._resolve_column(str(column))
            if (name := self._canonical_names[column]) is None:
                self.unread.add(str(column))
            elif sources.setdefault(name, column) != column:
                raise ValueError(
                    f"{sources[name]!r} and {column!r} could each be the {name}. Rename one."
                )
            elif value is not None:
                values[name] = value
        return values

    def extract_labels(self, values: Json) -> dict[str, Any]:
        """Return the unparsed labels in the normalized row `values`, by criterion."""
        raw_labels = {
            k.removeprefix(_PREFIX): v for k, v in values.items() if k.startswith(_PREFIX)
        }
        given = decode_table_cell(values.get("label", {}))
        if not isinstance(given, dict):
            given = {as_text(values.get("criterion", OVERALL)): given}
        for name, value in given.items():
            if raw_labels.setdefault(self._resolve_criterion(str(name)), value) != value:
                raise ValueError(f"{name!r} is labelled twice. Keep one.")
        return raw_labels

    def _resolve_column(self, column: str) -> str | None:
        key = normalize_column_name(column)
        if key in _COLUMNS:
            return _COLUMNS[key]
        if key in self._criteria:
            return _PREFIX + self._criteria[key]
        if match := _CRITERION_LABEL_COLUMN.fullmatch(key):
            name = match[1] or match[2]
            # `label_notes` and `judge_label` are not meant as criteria; `label.tone` is.
            if name in self._criteria or key.startswith((_PREFIX, "labels.")):
                return _PREFIX + self._resolve_criterion(name)
        if suggestion := find_nearest_name(
            key, [*self._criteria, "expected", "context"], _MIN_TYPO_SIMILARITY
        ):
            raise ValueError(f"unknown column {column!r}. Did you mean {suggestion!r}? Rename it.")
        return None

    def _resolve_criterion(self, name: str) -> str:
        known = {OVERALL: OVERALL} | self._criteria
        if normalize_column_name(name) not in known:
            raise ValueError(
                f"the judge has no criterion {name!r}. {format_suggestion(name, known)}"
            )
        return known[normalize_column_name(name)]


@dataclass(slots=True)
class LabelledRow:
    """One distinct answer or pair, and the line where it first appears."""

    line: int
    case: Case
    # One answer, or the two of a pair.
    answers: tuple[Answer, ...]
    # OVERALL or a criterion, to "pass", "fail" or a formatted grade; for a pair, "1", "2", "tie".
    labels: dict[str, str]


@dataclass
class LabelFile:
    """The labelled rows of one file, and what was skipped."""

    path: Path
    # By a hash of the case and its answers, so that neither order nor format changes a key.
    items: dict[str, LabelledRow] = field(default_factory=dict)
    # The scale of each criterion whose labels are grades.
    scales: dict[str, tuple[float, float]] = field(default_factory=dict)
    unlabelled: int = 0
    unread_columns: set[str] = field(default_factory=set)
    # False if all rows are from the store. `path` is then the suite file.
    has_file: bool = True
    # The keys of the rows that were labelled on the review page.
    stored_keys: set[str] = field(default_factory=set)
    # Stored labels that the file contradicts, and those that the judge can no longer grade.
    overridden: int = 0
    unusable: int = 0

    @property
    def holds_pairs(self) -> bool:
        return len(next(iter(self.items.values())).answers) == 2

    @property
    def digest(self) -> str:
        """A hash of the labels that are only in the file, so that reviewing does not change it."""
        keys = (key for key in self.items if key not in self.stored_keys)
        return hash_content({key: self.items[key].labels for key in keys})


def read_labels(suite: Suite, judge: RubricJudge, path: Path) -> LabelFile:
    """Return the labelled file at `path`. Rows with no `input` name a case of `suite`."""
    graded = judge.get_graded_questions(suite.spec.checks)
    scales = {name: question.scale for name, question in graded.items()}
    columns = LabelColumns([*(suite.spec.judge.criteria if suite.spec.judge else ()), *graded])
    file = LabelFile(path, scales=scales, unread_columns=columns.unread)
    from_cells = has_text_cells(path)
    rows = list(_read_normalized_rows(path, columns))
    answer_columns = _find_answer_columns(path, rows)
    is_pair = len(answer_columns) == 2
    if len(graded) == 1 and not is_pair and any(_has_graded_label(row.values) for row in rows):
        for row in rows:
            row.values.setdefault("criterion", *graded)
    suite_cases = _load_suite_cases(
        suite, {_get_case_id(row.values) for row in rows if "input" not in row.values}
    )
    for line, values in rows:
        try:
            labels = _parse_labels(columns.extract_labels(values), is_pair, scales)
            if not labels:
                file.unlabelled += 1
                continue
            case = _build_case(suite, values, suite_cases, from_cells)
            answers = tuple(_build_answer(values, name, from_cells) for name in answer_columns)
            item = LabelledRow(line, case, answers, {})
            _merge_labels(file.items.setdefault(_compute_row_key(item), item), labels)
            judge.rubric.render(case)
        except ValueError as error:
            raise InvalidInputError(f"{path}:{line}: {error}") from None
    if not file.items:
        raise InvalidInputError(
            f"{path} has no labels. Add a `label` column, or a column for each of the judge's "
            "criteria, that says pass or fail, or gives a grade."
        )
    for item in file.items.values():
        questions = judge.list_questions(suite.get_checks(item.case))
        scoring = [question for question in questions if question.role == "score"]
        if scoring and all(question.name in item.labels for question in scoring):
            passes = all(_is_passing_label(each, item.labels[each.name]) for each in scoring)
            item.labels.setdefault(OVERALL, "pass" if passes else "fail")
    return file


def parse_labelled_row(
    suite: Suite, line: int, values: Json, labels: dict[str, str]
) -> tuple[str, LabelledRow]:
    """Return the key and the row for `values`, a whole case and one answer. Raises ValueError."""
    case = _build_case(suite, values, {}, from_cells=False)
    item = LabelledRow(line, case, (_build_answer(values, "output", from_cells=False),), labels)
    return _compute_row_key(item), item


def _compute_row_key(item: LabelledRow) -> str:
    return hash_content([item.case.id, compute_digest_and_size(item.case)[0], item.answers])[:16]


def format_grade(value: float) -> str:
    """Return the canonical text of the grade `value`, so that equal grades have equal labels."""
    return f"{value + 0.0:.10g}"


def _is_passing_label(question: JudgeQuestion, label: str) -> bool:
    return bool(question.is_passing(float(label))) if question.number_options else label == "pass"


def _has_graded_label(values: Json) -> bool:
    """Return True if the row's `label` names no criterion, and is a number other than 0 and 1."""
    try:
        return "criterion" not in values and as_number(values.get("label", 0)) not in (0, 1)
    except ValueError:
        return False


def _read_normalized_rows(path: Path, columns: LabelColumns) -> Iterator[Row]:
    for number, (line, values) in enumerate(read_rows(path, columns.names), 1):
        if number > MAX_ROWS:
            raise InvalidInputError(
                f"{path} is over the limit of {MAX_ROWS:,} labelled rows. Split it."
            )
        try:
            yield Row(line, columns.normalize_row(values))
        except ValueError as error:
            raise InvalidInputError(f"{path}:{line}: {error}") from None


def _find_answer_columns(path: Path, rows: list[Row]) -> list[str]:
    if not rows:
        raise InvalidInputError(f"{path} has no rows. Add a labelled answer.")
    kinds = (["output"], ["output_1", "output_2"])
    present = [name for kind in kinds for name in kind if any(name in row.values for row in rows)]
    if present not in kinds:
        raise InvalidInputError(
            f"{path} needs the answer in `output`, or pairs in `output_1` and `output_2`; "
            f"it has {' and '.join(present) or 'none of them'}."
        )
    return present


def _get_case_id(values: Json) -> str:
    return unicodedata.normalize("NFC", as_text(values.get("id", "")).strip())


def _load_suite_cases(suite: Suite, ids: set[str]) -> dict[str, Case]:
    cases = {ref.id: case for ref, case in suite.dataset.iter_cases(ids)} if ids else {}
    if len(cases) < len(ids) and suite.large_dataset:
        return {ref.id: case for ref, case in suite.large_dataset.iter_cases(ids)} | cases
    return cases


def _build_case(suite: Suite, values: Json, suite_cases: dict[str, Case], from_cells: bool) -> Case:
    given = {name: values[name] for name in CASE_COLUMNS if name in values}
    if from_cells:
        decode_cells(given)
    if "input" in given:
        case = parse_case(given)
        return case if case.id else case.model_copy(update={"id": derive_case_id(case)})
    if not (id := _get_case_id(values)):
        raise ValueError("the row names no case. Give it the `id` of one, or an `input`.")
    if id not in suite_cases:
        nearest_id = find_nearest_name(id, (ref.id for ref in suite.dataset.refs))
        hint = (
            f"Did you mean {nearest_id!r}?" if nearest_id else "Correct the id, or add an `input`."
        )
        raise ValueError(f"the suite has no case {quote_excerpt(id)}. {hint}")
    return parse_case(suite_cases[id].dump_content() | given)


def _build_answer(values: Json, column: str, from_cells: bool) -> Answer:
    # A spreadsheet cannot tell an empty answer from none.
    if column not in values and not from_cells:
        raise ValueError(f'the row has no `{column}`. Write "" for an empty answer.')
    reported_fields = {
        name: decode_table_cell(values[name])
        for name in ("tool_calls", "retrieved")
        if name in values
    }
    transcript = decode_table_cell(values.get("answer_transcript", []))
    if transcript and not (isinstance(transcript, list) and is_message_list(transcript)):
        raise ValueError("answer_transcript must be a list of chat messages.")
    try:
        answer = parse_reply(
            {"output": as_text(values.get(column, ""))} | reported_fields, latency_s=0
        )
    except ApplicationError as error:
        raise ValueError(str(error)) from None
    return replace(answer, transcript=transcript or [])


def _parse_labels(
    raw_labels: dict[str, Any], is_pair: bool, scales: Mapping[str, tuple[float, float]]
) -> dict[str, str]:
    labels = {}
    for name, value in raw_labels.items():
        word = _normalize_label(value)
        if word in _NO_LABEL:
            continue
        if is_pair and name != OVERALL:
            raise ValueError("a pair is judged as a whole. Give it one `label`: 1, 2 or tie.")
        if name in scales:
            labels[name] = _parse_grade(name, value, scales[name])
            continue
        if word not in _LABELS_BY_SPELLING[is_pair]:
            allowed = "1, 2 or tie" if is_pair else "pass or fail (or yes/no, true/false, 1/0)"
            raise ValueError(
                f"the {name} label {quote_excerpt(value)} is unclear. Write {allowed}."
            )
        labels[name] = _LABELS_BY_SPELLING[is_pair][word]
    return labels


def _parse_grade(name: str, value: Any, scale: tuple[float, float]) -> str:
    """Return the label `value` of the criterion `name` as a formatted grade on `scale`."""
    try:
        grade = float(as_number(value))
    except ValueError:
        raise ValueError(
            f"the {name} label {quote_excerpt(value)} is not a grade. "
            f"Write a number from {scale[0]:g} to {scale[1]:g}."
        ) from None
    if problem := NumberSpec(scale).find_problem(grade):
        raise ValueError(f"the {name} label is invalid: {problem}.")
    return format_grade(grade)


def _normalize_label(value: object) -> str:
    """Return `value` without letter case, spacing, emphasis or a spreadsheet's number format."""
    text = unicodedata.normalize("NFKC", as_text(value)).casefold()
    visible = "".join(c for c in text if unicodedata.category(c) not in ("Cf", "Mn"))
    word = "_".join(visible.split()).strip("_*`.!'\"")
    return re.sub(r"(?<=\d)([.,]0+)?(e\+?0+)?$", "", word)


def _merge_labels(item: LabelledRow, labels: dict[str, str]) -> None:
    """A repeated answer counts once: twice would narrow the interval with no new evidence."""
    for name, label in labels.items():
        if item.labels.setdefault(name, label) != label:
            raise ValueError(
                f"the same answer has the {name} label {item.labels[name]} on line {item.line}, "
                f"and {label} here. Keep one."
            )
