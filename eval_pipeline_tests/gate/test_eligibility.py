"""Which defects each use of a run tolerates."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from eval_pipeline.analysis.eligibility import Use, describe_defect, is_usable
from eval_pipeline.store.records import APPLICATION, Run

NOW = datetime(2027, 3, 1, tzinfo=UTC)
IDENTITY = ("run-0", "shop", "merge", "lane", "a" * 40, 1, "instrument", {}, "system")
RUN = Run(*IDENTITY, {}, {"generation": "model"}, {}, False, False, False, "", "complete", NOW, NOW)
DEFECTS = {
    "voided": {"void": {"who": "on-call", "why": "outage"}},
    "dirty": {"dirty": True},
    "code": {"unverified": "other code", "aliases": {"generation": f"{APPLICATION}shop"}},
    "prompt": {"unverified": "another prompt"},
    "cached": {"cached": True},
    "partial": {"partial": True},
    "incomplete": {"status": "incomplete"},
    **{name: {"purpose": name} for name in ("redraw", "rejudge", "noise", "bisect")},
}


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (Use.BASELINE, ""),
        (Use.GATE_SCORE, ""),
        (Use.LIVENESS, ""),
        (Use.GATE_GUARDS, "partial incomplete redraw"),
        (Use.ALERTING, "code prompt incomplete"),
        (Use.COMMIT_COMPARISON, "prompt cached rejudge"),
        (Use.NOISE_STUDY, "dirty code prompt noise"),
    ],
)
def test_tolerated_defects(use, expected):
    tolerated = [name for name, fields in DEFECTS.items() if is_usable(replace(RUN, **fields), use)]
    assert tolerated == expected.split()


@pytest.mark.parametrize("use", Use)
def test_run_without_defects_is_usable(use):
    assert is_usable(RUN, use)


def test_first_defect_that_is_not_tolerated_is_reported():
    run = replace(RUN, cached=True, partial=True)
    assert describe_defect(run, Use.BASELINE).startswith("may have used cached results")
    assert describe_defect(run, Use.PUBLISHING).startswith("is partial")
