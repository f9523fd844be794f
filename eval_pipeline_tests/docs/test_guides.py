"""The tutorial and the how-to pages on releases work as written."""

import pytest

from eval_pipeline.store.runs import find_runs
from eval_pipeline_tests.alerts.fixtures import Shop, build_case_ids
from eval_pipeline_tests.docs.page_runner import follow_page
from eval_pipeline_tests.released.restoring import ReleasedStore

pytestmark = pytest.mark.integration
BROKEN_CASES = build_case_ids("returns", 7)


@pytest.fixture
def shop(project, tmp_path):
    return Shop(project, tmp_path / "drift.json")


def test_the_tutorial_ends_with_a_pass(project):
    assert "PASS" in follow_page(project, "docs/tutorial.md")[-1]


def test_check_a_pull_request(project, shop):
    shop.commit()
    project.run_git("checkout", "-qb", "feature")
    shop.commit(broken=BROKEN_CASES)
    follow_page(project, "docs/how-to/check-a-pull-request.md", {"support": "shop"})
    for report in ("report.html", "summary.md"):
        assert BROKEN_CASES[0] in (project.root / report).read_text()


def test_respond_to_a_page(project, shop):
    good, culprit = shop.merge(), shop.commit(broken=BROKEN_CASES)
    bad = shop.merge(broken=BROKEN_CASES)
    words = {"support": "shop", "GOOD": good.sha, "CASE_ID": "billing-00", "RUN_ID": bad.id}
    outputs = follow_page(project, "docs/how-to/respond-to-a-page.md", words)
    assert "code" in outputs[2] and culprit[:7] in outputs[3]
    assert shop.list_open_alerts() == []


def test_upgrade(project, provider):
    ReleasedStore(project)
    follow_page(project, "docs/how-to/upgrade.md")
    assert find_runs(project.open_store(), suite="shop", lane="merge")
