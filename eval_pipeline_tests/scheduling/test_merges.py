from datetime import timedelta

import pytest

from eval_pipeline.git import Repository
from eval_pipeline.scheduling.liveness import report_broken_suites
from eval_pipeline.scheduling.queue import TaskLease, list_due_tasks
from eval_pipeline.scheduling.suite_discovery import discover_suites
from eval_pipeline.scheduling.triggers import enqueue_merges
from eval_pipeline.store.queue import OPEN_STATES, find_tasks
from eval_pipeline.suite.loading import matches_any_path
from eval_pipeline_tests.scheduling.fixtures import (
    get_utc_now,
    list_queued_titles,
    publish,
    write_application,
)
from eval_pipeline_tests.support.project import SUITE


def enqueue_all(project, root=None):
    """Enqueue all new merges, and return the commits of the open tasks."""
    repository, store = Repository(root or project.root), project.open_store()
    for suite in discover_suites(repository, fetch=True):
        while enqueue_merges(store, repository, suite, get_utc_now()):
            pass
    return [task.sha for task in find_tasks(store, state=OPEN_STATES)]


def test_it_starts_at_the_tip_and_follows_first_parents(project):
    write_application(project)
    project.commit("Older")
    tip = project.commit()
    assert enqueue_all(project) == [tip]
    project.run_git("switch", "-qc", "feature")
    project.commit("On a branch")
    assert enqueue_all(project) == [tip]
    project.run_git("switch", "-q", "main")
    direct = project.commit()
    project.run_git("merge", "-q", "--no-ff", "feature", "-m", "Merge")
    assert (
        enqueue_all(project) == enqueue_all(project) == [tip, direct, project.repository.get_head()]
    )


@pytest.mark.parametrize("fresh_clone", [False, True])
def test_a_force_push_drops_the_lost_commits_and_queues_the_new(project, fresh_clone):
    write_application(project)
    base, clone = project.commit(), publish(project)
    server = clone("server")
    enqueue_all(project, server)
    lost = project.commit("Lost")
    project.run_git("push", "-q", "origin", "main")
    assert enqueue_all(project, server) == [base, lost]
    project.run_git("reset", "-q", "--hard", base)
    new = [project.commit("Again"), project.commit("And more")]
    project.run_git("push", "-qf", "origin", "main")
    if fresh_clone:
        project.run_git("-C", "../remote.git", "gc", "-q", "--prune=now")
        server = clone("another")
    assert enqueue_all(project, server) == [base, *new]
    assert list_queued_titles(project.open_store(), "report") == ["origin/main was force-pushed"]


def test_a_remote_that_stays_unreachable_pages(project):
    write_application(project)
    project.commit()
    project.run_git("remote", "add", "origin", str(project.root / "nowhere"))
    enqueue_all(project)
    assert list_queued_titles(project.open_store()) == []
    project.advance_time(hours=2)
    enqueue_all(project)
    assert list_queued_titles(project.open_store()) == ["cannot read the remote of main"]


def test_a_skipped_commit_needs_a_release_run_and_a_prompt_is_never_skipped(project):
    project.write_suite(watch={"paths": ["src/"]})
    first = project.commit()
    enqueue_all(project)
    shas = []
    for path in ("README.md", "src/deep/app.py", "suites/shop/system.md"):
        project.write(path, "Changed")
        shas.append(project.commit())
    assert enqueue_all(project) == [first, *shas[1:]]
    reasons = " ".join(project.check_gate(shas[0]).reasons)
    assert "path filter skipped it" in reasons
    assert "--lane release" in reasons


@pytest.mark.parametrize("pattern", ["app", "./app/", "/app/**", "*.py", "app/**/*.py", "."])
def test_path_pattern_variants(pattern):
    assert matches_any_path(["app/main.py"], [pattern])
    assert matches_any_path(["application/notes.md"], [pattern]) == (pattern == ".")


def test_suites_are_read_from_the_branch_and_a_broken_one_does_not_affect_others(project):
    write_application(project)
    project.write("suites/old/suite.yaml", (project.root / SUITE).read_text())
    project.commit()
    server, store = Repository(publish(project)("server")), project.open_store()
    project.run_git("mv", "suites/old", "suites/new")
    project.write("suites/typo/suite.yaml", "versoin: 1")
    tip = project.commit()
    project.run_git("push", "-q", "origin", "main")
    (server.root / SUITE).write_text("half an edit: [")
    suites = discover_suites(server, fetch=True)
    assert {suite.name: suite.tip for suite in suites} == {"new": tip, "shop": tip, "typo": None}
    for _ in range(2):
        report_broken_suites(store, suites, get_utc_now())
    assert list_queued_titles(store) == ["typo is not being watched"]
    report_broken_suites(store, suites[:2], get_utc_now())
    assert list_queued_titles(store, "recovery") == ["suites/typo/suite.yaml is no longer broken"]


def test_a_missing_branch_is_named(project):
    write_application(project)
    project.commit()
    project.run_git("branch", "-m", "trunk")
    assert "watch.branch" in discover_suites(project.repository)[0].problem
    project.update_suite(watch={"branch": "trunk"})
    tip = project.commit()
    assert enqueue_all(project) == [tip]


def test_a_failing_commit_is_retried_then_reported_once_and_parked(project):
    write_application(project)
    bad, store = project.commit(), project.open_store()
    enqueue_all(project)
    good = project.commit()
    enqueue_all(project)

    def list_due(**delay):
        return list_due_tasks(store, ["shop"], ["merge"], get_utc_now() + timedelta(**delay))

    for _ in range(3):
        (task,) = list_due(minutes=5)
        assert task.sha == bad
        lease = TaskLease(store, task, "a run")
        assert list_due() == []
        lease.fail("the provider is down")
    (task,) = list_due()
    assert task.sha == good
    TaskLease(store, task, "a run").finish()
    assert bad[:7] in list_queued_titles(store, "recovery")[0]
    retries = 0
    while tasks := list_due(days=2):
        TaskLease(store, tasks[0], "a run").fail("it still cannot be imported")
        retries += 1
    assert retries == 6
    assert list_queued_titles(store) == [f"could not measure {bad[:7]} in the merge lane"]
