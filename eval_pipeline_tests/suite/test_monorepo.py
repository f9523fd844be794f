"""Services below the repository's root, each with its own suites."""

import json
import os
import sys
import venv

import pytest
import yaml

from eval_pipeline.errors import InvalidInputError
from eval_pipeline.scheduling.suite_discovery import discover_suites, find_monitored_suite
from eval_pipeline.scheduling.suite_index import find_suites
from eval_pipeline.services.workspace import Workspace
from eval_pipeline_tests.support.fork_server import run_evals

SERVICE = "services/support"
SUITE_TEXT = """\
version: 1
dataset: cases.jsonl
generation: {python: "app:answer"}
checks: [{type: equals}]
"""
APPLICATION = """\
import json, sys

def answer(case):
    return "CODE " + open("data.txt").read() + open("built.txt").read()

if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(answer(line)), flush=True)
"""


def write_suites(project, *directories):
    for directory in directories:
        project.write(f"{directory}/suite.yaml", SUITE_TEXT)
        project.write(f"{directory}/cases.jsonl", '{"input": "q", "expected": "a"}\n')


@pytest.mark.parametrize(
    "target", [{"python": "app:answer"}, {"command": [sys.executable, "app.py"]}]
)
def test_a_commit_is_measured_with_its_own_code_under_root(project, target):
    generation = target | {"root": SERVICE, "setup": "printf ! > built.txt"}
    cases = [{"input": "q", "expected": "old old!"}]
    project.write_suite(cases, generation=generation, judge=None, checks=[{"type": "equals"}])
    project.write("app.py", APPLICATION.replace("CODE", "top-level"))
    shas = []
    for version in ("old", "new"):
        project.write(f"{SERVICE}/app.py", APPLICATION.replace("CODE", version))
        project.write(f"{SERVICE}/data.txt", version)
        shas.append(project.commit())
    runs = [project.measure(sha) for sha in shas]
    assert [(run.summary.score, run.unverified) for run in runs] == [(100, None), (0, None)]


def test_root_cannot_leave_the_checkout(project):
    project.write(f"{SERVICE}/app.py", "def answer(case): return 'a'")
    (project.root / "link").symlink_to(project.root / SERVICE)
    project.write_suite(
        1,
        generation={"python": "app:answer", "root": "link"},
        judge=None,
        checks=[{"type": "contains", "value": "a"}],
    )
    project.commit()
    with pytest.raises(InvalidInputError, match=r"generation\.root: link is not a directory"):
        project.measure()


def test_suites_are_found_in_every_suites_directory(project):
    project.write(".gitignore", "build/\n")
    write_suites(project, "suites/a", f"{SERVICE}/suites/b", "x/suites/removed-locally")
    write_suites(project, "build/suites/a", "web/node_modules/p/suites/a", "test_suites/a")
    project.commit()
    (project.root / "x/suites/removed-locally/suite.yaml").unlink()
    write_suites(project, "new/suites/untracked")
    assert [path.parent.name for path in find_suites(project.root)] == ["untracked", "b", "a"]
    watched = [suite.name for suite in discover_suites(project.repository) if suite.tip]
    assert watched == ["b", "a", "removed-locally"]
    assert Workspace(project.root).load_suite("b").relative_path.startswith(SERVICE)


def test_two_suites_with_one_name_are_refused(project):
    write_suites(project, "suites/main")
    project.commit()
    write_suites(project, f"{SERVICE}/suites/main")
    assert find_monitored_suite(project.repository, "main", fetch=False).tip
    project.commit()
    for reference in ("main", project.root / SERVICE / "suites/main/suite.yaml"):
        with pytest.raises(InvalidInputError, match="are both named main"):
            Workspace(project.root).load_suite(reference)
    for suite in discover_suites(project.repository):
        assert suite.tip is None and "are both named main" in suite.problem


def test_init_in_a_service_uses_its_interpreter_and_the_commits_code(project):
    service, environment = project.root / SERVICE, dict(os.environ)
    project.write(".gitignore", ".venv/\n")
    project.write(f"{SERVICE}/src/app.py", "import dependency\ndef answer(case): return '120 45'")
    venv.create(service / ".venv", symlinks=True)
    (site_packages,) = service.glob(".venv/lib/*/site-packages")
    (site_packages / "dependency.py").write_text("")
    # An editable install, which points to the working tree.
    (site_packages / "app.pth").write_text(str(service / "src"))
    process = run_evals(["init", "--python", "app:answer"], service / "src", environment)
    assert process.returncode == 0, process.stderr
    spec = yaml.safe_load((service / "suites/support/suite.yaml").read_text())
    expected = {"python": "app:answer", "root": SERVICE, "interpreter": ".venv/bin/python"}
    assert spec["generation"] == expected
    project.commit()
    project.write(f"{SERVICE}/src/app.py", "def answer(case): return 'uncommitted'")
    process = run_evals(["run", "support", "--sha", "HEAD", "--json"], service, environment)
    assert json.loads(process.stdout)["score"] == 50, process.stderr
    assert project.run_evals("gate", "support", "--sha", "HEAD").status == 1
    refused = project.run_evals("init", "support")
    assert refused.status == 2 and "is already named support" in refused.stderr
