"""This table is the only way to a renderer. `tokenizing.finding` chooses the name for a model and a recipe."""

from collections.abc import Callable

from raysft.recipe.schema import Recipe
from raysft.rendering.jinja.renderer import JinjaRenderer
from raysft.rendering.mistral import MistralRenderer
from raysft.rendering.renderer import Renderer
from raysft.rendering.steerlm import SteerLMRenderer
from raysft.tokenizing.model_files import ModelFiles

RENDERERS: dict[str, Callable[[ModelFiles, Recipe, bool], Renderer]] = {
    "jinja": JinjaRenderer,
    "mistral": MistralRenderer,
    "steerlm": SteerLMRenderer,
}
"""A renderer is made from the model's files, the recipe, and whether it may use fast paths."""
