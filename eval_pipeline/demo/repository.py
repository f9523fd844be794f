"""The demo's scratch repository: the assistant, its data, its suite and three commits."""

import json
import os
import subprocess
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from eval_pipeline.answer import Json
from eval_pipeline.demo.cases import (
    LANGUAGES,
    TOWNS,
    UNITS,
    build_policies,
    format_json_lines,
    generate_cases,
    load_phrases,
)
from eval_pipeline.errors import InvalidInputError
from eval_pipeline.suite.loading import load_suite
from eval_pipeline.suite.lock import freeze_suite

SUITE_PATH = "suites/support/suite.yaml"
SUITE = """\
version: 1
dataset: cases.jsonl
generation:
  python: assistant:answer
checks:
  - {not_contains: "@example.com", name: no_contact_details, hazard: true}
thresholds:
  block_release_below: 70.0
  alert_below: 70.0
  alert_on_drop_from_trailing_mean: 4.0
"""
# Each commit's subject, and the one edit in which its assistant differs from the packaged one.
HISTORY = (
    ("Answer from the policies and the order system", "@cache\ndef build_index", "def build_index"),
    ("Cache the search index", "", ""),
    ("Speed up long attachments", "attachment.splitlines()", "attachment.splitlines()[:40]"),
)
# The segment that the last commit breaks.
BROKEN_SEGMENT = "long_statement"


@dataclass(frozen=True)
class DemoCommit:
    """One commit of the demo repository."""

    sha: str
    subject: str


def _select_cases() -> list[Json]:
    """Return the frozen set with English cases in BROKEN_SEGMENT, which the demo displays."""
    frozen, large = generate_cases()
    others = [case for case in frozen if not case["segment"].startswith(BROKEN_SEGMENT)]
    english = [case for case in frozen + large if case["segment"] == f"{BROKEN_SEGMENT}_en"]
    return others + english[: len(frozen) - len(others)]


def _adapt_case(case: Json) -> Json:
    """Remove what the assistant looks up itself from `case`, and drop its segment's language."""
    intent = case["segment"].rpartition("_")[0]
    withheld = ("tool_results", "context") if intent in UNITS else ("tool_results",)
    return {key: value for key, value in case.items() if key not in withheld} | {"segment": intent}


def _build_tool_results(cases: list[Json]) -> Json:
    """Return each tool's results in `cases`, by order id or parcel id."""
    tool_results: Json = {"get_order": {}, "track_parcel": {}, "cancel_order": {}}
    for results in (case.get("tool_results", {}) for case in cases):
        order = results.get("get_order", {})
        if "order_id" not in order:
            continue
        tool_results["get_order"][order["order_id"]] = order
        if "parcel_id" in order:
            scan = results.get("track_parcel", {"last_scan": TOWNS[0]})
            tool_results["track_parcel"][order["parcel_id"]] = scan
        if "cancel_order" in results:
            tool_results["cancel_order"][order["order_id"]] = results["cancel_order"]
    return tool_results


def _write_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def _run_git(root: Path, *arguments: str) -> str:
    """Run git without the user's identity, hooks or signing, and return its output."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    identity = ["-c", "user.name=Demo", "-c", "user.email=demo@example.com"]
    try:
        return subprocess.check_output(
            ["git", *identity, *arguments], cwd=root, env=environment, text=True
        )
    except FileNotFoundError:
        raise InvalidInputError("The demo needs git, which is not on PATH. Install git.") from None


def build_demo_repository(root: Path) -> list[DemoCommit]:
    """Create the repository in the empty directory `root`. Return its commits, oldest first."""
    _run_git(root, "init", "--quiet", "--initial-branch", "main")
    cases = _select_cases()
    data = {"orders": _build_tool_results(cases)}
    for language in LANGUAGES:
        phrases = {key: load_phrases(language)[key] for key in ("cues", "replies")}
        data[language] = {"policies": build_policies(language), **phrases}
    for name, content in data.items():
        _write_file(
            root / "data" / f"{name}.json", json.dumps(content, ensure_ascii=False, indent=1)
        )
    suite = root / SUITE_PATH
    _write_file(suite, SUITE)
    _write_file(
        suite.with_name("cases.jsonl"), format_json_lines([_adapt_case(case) for case in cases])
    )
    _write_file(root / ".gitignore", "__pycache__/\n")
    freeze_suite(load_suite(suite, root))

    source = (files(__package__) / "assistant.py").read_text(encoding="utf-8")
    commits = []
    for subject, old, new in HISTORY:
        _write_file(root / "assistant.py", source.replace(old, new))
        _run_git(root, "add", "--all")
        _run_git(root, "commit", "--quiet", "--message", subject)
        commits.append(DemoCommit(_run_git(root, "rev-parse", "HEAD").strip(), subject))
    return commits
