"""The commands `evals demo` and `evals init`."""

import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from eval_pipeline.cli.app import app
from eval_pipeline.demo.repository import (
    BROKEN_SEGMENT,
    SUITE_PATH,
    DemoCommit,
    build_demo_repository,
)
from eval_pipeline.errors import CouldNotMeasure
from eval_pipeline.services.suites import build_generation_section, create_suite
from eval_pipeline.services.workspace import Workspace
from eval_pipeline.settings import Settings
from eval_pipeline.store.runs import find_runs
from eval_pipeline.suite.lanes import SMOKE_LANE

# Variables that would point the demo at the user's store, channel, job summary or repository.
_ISOLATED_PREFIXES = ("EVALS_", "SLACK_", "DAGSTER_HOME", "GITHUB_", "GIT_")


def run_demo() -> None:
    """Score and gate three commits of a small assistant. On a terminal, serve the web app."""
    root = Path(tempfile.mkdtemp(prefix="evals-demo-")).resolve()
    evals = "evals" if shutil.which("evals") else shlex.quote(str(Path(sys.argv[0]).absolute()))
    if Settings().database_url:
        evals = f"env -u EVALS_DATABASE_URL {evals}"
    *_, good, broken = commits = build_demo_repository(root)
    typer.echo(
        f"This scratch repository holds an order-support assistant and its suite: {root}\n"
        "The assistant is plain Python that searches policy texts and looks up orders.\n"
        "Like a model, it samples its answers, so its score varies from run to run."
    )

    with _isolate_environment(root):
        for commit in commits:
            if status := _run_demo_step("run", commit):
                raise typer.Exit(status)
        if [_run_demo_step("gate", commit) for commit in (good, broken)] != [0, 1]:
            raise CouldNotMeasure(
                "The gate should have passed one commit and blocked the other. Its reasons are "
                "above. Noise rarely causes this: run the demo again."
            )
        with Workspace.open() as workspace:
            (run,) = find_runs(workspace.store, sha=broken.sha, purpose="lane")
        cases_path = f"/runs/{run.id}?change=broke&segment={BROKEN_SEGMENT}"
        typer.echo(
            f"\nThe gate passed {good.sha[:7]} and blocked {broken.sha[:7]}, which reads only the "
            "start of a long statement.\nBoth are above the floor. Redraws showed that only one "
            "change was more than noise.\n\n"
            f"  cd {shlex.quote(str(root))}\n"
            f"  {evals} view  # the cases that broke are at {cases_path}\n"
            f"  {evals} serve  # the same, with the daemon and Dagster's UI\n\n"
            "To start a suite in your own repository, run there: evals init"
        )
        if sys.stdin.isatty() and sys.stdout.isatty():
            from eval_pipeline.cli.view import run_web_server

            run_web_server("127.0.0.1", 0, cases_path)


def init(
    name: Annotated[
        str | None,
        typer.Argument(
            help="The new directory under suites/. Default: the service's name, or main."
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="Measure this model with a prompt. With no target option, gpt-6-luna is used.",
        ),
    ] = None,
    python: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Measure this Python function.")
    ] = None,
    command: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Measure this command. Put it in quotes.")
    ] = None,
    http: Annotated[
        str | None, typer.Option(metavar="URL", help="Measure the endpoint at this URL.")
    ] = None,
    judge: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Also grade answers with this model.")
    ] = None,
    interpreter: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="The interpreter for --python. Default: the service's .venv."
        ),
    ] = None,
) -> None:
    """Start a suite in this repository or service, with example cases. Nothing is overwritten."""
    generation = build_generation_section(model, python, command, http)
    if interpreter:
        generation["interpreter"] = interpreter
    with Workspace.open() as workspace:
        paths = create_suite(workspace, name, generation, judge, Path.cwd())
    written = [os.path.relpath(path) for path in paths]
    suite = shlex.quote(written[0])
    typer.echo(
        "".join(f"Wrote {path}\n" for path in written)
        + "\nReplace the examples in cases.jsonl with your own cases. Then:\n\n"
        f"  evals validate {suite}  # calls no model\n"
        f"  evals run {suite} --lane {SMOKE_LANE.name}  # try it on the working tree\n"
        f"  evals freeze {suite}  # lock the cases, checks and judge; commit the result\n"
        f"  evals run {suite} --sha HEAD\n"
        f"  evals gate {suite} --sha HEAD"
    )


def _run_demo_step(command_name: str, commit: DemoCommit) -> int:
    """Print and run `evals COMMAND_NAME` for `commit`, and return its exit status."""
    typer.secho(f"\n# {commit.subject}", dim=True)
    typer.secho(f"$ evals {command_name} {SUITE_PATH} --sha {commit.sha[:7]}", bold=True)
    return (
        app(
            [command_name, SUITE_PATH, "--sha", commit.sha],
            prog_name="evals",
            standalone_mode=False,
        )
        or 0
    )


@contextmanager
def _isolate_environment(root: Path) -> Iterator[None]:
    names = [name for name in os.environ if name == "CI" or name.startswith(_ISOLATED_PREFIXES)]
    saved_variables = {name: os.environ.pop(name) for name in names}
    try:
        with chdir(root):
            yield
    finally:
        os.environ.update(saved_variables)
