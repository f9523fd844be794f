"""Time the 400-case workload under a spend cap that it never reaches, against no cap."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.peers.measure import build_environment, run_timed, start_fake_provider
from benchmarks.peers.report import format_verdict
from benchmarks.peers.rows import CASES, PRODUCT, ROWS
from benchmarks.peers.tools import prepare
from eval_pipeline_tests.support.workload import compute_expected_score

MAX_SLOWDOWN = 0.15


def measure_run(options: list[str]) -> float:
    with start_fake_provider(ROWS["roomy"].flags) as url, tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        launch = prepare(PRODUCT, directory / "work", CASES, None)
        launch = replace(launch, command=[*launch.command, *options])
        seconds, _ = run_timed(launch, directory, build_environment(PRODUCT, url, directory))
        reported = launch.read(directory)
    if (reported.scored, reported.score) != (CASES, compute_expected_score(CASES)):
        raise SystemExit(f"A wrong result with the options {options}: {reported}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.spend_cap", description=__doc__)
    parser.add_argument("--cap-usd", default="100", help="the run costs about $2.30")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    pairs = [
        (measure_run([]), measure_run(["--max-usd", arguments.cap_usd]))
        for _ in range(arguments.repeats)
    ]
    uncapped_s, capped_s = map(median, zip(*pairs, strict=True))
    slowdown = capped_s / uncapped_s - 1
    claim = (
        f"{capped_s:.1f} s under a cap of ${arguments.cap_usd} and {uncapped_s:.1f} s with none: "
        f"{slowdown:+.1%}, at most {MAX_SLOWDOWN:+.0%}"
    )
    print(format_verdict(slowdown <= MAX_SLOWDOWN, claim))


if __name__ == "__main__":
    main()
