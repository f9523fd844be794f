"""The calls whose result keys are pinned."""

from pathlib import Path

import eval_pipeline as evals

KEYS_PATH = Path(__file__).parent / "fixtures/keys.json"
SUITE = "suites/shop/suite.yaml"
COMMANDS = (
    f"alerts {SUITE}",
    f"attribute {SUITE} --sha bad --good good",
    f"bisect {SUITE} first bad",
    f"bisect {SUITE} first bad --yes",
    f"calibrate {SUITE}",
    f"calibrate {SUITE} --model claude-haiku-5-5",
    f"compare {SUITE} good bad",
    "event Maintenance --suite shop",
    f"export {SUITE} --sha good --out draws.csv",
    f"gate {SUITE} --sha good",
    f"gate {SUITE} --sha bad",
    f"health {SUITE}",
    f"history {SUITE} --all",
    "import suites/shop/cases.jsonl --out imported.jsonl",
    f"noise {SUITE} --sha good --repeats 2",
    f"pairwise {SUITE} good bad",
    f"plan {SUITE} --budget 100",
    "poll shop --merges --no-providers --no-run",
    "prune --dry-run",
    "publish --sha good",
    f"quarantine {SUITE}",
    f"regrade {SUITE}",
    f"report {SUITE} --sha bad --lane merge",
    f"run {SUITE} --sha queued",
    f"select-smoke {SUITE}",
    f"select-tripwire {SUITE}",
    f"show {SUITE} case-0 --sha good --lane merge",
    f"validate {SUITE}",
    "watchdog shop",
)


def list_key_paths(value, prefix=""):
    """Return the nested keys of a JSON value, such as `alerts[].kind`."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    children = {f"{prefix}.{key}".removeprefix("."): item for key, item in value.items()}
    return set(children).union(*(list_key_paths(item, path) for path, item in children.items()))


def get_command_keys(project, provider, command):
    result = project.run_evals(
        *command.split(), "--json", SLACK_WEBHOOK_URL=f"{provider.url}/slack"
    )
    return list_key_paths(result.json)


def get_api_names(project):
    """Return the documented attributes or columns of each Python API function's result."""

    def filter_attributes(result, names):
        return {name for name in names.split() if hasattr(result, name)}

    suite_path, run_attributes = project.root / SUITE, "id score summary alerts"
    return {
        "run": filter_attributes(evals.run(suite_path, "good"), run_attributes),
        "assert_gates": filter_attributes(evals.assert_gates(suite_path, "good"), run_attributes),
        "check_gate": filter_attributes(
            evals.check_gate(suite_path, "good"), "sha decision score reasons metrics runs override"
        ),
        "compare": filter_attributes(
            evals.compare(suite_path, "good", "bad"), "overall segments regressed_segments"
        ),
        "history": set(evals.history(suite_path).columns),
        "results": set(evals.results(suite_path, "good").columns),
    }
