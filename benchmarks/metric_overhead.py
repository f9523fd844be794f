"""Times a run and the gate with ten metrics and with none: python -m benchmarks.metric_overhead

The ten are accuracy, macro-F1, weighted F1 and the means of seven numbers that the application
reports. Each has a gate. The application answers at once, so its own time hides no overhead.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.commands.timing import Timing, measure_process

NUMBER_NAMES = [f"number_{index}" for index in range(7)]
LABEL_COUNT = 20
APPLICATION = """
def answer(case):
    index = int(case["input"])
    label = f"label-{{(index + (index % 7 == 0)) % {label_count}}}"
    return {{"output": label, "scores": {{name: index % 101 / 100 for name in {names!r}}} or None}}
"""
EVALS = (sys.executable, "-m", "eval_pipeline.cli")
GIT = ("git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com")


def write_project(directory: Path, case_count: int, *, has_metrics: bool) -> None:
    names = NUMBER_NAMES if has_metrics else []
    gates = [{"metric": f"mean:{name}", "min": 0.1} for name in names]
    gates += [{"metric": name, "min": 50} for name in ("accuracy", "macro_f1", "weighted_f1")]
    numbers = [{"type": "reported", "name": name, "scale": [0, 1]} for name in names]
    suite = {
        "version": 1,
        "dataset": "cases.jsonl",
        "generation": {"python": "application:answer"},
        "checks": [{"type": "equals"}, *numbers],
        "thresholds": {"block_release_below": 50},
    } | ({"metrics": ["classification"], "gates": gates} if has_metrics else {})
    cases = (
        {"id": f"c{n}", "input": n, "expected": f"label-{n % LABEL_COUNT}", "segment": f"s{n % 11}"}
        for n in range(case_count)
    )
    (directory / "suite.yaml").write_text(json.dumps(suite))
    (directory / "cases.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))
    (directory / "application.py").write_text(
        APPLICATION.format(label_count=LABEL_COUNT, names=names)
    )
    (directory / ".gitignore").write_text("__pycache__\n")
    for arguments in (("init", "-qb", "main"), ("add", "-A"), ("commit", "-qm", "Add the suite")):
        subprocess.run([*GIT, *arguments], cwd=directory, check=True)


def measure_project(case_count: int, *, has_metrics: bool) -> tuple[Timing, Timing]:
    """Return the time of `evals run`, and the least of three times of `evals gate`."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_project(directory, case_count, has_metrics=has_metrics)
        run = measure_process([*EVALS, "run", "suite.yaml"], directory, 0)
        gate = [*EVALS, "gate", "suite.yaml", "--sha", "HEAD"]
        return run, min(measure_process(gate, directory, 0) for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=30_000)
    case_count = parser.parse_args().cases
    for label, has_metrics in (("no metrics", False), ("ten metrics", True)):
        run, gate = measure_project(case_count, has_metrics=has_metrics)
        print(
            f"{label}: run {run.wall:.1f} s (CPU {run.cpu:.1f} s), "
            f"gate {gate.wall:.2f} s (CPU {gate.cpu:.2f} s)",
            flush=True,
        )


if __name__ == "__main__":
    main()
