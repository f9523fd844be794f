from datetime import UTC, datetime, timedelta

import pytest

from eval_pipeline.cli.curation import plan
from eval_pipeline_tests.support import workload
from eval_pipeline_tests.support.project import SUITE, build_marked_cases
from eval_pipeline_tests.support.provider import Say

OVERRIDES = {
    "gen_tokens": (1800, 400),
    "gen_price": (0.15, 0.6),
    "judge_tokens": (2600, 150),
    "judge_price": (3, 15),
    "retries": "8%",
}


def index_by(key, rows):
    return {row[key]: row for row in rows}


def measure_billed_usd(project, provider, **request):
    before = provider.ledger()["usd"]
    assert project.measure(**request).status == "complete"
    return provider.ledger()["usd"] - before


def test_the_worked_example_needs_no_key_commit_or_store(project, command, monkeypatch):
    for vendor in ("OPENAI", "ANTHROPIC"):
        monkeypatch.delenv(f"{vendor}_API_KEY")
        monkeypatch.delenv(f"{vendor}_BASE_URL")
    project.write_suite(400)
    status, report = command(plan, **OVERRIDES)
    assert (status, round(report["cost_per_run_usd"], 2)) == (0, 4.56)
    assert (report["judge"]["input_usd"], report["judge"]["output_usd"]) == (3.12, 0.9)
    assert round(report["smallest_drop"], 1) == 4.4
    assert round(command(plan, cases=200, flips="10")[1]["smallest_drop"], 1) == 6.3
    assert index_by("trigger", report["triggers"])["every merge"]["runs"] == pytest.approx(130)
    assert "$4.56" in command(plan, as_json=False, **OVERRIDES)[1]
    assert not (project.root / ".evals").exists()
    for invalid_options in (
        {"retries": "0.08"},
        {"budget": "1,000"},
        {"gen_price": (-1, float("nan"))},
    ):
        assert command(plan, **invalid_options)[0] == 2


@pytest.mark.integration
def test_the_bill_is_predicted_before_a_run_after_one_and_after_an_edit(project, provider, command):
    project.write_suite([{"input": workload.build_question(n)} for n in range(80)])
    project.write("suites/shop/system.md", workload.SYSTEM_PROMPT)
    project.write("suites/shop/rubric.md", workload.RUBRIC)
    project.commit()
    sources = []
    for edit in (None, None, "Be brief. " + workload.RUBRIC * 3):
        if edit:
            project.write("suites/shop/rubric.md", edit)
            project.commit()
        report = command(plan)[1]
        sources.append(report["judge"]["source"])
        # The fake provider does not cache the generator's prompt, as the real API would.
        predicted = report["cost_per_run_usd"] + report["generation"]["cache_saving_usd"]
        assert predicted == pytest.approx(measure_billed_usd(project, provider), rel=0.05)
        assert report["uncached_usd"] > 1.5 * report["cost_per_run_usd"]
    assert sources == ["rendered", "measured", "rendered"]


@pytest.mark.integration
def test_history_counts_skipped_judging_retries_batches_and_limits(project, provider, command):
    project.write_suite(20, checks=[{"not_contains": "ANSWER-BAD"}])
    project.commit()
    seen_prompts = set()

    def omit_first_verdict(request):
        if request.is_judge and "order 1?" in request.prompt and request.prompt not in seen_prompts:
            seen_prompts.add(request.prompt)
            return Say("Hm.")
        return None

    provider.intercept, provider.options.judge_itpm = omit_first_verdict, 30_000
    batched = measure_billed_usd(project, provider, batch=True)
    report = command(plan)[1]
    assert (report["judge"]["calls"], report["judge"]["retry_share"]) == (17, 1 / 16)
    direct = measure_billed_usd(project, provider)
    assert report["cost_per_run_usd"] == pytest.approx(direct, rel=0.02)
    for _ in range(2):
        project.measure(lane="core")
    report = command(plan)[1]
    assert report["cost_per_run_usd"] == pytest.approx(direct, rel=0.02)
    assert report["spent_this_month_usd"]["merge"] == pytest.approx(batched + direct, rel=0.01)
    assert report["flip_rate"] == 0
    rows = index_by("trigger", report["triggers"])
    # One run fits in the minute's capacity; six in a queue do not.
    assert rows["nightly"]["binding_limit"] is None
    limit = rows["every merge"]["binding_limit"]
    assert (limit["role"], limit["name"]) == ("judge", "input-tokens")
    assert limit["minutes"] == pytest.approx(17 * report["judge"]["input_tokens"] / 30_000)


