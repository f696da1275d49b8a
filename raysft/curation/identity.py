"""The hash that says when two records are exact duplicates, whatever format they came in.

A chat is hashed as its outline followed by the contents of its messages. The outline is JSON of everything else, with
each content's length in its place.
"""

from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from raysft.formats.columns.chats import Cell, ChatColumns, Skeleton
from raysft.ragged import bounds_of, objects
from raysft.reading.decode import to_json
from raysft.types import Chat, Document, Record

_LENGTH_PLACEHOLDER = "\U0010fffe"
_JSON_PLACEHOLDER = "\U0010ffff"


def record_hash(record: Record) -> bytes:
    """Return a hash of sixteen bytes over the texts, weights, tools and variables of a record."""
    if isinstance(record, Chat):
        # Contents are hashed as they are, since escaping them as JSON would cost more than the hash.
        contents = [message.content for message in record.messages]
        return xxh3_128_digest(_outline(record, list(map(len, contents))) + "".join(contents).encode())
    if isinstance(record, Document):
        data = to_json((record.passages, record.fields))
    else:
        data = to_json(((record.prompt, record.completion, record.weights), record.fields))
    if record.score is not None:
        data += to_json(record.score)
    return xxh3_128_digest(data)


def _outline(chat: Chat, content_lengths: list[Any]) -> bytes:
    messages = [
        (
            message.role,
            length,
            message.parent,
            message.weight,
            message.reasoning,
            message.tool_calls,
            message.extra,
            message.parts,
        )
        for message, length in zip(chat.messages, content_lengths, strict=True)
    ]
    outline = to_json((messages, chat.tools, chat.only_last, chat.variables, chat.fields))
    if chat.answers:
        outline += to_json([tuple(answer) for answer in chat.answers])
    return outline


def chat_hashes(chats: ChatColumns) -> list[bytes]:
    """Return the `record_hash` of each chat. This fast path writes each skeleton's outline once, and fills it in."""
    is_content = chats.cell_kinds == Cell.CONTENT
    contents = list(map(str.encode, chats.cells[is_content].tolist()))
    cells = np.empty_like(chats.cells)
    cells[is_content] = chats.cell_lengths[is_content]
    cells[~is_content] = objects(map(to_json, chats.cells[~is_content]))
    arguments = tuple(cells.tolist())

    templates = objects(map(_outline_template, chats.skeletons))[chats.skeleton_numbers]
    cell_bounds = pairwise(bounds_of(chats.cell_counts).tolist())
    message_bounds = pairwise(bounds_of(chats.message_counts).tolist())
    return [
        xxh3_128_digest(b"".join([template % arguments[first_cell:end_cell], *contents[first_message:end_message]]))
        for template, (first_cell, end_cell), (first_message, end_message) in zip(
            templates, cell_bounds, message_bounds, strict=True
        )
    ]


@lru_cache(maxsize=2000)
def _outline_template(skeleton: Skeleton) -> bytes:
    """Return an outline for the `%` operator. It takes the length of each content, and the JSON of each other cell."""
    kinds = skeleton.cells.tolist()
    chat = skeleton.chat([_LENGTH_PLACEHOLDER if kind == Cell.CONTENT else _JSON_PLACEHOLDER for kind in kinds])
    outline = _outline(chat, [message.content for message in chat.messages]).replace(b"%", b"%%")
    return outline.replace(to_json(_LENGTH_PLACEHOLDER), b"%d").replace(to_json(_JSON_PLACEHOLDER), b"%b")
