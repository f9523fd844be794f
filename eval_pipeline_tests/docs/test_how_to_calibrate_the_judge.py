import pytest

from eval_pipeline.services import review
from eval_pipeline.services.workspace import Workspace
from eval_pipeline_tests.docs.page_runner import follow_page


@pytest.mark.integration
def test_reviewed_labels_calibrate_the_judge_and_are_exported(project, provider):
    project.write_suite(6)
    project.commit()
    # These labels stand for the page's step in the browser.
    run = project.measure(lane="core")
    with Workspace(project.root) as workspace:
        for index in range(6):
            review.record_label(workspace, run, "random", index, "pass", who="test")
    follow_page(project, "docs/how-to/calibrate-the-judge.md")
    assert len((project.root / "suites/shop/labels.jsonl").read_text().splitlines()) == 6