def test_an_unknown_price_is_never_zero(project, command):
    project.write_suite(5, generation={"model": "house-model"})
    status, report = command(plan)
    assert (status, report["cost_per_run_usd"], report["month_usd"]) == (0, None, None)
    assert {row["usd"] for row in report["triggers"]} == {None} and report["judge"]["usd"] > 0
    assert "house-model has no known price" in command(plan, as_json=False)[1]
    assert command(plan, budget="100")[0] == 2


@pytest.mark.integration
def test_an_application_costs_what_it_reports(project, command):
    project.write_suite(
        5, generation={"python": "app:answer"}, judge=None, checks=[{"contains": "a"}]
    )
    usage = "'usage': {'input_tokens': 1000, 'output_tokens': 100}, 'model': 'gpt-4o-mini'"
    assert command(plan)[1]["cost_per_run_usd"] is None
    assert command(plan, gen_price=(0, 0))[1]["cost_per_run_usd"] == 0
    for reported, usd in ((usage, 5 * 0.00021), (usage + ", 'cost_usd': 0.5", 2.5), ("", None)):
        project.write("app.py", f"def answer(case):\n    return {{'output': 'a', {reported}}}\n")
        project.update_suite(checks=[{"contains": "a", "name": f"check{len(reported)}"}])
        project.commit()
        project.measure()
        cost_usd = project.run_evals("plan", SUITE, "--json").json["cost_per_run_usd"]
        assert cost_usd == (usd and pytest.approx(usd))


def test_monthly_run_counts_come_from_git_history(project, command):
    def commit(days_ago, path=None):
        at = datetime.now(UTC) - timedelta(days=days_ago)
        project.set_environment(GIT_COMMITTER_DATE=at.isoformat())
        if path:
            project.write(path, str(days_ago))
        project.commit()

    project.write_suite(5, watch={"paths": ["app/"]})
    commit(200)
    commit(100, "app/old.py")
    for days_ago, path in ((30, "app/é 1.py"), (20, None), (10, "docs/a"), (10, "suites/shop/x")):
        commit(days_ago, path)
    project.run_git("tag", "v1")
    project.run_git("checkout", "-qb", "feature")
    commit(3, "app/feature.py")
    commit(2, "docs/b")
    project.run_git("checkout", "-q", "main")
    project.run_git("merge", "-q", "--no-ff", "feature")
    rows = index_by("trigger", command(plan, run_minutes=25, **OVERRIDES)[1]["triggers"])
    quarter = {name: round(3 * row["runs"]) for name, row in rows.items()}
    assert list(quarter.values()) == [7, 5, 3, 91, 13, 1]
    assert rows["every merge"]["queue_wait_minutes"] == pytest.approx(25, abs=0.2)
    assert rows["filtered merges"]["queue_wait_minutes"] == 0
    assert rows["per release"]["commits_under_suspicion"] == pytest.approx(5)
    assert rows["nightly"]["hours_to_detection"] == pytest.approx(24 + 25 / 60)
    rows = index_by("trigger", command(plan, run_minutes=25, burst=6)[1]["triggers"])
    assert rows["every merge"]["queue_wait_minutes"] == 125


def test_a_budget_takes_the_steps_in_order_and_never_cuts_a_case(project, command):
    cases = [case | {"context": "policy " * 500} for case in build_marked_cases(100)]
    project.write_suite(cases, generation={"model": "gpt-4o-mini", "draws_per_case": 3})
    order, step_counts = ["trigger", "trim", "batch", "draws", "drop"], []
    for budget in (1000, 100, 70, 50, 30, 12, 1):
        report = command(plan, budget=f"${budget}")[1]
        proposal, sizes = report["proposal"], index_by("lane", report["lanes"])
        kinds = list(dict.fromkeys(step["kind"] for step in proposal["steps"] if step["gives_up"]))
        assert kinds == order[: len(kinds)]
        assert proposal["fits"] == (proposal["month_usd"] <= budget) == (budget > 1)
        saved = sum(step["saves_usd"] for step in proposal["steps"])
        assert report["month_usd"] - saved == pytest.approx(
            sum(x["usd"] for x in proposal["lanes"])
        )
        assert all(lane["cases"] == sizes[lane["lane"]]["cases"] for lane in proposal["lanes"])
        assert proposal["lanes"][0]["lane"] == "release"
        step_counts.append(len(kinds))
    assert set(step_counts) == {0, 1, 2, 3, 4, 5}
    text = command(plan, budget="1", as_json=False)[1]
    assert "no longer sees context" in text and "goes from 6.0 to 8.9 points" in text
    assert "the release gate alone costs" in text
    project.write("suites/shop/rubric.md", "Pass an answer that the context supports.")
    assert "no longer sees" not in command(plan, budget="1", as_json=False)[1]
