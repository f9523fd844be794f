"""The output of `evals run`, and its `--watch` loop."""

import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from eval_pipeline.cli.common import print_json, print_stderr
from eval_pipeline.cli.output import ReportFiles, get_terminal_width, print_lines, show_progress
from eval_pipeline.engine.draw_executor import Progress
from eval_pipeline.engine.request import RunRequest
from eval_pipeline.errors import EvalsError, RunStoppedError
from eval_pipeline.formatting import format_names
from eval_pipeline.orchestration import run_suite
from eval_pipeline.redaction import Redactor
from eval_pipeline.reporting import models
from eval_pipeline.reporting.report import build_run_report
from eval_pipeline.reporting.snapshots import compare_with_selected_baseline
from eval_pipeline.reporting.terminal import format_report
from eval_pipeline.services import queries
from eval_pipeline.services.edit_loop import EditRequest, measure_edit, validate_edit_request
from eval_pipeline.services.evaluation import override_limits
from eval_pipeline.services.workspace import Workspace, open_suite
from eval_pipeline.store.records import Run
from eval_pipeline.store.snapshots import find_snapshot
from eval_pipeline.suite.lanes import get_lane
from eval_pipeline.suite.loading import Suite, load_suite

if TYPE_CHECKING:
    from eval_pipeline.services.file_watcher import FileWatcher

_MAX_LISTED_PATHS = 3


class NamedRunOutput(models.RunOutput):
    """What `evals run --json` prints."""

    name: str | None
    # With the run of `--against`, or with the last run of the same cases.
    comparison: models.ComparisonOutput | None


@dataclass(frozen=True, slots=True)
class RunPrinter:
    """Prints a run and writes its `files`. With `is_streaming`, JSON is one line for each run."""

    files: ReportFiles
    as_json: bool
    is_streaming: bool

    def print_run(self, workspace: Workspace, suite: Suite, run: Run) -> None:
        """Print `run` as JSON or as a report."""
        if self.as_json:
            snapshot = find_snapshot(workspace.store, run.id)
            comparison = compare_with_selected_baseline(workspace.store, run, snapshot)
            output = NamedRunOutput(
                **dict(queries.build_run_output(workspace, run, suite)),
                name=snapshot.name if snapshot else None,
                comparison=queries.build_comparison_output(comparison) if comparison else None,
            )
            print_json(output, indent=not self.is_streaming)
        if self.files.paths or not self.as_json:
            report = build_run_report(workspace.store, workspace.repository, suite, run)
            if not self.as_json:
                print_lines(format_report(report, get_terminal_width()))
            self.files.write(workspace, suite, report)
        sys.stdout.flush()


class _OutdatedRunError(Exception):
    """A file was saved during the run, so its result is not that of the working tree."""


def watch_suite(
    reference: Path, request: EditRequest, limits: Mapping[str, float | None], printer: RunPrinter
) -> None:
    """Print a run of `request` now and after each save, until SIGINT or SIGTERM.

    `limits` override the suite's. Invalid options raise; later errors are printed.
    """
    # Only this mode needs the file system's notifications.
    from eval_pipeline.services.file_watcher import FileWatcher

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        open_suite(reference) as (workspace, suite),
        FileWatcher(workspace.root, printer.files.paths) as watcher,
    ):
        validate_edit_request(workspace, suite, request)
        reported_outputs: list[str] = []
        while True:
            try:
                _score_tree(workspace, suite.path, request, limits, printer, watcher)
            except _OutdatedRunError:
                print_stderr("note: a file changed during the run, so the run starts again")
            except (EvalsError, OSError) as error:
                # An editor may have removed a file that it is about to write.
                print_stderr(Redactor().redact_error(f"error: {error}"))
            watcher.end_run()
            if (outputs := watcher.list_outputs()) and outputs != reported_outputs:
                print_stderr(
                    f"note: each run changes {format_names(outputs, _MAX_LISTED_PATHS)}, so "
                    "changes there do not start a run. Add the application's output to .gitignore"
                )
            reported_outputs = outputs
            if not watcher.list_edits():
                print_stderr("Watching for changes. Press Ctrl-C to stop.")
            watcher.wait_for_edit()


def _score_tree(
    workspace: Workspace,
    suite_path: Path,
    request: EditRequest,
    limits: Mapping[str, float | None],
    printer: RunPrinter,
    watcher: FileWatcher,
) -> None:
    """Print a run of the files as they are now. Nothing loaded by an earlier run is reused."""
    edits = watcher.start_run()
    if paths := sorted({edit.path for edit in edits}):
        print_stderr(f"\nchanged: {format_names(paths, _MAX_LISTED_PATHS)}")
    suite = load_suite(suite_path, workspace.root)
    watcher.include_suite(suite)
    override_limits(suite, **limits)
    # A new occasion: a cancelled run may hold answers of two versions, so it is never resumed.
    run_request = replace(request.run_request, occasion=f"watch {uuid4().hex}")
    if not suite.spec.generation.model and any(edit.is_ignored for edit in edits):
        # The keys of an application's cached answers do not cover ignored files.
        run_request = replace(run_request, cache=False)
    # In another lane, an incomplete run could page.
    can_cancel = get_lane(run_request.lane).is_interactive

    with show_progress() as observer:

        def cancel_if_outdated(run: Run, progress: Progress) -> None:
            nonlocal can_cancel
            observer.progress(run, progress)
            if can_cancel and progress.done < progress.total and watcher.should_cancel_run():
                can_cancel = False
                raise RunStoppedError("a file was saved during the run")

        def measure(ref: str | None, each_request: RunRequest) -> Run:
            if ref:
                return run_suite(workspace, suite, ref, request.run_request, observer)
            cancelling_observer = replace(observer, progress=cancel_if_outdated)
            run = run_suite(workspace, suite, None, each_request, cancelling_observer)
            if watcher.list_edits():
                # Before the snapshot is stored, so that this run is no baseline and has no name.
                raise _OutdatedRunError
            return run

        edit_request = replace(request, run_request=run_request)
        run = measure_edit(workspace, suite, edit_request, measure, observer.notice)
    if watcher.list_edits():
        raise _OutdatedRunError
    printer.print_run(workspace, suite, run)
    if run.status != "complete":
        print_stderr(f"incomplete: {run.incomplete_reason}")
