"""A record's images, in any provider's spelling, and their places in its text.

Parsing reads no image. It writes a mark, a short unique string, into the text where the image goes, and keeps the
image's reference (its path, URL, data URI or bytes) under that mark for a later step. A placeholder is what the data
itself writes in that place, such as `<image>`. A loose image stands beside the messages, under a key such as `images`.
"""

import re
from dataclasses import replace
from typing import Any

from raysft.errors import Reject
from raysft.formats.context import Context
from raysft.formats.values import Row, structure
from raysft.images.places import BASE64_PREFIXES, MARK, SUFFIXES, mark_of
from raysft.reading.spellings import IMAGE_KEYS, squeezed
from raysft.types import Chat, Message, Record

_Reference = str | bytes

_USUAL_PLACEHOLDER = "<image>"
_EMPTY_PART_MARK = mark_of(b"")
"""An image part that holds no image gets this mark, which is a placeholder for a loose image."""
_TEXT_PLACEHOLDER = r"(?:<image>|<\|image\|>|<IMG_CONTEXT>)"
_PLACEHOLDER = re.compile(rf"{_EMPTY_PART_MARK}|{_TEXT_PLACEHOLDER}\n?|\n{_TEXT_PLACEHOLDER}$")
_NUMBERED_PLACEHOLDER = re.compile(r"<\|?image[ _]?(\d{1,2})\|?>")
_INLINE_PATH = re.compile(rf"<img>[^<>\s]{{1,500}}\.(?:{'|'.join(SUFFIXES)})</img>", re.IGNORECASE)
"""Qwen-VL's data gives an image's path like this within a text."""
_GROUNDING_PLACEHOLDERS = ("<ref-object>", "<bbox>")
"""ms-swift fills these in from a record's `objects`."""

_BYTES_KEYS = ("bytes", "data", "base64", "binary", "b64json")
_WRAPPER_KEYS = ("imageurl", "image", "source", "inlinedata", "filedata", "s3location")
_LOCATION_KEYS = ("url", "uri", "fileuri", "path", "imagepath", "src", "content", "value")
_REFERENCE_KEYS = (*_BYTES_KEYS, *_WRAPPER_KEYS, *_LOCATION_KEYS)

_IMAGE_IN_ANSWER = "an assistant's turn has an image, and only text is trained. Remove such records or parts."


def is_image_part(kind: str, part: Row) -> bool:
    """Return whether a part is an image. `kind` is its squeezed type."""
    if kind not in ("inlinedata", "filedata"):
        return "image" in kind or kind == "computerscreenshot"
    # Gemini's parts for files say what they hold by a MIME type.
    file = next((value for value in part.values() if isinstance(value, dict)), part)
    return any(squeezed(str(key)) == "mimetype" and str(value).startswith("image/") for key, value in file.items())


def mark_image_part(part: Row, context: Context) -> str:
    """Return the mark that stands in the text for an image part."""
    reference = _find_reference(part)
    if reference is None and any(squeezed(str(key)) == "fileid" for key in part):
        raise Reject("missing_image", "an image is given by a provider's file id. Give its path, its URL or its bytes.")
    return _register(reference or b"", context)


def take_images(row: Row, context: Context) -> list[str]:
    """Take the images out of a record's or a message's own keys, and return their marks."""
    marks: list[str] = []
    keys = [key for key in row if key in IMAGE_KEYS and not context.ledger.ignores(key)]
    for key in keys:
        references = _references_under(key, row[key])
        if key in ("image", "images"):
            if not all(map(_may_be_an_image, references)):
                remedy = f"If it is no image, give `ignore_keys: [{key}]`."
                raise Reject("bad_image", f"its `{key}` holds no path, URL or bytes. {remedy}")
        elif marks or not references or not all(map(_is_surely_an_image, references)):
            # A key such as `file_name` counts only if it plainly holds images, and no key before it had any.
            continue
        del row[key]
        marks += [_register(reference, context) for reference in references if reference]
    return marks


def names_an_image(row: Row) -> bool:
    if row.get("image") or row.get("images"):
        return True
    return any(_is_surely_an_image(_find_reference(row[key])) for key in IMAGE_KEYS.intersection(row))


def _references_under(key: str, images: Any) -> list[_Reference | None]:
    """Return the references of one image or of a list, which a table holds as text."""
    if isinstance(images, str) and images.startswith(('["', "['", "[]")):
        images = structure(key, images)
    if not isinstance(images, list):
        images = [images]
    return [_find_reference(image) for image in images if image]


def _find_reference(image: Any, *, is_base64: bool = False) -> _Reference | None:
    """Return the reference within an image of any shape. Base64 text becomes a data URI."""
    if isinstance(image, dict):
        fields = {squeezed(str(key)): value for key, value in image.items() if value}
        for key in _REFERENCE_KEYS:
            if key in fields:
                reference = _find_reference(fields[key], is_base64=key in _BYTES_KEYS)
                if reference:
                    return reference
        return None
    if isinstance(image, str) and not image.startswith("data:") and (is_base64 or _looks_like_base64(image)):
        return f"data:;base64,{image}"
    if isinstance(image, str | bytes):
        return image
    return None


def _looks_like_base64(text: str) -> bool:
    return text.startswith(BASE64_PREFIXES) and "." not in text[-6:]


