"""This module turns a record into the rows that `raysft convert messages` writes.

A chat becomes OpenAI messages, with weights that train just what the record would. Text and token ids stay text and
ids. Tools and arguments are encoded as JSON at once, to keep the digits of the file that they came from, and
`finish_row` puts that JSON in the form that the output file needs.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

import orjson
import pyarrow as pa

from raysft.errors import Reject
from raysft.formats.values import number
from raysft.images.places import MARK, data_uri
from raysft.objectives import OBJECTIVES
from raysft.reading.encode import as_written
from raysft.reading.spellings import SCORE_KEYS
from raysft.recipe.schema import Recipe
from raysft.rendering.outcome import Outcome
from raysft.samples.flatten import flatten
from raysft.samples.scored.groups import Group, groups_of
from raysft.types import Chat, Document, Image, Message, PartWeights, Passage, Record, leaf_paths

MessageRow = dict[str, Any]

_TEXT = pa.string()
_NUMBER = pa.float64()
_IDS = pa.list_(pa.int64())
_JSON = pa.json_()
"""No one schema fits all arguments or tools. `datasets` reads a column of this type back as objects."""
_TOOL_CALL = pa.struct({"id": _TEXT, "type": _TEXT, "function": pa.struct({"name": _TEXT, "arguments": _JSON})})
_TRAIN_DETAIL = pa.struct({"begin_offset": pa.int64(), "end_offset": pa.int64(), "weight": _NUMBER})
_MESSAGE = pa.struct(
    {
        "role": _TEXT,
        "content": _TEXT,
        "reasoning_content": _TEXT,
        "name": _TEXT,
        "tool_call_id": _TEXT,
        "tool_calls": pa.list_(_TOOL_CALL),
        "weight": _NUMBER,
        "train_detail": pa.list_(_TRAIN_DETAIL),
    }
)
_COLUMNS = {
    "messages": pa.list_(_MESSAGE),
    "completions": pa.list_(pa.struct({"completion": pa.list_(_MESSAGE), "score": _NUMBER, "label": pa.bool_()})),
    "segments": pa.list_(pa.struct({"text": _TEXT, "label": pa.bool_()})),
    **dict.fromkeys(SCORE_KEYS, _NUMBER),
    "input_ids": _IDS,
    "loss_mask": pa.list_(_NUMBER),
    "tools": _JSON,
    "chat_template_kwargs": _JSON,
    "text": _TEXT,
    "prompt": _TEXT,
    "completion": _TEXT,
    "prompt_ids": _IDS,
    "completion_ids": _IDS,
    "label": pa.bool_(),
    "source": _TEXT,
    "line": pa.int64(),
}


class _EncodedJson(bytes):
    """A value of a row that is already encoded as JSON."""


def parquet_schema(keys: set[str]) -> pa.Schema:
    """Return the schema for rows that have these keys between them."""
    return pa.schema({key: column_type for key, column_type in _COLUMNS.items() if key in keys})


def as_rows(record: Record, recipe: Recipe) -> Iterator[MessageRow]:
    """Yield a row for each branch or group of a chat, for each passage of a document, or for a record of ids."""
    if isinstance(record, Chat):
        yield from _chat_rows(record, recipe)
    elif isinstance(record, Document):
        for passage in record.passages:
            yield _passage_row(passage) | _scores_in(record.fields or {})
    elif record.weights:
        loss_mask = [0.0] * len(record.prompt) + list(map(float, record.weights))
        yield {"input_ids": record.prompt + record.completion, "loss_mask": loss_mask}
    else:
        yield {"prompt_ids": record.prompt, "completion_ids": record.completion}


def _chat_rows(chat: Chat, recipe: Recipe) -> Iterator[MessageRow]:
    common_keys: MessageRow = {}
    if chat.tools:
        common_keys["tools"] = _EncodedJson(as_written(chat.tools))
    if chat.variables:
        common_keys["chat_template_kwargs"] = _EncodedJson(as_written(chat.variables))
    common_keys |= _scores_in(chat.unread or {})

    if chat.answers:
        for group in groups_of(chat, recipe.objective):
            yield _group_row(group, recipe) | common_keys
        return

    has_one_branch = all(message.parent == index - 1 for index, message in enumerate(chat.messages))
    branches = flatten(chat, recipe, Outcome(), whole=has_one_branch)
    for branch in branches:
        weighted = zip(branch.messages, branch.weights, strict=True)
        yield {"messages": [_openai_message(message, weight, chat) for message, weight in weighted], **common_keys}
    if not branches:  # a chat that trains nothing is still written
        for path in leaf_paths(chat.messages):
            yield {"messages": [_openai_message(chat.messages[index], 0.0, chat) for index in path], **common_keys}


def _scores_in(keys: dict[str, Any]) -> dict[str, float]:
    """Return the scores among a record's other keys. They tell whoever reads the rows how good its answers are."""
    scores = {}
    for key in keys.keys() & SCORE_KEYS:
        with suppress(Reject):
            scores[key] = number(key, keys[key])
    return dict(sorted(scores.items()))


