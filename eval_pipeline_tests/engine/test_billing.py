"""What is billed, at whose price, and how batches are submitted."""

import threading

import pytest

from eval_pipeline_tests.engine.fixtures import CHECKS_ONLY, build_completion, list_direct_calls
from eval_pipeline_tests.support.project import SUITE
from eval_pipeline_tests.support.provider import Hang, Respond, failure

pytestmark = pytest.mark.integration

HIDDEN_REASONING = {"prompt_tokens": 12, "completion_tokens": 237, "total_tokens": 2150}
MODELS = ["gpt-4o-mini", "claude-haiku-5-5"]


def build_message(**usage):
    content = [{"type": "text", "text": "It is here."}]
    usage = {"input_tokens": 0, "output_tokens": 100} | usage
    return {"content": content, "stop_reason": "end_turn", "usage": usage}


def build_search_response():
    text = {"type": "output_text", "text": "It is here."}
    output = [{"type": "web_search_call"}, {"type": "message", "content": [text]}]
    usage = {"input_tokens": 1000, "output_tokens": 100}
    return {"status": "completed", "output": output, "usage": usage}


ONE_HOUR_WRITE = build_message(
    cache_creation_input_tokens=3000,
    cache_creation={"ephemeral_5m_input_tokens": 1000, "ephemeral_1h_input_tokens": 2000},
)
ROUTER_USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "cost": 0.0123}


@pytest.mark.parametrize(
    ("model", "reply", "expected_usd"),
    [
        ("gpt-4o-mini", build_completion(usage=HIDDEN_REASONING), (12 * 0.15 + 2138 * 0.6) / 1e6),
        ("claude-sonnet-5-5", build_message(server_tool_use={"web_search_requests": 3}), 0.031),
        ("gpt-6-luna", build_search_response(), 0.01015),
        ("claude-sonnet-5-5", ONE_HOUR_WRITE, (1000 * 2.5 + 2000 * 4 + 100 * 10) / 1e6),
        ("openai/gpt-6-luna", build_completion(model="openai/gpt-6-luna"), 0.00015),
        ("qwen/qwen3", build_completion(model="qwen/qwen3", usage=ROUTER_USAGE), 0.0123),
        ("deepseek-r1:8b", build_completion(model="deepseek-r1:8b"), None),
        ("gpt-oss-20b", build_completion(model="gpt-oss-20b"), None),
    ],
)
def test_all_usage_is_billed_at_the_serving_providers_price(
    project, provider, model, reply, expected_usd
):
    provider.intercept = lambda _: Respond(200, reply)
    project.write_suite(1, generation={"model": model}, **CHECKS_ONLY)
    run = project.measure(None)
    assert (run.score, run.summary.cost_usd) == (100, pytest.approx(expected_usd, abs=1e-8))


def test_a_plan_uses_the_price_list_of_the_suites_host(project):
    import genai_prices

    model, base_url = "openai/gpt-oss-120b", "https://api.groq.com/openai/v1"
    project.write_suite(1, generation={"model": model, "base_url": base_url}, **CHECKS_ONLY)
    project.commit()
    plan = project.run_evals("plan", SUITE, "--gen-tokens", 100_000, 0, "--json").json
    price = genai_prices.calc_price(
        genai_prices.Usage(input_tokens=100_000), model, provider_id="groq"
    )
    assert plan["cost_per_run_usd"] == pytest.approx(float(price.total_price))


@pytest.mark.parametrize(
    ("reply", "expected_usd"),
    [
        ({"model": "gpt-4o-mini", "usage": HIDDEN_REASONING}, (12 * 0.15 + 2138 * 0.6) / 1e6),
        ({"model": "deepseek-r1:8b", "usage": HIDDEN_REASONING}, None),
        ({"model": "gpt-4o-mini", "usage": {"input_tokens": 0, "output_tokens": 0}}, None),
    ],
)
def test_an_applications_usage_is_priced_like_a_models(project, reply, expected_usd):
    project.write("shop.py", f"def answer(case):\n    return {reply | {'output': 'here'}}\n")
    project.write_suite(1, generation={"python": "shop:answer"}, **CHECKS_ONLY)
    assert project.measure(None).summary.cost_usd == pytest.approx(expected_usd, abs=1e-8)


