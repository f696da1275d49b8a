"""The formats that are about an image and have no list of messages: a caption, and the Cauldron's `texts`.

The row parser reads the image itself, as it does for any format.
"""

from raysft.formats.chat.chat_keys import chat_of
from raysft.formats.chat.images import names_an_image
from raysft.formats.context import Context
from raysft.formats.records.chats import chat_under
from raysft.formats.values import Row, holds_objects, is_exchange, take_text
from raysft.types import Chat, Message

_CAPTION_KEYS = ("caption", "text")


def is_cauldron(row: Row) -> bool:
    return holds_objects(row.get("texts")) and is_exchange(row["texts"][0])


def parse_cauldron(row: Row, context: Context) -> Chat:
    return chat_under("texts", row, context)


def is_caption(row: Row) -> bool:
    return any(row.get(key) for key in _CAPTION_KEYS) and names_an_image(row)


def parse_caption(row: Row, context: Context) -> Chat:
    """Return a chat in which the user shows the image and says nothing, and the caption is the answer."""
    ask = Message("user", "", -1)
    answer = Message("assistant", take_text(row, *_CAPTION_KEYS), 0)
    return chat_of([ask, answer], row, context)
