"""Times the start of `evals view` and `evals serve`, the web app's pages and one of Dagster's."""

import shutil
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx
from playwright.sync_api import expect, sync_playwright

from benchmarks.commands.timing import Timing
from eval_pipeline import urls
from eval_pipeline.git import Repository
from eval_pipeline.store.database import Store
from eval_pipeline.store.experiments import list_experiments
from eval_pipeline.store.runs import find_runs
from eval_pipeline.store.traffic import read_traffic_days
from eval_pipeline_tests.support.project import EVALS
from eval_pipeline_tests.support.servers import BROWSER_OFFLINE, DagsterServer

# DagsterServer hurries the sensors, which would take the processor from the page.
SERVE = ("env", "-u", "EVALS_TICK_SECONDS", *EVALS, "serve")


def list_page_addresses(root: Path) -> dict[str, str]:
    """Return the address of each page by row name. Two need the row of their command first."""
    with closing(Store.open_read_only(root)) as store:
        head, base = find_runs(store, suite="shop", lane="merge", purpose="lane", limit=2)
        experiments, traffic_days = (
            list_experiments(store, "shop"),
            read_traffic_days(store, "shop"),
        )
    pages = {
        "home": "/",
        "suite": urls.build_suite_url("shop"),
        "trend of 100 costs": urls.build_suite_url("shop", metric="cost_per_case_usd", runs=100),
        "trend of 500 scores": urls.build_suite_url("shop", runs=500),
        "gate of a commit": urls.build_suite_url("shop", sha=base.sha),
        "run": urls.build_run_url(head.id),
        "search": urls.build_run_url(head.id, q="zeppelin"),
        "case": urls.build_case_url(head.id, "case-4"),
        "comparison": urls.build_comparison_url(base.id, head.id),
        "review": urls.build_review_url("shop"),
        "doubtful verdicts": urls.build_review_url("shop", queue="doubtful"),
    }
    if experiments:
        pages["experiment"] = urls.build_experiment_url(experiments[0].id)
    if traffic_days:
        pages["traffic"] = urls.build_traffic_url("shop")
    addresses = {f"page, {name}": address for name, address in pages.items()}
    # The first column waits for its build, which is then kept for each installed version.
    return addresses | {"chart library": "/vega.js"}


def measure_view(root: Path) -> dict[str, Timing | None]:
    """Each page's time is that of its first request, without a browser."""
    addresses = list_page_addresses(root)

    def fetch_home() -> httpx.Response | None:
        with suppress(httpx.ConnectError):
            return client.get(server.url).raise_for_status()
        return None

    with httpx.Client(timeout=120, follow_redirects=True, trust_env=False) as client:
        started = time.perf_counter()
        with DagsterServer(root, root.with_suffix(".log"), (*EVALS, "view")) as server:
            server.wait_until(fetch_home)
            timings = {"view, until its first page": Timing(time.perf_counter() - started, None)}
            for name, address in addresses.items():
                started = time.perf_counter()
                response = client.get(server.url + address)
                timings[name] = Timing(time.perf_counter() - started, None)
                if not response.is_success:
                    print(f"{name}: status {response.status_code}", file=sys.stderr)
                    timings[name] = None
    return timings


def measure_serve(root: Path) -> dict[str, Timing]:
    partition, started = f"shop:merge:{Repository(root).get_head()}", time.perf_counter()
    with (
        DagsterServer(root, root.with_suffix(".log"), SERVE) as ui_server,
        sync_playwright() as playwright,
    ):
        ui_server.wait_until(lambda: ui_server.list_definitions("sensors"))
        ready = time.perf_counter() - started
        program = shutil.which("chromium")
        page = playwright.chromium.launch(executable_path=program, args=BROWSER_OFFLINE).new_page()
        page.add_init_script("localStorage.setItem('communityNux', '1')")
        started = time.perf_counter()
        page.goto(f"{ui_server.url}/assets/score?view=partitions&partition={partition}")
        expect(page.get_by_text("run-").first).to_be_visible(timeout=120_000)
        shown = time.perf_counter() - started
    return {"serve, until it answers": Timing(ready, None), "UI asset page": Timing(shown, None)}
