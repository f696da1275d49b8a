"""OpenAssistant trees: a `prompt` with nested `replies`, or that root message alone."""

from dataclasses import dataclass
from typing import Any

from raysft.errors import Reject, Skip
from raysft.formats.chat.chat_keys import chat_of
from raysft.formats.chat.message import messages_of
from raysft.formats.chat.parts import MEDIA_KEYS
from raysft.formats.chat.turns import check_depth, check_paths
from raysft.formats.chat.weights import MASK_KEYS
from raysft.formats.context import Context
from raysft.formats.values import Row, first_key, flag, items, maybe_flag, number, structure, wrong_type
from raysft.objectives import OBJECTIVES
from raysft.reading.spellings import IMAGE_KEYS, SYSTEM_KEYS, VARIABLE_KEYS
from raysft.recipe.reading import OpenAssistantOptions
from raysft.types import Answer, Chat, Message, Omission

_TURN_BYTES = 32
"""What a turn costs beside its text, so that a tree of empty turns has a size too."""
TREE_KEYS = frozenset(
    ["replies", "role", "message_id", "parent_id", "message_tree_id", "where", "lang", "rank", "deleted"]
)
"""The keys of a message that build the tree, or that its filters read."""
_OF_THE_CHAT = frozenset(
    [*SYSTEM_KEYS, *VARIABLE_KEYS, "tools", "available_tools", "functions", "only_last", "chat_template_kwargs"]
)
_BEYOND_TEXT = (
    MEDIA_KEYS
    | IMAGE_KEYS
    | MASK_KEYS
    | {
        *("content", "name", "tool_call_id", "tools", "tool_responses", "train_detail", "training_detail"),
        *("reasoning", "reasoning_content", "thinking", "tool_calls", "function_call"),
    }
)


@dataclass(slots=True)
class Node:
    turn: Row | None
    """None for a reply without text or role, which ends its path at its parent."""
    parent: int


def is_tree(row: Row) -> bool:
    if "prompt" in row:
        prompt = row["prompt"]
        answered = "completion" in row or "response" in row or "output" in row
        return "completion" not in row and ("message_tree_id" in row or (isinstance(prompt, dict) and not answered))
    return "replies" in row or ("message_id" in row and "role" in row)


def parse_tree(row: Row, context: Context) -> Chat:
    nodes, left_out = take_tree(row, context)
    messages: list[Message] = []
    places = {-1: -1}
    for at, node in enumerate(nodes):
        if node.turn is not None:
            places[at] = len(messages)
            messages.append(_message(node.turn, context))
            messages[-1].parent = places[node.parent]
    answers = (
        _ranked([node.turn for node in nodes if node.turn], messages, left_out)
        if OBJECTIVES[context.recipe.objective].compares
        else None
    )
    chat = chat_of(messages, row, context)
    chat.answers = answers
    chat.left_out = [*(chat.left_out or []), *left_out] or None
    return chat


def _ranked(turns: list[Row], messages: list[Message], left_out: list[Omission]) -> list[Answer]:
    """The assistant's messages that have a rank. The others are added to `left_out`."""
    answers = []
    for at, (turn, message) in enumerate(zip(turns, messages, strict=True)):
        if message.role != "assistant":
            continue
        if turn.get("rank", "") == "" or message.parent < 0:
            left_out.append(
                Omission("no_score", f"{_named(turn)} has no rank among other answers, so it is not trained.")
            )
        else:
            answers.append(Answer(at - len(messages), 1, 0.0 - number("rank", turn["rank"])))
    if not answers:
        raise Skip("no_score", "none of its answers has a `rank`. --objective sft trains such trees.")
    return answers


def take_tree(row: Row, context: Context) -> tuple[list[Node], list[Omission]]:
    """Walk a record's tree under the recipe's filters, and take it out of the row."""
    nodes, left_out = walk(row, context, context.recipe.openassistant)
    if "role" in row:  # the row is the first message, but for its keys that bear on the whole chat
        nodes[0].turn = {key: row.pop(key) for key in list(row) if key not in _OF_THE_CHAT}
    for key in ("prompt", "message_tree_id"):
        row.pop(key, None)
    return nodes, left_out


def _message(turn: Row, context: Context) -> Message:
    role, rest = context.role(turn["role"]), {key: value for key, value in turn.items() if key not in TREE_KEYS}
    if type(rest.get("text")) is str and role != "function_call" and _BEYOND_TEXT.isdisjoint(rest):
        said = rest.pop("text")
        return Message(role, said, -1, unread=context.ledger.unread("message", rest))
    message, *more = messages_of(rest, role, context)
    if more:
        raise Reject("unknown_part", "a message of a tree holds tool results. Make each a reply with the role `tool`.")
    return message


