"""Detects saved files in a repository, for `evals run --watch`.

A file that changes during a run was saved by the user or written by the application. Both start
another run, until the same file has changed in enough consecutive runs to count as output.
"""

import math
import os
import re
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from time import monotonic
from typing import Self

import watchfiles

from eval_pipeline.errors import CouldNotMeasure
from eval_pipeline.git import run_git
from eval_pipeline.redaction import is_credential_file
from eval_pipeline.settings import STATE_DIRECTORY, get_database_url
from eval_pipeline.suite.loading import Suite

# A save may be several writes. It has ended when no event follows within this interval.
_QUIET_INTERVAL_MS = 15
_MAX_BATCH_MS, _WAKE_INTERVAL_MS = 500, 100
# An event that is reported this soon after a run may have occurred during it.
_MAX_EVENT_DELAY_S = 0.2
_EXCLUDED_DIRECTORIES = {".git", STATE_DIRECTORY, "__pycache__", "node_modules", ".idea"}
# The swap, backup and lock files of editors.
_TEMPORARY_FILE = re.compile(r".*(\.sw[a-px]|~|___jb_\w+___|\.pyc)|\.?#.*|\.DS_Store|4913")
_SOURCE_FILE = re.compile(r".*\.(py|[cm]?[jt]sx?|go|rs|rb|java|kt|php|sh|md|ya?ml|toml|j2|jinja2?)")
# The number of consecutive runs after which a source file, or any other file, counts as output.
_SOURCE_RUN_LIMIT, _OTHER_RUN_LIMIT = 10, 2
# Later runs complete, so that an application that writes a source file still gets a result.
_MAX_CANCELLED_RUNS = 3


@dataclass(frozen=True, slots=True)
class FileChange:
    """A change to `path`, which is relative to the repository's root."""

    path: str
    # Identifies a file across runs. Output may have a new name in each run.
    group: str
    run_limit: float
    is_ignored: bool


