"""How each tool is started on the workload, and how its score is read back.

`concurrency` is None for a tool's defaults. Hand-tuned, a peer gets a concurrency chosen for the
row, the rubric as a cached prefix, retries, and none of its optional display or logging.
"""

import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.peers.installs import CACHE, find_node, get_python_path
from benchmarks.peers.rows import INSPECT, PRODUCT, PROMPTFOO, PYDANTIC_EVALS
from eval_pipeline_tests.support import workload

DRIVERS = Path(__file__).parent / "drivers"
STDOUT = "stdout.txt"


@dataclass(frozen=True)
class Reported:
    scored: int = 0
    score: float | None = None
    cost_usd: float | None = None


@dataclass(frozen=True)
class Launch:
    command: list[str | Path]
    read: Callable[[Path], Reported]
    env: dict[str, str] = field(default_factory=dict)


def prepare(tool: str, directory: Path, cases: int, concurrency: int | None) -> Launch:
    if tool == PRODUCT:
        suite = workload.write_suite(directory, cases)
        evals = Path(sys.executable).with_name("evals")
        return Launch([evals, "run", suite, "--json"], read_product)
    workload.write_files(directory, cases)
    if tool == PROMPTFOO:
        return prepare_promptfoo(directory, cases, concurrency)
    driver = {INSPECT: "inspect_driver.py", PYDANTIC_EVALS: "pydantic_evals_driver.py"}[tool]
    command = [get_python_path(tool), DRIVERS / driver, workload.GENERATOR, workload.JUDGE]
    return Launch(command + ([str(concurrency)] if concurrency else []), read_driver)


def read_product(logs: Path) -> Reported:
    run = json.loads((logs / STDOUT).read_text())
    return Reported(run["cases"] - run["unmeasured"], run["score"], run["cost_usd"])


def read_driver(logs: Path) -> Reported:
    return Reported(**json.loads((logs / "work/result.json").read_text()))


def prepare_promptfoo(directory: Path, cases: int, concurrency: int | None) -> Launch:
    prompt = [
        {"role": "system", "content": workload.SYSTEM_PROMPT},
        {"role": "user", "content": "{{input}}"},
    ]
    (directory / "prompt.json").write_text(json.dumps(prompt))
    generator = {"id": f"openai:chat:{workload.GENERATOR}", "config": {}}
    judge = {"id": f"anthropic:messages:{workload.JUDGE}", "config": {}}
    # Its rubric judge sees only the answer, so the question goes in beside the rubric.
    criterion, options = workload.RUBRIC + "\n{{input}}", {"provider": judge}
    command = [
        find_node(),
        CACHE / PROMPTFOO / "node_modules/promptfoo/dist/src/entrypoint.js",
        "eval",
    ]
    env = {
        f"PROMPTFOO_DISABLE_{feature}": "1"
        for feature in ("TELEMETRY", "UPDATE", "SHARING", "REMOTE_GENERATION")
    }
    if concurrency:
        cached = {"type": "text", "text": workload.RUBRIC, "cache_control": {"type": "ephemeral"}}
        asked = "{{input}}\n{{output}}\nReply in JSON with reason, pass and score."
        messages = [{"role": "system", "content": [cached]}, {"role": "user", "content": asked}]
        criterion, options["rubricPrompt"] = "See the rubric.", json.dumps(messages)
        generator["config"] = judge["config"] = {"maxRetries": 10}
        command += ["-j", str(concurrency), "--no-cache", "--no-table", "--no-progress-bar"]
        env |= {
            "PROMPTFOO_RETRY_5XX": "1",
            # With its own scheduler on, the throttled row takes minutes.
            "PROMPTFOO_DISABLE_ADAPTIVE_SCHEDULER": "1",
            "PROMPTFOO_REQUEST_BACKOFF_MS": "250",
            "PROMPTFOO_DISABLE_DEBUG_LOG": "1",
        }
    config = {
        "prompts": ["file://prompt.json"],
        "providers": [generator],
        "defaultTest": {"options": options, "assert": [{"type": "llm-rubric", "value": criterion}]},
        "tests": [{"vars": {"input": workload.build_question(number)}} for number in range(cases)],
    }
    (directory / "promptfooconfig.json").write_text(json.dumps(config))
    return Launch(command, read_promptfoo, env)


def read_promptfoo(logs: Path) -> Reported:
    summary = (logs / STDOUT).read_text().rpartition("Results:")[2]
    passed, failed = (
        int(count.replace(",", "")) for count in re.findall(r"([\d,]+) (?:passed|failed)", summary)
    )
    return Reported(passed + failed, 100 * passed / (passed + failed) if passed + failed else None)
