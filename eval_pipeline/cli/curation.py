"""The commands select-smoke, select-tripwire, health, pairwise, calibrate, regrade and plan."""

from collections.abc import Iterable
from math import isfinite
from pathlib import Path
from typing import Annotated

import typer

from eval_pipeline.analysis.references import is_run_id, parse_comparison_sides
from eval_pipeline.budget.usage_history import PlanOverrides
from eval_pipeline.cli.common import (
    JsonOption,
    SuiteArgument,
    print_json,
    print_stderr,
    print_stdout,
)
from eval_pipeline.conversions import as_number
from eval_pipeline.errors import CouldNotMeasure, InvalidInputError
from eval_pipeline.formatting import format_count
from eval_pipeline.reporting.judge_reports import (
    LabelExportOutput,
    build_calibration_output,
    format_calibration,
)
from eval_pipeline.reporting.models import (
    HealthOutput,
    OutputModel,
    RegradeOutput,
    SmokeSelectionOutput,
    TripwireSelectionOutput,
)
from eval_pipeline.reporting.pairwise_reports import build_pairwise_output, format_pairwise
from eval_pipeline.reporting.plan import build_plan_output, format_plan
from eval_pipeline.services import curation, review
from eval_pipeline.services.workspace import Workspace, open_suite

ShowOption = Annotated[
    int, typer.Option("--show", min=0, metavar="N", help="The number of cases to print.")
]

InputAndOutput = tuple[float, float] | None
TokensOption = Annotated[
    InputAndOutput,
    typer.Option(
        metavar="IN OUT", help="Input and output tokens per call, assumed to be uncached."
    ),
]
PricesOption = Annotated[
    InputAndOutput,
    typer.Option(metavar="IN OUT", help="Input and output prices, in dollars per million tokens."),
]
RateOption = Annotated[
    float | None,
    typer.Option(
        min=0, metavar="N", help="Assume this rate. Default: counted from the git history."
    ),
]


def select_smoke(reference: SuiteArgument, as_json: JsonOption = False) -> None:
    """Select the smoke lane's cases, and print how many past regressions they catch."""
    with open_suite(reference) as (workspace, suite):
        choice = curation.select_smoke_cases(workspace, suite)
    _print_output(SmokeSelectionOutput.model_validate(choice), choice.format_lines(), as_json)


def select_tripwire(
    reference: SuiteArgument,
    replace: Annotated[
        bool, typer.Option("--replace", help="Overwrite an existing tripwire.yaml.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Write tripwire.yaml, and print a summary of its cases."""
    with open_suite(reference) as (workspace, suite):
        choice = curation.select_tripwire_cases(workspace, suite, replace=replace)
    _print_output(TripwireSelectionOutput.model_validate(choice), choice.format_lines(), as_json)


def check_health(
    reference: SuiteArgument,
    traffic: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A table of production requests by segment. Default: the suite's traffic_sample.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Print whether the frozen set is still representative."""
    with open_suite(reference) as (workspace, suite):
        health = curation.check_suite_health(workspace, suite, traffic)
    _print_output(HealthOutput.model_validate(health), health.format_lines(), as_json)


def compare_pairwise(
    reference: SuiteArgument,
    base: Annotated[
        str, typer.Argument(metavar="BASE", help="The first side: a sha, branch, tag or run id.")
    ],
    head: Annotated[
        str | None,
        typer.Argument(
            metavar="[HEAD]",
            help="The second side. With two run ids, omit SUITE: evals pairwise RUN RUN.",
        ),
    ] = None,
    lane: Annotated[
        str | None,
        typer.Option(
            metavar="LANE",
            help="Use the answers of this lane's runs. Default: merge, release or core.",
        ),
    ] = None,
    max_shown: ShowOption = 3,
    as_json: JsonOption = False,
) -> None:
    """Print the judge's preference between the answers of `base` and `head`. Exit 1 if worse."""
    if head is None and not is_run_id(str(reference)):
        raise InvalidInputError("HEAD is missing. Pass SUITE BASE HEAD, or two run ids")
    base, head = parse_comparison_sides(reference, base, head)
    with open_suite(reference) as (workspace, suite):
        preferences = curation.judge_answer_pairs(workspace, suite, base, head, lane)
    output = build_pairwise_output(preferences)
    _print_output(output, format_pairwise(output, max_shown), as_json)
    if not preferences.complete:
        measured = output.cases - output.unmeasured
        raise CouldNotMeasure(f"{measured} of {output.cases} pairs measured: {preferences.cause}")
    if output.verdict == "regressed":
        raise typer.Exit(1)


def calibrate(
    reference: SuiteArgument,
    labels: Annotated[
        Path | None,
        typer.Argument(
            help="A file of labelled answers. Default: judge.labels and the reviewed labels."
        ),
    ] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="SUITE", help="Compare with this suite's judge.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Compare with this judge model.")
    ] = None,
    prompt: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compare with this rubric.")
    ] = None,
    fields: Annotated[
        str | None,
        typer.Option(
            metavar="FIELDS",
            help="Compare with a judge that sees only these fields, such as input,expected.",
        ),
    ] = None,
    repeats: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=20,
            metavar="N",
            help="How often to grade each answer. Default: 1, or 2 when comparing.",
        ),
    ] = None,
    export: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Append the reviewed labels to this .jsonl file, and do not calibrate.",
        ),
    ] = None,
    max_shown: ShowOption = 5,
    as_json: JsonOption = False,
) -> None:
    """Print the judge's agreement with `labels`, and that of a variant if one is described."""
    if export and (labels or against or model or prompt or repeats or fields is not None):
        raise InvalidInputError("--export grades nothing. Pass it with only the suite")
    with open_suite(reference) as (workspace, suite):
        if export:
            added = curation.export_reviewed_labels(workspace, suite, export)
            lines = [f"Added {format_count(added, 'label')} to {export}"]
            _print_output(LabelExportOutput(labels=str(export), added=added), lines, as_json)
            return
        variant, variant_suite = None, suite
        if against:
            with Workspace.open() as current_workspace:
                variant_suite = current_workspace.load_suite(against)
        if against or model or prompt or fields is not None:
            variant = curation.JudgeVariant(variant_suite, model, prompt, fields)
        calibrations = curation.calibrate_judges(
            workspace, suite, labels, variant, repeats, print_stderr
        )
        correction = review.find_corrected_score(workspace, suite.name)
    output = build_calibration_output(*calibrations, correction=correction)
    _print_output(output, format_calibration(output, max_shown), as_json)
    if reasons := [each.incomplete_reason for each in calibrations if not each.complete]:
        raise CouldNotMeasure("\n".join(reasons))


