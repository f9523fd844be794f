from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest

from eval_pipeline.analysis.baselines import find_previous_run, list_baseline_runs
from eval_pipeline.store.records import Run
from eval_pipeline.store.runs import add_run


@pytest.fixture
def store_run(project):
    project.write_suite()
    store, numbers = project.open_store(), count()

    def store_run_at(sha, **changes):
        at = datetime.now(UTC) + timedelta(seconds=(n := next(numbers)))
        identity = ("shop", "merge", "lane", sha, 1, "now", {}, "system", {}, {}, {})
        run = replace(
            Run(f"run-{n}", *identity, False, False, False, "", "complete", at, at), **changes
        )
        add_run(store, run)
        return run

    return store_run_at


def list_baseline_shas(project, sha, limit=10):
    runs = list_baseline_runs(
        project.open_store(), project.repository, project.load_suite(), sha, "now", limit
    )
    return [run.sha for run in runs]


def test_only_eligible_merge_runs_are_listed_in_commit_order(project, store_run):
    first, second, ineligible, last = (project.commit() for _ in range(4))
    for sha in (second, last, first):
        store_run(sha)
    defects = [{"purpose": purpose} for purpose in ("noise", "bisect", "attribution", "redraw")]
    defects += [{flag: True} for flag in ("dirty", "partial", "cached")]
    defects += [{"lane": "release"}, {"status": "incomplete"}, {"instrument": "old"}]
    for defect in [
        *defects,
        {"void": {"who": "Owner", "why": "An outage"}},
        {"unverified": "Another build"},
    ]:
        store_run(ineligible, **defect)
    assert list_baseline_shas(project, last) == [second, first]
    assert list_baseline_shas(project, last, limit=1) == [second]
    assert list_baseline_shas(project, first) == list_baseline_shas(project, "0" * 40) == []


def test_a_branch_uses_the_baseline_of_its_merge_base_and_never_joins_one(project, store_run):
    fork = store_run(project.commit()).sha
    project.run_git("checkout", "-qb", "feature")
    early = store_run(project.commit("Feature")).sha
    project.run_git("checkout", "-q", "main")
    merged_in = store_run(project.commit()).sha
    store_run(project.commit())
    project.run_git("checkout", "-q", "feature")
    project.run_git("merge", "-q", "--no-ff", "-m", "Catch up", merged_in)
    merge_commit = project.run_git("rev-parse", "HEAD")
    assert list_baseline_shas(project, early) == [fork]
    assert list_baseline_shas(project, merge_commit) == [merged_in, fork]
    project.run_git("checkout", "-q", "main")
    project.run_git("merge", "-q", "--no-ff", "-m", "Merge", "feature")
    assert early not in list_baseline_shas(project, project.commit())


def test_each_lane_has_its_own_previous_run(project, store_run):
    parent, head = store_run(project.commit()), store_run(project.commit())
    last_tripwire = store_run(parent.sha, lane="tripwire")

    def find_previous(**changes):
        run = store_run(head.sha, **changes)
        return find_previous_run(
            project.open_store(), project.repository, project.load_suite(), run
        )

    assert find_previous(lane="core") == find_previous(dirty=True) == head
    assert find_previous(lane="release") == find_previous() == parent
    assert (find_previous(lane="tripwire"), find_previous(lane="weekly")) == (last_tripwire, None)
