"""The one check of what a row holds and its record lacks, for every format and after any mapping or transform.

A leftover is a long text, messages, an image or a link to another row, under a key that parsing did not read. It may
be something that the model needs, so it raises a doubt. A copy of what the record has already is no leftover.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

from raysft.accounting.table import LONG_TEXT
from raysft.errors import Reject
from raysft.formats.meanings import looks_like_link
from raysft.formats.values import strings_in, structure, values_within
from raysft.images.places import BASE64_PREFIXES, SUFFIXES
from raysft.reading.spellings import ROLES, squeezed, words
from raysft.types import Chat, Document, Record

Leftover = Literal["a long text", "messages", "an image", "a link to another row"]

# A rendered copy of a record, such as Alpaca's `text`, may add this many characters of its template to it.
_TEMPLATE_TEXT = 300
_TEMPLATE_TEXT_PER_PARAGRAPH = 60
_SHORTEST_COPY = 40
_MOST_WHOLE_SEARCHES = 200
_IMAGE_SUFFIX = re.compile(rf"\.(?i:{'|'.join(SUFFIXES)})")
_IMAGE = re.compile(rf"data:(?:image/[\w.+-]+)?;base64,|[^\n]{{1,300}}{_IMAGE_SUFFIX.pattern}(?:\?\S*)?$")
_SIGNS_OF_IMAGES_OR_MESSAGES = ("data:", *BASE64_PREFIXES, "role", "from")
_ONLY_NUMBERS = re.compile(r"[\s\d\[\]().,e+-]*")
_TEXT_KEYS = ("content", "value", "text", "parts")


def may_leave_something(text: str) -> bool:
    """Test a value quickly, as text or as JSON. It is true of each in which a text, messages or an image are left."""
    if len(text) >= LONG_TEXT and (" " in text or "\n" in text or "\\n" in text or not text.isascii()):
        return True
    if "." in text and _IMAGE_SUFFIX.search(text):
        return True
    if text.startswith(("[", "{")):  # on a long text, each of these is far quicker than one pattern for all
        return any(sign in text for sign in _SIGNS_OF_IMAGES_OR_MESSAGES)
    return text.startswith(_SIGNS_OF_IMAGES_OR_MESSAGES)


def leftover_under(key: str, level: str, values: list[Any], record: Record) -> Leftover | None:
    """Return what the values of an unread key hold that the record lacks, if anything."""
    if any(_is_link(key, value) for value in values):
        if level == "record":
            return "a link to another row"
        if level == "message" and not (isinstance(record, Chat) and _follows_links(record, key)):
            return "a link to another row"
    record_text = _RecordText(record) if isinstance(record, Chat | Document) else None
    for value in values:
        leftover = _leftover_in(value, record, record_text)
        if leftover:
            return leftover
    return None


def _leftover_in(value: Any, record: Record, record_text: "_RecordText | None") -> Leftover | None:
    if isinstance(value, str) and value.startswith(("[", "{")):  # a table's cell
        with suppress(Reject):
            value = structure("cell", value)
    strings = strings_in(value)
    if any(is_image(string) and _lacks_image(record, string) for string in strings):
        return "an image"
    if record_text is None:  # token ids cannot be compared with a text
        return None
    if any(record_text.missing_characters(text) for text in _texts_of_messages(value)):
        return "messages"
    missing = 0
    for string in filter(_is_prose, strings):
        missing += record_text.missing_characters(string)
        if missing >= LONG_TEXT:
            return "a long text"
    return None


def _is_link(key: str, value: Any) -> bool:
    if not looks_like_link(key):
        return False
    if len(words(key)) > 1:
        return True
    # Under a bare `parent`, a word is a category. An id has a digit and no space.
    return isinstance(value, str | int) and " " not in str(value) and any(map(str.isdigit, str(value)))


def _follows_links(chat: Chat, link_key: str) -> bool:
    """Return whether each message names, under this key, an id of the message that it follows in the chat."""
    for message in chat.messages:
        if message.parent < 0:
            continue
        parent = chat.messages[message.parent]
        if parent.role == "system":
            continue
        link = (message.unread or {}).get(link_key)
        parent_ids = [value for key, value in (parent.unread or {}).items() if key != link_key]
        if link is None or link not in parent_ids:
            return False
    return True


def is_image(value: Any) -> bool:
    """Return whether a value is an image's path, its URL or its data in base64."""
    return isinstance(value, str) and (value.startswith(BASE64_PREFIXES) or _IMAGE.match(value) is not None)


