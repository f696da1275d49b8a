"""Read OpenAssistant's trees: a `prompt` with nested `replies`, or that root message alone.

`walk_tree` lays a tree out depth first under the recipe's filters, and `parse_tree` makes a chat of the result.
SteerLM's reader walks its trees here too. A turn is a message as the row has it, before it is parsed.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from raysft.errors import Reject, Skip
from raysft.formats.chat.chat_keys import chat_of
from raysft.formats.chat.message import messages_of
from raysft.formats.chat.parts import MEDIA_KEYS
from raysft.formats.chat.tree import check_depth, check_tree_size
from raysft.formats.chat.weights import MASK_KEYS
from raysft.formats.context import Context
from raysft.formats.values import Row, as_items, first_key, flag, maybe_flag, number, structure, wrong_type
from raysft.objectives import OBJECTIVES
from raysft.reading.spellings import IMAGE_KEYS, SYSTEM_KEYS, VARIABLE_KEYS
from raysft.recipe.openassistant import OpenAssistantOptions
from raysft.types import Answer, Chat, Message, Omission

TREE_KEYS = frozenset(
    ["replies", "role", "message_id", "parent_id", "message_tree_id", "where", "lang", "rank", "deleted"]
)
"""The keys of a message that build the tree, or that its filters read."""
_CHAT_KEYS = frozenset(
    [*SYSTEM_KEYS, *VARIABLE_KEYS, "tools", "available_tools", "functions", "only_last", "chat_template_kwargs"]
)
"""The keys of a root message that bear on the whole chat."""
_SLOW_PATH_KEYS = (
    MEDIA_KEYS
    | IMAGE_KEYS
    | MASK_KEYS
    | {"content", "name", "tool_call_id", "tools", "tool_responses", "train_detail", "training_detail"}
    | {"reasoning", "reasoning_content", "thinking", "tool_calls", "function_call"}
)
"""A message with any of these keys is more than a plain text, and goes to the parser of all messages."""
_TURN_BYTES = 32
"""What a turn costs beside its text, so that a tree of empty turns has a size too."""


@dataclass(slots=True)
class TreeNode:
    turn: Row | None
    """It is None for a reply without text or role, which ends its path at its parent."""
    parent: int


class _Cause(NamedTuple):
    """Why a message is left out."""

    reason: str
    clause: str


@dataclass(slots=True)
class _Visit:
    """A message that the walk has still to visit."""

    turn: Row
    parent: int
    depth: int
    bytes_above: int
    """The size of the path that leads to it."""
    cause: _Cause | None


_INCOMPLETE = _Cause("incomplete_turn", "it has no `text` or no `role`")
_SPAM = _Cause("spam", "its reviewers marked it as spam. `allow: [spam]` keeps it")


def is_tree(row: Row) -> bool:
    if "prompt" not in row:
        return "replies" in row or ("message_id" in row and "role" in row)
    if "completion" in row:
        return False
    if "message_tree_id" in row:
        return True
    return isinstance(row["prompt"], dict) and "response" not in row and "output" not in row


def parse_tree(row: Row, context: Context) -> Chat:
    objective = OBJECTIVES[context.recipe.objective]
    # Where answers are scored, spam stays as an example of a bad one.
    nodes, left_out = take_tree(row, context, drop_spam=not objective.has_groups)
    messages: list[Message] = []
    message_indices = {-1: -1}  # by the index of the node
    for node_index, node in enumerate(nodes):
        if node.turn is not None:
            message = _parse_message(node.turn, context)
            message.parent = message_indices[node.parent]
            message_indices[node_index] = len(messages)
            messages.append(message)
    answers = None
    if objective.compares:
        turns = [node.turn for node in nodes if node.turn]
        answers = _ranked_answers(turns, messages, left_out)
    chat = chat_of(messages, row, context)
    chat.answers = answers
    chat.left_out = [*(chat.left_out or []), *left_out] or None
    return chat


def _parse_message(turn: Row, context: Context) -> Message:
    role = context.role(turn["role"])
    rest = {key: value for key, value in turn.items() if key not in TREE_KEYS}
    if type(rest.get("text")) is str and role != "function_call" and _SLOW_PATH_KEYS.isdisjoint(rest):
        text = rest.pop("text")
        return Message(role, text, -1, unread=context.ledger.unread("message", rest))
    message, *results = messages_of(rest, role, context)
    if results:
        raise Reject("unknown_part", "a message of a tree holds tool results. Make each a reply with the role `tool`.")
    return message


def _ranked_answers(turns: list[Row], messages: list[Message], left_out: list[Omission]) -> list[Answer]:
    """Return the assistant's messages that have a rank, and add the others to `left_out`."""
    answers = []
    for index, (turn, message) in enumerate(zip(turns, messages, strict=True)):
        if message.role != "assistant":
            continue
        if _has_rank(turn) and message.parent >= 0:
            score = 0.0 - number("rank", turn["rank"])  # a plain minus would make the best score -0.0
            answers.append(Answer(start=index - len(messages), length=1, score=score))
        else:
            detail = f"{_describe(turn)} has no rank among other answers, so it is not trained."
            left_out.append(Omission("no_score", detail))
    if not answers:
        raise Skip("no_score", "none of its answers has a `rank`. --objective sft trains such trees.")
    return answers


