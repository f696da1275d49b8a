"""This module makes the JSON Schema of recipe files, which `raysft schema` prints for editors.

It starts from the schema of the `Recipe` class, and adds the shorthands that `load_recipe` also accepts.
"""

from typing import Any

from raysft.formats.registry import FORMATS
from raysft.recipe.mistral import DataBlock
from raysft.recipe.schema import Recipe


def recipe_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema()
    properties = schema["properties"]
    definitions = schema["$defs"]

    # `format` is a plain string in `Recipe`, which cannot import the registry of formats.
    for block in (properties, definitions["Source"]["properties"], definitions["Benchmark"]["properties"]):
        block["format"]["anyOf"][0]["enum"] = list(FORMATS)

    for key_schema in properties.values():
        if "$ref" in key_schema:  # an empty block in YAML reads as null
            key_schema["anyOf"] = [{"$ref": key_schema.pop("$ref")}, {"type": "null"}]

    properties["sources"] = _one_or_many(properties["sources"], "Source", shorthand="PATH or PATH:WEIGHT.")
    properties["eval"] = _one_or_many(properties["eval"], "Source", shorthand="PATH or PATH:WEIGHT.")
    properties["decontaminate"] = _one_or_many(properties["decontaminate"], "Benchmark", shorthand="PATH.")

    data_schema = DataBlock.model_json_schema()
    definitions.update(data_schema.pop("$defs"))
    definitions["DataBlock"] = data_schema
    properties["data"] = {"$ref": "#/$defs/DataBlock"}

    del schema["additionalProperties"]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "raysft recipe",
        "description": schema["description"].partition("\n")[0],
        # A mistral-finetune file, which is known by its `data` block, has keys of its own. They are ignored.
        "if": {"required": ["data"]},
        "else": {"propertyNames": {"enum": list(properties)}},
    }


def _one_or_many(key_schema: dict[str, Any], definition: str, *, shorthand: str) -> dict[str, Any]:
    """Return the schema of a key that takes a list of entries, one entry or null. An entry is a block or a string."""
    entry_forms = [{"type": "string", "minLength": 1, "description": shorthand}, {"$ref": f"#/$defs/{definition}"}]
    forms = [{"type": "array", "items": {"anyOf": entry_forms}}, *entry_forms, {"type": "null"}]
    return {"description": key_schema["description"], "anyOf": forms}
