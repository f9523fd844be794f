import pytest

from eval_pipeline.stats.pass_counts import PassCount
from eval_pipeline.stats.regression_detection import (
    OpenDrop,
    OpenScoreConditions,
    decide_merge,
    decide_tripwire,
)
from eval_pipeline_tests.stats.fixtures import FakeSystem, build_pass_counts, build_segments

GOOD = [build_pass_counts()] * 10


def run_merge(failing, history=GOOD, cases=400, **options):
    system = FakeSystem(failing)
    return decide_merge(build_pass_counts(cases, failing), history, system, **options), system


def list_confirmed(decision):
    return [(f.condition, f.segment) for f in decision.findings if f.confirmed]


@pytest.mark.parametrize("runs", [1, 2, 3, 10, 25])
def test_five_steady_cases_that_now_always_fail_are_a_drop(runs):
    decision, system = run_merge(range(5), [build_pass_counts()] * runs, alert_on_drop=4)
    (finding,) = decision.findings
    assert (finding.condition, finding.confirmed, finding.drop) == ("drop", True, 1.25)
    assert [flip.case_id for flip in finding.flipped] == ["c0", "c1", "c2", "c3", "c4"]
    assert all(call.keys() == system.failing for call in system.calls)
    assert decision.redraws == sum(sum(call.values()) for call in system.calls)


def test_an_unchanged_steady_system_costs_nothing():
    decision, system = run_merge(
        [7], [build_pass_counts(failing=[7])] * 10, floor=90, segments=build_segments(400, 50)
    )
    assert not decision.findings and not system.calls


def test_the_configured_drop_alerts_on_a_small_suite_with_one_earlier_run():
    assert list_confirmed(run_merge([0], [build_pass_counts(20)], 20, alert_on_drop=5)[0]) == [
        ("drop", None)
    ]
    assert list_confirmed(run_merge([0], [build_pass_counts(20)], 20, alert_on_drop=6)[0]) == []


@pytest.mark.parametrize("runs", [1, 10])
def test_fixing_as_many_as_break_is_no_drop(runs):
    decision, _ = run_merge(
        range(20), [build_pass_counts(failing=range(20, 40))] * runs, alert_on_drop=4
    )
    assert not decision.findings


def test_a_segment_regresses_while_the_total_rises():
    history = [build_pass_counts(failing=range(100, 140))] * 10
    decision, _ = run_merge(range(10), history, segments=build_segments(400, 50))
    assert list_confirmed(decision) == [("segment", "s0")]


@pytest.mark.parametrize("runs", [0, 1, 10])
def test_transient_failure_that_redraws_do_not_repeat_has_no_finding(runs):
    system = FakeSystem()
    options = {"floor": 90, "alert_on_drop": 4, "segments": build_segments(400, 50)}
    decision = decide_merge(build_pass_counts(failing=range(100)), GOOD[:runs], system, **options)
    assert not decision.findings
    assert 1 <= len(system.calls) <= 4


@pytest.mark.parametrize("runs", [0, 1, 10])
def test_score_below_the_floor_is_confirmed(runs):
    history = [build_pass_counts(failing=range(100))] * runs
    decision, _ = run_merge(range(100), history, floor=78)
    (finding,) = decision.findings
    assert (finding.condition, finding.confirmed, finding.level) == ("floor", True, 75)
    assert decision.compared_cases == (400 if runs else 0)
    assert not run_merge(range(100), history, floor=75)[0].findings


@pytest.mark.parametrize("answer", [{}, {"c0": PassCount(0, 0)}, {"c0": PassCount(3, 3)}])
def test_an_outage_leaves_a_suspicion_unconfirmed(answer):
    decision = decide_merge(
        build_pass_counts(failing=range(40)), GOOD, lambda requested: answer, floor=95
    )
    assert {f.condition: f.confirmed for f in decision.findings} == {"drop": False, "floor": False}


def test_flipped_cases_come_strongest_first():
    history = [build_pass_counts(failing=[0])] * 4 + [build_pass_counts()] * 6
    (finding,) = run_merge(range(6), history)[0].findings
    assert [flip.case_id for flip in finding.flipped] == ["c1", "c2", "c3", "c4", "c5", "c0"]


