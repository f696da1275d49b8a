"""Which format a file or a row is read as, where a recipe or a file's name asks for another system's reading."""

from raysft.errors import Reject, Skip
from raysft.formats.context import Context
from raysft.formats.records import steerlm
from raysft.formats.records.open_llama import is_open_llama, shard_dataset
from raysft.formats.registry import FORMATS, Format, format_of
from raysft.formats.scored.preference import is_preference
from raysft.formats.values import Row
from raysft.recipe.schema import Recipe
from raysft.types import Record

_IN_PRESET = ("sharegpt", "alpaca", "prompt-completion")


def has_labels(recipe: Recipe) -> bool:
    """Whether every turn may be trained, with a label that is read beside it."""
    return recipe.chat_template == "steerlm"


def parse_as(found: Format, row: Row, context: Context) -> Record:
    return (
        steerlm.parse_labelled(row, found.parse, context) if has_labels(context.recipe) else found.parse(row, context)
    )


def named_format(file: str, context: Context) -> Format | None:
    """The format that the recipe or the file's name gives."""
    return FORMATS[context.format or "open-llama"] if context.format or shard_dataset(file) else None


def under_preset(found: Format | None, context: Context) -> Format | None:
    exact = context.recipe.preset == "open-llama" and found is not None and found.name in _IN_PRESET
    return FORMATS["open-llama"] if exact else found


def own_format(row: Row, found: Format | None, context: Context) -> Format:
    if found and (found.name == "openassistant-table" or (found.name == "open-llama" and shard_dataset(context.file))):
        return found
    if found and found.name != "text" and found.matches(row) and not is_preference(row) and not is_open_llama(row):
        return found
    own = under_preset(format_of(row), context)
    # Many files have a rendered `text` beside their fields. A record that lacks a field must not train that whole.
    if own and (own.name != "text" or found is None):
        return own
    if found:
        return found
    if row.get("chosen") == "" and row.get("rejected"):  # as it would be read among other pairs
        return FORMATS["preference"]
    if "prompt" in row and len(row) == 1:
        raise Skip("no_reply", "it has a `prompt` and no `completion`.")
    raise Reject("unknown_format", f"no format has the keys {', '.join(map(str, row)):.300}.")
