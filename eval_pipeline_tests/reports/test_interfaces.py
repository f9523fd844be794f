"""The commands, their JSON and the Python API take the same arguments and give the same scores."""

import csv
import json
import subprocess
import sys

import pytest

import eval_pipeline as api
from eval_pipeline.cli.app import COMMANDS
from eval_pipeline_tests.support.scripted_application import (
    build_cases,
    build_wrong_answers,
    run_command,
    score_answers,
    set_up_scripted_suite,
    write_answers,
)


def test_help_shows_no_type_for_a_flag(project):
    for arguments in ([], *([command.name] for command in COMMANDS)):
        result = run_command(project, *arguments, "--help")
        assert "--help" in result.stdout
        assert "<bool>" not in result.stdout


def test_the_top_level_help_imports_no_command_module():
    command = [sys.executable, "-X", "importtime", "-m", "eval_pipeline.cli", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert all(command.name in process.stdout for command in COMMANDS)
    assert "typer" in modules
    assert not modules & {"eval_pipeline.cli.common", "pydantic", "sqlalchemy"}


@pytest.mark.integration
def test_an_incomplete_run_has_no_score_in_any_interface(project, tmp_path, monkeypatch):
    monkeypatch.chdir(project.root)
    set_up_scripted_suite(project, build_cases(4))
    write_answers(project, {"c3": {"try_later": 86400}})
    project.commit()
    result = run_command(project, "run", "shop", "--concurrency", 1, "--json")
    assert (result.status, result.json["status"]) == (3, "incomplete")
    for document in (result.json, run_command(project, "report", "shop", "--json").json):
        assert (document["score"], document["gate_score"]) == (None, None)
        assert document["measured_cases_score"] == 100
    assert run_command(project, "history", "shop", "--json").json["runs"][0]["score"] is None
    assert api.history("shop").score.isna().all()
    assert set(api.results("shop").run_status) == {"incomplete"}
    run_command(project, "export", "shop", "--out", export_file := tmp_path / "draws.csv")
    rows = csv.DictReader(export_file.read_text(encoding="utf-8-sig").splitlines())
    assert {row["run_status"] for row in rows} == {"incomplete"}


@pytest.mark.integration
def test_every_interface_takes_the_same_suite_references(project, monkeypatch):
    monkeypatch.chdir(project.root)
    set_up_scripted_suite(project, build_cases(4), name="orders")
    run = score_answers(project, {})
    project.run_git("mv", "suites/shop/suite.yaml", "suites/shop/suite.yml")
    project.commit()
    for reference in ("orders", "shop", "suites/shop", "suites/shop/suite.yml", run.id):
        assert list(api.history(reference).run_id) == [run.id]
        assert api.check_gate(reference, run.sha).decision == "pass"
        assert run_command(project, "history", reference, "--json").json["suite"] == "orders"
        assert run_command(project, "validate", reference).status == 0
        assert run_command(project, "alerts", reference).status == 0
        assert run_command(project, "event", "News", "--suite", reference).status == 0
    assert run_command(project, "history", "no_such_suite").status == 2


@pytest.mark.integration
def test_an_exported_csv_imports_with_its_original_text(project, tmp_path):
    texts = ["-$40", "=1+1", "@team hello", "'=quoted", "'plain", "-3"]
    rows = [{"id": f"c{n}", "input": text, "expected": text} for n, text in enumerate(texts)]
    set_up_scripted_suite(project, rows)
    export_file, cases_file = tmp_path / "draws.csv", tmp_path / "cases.jsonl"
    run_command(project, "export", score_answers(project, {}).id, "--out", export_file)
    assert "'=1+1" in export_file.read_text()
    assert run_command(project, "import", export_file, "--out", cases_file).status == 0
    imported = [json.loads(line) for line in cases_file.read_text().splitlines()]
    assert [(case["input"], case["expected"]) for case in imported] == [(t, t) for t in texts]


@pytest.mark.integration
def test_a_run_id_resolves_to_its_commit(project, monkeypatch):
    monkeypatch.chdir(project.root)
    set_up_scripted_suite(project, build_cases(12))
    good, bad = score_answers(project, {}), score_answers(project, build_wrong_answers(*range(12)))
    assert run_command(project, "gate", "shop", "--sha", good.id, "--json").json["sha"] == good.sha
    assert api.check_gate("shop", bad.id).decision == "block"
    assert run_command(project, "compare", good.id, bad.id, "--json").json["verdict"] == "regressed"
    assert api.compare(good.id, bad.id).overall.verdict == "regressed"
    assert set(api.results(good.id).run_id) == {good.id}
    history = run_command(project, "history", "shop", "--sha", good.id, "--json")
    assert [run["run_id"] for run in history.json["runs"]] == [good.id]
    assert run_command(project, "bisect", "shop", good.id, bad.id, "--json").json["quote"]

    write_answers(project, {})
    dirty = project.measure(None)
    result = run_command(project, "gate", "shop", "--sha", dirty.id)
    assert (result.status, "dirty working tree" in result.stderr) == (2, True)
