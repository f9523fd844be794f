from datetime import UTC, datetime

import pytest

from eval_pipeline.cli.curation import compare_pairwise
from eval_pipeline.store.costs import sum_spend_by_lane
from eval_pipeline_tests.judging.fixtures import (
    build_verdict,
    list_shown_answers,
    prefer_answer_with,
)
from eval_pipeline_tests.support.project import SUITE, build_marked_cases
from eval_pipeline_tests.support.provider import Say
from eval_pipeline_tests.support.scripted_application import run_command


@pytest.fixture
def commits(project, provider):
    """Two measured commits, whose answers say "old" and "new"; case-0's is the same in both."""
    project.write_suite(12)
    shas = []
    for word in ("old", "new"):
        project.write("suites/shop/system.md", f"Say {word}.")
        provider.intercept = lambda r, word=word: (
            None if r.is_judge else Say("same" if "order 0?" in r.prompt else f"{word} \x1b[31m")
        )
        shas.append(project.commit())
        project.measure()
    provider.requests.clear()
    return shas


@pytest.mark.integration
def test_wins_losses_and_position_bias(project, provider, commits, command):
    provider.intercept = prefer_answer_with("new")
    before = provider.ledger()["usd"]
    status, report = command(compare_pairwise, *commits)
    assert (status, report["verdict"]) == (0, "improved")
    assert (report["head_wins"], report["ties"], report["position_bias"]) == (11, 1, 0)
    assert report["win_rate"] == pytest.approx(100 * 11.5 / 12)
    assert (
        sorted(list_shown_answers(r)[0][:3] for r in provider.requests)
        == ["new"] * 11 + ["old"] * 11
    )
    spent_usd = sum_spend_by_lane(project.open_store(), "shop", datetime.now(UTC))["pairwise"].usd
    assert (
        spent_usd
        == report["cost_usd"]
        == pytest.approx(provider.ledger()["usd"] - before, abs=1e-3)
    )

    provider.intercept = prefer_answer_with("old")
    status, text = command(compare_pairwise, *commits, as_json=False)
    assert status == 1 and "regressed" in text and "The base was preferred (3 of 11)" in text
    assert "\x1b" not in text

    provider.intercept = lambda _: build_verdict("first")
    status, report = command(compare_pairwise, *commits)
    assert (status, report["verdict"], report["ties"]) == (0, "no_evidence", 12)
    assert (report["position_bias"], report["order_agreement"]) == (100, 0)


@pytest.mark.integration
def test_no_verdict_is_neither_a_tie_nor_a_win(project, provider, commits, command):
    def omit_one_verdict(request):
        if "order 3?" in request.prompt and "old" in list_shown_answers(request)[0]:
            return Say("Both look right to me.")
        return prefer_answer_with("new")(request)

    provider.intercept = omit_one_verdict
    status, report = command(compare_pairwise, *commits)
    assert (status, report["status"], report["verdict"]) == (3, "incomplete", None)
    assert (report["head_wins"], report["ties"], report["unmeasured"]) == (10, 1, 1)
    assert "Both look right" in report["pairs"][3]["reasons"][0]

    provider.intercept = prefer_answer_with("new")
    project.update_suite(
        judge=project.load_suite().spec.judge.dump_non_defaults() | {"max_tokens": 200}
    )
    project.update_suite(limits={"run_usd": 0.02})
    status, report = command(compare_pairwise, *commits)
    assert status == 3 and 0 < report["cost_usd"] <= 0.02 and report["unmeasured"] > 5

    cases = build_marked_cases(12)
    cases[5]["input"] = "Another question"
    project.write_suite(cases)
    status, report = command(compare_pairwise, *commits)
    assert (status, report["cases"], report["left_out"]) == (0, 11, 1)


def test_a_missing_run_is_named_with_its_command(project, command):
    project.write_suite(2)
    base, head = project.commit(), project.commit()
    status, message = command(compare_pairwise, base, head)
    assert status == 3 and f"evals run {SUITE} --sha {head[:7]}" in message
    assert command(compare_pairwise, head, "HEAD")[0] == 2


@pytest.mark.integration
def test_an_application_error_loses_without_a_judge_call(project, provider):
    project.write_suite(8, generation={"python": "app:answer"})
    for body in ("return 'fine'", "raise KeyError('order')"):
        project.write("app.py", f"def answer(case):\n    {body}\n")
        project.commit()
        project.measure()
    provider.requests.clear()
    result = project.run_evals("pairwise", SUITE, "HEAD~1", "HEAD", "--json")
    assert (result.status, result.json["base_wins"], result.json["position_bias"]) == (1, 8, None)
    assert not provider.requests


@pytest.mark.integration
def test_run_ids_select_the_answers(project, provider, commits):
    head, base = (
        run["run_id"] for run in run_command(project, "history", SUITE, "--json").json["runs"]
    )
    provider.intercept = prefer_answer_with("new")
    for arguments in ([base, head], ["shop", base, head], ["shop", commits[0], head]):
        result = run_command(project, "pairwise", *arguments, "--json")
        assert result.status == 0, result.stderr
        assert result.json["win_rate"] == pytest.approx(100 * 11.5 / 12)
    for arguments in ([head, head], ["shop", commits[1], head], ["shop", head]):
        assert run_command(project, "pairwise", *arguments).status == 2
