"""The command that scores production traffic."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from eval_pipeline.cli.common import JsonOption, SuiteArgument, print_result, print_stderr
from eval_pipeline.errors import CouldNotMeasure
from eval_pipeline.services import traffic
from eval_pipeline.services.workspace import open_suite


def score_traffic(
    reference: SuiteArgument,
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[FILE]...",
            help="Tables or traces to read. Default: the suite's traffic source.",
        ),
    ] = None,
    days: Annotated[
        list[datetime] | None,
        typer.Option(
            "--day",
            formats=["%Y-%m-%d"],
            metavar="YYYY-MM-DD",
            help="Score only this UTC day. Repeatable.",
        ),
    ] = None,
    example_count: Annotated[
        int,
        typer.Option(
            "--show",
            min=0,
            metavar="N",
            help="Print this many of the last day's failures, with their text.",
        ),
    ] = 0,
    batch: Annotated[
        bool | None, typer.Option(help="Use the judge's batch API. Default: traffic.batch.")
    ] = None,
    wait: Annotated[
        bool,
        typer.Option(help="Wait for batches. With --no-wait, repeat the command to collect them."),
    ] = True,
    as_json: JsonOption = False,
) -> None:
    """Score each day's sample and print the days. Exit 3 if a day with records has no score."""
    dates = {day.date() for day in days} if days else None
    request = traffic.TrafficRequest(files or (), dates, batch, wait, example_count)
    with open_suite(reference) as (workspace, suite):
        output = traffic.score_traffic(
            workspace, suite, request, lambda text: print_stderr(f"note: {text}")
        )
    print_result(output, as_json)
    raise typer.Exit(0 if output.is_measured else CouldNotMeasure.exit_status)
