"""The pages of a run, of a comparison and of a case."""

from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from eval_pipeline.errors import NotFoundError
from eval_pipeline.services import case_browser, run_views
from eval_pipeline.services.case_browser import MAX_PAGE, CaseQuery
from eval_pipeline.services.run_views import RunView, ViewCache
from eval_pipeline.urls import CASE_ID_PLACEHOLDER
from eval_pipeline.web.rendering import get_workspace, parse_query, render_page


class _RunQuery(CaseQuery):
    against: str | None = None


class _CasePageQuery(BaseModel):
    model_config = ConfigDict(extra="ignore")

    id: str | None = None
    against: str | None = None
    # Of the case's history.
    page: int = Field(1, ge=1, le=MAX_PAGE)


def show_run(request: Request) -> Response:
    """Return the page of a run, compared with its baseline or with the run `against`."""
    query, run_id = parse_query(request, _RunQuery), request.path_params["run_id"]
    view = run_views.load_run_view(
        get_workspace(request), _get_cache(request), run_id, query.against
    )
    return _render_run(request, view, query)


def show_comparison(request: Request) -> Response:
    """Return the page that compares two runs."""
    query, ids = parse_query(request, CaseQuery), request.path_params
    view = run_views.load_comparison_view(
        get_workspace(request), _get_cache(request), ids["base_run_id"], ids["head_run_id"]
    )
    return _render_run(request, view, query)


def show_case(request: Request) -> Response:
    """Return the page of one case in a run, with its difference from the run `against`."""
    query, case_id = parse_query(request, _CasePageQuery), request.path_params["case_id"]
    if case_id == CASE_ID_PLACEHOLDER and query.id is not None:
        case_id = query.id
    if not case_id:
        raise NotFoundError("the address names no case")
    workspace, run_id = get_workspace(request), request.path_params["run_id"]
    view = case_browser.load_case_view(
        workspace, _get_cache(request), run_id, case_id, query.against, query.page
    )
    return render_page(request, "case.html", view=view, page_size=case_browser.PAGE_SIZE)


def _render_run(request: Request, view: RunView, query: CaseQuery) -> Response:
    cases = case_browser.search_cases(get_workspace(request), view, query)
    return render_page(
        request, "run.html", view=view, query=query, cases=cases, page_size=case_browser.PAGE_SIZE
    )


def _get_cache(request: Request) -> ViewCache:
    cache: ViewCache = request.app.state.view_cache
    return cache