def _group_row(group: Group, recipe: Recipe) -> MessageRow:
    """Return the row for a context and its scored answers.

    A reader would take an assistant's message at the end of the context for a copy of an answer. So such messages are
    moved to the start of each answer.
    """
    chat = group.chat
    context = [chat.messages[index] for index in group.history]
    ends = [end for end, message in enumerate(context, 1) if message.role != "assistant"]
    context_length = max(ends, default=len(context))

    completions = []
    for answer, answer_chat in zip(group.answers, group.chats(group.history), strict=True):
        messages = []
        for message in answer_chat.messages[context_length:]:
            weight = 1 if message.weight is None else message.weight
            messages.append(_openai_message(message, weight, chat))
        if OBJECTIVES[recipe.objective].has_labels:
            completions.append({"completion": messages, "label": bool(answer.score)})
        else:
            completions.append({"completion": messages, "score": answer.score})
    context_messages = [_openai_message(message, 1, chat) for message in context[:context_length]]
    return {"messages": context_messages, "completions": completions}


def _passage_row(passage: Passage) -> MessageRow:
    """Return the simplest row that says which of the text is trained."""
    spans = [span for span in passage.spans if span.text]
    segments: list[dict[str, Any]] = []
    for is_trained, neighbours in groupby(spans, lambda span: span.weight > 0):
        segments.append({"text": "".join(span.text for span in neighbours), "label": is_trained})
    labels = [segment["label"] for segment in segments]
    if labels == [True]:
        return {"text": segments[0]["text"]}
    if labels == [False, True]:
        return {"prompt": segments[0]["text"], "completion": segments[1]["text"]}
    return {"segments": segments}


def _openai_message(message: Message, weight: float, chat: Chat) -> dict[str, Any]:
    content = _content(message.content, chat.images)
    fields: dict[str, Any] = {"role": message.role, "content": content, **(message.extra or {})}
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
    if message.tool_calls:
        fields["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
    if message.parts:
        fields["train_detail"] = _train_detail(message.parts, len(message.content))
    if message.role == "assistant" and weight != 1:
        fields["weight"] = weight or 0  # 0.0 is written as 0, as OpenAI has it
    return fields


def _content(text: str, images: dict[str, Any] | None) -> str | list[dict[str, Any]]:
    """Return the text, or a list of parts if it has images. Images are embedded, so that the file stands alone."""
    if not (images and MARK.search(text)):
        return text
    parts: list[dict[str, Any]] = []
    for piece in MARK.split(text):
        if piece in images:
            parts.append({"type": "image_url", "image_url": {"url": _image_uri(images[piece])}})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts


def _image_uri(image: Image) -> str:
    assert image.data is not None
    extension = image.name.rpartition(".")[2]
    return data_uri(image.data, "image/" + extension.replace("jpg", "jpeg"))


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """The arguments are written as an object, as templates take them, and not as a string."""
    function = call["function"]
    arguments = _EncodedJson(as_written(function.get("arguments")))
    return call | {"function": function | {"arguments": arguments}}


def _train_detail(parts: PartWeights, content_length: int) -> list[dict[str, Any]]:
    """Return the weight of each piece of a message that is trained in part. `end_offset` is its last character."""
    details = []
    start = content_length - sum(length for length, _ in parts.text)
    for length, weight in parts.text:
        if length > 0:
            details.append({"begin_offset": start, "end_offset": start + length - 1, "weight": weight})
        start += length
    return details


def has_images(row: MessageRow) -> bool:
    messages = list(row.get("messages", ()))
    for answer in row.get("completions", ()):
        messages += answer["completion"]
    return any(isinstance(message["content"], list) for message in messages)


def finish_row(row: MessageRow, *, for_parquet: bool) -> MessageRow:
    """Return the row ready to be written. Its encoded JSON becomes text for Parquet, and is inlined for JSON Lines."""
    finished: MessageRow = _replace_encoded_json(row, bytes.decode if for_parquet else orjson.Fragment)
    return finished


def _replace_encoded_json(value: Any, convert: Callable[[bytes], Any]) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], dict):  # a long list of ids is not walked
        return [_replace_encoded_json(element, convert) for element in value]
    if isinstance(value, dict):
        return {key: _replace_encoded_json(inner, convert) for key, inner in value.items()}
    if isinstance(value, _EncodedJson):
        return convert(bytes(value))
    return value
