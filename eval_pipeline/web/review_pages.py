"""The review page: one verdict at a time, its form, and the download of the labels."""

import getpass
from typing import Annotated
from urllib.parse import parse_qsl, quote, unquote

from pydantic import BaseModel, Field, StringConstraints, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from eval_pipeline import urls
from eval_pipeline.errors import InvalidInputError, NotFoundError
from eval_pipeline.services import review
from eval_pipeline.store.labels import LabelValue, SamplingDesign
from eval_pipeline.web.access import LOOPBACK_HOSTNAMES
from eval_pipeline.web.rendering import get_workspace, parse_query, render_page

_REVIEWER_COOKIE = "evals_reviewer"
_COOKIE_MAX_AGE_S = 365 * 86400


class _ReviewQuery(BaseModel):
    run: str | None = None
    queue: SamplingDesign = "random"
    item: int | None = Field(None, ge=0)
    download: bool = False


class _LabelForm(BaseModel):
    run: str = Field(min_length=1)
    queue: SamplingDesign
    item: int
    label: LabelValue
    who: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]
    note: Annotated[str, StringConstraints(strip_whitespace=True, max_length=2000)] = ""


def show_review(request: Request) -> Response:
    """Return the review page of the suite in the path of `request`, or its labels file."""
    workspace, suite_name = get_workspace(request), request.path_params["name"]
    query = parse_query(request, _ReviewQuery)
    run = review.select_review_run(workspace, suite_name, query.run)
    if not run and not workspace.find_suite_by_name(suite_name):
        raise NotFoundError(f"there is no suite {suite_name!r}")
    if query.download:
        return Response(
            review.export_labels(workspace, suite_name),
            media_type="application/jsonl",
            headers={"Content-Disposition": 'attachment; filename="labels.jsonl"'},
        )
    return render_page(
        request,
        "review.html",
        suite_name=suite_name,
        state=run and review.get_review_state(workspace, run, query.queue, query.item),
        sampled_runs=review.list_sampled_runs(workspace, suite_name),
        reviewer=_get_reviewer(request),
        read_only_message=review.READ_ONLY_MESSAGE,
    )


async def submit_label(request: Request) -> Response:
    """Store the label in the form of `request`, and redirect to the next verdict."""
    body = (await request.body()).decode(errors="replace")
    try:
        form = _LabelForm.model_validate(dict(parse_qsl(body)))
    except ValidationError as error:
        problems = "; ".join(f"{each['loc'][0]}: {each['msg']}" for each in error.errors())
        raise InvalidInputError(f"the label was not saved. {problems}") from None
    workspace, suite_name = get_workspace(request), request.path_params["name"]

    def record_label() -> None:
        run = review.select_review_run(workspace, suite_name, form.run)
        assert run
        review.record_label(
            workspace, run, form.queue, form.item, form.label, who=form.who, note=form.note
        )

    await run_in_threadpool(record_label)
    next_url = urls.build_review_url(suite_name, run=form.run, queue=form.queue)
    response = RedirectResponse(next_url, 303)
    response.set_cookie(_REVIEWER_COOKIE, quote(form.who), _COOKIE_MAX_AGE_S, httponly=True)
    return response


def _get_reviewer(request: Request) -> str:
    """Return the name last used in this browser, or the login name under a local `evals view`."""
    if name := request.cookies.get(_REVIEWER_COOKIE):
        return unquote(name)
    is_personal = request.url.hostname in LOOPBACK_HOSTNAMES and not request.app.state.dagster_url
    return getpass.getuser() if is_personal else ""
