from datetime import UTC, date, datetime

from eval_pipeline.store.traffic import read_day_records
from eval_pipeline_tests.docs.page_runner import follow_page
from eval_pipeline_tests.support.project import SUITE


def test_update_the_dataset(project, provider):
    cases = [{"id": "first", "input": "Where is order 1?", "expected": "ANSWER-GOOD"}]
    project.write_suite(cases, judge=None, checks=["contains"])
    project.run_evals("freeze", SUITE)
    project.commit()

    def find_record_id(text):
        records = read_day_records(
            project.open_store(), "shop", date(2027, 1, 5), datetime.now(UTC)
        )
        return next(record.id for record in records if text in str(record.content))

    placeholders = {
        "RECORD_ID": lambda: find_record_id("return label"),
        "OTHER_ID": lambda: find_record_id("change the address"),
    }
    outputs = follow_page(project, "docs/how-to/update-the-dataset.md", placeholders)
    assert find_record_id("return label") in outputs[1]
    dataset = project.load_suite().dataset
    assert "example.com" not in dataset.path.read_text() and len(dataset.held_out_cases) == 1
    # Of the four cases with a label, the fake provider's answer matches only the first.
    assert project.measure().score == 25