def take_tree(row: Row, context: Context, *, drop_spam: bool = False) -> tuple[list[TreeNode], list[Omission]]:
    """Walk a record's tree under the recipe's filters, and take it out of the row."""
    nodes, left_out = walk_tree(row, context, context.recipe.openassistant, drop_spam=drop_spam)
    is_root_message = "role" in row
    if is_root_message:
        nodes[0].turn = {key: row.pop(key) for key in list(row) if key not in _CHAT_KEYS}
    row.pop("prompt", None)
    row.pop("message_tree_id", None)
    return nodes, left_out


def walk_tree(
    row: Row, context: Context, filters: OpenAssistantOptions | None, *, drop_spam: bool = False
) -> tuple[list[TreeNode], list[Omission]]:
    """Return the messages depth first, with replies in file order, and the omissions that the filters made."""
    root = _root_of(row, context)
    root_cause = _filter_cause(root, filters, by_rank=False) if filters else None
    nodes: list[TreeNode] = []
    left_out: list[Omission] = []
    path_count = 0
    total_bytes = 0
    pending = [_Visit(root, parent=-1, depth=1, bytes_above=0, cause=root_cause)]
    while pending:
        visit = pending.pop()
        turn = visit.turn
        check_depth(visit.depth, context)
        replies = [_as_turn(reply, "replies", context) for reply in as_items("replies", turn.get("replies"))]
        if visit.cause and visit.parent < 0:
            raise Skip(visit.cause.reason, f"the tree's first message is left out: {visit.cause.clause}.")

        cause = visit.cause
        path_bytes = visit.bytes_above
        if cause is None and not _is_complete(turn):
            nodes.append(TreeNode(None, visit.parent))
            cause = _INCOMPLETE
        if cause:
            left_out.append(Omission(cause.reason, f"{_describe(turn)} is left out: {cause.clause}."))
        else:
            nodes.append(TreeNode(turn, visit.parent))
            text = turn.get("text", turn.get("content"))
            path_bytes += _TURN_BYTES
            if isinstance(text, str):
                path_bytes += len(text)

        if not replies:
            path_count += 1
            total_bytes += path_bytes
            check_tree_size(path_count, total_bytes, context)
        elif cause:
            inherited = _Cause(cause.reason, "it follows one that is left out")
            for reply in reversed(replies):
                pending.append(_Visit(reply, visit.parent, visit.depth + 1, path_bytes, inherited))
        else:
            causes = _causes_of(replies, filters, context, drop_spam=drop_spam)
            for reply in reversed(replies):
                pending.append(_Visit(reply, len(nodes) - 1, visit.depth + 1, path_bytes, causes.pop()))
    return nodes, left_out


