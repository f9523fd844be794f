"""Numeric results, ranking metrics, paths and groups."""

import json

import pytest

from eval_pipeline.answer import Answer, Passage
from eval_pipeline.checks.parsing import parse_check
from eval_pipeline.engine.draw_executor import compute_outcome
from eval_pipeline.errors import InvalidInputError
from eval_pipeline.judge.questions import JudgeQuestion
from eval_pipeline.targets.base import parse_reply
from eval_pipeline_tests.suite.fixtures import build_suite, run_checks

SOURCE = """
def echo(output): return eval(output)
def same(output, expected): return output == expected
"""
RULES = {"rules.py": SOURCE}


def build_checked_suite(root, checks, expected=None):
    return build_suite(root, [{"input": "q", "expected": expected}], RULES, checks=checks)


def list_results(root, check, outputs, expected=None):
    suite = build_checked_suite(root, [check], expected)
    return run_checks(suite, *(Answer(each) if isinstance(each, str) else each for each in outputs))


@pytest.mark.parametrize(
    ("options", "expected_results"),
    [
        (
            {},
            {
                "0.8": (None, 0.8, "report"),
                "0.0": (None, 0, "report"),
                "7, 'why'": (None, 7, "report"),
                "0": (False, 0, "score"),
                "1": (True, 1, "score"),
                "True": (True, None, "score"),
                "{'passed': False, 'score': 4}": (False, 4, "score"),
                "{'passed': True, 'score': 'high'}": (True, None, "score"),
                "{'passed': 1}": (None, None, "score"),
                "float('nan')": (None, None, "report"),
                "'0.8'": (None, None, "score"),
            },
        ),
        (
            {"min": 0.3, "max": 4, "scale": [0, 5]},
            {
                "0.7 - 0.4": (True, 0.7 - 0.4, "score"),
                "0": (False, 0, "score"),
                "5": (False, 5, "score"),
                "6": (None, None, "score"),
                "float('inf')": (None, None, "score"),
                "True": (None, None, "score"),
                "{'passed': False, 'score': 1}": (False, 1, "score"),
                "{'passed': True, 'score': 9}": (None, None, "score"),
            },
        ),
        (
            {"higher_is_better": False},
            {
                "0": (None, 0, "report"),
                "False": (False, None, "score"),
                "1 / 0": (None, None, "score"),
            },
        ),
    ],
)
def test_a_python_check_returns_a_verdict_a_number_or_both(tmp_path, options, expected_results):
    results = list_results(tmp_path, {"python": "rules:echo"} | options, expected_results)
    actual = [(result.passed, result.value, result.role) for result in results]
    assert dict(zip(expected_results, actual, strict=True)) == expected_results


def test_a_number_without_bounds_does_not_satisfy_a_guard(tmp_path):
    suite = build_checked_suite(tmp_path, ["is_json", {"python": "rules:echo", "invariant": True}])
    _, result = run_checks(suite, Answer("0.5"))
    assert (result.passed, result.role) == (None, "invariant")


def test_a_number_keeps_its_reason_and_an_invalid_one_has_the_cause(tmp_path):
    outputs = ["4, 'clear'", "7", "float('nan')"]
    results = list_results(tmp_path, {"python": "rules:echo", "scale": [1, 5]}, outputs)
    assert [result.reason for result in results] == [
        "clear",
        "7 is outside the scale, 1 to 5",
        "the value is nan, which is not a finite number",
    ]
    assert [compute_outcome([result]) for result in results] == ["pass", *["unmeasured"] * 2]


def test_fuzzy_and_retrieved_keep_their_values(tmp_path):
    checks = [{"fuzzy": "abcd"}, {"fuzzy": "abcd", "min": 0.7}, {"retrieved": ["a", "b"]}]
    answer = Answer("abcx", retrieved=[Passage("a")])
    results = run_checks(build_checked_suite(tmp_path, checks), answer)
    assert [(each.passed, each.value) for each in results] == [
        (False, 0.75),
        (True, 0.75),
        (False, 0.5),
    ]


# The expected values are trec_eval's: see benchmarks/differential/ranking.py.
@pytest.mark.parametrize(
    ("ranking", "relevant", "expected_values"),
    [
        ("xabc", ["a", "c", "d"], [1 / 3, 1 / 3, 0.5, 0.2960819]),
        ("baxc", {"a": 3, "b": 1, "c": 2, "x": 0}, [2 / 3, 2 / 3, 1, 0.6074915]),
        ("aaab", ["a", "b"], [1, 2 / 3, 1, 1]),
        ("xyza", ["a"], [0, 0, 0, 0]),
        ("", ["a"], [0, 0, 0, 0]),
        ("ab", [], [0, 0, 0, 0]),
    ],
)
def test_ranking_metrics(tmp_path, ranking, relevant, expected_values):
    names = ("recall_at_k", "precision_at_k", "mrr", "ndcg")
    checks = [{"type": name, "k": 3, "expected_path": "ids"} for name in names]
    suite = build_checked_suite(tmp_path, checks, {"ids": relevant})
    results = run_checks(suite, Answer("", retrieved=[Passage(id) for id in ranking]))
    assert [result.value for result in results] == pytest.approx(expected_values)
    assert not any(result.is_measured for result in run_checks(suite, Answer("")))


ORDER = json.dumps(
    {"intent": "refund", "code": "42", "items": [{"id": "a"}, {"id": "b"}], "p": 0.9}
)
UNMEASURED = {"cost": 1}


