"""The `preference` format: a pair of a chosen and a rejected side, each an answer or a whole chat.

Under `preference` and `binary`, both sides become scored answers to the prompt that they share. Under `sft`, only the
chosen side is trained, from the point at which it parts from the rejected one.
"""

import re
from dataclasses import replace

from raysft.errors import Reject, Skip
from raysft.formats.chat.prompts import peek_options, take_prompt
from raysft.formats.columns.row import Guard, RowKeys
from raysft.formats.context import Context
from raysft.formats.scored.answers import (
    Reply,
    as_whole_chat,
    chat_of_chosen,
    count_shared_messages,
    reasoning_set_aside,
    scored_chat,
    start_of_last_answer,
)
from raysft.formats.scored.ratings import REJECTED_BESIDE_A_CHAT
from raysft.formats.scored.shared_prompt import map_shared_prompt, prompt_is_messages, take_shared_prompt
from raysft.formats.scored.sides import may_be_a_chat, parse_side, take_sides
from raysft.formats.values import Row, first_key, maybe_flag, number
from raysft.objectives import OBJECTIVES
from raysft.reading.spellings import OUTCOME_KEYS
from raysft.types import Chat, Message

_CHOSEN_KEYS = ("chosen", "preferred_output", "chosen_response", "response_chosen", "chosen_messages")
_REJECTED_KEYS = (
    "rejected",
    "non_preferred_output",
    "rejected_response",
    "response_rejected",
    "rejected_messages",
    "reject",
)
_SCORE_KEY_PAIRS = (
    ("score_chosen", "score_rejected"),
    ("chosen_score", "rejected_score"),
    ("chosen_rating", "rejected_rating"),
    ("chosen-rating", "rejected-rating"),
    ("chosen_reward", "rejected_reward"),
)
RATING_KEYS = frozenset(["label", "kto_tag", "reward", *OUTCOME_KEYS, *_CHOSEN_KEYS, *_REJECTED_KEYS])
"""A row with one of these may rate its answer, whatever its file's format."""


def is_preference(row: Row) -> bool:
    """Return whether a row has a chosen side. A lone `chosen` of true or false is a label, and no side."""
    chosen = next((row[key] for key in _CHOSEN_KEYS if key in row), "")
    is_label = maybe_flag(chosen) is not None and row.keys().isdisjoint(_REJECTED_KEYS)
    return chosen != "" and not is_label


def parse_preference(row: Row, context: Context) -> Chat:
    if isinstance(row.get("input"), dict):  # OpenAI's pairs keep the messages and the tools there
        request = context.keys.respelled(row.pop("input"))
        context.ledger.unread("record", {key: value for key, value in request.items() if key in row})
        row.update(request | row)
    chosen_key = first_key(row, *_CHOSEN_KEYS)
    chosen = row[chosen_key]
    rejected_keys = [key for key in _REJECTED_KEYS if key in row][:1]
    if row.get("messages") == chosen:
        del row["messages"]
    if not rejected_keys and isinstance(chosen, str) and _points_at_answer(chosen, row):
        raise Reject("unknown_format", f"its `{chosen_key}`, {chosen!r:.40}, names an answer, and is not one.")
    return parse_sides(row, chosen_key, rejected_keys, context)


def _points_at_answer(chosen: str, row: Row) -> bool:
    """Return whether a lone `chosen` is a column's name, or a letter in a record with no options for it to pick."""
    if re.fullmatch(r"\W*[A-Da-d]\W*", chosen) and not peek_options(row).by_label:
        return True
    return isinstance(row.get(chosen), str) and chosen not in ("prompt", *_CHOSEN_KEYS)


