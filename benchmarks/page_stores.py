"""Builds the stores that `benchmarks.web_pages` reads."""

import csv
import os
import subprocess
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from benchmarks.commands import repositories
from benchmarks.commands.repositories import SEGMENTS, SUITE
from benchmarks.peers.measure import start_fake_provider
from benchmarks.reports import generate_answers
from eval_pipeline import api
from eval_pipeline.store.database import Store
from eval_pipeline.store.traffic import read_traffic_days, save_traffic_day
from eval_pipeline_tests.support.project import EVALS, Project
from eval_pipeline_tests.support.provider.handle import build_provider_environment
from eval_pipeline_tests.support.scripted_application import (
    build_cases,
    score_answers,
    set_up_scripted_suite,
)

SUITE_NAME = "shop"
# Enough earlier runs for the gate to estimate the noise.
LARGE_CASE_COUNT, LARGE_RUN_COUNT = 30_000, 5
TRAFFIC_RECORD_COUNT, TRAFFIC_DAY_COUNT = 1000, 365


def build_store(name: str, root: Path) -> None:
    """Create the repository `name`, "year" or "large", with its runs, experiment and traffic."""
    with start_fake_provider("--gen-latency 0 --judge-latency 0") as url:
        os.environ.update(build_provider_environment(url))
        if name == "year":
            repositories.build(name, root)
            api.experiment(root / SUITE, models=["gpt-4o-mini", "gpt-4.1-mini"])
            add_traffic(root, "topic-")
            return
        with closing(Project(root, None)) as project:
            set_up_scripted_suite(project, build_cases(LARGE_CASE_COUNT, segments=SEGMENTS))
            for seed in range(LARGE_RUN_COUNT):
                score_answers(project, generate_answers(LARGE_CASE_COUNT, seed))
        api.experiment(root / SUITE, env={"VARIANT": ["a", "b"]})
        add_traffic(root, "part_")


def add_traffic(root: Path, segment_prefix: str) -> None:
    """Score one day of traffic in `root`, and copy its summary to every earlier day of a year."""
    log_path, yesterday = root / ".evals/traffic.csv", datetime.now(UTC) - timedelta(days=1)
    with log_path.open("w") as file:
        writer = csv.writer(file)
        writer.writerow(["timestamp", "input", "output", "segment"])
        for n in range(TRAFFIC_RECORD_COUNT):
            answer = "ANSWER-GOOD ok" if n % 7 else "ANSWER-BAD"
            writer.writerow([yesterday, f"Request {n}", answer, f"{segment_prefix}{n % SEGMENTS}"])
    command = [*EVALS, "traffic", SUITE, log_path]
    subprocess.run(command, cwd=root, check=True, stdout=subprocess.DEVNULL)
    with closing(Store.open(root)) as store:
        [day] = read_traffic_days(store, SUITE_NAME)
        for age in range(1, TRAFFIC_DAY_COUNT):
            save_traffic_day(store, SUITE_NAME, replace(day, date=day.date - timedelta(days=age)))
