from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eval_pipeline.errors import InvalidInputError
from eval_pipeline.suite.instrument import list_changed_parts
from eval_pipeline.suite.lanes import LANES, get_lane
from eval_pipeline.suite.lock import check_lock, freeze_suite
from eval_pipeline.suite.selection import select_cases
from eval_pipeline_tests.suite.fixtures import CASES, JUDGE, build_suite, reload_suite

FILES = {
    "rules.py": "from helper import LIMIT\ndef short(output):\n    return len(output) < LIMIT\n",
    "helper.py": "LIMIT = 9\n",
    "shape.json": '{"type": "object"}',
}
CHECKS = ["equals", {"python": "rules:short"}, {"json_schema": "shape.json"}]
NEUTRAL_EDITS = [
    {"version": 9},
    {"cases": CASES[::-1]},
    {"dataset": "moved.csv"},
    {"generation": {"python": "app:answer"}},
    {"thresholds": {"alert_below": 50}},
    {"judge": JUDGE | {"timeout_s": 5, "api_key_env": "K", "labels": "l.csv"}},
    {"judge": JUDGE | {"provider": "anthropic", "params": {}}},
    {"judge": JUDGE | {"prompt": "r2.md"}, "files": {"r2.md": "Pass a helpful answer. \r\n\r\n"}},
    {"files": {"helper.py": "# Characters.\r\nLIMIT = (9)", "shape.json": '{ "type":"object" }'}},
    {"checks": [{"type": "equals"}, {"python": "rules.py:short", "timeout_s": 3}, CHECKS[2]]},
]
CHANGES = [
    ({"cases": [CASES[0], CASES[1] | {"expected": "x"}]}, "cases.jsonl"),
    ({"cases": [CASES[0], CASES[1] | {"segment": "x"}]}, "cases.jsonl"),
    ({"checks": ["not_equals", *CHECKS[1:]]}, "checks"),
    ({"files": {"helper.py": "LIMIT = 0"}}, "helper.py"),
    ({"files": {"shape.json": '{"type": "array"}'}}, "shape.json"),
    ({"files": {"rubric.md": "Pass anything."}}, "rubric.md"),
    ({"judge": JUDGE | {"model": "other"}}, "judge settings"),
    ({"judge": JUDGE | {"temperature": 0}}, "judge settings"),
    ({"judge": JUDGE | {"criteria": {"tone": "Polite"}}}, "judge settings"),
]


def build_edited_suite(root, *edits):
    sections, files = {"judge": JUDGE, "checks": CHECKS}, dict(FILES)
    for edit in edits:
        sections |= edit
        files |= edit.get("files", {})
    return build_suite(root, **sections | {"files": files})


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.lists(st.sampled_from(NEUTRAL_EDITS), min_size=1, max_size=6))
def test_neutral_edits_keep_the_fingerprint(tmp_path_factory, edits):
    before = build_edited_suite(tmp_path_factory.mktemp("a")).instrument
    assert (
        build_edited_suite(tmp_path_factory.mktemp("b"), *edits).instrument.fingerprint
        == before.fingerprint
    )


@pytest.mark.parametrize(("edit", "part"), CHANGES)
def test_scoring_edits_change_the_fingerprint_and_name_the_part(tmp_path, edit, part):
    before, after = (
        build_edited_suite(tmp_path).instrument,
        build_edited_suite(tmp_path, edit).instrument,
    )
    assert after.fingerprint != before.fingerprint
    assert list_changed_parts(before.parts, after.parts) == [part]


def test_the_lock_fingerprint_is_the_same_in_every_release(tmp_path):
    assert build_edited_suite(tmp_path).instrument.lock_fingerprint == "df9444dbcaa00b97"


def test_a_frozen_suite_changes_only_with_a_new_version(tmp_path):
    assert freeze_suite(build_suite(tmp_path, version=2)).name == "suite.lock"
    check_lock(reload_suite(tmp_path))
    for version in (1, 2):
        changed = build_suite(tmp_path, CASES[:1], version=version)
        for operation in (
            check_lock,
            freeze_suite,
            lambda suite: check_lock(suite, LANES["merge"]),
        ):
            with pytest.raises(InvalidInputError, match=r"cases.jsonl changed.*version: 3"):
                operation(changed)
        check_lock(changed, LANES["smoke"])
    freeze_suite(build_suite(tmp_path, CASES[:1], version=3))
    with pytest.raises(InvalidInputError, match="frozen at version 3"):
        check_lock(build_suite(tmp_path, version=3))


def test_the_large_set_is_frozen_too_and_only_the_weekly_lane_uses_it(tmp_path):
    def build_with_large_set(expected):
        files = {"large.csv": f"input,expected\nq,{expected}\n"}
        return build_suite(tmp_path, large_dataset="large.csv", files=files)

    suite = build_with_large_set("a")
    freeze_suite(suite)
    assert len(select_cases(suite, LANES["weekly"])) == 1
    assert suite.get_instrument(LANES["weekly"]) != suite.get_instrument(LANES["merge"])
    check_lock(build_with_large_set("b"), LANES["merge"])
    with pytest.raises(InvalidInputError, match=r"large\.csv changed"):
        check_lock(build_with_large_set("b"), LANES["weekly"])


def test_a_damaged_lock_is_an_error(tmp_path):
    freeze_suite(build_suite(tmp_path)).write_text("<<<<<<< HEAD")
    with pytest.raises(InvalidInputError, match="damaged"):
        check_lock(reload_suite(tmp_path))


SEGMENTED_CASES = [
    {"id": f"{segment}{n}", "input": "q", "expected": "a", "segment": segment}
    for segment, size in (("big", 300), ("mid", 99), ("rare", 1))
    for n in range(size)
]


@pytest.mark.parametrize(
    ("lane", "counts"),
    [
        ("smoke", [17, 6, 1]),
        ("core", [89, 30, 1]),
        ("tripwire", [8, 8, 1]),
        ("merge", [300, 99, 1]),
    ],
)
def test_lanes_are_stratified_whatever_the_row_order(tmp_path, lane, counts):
    refs = select_cases(build_suite(tmp_path, SEGMENTED_CASES), get_lane(lane))
    assert list(Counter(ref.segment for ref in refs).values()) == counts
    assert select_cases(build_suite(tmp_path, SEGMENTED_CASES[::-1]), get_lane(lane)) == refs[::-1]


def test_a_stored_smoke_selection_is_filled_to_the_lane_size(tmp_path):
    stored_ids = [f"mid{n}" for n in range(20)]
    refs = select_cases(
        build_suite(tmp_path, SEGMENTED_CASES), LANES["smoke"], [*stored_ids, "gone"]
    )
    assert len(refs) == 24
    assert {ref.id for ref in refs} > {*stored_ids, "rare0"}


def test_the_tripwire_file_fixes_the_cases(tmp_path):
    suite = build_suite(
        tmp_path, SEGMENTED_CASES, files={"tripwire.yaml": "big: [big7]\nmid: [mid1]"}
    )
    assert [ref.id for ref in select_cases(suite, LANES["tripwire"])] == ["big7", "mid1"]
    suite = build_suite(tmp_path, SEGMENTED_CASES, files={"tripwire.yaml": "big: [gone]"})
    with pytest.raises(InvalidInputError, match="no case 'gone'"):
        select_cases(suite, LANES["tripwire"])


def test_an_unknown_lane_gets_the_nearest_name():
    with pytest.raises(InvalidInputError, match="Did you mean 'merge'"):
        get_lane("marge")
