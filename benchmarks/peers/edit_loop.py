"""Times a smoke run and a save under --watch, beside promptfoo on the same 24 cases.

Run it with: python -m benchmarks.peers.edit_loop

The provider has no latency. Each figure is a median, after one run that is not timed. promptfoo
keeps its cache, and runs all cases at once with no table or progress bar.
"""

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers.installs import install
from benchmarks.peers.measure import build_environment, start_fake_provider
from benchmarks.peers.rows import PRODUCT, PROMPTFOO
from benchmarks.peers.tools import prepare_promptfoo
from eval_pipeline_tests.support import workload

CASE_COUNT = 24
TIMEOUT_S = 600
# Lets a tool install its file watches, and end its debounce interval, before a save.
IDLE_S = 1.5
APPLICATION = """
def answer(case):
    return "no" if "#bad" in case["input"] else "yes, version {version}"

def call_api(prompt, options, context):
    return {{"output": answer({{"input": prompt}})}}
"""
SCORE_PATTERNS = {PRODUCT: r"Score +([\d.]+)", PROMPTFOO: r"passed \(([\d.]+)%\)"}
# The last line of a result.
END_PATTERNS = {PRODUCT: r"^Diffs ", PROMPTFOO: r"^Duration"}


@dataclass(frozen=True)
class Project:
    tool: str
    directory: Path
    command: list[str | Path]
    environment: dict[str, str]
    # Saves version N of the prompt or of the application.
    save_version: Callable[[int], object]


def write_project(tool: str, home: Path, url: str, *, has_application: bool) -> Project:
    directory, environment = home / "work", build_environment(tool, url, home)
    checks = [{"type": "contains", "value": "yes"}]
    if tool == PRODUCT:
        suite = workload.write_suite(directory, CASE_COUNT)
        command = [Path(sys.executable).with_name("evals"), "run", suite, "--lane", "smoke"]
        prompt_path = suite.with_name("system.md")
        if has_application:
            spec = {"dataset": "cases.jsonl", "generation": {"python": "application:answer"}}
            suite.write_text(json.dumps({"version": 1, **spec, "checks": checks}))
    else:
        workload.write_files(directory, CASE_COUNT)
        launch = prepare_promptfoo(directory, CASE_COUNT, None)
        command = [*launch.command, "--no-table", "--no-progress-bar"]
        # Its concurrency is also the number of Python processes that it starts.
        command += ["-j", "1" if has_application else str(CASE_COUNT)]
        environment |= launch.env | {"PROMPTFOO_PYTHON": sys.executable}
        prompt_path, config_path = directory / "prompt.json", directory / "promptfooconfig.json"
        if has_application:
            config = json.loads(config_path.read_text())
            config |= {"providers": ["file://application.py"], "defaultTest": {"assert": checks}}
            config_path.write_text(json.dumps(config))
    prompt = prompt_path.read_text()

    def save_version(version: int) -> None:
        if has_application:
            (directory / "application.py").write_text(APPLICATION.format(version=version))
        else:
            prompt_path.write_text(prompt.replace("You answer", f"Version {version}. You answer"))

    save_version(0)
    command += ["--no-cache"] * has_application
    return Project(tool, directory, command, environment, save_version)


def verify_score(tool: str, output: str) -> None:
    match = re.search(SCORE_PATTERNS[tool], output)
    if not match or abs(float(match[1]) - workload.compute_expected_score(CASE_COUNT)) > 0.1:
        sys.exit(f"{tool} did not print the expected score:\n{output}")


def start_tool(project: Project, *options: str) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [*project.command, *options],
        cwd=project.directory,
        env=project.environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def measure_runs(project: Project, repeat_count: int) -> list[float]:
    """Return the seconds from start to exit of each run but the first, which fills the caches."""
    durations = []
    for _ in range(repeat_count + 1):
        started_at = time.perf_counter()
        output, _ = start_tool(project).communicate(timeout=TIMEOUT_S)
        durations.append(time.perf_counter() - started_at)
        verify_score(project.tool, output)
    return durations[1:]


def measure_saves(project: Project, repeat_count: int) -> list[float]:
    """Return the seconds from each save to the last line of its result."""

    def read_result() -> None:
        output = ""
        for line in process.stdout:
            output += line
            if re.search(END_PATTERNS[project.tool], line):
                break
        verify_score(project.tool, output)

    def stop_tool() -> None:
        os.killpg(process.pid, signal.SIGKILL)

    durations = []
    with start_tool(project, "--watch") as process:
        timer = threading.Timer(TIMEOUT_S, stop_tool)
        timer.start()
        try:
            read_result()
            for version in range(1, repeat_count + 1):
                time.sleep(IDLE_S)
                started_at = time.perf_counter()
                project.save_version(version)
                read_result()
                durations.append(time.perf_counter() - started_at)
        finally:
            timer.cancel()
            stop_tool()
    return durations


ROWS = {
    "cached": ("Smoke run, model and judge, cached", measure_runs, False),
    "python": ("Smoke run, Python target, uncached", measure_runs, True),
    "watch-prompt": ("Save of the prompt, model and judge", measure_saves, False),
    "watch-python": ("Save of the Python target", measure_saves, True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    install(PROMPTFOO)
    print("| Seconds | `evals run` | promptfoo | Ratio |\n|---|---:|---:|---:|", flush=True)
    with start_fake_provider("--gen-latency 0 --judge-latency 0") as url:
        for label, measure, has_application in map(ROWS.get, options.rows):
            medians = []
            for tool in (PRODUCT, PROMPTFOO):
                with tempfile.TemporaryDirectory(prefix="evals-peers-") as home:
                    project = write_project(tool, Path(home), url, has_application=has_application)
                    medians.append(statistics.median(measure(project, options.repeats)))
            ours, theirs = medians
            print(f"| {label} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
