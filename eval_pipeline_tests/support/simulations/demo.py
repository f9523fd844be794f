"""How often the demo passes its harmless commit and blocks its faulty one.

Run it with: python -m eval_pipeline_tests.support.simulations.demo
"""

import asyncio
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from eval_pipeline.answer import Answer, ToolCall
from eval_pipeline.demo.repository import SUITE_PATH, build_demo_repository
from eval_pipeline.engine.checker import Checker
from eval_pipeline.stats import incident_redraws
from eval_pipeline.suite.loading import load_suite
from eval_pipeline_tests.support.simulations import populations
from eval_pipeline_tests.support.simulations.incidents import CommitPair, detect_drops
from eval_pipeline_tests.support.simulations.populations import Rates, Rng


class DemoHistory(NamedTuple):
    floor: float
    segments: dict[str, str]
    rates: list[Rates]
    """For each commit, each case's exact probability of passing."""


async def compute_pass_rates(suite, sha: str) -> Rates:
    """Return each case's probability of passing at `sha`, from every answer that it can get."""
    source = subprocess.check_output(["git", "show", f"{sha}:assistant.py"], cwd=suite.root)
    assistant = {"__file__": str(suite.root / "assistant.py")}
    exec(source, assistant)
    search_policies, checker, rates = assistant["search_policies"], Checker(suite), []
    for _, case in suite.dataset.iter_cases():
        weights = search_policies(case.input, case.metadata["language"])
        passes = []
        for selected in [{id: 1} for id in weights] or [{}]:
            assistant["search_policies"] = lambda *_, selected=selected: selected
            reply = assistant["answer"](case.to_target_request())
            calls = [ToolCall(**call) for call in reply.get("tool_calls", [])]
            results = await checker.run(case, Answer(reply["output"], calls))
            assert all(result.passed for result in results if result.role != "score")
            passes.append(all(result.passed for result in results))
        rates.append(np.average(passes, weights=list(weights.values()) or None))
    return np.array(rates)


def load_demo_history(root: Path) -> DemoHistory:
    """Build the demo's repository in `root`, and return its commits' pass rates."""
    commits = build_demo_repository(root)
    suite = load_suite(root / SUITE_PATH, root)
    cases = [case for _, case in suite.dataset.iter_cases()]
    return DemoHistory(
        suite.spec.thresholds.block_release_below,
        {str(index): case.segment for index, case in enumerate(cases)},
        [asyncio.run(compute_pass_rates(suite, commit.sha)) for commit in commits],
    )


def simulate_demo(rng: Rng, history: DemoHistory) -> str:
    """Return the outcome of one demo: expected, false alarm, missed drop or called drift."""
    first, harmless, faulty = history.rates
    runs = [populations.draw(rng, first)]
    if detect_drops(rng, CommitPair(rng, first, harmless), runs, 1, history.segments):
        return "false alarm"
    runs.append(populations.draw(rng, harmless))
    pair = CommitPair(rng, harmless, faulty)
    if not (findings := detect_drops(rng, pair, runs, 2, history.segments)):
        return "missed drop"
    run, case_counts = populations.draw(rng, faulty), Counter(history.segments.values())
    drops = {}
    for finding in findings:
        case_count = case_counts.get(finding.segment, len(faulty))
        case_rates = incident_redraws.select_case_rates(finding, case_count)
        if drop := incident_redraws.build_drop_evidence(case_rates, finding.drop, run):
            drops[finding.segment] = drop
    causes = incident_redraws.decide_causes(drops, pair)
    return "expected" if "commit" in causes.values() else "called drift"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        history = load_demo_history(Path(directory))
    for rates in history.rates:
        print(f"True score {100 * rates.mean():.1f}, {2 * np.mean(rates * (1 - rates)):.1%} flips")
    rng = np.random.default_rng(2027)
    print(Counter(simulate_demo(rng, history) for _ in range(5000)))
