"""CPU time and size of the reports on large runs: python -m benchmarks.reports"""

import os
import random
import tempfile
from pathlib import Path

from eval_pipeline_tests.support.project import SUITE, Project
from eval_pipeline_tests.support.scripted_application import (
    build_cases,
    score_answers,
    set_up_scripted_suite,
)

# Cases, and the characters of context in each.
SIZES = ((400, 0), (30_000, 0), (1_000, 200_000))
WORDS = ["order", "parcel", "refund", "days", "return", "within", "your", "the", "will", "arrive"]


def generate_answers(count: int, seed: int) -> dict[str, str]:
    """Sixty words each, all reworded between seeds. One in ten fails."""
    rng = random.Random(seed)
    return {
        f"c{n}": " ".join(rng.choices(WORDS, k=60)) + " ok" * (rng.random() > 0.1)
        for n in range(count)
    }


def measure(directory: Path, count: int, context: int) -> None:
    project = Project(directory / "project", None)
    set_up_scripted_suite(
        project, [case | {"context": "x" * context} for case in build_cases(count, segments=40)]
    )
    base, head = (
        score_answers(project, generate_answers(count, seed), lane="release") for seed in (1, 2)
    )
    page, table = directory / "report.html", directory / "draws.parquet"
    for label, file, arguments in (
        ("compare", None, ("compare", SUITE, base.sha, head.sha)),
        ("compare --html", page, ("compare", SUITE, base.sha, head.sha, "--html", page)),
        ("history", None, ("history", SUITE)),
        ("export", table, ("export", head.id, "--out", table)),
    ):
        with project.start(*arguments) as process:
            _, status, usage = os.wait4(process.pid, 0)
            assert os.waitstatus_to_exitcode(status) in (0, 1), process.stderr.read()
        size = f"{file.stat().st_size / 1e6:.2f} MB" if file else ""
        cpu_s = usage.ru_utime + usage.ru_stime
        print(f"{count:>6} cases {context:>7} context  {label:15} {cpu_s:5.1f} s CPU  {size}")
    project.close()


if __name__ == "__main__":
    for count, context in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), count, context)
