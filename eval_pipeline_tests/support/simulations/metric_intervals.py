"""Measures how often the 95% intervals of metrics cover the true value, by seeded simulation."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from statistics import fmean

from eval_pipeline.stats.metric_intervals import (
    CasePredictions,
    Cell,
    ConfusionMatrix,
    PairedConfusion,
    compute_mean_change_interval,
    compute_mean_interval,
    estimate_bounds,
)

Scale = tuple[float, float] | None
# Returns one case's value in the base and in the head.
DrawPair = Callable[[random.Random], tuple[float, float]]
CASE_COUNTS = (50, 400)
_GRADES, _GRADE_SHARES = (1, 2, 3, 4, 5), (0.03, 0.02, 0.05, 0.2, 0.7)


def _draw_grades(rng: random.Random) -> tuple[float, float]:
    grade = rng.choices(_GRADES, _GRADE_SHARES)[0]
    return grade, 1 if rng.random() < 0.04 else grade


def _draw_similarities(rng: random.Random) -> tuple[float, float]:
    similarity = rng.betavariate(0.3, 3)
    return similarity, similarity * rng.random()


def _draw_rare_hits(rng: random.Random) -> tuple[float, float]:
    return float(rng.random() < 0.03), float(rng.random() < 0.01)


def _draw_costs(rng: random.Random) -> tuple[float, float]:
    cost = rng.lognormvariate(0, 1)
    return cost, cost * rng.lognormvariate(0.1, 0.3)


_MEAN_GRADE = math.sumprod(_GRADES, _GRADE_SHARES)
# The sampler, the scale, and the true means of the base and the head.
MEAN_SCENARIOS: dict[str, tuple[DrawPair, Scale, float, float]] = {
    "skewed 1-to-5 grade": (_draw_grades, (1, 5), _MEAN_GRADE, 0.96 * _MEAN_GRADE + 0.04),
    "beta(0.3, 3)": (_draw_similarities, (0, 1), 1 / 11, 1 / 22),
    "0 or 1, 3% ones": (_draw_rare_hits, (0, 1), 0.03, 0.01),
    "lognormal, no scale": (_draw_costs, None, math.exp(0.5), math.exp(0.645)),
}
# The share of the cases that each label has, and the base's recall of each.
LABEL_SCENARIOS: dict[str, tuple[list[float], list[float]]] = {
    "5 equal labels": ([0.2] * 5, [0.8] * 5),
    "5 labels, 97% correct": ([0.4, 0.3, 0.1, 0.1, 0.1], [0.97] * 5),
    "6 labels, rarest 2%": ([0.55, 0.25, 0.1, 0.05, 0.03, 0.02], [0.95, 0.9, 0.8, 0.7, 0.6, 0.5]),
    "30 labels, Zipf": ([1 / rank for rank in range(1, 31)], [0.9 - n / 100 for n in range(30)]),
}
# The head keeps the base's answer, except for this share of cases, which get a random label.
_CHANGED_SHARE = 0.1


def measure_mean_coverage(name: str, case_count: int, trial_count: int) -> tuple[float, float]:
    """Return the coverage of a mean's interval and of its change's, in the scenario `name`."""
    draw_pair, scale, base_mean, head_mean = MEAN_SCENARIOS[name]
    rng, results = random.Random(f"{name} {case_count}"), []
    for _ in range(trial_count):
        base, head = zip(*(draw_pair(rng) for _ in range(case_count)), strict=True)
        bounds = scale or estimate_bounds(fmean(base), min(base), max(base))
        level = compute_mean_interval(case_count, sum(base), math.sumprod(base, base), bounds)
        change = compute_mean_change_interval(base, head, scale)
        results.append(
            (
                level.low <= base_mean <= level.high,
                change.low <= head_mean - base_mean <= change.high,
            )
        )
    return fmean(level for level, _ in results), fmean(change for _, change in results)


def measure_macro_f1_coverage(name: str, case_count: int, trial_count: int) -> tuple[float, float]:
    """Return the coverage of macro-F1's interval and of its change's, in the scenario `name`.

    The true value averages over all labels, including those that a sample lacks.
    """
    outcomes, probabilities = zip(*_iter_outcomes(*LABEL_SCENARIOS[name]), strict=True)
    true_base, true_head = (
        _compute_true_macro_f1([(each[0], each[side]) for each in outcomes], probabilities)
        for side in (1, 2)
    )
    pairs = [
        (CasePredictions(expected, ((old, 1.0),)), CasePredictions(expected, ((new, 1.0),)))
        for expected, old, new in outcomes
    ]
    rng, results = random.Random(f"{name} {case_count}"), []
    cumulative = list(accumulate(probabilities))
    for _ in range(trial_count):
        confusion = PairedConfusion(rng.choices(pairs, cum_weights=cumulative, k=case_count))
        level = confusion.base.compute_interval("macro_f1")
        change = confusion.compute_interval("macro_f1")
        results.append(
            (
                level.low <= true_base <= level.high,
                change.low <= true_head - true_base <= change.high,
            )
        )
    return fmean(level for level, _ in results), fmean(change for _, change in results)


def _iter_outcomes(
    shares: list[float], recalls: list[float]
) -> Iterator[tuple[tuple[str, str, str], float]]:
    """Yield each expected, base and head label and its probability. Errors favour common ones."""
    total = sum(shares)
    for expected, (share, recall) in enumerate(zip(shares, recalls, strict=True)):
        for old, old_share in enumerate(shares):
            old_chance = recall if old == expected else (1 - recall) * old_share / (total - share)
            for new in range(len(shares)):
                new_chance = (1 - _CHANGED_SHARE) * (new == old) + _CHANGED_SHARE / len(shares)
                yield (str(expected), str(old), str(new)), share / total * old_chance * new_chance


def _compute_true_macro_f1(cells: list[Cell], probabilities: tuple[float, ...]) -> float:
    totals: dict[Cell, float] = defaultdict(float)
    for cell, probability in zip(cells, probabilities, strict=True):
        totals[cell] += probability
    return ConfusionMatrix(totals).compute_value("macro_f1") or 0.0


def main(trial_count: int = 2000) -> None:
    """Print the coverage in each scenario over `trial_count` samples, as a Markdown table."""
    print("| Metric | Scenario | Cases | Value | Paired change |\n|---|---|---|---|---|")
    for metric, measure_coverage, names in (
        ("mean", measure_mean_coverage, MEAN_SCENARIOS),
        ("macro-F1", measure_macro_f1_coverage, LABEL_SCENARIOS),
    ):
        for name in names:
            for case_count in CASE_COUNTS:
                level, change = measure_coverage(name, case_count, trial_count)
                print(f"| {metric} | {name} | {case_count} | {level:.1%} | {change:.1%} |")


if __name__ == "__main__":
    main()
