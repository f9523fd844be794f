"""Time `evals run` where a rate limit binds, against the shortest time that the limit allows."""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.peers.measure import build_environment, fetch_ledger, run_timed, start_fake_provider
from benchmarks.peers.report import format_verdict
from benchmarks.peers.rows import CASES, PRODUCT, build_zero_latency_row
from benchmarks.peers.tools import prepare
from eval_pipeline_tests.support.provider.options import Options
from eval_pipeline_tests.support.workload import compute_expected_score

# Each with the number of runs that share the key.
LIMITS = [
    ({"gen_rpm": 5000, "judge_rpm": 1000, "burst_s": 1}, 1),
    ({"judge_rpm": 270}, 1),
    ({"gen_rpm": 730, "burst_s": 3}, 1),
    ({"gen_tpm": 1_150_000, "burst_s": 7}, 1),
    ({"judge_itpm": 520_000, "burst_s": 4}, 1),
    ({"judge_rpm": 1400, "burst_s": 2}, 2),
]


def format_flags(limits: dict[str, float]) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in limits.items())


def run_together(flags: str, runs: int, cases: int) -> tuple[float, dict]:
    """The seconds until the last run ends, and the provider's ledger."""

    def run(url: str) -> float:
        with tempfile.TemporaryDirectory(prefix="evals-limits-") as scratch:
            directory = Path(scratch)
            launch = prepare(PRODUCT, directory / "work", cases, None)
            seconds, _ = run_timed(launch, directory, build_environment(PRODUCT, url, directory))
            reported = launch.read(directory)
        if (reported.scored, reported.score) != (cases, compute_expected_score(cases)):
            raise SystemExit(f"A wrong result under {flags}: {reported}")
        return seconds

    with start_fake_provider(flags) as url, ThreadPoolExecutor(runs) as pool:
        return max(pool.map(run, [url] * runs)), fetch_ledger(url)


def compute_minimum_duration_s(options: Options, ledger: dict) -> float:
    """Until the tightest bucket has admitted every call, plus one median answer and verdict."""
    spans = []
    for model, per_minute in (
        (ledger["generator"], (options.gen_rpm, options.gen_tpm)),
        (ledger["judge"], (options.judge_rpm, options.judge_itpm)),
    ):
        tokens = model["input_tokens"] + model.get("cache_creation_input_tokens", 0)
        for used, limit in zip((model["answered"], tokens), per_minute, strict=True):
            spans.append(60 * used / limit - options.burst_s)
    return max(spans) + options.gen_latency + options.judge_latency


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
    parser.add_argument("--limits", type=json.loads, help='your own, as {"judge_rpm": 300}')
    own = parser.parse_args().limits
    start_up_s = min(run_together(build_zero_latency_row(1).flags, 1, 1)[0] for _ in range(3))
    print(f"Start-up, a run of one case with no latency: {start_up_s:.1f} s, left out below")
    for limits, runs in [(own, 1)] if own else LIMITS:
        for headers, max_refused_share in (("", 0.02), (" --no-headers", 0.1)):
            flags = format_flags(limits) + headers
            seconds, ledger = run_together(flags, runs, CASES)
            models = ledger["generator"], ledger["judge"]
            refused = sum(m.get("rate_limited", 0) for m in models)
            refused /= sum(m["requests"] for m in models)
            shortest = compute_minimum_duration_s(Options(**limits), ledger)
            ratio = (seconds - start_up_s) / shortest
            claim = f"{ratio:.2f} times {shortest:.1f} s, {refused:.1%} rate-limited"
            holds = ratio <= 1.3 and refused < max_refused_share
            print(format_verdict(holds, f"{claim}: {flags}, runs at once: {runs}"), flush=True)


if __name__ == "__main__":
    main()
