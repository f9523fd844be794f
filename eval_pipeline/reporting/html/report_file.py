"""Renders a report as one HTML file, whose size is bounded for any number and length of cases."""

from collections import Counter
from itertools import islice

from eval_pipeline.analysis.baselines import list_baseline_runs
from eval_pipeline.analysis.eligibility import Use, is_usable
from eval_pipeline.answer import Json
from eval_pipeline.gate.decision import GateDecision
from eval_pipeline.git import Repository
from eval_pipeline.reporting.cases import allocate_cases, load_examples, select_notable_cases
from eval_pipeline.reporting.html.cards import build_card
from eval_pipeline.reporting.html.overview import build_overview, build_trend_chart
from eval_pipeline.reporting.html.rendering import render_offline_file
from eval_pipeline.reporting.report import Report
from eval_pipeline.reporting.summary_fields import describe_version
from eval_pipeline.store.database import Store
from eval_pipeline.store.draws import count_cases
from eval_pipeline.store.records import Run
from eval_pipeline.suite.lanes import GATE_LANES
from eval_pipeline.suite.loading import Suite

# Regressions get up to the first number of cards. Other kinds fill up to the second.
_MAX_REGRESSION_CARDS, _MAX_CARDS = 1_000, 300
# Notable cases without a card are listed by id, so that a search finds them.
_MAX_LISTED_CASES = 10_000
_MAX_ANSWER_LENGTH = 2_400
_MAX_COMMITS = 60


def render_html(
    store: Store,
    repository: Repository,
    suite: Suite | None,
    report: Report,
    gate: GateDecision | None = None,
) -> str:
    """Return the file for `report`, with the decision `gate`. Without `suite`, it has no trend."""
    notable = select_notable_cases(store, report)
    kind_by_case = allocate_cases(notable, _MAX_CARDS, _MAX_REGRESSION_CARDS)
    cards = [
        build_card(example, _MAX_ANSWER_LENGTH)
        for example in load_examples(store, report, kind_by_case)
    ]
    omitted = (
        (case_id, kind, report.head.segments.get(case_id, ""))
        for kind, case_ids in notable.items()
        for case_id in case_ids
        if case_id not in kind_by_case
    )
    return render_offline_file(
        "report.html",
        overview=build_overview(report),
        gate=gate,
        trend=_load_trend(store, repository, suite, report.head.run) if suite else None,
        cards=cards,
        listed_cases=list(islice(omitted, _MAX_LISTED_CASES)),
        case_count=count_cases(store, report.head.run.id),
        totals={kind: len(case_ids) for kind, case_ids in notable.items()},
        card_counts=Counter(kind_by_case.values()),
    )


def _load_trend(store: Store, repository: Repository, suite: Suite, run: Run) -> Json | None:
    # The other lanes run other cases, so their scores are not comparable with this series.
    if not is_usable(run, Use.TREND_CHART) or run.lane not in GATE_LANES:
        return None
    earlier = list_baseline_runs(store, repository, suite, run.sha, run.instrument, _MAX_COMMITS)
    newest: dict[str, Run] = {}
    for charted_run in (run, *earlier):
        newest.setdefault(describe_version(charted_run), charted_run)
    levels = {
        "release floor": suite.spec.thresholds.block_release_below,
        "alert floor": suite.spec.thresholds.alert_below,
    }
    thresholds = {name: level for name, level in levels.items() if level is not None}
    return build_trend_chart(list(newest.values())[::-1], thresholds)
