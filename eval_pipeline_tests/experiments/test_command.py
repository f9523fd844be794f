"""`evals experiment` against the fake provider."""

import json
import threading
from collections import Counter

import pytest

from eval_pipeline.store.runs import find_runs
from eval_pipeline_tests.support.project import SUITE
from eval_pipeline_tests.support.provider.script import Hang, Say, failure

PRICES = {"large": {"input": 10, "output": 10}, "small": {"input": 1, "output": 1}}
BOTH_MODELS = ("--model", "large", "--model", "small")


def run_experiment(project, *options):
    return project.run_evals("experiment", SUITE, *options)


def count_requests(provider):
    return Counter("judge" if each.is_judge else each.body["model"] for each in provider.requests)


def test_the_product_of_models_and_prompts_is_quoted_compared_and_priced(project, provider):
    project.write_suite(20, prices=PRICES)
    project.write("short.md", "Be brief. #bad")
    prompts = ("--prompt", "system.md", "--prompt", "short.md")

    quote = run_experiment(project, *BOTH_MODELS, *prompts, "--dry-run", "--json").json
    assert not provider.requests
    result = run_experiment(project, *BOTH_MODELS, *prompts, "--margin", 25, "--json")

    assert result.status == 0
    assert "4 variants on 20 cases: about $" in result.stderr
    output, variants = result.json, result.json["variants"]
    assert [(each["name"], each["score"], each["delta"], each["verdict"]) for each in variants] == [
        ("large, system.md", 80, 0, "baseline"),
        ("large, short.md", 0, -80, "regressed"),
        ("small, system.md", 80, 0, "no_evidence"),
        ("small, short.md", 0, -80, "regressed"),
    ]
    assert output["winner"] == "small, system.md"
    assert variants[0]["generation_cost_usd"] == pytest.approx(
        10 * variants[2]["generation_cost_usd"]
    )
    assert variants[2]["cost_per_1000_cases_usd"] == pytest.approx(
        50 * variants[2]["generation_cost_usd"]
    )
    assert output["judge_cost_usd"] == pytest.approx(provider.ledger()["judge"]["micro_usd"] / 1e6)
    assert quote["estimated_cost_usd"] == pytest.approx(output["cost_usd"], rel=0.2)

    request_count = len(provider.requests)
    stricter = project.run_evals("experiment", output["id"], "--margin", 1)
    assert "No winner: the evidence is not conclusive" in stricter.stdout
    assert "small, system.md is cheaper than the baseline, but could be worse" in stricter.stdout
    assert len(provider.requests) == request_count


def test_identical_answers_share_one_verdict_also_in_flight(project, provider):
    project.write_suite(6)
    provider.intercept = lambda request: (
        Say(latency_s=0.1) if request.is_judge else Say("ANSWER-GOOD")
    )

    first = run_experiment(project, *BOTH_MODELS, "--model", "small", "--json").json
    assert count_requests(provider) == {"large": 6, "small": 12, "judge": 6}
    assert [each["name"] for each in first["variants"]] == ["large", "small", "small #2"]
    assert first["winner"] is None
    assert first["cost_usd"] is None

    second = run_experiment(project, *BOTH_MODELS, "--model", "small", "--json").json
    assert second["id"] != first["id"]
    assert count_requests(provider)["judge"] == 12


def test_variants_share_the_concurrency_of_each_model(project, provider):
    project.write_suite(4)
    arrivals = []

    def record_arrival(request):
        if request.is_judge:
            ledger = provider._server.build_ledger()["judge"]
            arrivals.append(ledger["billed"] - ledger["answered"])
        return Say(latency_s=0.05 * request.is_judge)

    provider.intercept = record_arrival
    assert run_experiment(project, *BOTH_MODELS, "--concurrency", 1).status == 0
    assert arrivals == [0] * 8


def test_the_cap_covers_all_variants_and_a_higher_one_resumes(project, provider):
    project.write_suite(
        20,
        prices=PRICES,
        judge=None,
        checks=[{"type": "contains", "value": "GOOD"}],
        generation={"model": "large", "max_tokens": 400},
    )
    options = ("--model", "large") * 3

    capped = run_experiment(project, *options, "--max-usd", 0.12, "--json")
    assert capped.status == 3
    assert "may stop early" in capped.stderr
    assert "with a higher --max-usd" in capped.stderr
    assert 0.08 < capped.json["cost_usd"] <= 0.12
    assert capped.json["winner"] is None

    resumed = run_experiment(project, *options, "--max-usd", 1, "--json").json
    assert (resumed["id"], resumed["status"]) == (capped.json["id"], "complete")
    assert count_requests(provider) == {"large": 60}


def test_a_killed_experiment_resumes_without_repeating_a_finished_variant(project, provider):
    project.write_suite(4)
    project.commit()
    store = project.open_store()
    provider.intercept = lambda request: Hang() if request.body["model"] == "small" else None
    with project.run_until_killed("experiment", SUITE, *BOTH_MODELS):
        for _ in range(1200):
            if finished_runs := find_runs(store, purpose="experiment", status="complete"):
                break
            threading.Event().wait(0.05)
    provider.intercept = None

    result = run_experiment(project, *BOTH_MODELS, "--json")

    assert "resuming experiment" in result.stderr
    assert result.json["variants"][0]["run_id"] == finished_runs[0].id
    assert [each["score"] for each in result.json["variants"]] == [100, 100]
    assert count_requests(provider)["large"] == 4
    assert len(find_runs(store, purpose="experiment")) == 2


