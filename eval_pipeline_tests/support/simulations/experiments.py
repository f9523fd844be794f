"""Simulated experiments, decided by the product's own selection."""

from collections import Counter
from collections.abc import Sequence

from eval_pipeline.stats.variant_selection import (
    DEFAULT_MARGIN,
    VariantSample,
    compare_variant,
    select_variant,
)
from eval_pipeline_tests.support.simulations.populations import (
    Rng,
    draw,
    generate_rates,
    list_case_ids,
    scale_rates,
)

# Of the logarithm of a cost: between cases, and between two answers to one case.
CASE_COST_SIGMA, ANSWER_COST_SIGMA = 0.6, 0.4


def simulate_experiments(
    rng: Rng,
    trials: int,
    variants: Sequence[tuple[float, float]],
    cases: int = 400,
    margin: float = DEFAULT_MARGIN,
) -> Counter[int | None]:
    """Return how often each index of `variants` is named, as the winner or else as the best.

    Each variant is its drop in points and its relative price. The first is the baseline.
    """
    named: Counter[int | None] = Counter()
    for _ in range(trials):
        rates, case_costs = generate_rates(rng, cases), rng.lognormal(0, CASE_COST_SIGMA, cases)
        samples = []
        for drop, price in variants:
            costs = price * case_costs * rng.lognormal(0, ANSWER_COST_SIGMA, cases)
            costs_usd = dict(zip(list_case_ids(cases), costs.tolist(), strict=True))
            samples.append(VariantSample(draw(rng, scale_rates(rng, rates, drop)), costs_usd))
        comparisons = {
            str(index): compare_variant(samples[0], sample, None, len(samples), margin)
            for index, sample in enumerate(samples[1:], 1)
        }
        selection = select_variant("0", comparisons)
        name = selection.winner or selection.best
        named[int(name) if name else None] += 1
    return named