def test_quarantined_cases_count_only_towards_the_floor():
    decision, _ = run_merge(range(8), floor=99, quarantined=[f"c{i}" for i in range(8)])
    assert list_confirmed(decision) == [("floor", None)]


def test_new_and_missing_cases_are_no_drop():
    decision, _ = run_merge(
        range(300, 400), [build_pass_counts(300), build_pass_counts(200)], alert_on_drop=4
    )
    assert not decision.findings and decision.compared_cases == 300


def test_a_drop_that_left_the_trailing_runs_is_caught_by_the_anchor():
    history = GOOD + [build_pass_counts(failing=range(12))] * 10
    assert not run_merge(range(12), history)[0].findings
    assert list_confirmed(run_merge(range(12), history, anchor=GOOD)[0]) == [("anchor", None)]


class TestWhileAnAlertIsOpen:
    drop = OpenDrop(GOOD, [build_pass_counts(failing=range(40))])

    def decide(self, failing, alerts):
        history = [*GOOD, *self.drop.since]
        options = {"segments": build_segments(400, 50), "anchor": GOOD, "open_alerts": alerts}
        return run_merge(failing, history, floor=95 if alerts.floor else None, **options)

    def test_the_same_drop_neither_pages_nor_redraws(self):
        decision, system = self.decide(range(40), OpenScoreConditions(self.drop, floor=True))
        assert (decision.findings, system.calls) == ((), [])
        assert (decision.overall, decision.floor) == ("below", "below")

    def test_an_open_segment_does_not_page_again_through_the_total(self):
        decision, _ = self.decide(range(40), OpenScoreConditions(segments={"s0": self.drop}))
        assert (decision.findings, decision.segments) == ((), {"s0": "below"})

    def test_a_further_drop_pages_with_its_own_cases(self):
        decision, _ = self.decide([*range(40), *range(100, 120)], OpenScoreConditions(self.drop))
        assert list_confirmed(decision) == [("drop", None), ("segment", "s2")]
        assert decision.findings[0].drop == 5 and len(decision.findings[0].flipped) == 20

    def test_a_revert_recovers(self):
        decision, _ = self.decide([], OpenScoreConditions(self.drop, {"s0": self.drop}, floor=True))
        assert {decision.overall, decision.floor, decision.segments["s0"]} == {"recovered"}

    def test_a_partial_fix_does_not_recover(self):
        assert self.decide(range(10), OpenScoreConditions(self.drop))[0].overall == "below"

    def test_passing_run_that_redraws_do_not_repeat_does_not_recover(self):
        alerts = OpenScoreConditions(self.drop, floor=True)
        history = [*GOOD, *self.drop.since]
        decision = decide_merge(
            build_pass_counts(), history, FakeSystem(range(40)), floor=95, open_alerts=alerts
        )
        assert "recovered" not in (decision.overall, decision.floor)

    def test_a_recovery_that_cannot_be_redrawn_is_undecided(self):
        decision = decide_merge(
            build_pass_counts(),
            GOOD,
            lambda requested: {},
            open_alerts=OpenScoreConditions(self.drop),
        )
        assert decision.overall == "undecided"


class TestTripwire:
    def run_tripwire(self, failing, window, **options):
        run, names = build_pass_counts(320, failing), build_segments(320, 8)
        return decide_tripwire(run, window, FakeSystem(failing), segments=names, **options)

    def test_it_names_the_segment(self):
        assert list_confirmed(self.run_tripwire(range(8, 12), [build_pass_counts(320)] * 7)) == [
            ("segment", "s1")
        ]

    def test_a_drop_under_the_minimum_does_not_page(self):
        assert not self.run_tripwire(
            range(8, 12), [build_pass_counts(320)] * 7, min_segment_drop=60
        ).findings

    def test_a_thin_loss_everywhere_pages_through_the_total(self):
        decision = self.run_tripwire(
            range(0, 320, 8), [build_pass_counts(320)] * 7, min_segment_drop=20
        )
        assert list_confirmed(decision) == [("drop", None)]

    def test_changed_selection_has_no_finding(self):
        decision = self.run_tripwire(range(200, 320), [build_pass_counts(200)] * 7, floor=90)
        assert not decision.findings and decision.compared_cases == 200

    def test_floor_applies_with_an_empty_window(self):
        assert list_confirmed(self.run_tripwire(range(100), [], floor=90)) == [("floor", None)]
