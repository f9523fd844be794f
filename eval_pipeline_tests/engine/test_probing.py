"""Error rates of the load detector, over seeded simulations of 400-case runs."""

import asyncio
import random

import pytest

from eval_pipeline.engine import interference
from eval_pipeline.engine.interference import DrawResult, detect_load_failures

RUN_COUNT = 200


async def simulate_run(seed, pass_rate, refused_share, recovery_probe_count=0):
    """Return whether load was detected. The limit still applies to the first probes."""
    generator, probe_count = random.Random(seed), 0

    def draw(index, refusal_rate):
        if generator.random() < refusal_rate:
            return DrawResult(str(index), 0, "fail", "Sorry")
        outcome = "pass" if generator.random() < pass_rate else "fail"
        return DrawResult(str(index), 0, outcome, f"answer {index}")

    async def run_probe(result):
        nonlocal probe_count
        probe_count += 1
        return draw(result.case_id, probe_count <= recovery_probe_count)

    results = [draw(index, refused_share) for index in range(400)]
    return await detect_load_failures(results, run_probe, generator)


def count_detections(*arguments):
    async def simulate_runs():
        return sum([await simulate_run(seed, *arguments) for seed in range(RUN_COUNT)])

    return asyncio.run(simulate_runs())


@pytest.mark.parametrize("pass_rate", [0.2, 0.5, 0.8, 0.95])
def test_noise_is_not_detected_as_load(pass_rate):
    assert count_detections(pass_rate, 0) <= 1


@pytest.mark.parametrize(("pass_rate", "refused_share"), [(1, 0.75), (0.9, 0.75), (1, 0.15)])
def test_load_is_detected(pass_rate, refused_share):
    assert count_detections(pass_rate, refused_share) >= 0.95 * RUN_COUNT


def test_load_is_detected_after_a_rate_limit_window(monkeypatch):
    monkeypatch.setattr(interference, "_RECOVERY_DELAYS_S", (0,) * 10)
    assert count_detections(1, 0.75, 9) == RUN_COUNT
