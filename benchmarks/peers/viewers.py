"""Time opening one run in Chromium, in `evals view` and in promptfoo's and Inspect's viewers.

Each tool scores the workload against the fake provider, then serves its result on loopback.
A time runs from navigation, with an empty browser cache, until a case's input is visible.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import httpx

from benchmarks.peers.installs import get_python_path, install
from benchmarks.peers.measure import build_environment, run_timed, start_fake_provider
from benchmarks.peers.rows import INSPECT, PRODUCT, PROMPTFOO
from benchmarks.peers.tools import STDOUT, Launch, prepare
from eval_pipeline_tests.support.postgres import find_free_port
from eval_pipeline_tests.support.web import open_browser_page

CONCURRENCY, REPEAT_COUNT, TIMEOUT_S = 32, 3, 180
MAX_TIME_RATIO = 0.5


def score_workload(tool: str, directory: Path, cases: int, env: dict[str, str]) -> Launch:
    """Return the launch of `tool`, which is run unless `directory` already has its result."""
    with tempfile.TemporaryDirectory() as scratch:
        is_scored = (directory / "scored").exists()
        launch = prepare(
            tool, Path(scratch) if is_scored else directory / "work", cases, CONCURRENCY
        )
    if not is_scored:
        run_timed(launch, directory, env)
        assert launch.read(directory).scored == cases, f"{tool} did not score every case"
        (directory / "scored").touch()
    return launch


def build_viewer_command(tool: str, directory: Path, launch: Launch) -> tuple[list, str]:
    """Return the viewer's command, without its port, and the path of the run's page."""
    if tool == PRODUCT:
        run_id = json.loads((directory / STDOUT).read_text())["run_id"]
        return [launch.command[0], "view"], f"/runs/{run_id}"
    if tool == PROMPTFOO:
        return [*launch.command[:2], "view", "--no"], "/eval"
    [log] = (directory / "work/logs").glob("*.eval")
    return [get_python_path(tool).with_name("inspect"), "view", "start"], f"/#/logs/{log.name}"


def measure_viewer(tool: str, directory: Path, cases: int, provider_url: str) -> list[float]:
    """Return the seconds of the first opening after the viewer starts, and of the repeats."""
    env, port = build_environment(tool, provider_url, directory), find_free_port()
    launch = score_workload(tool, directory, cases, env)
    command, path = build_viewer_command(tool, directory, launch)
    url, durations = f"http://127.0.0.1:{port}", []
    with subprocess.Popen(
        [*command, "--port", str(port)],
        cwd=directory / "work",
        env=env | launch.env,
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
    ) as server:
        try:
            with httpx.Client(transport=httpx.HTTPTransport(retries=9), trust_env=False) as client:
                client.get(f"{url}/favicon.ico", timeout=TIMEOUT_S)
            for _ in range(1 + REPEAT_COUNT):
                with open_browser_page() as page:
                    started = time.perf_counter()
                    page.goto(url + path, wait_until="commit", timeout=TIMEOUT_S * 1000)
                    first_input = page.get_by_text("Where is order").filter(visible=True).first
                    first_input.wait_for(timeout=TIMEOUT_S * 1000)
                    durations.append(time.perf_counter() - started)
                    page.screenshot(path=directory / "screenshot.png")
        finally:
            server.terminate()
    return durations


def main() -> None:
    tools = [PRODUCT, PROMPTFOO, INSPECT]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=3000)
    parser.add_argument("--tools", nargs="+", choices=tools, default=tools)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep and reuse the runs here")
    options = parser.parse_args()
    times = {}
    print("| Seconds | First opening | Later, median |\n| --- | ---: | ---: |")
    with (
        tempfile.TemporaryDirectory(prefix="evals-viewers-") as scratch,
        start_fake_provider("--gen-latency 0 --judge-latency 0") as url,
    ):
        for tool in options.tools:
            if tool != PRODUCT:
                install(tool)
            directory = (options.keep or Path(scratch)).resolve() / f"{tool}-{options.cases}"
            first, *later = measure_viewer(tool, directory, options.cases, url)
            times[tool] = first, median(later)
            print(f"| {tool} | {first:.2f} | {median(later):.2f} |", flush=True)
    if (own_times := times.pop(PRODUCT, None)) and times:
        ratios = [own / min(each[i] for each in times.values()) for i, own in enumerate(own_times)]
        print(f"| Ratio to the faster peer | {ratios[0]:.2f} | {ratios[1]:.2f} |")
        sys.exit(max(ratios) > MAX_TIME_RATIO)


if __name__ == "__main__":
    main()
