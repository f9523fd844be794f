"""Finds JSON in an answer's text, and selects values from it."""

import json
import re
import time
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

import orjson

from eval_pipeline.answer import Json
from eval_pipeline.conversions import quote_excerpt

NOT_JSON = object()
_CODE_FENCE = r"(?is)```(?:json)?(.*)```"
_STRING_OR_COMMENT = r""""(?:\\.|[^"\\\n])*"|(?<![A-Za-z])'[^'\n]*'|://\S*|(//)"""
_MAX_LENIENT_LENGTH = 100_000


def parse_json_output(text: str, verbatim: bool = False) -> Any:
    """Return the JSON value in `text`, or NOT_JSON. Unless `verbatim`, a code fence is removed."""
    fenced = None if verbatim else re.fullmatch(_CODE_FENCE, text.strip())
    try:
        return orjson.loads(fenced[1] if fenced else text)
    except orjson.JSONDecodeError:
        return NOT_JSON


def search_path(path: str, document: Any) -> Any:
    """Return the value at the JMESPath `path` in `document`, or None. Raises ValueError."""
    try:
        return compile_path(path).search(document)
    except (ValueError, TypeError, RecursionError, OverflowError) as error:
        raise ValueError(f"{quote_excerpt(path)} does not apply: {str(error)[:200]}") from None


@lru_cache(maxsize=4096)
def compile_path(path: str) -> Any:
    """Return the compiled JMESPath `path`. Raises ValueError."""
    import jmespath

    try:
        expression = jmespath.compile(path)
    except (ValueError, RecursionError) as error:
        cause = str(error).partition("\n")[0].removesuffix(", for expression:").rstrip(":.")
        raise ValueError(
            f"{quote_excerpt(path)} is not a JMESPath, such as items[0].id: {cause}"
        ) from None
    # The library resolves functions only when it searches, where an error would fail the answer.
    pending = [expression.parsed]
    while pending:
        node = pending.pop()
        pending += [child for child in node["children"] if isinstance(child, dict)]
        is_call = node["type"] == "function_expression"
        if is_call and node["value"] not in jmespath.functions.Functions.FUNCTION_TABLE:
            raise ValueError(f"JMESPath has no function {node['value']}()")
    return expression


def encode_json_value(value: Any) -> str:
    """Return `value` as compact JSON, with 2.0 as 2. Raises ValueError."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    try:
        return orjson.dumps(value).decode()
    except orjson.JSONEncodeError:
        raise ValueError("the answer is nested too deep") from None


def transform_output(output: str, steps: list[str]) -> str:
    """Apply `steps` to `output`. Raises ValueError if a step does not apply to it."""
    value: Any = output
    for step in steps:
        name, _, path = step.partition(":")
        if not isinstance(value, str):
            raise ValueError(f"`{step}` needs text, and found {quote_excerpt(value)}")
        if name != "json":
            value = getattr(value, "strip" if name == "trim" else name)()
            continue
        if (value := parse_json_output(value, verbatim=True)) is NOT_JSON:
            raise ValueError("the answer is not JSON")
        for key in path.split(".") if path else ():
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            value = value.get(key) if isinstance(value, dict) else None
        if value is None:
            raise ValueError(f"the answer has no value at {quote_excerpt(path)}")
    return value if isinstance(value, str) else encode_json_value(value)


def iter_json_objects(text: str, *, lenient: bool, timeout_s: float) -> Iterator[Json]:
    """Yield the outermost JSON objects in `text`. Raises TimeoutError after `timeout_s`.

    `lenient` also accepts YAML flow mappings, `//` comments and missing closing braces.
    """
    decoder = json.JSONDecoder(parse_constant=_reject_constant)
    deadline, end = time.thread_time() + timeout_s, 0
    while (start := text.find("{", end)) >= 0:
        if time.thread_time() > deadline:
            raise TimeoutError
        try:
            value, end = decoder.raw_decode(text, start)
        except ValueError, RecursionError:
            value, end = _parse_lenient_object(text, start) if lenient else (None, start + 1)
        if value is not None:
            yield value


def _reject_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _parse_lenient_object(text: str, start: int) -> tuple[Json | None, int]:
    """Return the mapping at index `start` of `text`, or None, and the index to continue from."""
    import yaml

    depth, candidate = 0, text[start : start + _MAX_LENIENT_LENGTH]
    for brace in re.finditer("[{}]", candidate):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            candidate = candidate[: brace.end()]
            break
    if candidate == "{":
        return None, start + 1
    source = re.sub(_STRING_OR_COMMENT, lambda m: "#" if m[1] else m[0], candidate + "}" * depth)
    try:
        value = yaml.load(source, _build_yaml_loader())
        # As in JavaScript, an unquoted date is an object with no keys, not a string.
        value = json.loads(json.dumps(value, default=lambda _: {}))
    except yaml.YAMLError, ValueError, TypeError, RecursionError:
        value = None
    return (value, start + len(candidate)) if isinstance(value, dict) else (None, start + 1)


@cache
def _build_yaml_loader() -> Any:
    """Return a safe loader that keeps yes and no as text, and rejects aliases."""
    import yaml

    class Loader(yaml.SafeLoader):
        def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
            tag = super().resolve(kind, value, implicit)
            is_word = tag.endswith(":bool") and value.lower() not in ("true", "false")
            return self.DEFAULT_SCALAR_TAG if is_word else tag

        def fetch_alias(self) -> None:
            raise ValueError("an alias can expand without limit")

    return Loader
