"""Histories written straight into the store, which is much quicker than measuring them."""

from dataclasses import asdict
from datetime import UTC, datetime
from uuid import uuid4

from eval_pipeline.store import tables
from eval_pipeline.store.records import Run, Verdict
from eval_pipeline.store.runs import add_run
from eval_pipeline.suite.lanes import LANES


def build_cases(count, segments=4, prefix="c"):
    return [
        {"id": f"{prefix}{n}", "input": f"Order {prefix}{n}?", "segment": f"s{n % segments}"}
        for n in range(count)
    ]


def open_project(project):
    return project.load_suite(), project.open_store(), project.repository, datetime.now(UTC)


def build_alert(kind, ids, new=True):
    return {"kind": kind, "reason": "", "segment": None, "cases": list(ids), "new": new}


def store_run(project, failing=(), lane="merge", **fields):
    """A run of a new commit in which just these cases fail."""
    suite, store, _, now = open_project(project)
    defaults = {
        "id": uuid4().hex,
        "suite": suite.name,
        "purpose": "lane",
        "sha": project.commit(),
        "suite_version": 1,
        "instrument": suite.get_instrument(LANES[lane]).fingerprint,
        "status": "complete",
        **dict.fromkeys(("system", "resume_key"), "one"),
        **{name: {} for name in ("instrument_parts", "inputs", "aliases", "models")},
        **dict.fromkeys(("dirty", "partial", "cached"), False),
        **dict.fromkeys(("started_at", "measured_at"), now),
    }
    run = Run(lane=lane, **defaults | fields)
    add_run(store, run)
    verdicts = [
        Verdict(ref.id, 0, ref.digest, ref.segment, "fail" if ref.id in failing else "pass", [])
        for ref in suite.get_dataset(LANES[lane]).refs
    ]
    with store.engine.begin() as connection:
        connection.execute(
            tables.verdicts.insert(), [asdict(v) | {"run_id": run.id} for v in verdicts]
        )
