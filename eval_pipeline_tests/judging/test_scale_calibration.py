"""`evals calibrate` and `evals regrade` for criteria on a scale."""

import json
import random
from datetime import UTC, datetime

import pytest

from eval_pipeline.curation.calibration import load_labels
from eval_pipeline.curation.regrading import find_shifts, regrade_labels
from eval_pipeline.errors import InvalidInputError
from eval_pipeline.reporting.judge_reports import CalibrationOutput, format_calibration
from eval_pipeline.stats.agreement import measure_grade_agreement
from eval_pipeline_tests.support.project import SUITE
from eval_pipeline_tests.support.provider import Say
from eval_pipeline_tests.support.provider.verdicts import read_block

pytestmark = pytest.mark.integration

LABELS = [1, 1, 2, 2, 2, 4, 4, 4, 4, 5, 5, 5, 1, 2, 4, 5]
GRADES = [1, 2, 2, 4, 2, 4, 5, 5, 4, 5, 5, 4, 2, 1, 5, 5]
# From scikit-learn's cohen_kappa_score (quadratic weights, labels 1 to 5) and scipy's spearmanr.
WEIGHTED_KAPPA, RANK_CORRELATION = 0.8513513514, 0.8095605251


def write_labelled_suite(project, labels=LABELS, column="helpfulness", **options):
    """Write a labelled file in which each answer is the grade that `grade_with_offset` gives."""
    criterion = {"description": "Solves the problem.", "scale": [1, 5]} | options
    judge = {"model": "claude-sonnet-5-5", "labels": "labels.csv"}
    project.write_suite(len(GRADES), judge=judge | {"criteria": {"helpfulness": criterion}})
    rows = [f"case-{index},{GRADES[index]},{label}" for index, label in enumerate(labels)]
    project.write("suites/shop/labels.csv", "\n".join([f"id,output,{column}", *rows]))


def grade_with_offset(offset, min_grade=1):
    def reply(request):
        grade = max(min_grade, int(read_block(request, "answer")) + offset)
        return Say(json.dumps({"helpfulness": {"reason": "Graded.", "grade": grade}}))

    return reply


def test_calibrate_reports_weighted_kappa_rank_correlation_and_bias(project, provider):
    write_labelled_suite(project, min=4)
    provider.intercept = grade_with_offset(0)
    report = project.run_evals("calibrate", SUITE, "--model", "claude-haiku-5-5", "--json").json
    result = report["criteria"]["helpfulness"]
    expected = {
        "weighted_kappa": WEIGHTED_KAPPA,
        "rank_correlation": RANK_CORRELATION,
        "bias": 5 / 16,
    }
    for key, value in expected.items():
        low, high = result[f"{key}_interval"]
        assert result[key] == pytest.approx(value)
        assert low < value < high
    assert (result["mean_absolute_error"], result["confusion"]["2"]) == (
        9 / 16,
        {"1": 1, "2": 2, "4": 1},
    )
    assert report["criteria"]["overall"]["confusion"]["fail"] == {"fail": 6, "pass": 1}
    assert report["disagreements"][0]["id"] == "case-3"
    assert report["absolute_error_change"]["helpfulness"]["delta"] == 0
    text = "\n".join(format_calibration(CalibrationOutput.model_validate(report), 1))
    assert "Weighted kappa" in text
    assert f"{WEIGHTED_KAPPA:.2f} (" in text


def test_regrade_detects_a_stricter_judge_and_an_invalid_grade(project, provider):
    write_labelled_suite(project, column="label")
    suite, store, results = project.load_suite(), project.open_store(), []
    for offset in (0, 0, -1, 1):
        provider.intercept = grade_with_offset(offset)
        results.append(regrade_labels(suite, store, datetime.now(UTC)))
    assert [result.drifted for result in results] == [False, False, True, None]
    assert results[2].shifts == ["helpfulness: its mean grade was 3.50 then, and is 2.62 now"]
    assert "6 is outside the scale" in results[3].problem


@pytest.mark.parametrize(
    ("label", "message"), [("6", "outside the scale, 1 to 5"), ("pass", "a number from 1 to 5")]
)
def test_a_label_must_be_a_grade_on_the_scale(project, label, message):
    write_labelled_suite(project, ["4.0", label])
    with pytest.raises(InvalidInputError, match=f"labels.csv:3: .*{message}"):
        load_labels(project.load_suite())


def test_a_noisier_judge_drifts_and_an_unchanged_one_does_not():
    generator = random.Random(0)
    labels = {str(index): str(generator.randint(2, 4)) for index in range(60)}

    def draw_grades(error_rate):
        errors = generator.choices((-1, 0, 1), (error_rate, 2 - 2 * error_rate, error_rate), k=60)
        grades = (
            str(int(label) + error) for label, error in zip(labels.values(), errors, strict=True)
        )
        return {"tone": dict(zip(labels, grades, strict=True))}

    def detect_shifts(error_rate):
        earlier = [draw_grades(0.1) for _ in range(8)]
        return find_shifts({"tone": labels}, earlier, draw_grades(error_rate), ["tone"])

    assert not any(detect_shifts(0.1) for _ in range(10))
    assert any("distance from the label" in text for text in detect_shifts(0.5))


def test_constant_or_perfect_grades_give_no_false_certainty():
    constant = measure_grade_agreement([(3, 3)] * 10, (1, 5))
    assert (constant.weighted_kappa, constant.rank_correlation) == (None, None)
    perfect = measure_grade_agreement([(label, label) for label in LABELS], (1, 5))
    assert perfect.weighted_kappa == 1
    assert perfect.weighted_kappa_interval.low < 0.9
    assert measure_grade_agreement([(1, 2)], (1, 5)).weighted_kappa_interval == (-1, 1)
