"""The Python API as a notebook uses it: inside a running event loop, with its own functions."""

import asyncio
import signal
import threading
import warnings

import pytest

import eval_pipeline as evals
from eval_pipeline.store.runs import find_runs
from eval_pipeline_tests.support.project import SUITE

CHECKS = [{"type": "contains", "value": "good"}]


def run_in_cell(function):
    async def execute_cell():
        return function()

    # Unlike `asyncio.run`, this leaves SIGINT to raise KeyboardInterrupt, as a kernel does.
    loop = asyncio.new_event_loop()
    # A process that a shell starts in the background ignores SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return loop.run_until_complete(execute_cell())
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        loop.close()


def test_functions_are_compared_in_a_frame_with_no_warning(project, capsys):
    project.write_suite(20, judge=None, checks=CHECKS, generation={"python": "app:answer"})
    suffix = "good"

    def careless(case):
        if "#bad" in case.pop("input"):
            raise ValueError("no such order")
        return "wrong"

    async def careful(case):
        return {"output": suffix, "cost_usd": 0.002}

    with warnings.catch_warnings(action="error"):
        frame = run_in_cell(
            lambda: evals.experiment(project.root / SUITE, targets=[careless, careful])
        )

    assert frame[["name", "score", "verdict"]].values.tolist() == [
        ["careless", 0, "baseline"],
        ["careful", 100, "improved"],
    ]
    assert frame["cost_per_1000_cases_usd"][1] == 2
    assert (frame.attrs["winner"], frame.attrs["best"]) == (None, "careful")
    assert capsys.readouterr().err == ""
    [run] = find_runs(project.open_store(), id=frame["run_id"][0])
    assert run.summary.error_draws == 4


def test_a_function_that_hangs_times_out(project):
    project.write_suite(1, judge=None, checks=CHECKS)
    released = threading.Event()
    variants = [
        {"name": "quick", "python": lambda case: "good"},
        {"name": "stuck", "python": lambda case: released.wait(), "timeout_s": 0.05},
    ]
    frame = evals.experiment(project.root / SUITE, variants=variants)
    released.set()
    assert list(frame["score"]) == [100, 0]


def test_an_interrupt_stops_the_calls(project):
    project.write_suite(50, judge=None, checks=CHECKS)
    calls = []

    async def interrupt_kernel(case):
        calls.append(case)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await asyncio.sleep(30)

    with pytest.raises(KeyboardInterrupt):
        run_in_cell(
            lambda: evals.experiment(
                project.root / SUITE, targets=[interrupt_kernel] * 2, concurrency=1
            )
        )

    assert len(calls) == 1
    runs = find_runs(project.open_store(), purpose="experiment")
    assert [run.status for run in runs] == ["incomplete"] * 2


def test_a_clean_working_tree_is_not_reported_as_changed(project, capsys):
    project.write_suite(1, judge=None, checks=CHECKS, generation={"python": "app:answer"})
    project.commit()
    evals.experiment(project.root / SUITE, targets=[lambda case: "good"] * 2)
    assert "working tree changed" not in capsys.readouterr().out


def create_locking_function():
    lock = asyncio.Lock()

    async def answer(case):
        async with lock:
            await asyncio.sleep(0.01)
        return "good"

    return answer


def test_an_async_object_serves_several_experiments(project):
    project.write_suite(4, judge=None, checks=CHECKS)
    targets = [create_locking_function()] * 2
    for _ in range(2):
        assert list(evals.experiment(project.root / SUITE, targets=targets)["score"]) == [100, 100]


def test_an_async_object_of_another_event_loop_gives_no_score(project):
    project.write_suite(4, judge=None, checks=CHECKS)
    answer = create_locking_function()

    async def bind_lock():
        await asyncio.gather(answer({}), answer({}))

    asyncio.run(bind_lock())
    frame = evals.experiment(project.root / SUITE, targets=[lambda case: "good", answer])

    assert list(frame["verdict"]) == ["baseline", "incomplete"]
    assert "another event loop" in frame["incomplete_reason"][1]
