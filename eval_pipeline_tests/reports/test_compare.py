import pytest

from eval_pipeline_tests.support.project import SUITE
from eval_pipeline_tests.support.scripted_application import (
    build_cases,
    build_wrong_answers,
    run_command,
    score_answers,
    set_up_scripted_suite,
    write_answers,
)


def run_compare(project, *arguments):
    return run_command(project, "compare", SUITE, *arguments, "--json")


def test_three_broken_of_a_hundred_is_no_evidence_and_twelve_is_a_regression(project):
    set_up_scripted_suite(project, build_cases(100))
    base = score_answers(project, build_wrong_answers(98, 99))
    slight = score_answers(project, build_wrong_answers(0, 1, 2))
    serious = score_answers(project, build_wrong_answers(*range(12), 99))

    result = run_compare(project, base.sha[:7], slight.id)
    assert (result.status, result.json["verdict"]) == (0, "no_evidence")
    assert (result.json["delta"], result.json["broke"], result.json["fixed"]) == (-1, 3, 2)
    result = run_compare(project, base.sha, "main")
    assert (result.status, result.json["verdict"]) == (1, "regressed")
    assert (result.json["delta"], result.json["broke"], result.json["fixed"]) == (-11, 12, 1)
    low, high = result.json["interval"]
    assert low < -11 < high < 0
    assert run_compare(project, serious.id, base.id).json["verdict"] == "improved"


def test_a_regressed_segment_fails_the_comparison_though_the_total_rose(project):
    set_up_scripted_suite(project, build_cases(120, segments=2))
    base = score_answers(project, build_wrong_answers(*range(0, 120, 2)))
    head = score_answers(project, build_wrong_answers(*range(1, 41, 2)))

    result = run_compare(project, base.sha, head.sha)
    assert (result.status, result.json["verdict"]) == (1, "improved")
    verdicts = [(name, item["verdict"]) for name, item in result.json["segments"].items()]
    assert verdicts == [("part_0", "improved"), ("part_1", "regressed")]
    assert "Regressed   part_1" in run_command(project, "compare", SUITE, base.sha, head.sha).stdout


def test_a_side_without_a_usable_score_exits_3_with_the_command_that_makes_one(project):
    set_up_scripted_suite(project, build_cases(4))
    base = score_answers(project, {})
    partial = score_answers(project, {}, cases=("c0",))
    core = score_answers(project, build_wrong_answers(1), lane="core")

    for run, cause in ((partial, "left out some"), (core, "--lane core compares")):
        result = run_compare(project, base.sha, run.sha)
        assert result.status == 3
        assert cause in result.stderr
        assert f"evals run {SUITE} --sha {run.sha[:7]} --lane merge" in result.stderr
    project.measure(base.sha, lane="core")
    assert run_compare(project, base.sha, core.sha, "--lane", "core").json["delta"] == -25
    assert run_compare(project, base.sha, "no-such-branch").status == 2


def test_two_instruments_are_refused_until_the_old_answers_are_rejudged(project):
    set_up_scripted_suite(project, build_cases(4))
    base = score_answers(project, {"c0": "ok, sorry"})
    project.update_suite(checks=[{"contains": "ok"}, {"not_contains": "sorry"}])
    head = score_answers(project, {})

    result = run_compare(project, base.sha, head.sha)
    assert result.status == 2
    assert f"--sha {base.sha[:7]} --lane merge --rejudge" in result.stderr
    assert run_compare(project, base.id, head.id).status == 2
    project.measure(base.sha, rejudge="latest")
    project.measure(base.sha, rejudge="latest")
    result = run_compare(project, base.sha, head.sha)
    assert result.json["delta"] == 25
    assert len(result.json["base"]["runs"]) == 1, "the same answers are not two draws"


def test_a_commit_pools_its_runs_and_the_working_tree_is_not_among_them(project):
    set_up_scripted_suite(project, build_cases(4))
    first = score_answers(project, {})
    second = project.measure(lane="release")
    project.measure(purpose="noise")
    write_answers(project, build_wrong_answers(0, 1))
    tree = project.measure(None)

    result = run_compare(project, "HEAD").json
    assert (result["base"]["runs"], result["head"]["runs"]) == ([second.id, first.id], [tree.id])
    assert result["delta"] == -50
    write_answers(project, build_wrong_answers(0))
    assert run_compare(project, "HEAD", "working-tree").status == 3, "the tree has changed since"


def test_noise_finds_the_flaky_case_and_its_runs_stay_out_of_the_gate(project, tmp_path):
    set_up_scripted_suite(project, build_cases(10))
    project.write(
        "app.py",
        f"""
        from pathlib import Path

        def answer(case):
            seen = Path({str(tmp_path)!r}, "seen")
            if case["id"] != "c3" or seen.exists():
                return "ok"
            seen.touch()
            return "no idea"
        """,
    )
    project.commit()
    assert run_command(project, "noise", SUITE, "--history").status == 3

    noise = run_command(project, "noise", SUITE, "--repeats", 2, "--json").json
    assert noise["flaky"] == {"c3": {"passes": 1, "draws": 2}}
    assert (noise["scores"], noise["flip_rate"]) == ([90, 100], pytest.approx(0.1))
    assert noise["floor"] < 90
    assert run_command(project, "noise", SUITE, "--history", "--json").json == noise
    text = run_command(project, "noise", SUITE, "--history").stdout
    assert "c3 (1 of 2)" in text
    assert "block_release_below is 78, so noise alone may cross it" in text
    assert project.check_gate().decision == "no_score"
    assert run_command(project, "history", SUITE, "--json").json["runs"] == []
    assert len(run_command(project, "history", SUITE, "--all", "--json").json["runs"]) == 2
