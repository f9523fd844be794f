"""Attribution and bisection through the real engine, git and store, on a noisy application.

python -m benchmarks.diagnosis {attribute,bisect} [--seeds N] [--noisy-judge]
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from eval_pipeline_tests.support.faulty_application import (
    CAUSES,
    FaultyApplication,
    run_attribution,
    run_bisection,
)
from eval_pipeline_tests.support.project import Project
from eval_pipeline_tests.support.simulations import populations

CASES, POINTS, COMMITS = 400, 5, 30


@contextmanager
def open_noisy_application(
    seed: int, noisy_judge: bool
) -> Iterator[tuple[FaultyApplication, list[int]]]:
    """Yield a scored application with 10% flips, and the cases that a five-point drop breaks."""
    rng = np.random.default_rng(seed)
    rates = populations.generate_rates(rng, CASES)
    broken_indexes = np.flatnonzero(populations.break_cases(rng, rates, POINTS) != rates).tolist()
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Project(Path(directory, "p"), None)) as project,
    ):
        application = FaultyApplication(
            project, rates.tolist(), seed, usd=0.01, noisy_judge=noisy_judge
        )
        project.measure()
        yield application, broken_indexes


def report_attributions(seeds: int, noisy_judge: bool) -> None:
    for index, cause in enumerate((*CAUSES, None)):
        named, draws = Counter[str](), 0
        for seed in range(seeds):
            with open_noisy_application(1000 * index + seed, noisy_judge) as (
                application,
                broken_indexes,
            ):
                application.inject_fault(cause, broken_indexes)
                application.project.commit()
                application.project.measure()
                result = run_attribution(application.project)
            named[result.cause] += 1
            draws += result.draws
        print(f"{cause}: {dict(named)}, {draws / seeds / CASES:.1f} full runs", flush=True)


def report_bisections(seeds: int, noisy_judge: bool) -> None:
    outcomes, spent, quoted = Counter[str](), [], []
    for seed in range(seeds):
        with open_noisy_application(seed, noisy_judge) as (application, broken_indexes):
            culprit_index, shas = int(np.random.default_rng([seed, 1]).integers(COMMITS)), []
            for index in range(COMMITS):
                application.inject_fault("code" if index == culprit_index else None, broken_indexes)
                shas.append(application.project.commit(f"Change {index}"))
            application.project.measure()
            result = run_bisection(application.project, application.first_sha, shas[-1])
        is_correct = result.culprit and result.culprit.sha == shas[culprit_index]
        outcomes["right" if is_correct else "wrong" if result.culprit else result.outcome] += 1
        spent.append(result.draws / CASES)
        quoted.append(result.quote.expected_draws / CASES)
    print(
        f"{dict(outcomes)}; full runs: quoted {np.mean(quoted):.2f}, "
        f"spent {np.mean(spent):.2f}, at most {max(spent):.2f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("attribute", "bisect"))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--noisy-judge", action="store_true", help="the flips are the judge's")
    options = parser.parse_args()
    (report_attributions if options.command == "attribute" else report_bisections)(
        options.seeds, options.noisy_judge
    )
