"""Coverage of the corrected score's interval, through the product's sampling and estimate."""

from datetime import UTC, datetime
from typing import NamedTuple

from eval_pipeline.curation.review import build_population, correct_score
from eval_pipeline.stats.pass_counts import compute_rate_interval
from eval_pipeline.store.labels import Label
from eval_pipeline_tests.support.simulations.populations import Rng

_LABELLED_AT = datetime(2027, 1, 1, tzinfo=UTC)


class CorrectionOutcome(NamedTuple):
    coverage: float
    width: float
    # The mean errors, in points, of the corrected score and of the judge's.
    bias: float
    judge_bias: float
    # Of the interval from the same labels without the judge's verdicts.
    labels_only_width: float


def simulate_corrections(
    rng: Rng,
    trials: int,
    *,
    cases: int = 400,
    labels: int = 100,
    good_rate: float = 0.8,
    false_pass_rate: float = 0.2,
    false_failure_rate: float = 0.03,
    skip_rate: float = 0,
) -> CorrectionOutcome:
    """Return the outcome over `trials` runs. The reviewer skips `skip_rate` of the bad answers."""
    totals = [0.0] * len(CorrectionOutcome._fields)
    for trial in range(trials):
        is_good = (rng.random(cases) < good_rate).tolist()
        verdicts = [
            noise >= false_failure_rate if good else noise < false_pass_rate
            for good, noise in zip(is_good, rng.random(cases).tolist(), strict=True)
        ]
        check = {"role": "score", "judged": True}
        rows = [(str(n), 0, "pass" if v else "fail", [check]) for n, v in enumerate(verdicts)]
        population = build_population(f"run-{trial}", rows)
        sample = []
        for index, draw in enumerate(population.draws[:labels]):
            value = "pass" if is_good[int(draw.case_id)] else "fail"
            if value == "fail" and rng.random() < skip_rate:
                value = "skip"
            verdict = "pass" if draw.passed else "fail"
            selection = ("suite", "run", *draw.key, "random", index, cases)
            sample.append(Label(*selection, verdict, value, "simulation", "", _LABELLED_AT))
        correction = correct_score(population, sample)
        assert correction
        truth, (low, high) = round(100 * sum(is_good) / cases, 8), correction.interval
        plain = compute_rate_interval([float(each.label == "pass") for each in sample])
        errors = correction.score - truth, correction.judged_score - truth
        outcome = (low <= truth <= high, high - low, *errors, plain.high - plain.low)
        totals = [total + value for total, value in zip(totals, outcome, strict=True)]
    return CorrectionOutcome(*(total / trials for total in totals))


SCENARIOS = {
    "true score 80": {},
    "true score 50": {"good_rate": 0.5},
    "true score 95": {"good_rate": 0.95},
    "true score 99": {"good_rate": 0.99},
    "true score 99, no false failure": {"good_rate": 0.99, "false_failure_rate": 0},
    "true score 80, 20 labels": {"labels": 20},
    "true score 97, 10 labels": {"good_rate": 0.97, "labels": 10},
    "true score 80, 3,000 cases": {"cases": 3000},
    "true score 80, half of the bad answers skipped": {"skip_rate": 0.5},
}
