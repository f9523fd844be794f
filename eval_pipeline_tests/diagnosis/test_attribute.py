import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from eval_pipeline.analysis.baselines import list_baseline_runs
from eval_pipeline.analysis.eligibility import Use, filter_usable
from eval_pipeline.diagnosis.attribution import Arm, select_cause
from eval_pipeline.errors import CouldNotMeasure
from eval_pipeline.store.runs import find_runs
from eval_pipeline_tests.support.faulty_application import (
    CAUSES,
    FaultyApplication,
    run_attribution,
)
from eval_pipeline_tests.support.project import SUITE
from eval_pipeline_tests.support.provider import Say, failure
from eval_pipeline_tests.support.provider.verdicts import fill
from eval_pipeline_tests.support.simulations import populations

integration = pytest.mark.integration
BROKEN_INDEXES = range(6)
OLD_SNAPSHOT = "gpt-4o-mini-2024-07-18"


def simulate_drop(project, *causes, lane="merge", **state):
    application = FaultyApplication(project, [1] * 18 + [0] * 2, **state)
    project.measure(lane=lane)
    for index, cause in enumerate(causes):
        application.inject_fault(cause, range(8 * index, 8 * index + 8))
    if "code" in causes:
        project.commit()
    project.measure(lane=lane)
    return application


@integration
@pytest.mark.parametrize("cause", [*CAUSES, None])
def test_command_reports_each_injected_cause(project, cause):
    application = FaultyApplication(project, [1] * 18 + [0] * 2)
    good = project.measure()
    application.inject_fault(cause, BROKEN_INDEXES)
    head = project.commit()
    bad = project.measure()
    gate = project.check_gate if cause == "code" else None
    if gate:
        project.update_suite(thresholds={"block_release_below": 78})
        decision_before = gate()

    completed = project.run_evals("attribute", SUITE, "--json")

    assert (completed.status, completed.json["cause"]) == (0, cause or "no_drop")
    assert (completed.json["good"]["run_id"], completed.json["bad"]["run_id"]) == (good.id, bad.id)
    assert completed.json["cases"] == [f"c{n}" for n in BROKEN_INDEXES if cause]
    assert completed.json["cost_usd"] is None
    store = project.open_store()
    assert not filter_usable(find_runs(store, purpose="attribution"), Use.BASELINE)
    assert list_baseline_runs(
        store, project.repository, project.load_suite(), head, good.instrument
    ) == [good]
    assert not gate or gate() == decision_before


@integration
@pytest.mark.parametrize("cause", [*CAUSES, None])
def test_cause_is_found_with_a_flip_rate_of_ten_percent(project, cause):
    rng = np.random.default_rng(7)
    rates = populations.generate_rates(rng)
    application = FaultyApplication(project, rates.tolist())
    project.measure()
    application.inject_fault(cause, np.flatnonzero(populations.break_cases(rng, rates, 5) != rates))
    project.commit()
    project.measure()
    assert run_attribution(project).cause == (cause or "no_drop")


@integration
def test_a_drop_spread_thinly_over_every_case(project):
    application = FaultyApplication(project, [0.9] * 300)
    project.measure()
    application.update_state(rate_scale=0.8)
    project.measure()
    assert run_attribution(project).cause == "model"


def test_a_drop_that_the_tripwire_saw_on_one_commit(project):
    simulate_drop(project, "retrieval", lane="tripwire")
    result = run_attribution(project)
    assert (result.cause, result.bad.lane, result.good.sha) == (
        "retrieval",
        "tripwire",
        result.bad.sha,
    )
    assert project.run_evals("attribute", SUITE).stdout.startswith(
        "The cause is the retrieval data"
    )


@integration
def test_the_good_run_is_from_before_a_drop_that_has_lasted(project):
    simulate_drop(project, "model")
    project.measure()
    assert run_attribution(project).cause == "model"


@integration
def test_a_low_run_that_does_not_repeat_is_no_drop(project):
    simulate_drop(project, "model").update_state(model=[])
    result = run_attribution(project)
    assert (result.cause, result.arms) == ("no_drop", {})
    assert "the run was low" in result.reason


@integration
@pytest.mark.parametrize(
    ("limitation", "expected_detail"),
    [("ignores_replay", "ignores replayed"), ("hides_passages", "no passages")],
)
def test_retrieval_that_cannot_be_replayed_is_not_ruled_out(project, limitation, expected_detail):
    simulate_drop(project, "retrieval", **{limitation: True})
    result = run_attribution(project)
    assert (result.cause, result.arms["retrieval"].finding) == ("undecided", "not_run")
    assert expected_detail in result.arms["retrieval"].detail


@integration
@pytest.mark.parametrize("causes", [("retrieval", "judge"), ("code", "model"), ("crash",)])
def test_two_causes_or_a_crash_are_undecided(project, causes):
    simulate_drop(project, *causes)
    assert run_attribution(project).cause == "undecided"