@pytest.mark.parametrize(
    ("check", "expected", "passed"),
    [
        ({"type": "equals", "path": "intent"}, "refund", True),
        ({"type": "equals", "path": "intent"}, {"intent": "refund"}, True),
        ({"type": "equals", "path": "intent"}, {"intent": "cancel"}, False),
        ({"not_contains": "x", "path": "missing"}, None, False),
        ({"number": 2, "path": "length(items)"}, None, True),
        ({"number": 2, "path": "length(p)"}, None, False),
        ({"json_equals": ["a", "b"], "path": "items[].id"}, None, True),
        ({"json_equals": "42", "path": "code"}, None, True),
        ({"json_equals": 42, "path": "code"}, None, False),
        ({"json_schema": {"type": "string"}, "path": "intent"}, None, True),
        ({"mrr": ["b"], "path": "items", "min": 0.5}, None, True),
        ({"reported": "confidence", "path": "p", "min": 0.95}, None, False),
        ({"python": "rules:same", "path": "intent"}, {"intent": "refund"}, True),
        ({"any_of": [{"equals": "x"}, {"equals": "refund"}], "path": "intent"}, None, True),
        ({"any_of": [UNMEASURED, "is_json"]}, None, True),
        ({"any_of": [UNMEASURED, "not_is_json"]}, None, None),
        ({"all_of": [UNMEASURED, "not_is_json"]}, None, False),
        ({"not_all_of": [UNMEASURED, "is_json"]}, None, None),
        (
            {
                "all_of": [
                    "is_json",
                    {"any_of": [{"python": "rules:echo", "path": "p", "min": 0.5}]},
                ]
            },
            None,
            True,
        ),
        ({"contains_json": {"required": ["intent"]}}, None, True),
        ({"contains_json": {"required": ["id"]}}, None, False),
    ],
)
def test_paths_and_groups(tmp_path, check, expected, passed):
    [result] = list_results(tmp_path, check, [ORDER], expected)
    assert result.passed is passed


def test_the_judge_is_given_the_path_of_a_rubric():
    check = parse_check({"rubric": "It is polite.", "path": "reply.text"})
    description = JudgeQuestion.from_judged_check("rubric", check).description
    assert "`reply.text`" in description
    assert description.endswith("It is polite.")


def test_a_malformed_answer_gets_the_worst_value(tmp_path):
    [result] = list_results(tmp_path, {"ndcg": ["a"], "path": "ids"}, ["Sorry"])
    assert (result.passed, result.value, result.reason) == (None, 0, "the answer is not JSON")


def test_an_application_reports_numbers(tmp_path):
    checks = [
        {"contains": "a", "name": "tone"},
        {"reported": "risk", "max": 0.5},
        {"reported": "absent"},
    ]
    reply = {"output": "a", "scores": {"risk": 0.7, "hops": 3, "tone": 2, "bad": 1e999}}
    suite = build_checked_suite(tmp_path, checks)
    results = run_checks(suite, parse_reply(reply, 0))
    assert {each.name: (each.passed, each.value) for each in results} == {
        "tone": (True, None),
        "risk": (False, 0.7),
        "absent": (None, None),
        "hops": (None, 3),
        "tone#reported": (None, 2),
        "bad": (None, None),
    }
    assert not suite.number_specs["risk"].higher_is_better


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ({"ndcg": ["a"], "min": 80}, "80 is outside the scale"),
        ({"ndcg": {"a": "high"}}, "the grade of"),
        ({"ndcg": ["a"], "hazard": True}, "needs `min` or `max`"),
        ({"not_mrr": ["a"]}, "needs `min` or `max`"),
        ({"any_of": [{"mrr": ["a"]}]}, "needs `min` or `max`"),
        ({"python": "rules:echo", "scale": [5, 1]}, "lower number first"),
        ({"equals": "a", "min": 1}, "does not apply"),
        ({"equals": "a", "path": "$.a"}, "not a JMESPath"),
        ({"equals": "a", "path": "size(a)"}, "no function size"),
        ({"latency": 1, "path": "a"}, "does not read the text"),
        ({"type": "equals", "expected_path": "a"}, "`expected` has no value"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, check, message):
    with pytest.raises(InvalidInputError, match=message):
        build_checked_suite(tmp_path, [check])


@pytest.mark.parametrize("is_case_check", [False, True])
def test_group_members_are_part_of_the_instrument(tmp_path, is_case_check):
    checks = [{"any_of": [{"all_of": [{"number": 1}, {"python": "rules:echo"}]}]}]
    case = {"input": "q", "checks": checks if is_case_check else []}
    suite = build_suite(tmp_path, [case], RULES, checks=[] if is_case_check else checks)
    assert any("rules.py" in label for label in suite.instrument.parts)
    assert any(label.startswith("the pipeline's number check") for label in suite.instrument.parts)


def test_numbers_of_one_name_need_one_scale(tmp_path):
    def build_with_checks(*checks):
        cases = [
            {"input": str(i), "checks": [each | {"name": "x"}]} for i, each in enumerate(checks)
        ]
        return build_suite(tmp_path, cases, RULES, checks=[])

    assert "x" in build_with_checks({"fuzzy": "a"}, {"python": "rules:echo"}).number_specs
    with pytest.raises(InvalidInputError, match="differ in scale"):
        build_with_checks({"mrr": "a"}, {"python": "rules:echo", "scale": [1, 5]})
