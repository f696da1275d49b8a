"""Print a record as it was parsed. `inspect` does so when it has no model, or when the record gave no sample."""

import json
import re
from collections import Counter
from collections.abc import Mapping

from raysft.images.places import MARK
from raysft.inspecting.gutters import PLAIN_GUTTER, Gutter, tree_gutters
from raysft.inspecting.masks import Nesting, ShownText
from raysft.inspecting.terminal import Terminal
from raysft.types import Chat, Document, Image, Message, Record


def show_parsed(terminal: Terminal, record: Record) -> None:
    if isinstance(record, Chat):
        _show_chat(terminal, record)
    elif isinstance(record, Document):
        _show_document(terminal, record)
    else:
        terminal.text([ShownText(f"{record.prompt} "), ShownText(str(record.completion), weight=1)])
    if not isinstance(record, Chat) and record.score is not None:
        terminal.line(f"score {record.score:g}")
    if record.fields:
        terminal.line(", ".join(f"{name} {number:g}" for name, number in record.fields.items()))


def _show_document(terminal: Terminal, document: Document) -> None:
    for number, passage in enumerate(document.passages, 1):
        if len(document.passages) > 1:
            terminal.line(f"passage {number} of {len(document.passages)}")
        terminal.text(ShownText(span.text, span.weight) for span in passage.spans)


def _show_chat(terminal: Terminal, chat: Chat) -> None:
    if chat.tools:
        _show_labelled(terminal, "tools", [_json(chat.tools)], PLAIN_GUTTER)
    if chat.variables:
        _show_labelled(terminal, "template variables", [_json(chat.variables)], PLAIN_GUTTER)
    # An answer's start counts back from the end of the messages.
    score_of_message = {len(chat.messages) + answer.start: answer.score for answer in chat.answers or ()}
    gutters = tree_gutters(_nestings(chat))
    for index, (message, gutter) in enumerate(zip(chat.messages, gutters, strict=True)):
        label = _message_label(message, score_of_message.get(index))
        _show_labelled(terminal, label, _message_texts(message, chat.images or {}), gutter)


def _nestings(chat: Chat) -> list[Nesting]:
    child_counts = Counter(message.parent for message in chat.messages)
    last_child = {message.parent: index for index, message in enumerate(chat.messages)}
    nestings: list[Nesting] = []
    for index, message in enumerate(chat.messages):
        parent = message.parent
        if parent < 0:
            nestings.append(Nesting())
        else:
            nestings.append(
                nestings[parent].child(is_branch=child_counts[parent] > 1, is_last=last_child[parent] == index)
            )
    return nestings


def _message_label(message: Message, score: float | None) -> str:
    label = message.role
    if message.extra:
        label += f" {_json(message.extra)}"
    if message.weight is not None:
        label += f", weight {message.weight:g}"
    if score is not None:
        label += f", score {score:g}"
    return label


def _message_texts(message: Message, images: Mapping[str, Image]) -> list[str]:
    def describe_image(placeholder: re.Match[str]) -> str:
        image = images.get(placeholder[0])
        if image is None:
            return placeholder[0]
        return f"(image {image.name[:8]}, {image.width}×{image.height})"

    texts = []
    if message.reasoning:
        texts.append(f"(reasoning) {message.reasoning}")
    texts.append(MARK.sub(describe_image, message.content))
    for call in message.tool_calls or ():
        texts.append(f"(call) {_json(call['function'])}")
    return texts


def _show_labelled(terminal: Terminal, label: str, texts: list[str], gutter: Gutter) -> None:
    terminal.line(f"{gutter.first_line}{label}:", "cyan")
    indent = gutter.other_lines + "  "
    for text in texts:
        terminal.text([ShownText(text)], Gutter(indent, indent))


def _json(data: object) -> str:
    return json.dumps(data, ensure_ascii=False)
