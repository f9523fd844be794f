"""Times every command, API call and page, on stores of several sizes, on SQLite and Postgres.

What has a target, or can be repeated and takes under half a second, is the median of three.
The rest is timed once.
The fake provider has no latency, and no feeds are read. `worker` never ends, and has no row.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from benchmarks.commands import rows
from benchmarks.commands.postgres import copy_to_postgres
from benchmarks.commands.repositories import SHAPES
from benchmarks.commands.timing import QUICK_S, Timing, compute_median, measure_process
from benchmarks.commands.ui import measure_serve, measure_view
from benchmarks.peers.measure import ROOT, build_environment, start_fake_provider
from benchmarks.peers.rows import PRODUCT
from eval_pipeline.store.database import Store
from eval_pipeline.store.runs import find_runs
from eval_pipeline_tests.support.project import EVALS

# After a day the watchdog would find a kept store's tripwire silent.
CACHE_MAX_AGE_S = 86400
STORES = {"sqlite": "SQLite", "postgres": "Postgres"}
MIN_RETENTION_DAYS = 7


class Column(NamedTuple):
    """A copy of the repository of `size`, with its data in `store`."""

    size: str
    store: str
    root: Path
    database_url: str

    @property
    def title(self) -> str:
        return f"{SHAPES[self.size].title}, {STORES[self.store]}"

    def select_database(self) -> None:
        os.environ["EVALS_DATABASE_URL"] = self.database_url


def measure_calls(root: Path) -> dict[str, Timing]:
    command = [sys.executable, "-m", "benchmarks.commands.calls"]
    output = subprocess.check_output(command, cwd=root, env=os.environ | {"PYTHONPATH": str(ROOT)})
    return {name: Timing(*timing) for name, timing in json.loads(output).items()}


# By row name. None is for a command that failed.
Table = dict[str, dict[Column, Timing | None]]
# The steps that give several rows, by their names in --rows.
GROUPS = {"api": measure_calls, "view": measure_view, "serve": measure_serve}


def build_missing(cache_directory: Path, sizes: list[str]) -> None:
    builders = {}
    for name in sizes:
        built = cache_directory / f"{name}.built"
        if not built.exists() or time.time() - built.stat().st_mtime > CACHE_MAX_AGE_S:
            built.unlink(missing_ok=True)
            shutil.rmtree(cache_directory / name, ignore_errors=True)
            command = [
                sys.executable,
                "-m",
                "benchmarks.commands.repositories",
                name,
                cache_directory / name,
            ]
            builders[built] = subprocess.Popen(command, cwd=ROOT)
    for built, builder in builders.items():
        if builder.wait() == 0:
            built.touch()
    if not all(built.exists() for built in builders):
        sys.exit("a store could not be built")


def measure_once(row: rows.Row, column: Column) -> Timing | None:
    root = column.root
    column.select_database()
    row.prepare(root)
    days = max(SHAPES[column.size].days // 4, MIN_RETENTION_DAYS)
    arguments = row.arguments.replace("DAYS", str(days)).split()
    if "RUN" in arguments:
        with closing(Store.open(root)) as store:
            [newest] = find_runs(store, suite="shop", lane="merge", purpose="lane", limit=1)
        arguments[arguments.index("RUN")] = newest.id
    arguments = [each.replace("OUT", f"../{uuid4().hex}") for each in arguments]
    try:
        return measure_process([*EVALS, *arguments], root, row.status)
    except ChildProcessError as error:
        print(f"{row.name}: {error}", file=sys.stderr)
        return None


def measure_row(row: rows.Row, columns: list[Column]) -> dict[Column, Timing | None]:
    """The columns take turns, so that a busy moment does not fall on one of them."""
    columns = [each for each in columns if row.depends_on_size or each.size == columns[0].size]
    timings = {column: [measure_once(row, column)] for column in columns}
    for _ in range(2):
        for column, (first, *_) in timings.items():
            has_target = row.name in rows.LIMITS or (
                row.name == "run" and column.size in ("new", "year")
            )
            if first and row.repeatable and (has_target or first.wall < QUICK_S):
                timings[column].append(measure_once(row, column))
    return {key: compute_median(each) if all(each) else None for key, each in timings.items()}


def list_steps() -> list[tuple[str, rows.Row | None]]:
    """Return the name in --rows and the row of each step, in order. A group has no row."""
    commands, changes = (
        [(row.name.split()[0].strip("-,"), row) for row in each]
        for each in (rows.COMMANDS, rows.CHANGES)
    )
    return [*commands, *((name, None) for name in GROUPS), *changes]


def measure_all(columns: list[Column], selected_names: list[str]) -> Table:
    table: Table = defaultdict(dict)
    for name, row in list_steps():
        if name not in selected_names:
            continue
        print(row.name if row else name, file=sys.stderr)
        if row:
            table[row.name] = measure_row(row, columns)
            continue
        for column in columns:
            column.select_database()
            for part, timing in GROUPS[name](column.root).items():
                table[part][column] = timing
    return table


def check_target(name: str, timings: dict[Column, Timing | None]) -> str:
    walls = {(each.size, each.store): timing.wall for each, timing in timings.items() if timing}
    slowdowns = [
        wall / walls["new", store] - 1
        for (size, store), wall in walls.items()
        if size == "year" and ("new", store) in walls
    ]
    if name == "run" and slowdowns:
        slowdown, most = max(slowdowns), rows.MAX_RUN_SLOWDOWN
        verdict = "holds" if slowdown <= most else "MISSED"
        return f"at most {most:.0%} slower: {slowdown:+.0%}, {verdict}"
    prefixes = {"tick": rows.TICK_LIMIT, "page, search": rows.SEARCH_LIMIT, "page": rows.PAGE_LIMIT}
    limits = (limit for prefix, limit in prefixes.items() if name.startswith(prefix))
    limit = next(limits, rows.LIMITS.get(name))
    with_history = [wall for (size, _), wall in walls.items() if SHAPES[size].days]
    if limit and with_history:
        return f"under {limit} s: {'holds' if max(with_history) < limit else 'MISSED'}"
    return ""


def render_markdown(table: Table, columns: list[Column], cpu: bool) -> str:
    def format_cell(timing: Timing | None) -> str:
        if timing is None:
            return "FAILED"
        return f"{timing.wall:.2f}" + (f" ({timing.cpu:.2f})" if cpu and timing.cpu else "")

    lines = [["Seconds" + " (CPU)" * cpu, *(column.title for column in columns), "Target"]]
    lines.append(["---", *["---:"] * len(columns), "---"])
    for name, timings in table.items():
        cells = [format_cell(timings[each]) if each in timings else "" for each in columns]
        lines.append([name, *cells, check_target(name, timings)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def create_column(stack: ExitStack, size: str, store: str, source: Path, scratch: Path) -> Column:
    """The commands change a store, so each column has a copy of the repository `source`."""
    ignore = shutil.ignore_patterns(*([".evals"] if store == "postgres" else []))
    root = shutil.copytree(source, scratch / f"{size}-{store}", ignore=ignore)
    if store == "postgres":
        return Column(size, store, root, stack.enter_context(copy_to_postgres(source)))
    return Column(size, store, root, f"sqlite:///{root}/.evals/evals.db")


def main() -> None:
    names = list(dict.fromkeys(name for name, _ in list_steps()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep and reuse the stores here")
    parser.add_argument("--cpu", action="store_true", help="add CPU seconds, for a busy machine")
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=names,
        default=names,
        metavar="NAME",
        help="commands' names, or api; view includes the pages (default: all)",
    )
    parser.add_argument(
        "--sizes", nargs="+", choices=SHAPES, default=["month"], help="(default: month)"
    )
    parser.add_argument(
        "--stores", nargs="+", choices=STORES, default=list(STORES), help="(default: both)"
    )
    options = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="evals-commands-")))
        url = stack.enter_context(start_fake_provider("--gen-latency 0 --judge-latency 0"))
        variables = build_environment(PRODUCT, url, scratch) | {"SLACK_WEBHOOK_URL": f"{url}/slack"}
        os.environ.clear()
        os.environ.update(variables)
        cache_directory = (options.keep or scratch / "kept").resolve()
        build_missing(cache_directory, options.sizes)
        columns = [
            create_column(stack, size, store, cache_directory / size, scratch)
            for store, size in product(options.stores, options.sizes)
        ]
        os.sync()
        table = measure_all(columns, options.rows)
    output = render_markdown(table, columns, options.cpu)
    print(output)
    sys.exit("FAILED" in output or "MISSED" in output)


if __name__ == "__main__":
    main()
