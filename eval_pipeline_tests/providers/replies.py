"""Providers' response bodies, for tests that need an exact one."""

from eval_pipeline_tests.support.provider import Respond


def build_chat_reply(content, finish_reason="stop", **message_fields):
    message = {"role": "assistant", "content": content, **message_fields}
    choice = {"index": 0, "finish_reason": finish_reason, "message": message}
    usage = {"prompt_tokens": 10, "completion_tokens": 5}
    return Respond(200, {"model": "gpt-4o-mini", "choices": [choice], "usage": usage})


def build_anthropic_reply(text, stop_reason="end_turn"):
    content = [{"type": "text", "text": text}] if text else []
    usage = {"input_tokens": 10, "output_tokens": 5}
    return Respond(200, {"content": content, "stop_reason": stop_reason, "usage": usage})


def build_message_item(text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
    return item | {"content": content} | fields


def build_responses_reply(*items, status="completed", reason=None, **fields):
    body = {
        "object": "response",
        "model": "gpt-6-luna",
        "status": status,
        "incomplete_details": reason and {"reason": reason},
        "error": None,
        "output": list(items),
        "usage": {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15},
    }
    return Respond(200, body | fields)


def build_error(status, message, headers=None, **fields):
    return Respond(status, {"error": {"message": message, **fields}}, headers or {})
