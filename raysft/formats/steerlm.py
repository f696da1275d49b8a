"""NeMo SteerLM: labels from a tree's attributes, its records, and its template."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from raysft.errors import Reject, Skip
from raysft.formats.context import Context
from raysft.formats.openassistant import Node, walk
from raysft.formats.turns import check_depth
from raysft.formats.values import Row, first_key, items, number, structure, text, wrong_type
from raysft.reading.keys import squeezed
from raysft.recipe.reading import SteerLMOptions
from raysft.types import Chat, Document, Passage, Span

_SPEAKERS = {"user": "User", "assistant": "Assistant"}
_TREE_ROLES = {"prompter": "user", "assistant": "assistant"}
_TYPES = {"texttovalue": "TEXT_TO_VALUE", "valuetotext": "VALUE_TO_TEXT", "none": "none", "": "none"}


@dataclass(slots=True, eq=False)
class Turn:
    speaker: str
    text: str
    label: str | None = None
    lang: str | None = None
    weight: float = 1.0


def nemo_records(row: Row, context: Context) -> tuple[Iterator[Row], set[str]]:
    """What `convert steerlm` writes for a tree, and the tree's languages. Nothing is filtered."""
    options = context.recipe.steerlm
    nodes, _ = walk(row, context, None)
    turns = _tree_turns(nodes, context)
    tree_id = row.get("message_tree_id", row.get("message_id"))
    if not isinstance(tree_id, str | int | None):
        raise wrong_type("message_tree_id", tree_id, "a string")
    shared = {
        "tree_id": tree_id,
        "system": options.system,
        "mask": options.mask_role or "User",
        "type": options.type or "TEXT_TO_VALUE",
    }
    records = ({"conversations": list(map(_as_nemo, path)), **shared} for path in _tree_paths(turns, nodes))
    return records, {turn.lang for turn in turns if turn and turn.lang}


def _as_nemo(turn: Turn) -> Row:
    keys = {"value": turn.text, "from": turn.speaker, "label": turn.label, "lang": turn.lang}
    return {key: value for key, value in keys.items() if value is not None}


def _tree_turns(nodes: list[Node], context: Context) -> list[Turn | None]:
    return [_labelled(node.turn, context) if node.turn else None for node in nodes]


def _tree_paths(turns: list[Turn | None], nodes: list[Node]) -> Iterator[list[Turn]]:
    return (path for path in _paths(turns, [node.parent for node in nodes]) if len(path) > 1)


def _paths(turns: list[Turn | None], parents: list[int]) -> Iterator[list[Turn]]:
    """Every root-to-leaf path of a tree that is laid out depth first."""
    above: list[int] = []
    for at, parent in enumerate(parents):
        while above and above[-1] != parent:
            above.pop()
        above.append(at)
        if parents[at + 1 : at + 2] != [at]:
            yield [turn for place in above if (turn := turns[place])]


def _labelled(message: Row, context: Context) -> Turn:
    given = squeezed(text(message, "role"))
    speaker = _SPEAKERS.get(context.mapped_roles.get(given) or _TREE_ROLES.get(given, ""))
    if speaker is None:
        raise Reject("unknown_role", f"the role {message['role']!r:.60} is neither prompter nor assistant.")
    labels, lang = structure("labels", message.get("labels")), text(message, "lang").partition("-")[0] or None
    parts = [*_scores(labels or {}, context.recipe.steerlm), *([f"lang:{lang}"] if lang else [])]
    label = None if labels is None and lang is None else ",".join(parts)
    return Turn(speaker, text(message, first_key(message, "text", "content")), label, lang)


def _scores(labels: Any, options: SteerLMOptions) -> Iterator[str]:
    if isinstance(labels, list) or (isinstance(labels, dict) and isinstance(labels.get("name"), list)):
        labels = {text(one, "name"): one for one in items("labels", labels) if isinstance(one, dict)}
    if not isinstance(labels, dict):
        raise wrong_type("labels", labels, "an object")
    labels = {name.lower(): value for name, value in labels.items()}
    for name in options.labels:
        value = labels.get(name.lower())
        value = value.get("value", value.get("Value", value.get("VALUE"))) if isinstance(value, dict) else value
        if value is not None:
            yield f"{name}:{round(number(name, number(name, value) * options.scale))}"


