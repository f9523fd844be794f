import re
from collections import Counter
from pathlib import Path

import pytest

from eval_pipeline.demo.cases import format_json_lines, generate_cases, list_goods
from eval_pipeline.suite.loading import load_suite
from eval_pipeline.suite.lock import check_lock, read_lock
from eval_pipeline.suite.template import parse_prompt_template

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def sets():
    return dict(zip(("frozen", "large"), generate_cases(), strict=True))


@pytest.fixture
def cases(sets):
    return sets["frozen"] + sets["large"]


@pytest.mark.parametrize(("name", "per_segment"), [("frozen", 10), ("large", 75)])
def test_the_committed_sets_are_what_the_script_writes(sets, name, per_segment):
    committed = (ROOT / f"datasets/order_assist_{name}.jsonl").read_text(encoding="utf-8")
    assert committed.split("\n") == format_json_lines(sets[name]).split("\n")
    assert list(Counter(case["segment"] for case in sets[name]).values()) == [per_segment] * 40


def test_no_question_repeats_even_without_its_capitals_and_punctuation(cases):
    assert len({re.sub(r"\W", "", case["input"].lower()) for case in cases}) == len(cases)


def test_one_passage_states_a_policy_label_and_it_names_the_item(cases):
    selected = [case for case in cases if isinstance(case.get("context"), list)]
    assert len(selected) == 16 * 85
    for case in selected:
        (passage,) = (p for p in case["context"] if case["expected"].split()[0] in p.split())
        goods = [item.lower() for _, item in list_goods(case["metadata"]["language"])]
        assert any(item in case["input"].lower() and item in passage.lower() for item in goods)


def test_one_line_of_a_statement_has_the_order_and_the_amount(cases):
    selected = [case for case in cases if case["segment"].startswith("long_statement")]
    assert len(selected) == 4 * 85
    for case in selected:
        order, lines = re.search(r"\d{6}", case["input"])[0], case["context"].splitlines()
        with_amount = [line for line in lines if re.search(case["checks"][0]["regex"], line)]
        assert len(with_amount) == 1
        assert with_amount == [line for line in lines if order in line]


def test_the_shipped_suite_loads_and_matches_its_lock():
    suite = load_suite(ROOT / "suites/order_assist/suite.yaml", ROOT)
    check_lock(suite)
    assert read_lock(suite).version == suite.spec.version

    prompt = parse_prompt_template(
        suite.resolve(suite.spec.generation.prompt).read_text(), "prompt"
    )
    german = next(case for _, case in suite.dataset.iter_cases() if case.segment.endswith("_de"))
    assert prompt.render(german).endswith("Reply in German.\n")
