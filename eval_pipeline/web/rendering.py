"""What every page handler needs: the workspace, validated query parameters and the response."""

from collections.abc import Callable
from functools import cache
from typing import Any
from urllib.parse import quote

import jinja2
from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.responses import HTMLResponse

from eval_pipeline.errors import InvalidInputError
from eval_pipeline.formatting import strip_control_characters
from eval_pipeline.reporting.html.rendering import create_environment
from eval_pipeline.services.workspace import Workspace
from eval_pipeline.urls import QueryValue, add_query


def get_workspace(request: Request) -> Workspace:
    """Return the `ReadOnlyWorkspace` of the app of `request`. All requests share it."""
    workspace: Workspace = request.app.state.workspace
    return workspace


def parse_query[ModelT: BaseModel](request: Request, model: type[ModelT]) -> ModelT:
    """Return the non-empty query parameters of `request` as `model`; raise `InvalidInputError`."""
    parameters = {name: value for name, value in request.query_params.items() if value}
    # Postgres rejects NUL in a parameter, and no stored name has one.
    if any("\0" in value for value in (request.scope["path"], *parameters.values())):
        raise InvalidInputError("the address contains a NUL character")
    try:
        return model.model_validate(parameters)
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, problem['loc'])) or 'query'}: {problem['msg']}"
            for problem in error.errors()
        )
        raise InvalidInputError(f"invalid query parameter {'; '.join(problems)}") from None


def render_page(
    request: Request, template_name: str, /, *, status_code: int = 200, **context: Any
) -> HTMLResponse:
    """Return the template `template_name`, rendered with `context`, as the response to `request`.

    Templates also get `update_url(**changes)`, which returns the current address with `changes`
    to its query. It resets `page` unless `changes` sets it, and None removes a parameter.
    """
    template = _get_environment().get_template(template_name)
    text = template.render(
        request=request,
        dagster_url=request.app.state.dagster_url,
        update_url=_create_url_updater(request),
        **context,
    )
    return HTMLResponse(strip_control_characters(text), status_code)


def compile_templates() -> None:
    """Compile every template, which the first request for each page would otherwise do."""
    environment = _get_environment()
    for name in environment.list_templates():
        environment.get_template(name)


@cache
def _get_environment() -> jinja2.Environment:
    return create_environment(__package__)


def _create_url_updater(request: Request) -> Callable[..., str]:
    def update_url(**changes: QueryValue) -> str:
        query = {**request.query_params, "page": None, **changes}
        return add_query(quote(request.scope["path"]), query)

    return update_url
