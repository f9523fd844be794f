"""Metrics through the commands and the Python API."""

import csv
import json

import pytest

from eval_pipeline import api
from eval_pipeline.errors import InvalidInputError
from eval_pipeline_tests.support.project import SUITE

LABELS = ["fraud"] * 20 + ["billing"] * 40 + ["other"] * 40
# Both have 80 correct answers. The second sends its 20 errors to "fraud".
BASE_ANSWERS = ["fraud"] * 20 + ["billing"] * 20 + ["other"] * 60
HEAD_ANSWERS = ["fraud"] * 20 + ["billing"] * 20 + ["fraud"] * 20 + ["other"] * 40
APPLICATION = """
    import json
    ANSWERS = {answers!r}
    def answer(case):
        label = ANSWERS[int(case["input"])]
        if label == "crash":
            raise ValueError("no label")
        return {{"output": json.dumps({{"intent": label}}), "scores": {{"steps": {steps}}}}}
"""


def write_classifier_suite(project, labels=LABELS, **sections):
    cases = [
        {"id": f"case-{n}", "input": str(n), "expected": label, "segment": f"group-{n % 2}"}
        for n, label in enumerate(labels)
    ]
    steps = {"type": "reported", "name": "steps", "scale": [0, 10], "higher_is_better": False}
    defaults = {
        "generation": {"python": "application:answer"},
        "judge": None,
        "thresholds": None,
        "checks": [{"type": "equals", "path": "intent"}, steps],
        "metrics": ["classification"],
    }
    project.write_suite(cases, **defaults | sections)


def commit_answers(project, answers, steps=2):
    project.write("application.py", APPLICATION.format(answers=answers, steps=steps))
    return project.commit()


def test_halved_precision_at_level_accuracy_is_blocked_and_named(project):
    write_classifier_suite(project, gates=[{"metric": "precision:fraud", "min": 80}])
    base = commit_answers(project, BASE_ANSWERS)
    project.measure(base)
    assert project.check_gate(base).decision == "pass"
    head = commit_answers(project, HEAD_ANSWERS)
    page, markdown = project.root.parent / "run.html", project.root.parent / "run.md"
    run = project.run_evals("run", SUITE, "--json", "--html", page, "--markdown", markdown).json
    assert (run["metrics"]["accuracy"], run["metrics"]["precision:fraud"]) == (80, 50)
    assert {"expected": "billing", "predicted": "fraud", "cases": 20} in run["confusion_matrix"]
    assert "| fraud | 20 | 50.0 | 100.0 | 66.7 |" in markdown.read_text()
    assert "Confusion matrix" in page.read_text()

    gate = project.run_evals("gate", SUITE, "--sha", head, "--json")
    assert gate.status == 1
    assert any("precision:fraud is 50" in reason for reason in gate.json["reasons"])

    comparison = project.run_evals("compare", SUITE, base, head, "--json")
    changes = comparison.json["metric_changes"]
    assert (comparison.status, comparison.json["verdict"]) == (1, "no_evidence")
    assert (changes["accuracy"]["delta"], changes["accuracy"]["verdict"]) == (0, "no_evidence")
    assert changes["precision:fraud"]["delta"] == -50
    assert changes["precision:fraud"]["verdict"] == "regressed"
    assert changes["precision:fraud"]["interval"][1] < 0


def test_turning_classification_on_keeps_earlier_runs(project, monkeypatch):
    labels = ["fraud", "fraud", "other", "other"]
    write_classifier_suite(project, labels, metrics=None)
    sha = commit_answers(project, ["fraud", "crash", "unsure", " other\n"])
    run = project.measure(sha)
    project.update_suite(metrics=["classification"], gates=[{"metric": "macro_f1", "min": 60}])
    assert project.load_suite().instrument.fingerprint == run.instrument
    monkeypatch.chdir(project.root)
    (row,) = api.history(SUITE).to_dict("records")
    assert (row["accuracy"], row["macro_f1"]) == (50, pytest.approx(200 / 3))
    # The draw that crashed has the worst value of the scale.
    assert row["mean:steps"] == 4


