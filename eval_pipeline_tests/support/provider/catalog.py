"""The vendors' model lists. They share a path, so Anthropic's version header tells them apart."""

from datetime import UTC, datetime

from aiohttp import web

from eval_pipeline_tests.support.provider.batch_apis import find, format_timestamp, paginate
from eval_pipeline_tests.support.provider.options import Options
from eval_pipeline_tests.support.provider.recorded import Json
from eval_pipeline_tests.support.provider.script import Respond

RELEASED_AT = 1_750_000_000


def describe_openai_model(id: str, last_day: str | None) -> Json:
    known = {"id": id, "object": "model", "created": RELEASED_AT, "owned_by": "system"}
    return known | {"shutdown_date": last_day}


def describe_anthropic_model(id: str, last_day: str | None) -> Json:
    retires_at = last_day and datetime.fromisoformat(last_day).replace(tzinfo=UTC).isoformat()
    return {
        "id": id,
        "type": "model",
        "display_name": id,
        "created_at": format_timestamp(RELEASED_AT),
        "lifecycle": "deprecated" if last_day else "active",
        "retires_at": retires_at,
    }


class Catalog:
    def __init__(self, options: Options) -> None:
        self.options = options

    def list_routes(self) -> list[web.RouteDef]:
        return [web.get("/v1/models", self.list_all), web.get("/v1/models/{id}", self.get_model)]

    def list_models_by_id(self, request: web.Request) -> dict[str, Json]:
        if "anthropic-version" in request.headers:
            show, listed = describe_anthropic_model, self.options.anthropic_models
        else:
            show, listed = describe_openai_model, self.options.openai_models
        return {id: show(id, last_day) for id, last_day in listed.items()}

    async def list_all(self, request: web.Request) -> Respond:
        return Respond(200, paginate(list(self.list_models_by_id(request).values())))

    async def get_model(self, request: web.Request) -> Respond:
        return Respond(200, find(self.list_models_by_id(request), request.match_info["id"]))
