"""The table of check types, and the parser from a check as it is written to its class."""

import pkgutil
from functools import cache
from typing import Annotated, Any

from pydantic import GetPydanticSchema, TypeAdapter, create_model
from pydantic_core import core_schema

from eval_pipeline.answer import Json
from eval_pipeline.checks.base import Check, sort_check_keys
from eval_pipeline.config_section import GuardOptions, InvalidKeyError
from eval_pipeline.conversions import format_suggestion

# Each type's class, as MODULE:CLASS in this package. Only the modules that a suite uses are loaded.
CHECK_TYPES = {
    "equals": "text:Equals",
    "contains": "text:Contains",
    "contains_any": "text:ContainsAny",
    "contains_all": "text:ContainsAll",
    "starts_with": "text:StartsWith",
    "ends_with": "text:EndsWith",
    "regex": "text:Regex",
    "number": "final_answers:Number",
    "choice": "final_answers:Choice",
    "fuzzy": "text:Fuzzy",
    "edit_distance": "text:EditDistance",
    "is_json": "json_checks:IsJson",
    "json_equals": "json_checks:JsonEquals",
    "json_schema": "json_checks:JsonSchema",
    "contains_json": "json_checks:ContainsJson",
    "tool_called": "behaviour:ToolCalled",
    "tool_calls": "behaviour:ToolCalls",
    "tool_order": "behaviour:ToolOrder",
    "max_steps": "behaviour:MaxSteps",
    "retrieved": "retrieval:Retrieved",
    "recall_at_k": "retrieval:RecallAtK",
    "precision_at_k": "retrieval:PrecisionAtK",
    "mrr": "retrieval:ReciprocalRank",
    "ndcg": "retrieval:Ndcg",
    "reported": "behaviour:Reported",
    "citations": "behaviour:Citations",
    "latency": "behaviour:Latency",
    "cost": "behaviour:Cost",
    "python": "delegating:PythonCheck",
    "rubric": "delegating:RubricCheck",
    "faithfulness": "judge_criteria:BuiltinCriterionCheck",
    "answer_relevance": "judge_criteria:BuiltinCriterionCheck",
    "context_relevance": "judge_criteria:BuiltinCriterionCheck",
    "correctness": "judge_criteria:CorrectnessCheck",
    "any_of": "delegating:AnyOf",
    "all_of": "delegating:AllOf",
    "weighted": "delegating:Weighted",
    "unconverted": "delegating:Unconverted",
}
TYPE_NAMES = (*CHECK_TYPES, *(f"not_{name}" for name in CHECK_TYPES))


def parse_check(written: Any) -> Check:
    """Return the check for `written`: a type name, `{type name: value}`, or a mapping with `type`.

    Raises pydantic's ValidationError.
    """
    return _build_adapter().validate_python(written)


@cache
def load_check_class(type_name: str) -> type[Check]:
    """Return the class of `type_name`, a key of `CHECK_TYPES`."""
    check_class: type[Check] = pkgutil.resolve_name(f"{__package__}.{CHECK_TYPES[type_name]}")
    return check_class


def _validate_check(written: Any) -> Check:
    if isinstance(written, str):
        written = {"type": written}
    if not isinstance(written, dict):
        if isinstance(written, Check):
            return written
        _build_mapping_model().model_validate(written)
    if "type" not in written and (type_keys := [key for key in written if key in TYPE_NAMES]):
        options = {key: value for key, value in written.items() if key != type_keys[0]}
        written = {"type": type_keys[0], "value": written[type_keys[0]], **options}
    if not isinstance(written.get("type"), str):
        # This reports a missing or malformed `type`, and converts a number to text.
        written = written | _build_mapping_model().model_validate(written).dump_non_defaults()
    # A blank `value:` is usually an unquoted `#`. Only a mapping with every key may have one.
    if written.get("value", "") is None and len(written) < len(_build_mapping_model().model_fields):
        raise InvalidKeyError("value", "is blank. Quote text that starts with #, or remove the key")
    if written["type"] not in CHECK_TYPES:
        written = _normalize_type(written)
    check_class = load_check_class(written["type"])
    if not written.keys() <= check_class.model_fields.keys():
        written = _drop_foreign_options(written, check_class)
    # A group parses its members with the function in `context`.
    return check_class.model_validate(written, context=parse_check)


def _normalize_type(written: Json) -> Json:
    """Return `written` with the canonical spelling of `type`, and a `not_` prefix as `negate`."""
    name = written["type"].strip().lower().replace("-", "_")
    if name in CHECK_TYPES:
        return written | {"type": name}
    if name not in TYPE_NAMES:
        suggestion = format_suggestion(name, TYPE_NAMES)
        raise InvalidKeyError("type", f"unknown check {name!r}. {suggestion}")
    if "negate" in written:
        raise InvalidKeyError("negate", f"{name} is negated already. Remove `negate`")
    return written | {"type": name.removeprefix("not_"), "negate": True}


def _drop_foreign_options(written: Json, check_class: type[Check]) -> Json:
    """Return `written` without other types' options, which must have their default values."""
    for key in _build_mapping_model().model_validate(written).dump_non_defaults():
        if key not in check_class.model_fields:
            raise InvalidKeyError(key, f"does not apply to a {written['type']} check. Remove it")
    return {key: value for key, value in written.items() if key in check_class.model_fields}


@cache
def _build_mapping_model() -> type[GuardOptions]:
    """Return a model with the options of all types, for error messages and the JSON Schema."""
    fields = {
        key: field
        for name in CHECK_TYPES
        for key, field in load_check_class(name).model_fields.items()
    }
    definitions: Json = {
        key: (fields[key].annotation, fields[key]) for key in sort_check_keys(fields)
    }
    return create_model(
        "Check",
        __base__=GuardOptions,
        __doc__="One check: a name, `name: value`, or a mapping with `type`.",
        **definitions,
    )


def _build_json_schema(_source: Any, handler: Any) -> Any:
    """Return a reference to the JSON Schema of the three written forms."""
    model = _build_mapping_model()
    model.model_rebuild()
    reference = handler.generate_json_schema.generate_inner(model.__pydantic_core_schema__)
    definition = handler.resolve_ref_schema(reference)
    if "anyOf" not in definition:
        mapping = dict(definition)
        mapping["properties"]["type"]["enum"] = list(TYPE_NAMES)
        options = {key: value for key, value in mapping["properties"].items() if key != "type"}
        short_form = {
            "type": "object",
            "properties": options | {name: {} for name in TYPE_NAMES},
            "additionalProperties": False,
            "minProperties": 1,
        }
        definition.clear()
        definition["anyOf"] = [{"enum": list(TYPE_NAMES)}, mapping, short_form]
    return reference


def _build_core_schema(_source: Any, _handler: Any) -> core_schema.CoreSchema:
    serializer = core_schema.plain_serializer_function_ser_schema(
        lambda check: check.dump_non_defaults()
    )
    return core_schema.no_info_plain_validator_function(_validate_check, serialization=serializer)


# The type of a pydantic field that holds a check of any type.
AnyCheck = Annotated[Check, GetPydanticSchema(_build_core_schema, _build_json_schema)]


@cache
def _build_adapter() -> TypeAdapter[Check]:
    return TypeAdapter(AnyCheck)
