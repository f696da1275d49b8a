"""This module builds a recipe from a YAML file or Python values, with flags on top.

A flag overrides the file, and the file overrides its preset.
"""

import os
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import BaseModel

from raysft.errors import UsageError
from raysft.recipe.document import RecipeFile, RecipeKeyPath, read_recipe_file
from raysft.recipe.mistakes import block_class, validate_keys
from raysft.recipe.mistral import DataBlock, translate_data_block
from raysft.recipe.presets import PRESETS
from raysft.recipe.schema import Recipe
from raysft.recipe.sources import SOURCE_LISTS, check_distinct, name_dataset_parts, source_mappings

_SOURCE_FLAGS = ("config", "split", "revision", "group_by", "transform", "where", "take", "system", "image_root")
"""These overrides apply to every training source."""


def build_recipe(recipe: object, overrides: Mapping[str, Any], formats: Collection[str]) -> Recipe:
    """Do the work of `load_recipe`, which hands in the names that the key `format` may have."""
    file = _as_recipe_file(recipe)
    flags = _plain_keys(overrides, drop_none=True)
    source_flags = {key: flags.pop(key) for key in _SOURCE_FLAGS if key in flags}
    keys = _merge(_keys_of_file(file, formats), flags)
    if isinstance(keys.get("preset"), str):
        keys = _merge(PRESETS.get(keys["preset"], {}), keys)
    _expand_sources(keys, source_flags)

    def place_of(path: RecipeKeyPath) -> str:
        is_source_flag = path[:1] == ("sources",) and path[-1] in source_flags
        if is_source_flag or _is_set_in(flags, path):
            return ""
        return file.where(path)

    validated = validate_keys(Recipe, keys, place_of, formats)
    for list_key in SOURCE_LISTS:
        check_distinct(getattr(validated, list_key))
    return validated


def _as_recipe_file(recipe: object) -> RecipeFile:
    if isinstance(recipe, str | os.PathLike):
        return read_recipe_file(os.fspath(recipe))
    if isinstance(recipe, Mapping | Recipe | None):
        return RecipeFile(keys=_plain_keys(recipe or {}))
    raise UsageError(f"a recipe is a YAML file or a mapping, not a {type(recipe).__name__}. Give data as `sources`.")


def _keys_of_file(file: RecipeFile, formats: Collection[str]) -> dict[str, Any]:
    """Return the file's keys. Those of a mistral-finetune file, which has a `data:` block, are translated."""
    # An empty block in YAML reads as null.
    keys = {key: value for key, value in file.keys.items() if value is not None or not block_class(Recipe, key)}
    if not isinstance(keys.get("data"), Mapping):
        return keys
    block = validate_keys(DataBlock, keys.pop("data"), lambda path: file.where(("data", *path)), formats)
    return translate_data_block(block, keys, Recipe.model_fields, file.name)


def _expand_sources(keys: dict[str, Any], source_flags: Mapping[str, Any]) -> None:
    """Write every source in `keys` as a mapping, and give the flags to each training source."""
    for list_key in SOURCE_LISTS:
        if list_key in keys:
            keys[list_key] = source_mappings(keys[list_key], list_key)
    for source in keys.get("sources", ()):
        if isinstance(source, dict):
            source.update(source_flags)
    name_dataset_parts([*keys.get("sources", ()), *keys.get("eval", ())])
    name_dataset_parts(keys.get("decontaminate", ()))


def _plain_keys(keys: Mapping[str, Any] | BaseModel, drop_none: bool = False) -> dict[str, Any]:
    """Return the keys that were set, with blocks as dicts and paths as strings."""
    if isinstance(keys, BaseModel):
        keys = {key: getattr(keys, key) for key in type(keys).model_fields if key in keys.model_fields_set}
    plain: dict[str, Any] = {}
    for key, value in keys.items():
        if isinstance(value, BaseModel | Mapping) and key not in (*SOURCE_LISTS, "template_variables"):
            plain[key] = _plain_keys(value, drop_none)
        elif isinstance(value, os.PathLike):
            plain[key] = os.fspath(value)
        elif value is not None or not drop_none:
            plain[key] = value
    return plain


def _merge(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge blocks key by key. Any other value, and any list of sources, is replaced whole."""
    merged = dict(defaults)
    for key, value in overrides.items():
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping) and key not in SOURCE_LISTS:
            merged[key] = _merge(merged[key], value)
        else:
            merged[key] = value
    return merged


def _is_set_in(keys: Any, path: RecipeKeyPath) -> bool:
    """Return whether these keys set the value at `path`, by itself or as part of a larger value such as a list."""
    for step in path:
        if not isinstance(keys, Mapping) or isinstance(step, int):
            return True
        if step not in keys:
            return False
        keys = keys[step]
    return bool(path)
