"""This module validates a recipe's keys for the loader, and words each mistake with its place and a remedy."""

import difflib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from raysft.accounting.secrets import without_secrets
from raysft.errors import UsageError
from raysft.files import redact
from raysft.recipe.document import RecipeKeyPath
from raysft.recipe.sources import SOURCE_LISTS

Model = TypeVar("Model", bound=BaseModel)


def validate_keys(
    model: type[Model], keys: Mapping[str, Any], place_of: Callable[[RecipeKeyPath], str], formats: Collection[str]
) -> Model:
    """Return the model with these keys, or raise a UsageError that has a line for each mistake.

    `place_of` gives the file and the line of a key, or "" for a flag. `formats` are the names that `format` may have.
    """
    try:
        return model.model_validate(keys, context={"formats": formats})
    except ValidationError as error:
        lines = []
        for mistake in error.errors():
            place = place_of(mistake["loc"])
            text = _explain(model, mistake)
            lines.append(f"{place}: {text}" if place else text)
        raise UsageError(redact("\n".join(dict.fromkeys(lines)))) from None


def _explain(model: type[BaseModel], mistake: Mapping[str, Any]) -> str:
    """Turn one of pydantic's errors into a sentence."""
    path = mistake["loc"]
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
    if mistake["type"] in ("extra_forbidden", "invalid_key"):
        return f"unknown key `{name}`. {_suggest_key(model, path)}"
    if mistake["type"] == "missing":
        return f"`{name}` is missing."
    if mistake["type"] == "model_type":
        complaint = "should be a block of keys"
    else:
        complaint = mistake["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    if not path:
        return f"{complaint}."

    value = mistake["input"]
    sentence = f"`{name}` is {without_secrets(repr(value)):.80}: {complaint}"
    if not complaint.endswith("?"):
        sentence += "."
    if mistake["type"] == "literal_error":
        choices = mistake["ctx"]["expected"].split("'")[1::2]  # pydantic writes them as "'a', 'b' or 'c'"
        nearest = _nearest(str(value), choices)
        if nearest:
            sentence += f" Did you mean `{nearest}`?"
    return sentence


def _suggest_key(model: type[BaseModel], path: RecipeKeyPath) -> str:
    """Suggest where an unknown key belongs, or which key was meant. A very close key of the same block comes first."""
    if path in (("data",), ("dataset",), ("path",)):
        return "Did you mean `sources`?"
    block = model
    for step in path[:-1]:
        block = block_class(block, step) or block
    key = str(path[-1])
    source_class = block_class(block, "sources")
    if source_class and key in _keys_in_files(source_class):
        return "It is a key of a source, so put it beside `path` in an entry of `sources`."
    siblings = _keys_in_files(block)
    elsewhere = (dotted for dotted in _dotted_keys(model) if dotted.rpartition(".")[2] == key.replace("-", "_"))
    suggestion = _nearest(key, siblings, cutoff=0.85) or next(elsewhere, None) or _nearest(key, siblings)
    if suggestion:
        return f"Did you mean `{suggestion}`?"
    return f"The keys here are: {', '.join(siblings)}."


def _keys_in_files(block: type[BaseModel]) -> list[str]:
    """Return a block's keys as a recipe file spells them. Only Python can give a `dataset`."""
    return [field.alias or name for name, field in block.model_fields.items() if name != "dataset"]


def _nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, 1, cutoff)
    return by_lower_case[matches[0]] if matches else None


def block_class(model: type[BaseModel], key: str | int) -> type[BaseModel] | None:
    """Return the class of the block, or of the list of blocks, under a key. Return None for any other key."""
    if not isinstance(key, str) or key not in model.model_fields:
        return None
    annotation = model.model_fields[key].annotation
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, BaseModel):
            return candidate
    return None


def _dotted_keys(model: type[BaseModel]) -> Iterator[str]:
    """Yield the model's own keys, and then those of its blocks, as in `train.epochs`."""
    yield from model.model_fields
    for key in model.model_fields:
        block = block_class(model, key)
        if block and key not in SOURCE_LISTS:
            yield from (f"{key}.{inner}" for inner in _dotted_keys(block))
