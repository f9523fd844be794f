"""Smoke selection against two simpler choices, on regressions that none of them has seen."""

from collections import Counter

import numpy as np

from eval_pipeline.stats.estimators import DrawCounts, find_flipped_cases
from eval_pipeline.stats.selection import select_smoke
from eval_pipeline_tests.support.simulations import populations
from eval_pipeline_tests.support.simulations.populations import Rates, Rng

KINDS = ("scattered", "single segment", "fragile cases")
CASES, SEGMENTS, PAST, FUTURE, FALSE_ALARMS = 400, 16, 30, 30, 0.05


def measure_catch_rates(rng: Rng, histories: int) -> dict[str, dict[str, float]]:
    """Return the detection rate by selection method, then by kind of regression."""
    ids, segments = populations.list_case_ids(CASES), populations.build_segments(CASES, SEGMENTS)
    caught = {
        method: dict.fromkeys(KINDS, 0.0) for method in ("selected", "most frequent", "random")
    }
    for _ in range(histories):
        rates = populations.generate_rates(rng)
        fragility = np.where(rng.random(CASES) < 0.1, 20.0, 1.0)
        healthy = populations.draw(rng, rates, 20)
        regressions = []
        for index in range(PAST):
            after = _apply_regression(rng, rates, fragility, KINDS[index % 3])
            flips = find_flipped_cases(ids, healthy, DrawCounts(populations.draw(rng, after, 4)))
            regressions.append([flip.case_id for flip in flips])
        counts = Counter(case for broken_cases in regressions for case in broken_cases)
        choices = {
            "selected": select_smoke(ids, healthy, regressions, segments),
            "most frequent": [case for case, _ in counts.most_common(24)],
            "random": rng.choice(ids, 24, replace=False),
        }
        for kind in KINDS:
            future = [_apply_regression(rng, rates, fragility, kind) for _ in range(FUTURE)]
            for method, choice in choices.items():
                chosen = [int(case) for case in choice]
                alarm = _compute_alarm_probabilities(rates[chosen])
                total = sum(
                    alarm @ _compute_failure_distribution(after[chosen]) for after in future
                )
                caught[method][kind] += total / FUTURE / histories
    return caught


def _apply_regression(rng: Rng, rates: Rates, fragility: Rates, kind: str) -> Rates:
    """Three points lost anywhere or mostly among the fragile tenth, or half of one segment."""
    if kind == "single segment":
        inside = np.arange(CASES) * SEGMENTS // CASES == rng.integers(SEGMENTS)
        return np.where(inside & (rng.random(CASES) < 0.5), 0, rates)
    return populations.break_cases(rng, rates, 3, fragility if kind == "fragile cases" else None)


def _compute_failure_distribution(rates: Rates) -> Rates:
    """The exact distribution of the number of failures in one run."""
    probabilities = np.ones(1)
    for rate in rates:
        probabilities = np.convolve(probabilities, [rate, 1 - rate])
    return probabilities


def _compute_alarm_probabilities(rates: Rates) -> Rates:
    """The chance of an alarm at each count of failures, set to give exactly 5% false alarms."""
    probabilities = _compute_failure_distribution(rates)
    above = np.cumsum(probabilities[::-1])[::-1] - probabilities
    return np.clip((FALSE_ALARMS - above) / np.maximum(probabilities, 1e-200), 0, 1)
