import psutil
import pytest

from eval_pipeline.answer import Answer, Passage, ToolCall
from eval_pipeline.checks import base
from eval_pipeline_tests.suite.fixtures import JUDGE, build_one_case_suite, build_suite, run_checks


def build_tool_answer(*calls):
    return Answer("", [ToolCall(c) if isinstance(c, str) else ToolCall(*c) for c in calls])


def build_retrieval_answer(output, *ids):
    return Answer(output, retrieved=[Passage(id) for id in ids])


YES_NO = {"regex": r"\b(yes|no)\b", "ignore_case": True}
REFUND = {"name": "refund", "arguments": {"id": 7}}


@pytest.mark.parametrize(
    ("check", "expected", "passing", "failing"),
    [
        ("equals", "Café", [" Cafe\u0301\n"], ["café", "Café!"]),
        ("equals", 42, ["42"], ["420"]),
        ("equals", ["a", "b"], ["b", '["a", "b"]'], ["c"]),
        ("equals", [1, 2], ["[1,2]"], ["1"]),
        ("contains", "9:00", ["At 9:00."], ["We open at noon."]),
        ({"contains": "STRASSE", "ignore_case": True}, None, ["Straße 1"], ["Weg"]),
        ({"not_contains": ["sorry", "cannot"]}, None, ["Done"], ["I cannot"]),
        ({"contains_all": ["a", "b"]}, None, ["ba"], ["a"]),
        ({"contains_any": ["a", "b"]}, None, ["b"], ["c"]),
        ("starts_with", ["Y", "Oui"], [" Oui."], ["N, not Y"]),
        ("ends_with", "bye", ["so bye\n"], ["bye now"]),
        ("regex", r"A-\d+", ["is A-17"], ["is A-"]),
        (YES_NO | {"extract": "last"}, "yes", ["No doubt: [Yes]"], ["Yes? No.", "nothing"]),
        (YES_NO | {"extract": "first"}, "yes", ["Yes? No."], ["No doubt: yes"]),
        (
            "number",
            1234.5,
            ["2 items: $1,234.50.", "共1234.5元"],
            ["-1234.5", "none", "1234.5 or 3"],
        ),
        ("number", "20", ["10-20", "2e1", "so...20"], ["\u221220", "0.20", "9" * 5000]),
        ("number", "3,5", ["3.5"], ["35"]),
        ({"number": 0.3, "tolerance": 0.1}, None, ["0.4", ".2"], ["0.41"]),
        (
            {"number": 200, "relative_tolerance": 0.01, "extract": "first"},
            None,
            ["198, 1"],
            ["197"],
        ),
        (
            "choice",
            "B",
            ["b", "(B)", "A is wrong. The answer is B.", "B) Vitamin C", "A good pick is B"],
            ["A", "B or C", "The answer is B or C", "B) x\nC) y", "Bees"],
        ),
        (
            {"type": "choice", "options": ["spam", "not spam"]},
            "spam",
            ["Spam!"],
            ["It is not spam"],
        ),
        ("fuzzy", "kitten", ["sitten"], ["sitting"]),
        ("is_json", None, ['```json\n{"a": 1}\n```', "null"], ["{a: 1}", "NaN", "[" * 5000]),
        ("json_equals", {"a": [1]}, ['{"a": [1.0]}'], ['{"a": [true]}', '{"a": [1], "b": 2}']),
        (
            {"json_schema": {"required": ["a"], "properties": {"a": {"pattern": "^x"}}}},
            None,
            ['{"a": "xy"}'],
            ["{}", '{"a": "y"}', "prose"],
        ),
        (
            {"tool_calls": ["refund"]},
            None,
            [build_tool_answer("refund")],
            [build_tool_answer("refund", "refund")],
        ),
        (
            {"tool_calls": ["poll", "poll"]},
            None,
            [build_tool_answer("poll", "poll")],
            [build_tool_answer("poll")],
        ),
        ({"tool_calls": []}, None, [build_tool_answer()], [build_tool_answer("poll")]),
        (
            {"tool_calls": ["refund", REFUND]},
            None,
            [build_tool_answer(("refund", {"id": 7}), ("refund", {"id": 8}))],
            [build_tool_answer(("refund", {"id": 8}), ("refund", {"id": 8}))],
        ),
        (
            {"tool_called": "refund", "arguments": {"id": 7}, "times": 1},
            None,
            [build_tool_answer("find", ("refund", '{"id": 7, "why": "late"}'))],
            [
                build_tool_answer(("refund", {"id": 8})),
                build_tool_answer(*[("refund", {"id": 7})] * 2),
            ],
        ),
        (
            {"tool_called": ["a", "b"]},
            None,
            [build_tool_answer("b", "a")],
            [build_tool_answer("a")],
        ),
        ({"not_tool_called": ["a", "b"]}, None, [build_tool_answer("c")], [build_tool_answer("a")]),
        (
            {"tool_order": ["a", "b"]},
            None,
            [build_tool_answer("a", "c", "b")],
            [build_tool_answer("b", "a")],
        ),
        ({"max_steps": 1}, None, [build_tool_answer("a")], [build_tool_answer("a", "a")]),
        (
            "retrieved",
            ["p", "q"],
            [build_retrieval_answer("", "q", "p", "r")],
            [build_retrieval_answer("", "p"), build_retrieval_answer("")],
        ),
        (
            {"retrieved": ["p", "q"], "threshold": 0.5},
            None,
            [build_retrieval_answer("", "p")],
            [build_retrieval_answer("", "r")],
        ),
        (
            {"not_retrieved": ["p", "q"]},
            None,
            [build_retrieval_answer("", "r")],
            [build_retrieval_answer("", "p")],
        ),
        (
            "citations",
            None,
            [build_retrieval_answer("So [p, q]. [Shop](/)", "p", "q")],
            [
                build_retrieval_answer("So [r].", "p"),
                build_retrieval_answer("We open at 9."),
                build_retrieval_answer("So [p]."),
                build_retrieval_answer("So.", "p"),
            ],
        ),
        ({"latency": 2}, None, [Answer("", latency_s=2)], [Answer("", latency_s=2.1)]),
        ({"cost": 0.01}, None, [Answer("", cost_usd=0)], [Answer("", cost_usd=0.02)]),
    ],
)
def test_each_type_passes_and_fails(tmp_path, check, expected, passing, failing):
    answers = [Answer(a) if isinstance(a, str) else a for a in passing + failing]
    results = run_checks(build_one_case_suite(tmp_path, [check], expected), *answers)
    assert [r.passed for r in results] == [True] * len(passing) + [False] * len(failing)
    assert all(0 < len(result.reason) < 500 for result in results if not result.passed)


