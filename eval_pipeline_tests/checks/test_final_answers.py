"""`choice` and `number` read the whole final answer, and every schema pattern has a timeout."""

import json
import subprocess
import sys

import pytest

from eval_pipeline.answer import Answer
from eval_pipeline_tests.suite.fixtures import build_one_case_suite, run_checks


def assert_verdicts(root, check, label, passing, failing):
    answers = passing + failing
    results = run_checks(build_one_case_suite(root, [check], label), *map(Answer, answers))
    verdicts = {answer: result.passed for answer, result in zip(answers, results, strict=True)}
    assert verdicts == {answer: answer in passing for answer in answers}


@pytest.mark.parametrize(
    ("label", "passing", "failing"),
    [
        (
            "B",
            [
                "The second is cheaper. ANSWER: b",
                "A costs more.\n\n**Final Answer:** (b)",
                "A or C? So $\\boxed{\\text{B}}$",
                'A is tempting. {"answer": "b"}',
                "Not C. <answer>b</answer>",
                "The answer is A. Wait, I'll go with B.",
                "Answer: B, A is too dear",
                "ANSWER: B\nIncorrect answers: A, C",
                "A costs 3 and C costs 4, so the correct option is B",
                "A costs more than C.\n\nB",
                "Compared with A and C, B is correct.",
                "## Answer\n**B) Vitamin C**",
                "答案是B。",
                "**B**\n\nA costs more, and so does C.",
                "B) Paris\n\nA is in England.",
                "Answer: B\nA) London is in England",
            ],
            [
                "The answer is not B",
                "B is wrong.",
                "The answer is B. No, wait. ANSWER: c",
                "The answer is B. Final answer: none of them",
                "ANSWER: B (or maybe C)",
                "ANSWER: B/C",
                "ANSWER:\n- B\n- C",
            ],
        ),
        (
            "A",
            ["answer: a", "ANSWER: A because it is cheap", "The answer is a bit odd: A"],
            ["ANSWER: A, B, C, D", "ANSWER: A B", "Answer: A) Ant, C) Cat", "The answer is a cat"],
        ),
        (
            ["A", "C"],
            ["ANSWER: C, A", "answer: a and c", "AC", "The answers are (A) and (C).", "A, C"],
            ["ANSWER: A", "ANSWER: A, B, C", "ANSWER: A or C"],
        ),
    ],
)
def test_choice_compares_the_final_selection(tmp_path, label, passing, failing):
    assert_verdicts(tmp_path, "choice", label, passing, failing)


@pytest.mark.parametrize(
    ("answer", "selected"),
    [
        ("At first I thought the answer is A, but actually it's D.", "D"),
        ("The answer is A. No, it should be C.", "C"),
        ("You might think the answer is A. D is correct.", "D"),
        ("Answer: B. Note that if the mass were doubled, the answer would be C.", "B"),
        ("B) Paris\n\nHad you asked about Italy, the answer would be C.", "B"),
        ("A is too small. If we add 2.5 to it, the answer would be C.", "C"),
        ("Answer: A. On reflection, the answer would be C.", "C"),
        ("Oranges have vitamin C, so B.", "B"),
        ("Water boils at 100 °C.", None),
        ("It is written in C++.", None),
        ("I can't answer questions on drug C.", None),
        ("None of the options is right; A is closest but wrong.", None),
    ],
)
def test_choice_ignores_options_that_the_answer_does_not_select(tmp_path, answer, selected):
    checks = [{"choice": option} for option in "ABCD"]
    results = run_checks(build_one_case_suite(tmp_path, checks), Answer(answer))
    assert [result.passed for result in results] == [option == selected for option in "ABCD"]


def test_number_prefers_a_marked_answer_and_ignores_citations(tmp_path):
    passing = [
        "She makes \\(\\boxed{18}\\) dollars from 9 eggs.",
        "**Answer:** 18\n\n(Check: 18 / 2 = 9)",
        "The answer is $18. That is 9 eggs at $2.",
        "<answer>18</answer> Confidence: 90%",
        "It takes 18 days [1][2].",
        "Step 2 gives a result that is [18]",
        "Answer: 9 + 9 = 18",
        "Answer: 9 eggs are left to sell.\nThey bring 18.",
        "The answer is 9. Wait, that counts eggs: 18.",
    ]
    failing = [
        "\\boxed{9} eggs bring 18 dollars.",
        "Answer: 9\n\n(Check: 9 * 2 = 18)",
        "The answer is 18.5. It rounds down to 18.",
        "Final answer: 18 million. I am sure of the 18.",
        "It takes 9 days [18].",
        "The answer is 18. Actually, 9.",
    ]
    assert_verdicts(tmp_path, "number", 18, passing, failing)
    last = {"type": "number", "extract": "last"}
    assert_verdicts(tmp_path, last, 18, ["\\boxed{9} of 18"], ["\\boxed{18} of 9"])