def is_batch_creation(request):
    return request.method == "POST" and request.path.endswith("/batches")


@pytest.mark.parametrize("model", MODELS)
def test_a_504_after_creation_gives_one_batch(project, provider, model):
    provider.options.batch_create_504_count = 3
    project.write_suite(5, generation={"model": model}, **CHECKS_ONLY)
    run = project.measure(None, batch=True)
    assert (run.status, len(provider.batch_items), list_direct_calls(provider)) == (
        "complete",
        5,
        [],
    )


@pytest.mark.parametrize("model", MODELS)
def test_a_kill_before_the_batch_id_is_known_gives_one_batch(project, provider, model):
    provider.options.batch_create_504_count, was_created = 1, threading.Event()

    def block_after_creation(request):
        if request.custom_id is None and any(map(is_batch_creation, provider.requests[:-1])):
            was_created.set()
            return Hang()
        return None

    provider.intercept = block_after_creation
    project.write_suite(5, generation={"model": model}, **CHECKS_ONLY)
    with project.run_until_killed("run", SUITE, "--batch"):
        assert was_created.wait(120)
    provider.intercept = None
    run = project.measure(None, batch=True)
    assert (run.status, len(provider.batch_items), list_direct_calls(provider)) == (
        "complete",
        5,
        [],
    )


@pytest.mark.parametrize("model", MODELS)
def test_a_batch_that_is_listed_late_is_not_submitted_again(project, provider, model):
    provider.options.batch_create_504_count = 1
    empty_listings = [Respond(200, {"data": [], "has_more": False})] * 5

    def hide_batch(request):
        is_listing = request.method == "GET" and request.path.endswith("/batches")
        return empty_listings.pop() if is_listing and empty_listings else None

    provider.intercept = hide_batch
    project.write_suite(5, generation={"model": model}, **CHECKS_ONLY)
    run = project.measure(None, batch=True)
    assert (run.status, len(provider.batch_items), empty_listings) == ("complete", 5, [])


def test_a_batch_that_was_not_created_is_submitted_again(project, provider):
    failures = [failure(504, "timeout", "gateway")]
    provider.intercept = lambda r: failures.pop() if failures and is_batch_creation(r) else None
    project.write_suite(5, generation={"model": "claude-haiku-5-5"}, **CHECKS_ONLY)
    run = project.measure(None, batch=True)
    assert (run.status, len(provider.batch_items), list_direct_calls(provider)) == (
        "complete",
        5,
        [],
    )


def test_a_batch_over_the_queue_limit_is_split_and_reported(project, provider):
    project.write_suite(16, **CHECKS_ONLY)
    direct = project.measure(None)
    provider.options.batch_token_limit = provider.ledger()["generator"]["input_tokens"] / 3
    provider.requests.clear()
    run = project.measure(None, batch=True)
    assert (run.status, list_direct_calls(provider)) == ("complete", [])
    assert run.summary.cost_usd == pytest.approx(direct.summary.cost_usd / 2, rel=0.01)
    assert "token_limit_exceeded" in run.notices[-1]


def test_a_full_batch_queue_stops_the_run_until_it_has_room(project, provider):
    provider.options.batch_token_limit = 1
    project.write_suite(4, **CHECKS_ONLY)
    stopped = project.measure(None, batch=True)
    assert "token_limit_exceeded" in stopped.summary.stop_reason
    provider.options.batch_token_limit = 10**9
    run = project.measure(None, batch=True)
    assert (run.id, run.status, list_direct_calls(provider)) == (stopped.id, "complete", [])


@pytest.mark.parametrize("option", [("batch_failure_code", "invalid_model"), ("batch_expire", 1)])
def test_direct_calls_in_a_batch_run_are_reported(project, provider, option):
    setattr(provider.options, *option)
    project.write_suite(3, **CHECKS_ONLY)
    run = project.measure(None, batch=True)
    assert run.status == "complete" and "full price" in run.notices[-1]
