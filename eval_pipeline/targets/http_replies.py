"""Converts an existing API's response, whole or streamed, to the reply format of a target."""

import re
from typing import Any

from eval_pipeline.answer import Json, decode_json
from eval_pipeline.checks.json_values import search_path
from eval_pipeline.errors import ApplicationError, TransientError
from eval_pipeline.redaction import Redactor
from eval_pipeline.suite.http_api import ReplyPaths, StreamSettings

_LINE_BREAK = re.compile(rb"\r\n|\r|\n")
_LIST_KEYS = ("retrieved", "tool_calls")
_DONE_MARKER = "[DONE]"


def extract_reply(paths: ReplyPaths, document: Any) -> Json:
    """Return the values at `paths` in the response `document`. Raises ApplicationError."""
    reply = {key: _search(path, document) for key, path in paths if path}
    if reply["output"] is None and not reply.get("tool_calls"):
        raise ApplicationError(
            f"generation.reply.output ({paths.output}) matches nothing in: {_quote(document)}"
        )
    return reply


class StreamReader:
    """Accumulates a reply from server-sent events if `is_sse`, and otherwise from JSON lines.

    `paths` and `settings` are evaluated on each event: the keys of its JSON object, with `event`
    (its name) and `data` (its text) unless the object has them. Other JSON is under `json`.
    """

    def __init__(self, paths: ReplyPaths, settings: StreamSettings, *, is_sse: bool) -> None:
        self.is_done = False
        self._paths = {key: path for key, path in paths if path}
        self._settings, self._is_sse = settings, is_sse
        self._partial_line = bytearray()
        self._follows_carriage_return = False
        self._event_name = ""
        self._data_lines: list[str] = []
        self._fragments: list[Any] = []
        self._reply: Json = {}

    def feed(self, chunk: bytes) -> None:
        """Read the events that `chunk` completes. Raises ApplicationError for an error event."""
        # A CRLF may be split between two chunks.
        content = chunk.removeprefix(b"\n") if self._follows_carriage_return else chunk
        self._follows_carriage_return = chunk.endswith(b"\r")
        *line_ends, remainder = _LINE_BREAK.split(content)
        for line_end in line_ends:
            if not self.is_done:
                self._read_line(self._partial_line + line_end)
            self._partial_line.clear()
        self._partial_line += remainder

    def finish(self, *, has_framing: bool) -> None:
        """Handle the end of the body. Raises TransientError if the stream was cut off.

        `has_framing` is whether HTTP itself distinguishes that end from a lost connection.
        """
        is_complete = has_framing and self._settings.done is False
        if self._is_sse:
            is_complete &= not (self._partial_line or self._data_lines)
            self._read_line(self._partial_line)
            data = "\n".join(self._data_lines)
        else:
            data = self._partial_line.decode("utf-8-sig", "replace").strip()
        # The last event may lack its terminator, but then it must be visibly whole.
        if data:
            if data == _DONE_MARKER or isinstance(_parse_data(data), dict):
                self._read_event(data)
            else:
                is_complete = False
        if not (self.is_done or is_complete):
            raise TransientError(
                "the stream ended before its last event, so it is not an answer. If the API ends "
                "its streams in this way, set generation.stream.done"
            )

    def build_reply(self) -> Json:
        """Return the reply of the events that were read. Raises ApplicationError if it has none."""
        fragments = self._fragments
        if not fragments and not self._reply.get("tool_calls"):
            raise ApplicationError(
                f"generation.reply.output ({self._paths['output']}) matches no event of the stream"
            )
        if all(isinstance(fragment, str) for fragment in fragments):
            return self._reply | {"output": "".join(fragments)}
        if len(fragments) > 1:
            raise ApplicationError(
                f"generation.reply.output ({self._paths['output']}) must select text in each "
                f"event; it selected {_quote(fragments[:5])}"
            )
        return self._reply | {"output": fragments[0]}

    def _read_line(self, content: bytes | bytearray) -> None:
        line = content.decode("utf-8-sig", "replace")
        if not self._is_sse:
            if line.strip():
                self._read_event(line)
            return
        field, _, value = line.partition(":")
        if not line:
            if self._data_lines or self._event_name:
                self._read_event("\n".join(self._data_lines))
            self._event_name, self._data_lines = "", []
        elif field == "data":
            self._data_lines.append(value.removeprefix(" "))
        elif field == "event":
            self._event_name = value.removeprefix(" ")

    def _read_event(self, data: str) -> None:
        value, settings = _parse_data(data), self._settings
        if value is None and not self._is_sse and data != _DONE_MARKER:
            raise ApplicationError(f"a line of the stream is not JSON: {_quote(data)}")
        event = {"event": self._event_name or "message", "data": data}
        event |= value if isinstance(value, dict) else {"json": value}
        if _search(settings.error, event):
            raise ApplicationError(f"the stream reported an error: {_quote(data)}")
        self.is_done = bool(settings.done and _search(settings.done, event))
        if data != _DONE_MARKER:
            for key, path in self._paths.items():
                self._add_value(key, _search(path, event))

    def _add_value(self, key: str, value: Any) -> None:
        # A path such as `type == 'token' && text` is false for the other events.
        if value is None or value is False:
            return
        previous = self._reply.get(key)
        if key == "output":
            self._fragments.append(value)
        elif key in _LIST_KEYS and not isinstance(value, list):
            self._reply[key] = [*(previous or []), value]
        elif key in _LIST_KEYS:
            # Some APIs repeat the whole list so far in each event.
            previous = previous or []
            self._reply[key] = value if value[: len(previous)] == previous else previous + value
        elif isinstance(value, dict) and isinstance(previous, dict):
            previous.update({name: item for name, item in value.items() if item is not None})
        else:
            self._reply[key] = value


def _parse_data(data: str) -> Any:
    try:
        return decode_json(data)
    except ValueError:
        return None


def _search(path: str, document: Any) -> Any:
    try:
        return search_path(path, document)
    except ValueError as error:
        raise ApplicationError(f"the JMESPath {error}") from None


def _quote(value: Any) -> str:
    # Redact before truncating, so that no part of a secret remains.
    return Redactor()(repr(value))[:300]
