"""The manual's examples run, and the commands, options and links in it exist."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from eval_pipeline.cli.app import COMMANDS, load_command
from eval_pipeline.suite.schema import SuiteFile
from eval_pipeline_tests.docs.page_runner import ROOT, follow_page
from eval_pipeline_tests.support.project import SUITE

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("[de]*/README.md")]
parametrize_pages = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: str(page.relative_to(ROOT))
)


def read_code_blocks(page, language):
    pattern = rf"^```{language}\b[^\n]*\n(.*?)^```"
    return re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)


def run_shell(project, script):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = subprocess.run(
        ["bash", "-ec", script],
        cwd=project.root,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.mark.integration
def test_the_readme_quick_start_produces_a_gated_commit(project):
    assert re.search(r"PASS  shop \w+  score 100", follow_page(project, "README.md")[-1])


@pytest.mark.integration
def test_the_examples_of_a_function_a_command_and_a_pytest_test_run(project):
    function, command = read_code_blocks(ROOT / "docs/reference/targets.md", "python")
    (test,) = read_code_blocks(ROOT / "docs/reference/reports.md", "python")
    (check,) = read_code_blocks(ROOT / "docs/reference/checks.md", "python")
    project.write("function.py", function)
    project.write("command.py", command)
    project.write("rules.py", check)
    project.write("test_quality.py", test.replace("suites/support/suite.yaml", SUITE))
    checks = ["contains", {"python": "rules:short", "arguments": {"most": 300}}]
    for target, expected in (
        ({"command": [sys.executable, "command.py"]}, "A100"),
        ({"python": "function:answer"}, "Refunded"),
    ):
        cases = [{"input": "Refund a100", "expected": expected}]
        project.write_suite(cases, generation=target, judge=None, checks=checks)
        assert project.measure(project.commit()).score == 100
    assert "1 passed" in run_shell(project, "pytest --strict-markers -m eval -p no:cacheprovider")


def test_every_suite_example_is_valid():
    required_keys = {"version": 1, "dataset": "cases.jsonl", "generation": {"model": "gpt-6-luna"}}
    examples = [yaml.safe_load(block) for page in PAGES for block in read_code_blocks(page, "yaml")]
    mappings = [example for example in examples if isinstance(example, dict)]
    suites = [example for example in mappings if example.keys() & SuiteFile.model_fields]
    assert len(suites) >= 7
    for example in suites:
        assert SuiteFile.model_validate(required_keys | example).model_fields_set >= example.keys()


@parametrize_pages
def test_every_command_and_option_exists(page):
    commands = {command.name: load_command(command) for command in COMMANDS}
    for name, arguments in re.findall(
        r"(?:^|`)evals ([a-z-]+)([^`#\n]*)", page.read_text(), re.MULTILINE
    ):
        if name != "--help":
            known_flags = {
                flag
                for parameter in commands[name].params
                for flag in (*parameter.opts, *parameter.secondary_opts)
            }
            assert set(re.findall(r"--[a-z-]+", arguments)) <= known_flags, (
                f"evals {name}{arguments}"
            )


@parametrize_pages
def test_every_link_has_a_target(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@parametrize_pages
def test_the_paragraph_before_a_file_block_names_the_file(page):
    """GitHub does not render the `title` of a code block."""
    pattern = r'((?:.+\n)+)\n```\w+ title="(?:add to )?([^"]+)"'
    for paragraph, path in re.findall(pattern, page.read_text()):
        assert f"`{path}`" in paragraph
