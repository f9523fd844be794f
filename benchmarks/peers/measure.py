"""Measure one tool's run against its own fake provider: wall time, memory and the ledger."""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from benchmarks.peers.rows import PRODUCT, Row
from benchmarks.peers.tools import STDOUT, Launch, Reported, prepare
from eval_pipeline_tests.support.provider.handle import build_provider_environment
from eval_pipeline_tests.support.workload import compute_expected_score

ROOT = Path(__file__).parents[2]
SAMPLE_EVERY_S = 0.25
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Result:
    row: str
    tool: str
    concurrency: int | None
    cases: int
    seconds: float
    peak_mb: float
    lost: int
    score: float | None
    rate_limited: float
    bill_usd: float
    reported_usd: float | None

    @property
    def is_right(self) -> bool:
        """Every case scored, and to the score that the workload is known to have."""
        return not self.lost and abs(self.score - compute_expected_score(self.cases)) < 0.01


@contextmanager
def start_fake_provider(flags: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "eval_pipeline_tests.support.provider", "--port", str(port)]
    # Type validation would add the fake provider's CPU time to the measurement.
    command.append("--no-type-validation")
    with subprocess.Popen(command + shlex.split(flags), cwd=ROOT) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            fetch_ledger(url)
            yield url
        finally:
            server.terminate()


def fetch_ledger(url: str) -> dict:
    with httpx.Client(transport=httpx.HTTPTransport(retries=8), trust_env=False) as client:
        return client.get(f"{url}/ledger").json()


def build_environment(tool: str, url: str, home: Path) -> dict[str, str]:
    """None of the user's keys, settings or caches."""
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "LANG": "C.UTF-8",
    } | build_provider_environment(url)
    if tool != PRODUCT:
        # promptfoo reports even that its telemetry is off. The fake, as its proxy, refuses that.
        env |= {"HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1"}
    return env


def measure_process_tree_bytes(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_info().rss
    return total


def run_timed(launch: Launch, directory: Path, env: dict[str, str]) -> tuple[float, float]:
    """Seconds from start to exit, and the peak megabytes of the process with its children."""
    ended, samples = threading.Event(), []

    def sample(process: psutil.Process) -> None:
        while not ended.wait(SAMPLE_EVERY_S):
            samples.append(measure_process_tree_bytes(process))

    with (directory / STDOUT).open("w") as out, (directory / "stderr.txt").open("w") as err:
        started = time.perf_counter()
        process = psutil.Popen(
            launch.command,
            cwd=directory / "work",
            env=env | launch.env,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
        )
        threading.Thread(target=sample, args=(process,), daemon=True).start()
        usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - started
    ended.set()
    return seconds, max([*samples, usage.ru_maxrss * MAXRSS_UNIT]) / 1e6


def measure(row: Row, tool: str, concurrency: int | None) -> Result:
    with (
        tempfile.TemporaryDirectory(prefix="evals-peers-") as scratch,
        start_fake_provider(row.flags) as url,
    ):
        directory = Path(scratch)
        launch = prepare(tool, directory / "work", row.cases, concurrency)
        seconds, peak_mb = run_timed(launch, directory, build_environment(tool, url, directory))
        ledger = fetch_ledger(url)
        try:
            reported = launch.read(directory)
        except OSError, ValueError:
            output = (directory / STDOUT).read_text()[-1500:] + (
                directory / "stderr.txt"
            ).read_text()[-1500:]
            print(f"{tool} left no result on {row.name}:\n{output}", file=sys.stderr)
            reported = Reported()

    def sum_ledger(count: str) -> int:
        return ledger["generator"].get(count, 0) + ledger["judge"].get(count, 0)

    # A case whose verdict the provider never gave is lost, even where the tool calls it a failure.
    scored = min(reported.scored, ledger["judge"].get("answered", 0))
    return Result(
        row=row.name,
        tool=tool,
        concurrency=concurrency,
        cases=row.cases,
        seconds=seconds,
        peak_mb=peak_mb,
        lost=row.cases - scored,
        score=reported.score,
        rate_limited=sum_ledger("rate_limited") / max(sum_ledger("requests"), 1),
        bill_usd=ledger["usd"],
        reported_usd=reported.cost_usd,
    )
