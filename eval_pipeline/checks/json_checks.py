"""Checks of an answer that is JSON, alone or in one Markdown code fence."""

import importlib
import re
import time
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any, ClassVar, Literal

import orjson
from pydantic import Field

from eval_pipeline.answer import Json
from eval_pipeline.checks.base import (
    CheckContext,
    CheckFileSource,
    CheckOutcome,
    OutputCheck,
    Verbatim,
    compile_pattern,
    run_with_regex_timeout,
)
from eval_pipeline.checks.json_values import (
    NOT_JSON,
    encode_json_value,
    iter_json_objects,
    parse_json_output,
)
from eval_pipeline.conversions import as_text, decode_cell, quote_excerpt

# The values of a JSON Schema's `format` that are asserted. Any other is an annotation.
SCHEMA_FORMATS = (
    "date",
    "date-time",
    "time",
    "email",
    "uri",
    "uri-reference",
    "uuid",
    "ipv4",
    "ipv6",
)
_MODULES_THAT_SEARCH = ("_keywords", "_legacy_keywords", "_utils")
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]++"
_EMAIL = rf"(?ai){_ATOM}(?:\.{_ATOM})*@(?:[a-z\d]++(?:-++[a-z\d]++)*(?:\.(?=.)|\Z)){{2,}}"
_NOT_JSON_OUTCOME = CheckOutcome(False, "the answer is not JSON")
# The matching time that the current validation has left, for all its patterns together.
_remaining_seconds: ContextVar[float | None] = ContextVar("remaining_seconds", default=None)


class IsJson(OutputCheck):
    """The answer is JSON."""

    verbatim: Verbatim = False
    value_rule = "forbidden"

    async def evaluate(self, context: CheckContext) -> CheckOutcome:
        if parse_json_output(context.answer.output, self.verbatim) is NOT_JSON:
            return _NOT_JSON_OUTCOME
        return CheckOutcome(True, "it is JSON")


class JsonValueCheck(OutputCheck):
    """A check that parses the answer, so a string at `path` stays a JSON string."""

    def apply_path(self, context: CheckContext, selected: Any) -> CheckContext:
        return super().apply_path(context, encode_json_value(selected))


class JsonEquals(JsonValueCheck):
    """The answer is JSON that equals the value."""

    verbatim: Verbatim = False

    async def evaluate(self, context: CheckContext) -> CheckOutcome:
        value, output = self.get_value(context), context.answer.output
        if self.path is not None and isinstance(value, str) and output.startswith('"'):
            value = encode_json_value(value)
        return compare_json_output(output, value, self.verbatim)


class JsonSchema(JsonValueCheck):
    """The answer is JSON that is valid under a schema, given inline or as a file name."""

    verbatim: Verbatim = False
    value_rule: ClassVar[Literal["required", "optional"]] = "required"
    revision = 2

    def verify_value(self, value: Any) -> None:
        if not isinstance(value, str | dict):
            raise ValueError("give a schema, or the name of a file that holds one")

    @property
    def file_key(self) -> tuple[str, str] | None:
        return ("json_schema", self.value) if isinstance(self.value, str) else None

    def load_files(self, files: CheckFileSource) -> None:
        _verify_encoded_schema(orjson.dumps(self._get_schema(files)))

    def dump_for_fingerprint(self) -> Json:
        return self.dump_non_defaults() | ({"value": None} if self.file_key else {})

    async def evaluate(self, context: CheckContext) -> CheckOutcome:
        return await run_with_regex_timeout(self._validate_output, context)

    def _get_schema(self, files: CheckFileSource) -> Any:
        return files.read_schema(self.value) if self.file_key else self.value

    def _validate_output(self, context: CheckContext, timeout_s: float) -> CheckOutcome:
        if (instance := parse_json_output(context.answer.output, self.verbatim)) is NOT_JSON:
            return _NOT_JSON_OUTCOME
        return self._validate_instance(instance, context, timeout_s)

    def _validate_instance(
        self, instance: Any, context: CheckContext, timeout_s: float
    ) -> CheckOutcome:
        try:
            error = _find_schema_error(self._get_schema(context.files), instance, timeout_s)
        except RecursionError:
            return CheckOutcome(None, "the schema or the answer is nested too deep to validate")
        except ValueError as pattern_error:
            return CheckOutcome(None, str(pattern_error))
        if error is None:
            return CheckOutcome(True, "it fits the schema")
        return CheckOutcome(False, f"at {quote_excerpt(error.json_path)}: {error.message[:200]}")


class ContainsJson(JsonSchema):
    """The answer contains a JSON object that is valid under the schema, if one is given."""

    lenient: bool = Field(False, description="Accept YAML flow syntax and unclosed braces.")
    value_rule = "optional"
    revision = 1

    def apply_path(self, context: CheckContext, selected: Any) -> CheckContext:
        return OutputCheck.apply_path(self, context, selected)

    def _get_schema(self, files: CheckFileSource) -> Any:
        return super()._get_schema(files) or {}

    def _validate_output(self, context: CheckContext, timeout_s: float) -> CheckOutcome:
        result = CheckOutcome(False, "the answer contains no JSON object")
        output = context.answer.output
        for instance in iter_json_objects(output, lenient=self.lenient, timeout_s=timeout_s):
            outcome = self._validate_instance(instance, context, timeout_s)
            if outcome.passed:
                return replace(outcome, reason=f"contains {quote_excerpt(instance)}")
            if result.passed is not None:
                result = outcome
        return result