@integration
def test_a_new_index_does_not_stop_the_judge_from_being_tested(project):
    application = FaultyApplication(project, [1] * 20)
    project.update_suite(inputs={"index": {"env": "INDEX"}})
    project.commit()
    project.set_environment(INDEX="monday")
    project.measure()
    application.inject_fault("retrieval", BROKEN_INDEXES)
    project.set_environment(INDEX="tuesday")
    project.measure()
    result = run_attribution(project)
    assert (result.cause, result.arms["judge"].finding) == ("retrieval", "ruled_out")
    assert result.changes == ["the input index, from monday to tuesday"]


@integration
def test_unscored_commit_is_measured_without_becoming_a_baseline(project):
    application = FaultyApplication(project, [1] * 20)
    with pytest.raises(CouldNotMeasure, match="no earlier complete run"):
        run_attribution(project)
    project.measure()
    application.inject_fault("code", BROKEN_INDEXES)
    head = project.commit()
    assert run_attribution(project, head, application.first_sha).cause == "code"
    assert not filter_usable(find_runs(project.open_store(), sha=head), Use.BASELINE)


def is_broken_case(request):
    return any(f"order {n}?" in request.prompt for n in (0, 1, 2, 3, 5, 6))


@integration
@pytest.mark.parametrize(
    ("snapshot", "served", "finding"),
    [
        ("2027-01-01", True, "explains"),
        ("2027-01-01", False, "not_run"),
        ("2024-07-18", True, "not_run"),
    ],
    ids=["earlier snapshot served", "earlier snapshot retired", "the same id"],
)
def test_a_change_in_the_providers_model(project, provider, snapshot, served, finding):
    def reply_after_drift(request):
        if request.body["model"] == OLD_SNAPSHOT:
            return None if served else failure(404, "not_found_error", "model_not_found")
        return Say("ANSWER-BAD") if not request.is_judge and is_broken_case(request) else None

    project.write_suite()
    project.commit()
    project.measure()
    provider.options.snapshot, provider.intercept = snapshot, reply_after_drift
    project.measure()
    completed = project.run_evals("attribute", SUITE, "--json")
    assert (completed.json["cause"], completed.json["arms"]["model"]["finding"]) == (
        "model",
        finding,
    )
    assert ("by elimination" in completed.json["reason"]) == (finding == "not_run")
    assert completed.json["cost_usd"] > 0


@integration
@pytest.mark.parametrize("edited", [False, True], ids=["it drifts", "its rubric is edited"])
def test_stricter_judge_is_the_cause(project, provider, edited):
    def fail_broken_cases(request):
        if request.is_judge and is_broken_case(request):
            return Say(json.dumps(fill(request.schema, request.schema, passed=False)))
        return None

    project.write_suite()
    project.commit()
    project.measure()
    if edited:
        project.write("suites/shop/rubric.md", "Pass only a perfect answer.")
        project.commit()
    provider.intercept = fail_broken_cases
    project.measure()
    result = run_attribution(project)
    assert (result.cause, result.changes) == ("judge", ["rubric.md"] * edited)


@integration
def test_an_endpoint_cannot_serve_the_good_commit(project):
    deployed = {}

    class Endpoint(BaseHTTPRequestHandler):
        def do_POST(self):
            case = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            output = "no" if case["id"] < deployed["broken_below"] else "yes"
            body = json.dumps({"output": output, "sha": deployed["sha"], "retrieved": []}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        generation = {"http": f"http://127.0.0.1:{server.server_port}"}
        checks, limits = [{"type": "equals", "value": "yes"}], {"concurrency": 2}
        project.write_suite(generation=generation, judge=None, checks=checks, limits=limits)
        for broken_below in ("", "case-2"):
            deployed.update(sha=project.commit(), broken_below=broken_below)
            project.measure()
        result = run_attribution(project)
        server.shutdown()
    assert result.cause == "undecided"
    assert result.arms["code"].finding == "not_run"
    assert "serves commit" in result.arms["code"].detail


@pytest.mark.parametrize(
    ("arms", "cause"),
    [
        ({"code": "explains", "retrieval": "explains"}, "code"),
        ({"code": "not_run", "retrieval": "explains"}, "undecided"),
        ({"code": "explains", "model": "explains"}, "undecided"),
        ({"judge": "inconclusive"}, "undecided"),
        ({"judge": "explains_part"}, "undecided"),
        ({"model": "not_run"}, "model"),
    ],
)
def test_select_cause_from_arm_findings(arms, cause):
    all_arms = {name: Arm(arms.get(name, "ruled_out"), "") for name in CAUSES}
    assert select_cause(all_arms, crashes=False)[0] == cause
