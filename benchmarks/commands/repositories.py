"""Builds one scratch repository and its store: python -m benchmarks.commands.repositories NAME DIR.

Each has four real merges, of which one breaks three segments and the next mends them.
"""

import json
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from eval_pipeline_tests.support import workload

SUITE = "suites/shop/suite.yaml"
GOOD, BAD = "main~4", "main~1"
MERGED = ("main~5", GOOD, BAD, "main")
SEGMENTS, WEEKLY_CASES, YEAR_S = 40, 3000, 365 * 86400
# Outside the repository, so that its working tree stays clean.
VARIANT_PROMPT, TRAFFIC_FILE, TRAFFIC_RECORDS = "../variant.md", "../requests.jsonl", 2000
BREAKAGE = "{% if metadata.topic < 3 %}#bad{% endif %}"
MORE_SETTINGS = """\
  alert_on_drop_from_trailing_mean: 4.0
large_dataset: large.jsonl
traffic_sample: large.jsonl
watch:
  default_feeds: false
"""


class Shape(NamedTuple):
    title: str
    cases: int
    commits: int
    # The length of the store's backdated history.
    days: int = 0


SHAPES = {
    "new": Shape("New store", 400, 6),
    "month": Shape("A month's store", 400, 135, 30),
    "year": Shape("A year's store", 400, 1602, 365),
    "large": Shape("4,000 cases", 4000, 6),
}


def build_case(number: int) -> dict:
    topic = number // workload.BAD_EVERY % SEGMENTS
    return {
        "id": f"case-{number}",
        "input": workload.build_question(number),
        "segment": f"topic-{topic}",
        "metadata": {"topic": topic},
    }


def build_labelled_row(number: int) -> dict:
    bad = workload.is_bad(number)
    answer = "ANSWER-BAD" if bad else "ANSWER-GOOD"
    return build_case(number) | {"output": answer, "label": "fail" if bad else "pass"}


def to_json_lines(make, count: int) -> str:
    return "".join(json.dumps(make(number)) + "\n" for number in range(count))


def write_history(root: Path, shape: Shape) -> None:
    first = {
        "suite.yaml": workload.SUITE + MORE_SETTINGS,
        "rubric.md": workload.RUBRIC,
        "cases.jsonl": to_json_lines(build_case, shape.cases),
        "large.jsonl": to_json_lines(build_case, WEEKLY_CASES),
        "labels.jsonl": to_json_lines(build_labelled_row, 100),
    }
    stream = []
    for number in range(shape.commits):
        later = shape.commits - 1 - number
        prompt = f"{workload.SYSTEM_PROMPT} Edition {number}. " + BREAKAGE * (later == 1)
        at = int(time.time() - later * YEAR_S / SHAPES["year"].commits)
        stream += ["commit refs/heads/main", f"committer Developer <dev@example.com> {at} +0000"]
        stream += ["data 15", "Edit the prompt"]
        for name, text in (({} if number else first) | {"system.md": prompt}).items():
            stream += [f"M 644 inline suites/shop/{name}", f"data {len(text)}", text]
    root.mkdir(parents=True)
    git = ["git", "-C", str(root)]
    subprocess.run([*git, "init", "-qb", "main"], check=True)
    subprocess.run([*git, "fast-import", "--quiet"], input="\n".join(stream).encode(), check=True)
    subprocess.run([*git, "reset", "-q", "--hard"], check=True)


def commit_regression(root: Path) -> None:
    with (root / SUITE).with_name("system.md").open("a") as prompt:
        prompt.write(BREAKAGE)
    git = ["git", "-c", "user.name=Developer", "-c", "user.email=dev@example.com"]
    subprocess.run([*git, "commit", "-qam", "Edit the prompt"], cwd=root, check=True)


def configure_labels(root: Path) -> None:
    suite = root / SUITE
    suite.write_text(suite.read_text().replace("judge:\n", "judge:\n  labels: labels.jsonl\n"))


def write_variant_prompt(root: Path) -> None:
    prompt = (root / SUITE).with_name("system.md").read_text()
    (root / VARIANT_PROMPT).write_text(f"{prompt} Be brief.")


def write_traffic(root: Path) -> None:
    timestamp = (datetime.now(UTC) - timedelta(days=1)).isoformat()

    def build_record(number: int) -> dict:
        row = build_labelled_row(number)
        return {key: row[key] for key in ("id", "input", "output")} | {"timestamp": timestamp}

    (root / TRAFFIC_FILE).write_text(to_json_lines(build_record, TRAFFIC_RECORDS))


def build(name: str, root: Path) -> None:
    from benchmarks.commands.year import fill_history
    from eval_pipeline import api

    write_history(root, SHAPES[name])
    for ref in MERGED:
        api.run(root / SUITE, ref)
    api.run(root / SUITE, "main", "tripwire")
    if days := SHAPES[name].days:
        api.run(root / SUITE, "main", "weekly")
        fill_history(root, days)


if __name__ == "__main__":
    build(sys.argv[1], Path(sys.argv[2]))
