import subprocess

import pytest

from eval_pipeline.errors import InvalidInputError
from eval_pipeline.store.draws import read_verdicts
from eval_pipeline.store.runs import find_runs
from eval_pipeline.suite.lock import freeze_suite
from eval_pipeline_tests.support.project import SUITE, Project
from eval_pipeline_tests.support.provider import Say
from eval_pipeline_tests.support.servers import wait_until

pytestmark = pytest.mark.integration


def test_the_system_is_the_commits_whatever_is_checked_out(project, provider):
    project.write_suite(10)
    good = project.commit()
    project.write("suites/shop/system.md", "Answer #bad")
    project.update_suite(generation={"model": "gpt-6-luna", "prompt": "system.md"})
    bad = project.commit()
    project.write("suites/shop/system.md", "Uncommitted.")
    before = project.run_git("status", "--porcelain")
    assert project.measure(good[:7]).score == 80
    assert provider.requests[0].body["model"] == "gpt-4o-mini"
    assert project.measure(bad).score == 0
    assert project.run_git("status", "--porcelain") == before
    assert [project.check_gate(sha).decision for sha in (good, bad)] == ["pass", "block"]


def test_a_shallow_clone_fetches_an_older_commit(project, provider, tmp_path, monkeypatch):
    project.write_suite(10)
    old = project.commit()
    project.write("suites/shop/system.md", "Answer #bad")
    project.commit()
    clone = ["git", "clone", "-q", "--depth=1", f"file://{project.root}", tmp_path / "clone"]
    subprocess.run(clone, check=True)
    run = Project(tmp_path / "clone", monkeypatch).measure(old[:8])
    assert (run.sha, run.score) == (old, 80)


def test_a_prompt_that_git_ignores_is_not_the_commits(project, provider):
    project.write_suite(5)
    project.write(".gitignore", "system.md")
    project.commit()
    assert project.measure(None).score == 80
    assert project.check_gate().decision == "no_score"


@pytest.mark.parametrize(
    ("edit", "dirty"),
    [
        ("data.write_text('two')", True),
        ("data.write_text('two'); data.write_text('one')", True),
        ("data.with_suffix('.log').write_text('two')", False),
    ],
    ids=["kept", "undone", "its own log"],
)
def test_an_edit_during_the_run_makes_it_dirty(project, edit, dirty):
    project.write("data.txt", "one")
    project.write(
        "app.py",
        f"""\
        from pathlib import Path

        def answer(case):
            data = Path("data.txt")
            {edit}
            return "x"
        """,
    )
    checks = [{"type": "equals", "value": "x"}]
    project.write_suite(1, generation={"python": "app:answer"}, judge=None, checks=checks)
    project.commit()
    assert project.measure(None).dirty == dirty


WAITING_APPLICATION = """\
import os, time
from pathlib import Path

signals = Path(os.environ["SIGNALS"])

def answer(case):
    (signals / "called").touch()
    while not (signals / ("finish" if "order 3?" in case["input"] else "begin")).exists():
        time.sleep(0.01)
    return Path("data.txt").read_text()
"""


def kill_and_restore(project, tmp_path, *options, edited=True):
    """Return the run of a commit that scores 0, killed with three of four answers stored."""
    project.set_environment(SIGNALS=str(tmp_path))
    project.write("data.txt", "wrong")
    project.write("app.py", WAITING_APPLICATION)
    project.write(".gitignore", "__pycache__")
    checks = [{"type": "equals", "value": "right"}]
    project.write_suite(4, generation={"python": "app:answer"}, judge=None, checks=checks)
    project.commit()
    store = project.open_store()
    with project.run_until_killed("run", SUITE, *options):
        wait_until((tmp_path / "called").exists)
        if edited:
            project.write("data.txt", "right")
        (tmp_path / "begin").touch()
        (killed,) = find_runs(store)
        wait_until(lambda: len(read_verdicts(store, killed.id)) == 3)
    project.run_git("restore", ".")
    (tmp_path / "finish").touch()
    return killed


@pytest.mark.parametrize(
    ("edited", "sha", "resumed"), [(False, None, True), (True, None, False), (True, "HEAD", False)]
)
def test_answers_from_an_edit_are_not_resumed(project, tmp_path, edited, sha, resumed):
    killed = kill_and_restore(project, tmp_path, edited=edited)
    run = project.measure(sha)
    assert (run.score, run.id == killed.id) == (0, resumed)
    assert project.check_gate().decision == "block"


def test_answers_from_an_edit_are_not_rejudged_for_the_gate(project, tmp_path):
    killed = kill_and_restore(project, tmp_path)
    assert project.measure(rejudge=killed.id).dirty
    assert project.check_gate().decision == "no_score"


def test_answers_from_an_edit_are_not_served_from_the_cache(project, tmp_path):
    kill_and_restore(project, tmp_path, "--lane", "smoke")
    assert project.measure(None, lane="smoke").score == 0
    (tmp_path / "called").unlink()
    assert project.measure(None, lane="smoke").score == 0
    assert not (tmp_path / "called").exists()


def test_an_incomplete_run_of_the_working_tree_is_resumed_from_a_checkout(project, provider):
    project.write("app.py", "def answer(case): return 'ANSWER-GOOD'")
    project.write(".gitignore", "__pycache__")
    project.write_suite(4, generation={"python": "app:answer"})
    project.commit()
    provider.intercept = lambda request: Say("no verdict")
    incomplete = project.measure(None)
    provider.intercept = None
    assert (incomplete.status, project.measure().id) == ("incomplete", incomplete.id)


def test_a_frozen_instrument_is_refused_in_every_lane_but_smoke_and_core(project, provider):
    project.write_suite(5)
    freeze_suite(project.load_suite())
    project.commit()
    project.write("suites/shop/rubric.md", "Pass anything.")
    for lane in ("merge", "release", "tripwire", "weekly"):
        with pytest.raises(InvalidInputError, match=r"rubric\.md"):
            project.measure(lane=lane)
    assert not provider.requests
    assert [project.measure(lane=lane).score for lane in ("smoke", "core")] == [80, 80]
    project.update_suite(version=2)
    assert project.measure().suite_version == 2


def test_ci_must_name_a_store_for_the_lanes_that_need_history(project, provider, tmp_path):
    project.write_suite(5)
    project.commit()
    refused = project.run_evals("run", SUITE, CI="true")
    assert refused.status == 2 and "EVALS_DATABASE_URL" in refused.stderr
    project.set_environment(CI="true")
    assert project.measure(lane="release").score == 80
    project.set_environment(EVALS_DATABASE_URL=f"sqlite:///{tmp_path}/kept.db")
    assert project.measure().score == 80


def test_one_case_or_segment_runs_alone(project, provider):
    project.write_suite(10)
    assert project.measure(None, cases=("case-4",)).summary.segments == {"returns": 0}
    assert project.measure(None, segments=("shipping",)).summary.cases == 5
    with pytest.raises(InvalidInputError, match="did you mean 'shipping'"):
        project.measure(None, segments=("shiping",))