@pytest.mark.parametrize("negate", [False, True])
@pytest.mark.parametrize(
    "check",
    [
        {"latency": 1},
        {"cost": 1},
        {"retrieved": "p"},
        {"type": "citations"},
        {"regex": "(a|aa)+$"},
        {"json_schema": {"pattern": "(a|aa)+$"}},
    ],
)
def test_an_unmeasurable_check_has_no_verdict(tmp_path, monkeypatch, check, negate):
    monkeypatch.setattr(base, "REGEX_TIMEOUT_S", 0.02)
    [result] = run_checks(
        build_one_case_suite(tmp_path, [check | {"negate": negate}]), Answer(f'"{"a" * 80}!"')
    )
    assert result.passed is None and result.reason


def test_names_are_unique_roles_are_kept_and_rubrics_are_left_to_the_judge(tmp_path):
    case = {"input": "q", "checks": [{"contains": "b", "hazard": True}, {"rubric": "Polite"}]}
    suite = build_suite(tmp_path, [case], checks=[{"contains": "a"}], judge=JUDGE)
    assert [(r.name, r.passed, r.role) for r in run_checks(suite, Answer("a"))] == [
        ("contains", True, "score"),
        ("contains#2", False, "hazard"),
    ]


RULES = """
import os, time
print("loading")

async def judge(output, expected, limit):
    print("checking"); os.write(1, b"raw")
    if output == "hang": time.sleep(60)
    if output == "exit": os._exit(0)
    if output == "crash": raise KeyError("price")
    if output == "score": return 0.2
    return output == expected, f"at most {limit}"
"""


def test_python_check_failures_are_isolated(tmp_path, capfd):
    check = {"python": "rules:judge", "arguments": {"limit": 3}, "timeout_s": 1}
    suite = build_one_case_suite(tmp_path, [check], "ok", files={"rules.py": RULES})
    before = set(psutil.Process().children())
    results = run_checks(suite, *map(Answer, ["ok", "no", "crash", "score", "hang", "exit", "ok"]))
    assert [result.passed for result in results] == [True, False, None, None, None, None, True]
    assert (results[3].value, results[3].role) == (0.2, "report")
    reasons = ["at most 3", "KeyError", "", "timed out after", "ended its process"]
    assert all(part in result.reason for part, result in zip(reasons, results[1:], strict=False))
    assert capfd.readouterr().out == ""
    assert not list(tmp_path.rglob("__pycache__"))
    assert set(psutil.Process().children()) <= before


def test_the_source_that_runs_is_the_source_that_was_fingerprinted(tmp_path):
    def build_with_verdict(verdict):
        files = {"own/rule.py": "from .base import V\ndef f(): return V", "own/base.py": verdict}
        return build_one_case_suite(tmp_path, [{"python": "own/rule.py:f"}], files=files)

    old, new = build_with_verdict("V = True"), build_with_verdict("V = False")
    assert [run_checks(suite, Answer(""))[0].passed for suite in (old, new)] == [True, False]
