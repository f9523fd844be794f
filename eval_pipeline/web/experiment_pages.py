"""The page of an experiment: its result, and every case with the variants' answers."""

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from eval_pipeline.reporting.experiment_cases import CaseKind
from eval_pipeline.reporting.html.experiment import build_summary_context
from eval_pipeline.services.experiment_results import is_running, load_result, select_cases
from eval_pipeline.web.rendering import get_workspace, parse_query, render_page

_PAGE_SIZE = 20


class _ExperimentQuery(BaseModel):
    kind: CaseKind | None = None
    variant: str | None = None
    segment: str | None = None
    q: str | None = Field(None, max_length=500, pattern=r"^[^\x00]*$")
    page: int = Field(1, ge=1)


def show_experiment(request: Request) -> Response:
    """Return the page of the experiment in the path of `request`, filtered by its query."""
    workspace, query = get_workspace(request), parse_query(request, _ExperimentQuery)
    result = load_result(workspace, request.path_params["experiment_id"])
    selection = select_cases(
        workspace.store,
        result,
        kind=query.kind,
        variant=query.variant,
        segment=query.segment,
        text=query.q,
        limit=_PAGE_SIZE,
        offset=(query.page - 1) * _PAGE_SIZE,
    )
    return render_page(
        request,
        "experiment.html",
        query=query,
        selection=selection,
        page_size=_PAGE_SIZE,
        is_running=result.status != "complete" and is_running(workspace.store, result.id),
        **build_summary_context(result),
    )
