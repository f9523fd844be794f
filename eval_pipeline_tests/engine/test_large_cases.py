"""Cases with a long context pass through a run and its report in bounded memory."""

import sqlite3
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from threading import Event

import psutil
import pytest

from eval_pipeline.reporting.html.report_file import render_html
from eval_pipeline.reporting.report import build_run_report
from eval_pipeline.store import tables
from eval_pipeline.store.database import Store, upsert
from eval_pipeline_tests.support.project import build_marked_cases

pytestmark = pytest.mark.integration
CASE_COUNT, CONTEXT_BYTES = 300, 200_000


@pytest.fixture
def large_project(project, provider):
    # The fake provider shares this process, and would keep every request.
    provider.intercept = lambda _: provider.requests.clear()
    context = "depot" * (CONTEXT_BYTES // 5)
    cases = [case | {"context": context} for case in build_marked_cases(CASE_COUNT)]
    project.write_suite(cases, judge=None, checks=[{"type": "contains", "value": "ANSWER-GOOD"}])
    project.commit()
    return project


def test_neither_the_suite_nor_the_page_holds_the_contexts(large_project):
    run = large_project.measure()
    tracemalloc.start()
    suite = large_project.load_suite()
    assert sum(1 for _ in suite.dataset.iter_cases()) == CASE_COUNT
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    store = large_project.open_store()
    html = render_html(
        store,
        large_project.repository,
        suite,
        build_run_report(store, large_project.repository, suite, run),
    )
    assert (run.status, run.score) == ("complete", 80)
    assert peak < CASE_COUNT * CONTEXT_BYTES / 2
    assert len(html) < 2 * CONTEXT_BYTES


def test_a_locked_store_bounds_the_cases_in_memory(large_project, provider):
    def count_answers():
        return provider.ledger()["generator"]["answered"]

    def lock_store_until_calls_stop():
        assert started.wait(300)
        with closing(sqlite3.connect(large_project.root / ".evals/evals.db", timeout=60)) as db:
            db.execute("BEGIN IMMEDIATE")
            first, last = count_answers(), None
            while last != (last := count_answers()):
                time.sleep(3)
            return last - first

    started = Event()
    provider.intercept = lambda _: started.set() or provider.requests.clear()
    with ThreadPoolExecutor() as pool:
        unwritten_count = pool.submit(lock_store_until_calls_stop)
        assert large_project.measure().score == 80
    assert unwritten_count.result() * CONTEXT_BYTES < 40e6


def measure_memory_growth(root):
    """Return the growth in bytes of a process that stores a decreasing number of cases."""
    store, sizes = Store.open(root), []
    for count in range(30, 0, -1):
        rows = [{"digest": f"{n}", "content": "x" * CONTEXT_BYTES} for n in range(count)]
        with store.engine.begin() as connection:
            upsert(connection, tables.documents, rows, update=[])
        sizes.append(psutil.Process().memory_info().rss)
    return max(sizes) - sizes[0]


def test_the_store_keeps_no_copy_of_what_it_has_written(tmp_path):
    # tracemalloc does not see SQLite's memory, and this process has freed memory to reuse.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert pool.submit(measure_memory_growth, tmp_path).result() < 40e6
