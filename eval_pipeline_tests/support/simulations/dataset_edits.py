"""A quarter of merges with weekly dataset edits, decided on the history that the product selects.

Runs are kept in a real store. Only the two queries for a run's verdicts are answered from memory.
"""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from eval_pipeline.alerts.history import MAX_BASELINE_RUNS, RunHistory
from eval_pipeline.analysis import case_sets
from eval_pipeline.analysis.baselines import Mainline
from eval_pipeline.conversions import hash_content
from eval_pipeline.git import Repository
from eval_pipeline.stats.regression_detection import decide_merge
from eval_pipeline.store.database import Store
from eval_pipeline.store.records import Run
from eval_pipeline.store.runs import add_run
from eval_pipeline_tests.support.simulations import populations
from eval_pipeline_tests.support.simulations.populations import Rates, Rng

INITIAL_CASES, ADDED_CASES, CORRECTED_LABELS, SEGMENT_COUNT = 400, 20, 2, 8
DROP_POINTS = 2.2


def simulate_quarter(rng: Rng, weeks: int = 13, merges_per_week: int = 10) -> Counter[str]:
    """Return the counts of "merges", of those "paged" if harmless and "caught" with a drop.

    Each merge is decided twice on the same history: as it is, and with DROP_POINTS lost. The keys
    that start with "edit_" count only the merges that edit the dataset.
    """
    totals = Counter[str]()
    with TemporaryDirectory() as directory:
        branch = _SimulatedBranch(Path(directory))
        with patch.multiple(
            case_sets,
            load_pass_counts=lambda _store, run_id: branch.counts_by_run[run_id],
            read_case_digests=lambda _store, run_id: branch.digests_by_run[run_id],
        ):
            for rates, digests, is_edit in _iter_merges(rng, weeks, merges_per_week):
                result = branch.merge(rng, rates, digests)
                totals.update(result)
                totals.update({f"edit_{name}": count * is_edit for name, count in result.items()})
        branch.store.close()
    return totals


def _iter_merges(
    rng: Rng, weeks: int, merges_per_week: int
) -> Iterator[tuple[Rates, dict[str, str], bool]]:
    """Yield each merge's pass rates and case digests, and whether it edits the dataset.

    Every edit lowers the score, and keeps the share of flips: of the added cases that would always
    pass, half always fail, and each corrected label fails a case that passed.
    """
    rates = populations.generate_rates(rng, INITIAL_CASES)
    digests = dict.fromkeys(populations.list_case_ids(INITIAL_CASES), "initial")
    yield from [(rates, digests, False)] * MAX_BASELINE_RUNS
    for week in range(weeks):
        corrected = rng.choice(np.flatnonzero(rates > 0.9), CORRECTED_LABELS, replace=False)
        added = populations.generate_rates(rng, ADDED_CASES)
        is_hard = (added > 0.99) & (rng.random(ADDED_CASES) < 0.5)
        rates = np.append(rates, np.where(is_hard, 1 - added, added))
        rates[corrected] = 1 - rates[corrected]
        digests = dict.fromkeys(populations.list_case_ids(len(rates)), "initial") | digests
        digests |= {str(index): f"week {week}" for index in corrected}
        for merge_index in range(merges_per_week):
            yield rates, digests, merge_index == 0


class _SimulatedBranch:
    """A main branch and its stored merge runs, under `directory`."""

    def __init__(self, directory: Path) -> None:
        self.store = Store.open(directory)
        self.counts_by_run, self.digests_by_run = {}, {}
        self._mainline = Mainline(Repository(directory), None)

    def merge(self, rng: Rng, rates: Rates, digests: dict[str, str]) -> dict[str, int]:
        """Decide and store one merge. The first MAX_BASELINE_RUNS only build the history."""
        run = self._add_commit(digests)
        counts = populations.draw(rng, rates)
        segments = {case_id: f"s{int(case_id) % SEGMENT_COUNT}" for case_id in counts}
        self.counts_by_run[run.id], self.digests_by_run[run.id] = (counts, segments), digests
        add_run(self.store, run)
        if len(self.counts_by_run) <= MAX_BASELINE_RUNS:
            return {}
        history = RunHistory(self.store, self._mainline, run, None, window_days=14)
        decide = partial(
            decide_merge,
            history=history.build_baseline(history.trailing),
            anchor=history.build_baseline(history.anchor),
            segments=segments,
            alert_on_drop=4,
        )
        harmless = decide(counts, redraw=partial(populations.redraw, rng, rates))
        broken = populations.break_cases(rng, rates, DROP_POINTS)
        dropped = decide(
            populations.draw(rng, broken), redraw=partial(populations.redraw, rng, broken)
        )
        paged, caught = (
            any(finding.confirmed for finding in result.findings) for result in (harmless, dropped)
        )
        return {"merges": 1, "paged": int(paged), "caught": int(caught)}

    def _add_commit(self, digests: dict[str, str]) -> Run:
        mainline, index = self._mainline, len(self._mainline.shas)
        mainline.shas.insert(0, sha := f"{index:040x}")
        mainline.depth = {other: depth for depth, other in enumerate(mainline.shas)}
        started_at = datetime(2020, 1, 1, tzinfo=UTC) + timedelta(hours=index)
        parts = {"cases.jsonl": hash_content(digests), "checks": "unchanged"}
        return Run(
            id=f"run-{index}",
            suite="simulated",
            lane="merge",
            purpose="lane",
            sha=sha,
            suite_version=1,
            instrument=hash_content(parts),
            instrument_parts=parts,
            system="system",
            inputs={},
            aliases={},
            models={},
            dirty=False,
            partial=False,
            cached=False,
            resume_key=sha,
            status="complete",
            started_at=started_at,
            measured_at=started_at,
            alerts=[],
        )
