"""Adding, removing and relabelling cases keeps the other cases' history."""

import json
from dataclasses import replace

import pytest

from eval_pipeline.analysis.case_sets import CaseChanges, CaseSet
from eval_pipeline.curation.selection import read_case_history
from eval_pipeline.engine.request import RunRequest
from eval_pipeline.services.evaluation import measure_and_finalize
from eval_pipeline.store.draws import read_verdicts
from eval_pipeline.store.runs import find_runs
from eval_pipeline.suite.instrument import differs_only_by_cases
from eval_pipeline_tests.alerts.fixtures import (
    SEGMENTS,
    build_case_ids,
    build_cases,
    list_alert_kinds,
)
from eval_pipeline_tests.support.project import SUITE, build_marked_cases

SHOP_IDS = [case_id for segment in SEGMENTS for case_id in build_case_ids(segment)]
PARTS = {
    "cases.jsonl": "1",
    "checks": "2",
    "a/schema.json": "3",
    "rubric.md": "4",
    "judge settings": "5",
}


def write_cases(project, cases):
    project.write("suites/shop/cases.jsonl", "".join(json.dumps(case) + "\n" for case in cases))


def run_commit(project, sha, **request):
    with project.create_runner(sha) as runner:
        return measure_and_finalize(runner, runner.prepare(RunRequest(**request)))


def count_calls(provider):
    """Return the numbers of generation and judge calls since the last count."""
    judge_count = sum(request.is_judge for request in provider.requests)
    counts = len(provider.requests) - judge_count, judge_count
    provider.requests.clear()
    return counts


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"checks": "9"}, False),
        ({"a/schema.json": "9"}, False),
        ({"rubric.md": "9"}, False),
        ({"judge settings": "9"}, False),
        ({"the pipeline's number check": "9"}, False),
        ({"the pipeline's reading of replies": "1"}, False),
        ({"the pipeline's number check in cases": "9"}, True),
    ],
)
def test_only_a_suite_wide_change_starts_a_new_history(changes, expected):
    edited = PARTS | {"cases.jsonl": "8"} | changes
    assert differs_only_by_cases(PARTS, edited) is differs_only_by_cases(edited, PARTS) is expected


def test_files_are_compared_by_content_when_they_move():
    def build_parts(schema, rubric):
        files = {"b/schema.json": schema, "added.json": "7", "new.md": rubric}
        return {"cases.csv": "8", "checks": "2", **files, "judge settings": "5"}

    assert differs_only_by_cases(PARTS, build_parts("3", "4"))
    assert not differs_only_by_cases(PARTS, build_parts("9", "4"))
    assert not differs_only_by_cases(PARTS, build_parts("3", "9"))


def test_a_revert_closes_an_incident_at_the_first_merge_after_20_cases_are_added(shop, slack):
    project, broken = shop.project, build_case_ids("billing", 9)
    good = shop.merge()
    shop.merge(broken=broken)
    write_cases(project, build_cases(SHOP_IDS + build_case_ids("returns", 20, start=12)))
    project.update_suite(version=2)
    assert list_alert_kinds(shop.merge(broken=broken), new=True) == []
    assert len(shop.list_open_alerts()) == len(slack.posts) == 1

    shop.commit()
    result = project.run_evals("run", SUITE, "--json")
    assert (result.status, result.json["cases"], result.json["alerts"]) == (0, 56, [])
    assert shop.list_open_alerts() == []
    assert "recovered" in slack.list_texts()[-1]
    history = read_case_history(
        project.load_suite(), project.open_store(), project.repository, good.started_at
    )
    assert (history.healthy["billing-00"].draws, history.healthy["returns-12"].draws) == (2, 1)


@pytest.mark.parametrize("lane", ["merge", "tripwire", "weekly"])
def test_a_drop_in_the_commit_that_edits_the_dataset_pages(shop, slack, lane):
    shop.project.update_suite(thresholds={"alert_on_drop_from_trailing_mean": 4})
    shop.run(shop.commit(), lane=lane)
    write_cases(shop.project, build_cases([*SHOP_IDS[:-1], "shipping-50"]))
    run = shop.run(shop.commit(broken=build_case_ids("billing")), lane=lane)
    assert "segment" in list_alert_kinds(run, new=True)
    assert "common cases score 0.0, previously 100.0" in json.dumps(slack.posts)


def test_corrected_labels_are_rescored_without_generation_and_never_page(shop, slack):
    project = shop.project
    cases = [case | {"expected": "right"} for case in build_cases(SHOP_IDS)]
    write_cases(project, cases)
    project.update_suite(checks=[{"type": "equals"}], thresholds={"block_release_below": 50})
    shop.merge()
    head = shop.merge()
    write_cases(project, [case | {"expected": "other"} for case in cases[:12]] + cases[12:])
    # A new answer would fail in every case.
    shop.set_drift(broken=SHOP_IDS)
    update = run_commit(project, head.sha)
    assert (round(update.score), update.answers_from, update.alerts) == (67, head.id, [])
    shop.set_drift()
    assert shop.merge().alerts == slack.posts == []