def regrade(
    reference: SuiteArgument,
    new_baseline: Annotated[
        bool,
        typer.Option("--new-baseline", help="Make the judge's current verdicts the new baseline."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Print the judge's drift test. Exit 1 on drift, and 3 if it could not be measured."""
    with open_suite(reference) as (workspace, suite):
        result = curation.check_judge_drift(workspace, suite, new_baseline=new_baseline)
    output = RegradeOutput.model_validate(result)
    _print_output(output, result.format_lines(), as_json)
    if result.drifted or not result.measured:
        raise typer.Exit(1 if result.drifted else CouldNotMeasure.exit_status)


def plan(
    reference: SuiteArgument,
    budget: Annotated[
        str | None,
        typer.Option(metavar="USD", help="Propose changes that fit this monthly budget."),
    ] = None,
    cases: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Assume this number of cases. Default: the dataset's."
        ),
    ] = None,
    gen_tokens: TokensOption = None,
    gen_price: PricesOption = None,
    judge_tokens: TokensOption = None,
    judge_price: PricesOption = None,
    retries: Annotated[
        str | None,
        typer.Option(
            metavar="PERCENT", help="The share of calls that are billed again, such as 8%."
        ),
    ] = None,
    flips: Annotated[
        str | None,
        typer.Option(
            metavar="PERCENT", help="How often two draws of a case disagree, such as 10%."
        ),
    ] = None,
    run_minutes: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="MINUTES",
            help="Assume this duration of a run. Default: from stored runs.",
        ),
    ] = None,
    merges_per_week: RateOption = None,
    pushes_per_merge: RateOption = None,
    releases_per_week: RateOption = None,
    burst: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Estimate the queue for this many simultaneous merges."
        ),
    ] = None,
    path: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="Use this path filter instead of watch.paths. Repeatable."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Print the cost of a run and of a month, and the steps towards `budget` if given."""
    rates = (run_minutes, merges_per_week, pushes_per_merge, releases_per_week)
    _validate_amounts(*rates)
    overrides = PlanOverrides(
        _group_by_role(gen_tokens, judge_tokens),
        _group_by_role(gen_price, judge_price),
        _parse_percentage("--retries", retries),
        _parse_percentage("--flips", flips),
        cases,
        *rates,
        burst,
        path or [],
    )
    budget_usd = None if budget is None else _parse_amount("--budget", budget)
    with open_suite(reference) as (workspace, suite):
        cost_plan = curation.plan_costs(workspace, suite, overrides)
    proposal = None if budget_usd is None else cost_plan.fit_budget(budget_usd)
    _print_output(build_plan_output(cost_plan, proposal), format_plan(cost_plan, proposal), as_json)


def _print_output(output: OutputModel, lines: Iterable[str], as_json: bool) -> None:
    """Print `output` as JSON if `as_json`, and otherwise `lines`."""
    if as_json:
        print_json(output)
    else:
        print_stdout("\n".join(lines))


def _group_by_role(
    generation: InputAndOutput, judge: InputAndOutput
) -> dict[str, tuple[float, float]]:
    _validate_amounts(*(generation or ()), *(judge or ()))
    return {role: pair for role, pair in (("generation", generation), ("judge", judge)) if pair}


def _validate_amounts(*amounts: float | None) -> None:
    for amount in filter(None, amounts):
        if amount < 0 or not isfinite(amount):
            raise InvalidInputError(
                f"{amount:g} is not a valid amount. Give a number of 0 or more."
            )


def _parse_amount(option: str, text: str) -> float:
    try:
        number = float(as_number(text))
    except ValueError as error:
        raise InvalidInputError(f"{option}: {error}") from None
    _validate_amounts(number)
    return number


def _parse_percentage(option: str, text: str | None) -> float | None:
    if text is None:
        return None
    percent = _parse_amount(option, text)
    if 0 < percent < 1 and "%" not in text:
        raise InvalidInputError(
            f"{option} {text} could mean {percent:g}% or {100 * percent:g}%. Write one."
        )
    if percent > 100:
        raise InvalidInputError(f"{option} must be between 0% and 100%.")
    return percent / 100
