"""NVIDIA NeMo's SteerLM trains on turns that each carry a label, such as `quality:4,toxicity:0,lang:en`.

`parse_labelled` reads a row of any format for the `steerlm` chat template. Labels come from the ratings in an
OpenAssistant tree, or from one of NeMo's own records. `nemo_records` writes such records, for `raysft convert steerlm`.
A record's `mask` names the speakers who are not trained. Its `type` says whether a label comes after or before a text.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from raysft.errors import Reject, Skip
from raysft.formats.chat.tree import check_depth
from raysft.formats.chat.weights import take_weight
from raysft.formats.context import Context
from raysft.formats.records.openassistant import TREE_KEYS, TreeNode, parse_tree, take_tree, walk_tree
from raysft.formats.values import Row, as_items, first_key, number, structure, take_text, text, wrong_type
from raysft.reading.spellings import squeezed
from raysft.recipe.steerlm import SPEAKERS, SteerLMOptions
from raysft.types import Chat, Message, Record, leaf_paths

_TREE_ROLES = {"prompter": "user", "assistant": "assistant"}
_TYPES = {"texttovalue": "TEXT_TO_VALUE", "valuetotext": "VALUE_TO_TEXT", "none": "none", "": "none"}


@dataclass(slots=True)
class _Turn:
    speaker: str
    text: str
    label: str | None = None
    lang: str | None = None


def parse_labelled(row: Row, parse: Callable[[Row, Context], Record], context: Context) -> Record:
    """Return a record as the `steerlm` template takes it. `parse` is the parser of the row's format.

    Each turn has its `speaker` and any `label` in `extra`. Its role is `user` if that speaker is masked.
    """
    options = context.recipe.steerlm
    mask = "User"
    if parse is parse_tree:
        chat = _parse_labelled_tree(row, context)
        label_type = "TEXT_TO_VALUE"
    elif "mask" in row and "conversations" in row:
        chat = _parse_nemo_record(row, context)
        mask = take_text(row, "mask") or mask
        label_type = options.type or _type_of(row)
        row.pop("type", None)
    else:
        record = parse(row, context)
        if not isinstance(record, Chat):
            return record
        chat = record
        label_type = "none"
    return _apply_mask(chat, context, mask=options.mask_role or mask, label_type=options.type or label_type)


def _type_of(row: Row) -> str:
    label_type = _TYPES.get(squeezed(text(row, "type")))
    if label_type is None:
        raise wrong_type("type", row["type"], "TEXT_TO_VALUE or VALUE_TO_TEXT")
    return label_type


def _apply_mask(chat: Chat, context: Context, *, mask: str, label_type: str) -> Chat:
    """Give the masked speakers the role `user`, and all others `assistant`. Raise Skip if that trains nothing."""
    masked_speakers = {speaker.strip().lower() for speaker in mask.split(",")}
    turns = [message for message in chat.messages if message.role in SPEAKERS]
    for turn in turns:
        turn.extra = {"speaker": SPEAKERS[turn.role], **(turn.extra or {})}
        turn.role = "user" if turn.extra["speaker"].lower() in masked_speakers else "assistant"

    if label_type == "TEXT_TO_VALUE":
        trainable_turns = [turn for turn in turns if "label" in (turn.extra or ())]
        needed = "a label"
    else:
        trainable_turns = turns[1:]
        needed = "a turn before it"
    are_all_masked = all(turn.role == "user" for turn in trainable_turns)
    if not turns or (are_all_masked and context.recipe.train_on != "all"):
        detail = f"with {mask:.40} masked and the type {label_type}, no turn of another role has {needed}."
        raise Skip("no_reply", detail)

    system = chat.messages[0].content if chat.messages[0].role == "system" else ""
    return replace(chat, variables={"type": label_type}, prompt=f"{system}\n{turns[0].content}")


def _parse_labelled_tree(row: Row, context: Context) -> Chat:
    nodes, left_out = take_tree(row, context)
    turns = _turns_of(nodes, context)
    messages = [Message("system", context.recipe.steerlm.system, -1)]
    message_of_node = {-1: 0}  # the tree's root follows the system prompt
    for index, (node, turn) in enumerate(zip(nodes, turns, strict=True)):
        if turn is None:
            continue
        message_of_node[index] = len(messages)
        message = _as_message(turn, parent=message_of_node[node.parent])
        rest = {key: value for key, value in (node.turn or {}).items() if key not in TREE_KEYS and key != "labels"}
        take_text(rest, "text", "content")  # the turn has it already
        message.weight = take_weight(rest, context)
        context.ledger.unread("message", rest)
        messages.append(message)
    if len(messages) < 3:
        raise Skip("no_reply", "the tree's first message has no reply.")
    return Chat(messages, left_out=left_out or None)


def _parse_nemo_record(row: Row, context: Context) -> Chat:
    """Parse one of NeMo's own records, whose speakers may have any name."""
    messages = [Message("system", take_text(row, "system"), -1)]
    for file_turn in as_items("conversations", row.pop("conversations")):
        if not isinstance(file_turn, dict):
            raise wrong_type("conversations", file_turn, "a list of objects with `from` and `value`")
        rest = dict(context.keys.respelled(file_turn))
        speaker = take_text(rest, first_key(rest, "from"))
        role = context.plain_roles.get(speaker.strip().lower(), "")
        turn = _Turn(SPEAKERS.get(role, speaker), take_text(rest, first_key(rest, "value")))
        if "label" in rest:
            turn.label = take_text(rest, "label")
        message = _as_message(turn, parent=len(messages) - 1)
        message.weight = take_weight(rest, context)
        context.ledger.unread("message", rest)
        messages.append(message)
    check_depth(len(messages) - 1, context)
    return Chat(messages)


