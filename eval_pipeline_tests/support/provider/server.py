"""The HTTP server: it records a request, lets a test intercept it, and sends the answer."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web
from pydantic import ValidationError

from eval_pipeline_tests.support.provider.batch_apis import (
    AnthropicBatches,
    OpenAIBatches,
    RequestRefusedError,
)
from eval_pipeline_tests.support.provider.batches import Batches
from eval_pipeline_tests.support.provider.catalog import Catalog
from eval_pipeline_tests.support.provider.models import Models
from eval_pipeline_tests.support.provider.options import Options
from eval_pipeline_tests.support.provider.recorded import Json, Recorded
from eval_pipeline_tests.support.provider.script import (
    NOT_FOUND,
    Action,
    Drop,
    Hang,
    InvalidRequestError,
    Respond,
    Say,
)

HOST = "127.0.0.1"
BACKLOG = 4096
MAX_REQUEST_BYTES = 2**28

Handler = Callable[[web.Request], Awaitable[Respond]]


def to_http_response(sent: Respond) -> web.Response:
    if isinstance(sent.body, str | bytes):
        text = isinstance(sent.body, str)
        response = web.Response(body=sent.body.encode() if text else sent.body, status=sent.status)
        response.content_type = "text/html" if text else "application/octet-stream"
    else:
        response = web.json_response(sent.body, status=sent.status)
    response.headers.update(sent.headers)
    return response


class Server:
    def __init__(
        self, options: Options, intercept: Callable[[Recorded], Action | None] = lambda _: None
    ) -> None:
        self.options = options
        self.intercept = intercept
        self.models = Models(options)
        self.batches = Batches(self.models, intercept)
        self.posts: list[Json] = []
        self.invalid_replies: list[ValidationError] = []

    def build_application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[self.handle_request])
        app.add_routes([web.get("/ledger", self.show_ledger), web.post("/release", self.release)])
        for api in (OpenAIBatches(self.batches), AnthropicBatches(self.batches)):
            app.add_routes(api.list_routes())
        app.add_routes(Catalog(self.options).list_routes())
        app.router.add_route("*", "/{other:.*}", self.receive_webhook)
        return app

    def build_ledger(self) -> Json:
        self.batches.finish_due_batches()
        calls = {"generator": self.models.generator.calls, "judge": self.models.judge.calls}
        usd = sum(counts["micro_usd"] for counts in calls.values()) / 1e6
        copies = {role: counts.copy() for role, counts in calls.items()}
        return copies | {"usd": usd, "posts": list(self.posts)}

    @web.middleware
    async def handle_request(self, request: web.Request, handler: Handler) -> web.Response:
        try:
            action = await self.decide(request, handler)
        except ValidationError as error:
            self.invalid_replies.append(error)
            raise
        if isinstance(action, Hang):
            await asyncio.Event().wait()
        if isinstance(action, Drop):
            if request.transport:
                request.transport.abort()
            return web.Response(status=503)
        return to_http_response(action)

    async def decide(self, request: web.Request, handler: Handler) -> Respond | Hang | Drop:
        if request.path in ("/ledger", "/release"):
            return await handler(request)
        recorded = Recorded(request.path, {}, request.headers, request.method)
        is_json = recorded.is_model_call or request.content_type == "application/json"
        if is_json and request.body_exists:
            recorded.body = await request.json()
        if recorded.is_model_call:
            self.models.select_model(recorded).calls["requests"] += 1
        action = self.intercept(recorded)
        if recorded.is_model_call and isinstance(action, Hang | Drop) and action.billed:
            result = await self.models.call(recorded, None)
            return action if isinstance(result, Respond) and result.status == 200 else result
        if action and not isinstance(action, Say):
            return action
        if recorded.is_model_call:
            return await self.models.call(recorded, action)
        try:
            return await handler(request)
        except RequestRefusedError as refused:
            return refused.response
        except InvalidRequestError as error:
            return error.build_response(is_anthropic="anthropic-version" in request.headers)

    async def show_ledger(self, _: web.Request) -> Respond:
        return Respond(200, self.build_ledger())

    async def release(self, _: web.Request) -> Respond:
        self.options.hold_batches = False
        return Respond(200, {})

    async def receive_webhook(self, request: web.Request) -> Respond:
        if request.path.startswith("/v1/") or request.method != "POST":
            return NOT_FOUND
        self.posts.append({"path": request.path, "body": await request.text()})
        return Respond(200, "ok")
