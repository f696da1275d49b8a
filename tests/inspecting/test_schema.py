import json

import pytest
import yaml
from jsonschema import Draft202012Validator

from raysft.errors import UsageError
from raysft.formats.load_recipe import load_recipe
from raysft.interop.json_schema import recipe_schema
from tests.support import ROOT


def test_the_committed_schema_is_current(raysft):
    committed = (ROOT / "jobs/recipe.schema.json").read_text()
    assert raysft("schema").out == committed, "run: raysft schema > jobs/recipe.schema.json"
    Draft202012Validator.check_schema(json.loads(committed))


def test_it_accepts_the_recipes_that_come_with_raysft():
    recipes = list((ROOT / "jobs/recipes").glob("*.yaml"))
    validator = Draft202012Validator(recipe_schema())
    assert len(recipes) >= 5
    for recipe in recipes:
        validator.validate(yaml.safe_load(recipe.read_text()))


def test_every_key_has_a_description():
    schema = recipe_schema()
    for part in (schema, *schema["$defs"].values()):
        assert [name for name, key in part["properties"].items() if not {"description", "$ref"} & key.keys()] == []


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("sources: a.jsonl", True),
        ("sources: ['a.jsonl:2', {path: b, weight: 1, format: text}]\neval:\ntrain:", True),
        ("data: {instruct_data: a.jsonl}\nseq_len: 8", True),
        ("max_lenght: 8", False),
        ("layout: round", False),
        ("train: {step: 3}", False),
        ("sources: [{weight: 2}]", False),
        ("eval_fraction: 1.5", False),
    ],
)
def test_it_agrees_with_the_loader(text, valid):
    keys = yaml.safe_load(text)
    assert Draft202012Validator(recipe_schema()).is_valid(keys) == valid
    if valid:
        load_recipe(keys)
    else:
        with pytest.raises(UsageError):
            load_recipe(keys)