def tree_document(row: Row, context: Context) -> Document:
    options = context.recipe.steerlm
    nodes, left_out = walk(row, context, context.recipe.openassistant)
    paths = _tree_paths(_tree_turns(nodes, context), nodes)
    document = _document(paths, options.system, options.mask_role or "User", options.type or "TEXT_TO_VALUE", context)
    document.left_out = left_out or None
    return document


def is_nemo(row: Row) -> bool:
    return "mask" in row and "conversations" in row


def record_document(row: Row, context: Context) -> Document:
    """One of NeMo's own records, whose speakers may have any name."""
    options, turns = context.recipe.steerlm, []
    for given in items("conversations", row["conversations"]):
        if not isinstance(given, dict):
            raise wrong_type("conversations", given, "a list of objects with `from` and `value`")
        turn = context.keys.respelled(given)
        speaker, said = text(turn, first_key(turn, "from")), text(turn, first_key(turn, "value"))
        speaker = _SPEAKERS.get(context.plain_roles.get(speaker.strip().lower(), ""), speaker)
        turns.append(Turn(speaker, said, text(turn, "label") if "label" in turn else None))
    check_depth(len(turns), context)
    kind = options.type or _TYPES.get(squeezed(text(row, "type")))
    if kind is None:
        raise wrong_type("type", row["type"], "TEXT_TO_VALUE or VALUE_TO_TEXT")
    return _document(
        iter([turns]), text(row, "system"), options.mask_role or text(row, "mask") or "User", kind, context
    )


def chat_document(chat: Chat, context: Context) -> Document:
    """Any other chat, which has no labels."""
    options, first = context.recipe.steerlm, chat.messages[0]
    turns: list[Turn | None] = []
    for message in chat.messages:
        if message.tool_calls or (message.role not in _SPEAKERS and not (message is first and first.role == "system")):
            raise Skip(
                "unsupported_turn", "the steerlm template has no tool calls, and no roles but user and assistant."
            )
        earlier = chat.only_last and message is not chat.messages[-1]
        weight = 0.0 if earlier else 1.0 if message.weight is None else message.weight
        turns.append(
            Turn(_SPEAKERS[message.role], message.content, weight=weight) if message.role in _SPEAKERS else None
        )
    paths = _paths(turns, [message.parent for message in chat.messages])
    system = first.content if first.role == "system" else ""
    document = _document(paths, system, options.mask_role or "User", options.type or "none", context)
    document.left_out = chat.left_out
    return document


def _document(paths: Iterator[list[Turn]], system: str, mask: str, kind: str, context: Context) -> Document:
    masked = {role.strip().lower() for role in mask.split(",")}
    passages, prompt = [], ""
    done: set[Turn] = set()
    for path in paths:
        spans = [Span("<extra_id_0>System\n", markup=True), Span(f"{system}\n")]
        stop = 0.0
        for at, turn in enumerate(path):
            weight = 0.0 if turn.speaker.lower() in masked or turn in done else turn.weight
            own = _turn_spans(turn, kind, weight if at or kind == "TEXT_TO_VALUE" else 0.0)
            spans += Span("<extra_id_1>", stop, markup=True), *own
            stop = own[-1].weight
        if stop:
            spans.append(Span("<extra_id_1>", stop, markup=True))
        if any(span.weight for span in spans):
            passages.append(Passage(spans))
            prompt = f"{system}\n{path[0].text}"
        if context.recipe.shared_turns == "once":
            done.update(path)
    if not passages:
        lacks = "a label" if kind == "TEXT_TO_VALUE" else "a turn before it"
        raise Skip("no_reply", f"with {mask:.40} masked and the type {kind}, no turn of another role has {lacks}.")
    return Document(passages, prompt)


def _turn_spans(turn: Turn, kind: str, weight: float) -> list[Span]:
    """The trained span, if there is one, is the last."""
    speaker, marker = Span(f"{turn.speaker}\n"), Span("<extra_id_2>", markup=True)
    if kind == "TEXT_TO_VALUE":
        label = [] if turn.label is None else [marker, Span(f"{turn.label}\n", weight)]
        return [speaker, Span(f"{turn.text}\n"), *label]
    label = [] if turn.label is None or kind == "none" else [marker, Span(f"{turn.label}\n")]
    return [speaker, *label, Span(f"{turn.text}\n", weight)]
