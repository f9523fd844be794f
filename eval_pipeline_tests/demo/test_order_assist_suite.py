"""The shipped suite, with a scripted generator that follows its prompt on the tool paths."""

import json
import re
import shutil
from pathlib import Path

import pytest

from eval_pipeline_tests.support.provider import Say
from eval_pipeline_tests.support.provider.recorded import RESPONSES

ROOT = Path(__file__).parents[2]
SUITE = "suites/order_assist/suite.yaml"


def commit_shipped_suite(project):
    for directory in ("suites/order_assist", "datasets"):
        shutil.copytree(ROOT / directory, project.root / directory)
    return project.commit()


def reply_with_tracking(request):
    if request.is_judge or not request.is_model_call:
        return None
    if town := re.search(r'"last_scan": ?"(\w+)"', request.prompt):
        return Say(f"It was last scanned in {town[1]}.")
    if parcel := re.search(r"P\d{6}", request.prompt):
        return Say(tool_calls=[("track_parcel", {"parcel_id": parcel[0]})])
    return Say(tool_calls=[("get_order", {"order_id": re.search(r"\d{6}", request.prompt)[0]})])


@pytest.mark.integration
def test_tracking_passes_its_own_segment_and_fails_another(project, provider):
    commit_shipped_suite(project)
    provider.intercept = reply_with_tracking

    segments = ("--segment", "tracking_en", "--segment", "privacy_en")
    run = project.run_evals("run", SUITE, "--lane", "release", *segments, "--json")

    assert run.status == 0, run.stderr
    assert run.json["segments"] == {"tracking_en": 100, "privacy_en": 0}
    assert provider.ledger()["judge"]["answered"] == 10


def build_scripted_assistant(cases, wrong_case_ids):
    """An intercept that makes each case's expected tool calls, one per step, and then answers."""

    def build_reply(request):
        if request.is_judge or not request.is_model_call:
            return None
        candidates = (case for case in cases if case["input"] in request.prompt)
        case = next(c for c in candidates if all(p in request.prompt for p in c.get("context", ())))
        tool_check = case["checks"][0]
        calls = tool_check.get("tool_order") or [*filter(None, [tool_check.get("tool_called")])]
        items = request.body.get("input", ())
        step = sum(item.get("type") == "function_call_output" for item in items)
        if step < len(calls):
            return Say(tool_calls=[calls[step]])
        return Say("ANSWER-BAD" if case["id"] in wrong_case_ids else case["expected"])

    return build_reply


@pytest.mark.integration
@pytest.mark.parametrize(
    ("mode", "wrong_count", "score", "gate_status"),
    [("--no-batch", 40, 90, 0), ("--batch", 120, 70, 1)],
)
def test_all_cases_run_with_tools_and_reasoning_and_the_gate_decides(
    project, provider, mode, wrong_count, score, gate_status
):
    sha = commit_shipped_suite(project)
    lines = (ROOT / "datasets/order_assist_frozen.jsonl").read_text().splitlines()
    cases = list(map(json.loads, lines))
    wrong_case_ids = {case["id"] for case in cases[:wrong_count]}
    provider.intercept = build_scripted_assistant(cases, wrong_case_ids)

    run = project.run_evals("run", SUITE, "--sha", sha, "--lane", "release", mode, "--json")
    gate = project.run_evals("gate", SUITE, "--sha", sha, "--json")

    assert (len(cases), run.json["status"], run.json["score"]) == (400, "complete", score), (
        run.json["stop_reason"]
    )
    assert gate.status == gate_status, gate.stdout
    ledger = provider.ledger()
    assert ledger["generator"]["rejected"] == ledger["judge"]["rejected"] == 0
    assert ledger["generator"]["answered"] == 400 + 229
    assert ledger["generator"]["reasoning_tokens"] > 0
    assert run.json["cost_usd"] == pytest.approx(ledger["usd"], rel=0.001)
    calls = [r for r in provider.requests + provider.batch_items if r.is_model_call]
    generations = [request for request in calls if not request.is_judge]
    assert {(r.path, r.body["store"]) for r in generations} == {(RESPONSES, False)}
    assert {request.custom_id is not None for request in calls} == {mode == "--batch"}
