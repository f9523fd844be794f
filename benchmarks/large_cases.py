"""Peak memory and the page's size for cases with 200 kB of context each, few and many.

    python -m benchmarks.large_cases

The larger run needs about 2 GB of scratch space, which is freed at the end.
"""

import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks.peers.measure import STDOUT, build_environment, run_timed, start_fake_provider
from benchmarks.peers.rows import PRODUCT
from benchmarks.peers.tools import Launch
from eval_pipeline_tests.support import workload
from eval_pipeline_tests.support.project import EVALS

COUNTS = (500, 5000)
CONTEXT_TOKENS = 50_000


def write_suite(root: Path, count: int) -> Path:
    suite = workload.write_suite(root, 1)
    (suite.parent / "system.md").write_text("Answer from this: {{ context }}")
    with (suite.parent / "cases.jsonl").open("w") as file:
        for number in range(count):
            context = workload.extend_to_tokens(
                f"Order {number}. ", "It left the depot. ", CONTEXT_TOKENS
            )
            case = {
                "id": f"case-{number}",
                "input": workload.build_question(number),
                "context": context,
            }
            file.write(json.dumps(case) + "\n")
    git = ["git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com"]
    subprocess.run([*git, "commit", "--no-gpg-sign", "-qam", "Add context"], cwd=root, check=True)
    return suite


def measure(count: int, url: str) -> str:
    with tempfile.TemporaryDirectory(prefix="evals-large-cases-") as scratch:
        directory = Path(scratch)
        suite, page = write_suite(directory / "work", count), directory / "report.html"
        command = [*EVALS, "run", str(suite), "--html", str(page), "--json"]
        launch = Launch(command=command, env={}, read=None)
        seconds, peak_mb = run_timed(launch, directory, build_environment(PRODUCT, url, directory))
        run = json.loads((directory / STDOUT).read_text() or "{}")
        if run.get("status") != "complete" or run["score"] != workload.compute_expected_score(
            count
        ):
            raise SystemExit(
                f"wrong result: {run}\n{(directory / 'stderr.txt').read_text()[-1500:]}"
            )
        return f"| {count:,} | {peak_mb:.0f} | {page.stat().st_size / 1e6:.2f} | {seconds:.0f} |"


if __name__ == "__main__":
    print("| Cases | Peak memory, MB | Page, MB | Seconds |\n| ---: | ---: | ---: | ---: |")
    with start_fake_provider("--gen-latency 0 --judge-latency 0") as address:
        for cases in COUNTS:
            print(measure(cases, address), flush=True)
