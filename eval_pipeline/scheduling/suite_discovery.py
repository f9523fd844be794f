"""Discovers the suites to monitor, each as it is at the tip of its branch."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from io import BytesIO, TextIOWrapper
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

from eval_pipeline.conversions import format_suggestion
from eval_pipeline.errors import EvalsError, InvalidInputError
from eval_pipeline.git import Repository, run_git
from eval_pipeline.scheduling.suite_index import SUITE_PATHSPECS, find_suites, list_committed_suites
from eval_pipeline.store.alerts import close_suite_alerts, list_open_alerts
from eval_pipeline.store.database import Store
from eval_pipeline.suite.loading import (
    Suite,
    get_suite_name,
    load_suite,
    load_suite_file,
    parse_suite_file,
)
from eval_pipeline.suite.schema import SuiteFile
from eval_pipeline.suite.watch import WatchSettings

_MAX_COMMIT_COUNT = 50


class BranchRef(NamedTuple):
    """A branch or tag; without a remote, the local one."""

    ref: str
    remote: str | None

    @classmethod
    def from_settings(cls, repository: Repository, watch: WatchSettings) -> Self:
        """Return the branch of `repository` that `watch` selects."""
        remote = (watch.remote or repository.get_default_remote()) if watch.fetch else None
        return cls(repository.find_first_branch(watch.branch_names, remote), remote)

    def __str__(self) -> str:
        return f"{self.remote}/{self.ref}" if self.remote else self.ref

    def resolve_tip(self, repository: Repository, *, fetch: bool) -> tuple[str | None, str | None]:
        """Return its commit and the fetch error. After an error, the commit is the last fetched."""
        try:
            return repository.resolve_tip(self.ref, self.remote, fetch and bool(self.remote)), None
        except EvalsError as error:
            return None if not fetch else self.resolve_tip(repository, fetch=False)[0], str(error)


@dataclass(frozen=True, slots=True)
class MonitoredSuite:
    """A suite file at `path`, and its state on the branch `source`."""

    name: str
    path: str
    source: BranchRef
    # Where the tip's file is broken or missing, the working tree's, if that can be read.
    spec: SuiteFile | None
    # None while nothing can be run: the suite has a problem, or is not on its branch yet.
    tip: str | None = None
    problem: str | None = None
    fetch_error: str | None = None

    @property
    def watch(self) -> WatchSettings:
        """The suite's `watch` section, or the defaults if its file is unreadable."""
        return self.spec.watch if self.spec else WatchSettings()

    @property
    def status_message(self) -> str:
        """The branch that is watched, or the reason that none is."""
        if self.tip:
            return f"watching {self.source}"
        return self.problem or f"not watched until {self.path} is on {self.source}"

    def resolve_lane_commit(self, repository: Repository, lane: str, *, fetch: bool = True) -> str:
        """Return the commit that the scheduled `lane` measures."""
        ref = self.watch.schedules[lane].ref if lane in self.watch.schedules else None
        source = BranchRef(ref or self.source.ref, self.source.remote)
        if sha := source.resolve_tip(repository, fetch=fetch)[0]:
            return sha
        raise InvalidInputError(
            f"{self.path}: there is no branch or tag {source} for the {lane} lane"
        )

    @contextmanager
    def checkout(self, repository: Repository, sha: str) -> Iterator[Suite]:
        """Yield the suite as loaded from a temporary checkout of `sha`."""
        with repository.checkout(sha) as directory:
            try:
                suite = load_suite(Path(directory, self.path), directory)
            except InvalidInputError as error:
                message = f"on {self.source}, {error}".replace(f"{directory}/", "")
                raise InvalidInputError(message) from None
            # Baselines must follow the watched branch, not the clone's stale local one.
            override_watch_settings(suite, remote=self.source.remote)
            yield suite


def discover_suites(repository: Repository, *, fetch: bool = False) -> list[MonitoredSuite]:
    """Return the suites of the working tree, and of the branches that those suites watch."""
    local: dict[str, SuiteFile | InvalidInputError] = {}
    for file in find_suites(repository.root):
        path = file.relative_to(repository.root).as_posix()
        try:
            local[path] = load_suite_file(file)
        except InvalidInputError as error:
            local[path] = error
    reader = _SuiteReader(repository, fetch)
    sources = {
        path: BranchRef.from_settings(repository, spec.watch)
        for path, spec in local.items()
        if isinstance(spec, SuiteFile)
    }
    branches = list(dict.fromkeys(sources.values())) or [
        BranchRef.from_settings(repository, WatchSettings())
    ]
    for source in branches:
        tip = reader.get_tip(source)[0]
        for path in list_committed_suites(repository, tip) if tip else ():
            sources.setdefault(path, source)
    candidates = (
        reader.read_suite(path, sources.get(path, branches[0]), local.get(path))
        for path in sorted({*sources, *local})
    )
    suites = list(filter(None, candidates))
    return [_stop_if_duplicate(suite, suites) for suite in suites]


