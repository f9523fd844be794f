"""A score under --sha comes from the commit's own code and content, or cannot be used."""

import shutil
import sys
import venv

import pytest

from eval_pipeline.errors import CouldNotMeasure
from eval_pipeline.store.runs import find_runs
from eval_pipeline_tests.support.project import SUITE

pytestmark = pytest.mark.integration

CHECKS = [{"type": "equals", "value": "right"}]
PYTHON_SCRIPT = """\
import json, sys, shop
for line in sys.stdin:
    print(json.dumps(shop.ANSWER), flush=True)
"""
NODE_SCRIPT = """\
import { createInterface } from "node:readline";
import { answer } from "shop";
for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(answer));
}
"""
SHELL_LOOP = 'while read -r line; do echo "\\"$ANSWER\\""; done\n'
requires_node = pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")


def write_suite(project, case_count=3, **generation):
    project.write_suite(case_count, generation=generation, judge=None, checks=CHECKS)


def create_environment(project):
    project.write(".gitignore", ".venv\n__pycache__\n")
    venv.create(project.root / ".venv", symlinks=True)
    project.write("eval.py", PYTHON_SCRIPT)
    return next(project.root.glob(".venv/lib/python*/site-packages"))


def commit_bug_and_fix(project, path, template):
    project.write(path, template % "wrong")
    broken = project.commit()
    project.write(path, template % "right")
    return broken, project.commit()


@pytest.mark.parametrize(
    "command",
    [
        [".venv/bin/python", "eval.py"],
        [".venv/bin/python", "-m", "eval"],
        [".venv/bin/python", "launch.py"],
        ["sh", "launch.sh"],
    ],
    ids=" ".join,
)
def test_editable_install_does_not_pass_another_commit(project, command):
    library = create_environment(project)
    (library / "shop.pth").write_text(str(project.root / "packages"))
    project.set_environment(APP_PYTHON=str(project.root / ".venv/bin/python"))
    project.write("launch.sh", '"$APP_PYTHON" eval.py')
    project.write(
        "launch.py", "import subprocess, sys; subprocess.run([sys.executable, 'eval.py'])"
    )
    write_suite(project, command=command)
    broken, fixed = commit_bug_and_fix(project, "packages/shop.py", "ANSWER = '%s'")
    assert "packages/shop.py" in project.measure(broken).unverified
    assert project.measure(fixed).score == 100
    assert [project.check_gate(sha).decision for sha in (broken, fixed)] == ["no_score", "pass"]


def test_isolated_python_with_editable_install_is_unverified(project):
    library = create_environment(project)
    (library / "shop.pth").write_text(str(project.root / "packages"))
    write_suite(project, command=[".venv/bin/python", "-I", "eval.py"])
    shas = commit_bug_and_fix(project, "packages/shop.py", "ANSWER = '%s'")
    assert [project.measure(sha).score for sha in shas] == [100, 100]
    assert [project.check_gate(sha).decision for sha in shas] == ["no_score", "pass"]


def test_program_that_uses_no_file_of_the_commit_is_unverified(project, tmp_path):
    program = project.write(tmp_path / "shop", f"#!/bin/sh\nANSWER=right\n{SHELL_LOOP}")
    program.chmod(0o755)
    write_suite(project, command=[str(program), "serve"])
    project.commit()
    assert "origin is unknown" in project.measure().unverified


def test_installed_copy_does_not_pass_another_commit(project):
    library = create_environment(project)
    project.write(library / "shop.py", "ANSWER = 'right'")
    project.write(library / "shop-1.dist-info/RECORD", "shop.py,,\n")
    origin = f'{{"url": "{(project.root / "packages").as_uri()}", "dir_info": {{}}}}'
    project.write(library / "shop-1.dist-info/direct_url.json", origin)
    write_suite(project, command=[".venv/bin/python", "eval.py"])
    shas = commit_bug_and_fix(project, "packages/shop.py", "ANSWER = '%s'")
    assert [project.measure(sha).score for sha in shas] == [100, 100]
    assert [project.check_gate(sha).decision for sha in shas] == ["no_score", "pass"]


