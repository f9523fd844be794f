"""Measure the wall-clock and CPU time of a command."""

import resource
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

QUICK_S = 0.5


class Timing(NamedTuple):
    wall: float
    cpu: float | None


def compute_median(timings: Sequence[Timing]) -> Timing:
    return Timing(*map(median, zip(*timings, strict=True)))


def measure_repeatedly(measure: Callable[[], Timing]) -> Timing:
    """The median of three if it is quick."""
    first = measure()
    return compute_median([first, measure(), measure()]) if first.wall < QUICK_S else first


def measure_process(command: Sequence[str], directory: Path, status: int) -> Timing:
    """A command that ends otherwise than expected has not done the work, and gets no time."""

    def read_cpu_s() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    started, before = time.perf_counter(), read_cpu_s()
    done = subprocess.run(command, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode != status:
        output = (done.stdout[-500:] + done.stderr[-1000:]).decode(errors="replace")
        raise ChildProcessError(f"exit status {done.returncode} in {directory.name}: {output}")
    return Timing(time.perf_counter() - started, read_cpu_s() - before)
