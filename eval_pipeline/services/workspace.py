"""The workspace: a repository, its store and its suites, as every entry point opens them.

The store and the engine are imported on first use, because they are slow to import:
`evals validate` needs neither, and `evals gate` does not need the engine.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from eval_pipeline.errors import InvalidInputError
from eval_pipeline.git import Repository, find_root
from eval_pipeline.scheduling.suite_index import find_named_suite, find_suites, require_unique_name
from eval_pipeline.suite.loading import (
    Suite,
    load_suite,
)

if TYPE_CHECKING:
    from eval_pipeline.engine.attempt import RunObserver
    from eval_pipeline.engine.runner import EvaluationRunner
    from eval_pipeline.store.database import Store


class Workspace:
    """The repository at `root` and its store. As a context manager, it closes the store on exit."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.repository = Repository(root)

    @classmethod
    def open(cls, path: Path | None = None) -> Self:
        """Return the workspace that contains `path`, by default the working directory."""
        return cls(find_root(path or Path.cwd()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def store(self) -> Store:
        """The writable store. The first access creates or migrates it as needed."""
        from eval_pipeline.store.database import Store

        return Store.open(self.root)

    @cached_property
    def read_only_store(self) -> Store:
        """The store for a read-only role. Raises `EmptyStoreError` if it does not exist yet."""
        from eval_pipeline.store.database import Store

        return Store.open_read_only(self.root)

    def rebind_store(self) -> None:
        """Open the store and bind it to this repository, even if it belongs to another."""
        from eval_pipeline.store.database import Store

        self.close()
        self.store = Store.open(self.root, rebind=True)

    def create_runner(
        self, suite: Suite, ref: str | None, observer: RunObserver | None = None
    ) -> EvaluationRunner:
        """Return a runner for `suite` at `ref`: a commit, a run id, or None (working tree)."""
        from eval_pipeline.analysis.references import resolve_run_commit
        from eval_pipeline.engine.runner import EvaluationRunner

        store, sha = self.store, resolve_run_commit(self.root, ref)
        return EvaluationRunner(suite, store, self.repository, sha, observer)

    def close(self) -> None:
        """Close the connections of the stores that were opened."""
        for name in ("store", "read_only_store"):
            if store := vars(self).pop(name, None):
                store.close()

    def load_suite(self, reference: str | Path) -> Suite:
        """Return the suite for `reference`: its file, directory or name, or one of its run ids."""
        path = self.find_suite_file(reference) or Path(reference)
        return _load_unique_suite(path)

    def find_suite_file(self, reference: str | Path) -> Path | None:
        """Return the file that `load_suite` would load for `reference`, or None."""
        name = str(reference)
        if path := _find_suite_at(Path(reference)):
            return path
        if not name.startswith("run-") or not (suite_name := self._find_run_suite_name(name)):
            return (
                _find_in_directory(self.root / "suites" / name)
                or self.find_suite_by_name(name)
                or self._find_by_directory_name(name)
                # Printed commands have root-relative paths, and may be run in a subdirectory.
                or _find_suite_at(self.root / name)
            )
        if path := self.find_suite_by_name(suite_name):
            return path
        raise InvalidInputError(
            f"{name} is a run of {suite_name}, which is not in suites/. Pass its file"
        )

    def find_suite_by_name(self, name: str) -> Path | None:
        """Return the suite file whose runs are stored under `name`, or None. Two are an error."""
        return find_named_suite(self.root, name)

    def _find_by_directory_name(self, name: str) -> Path | None:
        """This also finds an invalid suite file, so that loading it reports the cause."""
        paths = [path for path in find_suites(self.root) if path.parent.name == name]
        return paths[0] if len(paths) == 1 else None

    def _find_run_suite_name(self, reference: str) -> str | None:
        from eval_pipeline.analysis.references import is_run_id
        from eval_pipeline.store.runs import get_run

        # Read-only, because the gate accepts run ids too.
        return get_run(self.read_only_store, reference).suite if is_run_id(reference) else None


class ReadOnlyWorkspace(Workspace):
    """A workspace for queries, which neither creates nor migrates its store."""

    @cached_property
    def store(self) -> Store:
        """The same store as `read_only_store`."""
        return self.read_only_store


@contextmanager
def open_suite(reference: str | Path) -> Iterator[tuple[Workspace, Suite]]:
    """Yield the suite for `reference` with its workspace, which may be another repository's."""
    if path := _find_suite_at(Path(reference)):
        suite = _load_unique_suite(path)
    else:
        with Workspace.open() as current_workspace:
            suite = current_workspace.load_suite(reference)
    with Workspace(suite.root) as workspace:
        yield workspace, suite


def _load_unique_suite(path: Path) -> Suite:
    suite = load_suite(path, find_root(path))
    require_unique_name(suite)
    return suite


def _find_suite_at(path: Path) -> Path | None:
    return path if path.is_file() else _find_in_directory(path)


def _find_in_directory(directory: Path) -> Path | None:
    paths = (directory / "suite.yaml", directory / "suite.yml")
    return next((path for path in paths if path.is_file()), None)