def test_editable_install_of_another_clone_is_unverified(project, tmp_path):
    library = create_environment(project)
    (library / "shop.pth").write_text(str(tmp_path / "clone/packages"))
    write_suite(project, command=[".venv/bin/python", "eval.py"])
    broken, _ = commit_bug_and_fix(project, "packages/shop.py", "ANSWER = '%s'")
    project.run_git("clone", "-q", ".", tmp_path / "clone")
    assert "clone/packages/shop.py" in project.measure(broken).unverified


def test_search_path_is_redirected_and_sitecustomize_still_runs(project):
    library = create_environment(project)
    project.write(library / "sitecustomize.py", "import builtins; builtins.SUFFIX = ''")
    paths = f"{project.root / 'packages'}:{library}"
    write_suite(project, command=[".venv/bin/python", "eval.py"], env={"PYTHONPATH": paths})
    shas = commit_bug_and_fix(project, "packages/shop.py", "ANSWER = '%s' + SUFFIX")
    assert [project.measure(sha).score for sha in shas] == [0, 100]
    assert [project.check_gate(sha).decision for sha in shas] == ["block", "pass"]


@requires_node
@pytest.mark.parametrize("is_linked", [True, False])
def test_node_package_is_verified(project, is_linked):
    project.write(".gitignore", "node_modules")
    project.write("eval.mjs", NODE_SCRIPT)
    project.write("shop/package.json", '{"type": "module", "exports": "./index.js"}')
    source = project.root / "shop" if is_linked else "../shop"
    setup = f"mkdir node_modules; ln -s {source} node_modules/shop"
    write_suite(project, command=["node", "eval.mjs"], setup=setup)
    shas = commit_bug_and_fix(project, "shop/index.js", "export const answer = '%s';")
    for sha in shas:
        project.measure(sha)
    expected = ["no_score" if is_linked else "block", "pass"]
    assert [project.check_gate(sha).decision for sha in shas] == expected


@pytest.mark.parametrize(
    ("prelude", "expected"),
    [
        (". ./lib.sh", "block"),
        ('. "$APP_HOME/lib.sh"', "no_score"),
        ('cd "$APP_HOME"; . ./lib.sh', "no_score"),
    ],
)
def test_shell_script_is_verified(project, prelude, expected):
    project.set_environment(APP_HOME=str(project.root))
    project.write("eval.sh", f"{prelude}\n{SHELL_LOOP}")
    write_suite(project, command=["sh", "eval.sh"])
    shas = commit_bug_and_fix(project, "lib.sh", "ANSWER=%s")
    for sha in shas:
        project.measure(sha)
    assert [project.check_gate(sha).decision for sha in shas] == [expected, "pass"]


def test_data_read_from_the_working_tree_is_verified(project):
    path = project.root / "answer.txt"
    project.write("app.py", f"def answer(case): return open('{path}').read()")
    write_suite(project, python="app:answer")
    broken, _ = commit_bug_and_fix(project, "answer.txt", "%s")
    assert "answer.txt" in project.measure(broken).unverified


def commit_to_lfs(project, pattern):
    """Commit, and leave the repository as a clone made without Git LFS's filter would be."""
    project.run_git("lfs", "install", "--local", "--skip-repo")
    project.run_git("lfs", "track", pattern)
    project.commit()
    project.run_git("config", "filter.lfs.process", "git-lfs filter-process --skip")


@pytest.mark.parametrize("sha", ["HEAD", None])
def test_lfs_data_is_its_content_or_stops_the_run(project, sha):
    project.write("answer.txt", "right")
    project.write("app.py", "def answer(case): return open('answer.txt').read()")
    write_suite(project, python="app:answer")
    commit_to_lfs(project, "answer.txt")
    (project.root / "answer.txt").unlink()
    project.run_git("restore", "answer.txt")
    assert project.measure(sha).score == 100
    shutil.rmtree(project.root / ".git/lfs/objects")
    result = project.run_evals("run", SUITE, *(["--sha", sha] if sha else []))
    assert result.status == 3
    assert "git lfs pull" in " ".join((result.stdout + result.stderr).split())