def _may_be_an_image(reference: _Reference | None) -> bool:
    """Return whether a reference may be to a picture. A container's image, such as `python:3.12`, is not."""
    if _is_surely_an_image(reference):
        return True
    return isinstance(reference, str) and not re.fullmatch(r"[\w./-]+:[\w.-]+", reference)


def _is_surely_an_image(reference: _Reference | None) -> bool:
    if not isinstance(reference, str):
        return reference is not None
    if reference.startswith("data:"):
        return True
    without_query = reference.partition("?")[0]
    return without_query.rpartition(".")[2].lower() in SUFFIXES


def _register(reference: _Reference, context: Context) -> str:
    """Add an image to those of the record in hand, and return its mark."""
    mark = mark_of(reference)
    context.images[mark] = reference
    return mark


def with_images(record: Record, loose: list[str], context: Context) -> Chat:
    """Return the chat with its images. `loose` has the marks of its loose images, which replace its placeholders."""
    if not isinstance(record, Chat):
        raise Reject(
            "unsupported_media", "it has an image, and is no chat. Give it `messages`, or a prompt and an answer."
        )
    messages = list(record.messages)
    if loose and _fill_numbered_placeholders(messages, loose):
        loose = []
    placeholders = _fill_placeholders(messages, loose, context)
    if placeholders not in (0, len(loose)):
        raise Reject(
            "missing_image",
            f"it has {placeholders} {_USUAL_PLACEHOLDER} in its text, and {len(loose)} beside it in `images`. "
            "Give one for each.",
        )
    if loose and not placeholders:
        _put_before_prompt(messages, loose)
    used_marks = {mark for message in messages for mark in MARK.findall(message.content)}
    images = {mark: reference for mark, reference in context.images.items() if mark in used_marks}
    return replace(record, messages=messages, images=images or None)


def _fill_numbered_placeholders(messages: list[Message], loose: list[str]) -> bool:
    """Put each image where a placeholder such as `<image1>` names it. Return whether the messages have any such."""
    prompts = {index: message for index, message in enumerate(messages) if message.role != "assistant"}
    numbers: set[int] = set()
    for message in prompts.values():
        numbers.update(map(int, _NUMBERED_PLACEHOLDER.findall(message.content)))
    if not numbers or any(_USUAL_PLACEHOLDER in message.content for message in prompts.values()):
        return False  # beside plain placeholders, the numbered ones are how the text speaks of the images

    first_number = 0 if 0 in numbers else 1
    if numbers != set(range(first_number, first_number + len(loose))):
        raise Reject(
            "missing_image",
            f"its text names {len(numbers)} images by number, up to {max(numbers)}, and it has {len(loose)} in "
            "`images`. Give one for each number.",
        )
    for index, message in prompts.items():
        text = _NUMBERED_PLACEHOLDER.sub(lambda match: loose[int(match[1]) - first_number], message.content)
        messages[index] = replace(message, content=text)
    return True


def _fill_placeholders(messages: list[Message], loose: list[str], context: Context) -> int:
    """Replace the placeholders along each path with the loose marks, in order. Return the most that a path has."""
    path_counts = [0] * len(messages)  # the placeholders from the root to the end of each message
    for index, message in enumerate(messages):
        if message.role == "assistant" and any(mark in context.images for mark in MARK.findall(message.content)):
            raise Reject("unsupported_media", _IMAGE_IN_ANSWER)
        earlier = path_counts[message.parent] if message.parent >= 0 else 0
        pieces = _split_at_placeholders(message, has_loose=bool(loose))
        count = len(pieces) - 1
        text = "".join(pieces)
        if not loose and count == len(MARK.findall(text)):
            # Each placeholder only repeats an image part of this message, so it is removed.
            path_counts[index] = earlier
        else:
            path_counts[index] = earlier + count
            text = pieces[0] + "".join(mark + piece for mark, piece in zip(loose[earlier:], pieces[1:], strict=False))
        messages[index] = replace(message, content=text)
    return max(path_counts)


def _split_at_placeholders(message: Message, *, has_loose: bool) -> list[str]:
    """Split a message's text. If each image has a part of its own, a placeholder in another message is only text."""
    if message.role != "assistant" and (has_loose or MARK.search(message.content)):
        return _PLACEHOLDER.split(message.content)
    return [message.content]


def _put_before_prompt(messages: list[Message], loose: list[str]) -> None:
    """Put images that have no placeholder at the start of the first user's turn."""
    if any(message.role == "assistant" and _USUAL_PLACEHOLDER in message.content for message in messages):
        raise Reject("unsupported_media", _IMAGE_IN_ANSWER)
    for message in messages:
        if message.role == "user":
            message.content = "".join(loose) + message.content
            return
    raise Reject("missing_field", "it has an image, and no user's turn to show it in. Give it a prompt.")


def has_lone_placeholder(text: str) -> bool:
    """Return whether a text has a placeholder whose image is lost. An `<image>` within a sentence is only a word."""
    if text.startswith(_USUAL_PLACEHOLDER) or text.endswith(_USUAL_PLACEHOLDER):
        return True
    if "<" not in text or MARK.search(text):
        return False
    if _INLINE_PATH.search(text):
        return True
    return _NUMBERED_PLACEHOLDER.search(text) is not None and "</image" not in text


def has_grounding_placeholder(chat: Chat) -> bool:
    return any(placeholder in message.content for message in chat.messages for placeholder in _GROUNDING_PLACEHOLDERS)
