"""Builds the addresses of the web app's pages, for its templates and for links from outside.

Each function returns a path with its query. Prefix the app's base URL for an absolute link.
"""

from collections.abc import Iterable, Mapping
from urllib.parse import quote, urlencode

from eval_pipeline.settings import Settings
from eval_pipeline.store.alerts import Condition
from eval_pipeline.store.records import Run, RunAlert
from eval_pipeline.suite.schema import SuiteFile

type QueryValue = str | int | None

# Stands in the path for a case id that is passed as the query parameter `id`.
CASE_ID_PLACEHOLDER = "-"
_GUARD_ALERT_KINDS = ("invariant", "hazard")


def get_public_url(spec: SuiteFile | None) -> str | None:
    """Return the base URL that the suite file `spec` or EVALS_UI_URL gives the app, or None."""
    url = (spec and spec.slack.ui_url) or Settings().ui_url
    return url.rstrip("/") if url else None


def add_query(path: str, query: Mapping[str, QueryValue]) -> str:
    """Return `path` with `query`, omitting the parameters that are None or empty."""
    parameters = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(parameters)}" if parameters else path


def build_suite_url(suite_name: str, /, **query: QueryValue) -> str:
    """Return the address of the page of `suite_name`."""
    return add_query(f"/suites/{_quote(suite_name)}", query)


def build_traffic_url(suite_name: str, /, **query: QueryValue) -> str:
    """Return the address of the traffic page of `suite_name`. `query` takes `day` and `segment`."""
    return add_query(f"{build_suite_url(suite_name)}/traffic", query)


def build_review_url(suite_name: str, /, **query: QueryValue) -> str:
    """Return the address at which the verdicts of `suite_name` are reviewed."""
    return add_query(f"/review/{_quote(suite_name)}", query)


def build_experiment_url(experiment_id: str, /, **query: QueryValue) -> str:
    """Return the address of the page of `experiment_id`."""
    return add_query(f"/experiments/{_quote(experiment_id)}", query)


def build_run_url(run_id: str, /, **query: QueryValue) -> str:
    """Return the address of the page of `run_id`. `query` filters its cases."""
    return add_query(f"/runs/{_quote(run_id)}", query)


def build_comparison_url(base_run_id: str, head_run_id: str, /, **query: QueryValue) -> str:
    """Return the address that compares `head_run_id` with `base_run_id`."""
    return add_query(f"/compare/{_quote(base_run_id)}/{_quote(head_run_id)}", query)


def build_case_url(run_id: str, case_id: str, /, **query: QueryValue) -> str:
    """Return the address of `case_id` in `run_id`. `against` in `query` names a run to diff."""
    # Browsers resolve dot segments even when encoded, and routes match no line break.
    if case_id in ("", ".", "..") or not case_id.isprintable():
        case_id, query = CASE_ID_PLACEHOLDER, {"id": case_id, **query}
    return add_query(f"{build_run_url(run_id)}/cases/{_quote(case_id)}", query)


def build_alert_url(run: Run, alert: RunAlert) -> str:
    """Return the address of `run`, filtered to the cases that its `alert` is about."""
    return _build_cases_url(
        run.id, alert["kind"], alert["compared_with"], alert["segment"], alert.get("metric")
    )


def build_incident_url(conditions: Iterable[Condition]) -> str | None:
    """Return the address of the cases of the most specific of `conditions` that names a run."""
    ranks = {"hazard": 0, "invariant": 1, "segment": 2}
    candidates = (condition for condition in conditions if condition.since)
    if not (first := min(candidates, key=lambda each: ranks.get(each.kind, 3), default=None)):
        return None
    segment = first.subject if first.kind == "segment" else None
    return _build_cases_url(first.since[-1], first.kind, first.good_run, segment, first.metric)


def _build_cases_url(
    run_id: str, kind: str, against: str | None, segment: str | None, metric: str | None
) -> str:
    if kind in _GUARD_ALERT_KINDS:
        return build_run_url(run_id, **{kind: "*"}, against=against)
    if kind == "incomplete":
        return build_run_url(run_id, outcome="unmeasured")
    if against and metric:
        return build_run_url(run_id, against=against, segment=segment)
    if against:
        return build_run_url(run_id, against=against, change="broke", segment=segment)
    return build_run_url(run_id, outcome="not_passed", segment=segment)


def _quote(path_segment: str) -> str:
    return quote(path_segment, safe="")
