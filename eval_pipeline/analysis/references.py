"""Resolves the references that commands and API functions accept: run ids and git refs."""

import re
from pathlib import Path

from eval_pipeline.errors import InvalidInputError, NotFoundError
from eval_pipeline.git import Repository
from eval_pipeline.store.database import Store
from eval_pipeline.store.records import Run
from eval_pipeline.store.runs import find_runs, get_run
from eval_pipeline.store.snapshots import list_snapshot_run_ids

WORKING_TREE = "working-tree"
# The purposes of runs that a user requested, as opposed to those that confirm or explain one.
REQUESTED_PURPOSES = ("lane", "rejudge")


def is_run_id(name: str) -> bool:
    """Return True if `name` has the format of a run id."""
    return bool(re.fullmatch(r"run-[0-9a-f]{10}", name))


def validate_run_name(name: str) -> None:
    """Raise InvalidInputError unless `name` can name a run."""
    is_reserved = is_run_id(name) or name in (WORKING_TREE, "HEAD")
    if is_reserved or not re.fullmatch(r"\w[\w .+-]{0,63}(?<! )", name):
        raise InvalidInputError(
            f"--name {name!r} must be 1 to 64 letters, digits, spaces or characters of _.+-, "
            f"and not a run id, HEAD or {WORKING_TREE}"
        )


def find_named_run(store: Store, suite: str, name: str) -> Run | None:
    """Return the latest complete run of `suite` called `name`, else its latest run, or None."""
    runs = find_runs(store, id=list_snapshot_run_ids(store, suite=suite, name=name))
    return next((run for run in runs if run.status == "complete"), runs[0] if runs else None)


def get_named_run(store: Store, suite: str, name: str) -> Run:
    """Return the run of `find_named_run`, or raise NotFoundError."""
    if run := find_named_run(store, suite, name):
        return run
    raise NotFoundError(f"{suite} has no run named {name!r}. List them with: evals history SUITE")


def resolve_run_name(store: Store, suite: str, ref: str) -> str:
    """Return the id of the run of `suite` called `ref`. Any other `ref` is returned unchanged."""
    run = find_named_run(store, suite, ref)
    return run.id if run else ref


def resolve_run_commit[RefT: (str, str | None)](root: Path, ref: RefT) -> RefT:
    """Return the commit that run id `ref` measured. Any other `ref` is returned unchanged."""
    if ref is None or not is_run_id(ref):
        return ref
    run = _read_run(root, ref)
    if run.dirty or not run.sha:
        raise InvalidInputError(
            f"{ref} measured a dirty working tree, so it does not identify a commit. Pass a sha"
        )
    return run.sha


def parse_comparison_sides(suite: str | Path, base: str, head: str | None) -> tuple[str, str]:
    """Return the base and head of `SUITE BASE [HEAD]`, or of `RUN HEAD` if `suite` is a run id."""
    if head is not None:
        return base, head
    return (str(suite), base) if is_run_id(str(suite)) else (base, WORKING_TREE)


def find_commit_runs(
    store: Store, repository: Repository, suite: str, ref: str
) -> tuple[str, list[Run]]:
    """Return the full sha of `ref`, and its runs of `suite` except those of a dirty tree."""
    ref = resolve_run_commit(repository.root, ref)
    # A job may know a sha whose commit its clone lacks.
    sha = ref if find_runs(store, suite=suite, sha=ref, limit=1) else repository.resolve(ref)
    return sha, [run for run in find_runs(store, suite=suite, sha=sha) if not run.dirty]


def _read_run(root: Path, run_id: str) -> Run:
    # Read-only, because the gate accepts run ids too.
    store = Store.open_read_only(root)
    try:
        return get_run(store, run_id)
    finally:
        store.close()
