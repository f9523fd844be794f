"""Every command argument and suite key is described, and the generated pages are current."""

import pytest

from eval_pipeline.cli.app import COMMANDS
from eval_pipeline.suite.case import Case
from eval_pipeline_tests.docs.reference_pages import (
    GENERATE_COMMAND,
    build_pages,
    list_parameters,
    list_suite_sections,
)

parametrize_commands = pytest.mark.parametrize("command", COMMANDS, ids=lambda each: each.name)


@parametrize_commands
def test_every_argument_has_help(command):
    assert [each.name for each in list_parameters(command) if not each.help] == []


@parametrize_commands
def test_every_option_with_a_value_has_a_metavar(command):
    options = [each for each in list_parameters(command) if each.param_type_name == "option"]
    assert [each.name for each in options if not (each.is_flag or each.metavar)] == []


def test_every_suite_key_and_case_field_has_a_description():
    sections, _ = list_suite_sections()
    schemas = {path: schema for section in sections for path, schema in section.schemas.items()}
    schemas["case"] = Case.model_json_schema()
    assert {"checks", "watch.weekly", "judge.criteria.NAME"} <= schemas.keys()
    undescribed_keys = [
        f"{path}.{key}".lstrip(".")
        for path, schema in schemas.items()
        for key, field in schema["properties"].items()
        if not field.get("description")
    ]
    assert undescribed_keys == []


def test_the_generated_pages_are_current():
    stale_pages = [page.name for page, text in build_pages().items() if page.read_text() != text]
    assert not stale_pages, f"{' and '.join(stale_pages)}: out of date. Run: {GENERATE_COMMAND}"
