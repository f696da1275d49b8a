"""This decides which format reads a file, and which reads a row that does not fit its file's format."""

from raysft.errors import Reject, Skip
from raysft.formats.context import Context
from raysft.formats.registry import FORMATS, Format, format_of, is_claimed
from raysft.formats.values import Row
from raysft.reading.excerpts import Excerpt


def fixed_format(excerpt: Excerpt, context: Context) -> Format | None:
    """Return the format of an excerpt's file, if that is known without a look at its rows."""
    if excerpt.kind == "trees":  # the reader has rebuilt its trees from a table with a row for each message
        return FORMATS["openassistant-table"]
    if context.format:
        return FORMATS[context.format]
    for candidate in FORMATS.values():
        if candidate.claims_file and candidate.claims_file(excerpt.name):
            return candidate
    return None


def under_preset(detected: Format | None, context: Context) -> Format | None:
    """Return the format that the recipe's preset puts in place of the detected one, or else that one."""
    preset_format = FORMATS.get(context.recipe.preset or "")
    if detected and preset_format and detected.name in preset_format.replaces:
        return preset_format
    return detected


def format_for_row(row: Row, file_format: Format | None, context: Context) -> Format:
    """Return the format that reads a row which may differ from the others of its file. Raise Reject if none does."""
    if file_format:
        if file_format.name == "openassistant-table":
            return file_format
        if file_format.claims_file and file_format.claims_file(context.file):
            return file_format
        if file_format.name != "text" and file_format.matches(row) and not is_claimed(row):
            return file_format
    row_format = under_preset(format_of(row), context)
    # Many files have a rendered `text` beside their fields. A record that lacks a field must not train that whole.
    if row_format and (row_format.name != "text" or file_format is None):
        return row_format
    if file_format:
        return file_format
    if row.get("chosen") == "" and row.get("rejected"):  # it would be read so among other pairs
        return FORMATS["preference"]
    if "prompt" in row and len(row) == 1:
        raise Skip("no_reply", "it has a `prompt` and no `completion`.")
    raise Reject("unknown_format", f"no format has the keys {', '.join(map(str, row)):.300}.")
