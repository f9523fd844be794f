"""A run as JUnit XML: a test for each case, and one for each rule of the gate."""

from collections import defaultdict
from xml.etree import ElementTree as xml

from eval_pipeline.formatting import strip_control_characters, to_single_line, truncate
from eval_pipeline.reporting.cases import list_reasons
from eval_pipeline.reporting.report import Report
from eval_pipeline.store.database import Store
from eval_pipeline.store.draws import read_verdicts
from eval_pipeline.store.records import Verdict

_MAX_DETAIL_LENGTH = 1000


def render_junit(store: Store, report: Report) -> str:
    """Return the run of `report` as JUnit XML.

    Unmeasured cases are errors, because CI systems show a skipped test as passing.
    """
    run, root = report.head.run, xml.Element("testsuites")
    case_suite = xml.SubElement(root, "testsuite", name=run.suite)
    verdicts_by_case: dict[str, list[Verdict]] = defaultdict(list)
    for verdict in read_verdicts(store, run.id):
        verdicts_by_case[verdict.case_id].append(verdict)
    for case_id, verdicts in sorted(verdicts_by_case.items()):
        test = _add_test_case(case_suite, f"{run.suite}.{verdicts[0].segment}", case_id)
        test.set("time", f"{sum(verdict.latency_s or 0 for verdict in verdicts):.3f}")
        if worst := _find_worst_verdict(verdicts):
            tag, kind, verdict = worst
            passes = f"{sum(draw.outcome == 'pass' for draw in verdicts)} of {len(verdicts)}"
            detail = f"{passes} draws passed. Read: evals show {run.id} {case_id}"
            _add_problem(test, tag, kind, "; ".join(list_reasons(verdict)), detail)
    gate_suite = xml.SubElement(root, "testsuite", name=f"{run.suite} gates")
    completion_test = _add_test_case(gate_suite, f"{run.suite}.gates", "the run is complete")
    if run.status != "complete":
        _add_problem(completion_test, "error", "incomplete", run.incomplete_reason)
    for metric in report.metrics:
        test = _add_test_case(gate_suite, f"{run.suite}.gates", metric.name)
        if not metric.passed:
            _add_problem(test, "error" if metric.passed is None else "failure", "gate", str(metric))
    if (gate := report.gate) and gate.decision != "pass":
        tag = "failure" if gate.decision == "block" else "error"
        # A failed metric, invariant or hazard is already a problem of this report.
        if all(metric.passed for metric in report.metrics) and not (
            run.summary and run.summary.list_guard_violations()
        ):
            test = _add_test_case(gate_suite, f"{run.suite}.gates", "the gate passes the commit")
            _add_problem(test, tag, "gate", "; ".join(gate.reasons))
    for element in (root, case_suite, gate_suite):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(attribute, str(sum(1 for _ in element.iter(tag))))
    xml.indent(root)
    return (
        strip_control_characters(xml.tostring(root, encoding="unicode", xml_declaration=True))
        + "\n"
    )


def _find_worst_verdict(verdicts: list[Verdict]) -> tuple[str, str, Verdict] | None:
    """Return the XML tag, problem type and verdict of the most severe of `verdicts`, if any."""
    for verdict in verdicts:
        for check in verdict.checks:
            if check.is_guard and check.passed is False:
                return "failure", check.role, verdict
    for verdict in verdicts:
        if verdict.outcome == "fail":
            return "failure", "fail", verdict
    for verdict in verdicts:
        if verdict.outcome == "error":
            return "error", "application error", verdict
        if verdict.outcome == "unmeasured" or not all(each.is_measured for each in verdict.checks):
            return "error", "unmeasured", verdict
    return None


def _add_test_case(element: xml.Element, classname: str, name: str) -> xml.Element:
    return xml.SubElement(element, "testcase", classname=classname, name=name)


def _add_problem(test: xml.Element, tag: str, kind: str, message: str, detail: str = "") -> None:
    problem = xml.SubElement(test, tag, type=kind, message=to_single_line(message))
    problem.text = f"{truncate(message, _MAX_DETAIL_LENGTH)}\n{detail}".strip()
