"""Times the Python API and the sensors' ticks in one process, in the current repository."""

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path

from benchmarks.commands.repositories import BAD, GOOD, SUITE, VARIANT_PROMPT, write_variant_prompt
from benchmarks.commands.timing import Timing, measure_repeatedly


def measure_call(call: Callable[[], object]) -> Timing:
    started, used = time.perf_counter(), sum(os.times()[:4])
    call()
    return Timing(time.perf_counter() - started, sum(os.times()[:4]) - used)


def measure_calls() -> dict[str, Timing]:
    timings = {"import eval_pipeline.api": measure_call(lambda: __import__("eval_pipeline.api"))}
    import dagster as dg

    from eval_pipeline import api
    from eval_pipeline.orchestration.automation import build_sensors
    from eval_pipeline.orchestration.instance import open_instance_for_command
    from eval_pipeline.store.database import Store

    def assert_smoke_gates() -> None:
        # The lane's few cases may miss the threshold, after the same work.
        with suppress(AssertionError):
            api.assert_gates(SUITE, lane="smoke")

    write_variant_prompt(Path.cwd())
    prompts = ["suites/shop/system.md", VARIANT_PROMPT]
    calls = {
        "api.check_gate": partial(api.check_gate, SUITE, "main"),
        "api.compare": partial(api.compare, SUITE, GOOD, BAD),
        "api.history": partial(api.history, SUITE),
        "api.results": partial(api.results, SUITE, BAD),
        "api.run, smoke": partial(api.run, SUITE, "main", "smoke"),
        "api.assert_gates, smoke": assert_smoke_gates,
        "api.experiment, smoke": partial(api.experiment, SUITE, prompts=prompts, lane="smoke"),
    }
    with open_instance_for_command(Path.cwd(), Store.open(Path.cwd())) as instance:
        for sensor in build_sensors():
            context = dg.build_sensor_context(instance=instance)
            calls[f"tick of {sensor.name}"] = partial(sensor, context)
        return timings | {
            name: measure_repeatedly(partial(measure_call, call)) for name, call in calls.items()
        }


if __name__ == "__main__":
    # `api.experiment` prints its quote and its conclusion.
    with redirect_stdout(sys.stderr):
        result = measure_calls()
    json.dump(result, sys.stdout)
