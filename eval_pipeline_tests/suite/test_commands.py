import json
import subprocess

import jsonschema
import pytest
import yaml

from eval_pipeline.cli import suites
from eval_pipeline.errors import InvalidInputError
from eval_pipeline_tests.suite.fixtures import CASES, JUDGE, SUFFIXES, build_suite, reload_suite


@pytest.fixture
def root(tmp_path, monkeypatch):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_validate_suggests_freeze_and_then_enforces_the_lock(root, capsys):
    suite = build_suite(root, [case | {"notes": "x"} for case in CASES])
    suites.validate()
    stdout = capsys.readouterr().out
    assert "evals freeze suites/shop/suite.yaml" in stdout and "'notes'" in stdout
    suites.freeze(suite.path)
    build_suite(root, CASES[:1])
    capsys.readouterr()
    with pytest.raises(InvalidInputError, match=r"cases\.jsonl changed"):
        suites.validate(as_json=True)
    assert json.loads(capsys.readouterr().out)["valid"] is False


def test_validate_renders_the_prompt(root):
    build_suite(root, generation={"model": "m", "prompt": "p.md"}, files={"p.md": "{{ city }}"})
    with pytest.raises(InvalidInputError, match="'city' is undefined"):
        suites.validate()


def test_the_schema_takes_short_forms_and_rejects_a_misspelling(root, capsys):
    checks = ["equals", {"not_contains": "x"}, {"type": "regex", "value": "a"}]
    suite = build_suite(root, checks=checks, judge=JUDGE | {"criteria": {"tone": "Polite"}})
    suites.print_schema()
    validator = jsonschema.Draft202012Validator(json.loads(capsys.readouterr().out))
    written = yaml.safe_load(suite.path.read_text())
    validator.validate(written)
    assert not validator.is_valid(written | {"checks": ["eqals"]})
    assert not validator.is_valid(written | {"treshold": {}})


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_case_is_added_in_the_datasets_own_format(root, suffix):
    before = build_suite(root, dataset=f"cases.{suffix}")
    text = before.path.read_text().replace("version: 1", "# Ours.\nversion: 1  # Raise me.")
    before.path.write_text(text)
    suites.freeze(before.path)
    suites.add_case(before.path, input='Late, "again"\nné', expected="no", check=["contains=007"])
    suites.add_case(before.path, input="Another", expected="08")
    after = reload_suite(root)
    assert before.path.read_text() == text.replace("version: 1", "version: 2")
    assert after.dataset.refs[:2] == before.dataset.refs
    *_, (_, first), (_, second) = after.dataset.iter_cases()
    assert (first.input, first.checks[0].value) == ('Late, "again"\nné', "007")
    assert (first.expected, second.expected) == ("no", "08")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"input": "q"}, "no `expected`"), ({"input": CASES[0]["input"]}, "has this case as 'a'")],
)
def test_a_rejected_case_changes_nothing(root, options, message):
    directory = build_suite(root).path.parent
    before = {path: path.read_bytes() for path in directory.iterdir()}
    with pytest.raises(InvalidInputError, match=message):
        suites.add_case(directory / "suite.yaml", **options)
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


def test_import_lists_unconverted_assertions(root, capsys):
    (root / "t.csv").write_text("city,__expected\nOslo,javascript:true\n")
    suites.import_cases(root / "t.csv", root / "out.jsonl")
    stdout = capsys.readouterr().out
    assert "Imported 1 case (promptfoo)" in stdout and "never run" in stdout and "t.csv:2" in stdout