def test_choice_labels_can_be_alternatives_or_forbidden(tmp_path):
    alternatives = {"type": "choice", "alternatives": True}
    assert_verdicts(tmp_path, alternatives, ["A", "C"], ["A", "C"], ["B", "A, C"])
    assert_verdicts(tmp_path, "not_choice", ["A", "C"], ["B"], ["A", "ANSWER: B, C"])


@pytest.mark.parametrize(
    ("label", "passing", "failing"),
    [
        (
            2,
            ["4/2", "2 m^2", "2 cm²", "x_{1} = 2", "$2/hour", "2 ± 0.1", "\\boxed{2}", "2m"],
            [
                *["The share is 1/2", "\\frac{1}{2}", "\\frac12", "\\frac{x}{2}", "x/2", "3^2"],
                *["\\sqrt{2}", "√2", "2\\pi", "2π", "1:2", "1.1.2", "1,2", "2 million", "$2m"],
                *["2½", "10**2", "10^{-2}", "e^2", "(1+3)/2", "±2", "2k", "2/0", "2万", "2^n"],
            ],
        ),
        (
            -40,
            ["-\\$40", "$-40", "-US$40", "\u201340", "negative 40", "x = - 40", "-40^\\circ C"],
            ["50 minus 40", "- 40", "30-40"],
        ),
        (40, ["\\$40", "40\\%", "USD40", "\\text{40 kg}"], ["-\\$40", "-**40**", "10:40", "-€ 40"]),
        (
            1234500,
            [
                *["1{,}234{,}500", "1\\,234\\,500", "1 234 500", "1'234'500", "12,34,500"],
                *["1.234.500,00", "1.2345 \\times 10^{6}", "1.2345\u00d710⁶", "$1.2345M"],
            ],
            ["1,234,500 thousand"],
        ),
        (500, ["5 hundred"], ["1 500", "1{,}500", "2 thousand 500", "9^9999^500"]),
        (1.5, ["1 1/2", "1\\frac{1}{2}", "1½", "\\dfrac{3}{2}", "1,5"], ["150%", "-\\frac{3}{2}"]),
        (0.25, ["25%", "1/4", "2^{-2}"], ["25"]),
        ("1/3", ["\\frac{2}{6}"], ["0.33", "3"]),
    ],
)
def test_number_compares_the_whole_expression(tmp_path, label, passing, failing):
    assert_verdicts(tmp_path, "number", label, passing, failing)


def test_a_schema_asserts_its_formats(tmp_path):
    schema = {"prefixItems": [{"format": "email"}, {"format": "date-time"}, {"format": "uri"}]}
    valid = ["ana@example.com", "2027-01-07T09:00:00Z", "https://example.com/a"]
    invalid = [json.dumps([*valid[:index], "@ soon"]) for index in range(3)]
    assert_verdicts(tmp_path, {"json_schema": schema}, None, [json.dumps(valid)], invalid)


SCHEMA_TIMEOUT_SCRIPT = """
import json, pathlib, sys
from eval_pipeline.answer import Answer
from eval_pipeline.checks import base
from eval_pipeline_tests.suite.fixtures import build_one_case_suite, run_checks

base.REGEX_TIMEOUT_S = 0.02
schemas, answer = json.loads(sys.argv[2])
checks = [{"json_schema": schema} for schema in schemas]
suite = build_one_case_suite(pathlib.Path(sys.argv[1]), checks)
print(json.dumps([result.passed for result in run_checks(suite, Answer(json.dumps(answer)))]))
"""


def test_every_pattern_of_a_schema_has_a_timeout(tmp_path):
    slow = {"patternProperties": {"^(a|aa)+$": {}}}
    draft = "https://json-schema.org/draft/2019-09/schema"
    schemas = [
        slow,
        {"additionalProperties": False} | slow,
        {"allOf": [{"unevaluatedProperties": False} | slow]},
        {"allOf": [{"$schema": draft, "unevaluatedProperties": False} | slow]},
        {"propertyNames": {"$schema": draft, "pattern": "^(a|aa)+$"}},
    ]
    sentences = {"patternProperties": {"^([a-zA-Z]+ ?)*$": False}}
    answer = {"a" * 80 + "!": 1, "Could you tell me where my parcel is at the moment please?": 1}
    arguments = [tmp_path, json.dumps([[*schemas, sentences], answer])]
    command = [sys.executable, "-c", SCHEMA_TIMEOUT_SCRIPT, *arguments]
    *verdicts, sentence_verdict = json.loads(subprocess.check_output(command, timeout=60))
    assert verdicts == [None] * len(schemas)
    assert sentence_verdict is not False
