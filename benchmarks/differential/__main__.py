"""Compares verdicts with the real promptfoo and Inspect: python -m benchmarks.differential

Each tool reads the same source file and is given the same stored answers, so no model is called.
Ours go through `evals import`, `evals run` and `evals export`.
"""

import argparse
import csv
import json
import os
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from random import Random

from benchmarks.differential import pairs
from benchmarks.peers.installs import CACHE, find_node, get_python_path, install
from benchmarks.peers.rows import INSPECT, PROMPTFOO

GENERATORS = {
    "promptfoo": pairs.generate_promptfoo_pair,
    "choice": pairs.generate_choice_pair,
    "number": pairs.generate_number_pair,
}
PROMPTFOO_PROVIDER = """
const answers = require('./answers.json');
module.exports = class {
  id() { return 'stored'; }
  async callApi(prompt) { return {output: answers[Number(prompt)]}; }
};
"""
APPLICATION = """
import json, pathlib
ANSWERS = json.loads(pathlib.Path(__file__).with_name("answers.json").read_text())
def answer(case):
    given = case["input"]
    return ANSWERS[given["index"] if isinstance(given, dict) else int(given.split()[1])]
"""
# `max_steps` always passes here. It lets a case have no check of its own.
SUITE = """
version: 1
dataset: cases.jsonl
generation: {python: "application:answer"}
checks: [{max_steps: 0}]
"""


def run_command(directory, *command, exit_codes=(0,), **variables):
    environment = os.environ | variables
    process = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True
    )
    if process.returncode not in exit_codes:
        raise SystemExit(f"{command} exited {process.returncode}\n{process.stdout}{process.stderr}")


def score_with_promptfoo(directory, tests):
    install(PROMPTFOO)
    config = {
        "prompts": ["{{index}}"],
        "providers": ["file://provider.cjs"],
        "assertionTemplates": pairs.TEMPLATES,
        "defaultTest": pairs.DEFAULT_TEST,
        "tests": tests,
    }
    (directory / "source.json").write_text(json.dumps(config))
    (directory / "provider.cjs").write_text(PROMPTFOO_PROVIDER)
    features = ("TELEMETRY", "UPDATE", "SHARING", "REMOTE_GENERATION")
    run_command(
        directory,
        find_node(),
        CACHE / PROMPTFOO / "node_modules/promptfoo/dist/src/entrypoint.js",
        *[
            "eval",
            "-c",
            "source.json",
            "-o",
            "results.json",
            "--no-cache",
            "--no-table",
            "--no-write",
        ],
        exit_codes=(0, 100),
        PROMPTFOO_CONFIG_DIR=str(directory / "promptfoo"),
        **{f"PROMPTFOO_DISABLE_{feature}": "1" for feature in features},
    )
    results = json.loads((directory / "results.json").read_text())["results"]["results"]
    return [result["success"] for result in sorted(results, key=lambda each: each["testIdx"])]


def score_with_inspect(directory, tests):
    install(INSPECT)
    (directory / "source.jsonl").write_text("".join(json.dumps(test) + "\n" for test in tests))
    run_command(directory, get_python_path(INSPECT), Path(__file__).with_name("inspect_driver.py"))
    return json.loads((directory / "verdicts.json").read_text())


def score_with_evals(directory, kind):
    """Each case's outcome, in the order of the source file."""
    (directory / "application.py").write_text(APPLICATION)
    (directory / "suite.yaml").write_text(SUITE)
    [source] = directory.glob("source.*")
    options = ["--check", "number"] if kind == "number" else []
    run_command(directory, "git", "init", "-q")
    run_command(directory, "evals", "import", source, "--out", "cases.jsonl", *options)
    run_command(directory, "git", "add", ".")
    identity = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com"]
    run_command(directory, "git", *identity, "commit", "-qm", "Add the cases")
    run_command(directory, "evals", "run", "suite.yaml", exit_codes=(0, 1, 3))
    run_command(directory, "evals", "export", "suite.yaml", "--out", "draws.csv")
    with (directory / "draws.csv").open(encoding="utf-8-sig", newline="") as file:
        outcomes = {row["id"]: row["outcome"] for row in csv.DictReader(file)}
    with (directory / "cases.jsonl").open() as file:
        return [outcomes[json.loads(line)["id"]] for line in file]


def compare_verdicts(kind, pair_count, seed, example_count):
    random = Random(seed)
    generated = [GENERATORS[kind](random, index) for index in range(pair_count)]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "answers.json").write_text(json.dumps([pair.answer for pair in generated]))
        score_with_peer = score_with_promptfoo if kind == "promptfoo" else score_with_inspect
        verdicts = score_with_peer(directory, [pair.test for pair in generated])
        outcomes = score_with_evals(directory, kind)
    disagreements = defaultdict(list)
    for pair, passed, outcome in zip(generated, verdicts, outcomes, strict=True):
        if outcome != ("pass" if passed else "fail"):
            disagreements[pair.form, outcome].append(pair)
    total = sum(map(len, disagreements.values()))
    print(f"{kind}: {pair_count} pairs, {sum(verdicts)} pass in the peer, {total} disagreements")
    for (form, outcome), group in sorted(disagreements.items()):
        print(f"  {form!r}: {len(group)} where ours is {outcome}")
        for pair in group[:example_count]:
            print(f"    {pair.answer!r} against {pair.test.get('target', pair.test)!r}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kinds", nargs="*", choices=GENERATORS, help="Default: all.")
parser.add_argument("--pairs", type=int, default=400)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--examples", type=int, default=3, help="Printed for each disagreeing form.")
if __name__ == "__main__":
    arguments = parser.parse_args()
    for selected_kind in arguments.kinds or GENERATORS:
        compare_verdicts(selected_kind, arguments.pairs, arguments.seed, arguments.examples)