class FileWatcher:
    """A context manager that collects the changes under `root`, except to `output_paths`.

    A file that git ignores counts only if the suite names it, or if it is a dotenv file.
    """

    def __init__(self, root: Path, output_paths: Iterable[Path]) -> None:
        self._root, self._output_paths = root, {path.resolve() for path in output_paths}
        # A SQLite store may be in the tree.
        store_name = re.escape((get_database_url() or "/evals.db").rpartition("/")[2])
        self._store_file = re.compile(rf"{store_name}(-wal|-shm|-journal|\.lock)?")
        self._suite_files: set[Path] = set()
        self._local_patterns: list[str] = []
        self._changes: set[FileChange] = set()
        # The groups that changed during the latest run, and in how many runs before it in a row.
        self._written_groups: set[str] = set()
        self._run_counts: Counter[str] = Counter()
        self._run_ended_at = -math.inf
        self._error: Exception | None = None
        self._condition = threading.Condition()
        self._is_ready, self._is_stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._collect_changes, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        self._is_ready.wait()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopped.set()
        self._thread.join()

    def include_suite(self, suite: Suite) -> None:
        """Also watch the files and the `local_files` that `suite` names, even if ignored."""
        spec = suite.spec
        names = [spec.generation.prompt, spec.judge.prompt if spec.judge else None]
        names += [source.file for source in spec.inputs.values() if not isinstance(source, str)]
        files = [suite.path, suite.dataset.path, *(suite.resolve(name) for name in names if name)]
        self._suite_files = {*files, *(path.resolve() for path in files)}
        self._local_patterns = list(spec.generation.local_files)

    def start_run(self) -> list[FileChange]:
        """Return the edits so far, and forget them: the run that starts now reads them."""
        with self._condition:
            edits, counts = self.list_edits(), self._run_counts
            outputs = {each.group for each in self._changes if each not in edits}
            self._run_counts = Counter(
                {group: counts[group] + 1 for group in self._written_groups | outputs}
            )
            self._changes, self._written_groups, self._run_ended_at = set(), set(), math.inf
            return edits

    def end_run(self) -> None:
        """Record that the application has stopped, so that later changes are the user's."""
        self._run_ended_at = monotonic()

    def list_edits(self) -> list[FileChange]:
        """Return the changes since `start_run` that outdate its result."""
        with self._condition:
            return [each for each in self._changes if not self._is_output(each)]

    def list_outputs(self) -> list[str]:
        """Return the paths that changed since `start_run` and count as the application's output."""
        with self._condition:
            return sorted(each.path for each in self._changes if self._is_output(each))

    def should_cancel_run(self) -> bool:
        """Return whether a source file has changed since `start_run`."""
        return any(
            each.run_limit == math.inf
            or (
                each.run_limit == _SOURCE_RUN_LIMIT
                and self._run_counts[each.group] < _MAX_CANCELLED_RUNS
            )
            for each in self.list_edits()
        )

    def wait_for_edit(self) -> None:
        """Block until `list_edits` is not empty. Raises CouldNotMeasure if watching has failed."""
        with self._condition:
            self._condition.wait_for(lambda: self._error or self.list_edits())
            if self._error:
                raise CouldNotMeasure(
                    f"cannot watch {self._root}: {self._error}. "
                    "Set WATCHFILES_FORCE_POLLING=1 to poll for changes"
                )

    def _is_output(self, change: FileChange) -> bool:
        return self._run_counts[change.group] + 1 >= change.run_limit

    def _collect_changes(self) -> None:
        try:
            for events in watchfiles.watch(
                self._root,
                watch_filter=lambda _, name: self._is_candidate(Path(name)),
                debounce=_MAX_BATCH_MS,
                step=_QUIET_INTERVAL_MS,
                rust_timeout=_WAKE_INTERVAL_MS,
                yield_on_timeout=True,
                stop_event=self._is_stopped,
                ignore_permission_denied=True,
            ):
                # The first result, usually a timeout, shows that the watches are installed.
                self._is_ready.set()
                if events:
                    self._record_changes({os.path.relpath(name, self._root) for _, name in events})
        except Exception as error:
            with self._condition:
                self._error = error
                self._condition.notify()
            self._is_ready.set()

    def _is_candidate(self, path: Path) -> bool:
        return not (
            _EXCLUDED_DIRECTORIES.intersection(path.relative_to(self._root).parts)
            or _TEMPORARY_FILE.fullmatch(path.name)
            or self._store_file.fullmatch(path.name)
            or path in self._output_paths
        )

    def _record_changes(self, paths: set[str]) -> None:
        listing = b"".join(os.fsencode(path) + b"\0" for path in paths)
        ignored_paths = self._list_git_paths("check-ignore", "-z", "--stdin", stdin=listing)
        paths = {path for path in paths if path not in ignored_paths or self._is_named(path)}
        changes = {self._classify_change(path, path in ignored_paths) for path in paths}
        with self._condition:
            self._changes |= changes
            for change in changes:
                if monotonic() < self._run_ended_at + _MAX_EVENT_DELAY_S:
                    self._written_groups.add(change.group)
                else:
                    self._run_counts.pop(change.group, None)
            self._condition.notify()

    def _classify_change(self, path: str, is_ignored: bool) -> FileChange:
        if self._root / path in self._suite_files:
            return FileChange(path, path, math.inf, is_ignored)
        is_source = _SOURCE_FILE.fullmatch(path) or is_credential_file(Path(path).name)
        if is_source or self._list_git_paths("ls-files", "-z", "--", path):
            return FileChange(path, path, _SOURCE_RUN_LIMIT, is_ignored)
        group = f"{Path(path).parts[:-1][:1]} {Path(path).suffix}"
        return FileChange(path, group, _OTHER_RUN_LIMIT, is_ignored)

    def _list_git_paths(self, *arguments: str, stdin: bytes = b"") -> list[str]:
        return os.fsdecode(run_git(self._root, *arguments, stdin=stdin).stdout).split("\0")[:-1]

    def _is_named(self, path: str) -> bool:
        return (
            self._root / path in self._suite_files
            or is_credential_file(Path(path).name)
            or any(
                fnmatch(str(each), pattern.rstrip("/"))
                for pattern in self._local_patterns
                for each in (Path(path), *Path(path).parents)
            )
        )
