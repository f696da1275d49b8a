"""The renderers, by the name that `tokenizing.finding` settles on for a model and a recipe."""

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
"""Each takes the model's files, the recipe, and whether to use fast paths."""