def compare_json_output(output: str, value: Any, verbatim: bool) -> CheckOutcome:
    """Pass if `output` is JSON that equals `value`, which may itself be JSON text."""
    if (actual := parse_json_output(output, verbatim)) is NOT_JSON:
        return _NOT_JSON_OUTCOME
    expected = decode_cell(value)
    if not isinstance(expected, list | dict):
        parsed = parse_json_output(as_text(value))
        expected = expected if parsed is NOT_JSON else parsed
    passed = is_same_json(actual, expected)
    verb = "equals" if passed else "does not equal"
    return CheckOutcome(passed, f"{verb} {quote_excerpt(value)}")


def is_same_json(actual: Any, expected: Any, *, extra_keys: bool = False) -> bool:
    """Return whether `actual` equals `expected` as JSON, where 1 equals 1.0 and is not true.

    With `extra_keys`, a mapping in `actual` may have more keys.
    """
    if isinstance(expected, dict):
        return (
            isinstance(actual, dict)
            and (
                expected.keys() <= actual.keys() if extra_keys else expected.keys() == actual.keys()
            )
            and all(
                is_same_json(actual[key], expected[key], extra_keys=extra_keys) for key in expected
            )
        )
    if isinstance(expected, list):
        return (
            isinstance(actual, list)
            and len(actual) == len(expected)
            and all(
                is_same_json(a, b, extra_keys=extra_keys)
                for a, b in zip(actual, expected, strict=True)
            )
        )
    return bool(actual == expected) and isinstance(actual, bool) == isinstance(expected, bool)


def verify_schema(schema: Any) -> list[Json]:
    """Return `schema` and its subschemas. Raises ValueError if it is not a valid JSON Schema."""
    import jsonschema
    import referencing.exceptions
    import referencing.jsonschema

    if not isinstance(schema, dict):
        raise ValueError("a JSON Schema is a mapping")
    subschemas = []
    try:
        validator_class: Any = jsonschema.validators.validator_for(
            schema, jsonschema.Draft202012Validator
        )
        validator_class.check_schema(schema, format_checker=None)
        dialect = referencing.jsonschema.specification_with(
            validator_class.ID_OF(validator_class.META_SCHEMA)
        )
        resource = dialect.create_resource(schema)
        resolver = referencing.jsonschema.EMPTY_REGISTRY.resolver_with_root(resource)
        pending = [resource]
        while pending:
            part = pending.pop()
            pending.extend(part.subresources())
            if isinstance(part.contents, dict):
                subschemas.append(part.contents)
                resolver.lookup(part.contents.get("$ref", "#"))
                for pattern in (
                    part.contents.get("pattern", ""),
                    *part.contents.get("patternProperties", ()),
                ):
                    compile_pattern(pattern)
    except jsonschema.SchemaError as error:
        raise ValueError(f"not a valid JSON Schema at {error.json_path}: {error.message}") from None
    except referencing.exceptions.Unresolvable as error:
        raise ValueError(f"the $ref {error.ref!r} is not in the schema. Put it in $defs") from None
    return subschemas


@lru_cache(maxsize=4096)
def _verify_encoded_schema(encoded_schema: bytes) -> None:
    verify_schema(orjson.loads(encoded_schema))


def _search_with_timeout(pattern: str, text: str) -> object:
    if (timeout := _remaining_seconds.get()) is None:
        return re.search(pattern, text)
    if timeout <= 0:
        raise TimeoutError
    compiled = compile_pattern(pattern)
    start = time.thread_time()
    match = compiled.search(text, timeout=timeout, concurrent=True)
    _remaining_seconds.set(timeout - (time.thread_time() - start))
    return match


@cache
def _install_search_timeout() -> None:
    """Replace `re` in jsonschema's modules. Outside `_find_schema_error` it behaves as before.

    jsonschema calls `re.search`, which has no timeout and cannot be interrupted, for `pattern`,
    `patternProperties`, `additionalProperties` and `unevaluatedProperties`. Overriding those
    keywords is not enough, because a subschema with `$schema` switches back to a stock validator.
    """
    for name in _MODULES_THAT_SEARCH:
        module = importlib.import_module(f"jsonschema.{name}")
        vars(module)["re"] = SimpleNamespace(**vars(re) | {"search": _search_with_timeout})


@lru_cache(maxsize=256)
def _build_validator(encoded_schema: bytes) -> Any:
    import jsonschema
    import referencing

    _install_search_timeout()
    format_checker = jsonschema.FormatChecker(SCHEMA_FORMATS)
    # The library only tests that an address contains an @.
    format_checker.checks("email")(
        lambda value: not isinstance(value, str) or bool(re.fullmatch(_EMAIL, value))
    )
    schema = orjson.loads(encoded_schema)
    validator_class = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    # An empty registry fetches nothing.
    return validator_class(schema, registry=referencing.Registry(), format_checker=format_checker)


def _find_schema_error(schema: Any, instance: Any, timeout: float) -> Any:
    """Return the first validation error or None. Raises TimeoutError after `timeout` seconds."""
    validator = _build_validator(orjson.dumps(schema))
    token = _remaining_seconds.set(timeout)
    try:
        return next(validator.iter_errors(instance), None)
    finally:
        _remaining_seconds.reset(token)
