"""This writes a one-line transform for rows that neither a format nor a mapping reads.

Whatever would be a guess is left as `...` for the user to fill in. The advice lists the row's values as Python
expressions, so that they can be pasted there.
"""

import json
import shlex
from typing import Any

from raysft.files import redact
from raysft.formats.left_behind import is_image
from raysft.formats.meanings import ONE_OF_SEVERAL, looks_like_calls, meaning_among_answers, meaning_of
from raysft.formats.values import KeyPath, Row, holds_objects, leaves_of
from raysft.objectives import OBJECTIVES
from raysft.reading.gathering.kinds import BY_FILE, SESSION_IDS, id_text, value_under
from raysft.reading.spellings import as_list, squeezed
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source

_MOST_LISTED = 16
_GROUP_TRANSFORM = 'def edit(group): return {"messages": [{"role": ..., "content": ...} for row in group["rows"]]}'


def advise_transform(rows: list[Row], source: Source, recipe: Recipe) -> str:
    """Return the advice to write or to change a transform, for rows that all have the same keys."""
    row = rows[0]
    is_scored = OBJECTIVES[recipe.objective].has_groups
    group_key = session_key(rows)
    if group_key and not is_scored and not _numbered_answers(row) and not source.transform:
        return _advise_new_file(_GROUP_TRANSFORM, row, source, flags=f" --group-by {shlex.quote(group_key)}")

    fields = _image_field(row) | _prompt_field(row) | _answer_fields(row, is_scored=is_scored)
    new_row = "{" + ", ".join(f'"{key}": {code}' for key, code in fields.items()) + "}"
    if source.transform:  # its rows are not the file's, so a new transform could not be written from them
        advice = f"The transform gave this row, which has {_list_values(row)}. Have it give `{new_row}` instead."
    else:
        flags = f" --objective {recipe.objective}" if is_scored else ""
        advice = _advise_new_file(f"def edit(row): return {new_row}", row, source, flags=flags)
    if any(holds_objects(value) and not _may_be_calls(path, value) for path, value in leaves_of(row).items()):
        advice += " To make a record of each item of a list, return a list of them."
    if "winner" in fields:
        return f"{advice} A `winner` is `first`, `second` or `tie`."
    return f"{advice} Where only the names differ, `field_names` in a --recipe does the same."


def advise_on_gathered_rows(rows: list[Row], source: Source) -> str:
    """Return the whole message for rows that were gathered into one record, and that no format reads."""
    if source.transform:
        new_row = '{"messages": [{"role": ..., "content": ...}, ...]}'
        advice = f"The transform gave rows that have {_list_values(rows[0])}. Have it give `{new_row}` instead."
    else:
        group_key = source.group_by or session_key(rows) or BY_FILE
        advice = _advise_new_file(_GROUP_TRANSFORM, rows[0], source, flags=f" --group-by {shlex.quote(group_key)}")
    return f"no format has the keys of its rows. {advice}"


def session_key(rows: list[Row]) -> str | None:
    """Return the file's spelling of a usual key for a session's id, if some of the rows have the same id under it."""
    for key in SESSION_IDS:
        ids = [id_text(value_under(row, key)) for row in rows]
        ids = list(filter(None, ids))
        if len(set(ids)) < len(ids):
            return next((file_key for file_key in rows[0] if squeezed(file_key) == squeezed(key)), key)
    return None


def _advise_new_file(code: str, row: Row, source: Source, *, flags: str) -> str:
    return (
        f"Save this as edit.py, and fill in each `...`: `{code}`. A row has {_list_values(row)}. "
        f"Then run `raysft inspect {shlex.quote(redact(source.path))}{flags} --transform edit.py:edit`."
    )


# Each of the next three functions returns some keys of the transform's result, with the code for their values.


def _image_field(row: Row) -> dict[str, str]:
    images = [_code_of(path) for path, value in leaves_of(row).items() if any(map(is_image, as_list(value)))]
    if not images:
        return {}
    if len(images) == 1:
        return {"image": images[0]}
    return {"image": f"[{', '.join(images)}]"}


def _prompt_field(row: Row) -> dict[str, str]:
    prompts = [path for path in _filled_paths(row) if meaning_among_answers(str(path[-1])) == "prompt"]
    if len(prompts) == 1:
        return {"prompt": _code_of(prompts[0])}
    return {"prompt": "..."}


def _answer_fields(row: Row, *, is_scored: bool) -> dict[str, str]:
    answers = _numbered_answers(row)
    if len(answers) == 2:
        return {"response_a": _code_of(answers[0]), "response_b": _code_of(answers[1]), "winner": "..."}
    if is_scored:
        return {"chosen": "...", "rejected": "..."}
    call_lists = [path for path, value in leaves_of(row).items() if _may_be_calls(path, value)]
    if len(call_lists) == 1:
        calls = f'[{{"name": ..., "arguments": ...}} for call in {_code_of(call_lists[0])}]'
        return {"completion": f'[{{"role": "assistant", "tool_calls": {calls}}}]'}
    return {"completion": "..."}


def _numbered_answers(row: Row) -> list[KeyPath]:
    """Return the paths of the values whose names are like `answer1` or `reply_b`."""
    numbered = [path for path in _filled_paths(row) if meaning_among_answers(str(path[-1])) == ONE_OF_SEVERAL]
    return [path for path in numbered if meaning_of(path[-1]) == "completion"]


def _may_be_calls(path: KeyPath, value: Any) -> bool:
    return holds_objects(value) and looks_like_calls(str(path[-1]))


def _filled_paths(row: Row) -> list[KeyPath]:
    """Return the path of each of a row's values that is not null, with those of metadata last."""
    paths = [path for path, value in leaves_of(row).items() if value is not None]
    return sorted(paths, key=lambda path: meaning_of(str(path[-1])) == "metadata")


def _list_values(row: Row) -> str:
    values = leaves_of(row)
    paths = _filled_paths(row)
    listing = ", ".join(_describe_value(path, values[path]) for path in paths[:_MOST_LISTED])
    if len(paths) > _MOST_LISTED:
        listing += " and more"
    return listing


def _describe_value(path: KeyPath, value: Any) -> str:
    # A list is named as a whole, since code that took its first item would lose the others.
    if holds_objects(value):
        keys = ", ".join(_quote_key(key) for key in list(value[0])[:_MOST_LISTED])
        return f"{_code_of(path)} (a list of objects with {keys})"
    if isinstance(value, list):
        return f"{_code_of(path)} (a list)"
    return _code_of(path)


def _code_of(path: KeyPath) -> str:
    return "row" + "".join(f"[{_quote_key(key)}]" for key in path)


def _quote_key(key: Any) -> str:
    return json.dumps(key, ensure_ascii=not str(key).isprintable())[:80]
