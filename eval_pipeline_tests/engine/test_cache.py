import pytest

from eval_pipeline.errors import InvalidInputError
from eval_pipeline.store.draws import read_generations
from eval_pipeline_tests.support.provider import Say

pytestmark = pytest.mark.integration


def run_and_count_calls(project, provider, sha=None, **request):
    provider.requests.clear()
    run = project.measure(sha, **{"lane": "smoke"} | request)
    judge_call_count = sum(request.is_judge for request in provider.requests)
    return run, (len(provider.requests) - judge_call_count, judge_call_count)


def test_only_smoke_and_core_use_the_cache(project, provider):
    project.write_suite(10)
    assert run_and_count_calls(project, provider)[1] == (10, 10)
    run, calls = run_and_count_calls(project, provider, lane="core")
    assert (run.score, run.summary.cost_usd, calls) == (80, 0, (0, 0))
    for lane in ("merge", "release", "tripwire"):
        assert run_and_count_calls(project, provider, lane=lane)[1] == (10, 10)


def test_the_cache_key_covers_every_input_of_a_result(project, provider):
    cases = [{"id": name, "input": "Hello", "metadata": {"tone": name}} for name in ("warm", "dry")]
    project.set_environment(SNAPSHOT="one")
    generation = {"model": "gpt-4o-mini", "prompt": "system.md", "draws_per_case": 3}
    project.write_suite(cases, generation=generation, inputs={"corpus": {"env": "SNAPSHOT"}})
    project.write("suites/shop/system.md", "Be {{ metadata.tone }}.")
    run_and_count_calls(project, provider)
    run, calls = run_and_count_calls(project, provider)
    assert calls == (0, 0)
    assert len({each.answer.output for each in read_generations(project.open_store(), run.id)}) == 6
    project.write("suites/shop/rubric.md", "Pass a kind answer.")
    assert run_and_count_calls(project, provider)[1] == (0, 6)
    project.set_environment(SNAPSHOT="two")
    assert run_and_count_calls(project, provider)[1] == (6, 6)
    provider.options.snapshot = "2027-01-01"
    project.measure(None)
    assert run_and_count_calls(project, provider)[1] == (6, 6)


def test_the_same_text_with_another_tool_call_is_judged_again(project, provider):
    project.write_suite(1, generation={"python": "app:answer"})
    for tool, judge_call_count in (("look_up", 1), ("look_up", 0), ("refund", 1)):
        reply = {"output": "Done.", "tool_calls": [{"name": tool, "arguments": {}}]}
        project.write("app.py", f"def answer(case):\n    return {reply!r}\n")
        assert run_and_count_calls(project, provider)[1] == (0, judge_call_count)


def test_an_edited_custom_check_scores_cached_answers_again(project, provider):
    project.write_suite(4, judge=None, checks=[{"type": "python", "value": "rules:fine"}])
    for result, score, calls in ((True, 100, 4), (False, 0, 0)):
        project.write("rules.py", f"def fine(case, answer):\n    return {result}\n")
        run, call_counts = run_and_count_calls(project, provider)
        assert (run.score, call_counts[0]) == (score, calls)


def test_an_application_of_unknown_version_is_not_cached(project):
    project.write("app.py", "import uuid\ndef answer(case):\n    return uuid.uuid4().hex\n")
    checks = [{"type": "regex", "value": "."}]
    project.write_suite(1, generation={"python": "app:answer"}, judge=None, checks=checks)

    def generate_output():
        run = project.measure(None, lane="smoke")
        return read_generations(project.open_store(), run.id)[0].answer.output

    assert generate_output() != generate_output()
    project.commit()
    assert generate_output() == generate_output()


def test_an_application_that_is_not_the_commits_is_not_cached(project):
    project.write("app.py", "import uuid\ndef answer(case):\n    return uuid.uuid4().hex\n")
    project.write(".gitignore", "app.py")
    project.write_suite(1, generation={"python": "app:answer"}, judge=None, checks=[{"regex": "."}])
    project.commit()
    runs = [project.measure(None, lane="smoke") for _ in range(2)]
    assert (
        len({read_generations(project.open_store(), run.id)[0].answer.output for run in runs}) == 2
    )
    assert all(run.unverified for run in runs)


def test_rejudging_feeds_the_gate_only_under_a_new_instrument(project, provider):
    project.write_suite(10)
    sha = project.commit()
    with pytest.raises(InvalidInputError, match="no stored answers"):
        project.measure(rejudge="latest")
    first = project.measure()
    provider.intercept = lambda _: Say('{"reason": "", "verdict": "pass"}')
    same_instrument, calls = run_and_count_calls(
        project, provider, sha, lane="merge", rejudge="latest"
    )
    assert (same_instrument.score, calls, project.check_gate().score) == (100, (0, 10), 80)
    project.write("suites/shop/rubric.md", "Pass anything.")
    new_instrument = project.measure(rejudge="latest")
    assert (project.check_gate().runs, new_instrument.measured_at) == (
        [new_instrument.id],
        first.measured_at,
    )
    project.measure(rejudge="latest")
    assert project.check_gate().runs == [new_instrument.id]


def test_an_applications_cache_key_covers_its_local_state(project, monkeypatch):
    source = """
        import uuid
        def answer(case):
            return {"output": uuid.uuid4().hex, "cost_usd": 1}
    """
    project.write("app.py", source)
    project.write(".gitignore", ".env\nindex/\n")
    project.write("index/shards/0.txt", "old")
    generation = {"python": "app:answer", "local_files": ["index"]}
    project.write_suite(1, generation=generation, judge=None, checks=[{"regex": "."}])
    project.commit()

    def measure_cost_usd():
        return project.measure(None, lane="smoke").summary.cost_usd

    assert (measure_cost_usd(), measure_cost_usd()) == (1, 0)
    monkeypatch.setenv("TOP_K", "3")
    assert measure_cost_usd() == 1
    project.write(".env", "RERANK=1\n")
    assert measure_cost_usd() == 1
    project.write("index/shards/0.txt", "new")
    assert measure_cost_usd() == 1
    monkeypatch.setenv("TERM_SESSION_ID", "another terminal")
    project.write(".env", "RERANK=1\nSEARCH_API_KEY=rotated-0123456789\n")
    assert measure_cost_usd() == 0