def _root_of(row: Row, context: Context) -> Row:
    if row.get("parent_id") and "replies" not in row and "prompt" not in row:
        raise Reject("orphan", "it is a row of a flat table among trees. Save such rows to a file of their own.")
    if "role" in row:
        root = _as_turn(row, "prompt", context)
    else:
        root = _as_turn(structure("prompt", row[first_key(row, "prompt")]), "prompt", context)
    if not _is_complete(root):
        raise Reject("missing_field", "the tree's first message needs `text` and `role`.")
    return root


def _as_turn(message: Any, key: str, context: Context) -> Row:
    if message is None:
        return {}
    if not isinstance(message, dict):
        raise wrong_type(key, message, "a message with `text` and `role`")
    return context.keys.respelled(message)


def _is_complete(turn: Row) -> bool:
    return "role" in turn and ("text" in turn or "content" in turn or "tool_calls" in turn)


def _has_rank(turn: Row) -> bool:
    return turn.get("rank", "") != ""


def _describe(turn: Row) -> str:
    """Return the words by which a user can find a message in the file."""
    message_id = turn.get("message_id")
    name = "a message"
    if isinstance(message_id, str | int):
        name = f"message {message_id!s:.80}"
    if isinstance(turn.get("where"), str):
        return f"{name} at {turn['where']}"
    if message_id is None and isinstance(turn.get("text"), str):
        return f"{name} ({turn['text']!r:.40})"
    return name


def _causes_of(
    siblings: list[Row], filters: OpenAssistantOptions | None, context: Context, *, drop_spam: bool
) -> list[_Cause | None]:
    """Return for each reply to one message why it is left out, or None if it is kept."""
    if filters is None:
        return [None] * len(siblings)
    by_rank = filters.max_rank is not None and any(map(_has_rank, siblings))
    causes = []
    for reply in siblings:
        cause = _filter_cause(reply, filters, by_rank=by_rank)
        if cause is None and drop_spam and _is_spam(reply):
            if "spam" in context.allowed:
                context.ledger.problems.add("spam")
            else:
                cause = _SPAM
        causes.append(cause)
    return causes


def _filter_cause(turn: Row, filters: OpenAssistantOptions, *, by_rank: bool) -> _Cause | None:
    if turn.get("deleted") and not filters.keep_deleted and flag(turn, "deleted"):
        return _Cause("deleted", "it is marked as deleted, and `openassistant.keep_deleted` is off")
    if filters.languages is not None and turn.get("lang"):
        language = turn["lang"].lower() if isinstance(turn["lang"], str) else ""
        without_region = language.partition("-")[0]
        if not any(wanted.lower() in (language, without_region) for wanted in filters.languages):
            return _Cause("language", f"its language, {language:.20}, is not in `openassistant.languages`")
    if by_rank and filters.max_rank is not None:
        if not _has_rank(turn):
            return _Cause("rank", "it has no rank while its siblings have, and `openassistant.max_rank` is set")
        rank = number("rank", turn["rank"])
        if rank > filters.max_rank:
            return _Cause("rank", f"its rank, {rank:g}, is past `openassistant.max_rank`")
    return None


def _is_spam(reply: Row) -> bool:
    """Return whether most reviewers marked a reply as spam or, where that is not counted, it failed its review."""
    labels = reply.get("labels")
    if not isinstance(labels, dict):
        labels = {}
    if isinstance(labels.get("name"), list) and isinstance(labels.get("value"), list):  # as the Hub's Parquet has them
        labels = dict(zip(labels["name"], labels["value"], strict=False))
    share = labels.get("spam")
    if isinstance(share, dict):
        share = share.get("value")
    if isinstance(share, int | float):
        return share > 0.5
    return maybe_flag(reply.get("review_result")) is False