def find_monitored_suite(repository: Repository, name: str, *, fetch: bool) -> MonitoredSuite:
    """Return the suite called `name`, after fetching its branch if `fetch` is set."""
    # Of two with one name, the one that can run comes last, and so is kept.
    discovered = sorted(discover_suites(repository, fetch=fetch), key=lambda suite: bool(suite.tip))
    suites = {suite.name: suite for suite in discovered}
    if name not in suites:
        raise InvalidInputError(
            f"there is no suite {name!r} in a suites/ directory. {format_suggestion(name, suites)}"
        )
    return suites[name]


def override_watch_settings(suite: Suite, **values: str | None) -> None:
    """Replace the given `values` in the `watch` section of the loaded `suite`."""
    suite.spec = suite.spec.model_copy(update={"watch": suite.spec.watch.model_copy(update=values)})


def close_removed_suites(
    store: Store, repository: Repository, suites: list[MonitoredSuite], now: datetime
) -> None:
    """Close the alerts of each deleted or renamed suite. `suites` are all the watched suites.

    Absence from `suites` is not sufficient: a suite may be outside suites/, or newer than this
    clone. The watched branch's history must contain the name.
    """
    unknown_names = {alert.suite for alert in list_open_alerts(store)} - {
        suite.name for suite in suites
    }
    # The name in a suite file that cannot be parsed may be any of these.
    if not unknown_names or any(suite.problem for suite in suites):
        return
    sources = {
        BranchRef.from_settings(repository, WatchSettings()),
        *(suite.source for suite in suites),
    }
    former_names = {name for source in sources for name in _read_former_names(repository, source)}
    for name in sorted(unknown_names & former_names):
        reason = f"If it was renamed, set `name: {name}` in its file to keep its baseline."
        close_suite_alerts(store, name, reason, now)


class _SuiteReader:
    def __init__(self, repository: Repository, fetch: bool) -> None:
        self._repository, self._fetch = repository, fetch
        self._tips: dict[BranchRef, tuple[str | None, str | None]] = {}

    def get_tip(self, source: BranchRef) -> tuple[str | None, str | None]:
        if source not in self._tips:
            self._tips[source] = source.resolve_tip(self._repository, fetch=self._fetch)
        return self._tips[source]

    def read_suite(
        self, path: str, source: BranchRef, local: SuiteFile | InvalidInputError | None
    ) -> MonitoredSuite | None:
        """None for a suite that its branch has since removed."""
        with suppress(InvalidInputError):
            if spec := self._read_committed_spec(path, source):
                source = BranchRef.from_settings(self._repository, spec.watch)
        tip, fetch_error = self.get_tip(source)
        problem = str(local) if isinstance(local, InvalidInputError) else None
        try:
            if spec := self._read_committed_spec(path, source):
                return MonitoredSuite(
                    self._get_name(path, spec), path, source, spec, tip, None, fetch_error
                )
            if not tip:
                problem = f"there is no branch {source}. Name yours in watch.branch of {path}"
            elif local is None or self._was_removed(path, tip):
                return None
        except InvalidInputError as error:
            problem = str(error)
        spec = local if isinstance(local, SuiteFile) else None
        return MonitoredSuite(
            self._get_name(path, spec), path, source, spec, None, problem, fetch_error
        )

    def _read_committed_spec(self, path: str, source: BranchRef) -> SuiteFile | None:
        tip = self.get_tip(source)[0]
        if not tip or (content := self._repository.read(tip, path)) is None:
            return None
        text = TextIOWrapper(BytesIO(content), encoding="utf-8-sig", errors="replace").read()
        return parse_suite_file(text, f"{path} on {source}")

    def _was_removed(self, path: str, tip: str) -> bool:
        head = self._repository.get_head()
        return bool(
            head
            and self._repository.is_tracked(head, path)
            and self._repository.is_ancestor(head, tip)
        )

    def _get_name(self, path: str, spec: SuiteFile | None) -> str:
        root = self._repository.root
        return (
            get_suite_name(Path(root, path), root, spec)
            if spec
            else PurePosixPath(path).parent.name
        )


def _stop_if_duplicate(suite: MonitoredSuite, suites: list[MonitoredSuite]) -> MonitoredSuite:
    """Two suites with one name both stop, unless only one of them is on its branch."""
    for other in suites:
        if other is not suite and other.name == suite.name and (other.tip or not suite.tip):
            problem = f"{suite.path} and {other.path} are both named {suite.name}. Rename one"
            return replace(suite, tip=None, problem=problem)
    return suite


def _read_former_names(repository: Repository, source: BranchRef) -> Iterator[str]:
    """Each suite name as it was before a recent commit of `source` edited or deleted its file."""
    if not (tip := source.resolve_tip(repository, fetch=False)[0]):
        return
    options = ("--first-parent", "--no-renames", "--diff-filter=DM", "--name-only", "-z")
    command = ("log", *options, "--format=%H", f"--max-count={_MAX_COMMIT_COUNT}", tip)
    output = run_git(repository.root, "--no-literal-pathspecs", *command, "--", *SUITE_PATHSPECS)
    sha = tip
    for entry in output.stdout.decode(errors="replace").split("\0"):
        if "/" not in (path := entry.lstrip("\n")):
            sha = path
            continue
        with suppress(InvalidInputError):
            content = repository.read(repository.resolve(f"{sha}^", fetch=False), path) or b""
            spec = parse_suite_file(content.decode("utf-8-sig", errors="replace"), path)
            yield get_suite_name(repository.root / path, repository.root, spec)