def _as_message(turn: _Turn, *, parent: int) -> Message:
    """Return a turn as a message. `_apply_mask` gives it its true role."""
    extra = {"speaker": turn.speaker}
    if turn.label is not None:
        extra["label"] = turn.label
    return Message("user", turn.text, parent, extra=extra, needs_prompt=turn.label is None)


def _turns_of(nodes: list[TreeNode], context: Context) -> list[_Turn | None]:
    """Return the turn of each node of a tree, or None for a reply that has no text or no role."""
    return [_labelled_turn(node.turn, context) if node.turn else None for node in nodes]


def _labelled_turn(message: Row, context: Context) -> _Turn:
    role = squeezed(text(message, "role"))
    speaker = SPEAKERS.get(context.mapped_roles.get(role) or _TREE_ROLES.get(role, ""))
    if speaker is None:
        raise Reject("unknown_role", f"the role {message['role']!r:.60} is neither prompter nor assistant.")
    ratings = structure("labels", message.get("labels"))
    lang = text(message, "lang").partition("-")[0] or None
    label = None
    if ratings is not None or lang:
        attributes = _scaled_ratings(ratings or {}, context.recipe.steerlm)
        if lang:
            attributes.append(f"lang:{lang}")
        label = ",".join(attributes)
    return _Turn(speaker, text(message, first_key(message, "text", "content")), label, lang)


def _scaled_ratings(ratings: Any, options: SteerLMOptions) -> list[str]:
    """Return the ratings that the recipe asks for, each like `quality:4`, from a message's `labels`."""
    is_saved_as_columns = isinstance(ratings, dict) and isinstance(ratings.get("name"), list)
    if isinstance(ratings, list) or is_saved_as_columns:
        ratings = {text(rating, "name"): rating for rating in as_items("labels", ratings) if isinstance(rating, dict)}
    if not isinstance(ratings, dict):
        raise wrong_type("labels", ratings, "an object")
    ratings = {name.lower(): rating for name, rating in ratings.items()}
    attributes = []
    for name in options.labels:
        rating = ratings.get(name.lower())
        if isinstance(rating, dict):
            rating = rating.get("value", rating.get("Value", rating.get("VALUE")))
        if rating is not None:
            scaled = number(name, number(name, rating) * options.scale)  # scaling may overflow
            attributes.append(f"{name}:{round(scaled)}")
    return attributes


def nemo_records(row: Row, context: Context) -> tuple[Iterator[Row], set[str]]:
    """Return a record in NeMo's format for each path through a tree, and the tree's languages. Nothing is filtered."""
    options = context.recipe.steerlm
    nodes, _ = walk_tree(row, context, None)
    turns = _turns_of(nodes, context)
    tree_id = row.get("message_tree_id", row.get("message_id"))
    if not isinstance(tree_id, str | int | None):
        raise wrong_type("message_tree_id", tree_id, "a string")
    shared_keys = {
        "tree_id": tree_id,
        "system": options.system,
        "mask": options.mask_role or "User",
        "type": options.type or "TEXT_TO_VALUE",
    }
    records = ({"conversations": list(map(_as_nemo_turn, path)), **shared_keys} for path in _paths(turns, nodes))
    languages = {turn.lang for turn in turns if turn and turn.lang}
    return records, languages


def _paths(turns: list[_Turn | None], nodes: list[TreeNode]) -> Iterator[list[_Turn]]:
    """Yield each path from the root to a leaf that has two turns or more."""
    for indices in leaf_paths(nodes):
        path = list(filter(None, [turns[index] for index in indices]))
        if len(path) > 1:
            yield path


def _as_nemo_turn(turn: _Turn) -> Row:
    keys = {"value": turn.text, "from": turn.speaker, "label": turn.label, "lang": turn.lang}
    return {key: value for key, value in keys.items() if value is not None}
