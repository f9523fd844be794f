"""Finds the suite files in every `suites/` directory of a repository, without importing the store.

Git lists the files, so ignored directories are never walked and submodules are left out.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from eval_pipeline.errors import InvalidInputError
from eval_pipeline.git import Repository, run_git
from eval_pipeline.suite.loading import Suite, get_suite_name, load_suite_file

SUITE_PATHSPECS = (":(glob)**/suites/*/suite.yaml", ":(glob)**/suites/*/suite.yml")
_SUITE_PATH = re.compile(r"(.+/)?suites/[^/]+/suite\.ya?ml")
_DEPENDENCY_PATH = re.compile(r"(^|/)(node_modules|site-packages)/")


def find_suites(root: Path) -> list[Path]:
    """Return the suite files of the working tree at `root`, sorted.

    Those in `root`/suites are found even if git ignores them, or `root` is not a repository.
    """
    options = ("-z", "--cached", "--others", "--exclude-standard")
    listing = run_git(root, "--no-literal-pathspecs", "ls-files", *options, "--", *SUITE_PATHSPECS)
    paths = os.fsdecode(listing.stdout).split("\0")
    paths += [path.relative_to(root).as_posix() for path in root.glob("suites/*/suite.y*ml")]
    return sorted(file for path in _select_suite_paths(paths) if (file := root / path).is_file())


@lru_cache(maxsize=64)
def list_committed_suites(repository: Repository, sha: str) -> list[str]:
    """Return the paths of the suite files in the commit `sha`, which must be a full sha."""
    return _select_suite_paths(repository.list_files(sha, "."))


def find_named_suite(root: Path, name: str) -> Path | None:
    """Return the suite file under `root` whose runs are stored under `name`, or None.

    Raises InvalidInputError if two suites have that name.
    """
    paths = _filter_by_name(root, find_suites(root), name)
    _reject_duplicates(root, paths, name)
    return next(iter(paths), None)


def require_unique_name(suite: Suite) -> None:
    """Raise InvalidInputError if `suite` and another are in `suites/` directories with one name."""
    if _SUITE_PATH.fullmatch(suite.relative_path):
        others = [path for path in find_suites(suite.root) if not path.samefile(suite.path)]
        duplicates = _filter_by_name(suite.root, others, suite.name)
        _reject_duplicates(suite.root, [suite.path, *duplicates], suite.name)


def _select_suite_paths(paths: Iterable[str]) -> list[str]:
    candidates = {path for path in paths if path.endswith(("/suite.yaml", "/suite.yml"))}
    return sorted(
        path
        for path in candidates
        if _SUITE_PATH.fullmatch(path) and not _DEPENDENCY_PATH.search(path)
    )


def _filter_by_name(root: Path, paths: list[Path], name: str) -> list[Path]:
    matches = []
    for path in paths:
        with suppress(InvalidInputError):
            if get_suite_name(path, root, load_suite_file(path)) == name:
                matches.append(path)
    return matches


def _reject_duplicates(root: Path, paths: list[Path], name: str) -> None:
    if len(paths) > 1:
        first, second = (os.path.relpath(path, root) for path in paths[:2])
        raise InvalidInputError(
            f"{first} and {second} are both named {name}, and would share one history. "
            "Give one a `name`."
        )
