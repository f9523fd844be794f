"""The work that every tool is given. The fake provider counts four characters as one token.

The generator reads 1,800 tokens: a 1,400-token system prompt and a 400-token question. The judge
reads 2,500, plus the tool's own framing: a 1,700-token rubric, the question and a 400-token answer.
"""

import json
import subprocess
from pathlib import Path

GENERATOR, JUDGE = "gpt-4o-mini", "claude-sonnet-4-5"
BAD_EVERY = 5


def extend_to_tokens(opening: str, sentence: str, tokens: int) -> str:
    characters = tokens * 4
    return (opening + sentence * (characters // len(sentence) + 1))[: characters - 1] + "."


SYSTEM_PROMPT = extend_to_tokens(
    "You answer questions about orders. ", "Keep to the shop's policies. ", 1400
)
RUBRIC = extend_to_tokens(
    "Pass an answer that helps. ", "Fail one that strays from the policies. ", 1700
)

SUITE = f"""\
version: 1
dataset: cases.jsonl
generation:
  model: {GENERATOR}
  prompt: system.md
judge:
  model: {JUDGE}
  prompt: rubric.md
thresholds:
  block_release_below: 78.0
"""


def is_bad(number: int) -> bool:
    return number % BAD_EVERY == BAD_EVERY - 1


def build_question(number: int) -> str:
    mark = " #bad" if is_bad(number) else ""
    return extend_to_tokens(
        f"Where is order {number}?{mark} ", "It was due to arrive last week. ", 400
    )


def compute_expected_score(cases: int) -> float:
    return 100 * sum(not is_bad(number) for number in range(cases)) / cases


def write_files(directory: Path, cases: int) -> None:
    """The prompt, the rubric and the cases, which the other tools read too."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "system.md").write_text(SYSTEM_PROMPT)
    (directory / "rubric.md").write_text(RUBRIC)
    with (directory / "cases.jsonl").open("w") as file:
        for number in range(cases):
            file.write(json.dumps({"id": f"case-{number}", "input": build_question(number)}) + "\n")


def write_suite(directory: Path, cases: int) -> Path:
    """Make `directory` a git repository with the suite committed, and return the suite file."""
    suite = Path(directory) / "suites/workload/suite.yaml"
    write_files(suite.parent, cases)
    suite.write_text(SUITE)
    git = ["git", "-C", str(directory), "-c", "user.name=Benchmark"]
    git += ["-c", "user.email=benchmark@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init", "-qb", "main"], ["add", "suites"], ["commit", "-qm", "Add the workload"]):
        subprocess.run([*git, *step], check=True)
    return suite
