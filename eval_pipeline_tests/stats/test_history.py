"""Noise, case selection and bisection."""

from collections import Counter

import pytest

from eval_pipeline.errors import CouldNotMeasure, InvalidInputError
from eval_pipeline.stats.bisection import bisect_commits, estimate_draws
from eval_pipeline.stats.paired import compute_detectable_drop, measure_noise
from eval_pipeline.stats.pass_counts import PassCount
from eval_pipeline.stats.selection import compute_held_out_catch_rate, select_smoke, select_tripwire
from eval_pipeline_tests.stats.fixtures import FakeSystem, build_pass_counts, build_segments

CASES = list(build_pass_counts())


def test_the_smallest_resolved_drop():
    assert [round(compute_detectable_drop(cases, 0.1), 1) for cases in (400, 200)] == [4.4, 6.3]
    assert compute_detectable_drop(400, 0) == 1.5


def test_noise_of_two_runs():
    noise = measure_noise(
        [build_pass_counts(failing=range(20)), build_pass_counts(failing=range(20, 40))],
        build_segments(400, 200),
    )
    assert (noise.flip_rate, noise.scores, len(noise.flaky)) == (0.1, (95, 95), 40)
    assert noise.spread == pytest.approx(1.118, abs=0.001)
    assert 89 < noise.floor < 92
    assert noise.segment_floors["s0"] < 85 < noise.segment_floors["s1"] < 100
    with pytest.raises(CouldNotMeasure, match="Repeat the run"):
        measure_noise([build_pass_counts()])


def test_smoke_is_stratified_without_history():
    names = build_segments(400, 50)
    chosen = select_smoke(CASES, {}, [], names)
    assert list(Counter(names[case] for case in chosen).values()) == [3] * 8
    assert select_smoke(CASES[::-1], {}, [], names) == chosen
    assert sorted(select_smoke(CASES[:3], {}, [])) == CASES[:3]


def test_smoke_takes_the_reliable_detector_over_the_flaky_one():
    healthy = build_pass_counts(draws=10) | {"c1": PassCount(6, 10)}
    assert select_smoke(CASES, healthy, [["c1", "c2", "retired"]] * 5, size=1) == ["c2"]


def test_the_catch_rate_is_held_out():
    unrelated = [[case] for case in CASES[:10]]
    assert compute_held_out_catch_rate(CASES, build_pass_counts(), unrelated, size=8)[:2] == (0, 10)
    assert compute_held_out_catch_rate(CASES, build_pass_counts(), [["c5"]] * 10, size=8)[:2] == (
        10,
        10,
    )
    assert compute_held_out_catch_rate(CASES, build_pass_counts(), []).regressions == 0


def test_tripwire_prefers_cases_that_pass_by_a_small_margin():
    healthy = {f"c{i}": PassCount(passes, 10) for i, passes in enumerate([0, 5, 10, 10, 9])}
    chosen = select_tripwire(healthy, build_segments(6, 6), [["c3"]], size=5)
    assert chosen == {"s0": ["c4", "c3", "c2", "c5", "c1"]}


def search(culprit, commits=31, stored=None, unbuildable=(), failing=range(20)):
    measured_commits = []

    def measure(commit, requested):
        measured_commits.append(commit)
        return (
            {}
            if commit in unbuildable
            else FakeSystem(failing if commit >= culprit else ())(requested)
        )

    return bisect_commits(commits, CASES, stored or {}, measure), measured_commits


@pytest.mark.parametrize(("culprit", "commits"), [(1, 31), (17, 31), (30, 31), (1, 2)])
@pytest.mark.parametrize("failing", [[3], range(20), range(400)])
def test_bisect_names_the_commit_within_its_quote(culprit, commits, failing):
    result, _ = search(culprit, commits, failing=failing)
    assert (result.outcome, result.culprit) == ("found", culprit)
    assert result.draws <= estimate_draws(commits, CASES, {}).max_draws


def test_bisect_reuses_stored_runs():
    bad = build_pass_counts(failing=range(20))
    result, measured_commits = search(
        17, stored={0: build_pass_counts(), 16: build_pass_counts(), 17: bad, 30: bad}
    )
    assert result.culprit == 17 and set(measured_commits) <= {0, 16, 17, 30}


@pytest.mark.parametrize("failing", [range(4), range(20)])
def test_one_misleading_stored_run_does_not_discard_the_culprit(failing):
    bad = build_pass_counts(failing=failing)
    result, _ = search(25, stored={0: build_pass_counts(), 10: bad, 30: bad}, failing=failing)
    assert result.culprit == 25


def test_bisect_is_undecided_between_commits_that_cannot_run():
    result, _ = search(17, unbuildable={16, 17})
    assert (result.outcome, result.culprit, result.unmeasurable) == ("undecided", None, (16, 17))
    assert set(result.candidates) == {16, 17, 18}


def test_bisect_has_no_culprit_without_a_drop_or_without_draws():
    assert search(99)[0].outcome == "no_drop"
    assert search(5, unbuildable=range(31))[0].outcome == "undecided"
    with pytest.raises(InvalidInputError):
        search(0, commits=1)
