"""Alpaca and the formats like it have a request and its answer under two keys, by any of their usual names.

The request is under `instruction`, `question`, `input` or the like. A `prompt` beside those is often the whole record
rendered, and so is not read.
"""

from raysft.formats.chat.chat_keys import chat_of
from raysft.formats.chat.prompts import ASKS, OTHER_ASKS
from raysft.formats.chat.tree import join_chains
from raysft.formats.columns.row import RowKeys
from raysft.formats.context import Context
from raysft.formats.records.completions import map_exchange, take_exchange
from raysft.formats.values import Row
from raysft.reading.spellings import ANSWERS
from raysft.types import Chat

_ANSWERS = frozenset(ANSWERS)
_OTHER_ASKS_BESIDE_TEXT = ("query", "problem")
"""Beside a `text`, only these of `OTHER_ASKS` count. A `user` there is more likely its author than a prompt."""


def is_alpaca(row: Row) -> bool:
    if _ANSWERS.isdisjoint(row):
        return False
    if "input" in row or any(key in row for key in ASKS):
        return True
    other_asks = _OTHER_ASKS_BESIDE_TEXT if "text" in row else OTHER_ASKS
    return any(isinstance(row.get(key), str) for key in other_asks)


def parse_alpaca(row: Row, context: Context) -> Chat:
    prompt, reply = take_exchange(row, context, use_prompt=False)
    return chat_of(join_chains(prompt, reply), row, context)


def map_alpaca(example: Row, context: Context) -> RowKeys | None:
    keys = map_exchange(example, use_prompt=False)
    if keys and keys.answer and isinstance(example[keys.answer], str):
        return keys
    return None
