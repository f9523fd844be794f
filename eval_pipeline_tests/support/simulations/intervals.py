"""Coverage and width of the intervals, and the false alarm rate of suggested floors."""

from math import sqrt
from statistics import correlation
from typing import NamedTuple

import numpy as np

from eval_pipeline.stats.agreement import measure_agreement, measure_grade_agreement
from eval_pipeline.stats.paired import compare_pass_counts, measure_noise
from eval_pipeline.stats.pass_counts import compute_score, compute_score_interval, group_by_segment
from eval_pipeline_tests.support.simulations import populations
from eval_pipeline_tests.support.simulations.populations import Rng


class Coverage(NamedTuple):
    change: float
    score: float
    width: float
    """Of the change's interval, against the paired normal interval's."""


def measure_coverage(rng: Rng, trials: int, cases: int, points: float, draws: int = 1) -> Coverage:
    """Return the coverage on samples of `cases` from a population with a known score and change."""
    before = populations.generate_rates(rng, 100_000)
    after = populations.break_cases(rng, before, points)
    true_score, true_change = 100 * after.mean(), 100 * (after - before).mean()
    changes = scores = width = normal_width = 0.0
    for _ in range(trials):
        sample = rng.integers(len(before), size=cases)
        base, head = (
            populations.draw(rng, before[sample], draws),
            populations.draw(rng, after[sample], draws),
        )
        low, high = compare_pass_counts(base, head).overall.interval
        changes += low <= true_change <= high
        width += high - low
        differences = np.array([head[case].rate - base[case].rate for case in base])
        normal_width += 2 * 196 * differences.std(ddof=1) / sqrt(cases)
        low, high = compute_score_interval(head)
        scores += low <= true_score <= high
    return Coverage(changes / trials, scores / trials, width / normal_width)


def measure_kappa_coverage(rng: Rng, trials: int, items: int) -> float:
    """Return the coverage when 70% of the labels are passes and the judge is 90% accurate."""
    chance = 0.7 * 0.66 + 0.3 * 0.34
    truth, covered = (0.9 - chance) / (1 - chance), 0
    for _ in range(trials):
        labels = rng.random(items) < 0.7
        verdicts = labels ^ (rng.random(items) < 0.1)
        agreement = measure_agreement(zip(labels.tolist(), verdicts.tolist(), strict=True))
        low, high = agreement.kappa_interval or (-1, 1)
        covered += low <= truth <= high
    return covered / trials


def measure_grade_coverage(rng: Rng, trials: int, items: int, is_erratic: bool) -> list[float]:
    """Return the coverage of weighted kappa, rank correlation and bias on a skewed 1 to 5 scale.

    The judge is lenient and noisy or, if `is_erratic`, exact except for 10% of random grades.
    """

    def draw_pairs(count):
        labels = rng.choice([1, 2, 3, 4, 5], count, p=[0.05, 0.1, 0.15, 0.3, 0.4])
        grades = (labels + rng.normal(0.3, 0.7, count)).round().clip(1, 5)
        if is_erratic:
            grades = labels + (rng.random(count) < 0.1) * (rng.integers(1, 6, count) - labels)
        return labels, grades

    labels, grades = draw_pairs(400_000)
    pairs = list(zip(labels.tolist(), grades.tolist(), strict=True))
    chance_error = labels.var() + grades.var() + (labels.mean() - grades.mean()) ** 2
    truths = {
        "weighted_kappa": 1 - ((labels - grades) ** 2).mean() / chance_error,
        "rank_correlation": correlation(labels.tolist(), grades.tolist(), method="ranked"),
        "bias": (grades - labels).mean(),
    }
    covered = dict.fromkeys(truths, 0)
    for indexes in rng.integers(len(pairs), size=(trials, items)):
        agreement = measure_grade_agreement([pairs[index] for index in indexes], (1, 5))
        for name, truth in truths.items():
            low, high = getattr(agreement, f"{name}_interval") or (-1, 1)
            covered[name] += low <= truth <= high
    return [count / trials for count in covered.values()]


def measure_floor_false_alarms(rng: Rng, trials: int) -> float:
    """Return how often a run is below any floor suggested from five runs, with 8 segments."""
    segments = populations.build_segments(400, 8)
    groups = group_by_segment(segments, segments)
    false_alarms = 0
    for _ in range(trials):
        rates = populations.generate_rates(rng)
        noise, run = (
            measure_noise(populations.draw_history(rng, rates, 5), segments),
            populations.draw(rng, rates),
        )
        false_alarms += compute_score(run) < noise.floor or any(
            compute_score({case: run[case] for case in groups[name]}) < floor
            for name, floor in noise.segment_floors.items()
        )
    return false_alarms / trials
