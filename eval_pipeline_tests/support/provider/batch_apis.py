"""OpenAI's files and batches, and Anthropic's message batches, as their SDKs call them."""

import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from datetime import UTC, datetime

from aiohttp import web

from eval_pipeline_tests.support.provider.batches import WINDOW_S, Batch, Batches, Result
from eval_pipeline_tests.support.provider.envelopes import generate_id
from eval_pipeline_tests.support.provider.recorded import MESSAGES, Json, Recorded, count_tokens
from eval_pipeline_tests.support.provider.script import Respond, failure
from eval_pipeline_tests.support.provider.sdk_types import validate_reply, validate_request

DEFAULT_PAGE_SIZE = 20


def to_json_lines(rows: Iterable[Json]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def paginate(rows: list[Json]) -> Json:
    first, last = (rows[0]["id"], rows[-1]["id"]) if rows else (None, None)
    return {"object": "list", "data": rows, "has_more": False, "first_id": first, "last_id": last}


def format_timestamp(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds, UTC).isoformat() if seconds else None


class RequestRefusedError(Exception):
    def __init__(self, status: int, kind: str, code: str) -> None:
        self.response = failure(status, kind, code)


def find(things: dict, id: str):
    if id not in things:
        raise RequestRefusedError(404, "not_found_error", f"{id} does not exist")
    return things[id]


class BatchApi(ABC):
    """What the vendors share. A subclass says how a batch is submitted and shown."""

    root: str
    id_prefix: str
    cursor_param: str

    def __init__(self, batches: Batches) -> None:
        self.batches = batches
        self.options = batches.models.options

    @abstractmethod
    def validate_batch(self, batch: Batch) -> None:
        """Raise Refused, or set `batch.error_code` if the vendor fails it after creation."""

    @abstractmethod
    def parse_items(self, submission: Recorded) -> list[Recorded]: ...

    @abstractmethod
    def show(self, batch: Batch, request: web.Request) -> Json: ...

    def list_routes(self) -> list[web.RouteDef]:
        return [
            web.post(self.root, self.create),
            web.get(self.root, self.list_all),
            web.get(self.root + "/{id}", self.get_batch),
            web.post(self.root + "/{id}/cancel", self.cancel),
        ]

    def find_batch(self, request: web.Request) -> Batch:
        self.batches.finish_due_batches()
        return find(self.batches.by_id, request.match_info["id"])

    async def create(self, request: web.Request) -> Respond:
        submission = Recorded(request.path, await request.json(), request.headers.copy())
        batch = Batch(generate_id(self.id_prefix), self.parse_items(submission), submission.body)
        self.validate_batch(batch)
        self.batches.by_id[batch.id] = batch
        if self.options.batch_create_504_count:
            self.options.batch_create_504_count -= 1
            return Respond(504, "<html><h1>504 Gateway Time-out</h1></html>")
        return Respond(200, self.serialize_batch(batch, request))

    def serialize_batch(self, batch: Batch, request: web.Request) -> Json:
        body = self.show(batch, request)
        if not self.options.no_type_validation:
            validate_reply(self.root, body)
        return body

    async def list_all(self, request: web.Request) -> Respond:
        self.batches.finish_due_batches()
        batches = self.batches.list_newest_first(self.id_prefix)
        if cursor := request.query.get(self.cursor_param):
            batches = batches[batches.index(find(self.batches.by_id, cursor)) + 1 :]
        limit = int(request.query.get("limit", DEFAULT_PAGE_SIZE))
        rows = [self.serialize_batch(batch, request) for batch in batches[:limit]]
        return Respond(200, paginate(rows) | {"has_more": len(batches) > limit})

    async def get_batch(self, request: web.Request) -> Respond:
        return Respond(200, self.serialize_batch(self.find_batch(request), request))

    async def cancel(self, request: web.Request) -> Respond:
        batch = self.find_batch(request)
        self.batches.cancel(batch)
        return Respond(200, self.serialize_batch(batch, request))


class AnthropicBatches(BatchApi):
    root, id_prefix, cursor_param = "/v1/messages/batches", "msgbatch_", "after_id"
    id_pattern = "[A-Za-z0-9_-]{1,64}"

    def validate_batch(self, batch: Batch) -> None:
        ids = {i.custom_id for i in batch.items if re.fullmatch(self.id_pattern, i.custom_id)}
        if not ids or len(ids) < len(batch.items):
            problem = f"each custom_id must be unique and match {self.id_pattern}"
            raise RequestRefusedError(400, "invalid_request_error", problem)
        if unknown := batch.submitted.keys() - {"requests"}:
            problem = f"{min(unknown)}: Extra inputs are not permitted"
            raise RequestRefusedError(400, "invalid_request_error", problem)

    def list_routes(self) -> list[web.RouteDef]:
        return [*super().list_routes(), web.get(self.root + "/{id}/results", self.get_results)]

    def parse_items(self, submission: Recorded) -> list[Recorded]:
        return [
            Recorded(MESSAGES, row["params"], submission.headers, custom_id=row["custom_id"])
            for row in submission.body["requests"]
        ]

    def show(self, batch: Batch, request: web.Request) -> Json:
        counts = {k: batch.count(k) for k in ("succeeded", "errored", "canceled", "expired")}
        return {
            "id": batch.id,
            "type": "message_batch",
            "processing_status": "ended" if batch.ended_at else "in_progress",
            "request_counts": counts | {"processing": 0 if batch.ended_at else len(batch.items)},
            "created_at": format_timestamp(batch.created_at),
            "expires_at": format_timestamp(batch.created_at + WINDOW_S),
            "ended_at": format_timestamp(batch.ended_at),
            "results_url": batch.ended_at
            and f"{request.url.origin()}{self.root}/{batch.id}/results",
        }

    async def get_results(self, request: web.Request) -> Respond:
        return Respond(
            200, to_json_lines(map(self.build_result_line, self.find_batch(request).results))
        )

    @staticmethod
    def build_result_line(result: Result) -> Json:
        outcome = {"type": result.kind}
        if result.response:
            outcome["message" if result.kind == "succeeded" else "error"] = result.response.body
        return {"custom_id": result.custom_id, "result": outcome}


class OpenAIBatches(BatchApi):
    root, id_prefix, cursor_param = "/v1/batches", "batch_", "after"

    def __init__(self, batches: Batches) -> None:
        super().__init__(batches)
        self.files: dict[str, bytes] = {}

    def list_routes(self) -> list[web.RouteDef]:
        return [
            *super().list_routes(),
            web.post("/v1/files", self.upload),
            web.get("/v1/files/{id}/content", self.send_file),
            web.delete("/v1/files/{id}", self.delete),
        ]

    async def upload(self, request: web.Request) -> Respond:
        form, id = await request.post(), generate_id("file-")
        with form["file"].file as content:
            self.files[id] = content.read()
        described = {
            "id": id,
            "object": "file",
            "bytes": len(self.files[id]),
            "created_at": int(time.time()),
            "filename": form["file"].filename,
            "purpose": form["purpose"],
            "status": "processed",
        }
        return Respond(200, described)

    async def send_file(self, request: web.Request) -> Respond:
        return Respond(200, find(self.files, request.match_info["id"]))

    async def delete(self, request: web.Request) -> Respond:
        id = request.match_info["id"]
        find(self.files, id)
        del self.files[id]
        return Respond(200, {"id": id, "object": "file", "deleted": True})

    def parse_items(self, submission: Recorded) -> list[Recorded]:
        if not self.options.no_type_validation:
            validate_request(self.root, submission.body)
        rows = map(json.loads, find(self.files, submission.body["input_file_id"]).splitlines())
        return [
            Recorded(row["url"], row["body"], submission.headers, custom_id=row["custom_id"])
            for row in rows
        ]

    def validate_batch(self, batch: Batch) -> None:
        self.batches.finish_due_batches()
        open_batches = (b for b in self.batches.list_newest_first(self.id_prefix) if not b.ended_at)
        enqueued_tokens = sum(
            count_tokens(item.prompt) for each in (batch, *open_batches) for item in each.items
        )
        items = batch.items
        violations = {
            "empty_file": not items,
            "duplicate_custom_id": len({item.custom_id for item in items}) < len(items),
            "invalid_url": any(item.path != batch.submitted["endpoint"] for item in items),
            "mismatched_model": len({item.body.get("model") for item in items}) > 1,
            "token_limit_exceeded": enqueued_tokens > self.options.batch_token_limit,
        }
        codes = (code for code, is_violated in violations.items() if is_violated)
        batch.error_code = next(codes, self.options.batch_failure_code or None)

    def show(self, batch: Batch, request: web.Request) -> Json:
        succeeded = [result for result in batch.results if result.kind == "succeeded"]
        failed = [result for result in batch.results if result.kind != "succeeded"]
        ending = (
            "cancelled" if batch.canceled else "expired" if batch.count("expired") else "completed"
        )
        open_status, errors = "in_progress", None
        if code := batch.error_code:
            open_status, ending, message = "validating", "failed", code
            if code == "token_limit_exceeded":
                message = (
                    f"Enqueued token limit reached for {batch.items[0].body['model']}. "
                    f"Limit: {self.options.batch_token_limit:,.0f} enqueued tokens."
                )
            errors = {"object": "list", "data": [{"code": code, "message": message}]}
        echoed = ("input_file_id", "endpoint", "completion_window", "metadata")
        return {name: batch.submitted.get(name) for name in echoed} | {
            "id": batch.id,
            "object": "batch",
            "status": ending if batch.ended_at else open_status,
            "errors": errors if batch.ended_at else None,
            "created_at": int(batch.created_at),
            "expires_at": int(batch.created_at + WINDOW_S),
            f"{ending}_at": batch.ended_at and int(batch.ended_at),
            "output_file_id": self.store_result_file(succeeded, f"file-{batch.id}-output"),
            "error_file_id": self.store_result_file(failed, f"file-{batch.id}-errors"),
            "request_counts": {
                "total": 0 if batch.error_code else len(batch.items),
                "completed": len(succeeded),
                "failed": len(failed),
            },
        }

    def store_result_file(self, results: list[Result], id: str) -> str | None:
        if not results:
            return None
        if id not in self.files:
            self.files[id] = to_json_lines(map(self.build_result_line, results))
        return id

    @staticmethod
    def build_result_line(result: Result) -> Json:
        row = {"id": generate_id("batch_req_"), "custom_id": result.custom_id}
        if sent := result.response:
            response = {
                "status_code": sent.status,
                "request_id": generate_id("req_"),
                "body": sent.body,
            }
            return row | {"response": response, "error": None}
        code = "batch_expired" if result.kind == "expired" else "batch_cancelled"
        return row | {"response": None, "error": {"code": code, "message": code}}
