"""Time `evals run` beside Inspect AI, pydantic-evals and promptfoo, on defaults and hand-tuned.

The peers are installed on first use. Every run gets a fake provider of its own on loopback.
With neither --rows nor --sizes, all of both are run, which takes over an hour.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.peers.installs import install
from benchmarks.peers.measure import Result, measure
from benchmarks.peers.report import HEADER, format_ratios, format_row, select_medians
from benchmarks.peers.rows import (
    CASES,
    PEERS,
    PRODUCT,
    PROMPTFOO,
    ROWS,
    SIZES,
    Row,
    build_zero_latency_row,
)

Run = tuple[Row, str, int | None]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add, tools, modes = parser.add_argument, [PRODUCT, *PEERS], ["defaults", "tuned"]
    add("--rows", nargs="+", choices=ROWS, default=[], help="providers with latency")
    add("--sizes", nargs="+", type=int, default=[], help=f"cases with no latency, as {SIZES}")
    add("--tools", nargs="+", choices=tools, default=tools)
    add("--settings", nargs="+", choices=modes, default=modes, help="of the peers")
    add("--concurrency", nargs="+", type=int, help="try these in place of the tuned concurrency")
    add("--cases", type=int, default=CASES, help="in each row with latency")
    add("--repeats", type=int, default=1, help="seeds for the product and the tuned peers")
    add("--jobs", type=int, default=1, help="runs at once, among those that mostly wait")
    add("--save", type=Path, help="a JSON file for the results, rewritten after each run")
    options = parser.parse_args()
    if not options.rows and not options.sizes:
        options.rows, options.sizes = list(ROWS), SIZES
    return options


def plan_runs(options: argparse.Namespace) -> list[Run]:
    rows = [replace(ROWS[name], cases=options.cases) for name in options.rows]
    runs: list[Run] = []
    for row in rows + [build_zero_latency_row(size) for size in options.sizes]:
        for tool in options.tools:
            if tool == PRODUCT or "defaults" in options.settings:
                runs.append((row, tool, None))
            if tool != PRODUCT and "tuned" in options.settings:
                runs += [(row, tool, n) for n in options.concurrency or [row.concurrency[tool]]]
    close_races = [run for run in runs if run[1] == PRODUCT or run[2]]
    return runs + [
        (replace(row, flags=f"{row.flags} --seed {seed}"), tool, concurrency)
        for seed in range(1, options.repeats)
        for row, tool, concurrency in close_races
    ]


def is_mostly_idle(run: Run) -> bool:
    """promptfoo's defaults keep four calls in flight; the rationed judge starves uncached peers."""
    row, tool, concurrency = run
    untuned_peer = row.name in ROWS and tool != PRODUCT and concurrency is None
    return untuned_peer and (tool == PROMPTFOO or row.name == "rationed")


def main() -> None:
    options = parse_arguments()
    for peer in PEERS:
        if peer in options.tools:
            install(peer)
    runs, results = plan_runs(options), []

    def record_result(result: Result) -> None:
        results.append(result)
        print(format_row(result), flush=True)
        if options.save:
            options.save.write_text(json.dumps([asdict(r) for r in results], indent=1) + "\n")

    print(HEADER, flush=True)
    for run in runs:
        if not is_mostly_idle(run):
            record_result(measure(*run))
    with ThreadPoolExecutor(options.jobs) as pool:
        for result in pool.map(lambda run: measure(*run), filter(is_mostly_idle, runs)):
            record_result(result)
    typical = select_medians(results)
    if options.repeats > 1:
        print("", "Medians", HEADER, *map(format_row, typical), sep="\n")
    print("", *format_ratios(typical), sep="\n")


if __name__ == "__main__":
    main()