def _lacks_image(record: Record, image: str) -> bool:
    if not isinstance(record, Chat) or not record.images:
        return True
    record_images = record.images.values()
    if image.startswith(("data:", *BASE64_PREFIXES)):
        return not any(str(record_image).endswith(image[-LONG_TEXT:]) for record_image in record_images)
    paths = [path for path in record_images if isinstance(path, str) and not path.startswith("data:")]
    if "://" in image or not paths:  # most often this says where the record's own image came from
        return False
    file_name = image.rpartition("/")[2]
    return not any(path.endswith(file_name) for path in paths)


class _RecordText:
    """The texts of a record, to compare with those that its row has beside them. Each is gathered when first needed."""

    def __init__(self, record: Chat | Document) -> None:
        self._record = record

    def missing_characters(self, text: str) -> int:
        """Return how much a text says beyond the record. It is 0 for a part of the record, and for a copy of it."""
        if text in self._distinct_texts:
            return 0
        text = text.strip()
        if any(text in record_text for record_text in self._texts):
            return 0
        copied_paragraphs = _paragraphs_in(text, self._paragraphs)
        copied_length = sum(map(len, copied_paragraphs))
        missing = len(text) - copied_length
        least_copied = min(_SHORTEST_COPY, sum(map(len, self._paragraphs)))
        # A rendered copy of the record has its request. A passage that the record asks about has at most its answer.
        if copied_length >= least_copied and self._request_is_in(text):
            missing -= _TEMPLATE_TEXT + _TEMPLATE_TEXT_PER_PARAGRAPH * min(len(copied_paragraphs), len(self._texts))
        return max(missing, 0)

    def _request_is_in(self, text: str) -> bool:
        """Return whether a text has more than half of the record's first prompt."""
        if isinstance(self._record, Document):
            request = self._record.prompt
        else:
            request = next((message.content for message in self._record.messages if message.role == "user"), "")
        paragraphs = _paragraphs_of([request])
        return 2 * sum(map(len, _paragraphs_in(text, paragraphs))) > sum(map(len, paragraphs))

    @cached_property
    def _texts(self) -> list[str]:
        record = self._record
        if isinstance(record, Document):
            return [span.text for passage in record.passages for span in passage.spans]
        parts: list[Any] = [record.tools, record.variables, record.rendered]
        for message in record.messages:
            parts += [message.content, message.reasoning, message.tool_calls]
        return strings_in(parts)

    @cached_property
    def _distinct_texts(self) -> set[str]:
        return set(self._texts)

    @cached_property
    def _paragraphs(self) -> list[str]:
        return _paragraphs_of(self._texts)


def _paragraphs_of(texts: list[str]) -> list[str]:
    """Split texts at their empty lines, since a record's turn may have been joined there from several keys."""
    return [paragraph.strip() for text in texts for paragraph in text.split("\n\n")]


def _paragraphs_in(text: str, paragraphs: list[str]) -> list[str]:
    """Return those of the paragraphs that a text has."""
    # A copy has most of them in order, so each is first looked for after the last. Few need a search of all the text.
    present = []
    position = 0
    whole_searches = 0
    for paragraph in filter(None, paragraphs):
        start = text.find(paragraph, position)
        if start < 0:
            whole_searches += 1
            if whole_searches > _MOST_WHOLE_SEARCHES:
                break
            start = text.find(paragraph)
        if start >= 0:
            present.append(paragraph)
            position = start + len(paragraph)
    return present


def _is_prose(text: str) -> bool:
    """Return false for ids, URLs, ciphertext and rows of numbers."""
    if text.isascii() and " " not in text and "\n" not in text:
        return False
    return _ONLY_NUMBERS.fullmatch(text) is None


def _texts_of_messages(value: Any) -> Iterator[str]:
    """Yield the texts of each message within a value. A message is an object with a known role."""
    for message in values_within(value):
        if not isinstance(message, dict):
            continue
        role = message.get("role", message.get("from"))
        if not isinstance(role, str) or squeezed(role[:40]) not in ROLES:
            continue
        contents = [message.get(key) for key in _TEXT_KEYS]
        for part in values_within(contents):
            if isinstance(part, dict):
                yield from (part[key] for key in _TEXT_KEYS if isinstance(part.get(key), str))
        yield from (content for content in contents if isinstance(content, str))