def test_lfs_prompt_is_its_content_or_stops_the_run(project, provider):
    project.write_suite(2)
    commit_to_lfs(project, "system.md")
    project.measure()
    assert "Answer questions about orders." in str(provider.requests[0].body)
    shutil.rmtree(project.root / ".git/lfs/objects")
    with pytest.raises(CouldNotMeasure, match=r"system\.md is a Git LFS pointer"):
        project.measure()


def test_prompt_passes_through_its_smudge_filter(project, provider):
    project.write_suite(2)
    project.write(".gitattributes", "system.md filter=rot13")
    for direction in ("clean", "smudge"):
        project.run_git("config", f"filter.rot13.{direction}", "tr a-z n-za-m")
    project.commit()
    project.measure()
    assert "Answer questions about orders." in str(provider.requests[0].body)


def test_clean_sparse_checkout_is_clean_and_measured_whole(project):
    project.write("data/answer.txt", "right")
    project.write("app.py", "def answer(case): return open('data/answer.txt').read()")
    write_suite(project, python="app:answer")
    project.commit()
    project.run_git("sparse-checkout", "set", "suites")
    run = project.measure(None)
    assert (run.dirty, run.score, project.check_gate().decision) == (False, 100, "pass")
    project.write("data/answer.txt", "edited")
    assert project.measure(None).dirty


LOAD_SETTINGS = """\
import os
settings = {}
if os.path.isfile(".env"):
    settings = dict(line.split("=") for line in open(".env").read().split())
"""
NEEDS_ENV_FILE = {
    "open at import": "text = open('.env').read()\ndef answer(case): return text[7:]",
    "key at import": LOAD_SETTINGS + "text = settings['ANSWER']\ndef answer(case): return text",
    "key in the call": LOAD_SETTINGS + "def answer(case): return settings['ANSWER']",
    "fallback": LOAD_SETTINGS + "def answer(case): return settings.get('ANSWER', 'Sorry')",
}


def commit_with_env_file(project, source, **generation):
    project.write(".gitignore", ".env\nlocal_settings.py\n")
    project.write(".env", "ANSWER=right")
    project.write("app.py", source)
    write_suite(project, **(generation or {"python": "app:answer"}))
    return project.commit()


@pytest.mark.parametrize("name", NEEDS_ENV_FILE)
def test_missing_ignored_file_is_not_the_commits_failure(project, name):
    sha = commit_with_env_file(project, NEEDS_ENV_FILE[name])
    run = project.measure(sha)
    assert run.status != "complete"
    assert "generation.local_files: [.env]" in run.summary.stop_reason
    assert project.check_gate(sha).decision == "no_score"
    project.update_suite(generation={"python": "app:answer", "local_files": [".env"]})
    assert project.measure(sha).score == 100
    assert project.check_gate(sha).decision == "pass"


def test_missing_ignored_file_exits_3_without_an_alert(project):
    source = "open('.env')\nfor line in __import__('sys').stdin: print('\"right\"')"
    sha = commit_with_env_file(project, source, command=[sys.executable, "app.py"])
    result = project.run_evals("run", SUITE, "--sha", sha, "--json")
    assert result.status == 3
    assert "generation.local_files: [.env]" in result.stdout
    assert "incomplete:" in result.stderr and "resume" not in result.stderr
    assert [run.alerts or [] for run in find_runs(project.open_store())] == [[]]


def test_answers_without_the_ignored_file_are_not_served_from_the_cache(project):
    commit_with_env_file(project, NEEDS_ENV_FILE["fallback"])
    assert [project.measure(lane="core").status for _ in range(2)] == ["abandoned"] * 2


def test_missing_ignored_module_names_the_setting(project):
    project.write("local_settings.py", "ANSWER = 'right'")
    commit_with_env_file(project, "from local_settings import *\ndef answer(case): return ANSWER")
    assert "local_settings.py" in project.measure().summary.stop_reason


@pytest.mark.parametrize("source", ["1 / 0", "def answer(case): return 'wrong'"])
def test_broken_commit_is_blocked_beside_an_ignored_file(project, source):
    sha = commit_with_env_file(project, LOAD_SETTINGS + source)
    assert (project.measure(sha).score, project.check_gate(sha).decision) == (0, "block")