def parse_sides(row: Row, chosen_key: str, rejected_keys: list[str], context: Context) -> Chat:
    """Return the chat of a record whose better and worse answers are under these keys."""
    has_groups = OBJECTIVES[context.recipe.objective].has_groups
    sides = take_sides(row, [chosen_key, *rejected_keys], context)
    chosen = sides[chosen_key]
    rejected = [messages for key in rejected_keys for messages in sides[key]]
    if not chosen or not all(chosen):
        raise Skip("no_reply", "its chosen answer is empty.")
    if all(messages in rejected for messages in chosen):
        reason = "identical_answers" if has_groups else "no_preference"
        raise Skip(reason, "its chosen and rejected answers are the same.")

    # Each side is first made a whole chat.
    if chosen[0][0].role == "assistant":
        prompt = take_shared_prompt(row, context)
        chosen = [[*prompt, *messages] for messages in chosen]
    else:
        history = _take_history_before(chosen[0], row, context)
        chosen = [[*history, *messages] for messages in chosen]
        prompt = chosen[0][: start_of_last_answer(chosen[0])]
    rejected = [as_whole_chat(messages, prompt) for messages in rejected if messages]

    # The answers start where the chats part. With no rejected chat, only the last answer is known to be chosen.
    start = count_shared_messages([*chosen, *rejected]) if rejected else len(prompt)
    shared = chosen[0][:start]
    chosen_answers = [messages[start:] for messages in chosen]
    if has_groups:
        chosen_score, rejected_score = _take_scores(row, context)
        replies = [Reply(messages, chosen_score) for messages in chosen_answers]
        replies += [Reply(messages[start:], rejected_score) for messages in rejected]
        return scored_chat(shared, replies, row, context)
    if not rejected:
        return chat_of_chosen(shared, chosen_answers, row, context)
    context.ledger.count_rejected_answers(len(rejected))
    with reasoning_set_aside(row):
        return chat_of_chosen(shared, chosen_answers, row, context)


def _take_history_before(chosen: list[Message], row: Row, context: Context) -> list[Message]:
    """Return the messages of `prompt` up to the one with which the chosen chat opens, and which it so repeats."""
    if not prompt_is_messages(row):
        return []
    prompt = take_prompt(row, context)
    opening = replace(chosen[0], parent=0)
    for index, message in enumerate(prompt):
        if replace(message, parent=0) == opening:
            return prompt[:index]
    return prompt


def _take_scores(row: Row, context: Context) -> tuple[float, float]:
    """Return the chosen and the rejected score: the record's own unless they contradict its choice, or else 1 and 0."""
    if not OBJECTIVES[context.recipe.objective].compares:
        return 1.0, 0.0
    for chosen_key, rejected_key in _SCORE_KEY_PAIRS:
        if row.get(chosen_key, "") == "" or row.get(rejected_key, "") == "":
            continue
        chosen_score = number(chosen_key, row[chosen_key])
        rejected_score = number(rejected_key, row[rejected_key])
        if chosen_score >= rejected_score:
            del row[chosen_key]
            del row[rejected_key]
            return chosen_score, rejected_score
    return 1.0, 0.0


def take_rejected(row: Row, context: Context) -> list[list[Message]]:
    """Return the rejected answers or chats that ms-swift keeps beside an ordinary chat."""
    for key in REJECTED_BESIDE_A_CHAT:
        if row.get(key):
            return parse_side(key, row.pop(key), context, text_is_json=key == "rejected_messages")
    return []


def map_pair(example: Row, context: Context) -> RowKeys | None:
    """Return the keys that `parse_preference` would read, for the fast path. Return None if that cannot read them."""
    chosen = example.get("chosen")
    if not isinstance(chosen, str | list) or type(example.get("rejected")) is not type(chosen):
        return None
    sides_are_chats = isinstance(chosen, list) and len(chosen) > 1
    keys = _map_chats(example) if sides_are_chats else map_shared_prompt(example)
    if keys is None:
        return None
    if isinstance(chosen, str):
        keys = replace(keys, guards={**keys.guards, "chosen": may_be_a_chat, "rejected": may_be_a_chat})
    if OBJECTIVES[context.recipe.objective].compares:
        score_keys = next((pair for pair in _SCORE_KEY_PAIRS if example.keys() >= set(pair)), ())
        keys = replace(keys, scores=score_keys)
    return replace(keys, answer="chosen", rejected="rejected")


def _map_chats(example: Row) -> RowKeys | None:
    """Map a pair whose sides are whole chats. A `prompt` beside them is metadata, unless it is messages."""
    if not isinstance(example.get("messages", []), list):
        return None
    guards: dict[str, Guard] = {}
    if "prompt" in example:
        guards["prompt"] = lambda prompt: prompt_is_messages({"prompt": prompt})
    copy = "messages" if "messages" in example else None
    return RowKeys(sides_are_chats=True, copy=copy, refused=frozenset(["input"]), guards=guards)
