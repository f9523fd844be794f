import csv
import json
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from pyarrow import parquet

from eval_pipeline.answer import Answer, ToolCall
from eval_pipeline.reporting.diff import compute_materiality, diff_words
from eval_pipeline.store import tables
from eval_pipeline_tests.support.project import SUITE
from eval_pipeline_tests.support.scripted_application import (
    CONTROL_SEQUENCES,
    INJECTION_TEXT,
    build_cases,
    build_wrong_answers,
    render_terminal_report,
    run_command,
    score_answers,
    set_up_scripted_suite,
)

PASSAGES = ["sizes: S | M | L", 'a "quoted",\nsecond one']


def test_hostile_text_stays_text_in_every_format(project, tmp_path):
    hostile = {"id": INJECTION_TEXT, "input": INJECTION_TEXT, "segment": INJECTION_TEXT}
    plain = {"id": "plain", "input": "Sizes?", "expected": -5, "context": PASSAGES}
    set_up_scripted_suite(project, [hostile, plain])
    score_answers(project, {})
    run = score_answers(project, {INJECTION_TEXT: INJECTION_TEXT + CONTROL_SEQUENCES})
    paths = {kind: tmp_path / f"out.{kind}" for kind in ("md", "xml", "csv", "parquet", "jsonl")}

    report_result = run_command(
        project, "report", run.id, "--markdown", paths["md"], "--junit", paths["xml"]
    )
    case_output = run_command(project, "show", run.id, INJECTION_TEXT).stdout
    assert INJECTION_TEXT in case_output
    for text in (report_result.stdout, case_output, paths["md"].read_text()):
        assert "\x1b" not in text
        assert not any(line.strip().startswith("::") for line in text.splitlines())

    tokens = MarkdownIt("commonmark").enable("table").parse(paths["md"].read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    assert INJECTION_TEXT in [child.content.replace("\u2060", "") for child in inline]
    assert not any("@team" in child.content or "://" in child.content for child in inline)

    failures = ElementTree.parse(paths["xml"]).findall(".//testcase[failure]")
    assert [test.get("name") for test in failures] == [INJECTION_TEXT, "score"]

    for kind in ("csv", "parquet"):
        assert run_command(project, "export", run.id, "--out", paths[kind]).status == 0
    with paths["csv"].open(encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file)
    assert first["id"] == f"'{INJECTION_TEXT}"
    assert first["output"].startswith(f"'{INJECTION_TEXT}\ufffd")
    assert second["expected"] == "-5"
    assert (
        parquet.read_table(paths["parquet"])["output"][0].as_py()
        == INJECTION_TEXT + CONTROL_SEQUENCES
    )
    for kind in ("csv", "parquet"):
        paths["jsonl"].unlink(missing_ok=True)
        assert run_command(project, "import", paths[kind], "--out", paths["jsonl"]).status == 0
        assert json.loads(paths["jsonl"].read_text().splitlines()[1])["context"] == PASSAGES


def test_an_incomplete_run_is_not_a_pass_in_any_format(project, tmp_path):
    set_up_scripted_suite(project, build_cases(4))
    base = score_answers(project, {})
    run = score_answers(
        project, build_wrong_answers(0) | {"c1": "crash", "c2": {"try_later": 86400}}
    )
    assert run.status == "incomplete"

    text = render_terminal_report(project, run)[1]
    assert "Score none, the run is incomplete" in text
    assert "of 4 draws, neither passed nor failed" in text
    run_command(project, "report", SUITE, "--junit", tmp_path / "out.xml")
    root = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert root.find(".//testcase[@name='the run is complete']/error") is not None
    assert root.find(".//skipped") is None
    assert run_command(project, "history", SUITE, "--json").json["runs"][0]["score"] is None
    result = run_command(project, "compare", SUITE, base.id, run.id)
    assert (result.status, "is incomplete" in result.stderr) == (3, True)


def test_pruned_answers_are_reported_as_missing(project, tmp_path):
    set_up_scripted_suite(project, build_cases(2))
    score_answers(project, {})
    run = score_answers(project, build_wrong_answers(0))
    with project.open_store().engine.begin() as connection:
        connection.execute(tables.generations.update().values(answer=None))
    summary = tmp_path / "summary.md"
    summary.write_text("An earlier command's summary\n")
    project.set_environment(GITHUB_STEP_SUMMARY=str(summary))

    assert "no longer stored" in run_command(project, "show", run.id, "c0").stdout
    run_command(project, "report", run.id, "--markdown", summary)
    assert "no longer stored" in summary.read_text()
    assert summary.read_text().startswith("An earlier command's summary")
    run_command(project, "export", SUITE, "--out", tmp_path / "all.parquet")
    rows = parquet.read_table(tmp_path / "all.parquet").to_pydict()
    assert (rows["passed"], rows["output"]) == ([False, True, True, True], [None] * 4)
    assert run_command(project, "export", SUITE, "--out", tmp_path / "all.xlsx").status == 2


def test_a_file_that_cannot_be_written_is_refused_before_the_run(project, tmp_path):
    set_up_scripted_suite(project, build_cases(1))
    project.commit()
    result = run_command(project, "run", SUITE, "--html", tmp_path)
    assert (result.status, "cannot write" in result.stderr) == (2, True)
    assert run_command(project, "report", SUITE).status == 3


@pytest.mark.parametrize(
    ("after", "material"),
    [
        (Answer("You can return the parcel to us within 30 days of its delivery"), False),
        (Answer("You may return the parcel to us within 60 days of its delivery"), True),
        (Answer("Ask the carrier within 30 days"), True),
        (
            Answer(
                "You may return the parcel to us within 30 days of its delivery",
                [ToolCall("refund")],
            ),
            True,
        ),
    ],
)
def test_a_rewording_is_not_a_material_change(after, material):
    before = Answer("You may return the parcel to us within 30 days of its delivery")
    assert bool(compute_materiality(before, after)) is material


def test_a_difference_deep_in_a_long_answer_is_still_shown():
    prefix = "The same words again. " * 500
    sides = diff_words(f"{prefix}Pay 30 euros.", f"{prefix}Pay 60 euros.")
    changed = [[text for text, kind in side if kind == "changed"] for side in sides]
    assert changed == [["30"], ["60"]]
    assert sum(len(text) for text, _ in sides[1]) < 500
