"""This searches rows for secrets. It comes before parsing, whose messages quote what they refuse.

`secrets_by_row` searches a whole batch in one pass. Only the few rows that it finds are checked again one by one, with
the recipe's `ignore_keys` and `allow`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from raysft.accounting.secrets import Secret, secrets_in, suspect_places, without_pieces
from raysft.accounting.table import harm
from raysft.errors import Reject
from raysft.formats.context import Context
from raysft.ragged import lengths_of
from raysft.reading.decode import to_json
from raysft.reading.excerpts import Excerpt, decode_row
from raysft.recipe.reading import Limits
from raysft.types import Entry


def clean_lines(excerpt: Excerpt) -> set[int]:
    """Return the lines of an Arrow excerpt that have no secret. Its bytes are far quicker to search than strings."""
    if excerpt.kind != "arrow":
        return set()
    from raysft.reading.arrow_rows import rows_apart_from

    clean_ranges = rows_apart_from(excerpt.data, suspect_places(excerpt.data))
    return {excerpt.first_line + row for rows in clean_ranges for row in rows}


def secrets_by_row(rows: Sequence[Any], limits: Limits) -> dict[int, list[Secret]]:
    """Return the secrets of each row that has any, by its index. The rows are as `raw_rows_of` gives them."""
    texts = [row if type(row) is memoryview else _text_of(row) for row in rows]
    places = suspect_places(b"".join(texts))
    if not places:
        return {}
    row_ends = np.cumsum(lengths_of(texts))
    suspect_rows = np.unique(np.searchsorted(row_ends, places, side="right")).tolist()
    secrets = {index: secrets_in(_text_of(decode_row(rows[index], limits))) for index in suspect_rows}
    return {index: row_secrets for index, row_secrets in secrets.items() if row_secrets}


def check_secrets(row: Any, context: Context, place: str = "it") -> None:
    """Raise Skip for a row that holds a secret outside its ignored keys, unless that is allowed."""
    if context.finds_secrets and isinstance(row, dict) and context.ledger.ignored:
        row = {key: value for key, value in row.items() if not context.ledger.ignores(str(key))}
    check_whole_row(row, context, place)


def check_whole_row(row: Any, context: Context, place: str = "it") -> None:
    """Do the same for all of a row's keys. An ignored key that `as_row` has left in is one that the format reads."""
    if not context.finds_secrets:
        return
    secrets = secrets_in(_text_of(row))
    if not secrets:
        return
    if "secret" not in context.allowed:
        raise harm("secret", f"{place} holds {secrets[0].kind}")
    context.ledger.problems.add("secret")


def without_quotes_of(secrets: list[Secret], entry: Entry) -> Entry:
    """Return the entry of a row that has these secrets. If the row was refused, the message keeps no piece of them."""
    refusal = entry.record
    if not isinstance(refusal, Reject):
        return entry
    return entry._replace(record=type(refusal)(refusal.reason, without_pieces(refusal.detail, secrets)))


def _text_of(row: Any) -> bytes:
    try:
        return to_json(row)
    except (RecursionError, UnicodeEncodeError, TypeError):  # it nests too deep, or is a Dataset's with odd values
        return b'", "'.join(text.encode(errors="replace") for text in _keys_and_strings_in(row))


def _keys_and_strings_in(row: Any) -> list[str]:
    """Return every string of a row that is no JSON.

    `strings_in` would not do. It skips keys and tuples, and would never end on a transform's row that holds itself.
    """
    strings = []
    pending = [row]
    visited = set()
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            strings.append(value)
        elif isinstance(value, dict | list | tuple) and id(value) not in visited:
            visited.add(id(value))
            pending += value
            if isinstance(value, dict):
                pending += value.values()
    return strings
