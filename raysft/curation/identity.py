"""The hash that says when two records are the same, whatever format they came in."""

from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from raysft.formats.columns.chats import Cell, ChatColumns, Skeleton
from raysft.ragged import bounds_of, objects
from raysft.reading.decode import to_json
from raysft.types import Chat, Document, Record

_OF_LENGTH = "\U0010fffe"
_OF_JSON = "\U0010ffff"
"""What stands for a cell in a skeleton's outline."""


def record_hash(record: Record) -> bytes:
    """A hash of sixteen bytes over the texts, weights, tools and variables of a record."""
    if isinstance(record, Chat):
        # Texts are hashed as they are, since escaping them as JSON would cost more than the hash.
        contents = [message.content for message in record.messages]
        return xxh3_128_digest(_outline(record, list(map(len, contents))) + "".join(contents).encode())
    value = record.passages if isinstance(record, Document) else (record.prompt, record.completion, record.weights)
    return xxh3_128_digest(to_json((value, record.fields)) + (b"" if record.score is None else to_json(record.score)))


def _outline(chat: Chat, lengths: list[Any]) -> bytes:
    """All of a chat but the contents of its messages, which have these lengths."""
    layout = [
        (one.role, length, one.parent, one.weight, one.reasoning, one.tool_calls, one.extra, one.parts)
        for one, length in zip(chat.messages, lengths, strict=True)
    ]
    outline = to_json((layout, chat.tools, chat.only_last, chat.variables, chat.fields))
    if chat.answers:
        outline += to_json([tuple(answer) for answer in chat.answers])
    return outline


def chat_hashes(chats: ChatColumns) -> list[bytes]:
    """The fast twin of `record_hash`. Each skeleton's outline is written once, and its cells are filled in."""
    is_content = chats.cell_kinds == Cell.CONTENT
    contents = chats.cells[is_content].tolist()
    cells = np.empty_like(chats.cells)
    cells[is_content] = chats.cell_lengths[is_content]
    cells[~is_content] = objects(map(to_json, chats.cells[~is_content]))
    values = tuple(cells.tolist())
    encoded = list(map(str.encode, contents))
    outlines = objects(map(_blank_outline, chats.skeletons))[chats.skeleton_numbers]
    cell_bounds = pairwise(bounds_of(chats.cell_counts).tolist())
    message_bounds = pairwise(bounds_of(chats.message_counts).tolist())
    return [
        xxh3_128_digest(b"".join([outline % values[first_cell:last_cell], *encoded[first:last]]))
        for outline, (first_cell, last_cell), (first, last) in zip(outlines, cell_bounds, message_bounds, strict=True)
    ]


@lru_cache(maxsize=2000)
def _blank_outline(skeleton: Skeleton) -> bytes:
    """A format for the `%` of bytes. It takes the length of each content, and the JSON of each other cell."""
    chat = skeleton.chat([_OF_LENGTH if kind == Cell.CONTENT else _OF_JSON for kind in skeleton.cells.tolist()])
    outline = _outline(chat, [message.content for message in chat.messages]).replace(b"%", b"%%")
    return outline.replace(to_json(_OF_LENGTH), b"%d").replace(to_json(_OF_JSON), b"%b")