def walk(row: Row, context: Context, filters: OpenAssistantOptions | None) -> tuple[list[Node], list[Omission]]:
    """The messages depth first, with replies in file order, and the turns that the filters left out."""
    if row.get("parent_id") and "replies" not in row and "prompt" not in row:
        raise Reject("orphan", "it is a row of a flat table among trees. Save such rows to a file of their own.")
    root = _turn(row if "role" in row else structure("prompt", row[first_key(row, "prompt")]), "prompt", context)
    if not _is_whole(root):
        raise Reject("missing_field", "the tree's first message needs `text` and `role`.")
    nodes: list[Node] = []
    left_out: list[Omission] = []
    paths = written_out = 0
    # A message, its parent, its depth, the size of the path above it, and why it is left out.
    pending: list[tuple[Row, int, int, int, tuple[str, str] | None]] = [(root, -1, 1, 0, _cause(root, False, filters))]
    while pending:
        turn, parent, depth, size, cause = pending.pop()
        check_depth(depth, context)
        replies = [_turn(reply, "replies", context) for reply in items("replies", turn.get("replies"))]
        if cause is None:
            whole = _is_whole(turn)
            nodes.append(Node(turn if whole else None, parent))
            cause = None if whole else ("incomplete_turn", "it has no `text` or no `role`")
        elif parent < 0:
            raise Skip(cause[0], f"the tree's first message is left out: {cause[1]}.")
        if cause:
            left_out.append(Omission(cause[0], f"{_named(turn)} is left out: {cause[1]}."))
            below = (cause[0], "it follows one that is left out")
            pending += [(reply, parent, depth + 1, size, below) for reply in reversed(replies)]
        else:
            said = turn.get("text", turn.get("content"))
            size += _TURN_BYTES + (len(said) if isinstance(said, str) else 0)
            causes = _causes(replies, filters)
            if filters:
                causes = [why or _spam(reply, context) for reply, why in zip(replies, causes, strict=True)]
            pending += [
                (reply, len(nodes) - 1, depth + 1, size, why) for reply, why in zip(replies, causes, strict=True)
            ][::-1]
        if not replies:
            paths, written_out = paths + 1, written_out + size
            check_paths(paths, written_out, context)
    return nodes, left_out


def _turn(given: Any, key: str, context: Context) -> Row:
    if given is None:
        return {}
    if not isinstance(given, dict):
        raise wrong_type(key, given, "a message with `text` and `role`")
    return context.keys.respelled(given)


def _is_whole(turn: Row) -> bool:
    return "role" in turn and ("text" in turn or "content" in turn or "tool_calls" in turn)


def _named(turn: Row) -> str:
    key, said = turn.get("message_id"), turn.get("text")
    name = f"message {key!s:.80}" if isinstance(key, str | int) else "a message"
    if isinstance(turn.get("where"), str):
        return f"{name} at {turn['where']}"
    return f"{name} ({said!r:.40})" if isinstance(said, str) and key is None else name


def _spam(reply: Row, context: Context) -> tuple[str, str] | None:
    """Under `sft`, the cause for a reply that most reviewers marked as spam, or with no such count failed review."""
    if OBJECTIVES[context.recipe.objective].has_groups or context.recipe.chat_template == "steerlm":
        return None
    labels: Any = reply.get("labels") if isinstance(reply.get("labels"), dict) else {}
    share = labels.get("spam")
    if isinstance(labels.get("name"), list) and isinstance(labels.get("value"), list):  # as the Hub's Parquet has them
        share = dict(zip(labels["name"], labels["value"], strict=False)).get("spam")
    share = share.get("value") if isinstance(share, dict) else share
    if not (share > 0.5 if isinstance(share, int | float) else maybe_flag(reply.get("review_result")) is False):
        return None
    if "spam" not in context.allowed:
        return "spam", "its reviewers marked it as spam. `allow: [spam]` keeps it"
    context.ledger.remarks.add("spam")
    return None


def _causes(siblings: list[Row], filters: OpenAssistantOptions | None) -> list[tuple[str, str] | None]:
    by_rank = filters is not None and filters.max_rank is not None
    ranked = by_rank and any(turn.get("rank", "") != "" for turn in siblings)
    return [_cause(turn, ranked, filters) for turn in siblings]


def _cause(turn: Row, ranked: bool, filters: OpenAssistantOptions | None) -> tuple[str, str] | None:
    if filters is None:
        return None
    if turn.get("deleted") and not filters.keep_deleted and flag(turn, "deleted"):
        return "deleted", "it is marked as deleted, and `openassistant.keep_deleted` is off"
    if filters.languages is not None and turn.get("lang"):
        language = turn["lang"].lower() if isinstance(turn["lang"], str) else ""
        if not any(wanted.lower() in (language, language.partition("-")[0]) for wanted in filters.languages):
            return "language", f"its language, {language:.20}, is not in `openassistant.languages`"
    if ranked and filters.max_rank is not None:
        if turn.get("rank", "") == "":
            return "rank", "it has no rank while its siblings have, and `openassistant.max_rank` is set"
        if (rank := number("rank", turn["rank"])) > filters.max_rank:
            return "rank", f"its rank, {rank:g}, is past `openassistant.max_rank`"
    return None
