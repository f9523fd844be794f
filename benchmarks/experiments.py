"""Time `evals experiment` on six variants, beside a promptfoo matrix, tuned and on its defaults.

The matrix is two models by three prompts. Every answer differs, so no verdict is shared.
promptfoo's defaults run once, for their bill, which does not depend on the seed. With their four
calls in flight they would take half an hour, so that one run has no latency.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.peers.installs import install
from benchmarks.peers.measure import build_environment, fetch_ledger, run_timed, start_fake_provider
from benchmarks.peers.rows import CASES, PRODUCT, PROMPTFOO, ROWS, build_zero_latency_row
from benchmarks.peers.tools import STDOUT, Launch, Reported, prepare
from eval_pipeline_tests.support import workload

MODELS = (workload.GENERATOR, "gpt-6-luna")
PROMPTS = [f"Style {number}. {workload.SYSTEM_PROMPT}" for number in range(3)]
VARIANT_COUNT = len(MODELS) * len(PROMPTS)
PROMPTFOO_CONCURRENCIES = (400, 800, 1600)


class Measurement(NamedTuple):
    seconds: float
    bill_usd: float
    # Whether every case of every variant was scored, to the workload's known score.
    is_right: bool


def prepare_product(directory: Path, cases: int) -> Launch:
    suite = workload.write_suite(directory, cases)
    command = [Path(sys.executable).with_name("evals"), "experiment", suite, "--json"]
    for model in MODELS:
        command += ["--model", model]
    for number, prompt in enumerate(PROMPTS):
        (directory / f"prompt-{number}.md").write_text(prompt)
        command += ["--prompt", f"prompt-{number}.md"]
    return Launch(command, read_product)


def read_product(logs: Path) -> Reported:
    result = json.loads((logs / STDOUT).read_text())
    scores = [each["score"] for each in result["variants"] if each["score"] is not None]
    return Reported(len(scores) * result["cases"], sum(scores) / VARIANT_COUNT)


def prepare_promptfoo_matrix(directory: Path, cases: int, concurrency: int | None) -> Launch:
    launch = prepare(PROMPTFOO, directory, cases, concurrency)
    config_path = directory / "promptfooconfig.json"
    config = json.loads(config_path.read_text())
    system_message, user_message = json.loads((directory / "prompt.json").read_text())
    for number, prompt in enumerate(PROMPTS):
        messages = [system_message | {"content": prompt}, user_message]
        (directory / f"prompt-{number}.json").write_text(json.dumps(messages))
    config["prompts"] = [f"file://prompt-{number}.json" for number in range(len(PROMPTS))]
    config["providers"] = [config["providers"][0] | {"id": f"openai:chat:{x}"} for x in MODELS]
    config_path.write_text(json.dumps(config))
    return launch


def measure_matrix(tool: str, flags: str, cases: int, concurrency: int | None) -> Measurement:
    with (
        tempfile.TemporaryDirectory(prefix="evals-experiments-") as scratch,
        start_fake_provider(flags) as url,
    ):
        directory = Path(scratch)
        if tool == PRODUCT:
            launch = prepare_product(directory / "work", cases)
        else:
            launch = prepare_promptfoo_matrix(directory / "work", cases, concurrency)
        seconds, _ = run_timed(launch, directory, build_environment(tool, url, directory))
        ledger = fetch_ledger(url)
        try:
            reported = launch.read(directory)
        except OSError, ValueError:
            sys.exit(f"{tool} left no result:\n{(directory / 'stderr.txt').read_text()[-1500:]}")
    is_complete = reported.scored == ledger["judge"].get("answered") == cases * VARIANT_COUNT
    is_right = is_complete and abs(reported.score - workload.compute_expected_score(cases)) < 0.01
    measurement = Measurement(seconds, ledger["usd"], is_right)
    label = tool + (f" -j {concurrency}" if concurrency else "")
    print(
        f"{label:20}{seconds:8.1f} s  ${ledger['usd']:.2f}", "" if is_right else "WRONG", flush=True
    )
    return measurement


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experiments", description=__doc__)
    parser.add_argument("--cases", type=int, default=CASES)
    parser.add_argument("--repeats", type=int, default=5, help="seeds for each timed tool")
    parser.add_argument("--row", choices=ROWS, default="roomy", help="the provider's limits")
    parser.add_argument(
        "--concurrency",
        nargs="+",
        type=int,
        default=PROMPTFOO_CONCURRENCIES,
        help="promptfoo is tried once with each, and timed with the fastest",
    )
    options = parser.parse_args()
    install(PROMPTFOO)
    cases, flags = options.cases, ROWS[options.row].flags
    trials = {n: measure_matrix(PROMPTFOO, flags, cases, n) for n in options.concurrency}
    concurrency = min(trials, key=lambda n: (not trials[n].is_right, trials[n].seconds))
    tuned, product = [trials[concurrency]], [measure_matrix(PRODUCT, flags, cases, None)]
    for seed in range(1, options.repeats):
        tuned.append(measure_matrix(PROMPTFOO, f"{flags} --seed {seed}", cases, concurrency))
        product.append(measure_matrix(PRODUCT, f"{flags} --seed {seed}", cases, None))
    defaults = measure_matrix(PROMPTFOO, build_zero_latency_row(cases).flags, cases, None)
    product_s, tuned_s = (median(each.seconds for each in runs) for runs in (product, tuned))
    product_usd = median(each.bill_usd for each in product)
    print(f"\nMedians of {options.repeats}, for {VARIANT_COUNT} variants of {cases} cases")
    print(f"time: {product_s:.1f} s, {product_s / tuned_s:.2f} times promptfoo's {tuned_s:.1f} s")
    print(
        f"bill: ${product_usd:.2f}, {product_usd / defaults.bill_usd:.0%} of promptfoo's "
        f"${defaults.bill_usd:.2f} on its defaults"
    )
    if not all(each.is_right for each in (*product, *tuned, defaults)):
        sys.exit("a run lost cases or had a wrong score, so these figures are not comparable")


if __name__ == "__main__":
    main()
