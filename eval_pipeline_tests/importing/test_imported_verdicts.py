"""An imported case gets the verdict that its own tool gives, or none."""

import json

import pytest
import yaml

from eval_pipeline.answer import Answer, Passage, ToolCall
from eval_pipeline.curation.importing.importer import import_file
from eval_pipeline.engine.draw_executor import compute_outcome
from eval_pipeline.errors import InvalidInputError
from eval_pipeline.suite.dataset import Dataset
from eval_pipeline_tests.suite.fixtures import build_suite, run_checks


def import_text(directory, name, text):
    (directory / name).write_text(text)
    import_file(directory / name, directory / "out.jsonl")
    return [case for _, case in Dataset(directory / "out.jsonl").iter_cases()]


def get_outcomes(directory, name, text, answers):
    """The outcome of each answer to the file's only case. The suite's own check always passes."""
    [case] = import_text(directory, name, text)
    suite = build_suite(directory, [case.dump_content()], checks=[{"max_steps": 0}])
    return {
        answer: compute_outcome(run_checks(suite, Answer(answer, latency_s=2.5)))
        for answer in answers
    }


LIMA = {"type": "contains", "value": "Lima"}
PERU = {"type": "contains", "value": "Peru"}
CODE = {"type": "javascript", "value": "output.length > 9"}


@pytest.mark.parametrize(
    ("test", "outcomes"),
    [
        ({"assert": [{"$ref": "#/assertionTemplates/lima"}]}, {"Lima": "pass", "No idea.": "fail"}),
        (
            {"assert": [{"type": "levenshtein", "value": "Lima", "threshold": 1}]},
            {"Lime": "pass", "lime": "fail", "Lima😀": "fail"},
        ),
        (
            {"assert": [{"type": "not-levenshtein", "value": "a"}]},
            {"bbbbb": "fail", "bbbbbb": "pass"},
        ),
        (
            {"assert": [{"type": "contains-json", "value": {"required": ["a"]}}]},
            {
                '{"b": 1} {"a": 1}': "pass",
                "So {a: 1": "pass",
                '{"b": {"a": 1}}': "fail",
                "[]": "fail",
            },
        ),
        ({"assert": [{"$ref": "#/assertionTemplates/absent"}]}, {"Lima": "unmeasured"}),
        (
            {
                "assert": [{"type": "equals", "value": "Lima"}],
                "options": {"transform": "output.trim()"},
            },
            {" Lima\n": "pass", "No idea.": "fail"},
        ),
        ({"assert": [{"type": "equals", "value": "Lima"}]}, {"Lima": "pass", "Lima\n": "fail"}),
        (
            {"assert": [LIMA | {"type": "not-equals", "transform": "JSON.parse(output).to[0]"}]},
            {'{"to": ["Oslo"]}': "pass", '{"to": ["Lima"]}': "fail", "No idea.": "fail"},
        ),
        (
            {"assert": [LIMA], "options": {"disableDefaultAsserts": True}},
            {"Lima, sorry": "pass", "Oslo": "fail"},
        ),
        ({"assert": [{"type": "is-json"}]}, {"{}": "pass", "```json\n{}\n```": "fail"}),
        (
            {"assert": [{"type": "regex", "value": r"^\d+$"}]},
            {"42": "pass", "42\n": "fail", "٤٢": "fail"},
        ),
        (
            {"assert": [LIMA | {"weight": 3}, PERU], "threshold": 0.7},
            {"Lima": "pass", "Peru": "fail"},
        ),
        (
            {"assert": [{"type": "assert-set", "threshold": 0.5, "assert": [LIMA, CODE]}]},
            {"Lima": "pass", "Oslo": "unmeasured"},
        ),
        (
            {
                "assert": [{"type": "assert-set", "threshold": 0.5, "assert": [LIMA, PERU]}],
                "threshold": 1,
            },
            {"Lima, Peru": "pass", "Lima": "fail"},
        ),
        ({"assert": [LIMA, CODE]}, {"Lima": "unmeasured", "Oslo": "fail"}),
        ({"assert": [LIMA | {"transform": "output.split(' ')[0]"}]}, {"Lima": "unmeasured"}),
        ({"asserts": [LIMA]}, {"No idea.": "unmeasured"}),
    ],
)
def test_promptfoo_verdicts(tmp_path, test, outcomes):
    config = {
        "assertionTemplates": {"lima": LIMA},
        "defaultTest": {"assert": [{"type": "not-contains", "value": "sorry"}]},
        "tests": [{"vars": {"question": "Capital?"}} | test],
    }
    assert get_outcomes(tmp_path, "config.json", json.dumps(config), outcomes) == outcomes


def test_assert_under_vars_is_refused_with_its_line(tmp_path):
    text = "tests:\n- vars:\n    q: Capital?\n    assert:\n    - {type: contains, value: Lima}\n"
    with pytest.raises(InvalidInputError, match=r"config.yaml:4:\d+: `assert` is inside `vars`"):
        import_text(tmp_path, "config.yaml", text)


def test_a_circular_reference_is_refused(tmp_path):
    with pytest.raises(InvalidInputError, match="refers to itself"):
        import_text(tmp_path, "config.yaml", "tests: [{$ref: '#/tests/0'}]")


@pytest.mark.parametrize("target", [["A", "C"], "AC", "A, C"])
def test_an_inspect_sample_needs_exactly_its_correct_options(tmp_path, target):
    sample = {"input": "Mammals?", "choices": ["Elk", "Ant", "Cat"], "target": target}
    outcomes = {"ANSWER: A, C": "pass", "ANSWER: A": "fail", "ANSWER: A, B, C": "fail"}
    assert get_outcomes(tmp_path, "samples.jsonl", json.dumps(sample), outcomes) == outcomes


