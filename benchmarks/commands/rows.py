"""The commands, in an order in which none spoils the store for a later one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.commands.repositories import (
    BAD,
    GOOD,
    SUITE,
    TRAFFIC_FILE,
    VARIANT_PROMPT,
    commit_regression,
    configure_labels,
    write_traffic,
    write_variant_prompt,
)


class Row(NamedTuple):
    name: str
    # OUT stands for a path that does not exist yet, RUN for the newest run's id, and DAYS for a
    # quarter of the store's history.
    arguments: str
    status: int = 0
    # Whether doing it again is the same work.
    repeatable: bool = True
    # Otherwise it is timed on the first size alone.
    depends_on_size: bool = True
    prepare: Callable[[Path], None] = lambda _root: None


def _on_suite(name: str, more: str = "", **options: Any) -> Row:
    command, *flags = name.split()
    return Row(name, " ".join([command, SUITE, *flags, more]), **options)


COMMANDS = [
    Row("--help", "--help"),
    _on_suite("gate", "--sha main"),
    Row("watchdog", "watchdog"),
    _on_suite("compare", f"{GOOD} {BAD}", status=1),
    _on_suite("compare --html", f"OUT {GOOD} {BAD}", status=1),
    _on_suite("history"),
    _on_suite("report", "--sha main"),
    _on_suite("show", "case-4 --lane merge"),
    _on_suite("export", "--out OUT.csv --limit 10"),
    Row("alerts", "alerts"),
    Row("validate", "validate"),
    _on_suite("health"),
    _on_suite("plan"),
    _on_suite("run", "--sha main"),
    _on_suite("noise --history"),
    _on_suite("run --lane smoke", repeatable=False),
    _on_suite("attribute", f"--sha {BAD} --good {GOOD}", repeatable=False),
    _on_suite("bisect", f"{GOOD} {BAD} --yes", repeatable=False),
    _on_suite("pairwise", f"{GOOD} {BAD}", repeatable=False),
    _on_suite("calibrate", "suites/shop/labels.jsonl", repeatable=False, depends_on_size=False),
    _on_suite("compare --confirm", f"{GOOD} {BAD}", status=1, repeatable=False),
    _on_suite("run --against", f"{GOOD} --lane smoke", repeatable=False),
    _on_suite(
        "experiment",
        f"--prompt suites/shop/system.md --prompt {VARIANT_PROMPT}",
        repeatable=False,
        prepare=write_variant_prompt,
    ),
    _on_suite("traffic", f"{TRAFFIC_FILE} --no-batch", repeatable=False, prepare=write_traffic),
    Row("publish", "publish --sha main", repeatable=False),
    Row("poll --merges", "poll --merges", repeatable=False),
    Row("migrate", "migrate", depends_on_size=False),
    Row("schema", "schema", depends_on_size=False),
]

# After the API, the sensors and the UI, since these change what those would find.
CHANGES = [
    # Before an incident opens, which exempts its suite.
    Row("prune --dry-run", "prune --dry-run --days DAYS"),
    Row("prune", "prune --days DAYS", repeatable=False),
    Row(
        "run, a tripwire that pages",
        f"run {SUITE} --sha main --lane tripwire",
        repeatable=False,
        prepare=commit_regression,
    ),
    _on_suite("accept", "--reason Timing --who operator", repeatable=False),
    _on_suite("regrade", repeatable=False, prepare=configure_labels),
    _on_suite("select-smoke", repeatable=False),
    _on_suite("select-tripwire", repeatable=False),
    _on_suite("override", f"--sha {BAD} --reason Timing --who operator", repeatable=False),
    _on_suite("quarantine", "case-4 --reason Timing --who operator --days 1", repeatable=False),
    Row("void", "void RUN --reason Timing --who operator", repeatable=False),
    Row("event", "event Timing", repeatable=False),
    Row("import", "import suites/shop/cases.jsonl --out OUT.jsonl"),
    _on_suite("add-case", "--input Hello --segment topic-1", repeatable=False),
    _on_suite("freeze", repeatable=False),
    Row("init", "init other", repeatable=False, depends_on_size=False),
    Row("demo", "demo", repeatable=False, depends_on_size=False),
]

# Seconds on a store with a history.
LIMITS = {"--help": 1, "gate": 1, "watchdog": 1, "compare": 2, "history": 2}
TICK_LIMIT, PAGE_LIMIT, SEARCH_LIMIT = 2, 0.3, 1
MAX_RUN_SLOWDOWN = 0.1
