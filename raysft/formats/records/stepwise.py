"""The stepwise format has a `prompt`, the steps of its answer in `completions`, and `labels` that say which are right.

The steps become one answer, with an empty line between each two. A wrong step stays in it, and is not trained.
"""

from raysft.errors import Reject
from raysft.formats.chat.chat_keys import chat_of
from raysft.formats.chat.message import weigh_parts
from raysft.formats.chat.parts import ContentPart
from raysft.formats.chat.prompts import take_prompt
from raysft.formats.chat.tree import join_chains
from raysft.formats.context import Context
from raysft.formats.values import Row, as_items, first_key, flag, text
from raysft.types import Chat, Message


def is_stepwise(row: Row) -> bool:
    return "prompt" in row and "completions" in row and "labels" in row


def parse_stepwise(row: Row, context: Context) -> Chat:
    prompt = take_prompt(row, context)
    steps = as_items("completions", row.pop(first_key(row, "completions")))
    labels = as_items("labels", row.pop(first_key(row, "labels")))
    if len(steps) != len(labels):
        detail = f"it has {len(steps):,} `completions` and {len(labels):,} `labels`. Give one each."
        raise Reject("invalid_mask", detail)
    parts: list[ContentPart] = []
    for step, label in zip(steps, labels, strict=True):
        step_text = text({"completions": step}, "completions")
        if parts:
            step_text = "\n\n" + step_text
        weight = 1.0 if flag({"labels": label}, "labels") else 0.0
        parts.append(ContentPart("text", step_text, weight))
    answer = Message("assistant", "".join(part.value for part in parts), -1)
    weigh_parts(answer, parts)
    return chat_of(join_chains(prompt, [answer]), row, context)
