"""Paging of the query service, and the output models' independence from internal names."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from eval_pipeline.errors import InvalidInputError
from eval_pipeline.reporting.models import PassCountOutput
from eval_pipeline.reporting.report import ReportTable
from eval_pipeline.reporting.terminal import format_table
from eval_pipeline.services import queries
from eval_pipeline.services.workspace import Workspace
from eval_pipeline.store import tables
from eval_pipeline_tests.support.scripted_application import (
    build_cases,
    run_command,
    score_answers,
    set_up_scripted_suite,
)


@pytest.fixture
def workspace(project):
    with Workspace(project.root) as workspace:
        yield workspace


def test_pages_of_runs_cover_each_run_once_and_report_the_total(project, workspace):
    set_up_scripted_suite(project, build_cases(1))
    misdated, oldest, newest = (score_answers(project, {}) for _ in range(3))
    project.measure(purpose="noise")
    with project.open_store().engine.begin() as connection:
        update = tables.runs.update().where(tables.runs.c.id == misdated.id)
        connection.execute(update.values(started_at=datetime.now(UTC) + timedelta(days=1)))

    pages = [queries.list_runs(workspace, "shop", limit=1, offset=index) for index in range(4)]
    ids = [[run.id for run in page.items] for page in pages]
    assert ids == [[newest.id], [oldest.id], [misdated.id], []]
    assert {page.total for page in pages} == {3}
    assert queries.list_runs(workspace, "shop", all_purposes=True, limit=1).total == 4
    assert queries.list_runs(workspace, "shop", ref=oldest.sha).total == 1
    history = run_command(project, "history", "shop", "--limit", 2, "--json").json
    assert (len(history["runs"]), history["total"]) == (2, 3)
    with pytest.raises(InvalidInputError, match="must not be negative"):
        queries.list_runs(workspace, "shop", limit=-1)


def test_a_page_of_cases_holds_all_their_draws(project, workspace):
    set_up_scripted_suite(project, build_cases(5))
    project.update_suite(generation={"python": "app:answer", "draws_per_case": 2})
    run = score_answers(project, {"c3": "crash"})

    page = queries.list_cases(workspace, run, limit=2, offset=2)
    assert (page.offset, page.total) == (2, 5)
    assert [[(draw.case["id"], draw.verdict.outcome) for draw in case] for case in page.items] == [
        [("c2", "pass")] * 2,
        [("c3", "error")] * 2,
    ]


def test_an_output_model_ignores_new_attributes_and_rejects_a_renamed_one():
    extended = SimpleNamespace(passes=1, draws=2, internal_state="x")
    assert PassCountOutput.model_validate(extended).model_dump() == {"passes": 1, "draws": 2}
    with pytest.raises(ValidationError, match="draws"):
        PassCountOutput.model_validate(SimpleNamespace(passes=1, draw_count=2))


def test_table_cells_are_literal_single_lines_aligned_by_display_width():
    rows = [(["[bold]a[/] :smile:", "1"], "good"), (["返品\nx", "100"], "bad")]
    assert list(format_table(ReportTable(["Segment", "Cases"], rows))) == [
        ("Segment             Cases", "plain"),
        ("[bold]a[/] :smile:      1", "good"),
        ("返品 x                100", "bad"),
    ]
