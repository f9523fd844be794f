"""After kill -9, a confirmation, an experiment, a traffic run and a migration end as usual."""

import csv
import itertools
import random
import signal
import time
from datetime import UTC, datetime, timedelta

import pytest

from eval_pipeline.store.alerts import list_open_alerts
from eval_pipeline_tests.fault_injection.fixtures import EvalsProcess, wait_until
from eval_pipeline_tests.released.restoring import ReleasedStore
from eval_pipeline_tests.released.test_stores import TABLES
from eval_pipeline_tests.support.project import build_marked_cases

pytestmark = pytest.mark.integration
CASE_COUNT = 40
# One case in five is wrong, and with `broken` a second one. Each `version` has its own answers.
APPLICATION = """\
import os

def answer(case):
    index = int(case["id"].removeprefix("case-"))
    broken = {broken} or os.environ.get("MODE") == "broken"
    quality = "BAD" if index % 5 == 4 or (broken and index % 5 == 0) else "GOOD"
    return f"ANSWER-{{quality}} {{index}} {version}"
"""


@pytest.fixture
def kill_count(request):
    """A quarter of --kills for each of the four commands."""
    return -(-request.config.getoption("kills") // 4)


def commit_application(scenario, version, *, broken=False):
    scenario.project.write("app.py", APPLICATION.format(version=version, broken=broken))
    return scenario.project.commit()


def iter_resumed_results(scenario, kill_count, prepare_command):
    """Kill commands at seeded points, and yield the result of repeating each to its end.

    `prepare_command` takes an index, and returns the arguments of a command with new work to do.
    """
    rng, provider, killed_count = random.Random(4), scenario.provider, 0
    for index in itertools.count():
        arguments = [*prepare_command(index), "--json"]
        for _ in range(min(3, kill_count - killed_count)):
            process = EvalsProcess(
                arguments, scenario.project.root, scenario.temp_directory.parent, {}
            )
            call_count = len(provider.requests) + rng.randint(1, CASE_COUNT * 3 // 2)
            wait_until(
                lambda: len(provider.requests) >= call_count or process.poll() is not None,  # noqa: B023
                "calls",
            )
            time.sleep(rng.uniform(0, 0.1))
            process.kill()
            if process.wait()[0] != -signal.SIGKILL:
                break
            killed_count += 1
            wait_until(lambda: not scenario.list_workers(), "the workers to end")
        yield scenario.project.run_evals(*arguments)
        scenario.assert_nothing_left()
        if killed_count == kill_count:
            return
        assert index < 5 * kill_count, "the commands end before they can be killed"


@pytest.fixture
def small_scenario(scenario):
    scenario.project.write_suite(
        build_marked_cases(CASE_COUNT, bad_every=1000),
        generation={"python": "app:answer"},
        limits={"concurrency": 4},
        traffic={"batch": False},
    )
    return scenario


def test_kills_during_a_confirmed_comparison(small_scenario, kill_count):
    def prepare_command(index):
        base = commit_application(small_scenario, index)
        head = commit_application(small_scenario, index, broken=True)
        return ["compare", "shop", base, head, "--confirm"]

    for result in iter_resumed_results(small_scenario, kill_count, prepare_command):
        assert (result.status, result.json["verdict"]) == (1, "regressed"), result.stderr
        assert result.json["delta"] == pytest.approx(-20)


def test_kills_during_an_experiment(small_scenario, kill_count):
    def prepare_command(index):
        commit_application(small_scenario, index)
        return ["experiment", "shop", "--env", "MODE=usual", "--env", "MODE=broken"]

    for result in iter_resumed_results(small_scenario, kill_count, prepare_command):
        assert [each["score"] for each in result.json["variants"]] == [80, 60], result.stderr
        assert small_scenario.project.check_gate().decision == "no_score"
        assert list_open_alerts(small_scenario.store) == []


def test_kills_during_a_traffic_run(small_scenario, kill_count, tmp_path):
    def prepare_command(index):
        timestamp = datetime.now(UTC) - timedelta(days=100 - index)
        with (tmp_path / "traffic.csv").open("w") as file:
            csv.writer(file).writerows(
                [("timestamp", "input", "output", "segment")]
                + [
                    (timestamp.isoformat(), f"Question {index} {n}", answer, "returns")
                    for n, answer in enumerate(["ANSWER-GOOD"] * 80 + ["ANSWER-BAD"] * 20)
                ]
            )
        return ["traffic", "shop", str(tmp_path / "traffic.csv")]

    for result in iter_resumed_results(small_scenario, kill_count, prepare_command):
        (day,) = result.json["days"]
        assert (day["sampled"], day["score"], day["alerts"]) == (100, 80, []), result.stderr


def test_kills_during_a_migration(database, project, provider, kill_count, tmp_path):
    store = ReleasedStore(project, database)

    def read_tables():
        return {table: store.execute(f"SELECT * FROM evals_{table}") for table in TABLES.split()}

    released_rows = read_tables()
    for index in random.Random(4).sample(range(1, 16), min(kill_count, 15)):
        process = EvalsProcess(["migrate"], project.root, tmp_path, {"kill_at_ddl_count": index})
        assert process.wait()[0] == -signal.SIGKILL
        assert read_tables() == released_rows
    assert project.run_evals("migrate").status == 0
    gate = project.run_evals("gate", "shop", "--sha", "good", "--json").json
    assert (gate["decision"], gate["score"]) == ("pass", 80)