@pytest.mark.parametrize(
    ("evaluator", "outcome"),
    [
        ({"MaxDuration": "PT2S"}, "fail"),
        ({"MaxDuration": {"seconds": "PT1M"}}, "pass"),
        ("Custom", "unmeasured"),
    ],
)
def test_pydantic_evals_verdicts(tmp_path, evaluator, outcome):
    text = yaml.safe_dump({"cases": [{"inputs": "Capital?"}], "evaluators": [evaluator]})
    assert get_outcomes(tmp_path, "dataset.yaml", text, ["Lima"]) == {"Lima": outcome}


LANGFUSE_ITEMS = [
    {"id": "a", "status": "ACTIVE", "input": "Capital?", "expectedOutput": "Lima"},
    {"id": "b", "status": "ARCHIVED", "input": "Old?", "expectedOutput": "Cusco"},
]
LANGSMITH_EXAMPLE = {"inputs": {"question": "Capital?"}, "outputs": {"answer": "Lima"}}
RAGAS_TURNS = {"user_input": [{"type": "human", "content": "Capital?"}], "reference": "Lima"}


@pytest.mark.parametrize(
    ("name", "text", "expected_input"),
    [
        (
            "ragas.csv",
            "user_input,reference_contexts,reference\nCapital?,['Lima is.'],Lima",
            "Capital?",
        ),
        ("ragas.jsonl", json.dumps(RAGAS_TURNS), [{"role": "user", "content": "Capital?"}]),
        ("langfuse.json", json.dumps(LANGFUSE_ITEMS), "Capital?"),
        ("langfuse.json", json.dumps({"data": LANGFUSE_ITEMS, "meta": {"page": 1}}), "Capital?"),
        (
            "langfuse.csv",
            "status,input,expectedOutput\nACTIVE,Capital?,Lima\nARCHIVED,a,b",
            "Capital?",
        ),
        ("langsmith.jsonl", json.dumps(LANGSMITH_EXAMPLE), {"question": "Capital?"}),
        ("langsmith.csv", "input_question,output_answer\nCapital?,Lima", {"question": "Capital?"}),
        (
            "inspect.jsonl",
            json.dumps({"input": "Capital?", "target": "Lima", "metadata": {"solution": "Lima"}}),
            "Capital?",
        ),
    ],
)
def test_an_export_keeps_its_label_and_hides_it_from_the_target(
    tmp_path, name, text, expected_input
):
    [case] = import_text(tmp_path, name, text)
    assert (case.input, case.expected) == (expected_input, "Lima")
    assert "Lima" not in json.dumps(case.to_target_request())


def test_one_page_of_a_longer_api_response_is_rejected(tmp_path):
    page = {"data": LANGFUSE_ITEMS, "meta": {"page": 1, "totalItems": 120}}
    with pytest.raises(InvalidInputError, match="2 of 120 items"):
        import_text(tmp_path, "langfuse.json", json.dumps(page))
    page["meta"]["totalItems"] = 2
    assert [case.id for case in import_text(tmp_path, "langfuse.json", json.dumps(page))] == ["a"]


def test_rag_assertions_become_judged_checks(tmp_path):
    assertions = [
        {"type": "context-faithfulness", "threshold": 0.9},
        {"type": "answer-relevance"},
        {"type": "not-context-relevance", "threshold": 0.2},
        {"type": "context-recall", "value": "Lima is the capital.", "threshold": 0.8},
    ]
    test = {"vars": {"query": "Capital?", "context": "It is Lima."}, "assert": assertions}
    [case] = import_text(tmp_path, "tests.json", json.dumps({"tests": [test]}))
    assert case.context == "It is Lima."
    assert [check.dump_non_defaults() for check in case.checks[:3]] == [
        {"type": "faithfulness", "min": 0.9},
        {"type": "answer_relevance", "min": 0.5},
        {"type": "context_relevance", "negate": True, "min": 0.2},
    ]
    assert case.checks[3].type == "rubric"
    assert "at least 80%" in case.checks[3].value


def test_deepeval_goldens_keep_their_passages_and_tools(tmp_path):
    source, out = tmp_path / "goldens.csv", tmp_path / "out.jsonl"
    source.write_text(
        "input,actual_output,expected_output,retrieval_context,context,expected_tools\n"
        'Capital?,Cusco,Lima,c|d,a|b,"[{""name"": ""search"", ""input_parameters"": {}}]"\n'
    )
    assert import_file(source, out, check="equals").tool == "deepeval"
    [(_, case)] = Dataset(out).iter_cases()
    assert (case.expected, case.context, case.metadata) == ("Lima", ["a", "b"], {})
    assert [check.dump_non_defaults() for check in case.checks] == [
        {"type": "equals"},
        {"type": "tool_called", "value": ["search"]},
    ]


def test_ragas_reference_ids_and_tool_calls_become_checks(tmp_path):
    calls = [{"name": "search", "args": {"q": "Peru"}}]
    sample = {"user_input": "q", "reference_context_ids": [1, 2], "reference_tool_calls": calls}
    [case] = import_text(tmp_path, "samples.jsonl", json.dumps(sample))
    suite = build_suite(tmp_path, [case.dump_content()], checks=[])
    answer = Answer("", [ToolCall("search", {"q": "Chile"})], [Passage("1")])
    assert {each.name: (each.passed, each.value) for each in run_checks(suite, answer)} == {
        "recall_at_k": (None, 0.5),
        "precision_at_k": (None, 1),
        "tool_calls": (False, None),
        "tool_order": (False, None),
    }
