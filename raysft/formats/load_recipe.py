"""This module holds `raysft.load_recipe`. It is here because a recipe's `format` is checked against the registry."""

import os
from collections.abc import Mapping
from typing import Any

from raysft.formats.registry import FORMATS
from raysft.recipe.load import build_recipe
from raysft.recipe.schema import Recipe


def load_recipe(recipe: str | os.PathLike[str] | Mapping[str, Any] | Recipe | None = None, **overrides: Any) -> Recipe:
    """Load a recipe from a YAML file, a mapping or a Recipe, with `overrides` on top. An override of None is ignored.

    A block such as `train={...}` merges key by key. A source is `"path:weight"`, a path, a mapping or a Dataset.
    `where`, `take`, `system`, `group_by`, `transform`, `image_root`, `config`, `split` and `revision` apply to every
    training source.

    Example:
        recipe = raysft.load_recipe("recipe.yaml", max_length=8192, train={"epochs": 2})
    """
    return build_recipe(recipe, overrides, formats=FORMATS)
