"""What `evals plan` predicts, against the fake provider's bill for the next run.

python -m benchmarks.plan_accuracy [CASES]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from eval_pipeline_tests.support.project import EVALS
from eval_pipeline_tests.support.provider import FakeProvider
from eval_pipeline_tests.support.workload import write_suite


def main(cases: int) -> None:
    with tempfile.TemporaryDirectory() as directory, FakeProvider() as provider:
        suite = write_suite(Path(directory), cases)
        local = {name: value for name, value in os.environ.items() if not name.startswith("EVALS_")}

        def run_evals(command: str) -> bytes:
            words = [*EVALS, command, str(suite), "--json"]
            environment = local | provider.env | {"CI": ""}
            return subprocess.check_output(words, env=environment, stderr=subprocess.DEVNULL)

        for when in ("before any run", "after one run"):
            predicted, before = json.loads(run_evals("plan"))["cost_per_run_usd"], provider.ledger()
            run_evals("run")
            billed = provider.ledger()["usd"] - before["usd"]
            print(f"{when}: ${predicted:.4f} for ${billed:.4f}, {predicted / billed - 1:+.1%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 400)