def test_a_rejected_variant_is_incomplete_and_the_others_finish(project, provider):
    project.write_suite(20, prices=PRICES | {"tiny": {"input": 0, "output": 0}})
    rejection = failure(404, "invalid_request_error", "The model does not exist")
    provider.intercept = lambda request: rejection if request.body["model"] == "tiny" else None

    result = run_experiment(project, *BOTH_MODELS, "--model", "tiny", "--margin", 25, "--json")

    assert result.status == 3
    assert result.json["winner"] == "small"
    tiny = result.json["variants"][2]
    assert (tiny["score"], tiny["verdict"]) == (None, "incomplete")
    assert "does not exist" in tiny["incomplete_reason"]


def test_an_experiment_neither_gates_nor_alerts_nor_becomes_a_baseline(project, provider):
    project.write_suite(5, thresholds={"block_release_below": 50, "alert_below": 99})
    project.commit()
    project.open_store()
    decision = project.check_gate()

    assert run_experiment(project, "--model", "small").status == 0

    assert project.check_gate() == decision
    assert decision.decision == "no_score"
    store = project.open_store()
    assert [run.alerts for run in find_runs(store, purpose="experiment")] == [None, None]
    assert find_runs(store, suite="shop", lane="merge") == []
    assert project.run_evals("history", SUITE, "--json").json["runs"] == []
    project.commit()
    assert project.run_evals("compare", SUITE, "HEAD~1", "HEAD").status == 3


def test_variables_reach_the_application_after_one_setup(project):
    project.write(
        "app.py",
        """
        import os

        def answer(case):
            return os.environ["GREETING"] + os.environ["MARK"]
        """,
    )
    generation = {"python": "app:answer", "env": {"MARK": "!"}, "setup": "echo x >> setups.txt"}
    checks = [{"type": "contains", "value": "hi!"}]
    project.write_suite(10, generation=generation, judge=None, checks=checks)
    project.write("variants.yaml", "[{name: before, env: {GREETING: 1}}]")

    result = run_experiment(
        project, "--variants", "variants.yaml", "--env", "GREETING=hi", "--json"
    ).json

    assert [(each["name"], each["score"]) for each in result["variants"]] == [
        ("before", 0),
        ("GREETING=hi", 100),
    ]
    assert (result["winner"], result["best"]) == (None, "GREETING=hi")
    assert (project.root / "setups.txt").read_text() == "x\n"


def test_an_added_or_edited_variant_is_the_only_one_that_is_paid_for(project, provider):
    project.write_suite(4, prices=PRICES)
    first = run_experiment(project, *BOTH_MODELS, "--json").json

    second = run_experiment(project, *BOTH_MODELS, "--model", "small", "--json").json

    assert count_requests(provider) == {"large": 4, "small": 8, "judge": 12}
    run_ids = [each["run_id"] for each in second["variants"]]
    assert run_ids[:2] == [each["run_id"] for each in first["variants"]]
    assert len(set(run_ids)) == 3
    assert [each["generation_cost_usd"] for each in second["variants"]][:2] == [0, 0]
    assert second["judge_cost_usd"] == pytest.approx(first["judge_cost_usd"] / 2, rel=0.3)
    assert second["variants"][0]["cost_per_1000_cases_usd"] > 0
    assert "from an earlier experiment" in second["notes"][-1]

    project.write_suite(5, prices=PRICES)
    run_experiment(project, *BOTH_MODELS, "--model", "large")
    assert count_requests(provider)["small"] == 13


def write_configurable_application(project):
    project.write(
        "app.py",
        """
        import os

        def answer(case):
            output = os.environ.get("GREETING", "") + os.environ.get("MARK", "")
            return {"output": output, "cost_usd": 0.01}
        """,
    )
    checks = [{"type": "contains", "value": "hi!"}]
    project.write_suite(6, generation={"python": "app:answer"}, judge=None, checks=checks)
    project.commit()


def test_an_application_is_reused_until_its_environment_changes(project, monkeypatch):
    write_configurable_application(project)

    def run_variants(greeting):
        items = ({"name": each, "env": {"GREETING": each}} for each in ("hi", greeting))
        project.write("variants.yaml", json.dumps(list(items)))
        return run_experiment(project, "--variants", "variants.yaml", "--json").json["variants"][0]

    first = run_variants("a")
    assert run_variants("b")["run_id"] == first["run_id"]
    monkeypatch.setenv("MARK", "!")
    assert (first["score"], run_variants("c")["score"]) == (0, 100)


def test_a_report_in_the_working_tree_does_not_prevent_a_resume(project):
    write_configurable_application(project)
    options = ("--env", "GREETING=hi", "--html", "experiment.html", "--json")

    capped = run_experiment(project, *options, "--max-usd", 0.04).json
    resumed = run_experiment(project, *options).json

    assert (capped["status"], resumed["status"]) == ("incomplete", "complete")
    assert resumed["id"] == capped["id"]
    assert resumed["cost_usd"] == pytest.approx(0.12)
