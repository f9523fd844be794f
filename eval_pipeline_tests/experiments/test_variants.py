"""How variants change a suite's settings, and which are refused."""

import pytest

from eval_pipeline.errors import InvalidInputError
from eval_pipeline.suite.variants import build_matrix, parse_variants, resolve_variants


def resolve(project, generation, items):
    project.write_suite(1, generation=generation)
    return resolve_variants(project.load_suite(), parse_variants(items, "variants.yaml"))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"model": "small"}, "variant 1 must be a mapping with a `name`"),
        ({"name": "a", "modle": "small"}, "variant a: `modle` is not a key.*model"),
        ({"name": "a", "prompt": "missing.md"}, "variant a: .*missing.md"),
        ({"name": "a", "temperature": 9}, "variant a: temperature"),
        ({"name": "a", "draws_per_case": 2}, "same for all variants"),
        ({"name": "a", "env": {"A": "b"}}, "applies to python and command targets"),
        ({"name": "a", "python": print, "model": "small"}, "does not apply to a function"),
    ],
)
def test_an_invalid_variant_is_refused_by_name(project, item, message):
    with pytest.raises(InvalidInputError, match=message):
        resolve(project, {"model": "large"}, [item])


def test_a_model_does_not_silently_replace_an_application(project):
    with pytest.raises(InvalidInputError, match="--env MODEL=NAME"):
        resolve(project, {"python": "app:answer"}, [{"name": "a", "model": "small"}])


@pytest.mark.parametrize(
    "changes", [{"model": "claude-haiku-5-5"}, {"base_url": "http://127.0.0.1:9/v1"}]
)
def test_a_key_is_not_sent_to_another_vendor(project, changes):
    generation = {"model": "gpt-4o-mini", "provider": "openai", "api_key_env": "TEAM_KEY"}
    current, other = resolve(project, generation, [{"name": "other", **changes}])
    assert (current.name, current.generation.api_key_env) == ("current", "TEAM_KEY")
    assert (other.generation.api_key_env, other.generation.provider) == (None, None)


def test_mappings_are_merged_and_null_removes_a_key(project):
    generation = {"model": "large", "prompt": "system.md", "params": {"seed": 1, "top_p": 0.5}}
    changes = {"name": "a", "prompt": None, "params": {"seed": 2}}
    variant = resolve(project, generation, [changes])[1]
    assert (variant.prompt_text, variant.generation.params) == (None, {"seed": 2, "top_p": 0.5})


def test_a_secret_value_is_in_no_name_or_description(project):
    project.write_suite(1, generation={"python": "app:answer"})
    secret = "8f3kQz7Lm2Xw9Rt5Vb1N"
    variants = resolve_variants(project.load_suite(), build_matrix(env={"API_KEY": [secret]}))
    assert secret not in repr([(each.name, each.changes) for each in variants])
    assert variants[1].generation.env == {"API_KEY": secret}