def test_lower_is_better_mean_regresses_and_is_exported(project, monkeypatch):
    write_classifier_suite(project, LABELS[:30], gates=[{"metric": "mean:steps", "max": 4}])
    shas = [commit_answers(project, BASE_ANSWERS, steps) for steps in (2, 7)]
    runs = [project.measure(sha) for sha in shas]
    assert [project.check_gate(sha).decision for sha in shas] == ["pass", "block"]
    monkeypatch.chdir(project.root)
    comparison = api.compare(SUITE, *shas)
    assert comparison.regressed_metrics == ["mean:steps"]
    change = comparison.metric_changes["mean:steps"]
    assert (change.delta, change.verdict) == (5, "regressed")
    path = project.root.parent / "draws.csv"
    assert project.run_evals("export", runs[1].id, "--out", path).status == 0
    row = next(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    assert float(row["value:steps"]) == 7
    assert row["predicted_label"] == json.loads(row["output"])["intent"]


def test_gate_does_not_pass_by_omitting_unmeasured_numbers(project):
    write_classifier_suite(project, LABELS[:4], gates=[{"metric": "mean:steps", "max": 3}])
    sha = commit_answers(project, BASE_ANSWERS, steps='11 if case["input"] == "0" else 2')
    project.measure(sha)
    decision = project.check_gate(sha)
    assert (decision.decision, decision.metrics[0].value) == ("block", 4)
    assert "maximum of 3, with unmeasured draws counted as the worst value" in decision.reasons[0]


def test_classifier_with_no_check_is_scored_by_its_labels(project):
    metrics = [{"type": "classification", "path": "intent"}]
    write_classifier_suite(project, ["fraud", "other"], checks=None, metrics=metrics)
    assert project.measure(commit_answers(project, ["fraud", "fraud"])).score == 50


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"gates": [{"metric": "macro_f2", "min": 50}]}, "Did you mean 'macro_f1'"),
        ({"gates": [{"metric": "recall:frod", "min": 50}]}, "Did you mean 'fraud'"),
        ({"gates": [{"metric": "mean:step", "max": 5}]}, "Did you mean 'steps'"),
        ({"gates": [{"metric": "mean:steps", "max": 50}]}, "outside the scale"),
        ({"gates": [{"metric": "macro_f1", "min": 0.8}]}, "Write 80"),
        ({"gates": [{"metric": "accuracy", "min": 50}], "metrics": None}, "needs `metrics"),
        ({"metrics": ["clasification"]}, "'classification'"),
        ({"metrics": [{"type": "classification", "path": "a["}]}, "metrics.0"),
        ({"labels": [["fraud", "other"]]}, "must be one label"),
    ],
)
def test_invalid_metric_is_refused(project, sections, message):
    write_classifier_suite(project, **sections)
    with pytest.raises(InvalidInputError, match=message):
        project.load_suite()


@pytest.mark.parametrize(
    ("metric", "decision"), [("macro_f1", "pass"), ("precision:fraud", "no_score")]
)
def test_errors_are_checked_by_a_floor_on_a_metric_that_counts_them(project, metric, decision):
    labels = ["fraud"] * 5 + ["other"] * 5
    write_classifier_suite(project, labels, gates=[{"metric": metric, "min": 80}])
    project.measure(commit_answers(project, [*labels[:-1], "crash"]))
    assert project.check_gate().decision == decision


@pytest.mark.parametrize(
    ("bound", "decision"), [({"max": 3}, "pass"), ({"max": 2.5}, "block"), ({"min": 1}, "no_score")]
)
def test_errors_are_checked_by_a_bound_on_the_worse_side_of_a_mean(project, bound, decision):
    write_classifier_suite(project, LABELS[:10], gates=[{"metric": "mean:steps"} | bound])
    project.measure(commit_answers(project, [*LABELS[:9], "crash"]))
    result = project.check_gate()
    assert (result.decision, result.metrics[0].value) == (decision, 2.8)


def test_unknown_mean_names_the_missing_scale(project):
    checks = [{"type": "equals", "path": "intent"}, {"reported": "steps"}]
    gates = [{"metric": "mean:steps", "min": 1}]
    write_classifier_suite(project, LABELS[:2], checks=checks, gates=gates)
    project.measure(commit_answers(project, ["fraud", "crash"]))
    result = project.check_gate()
    assert result.decision == "no_score"
    assert "some draws have no value, and steps has no `scale`" in result.reasons[0]


@pytest.mark.parametrize("check", [{"not_contains": "other"}, {"python": "rules:check_label"}])
def test_check_pass_rate_does_not_set_the_exit_status_of_compare(project, check):
    project.write("rules.py", "def check_label(output): return int('other' not in output)")
    checks = [{"type": "equals", "path": "intent"}, check | {"name": "specific"}]
    write_classifier_suite(project, LABELS[:20], checks=checks, metrics=None)
    shas = [commit_answers(project, [label] * 20) for label in ("billing", "other")]
    assert [project.measure(sha).score for sha in shas] == [0, 0]
    result = project.run_evals("compare", SUITE, *shas, "--json")
    assert result.json["metric_changes"]["check:specific"]["verdict"] == "regressed"
    assert (result.status, result.json["regressed_metrics"]) == (0, [])


@pytest.mark.parametrize(("changed_count", "confirmed_status"), [(11, 0), (30, 1)])
def test_confirm_needs_more_evidence_of_a_metric_drop(project, changed_count, confirmed_status):
    write_classifier_suite(project, ["fraud"] * 40, metrics=None)
    steps = f'10 * (int(case["input"]) < {changed_count})'
    shas = [commit_answers(project, ["fraud"] * 40, each) for each in (0, steps)]
    confirmed = project.run_evals("compare", SUITE, *shas, "--confirm")
    unconfirmed = project.run_evals("compare", SUITE, *shas)
    assert (unconfirmed.status, confirmed.status) == (1, confirmed_status)


def test_history_shows_gated_metrics_before_undeclared_numbers(project):
    write_classifier_suite(project, LABELS[:2], gates=[{"metric": "weighted_f1", "min": 50}])
    project.measure(commit_answers(project, LABELS, '2, "a": 1, "b": 1, "c": 1, "d": 1'))
    header = project.run_evals("history", SUITE).stdout.splitlines()[0]
    assert "Score weighted_f1 mean:steps accuracy macro_f1 Cases" in " ".join(header.split())
