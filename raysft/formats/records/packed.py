"""This splits a row of token ids that another tool has packed into a row for each of its sequences.

Each is then a record of its own, so that none attends to another. `formats/entries.py` does this before it parses, so
the keys here are still spelled as the file has them. A row's bounds are where each sequence begins, and then where the
last one ends.
"""

from itertools import accumulate, pairwise
from typing import Any

from raysft.errors import Reject
from raysft.formats.context import Context
from raysft.formats.values import Row, as_items, is_list
from raysft.reading.spellings import BOUNDARY_KEYS

_LENGTH_KEYS = ("seq_lengths", "seq_lens", "sequence_lengths")


def unpack_row(row: Row, context: Context) -> list[Row | Reject]:
    """Return a row for each sequence, or one Reject. A row that holds a single sequence is returned as it is."""
    file_keys = {context.keys.known(str(key)): key for key in row if not context.ledger.ignores(str(key))}
    if "input_ids" not in file_keys:
        return [row]
    try:
        ids = as_items("input_ids", row[file_keys["input_ids"]])
        for key in BOUNDARY_KEYS:
            if key not in file_keys:
                continue
            bounds = _bounds_by(key, row[file_keys[key]], ids)
            if len(bounds) > 2:
                return _split_at(bounds, row, file_keys, token_count=len(ids)) or [row]
    except Reject as refusal:
        return [Reject(refusal.reason, refusal.detail)]  # a new one has no traceback to keep the row alive
    return [row]


def _bounds_by(key: str, value: Any, ids: list[Any]) -> list[int]:
    """Return the bounds that a key gives. There are none unless it holds a list of whole numbers."""
    if not is_list(value):
        return []
    numbers = as_items(key, value)
    if not numbers or not all(type(number) is int for number in numbers):
        return []
    if key in _LENGTH_KEYS:
        bounds = [0, *accumulate(numbers)]
    elif key == "cu_seqlens":
        bounds = numbers
    else:
        bounds = _starts_by(key, numbers)
        if bounds[-1] != len(ids):
            bounds = [*bounds, len(ids)]
    _check_bounds(key, bounds, ids)
    return bounds


def _starts_by(key: str, numbers: list[int]) -> list[int]:
    if key == "seq_start_id":
        return numbers
    if key == "position_ids":  # a sequence begins where the positions start to count up again
        first_two = [min(numbers), min(numbers) + 1]
        return [0, *(index for index in range(1, len(numbers) - 1) if numbers[index : index + 2] == first_two)]
    # The other keys give each token the number of its sequence.
    starts = [index for index in range(1, len(numbers)) if numbers[index] > numbers[index - 1]]
    if key == "attention_mask":  # there the numbers begin at 1, and padding is 0
        starts = [index for index in starts if numbers[index] > 1]
    return [0, *starts]


def _check_bounds(key: str, bounds: list[int], ids: list[Any]) -> None:
    is_rising = all(before < after for before, after in pairwise(bounds))
    rest_is_padding = len(bounds) == 2 or all(token == ids[-1] for token in ids[bounds[-1] :])
    if bounds[0] != 0 or bounds[-1] > len(ids) or not is_rising or not rest_is_padding:
        raise Reject(
            "invalid_mask",
            f"its `{key}` does not give the boundaries of sequences that are packed into its {len(ids):,} `input_ids`. "
            f"Mend it. If it is about something else, give `ignore_keys: [{key}]`.",
        )


def _split_at(bounds: list[int], row: Row, file_keys: dict[str | None, str], *, token_count: int) -> list[Row | Reject]:
    """Return a row for each sequence that is not all padding. Each list with an entry per token is cut like the ids."""
    mask_key = file_keys.get("attention_mask")
    boundary_keys = {file_keys.get(key) for key in BOUNDARY_KEYS} - {mask_key}
    kept = {key: value for key, value in row.items() if key not in boundary_keys}
    lists = {key: as_items(key, value) for key, value in kept.items() if is_list(value)}
    token_lists = {key: values for key, values in lists.items() if len(values) == token_count}
    if mask_key in token_lists:  # it may have numbered the sequences, and now need only mark the padding
        token_lists[mask_key] = [1 if number else 0 for number in token_lists[mask_key]]
    sequences: list[Row | Reject] = []
    for start, end in pairwise(bounds):
        is_padding = mask_key in token_lists and not any(token_lists[mask_key][start:end])
        if not is_padding:
            sequences.append(kept | {key: values[start:end] for key, values in token_lists.items()})
    return sequences
