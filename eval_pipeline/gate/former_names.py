"""Finds the names under which the store has a suite's runs from before a rename or a move."""

import os
from collections.abc import Iterator
from contextlib import suppress

from eval_pipeline.errors import InvalidInputError
from eval_pipeline.git import Repository, run_git
from eval_pipeline.store.database import Store
from eval_pipeline.store.draws import read_case_digests
from eval_pipeline.store.records import Run
from eval_pipeline.store.runs import find_runs, list_suite_names
from eval_pipeline.suite.lanes import GATE_LANES
from eval_pipeline.suite.loading import Suite, get_suite_name, parse_suite_file
from eval_pipeline.suite.schema import SuiteFile


def list_former_names(suite: Suite, store: Store, repository: Repository) -> list[str]:
    """Return the names in `store` that `suite` has replaced in the working tree."""
    return [
        name
        for name in list_suite_names(store)
        if name != suite.name and not _is_defined(repository, name)
        for run in find_runs(store, suite=name, lane=GATE_LANES, purpose="lane", limit=1)
        if _is_renamed(suite, store, repository, run)
    ]


def _is_defined(repository: Repository, name: str) -> bool:
    """Return True if the suite `name` is at its default path, which rules out most names."""
    path = f"suites/{name}/suite.yaml"
    return _parse_name(repository, path, _read_working_file(repository, path)) == name


def _is_renamed(suite: Suite, store: Store, repository: Repository, run: Run) -> bool:
    """Return True if `suite` has replaced the suite of `run`, with its path, cases or target."""
    changed_paths = list(_iter_changed_yaml_paths(repository, run.sha))
    if not changed_paths:
        return False
    paths = {*changed_paths, suite.relative_path}
    old_names = {
        path: _parse_name(repository, path, repository.read(run.sha, path)) for path in paths
    }
    new_names = {
        _parse_name(repository, path, _read_working_file(repository, path)) for path in paths
    }
    if run.suite not in set(old_names.values()) - new_names or suite.name in old_names.values():
        return False
    digests = set(read_case_digests(store, run.id).values())
    has_common_case = any(ref.digest in digests for ref in suite.dataset.refs)
    if has_common_case or old_names[suite.relative_path] == run.suite:
        return True
    old_path = next(path for path, name in old_names.items() if name == run.suite)
    old_spec = _parse_spec(old_path, repository.read(run.sha, old_path))
    return old_spec is not None and old_spec.generation == suite.spec.generation


def _iter_changed_yaml_paths(repository: Repository, sha: str) -> Iterator[str]:
    """Yield the YAML files in which the working tree differs from `sha`; none if it is unknown."""
    options = ("--name-only", "--no-renames", "-z", "--end-of-options")
    paths = os.fsdecode(run_git(repository.root, "diff-index", *options, sha, "--").stdout)
    return (path for path in paths.split("\0") if path.endswith((".yaml", ".yml")))


def _read_working_file(repository: Repository, path: str) -> bytes | None:
    file = repository.root / path
    return file.read_bytes() if file.is_file() else None


def _parse_name(repository: Repository, path: str, content: bytes | None) -> str | None:
    """Return the name of the suite file at `path` with `content`, or None if it is no suite."""
    if spec := _parse_spec(path, content):
        with suppress(InvalidInputError):
            return get_suite_name(repository.root / path, repository.root, spec)
    return None


def _parse_spec(path: str, content: bytes | None) -> SuiteFile | None:
    """Return the suite file at `path` with `content`, or None if it is no suite."""
    if content:
        with suppress(InvalidInputError):
            return parse_suite_file(content.decode("utf-8-sig", "replace"), path)
    return None
