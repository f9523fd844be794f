"""The real providers, for a few cents. A changed response shape breaks only here."""

import os

import pytest

from eval_pipeline.store.costs import sum_spend_by_role
from eval_pipeline.store.draws import read_generations

pytestmark = pytest.mark.live

CASES = [
    {"id": "right", "input": "What is 2 + 2? Answer with the digit only.", "expected": "4"},
    {"id": "wrong", "input": "What is 3 + 3? Answer with the digit only.", "expected": "7"},
]


@pytest.fixture(autouse=True)
def require_api_keys():
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        assert os.environ.get(name), f"the live tests need {name}"


@pytest.mark.parametrize(
    ("generator", "judge"),
    [("gpt-6-luna", "claude-sonnet-5-5"), ("claude-haiku-5-5", "gpt-6-luna")],
)
def test_each_vendor_generates_and_judges(project, generator, judge):
    sections = {
        "generation": {"model": generator},
        "judge": {"model": judge, "prompt": "rubric.md"},
    }
    project.write_suite(CASES, limits={"run_usd": 0.5}, **sections)
    project.write("suites/shop/rubric.md", "Pass only an answer that equals the expected text.")
    run = project.measure(project.commit())
    assert (run.status, run.score) == ("complete", 50), run.incomplete_reason
    assert all(
        run.models[role] and run.summary.rate_limits[role] for role in ("generation", "judge")
    )
    assert all(
        spend.known_usd for spend in sum_spend_by_role(project.open_store(), [run.id]).values()
    )


def test_the_responses_api_generates_and_judges(project):
    model = {"model": "gpt-6-luna", "api": "responses"}
    judge = model | {"prompt": "rubric.md"}
    project.write_suite(CASES, generation=model, judge=judge, limits={"run_usd": 0.5})
    project.write("suites/shop/rubric.md", "Pass only an answer that equals the expected text.")
    run = project.measure(project.commit())
    assert (run.status, run.score) == ("complete", 50), run.incomplete_reason
    spend = sum_spend_by_role(project.open_store(), [run.id])
    assert spend["generation"].known_usd and spend["judge"].known_usd


@pytest.mark.parametrize(
    "generation",
    [
        {"model": "gpt-6-luna", "params": {"reasoning_effort": "low"}},
        {"model": "gpt-6-luna", "api": "chat", "params": {"reasoning_effort": "none"}},
        {"model": "claude-sonnet-5-5"},
    ],
    ids=["responses", "chat", "messages"],
)
def test_a_tool_result_reaches_the_answer(project, generation):
    tool = {
        "name": "get_order",
        "description": "Returns the town where an order is.",
        "parameters": {
            "type": "object",
            "properties": {"order_id": {"type": "string"}},
            "required": ["order_id"],
        },
        "result": {"town": "Nantes"},
    }
    project.write_suite(
        [{"id": "tool", "input": "In which town is order 714695? Look it up with get_order."}],
        generation=generation | {"tools": [tool]},
        judge=None,
        checks=[{"contains": "Nantes"}],
        limits={"run_usd": 0.5},
    )
    run = project.measure(project.commit())
    assert (run.status, run.score) == ("complete", 100), run.incomplete_reason
    (generated,) = read_generations(project.open_store(), run.id)
    call = generated.answer.tool_calls[0]
    assert (call.name, call.arguments) == ("get_order", {"order_id": "714695"})