def test_an_older_commit_pays_only_for_the_cases_that_it_lacks(project, provider):
    cases = build_marked_cases(14)
    project.write_suite(cases[:10])
    sha = project.commit()
    first = project.measure()
    count_calls(provider)
    write_cases(project, cases[:13])
    project.commit()
    refusal = project.check_gate(sha)
    assert refusal.decision == "no_score"
    assert "lacks 3 cases" in refusal.reasons[0]

    result = project.run_evals(*refusal.reasons[0].partition("Run: evals ")[2].split(), "--json")
    assert (result.json["cases"], count_calls(provider)) == (13, (3, 3))
    assert project.check_gate(sha).score == pytest.approx(100 * 11 / 13)
    store = project.open_store()
    assert find_runs(store, id=first.id) == [first]
    update = find_runs(store, answers_from=first.id)[0]
    old_ids = [case["id"] for case in cases[:10]]
    assert read_verdicts(store, update.id, old_ids) == read_verdicts(store, first.id, old_ids)

    # Neither removing a failing case nor restoring it draws it again.
    write_cases(project, cases[:4] + cases[5:])
    run_commit(project, sha)
    write_cases(project, cases)
    assert (run_commit(project, sha).summary.cases, count_calls(provider)) == (14, (1, 1))


def test_every_pooled_run_is_updated_and_a_stale_one_is_not(project, provider):
    project.write_suite(4)
    sha = project.commit()
    sources = {project.measure(lane="merge").id, project.measure(lane="merge").id}
    write_cases(project, build_marked_cases(5))
    count_calls(provider)
    run_commit(project, sha)
    updates = find_runs(
        project.open_store(), instrument=project.load_suite().instrument.fingerprint
    )
    assert ({run.answers_from for run in updates}, count_calls(provider)) == (sources, (2, 2))

    project.advance_time(days=60)
    write_cases(project, build_marked_cases(6))
    assert run_commit(project, sha).answers_from is None


def test_a_new_run_does_not_replace_one_from_before_an_edit(project, provider):
    project.write_suite(4)
    sha = project.commit()
    project.measure()
    write_cases(project, build_marked_cases(3))
    project.measure(sha)
    assert project.check_gate(sha).decision == "no_score"
    count_calls(provider)
    run_commit(project, sha)
    decision = project.check_gate(sha)
    assert (decision.decision, len(decision.runs), count_calls(provider)) == ("pass", 2, (0, 0))


def test_a_hazard_that_a_redraw_found_still_blocks_after_an_edit(shop):
    run = shop.merge()
    shop.set_drift(password=["billing-00"])
    shop.project.measure(purpose="redraw", parent_id=run.id, draws={"billing-00": 1})
    shop.set_drift()
    write_cases(shop.project, build_cases([*SHOP_IDS, "billing-50"]))
    assert run_commit(shop.project, run.sha).score == 100
    decision = shop.project.check_gate(run.sha)
    assert decision.decision == "block"
    assert "no_secret was found in billing-00" in decision.reasons[0]


def test_a_case_scored_by_an_earlier_check_revision_is_not_comparable(project, provider):
    numeric = {"id": "sum", "input": "1 + 1?", "checks": [{"type": "number", "value": 2}]}
    project.write_suite([numeric, *build_marked_cases(2)])
    project.commit()
    run = project.measure()
    write_cases(project, [numeric, *build_marked_cases(3)])
    cases = CaseSet.from_suite(project.open_store(), project.load_suite())
    assert cases.find_common_ids(run) == {"sum", "case-0", "case-1"}
    parts = {label: part for label, part in run.instrument_parts.items() if "number" not in label}
    cases = CaseSet.from_suite(project.open_store(), project.load_suite())
    assert cases.find_common_ids(replace(run, instrument_parts=parts)) == {"case-0", "case-1"}
    assert cases.list_changes_since(run) == CaseChanges(added=("case-2",))


def test_compare_across_versions_uses_the_common_cases_and_says_so(project, provider):
    cases = build_marked_cases(9)
    project.write_suite(cases[:6])
    base = project.commit()
    project.measure()
    write_cases(project, [cases[0] | {"input": "Edited #bad"}, *cases[1:4], *cases[5:]])
    head = project.commit()
    project.measure()

    page, markdown = (project.root.parent / name for name in ("compare.html", "compare.md"))
    files = ("--html", page, "--markdown", markdown)
    output = project.run_evals("compare", SUITE, base, head, "--json", *files).json
    assert (output["delta"], output["base"]["score"], output["head"]["score"]) == (0, 100, 100)
    assert (output["common_cases_only"], output["cases"]) == (True, 4)
    assert output["added_cases"] == ["case-6", "case-7", "case-8"]
    assert (output["removed_cases"], output["edited_cases"]) == (["case-4"], ["case-0"])
    stdout = project.run_evals("compare", SUITE, base, head).stdout
    for text in (stdout, markdown.read_text(), page.read_text()):
        assert "compared on 4 common cases" in " ".join(text.split())
