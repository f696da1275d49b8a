"""Records in the shapes of the Hub's most used sets, with the metadata that such sets carry."""

import random
from collections.abc import Iterator
from typing import Any

from benchmarks.english import English
from benchmarks.text import Text

Record = dict[str, Any]
_SOURCES = ("ai2-adapt-dev/flan_v2_converted", "numinamath_tir", "wildchat", "personahub math", "evol_codealpaca")
_CATEGORIES = ("open_qa", "brainstorming", "classification", "summarization", "creative writing")
_SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}


def _new_id(dice: random.Random) -> str:
    return f"{dice.getrandbits(128):032x}"


def with_id_and_source(records: Iterator[Record], dice: random.Random) -> Iterator[Record]:
    for record in records:
        yield {"id": _new_id(dice), **record, "source": dice.choice(_SOURCES)}


def as_sharegpt(chats: Iterator[Record], dice: random.Random) -> Iterator[Record]:
    for chat in chats:
        turns = [{"from": _SPEAKERS[message["role"]], "value": message["content"]} for message in chat["messages"]]
        yield {"id": _new_id(dice), "conversations": turns, "category": dice.choice(_CATEGORIES)}


def alpaca(text: Text | English, dice: random.Random) -> Iterator[Record]:
    """Two in five have an `input`."""
    instructions = text.messages("english", 55, 400, 0.4)
    inputs = text.messages("english", 45, 1000)
    outputs = text.answers("english", 350, 3000)
    while True:
        yield {
            "instruction": next(instructions),
            "input": next(inputs) if dice.random() < 0.4 else "",
            "output": next(outputs),
            "category": dice.choice(_CATEGORIES),
        }


def reasoning(text: Text | English, dice: random.Random) -> Iterator[Record]:
    """One problem, and an answer that opens with a long think block."""
    problems = text.messages("english", 250, 2000, 0.6)
    thoughts = text.messages("english", 9000, 50_000, 0.8)
    answers = text.messages("english", 1200, 4000, 0.5)
    while True:
        answer = f"<think>\n{next(thoughts)}\n</think>\n\n{next(answers)}"
        messages = [{"role": "user", "content": next(problems)}, {"role": "assistant", "content": answer}]
        yield {"messages": messages, "num_tokens": len(answer) // 4, "source": dice.choice(_SOURCES)}


def pairs(text: Text | English, dice: random.Random) -> Iterator[Record]:
    """Each side is a whole chat, and `prompt` and `messages` repeat what the chosen side holds."""
    prompts = text.messages("english", 300, 3000)
    answers = text.answers("english", 800, 3600)
    while True:
        ask = {"content": next(prompts), "role": "user"}
        chosen = [ask, {"content": next(answers), "role": "assistant"}]
        rejected = [ask, {"content": next(answers), "role": "assistant"}]
        scores = sorted(dice.sample(range(2, 21), 2))
        yield {
            "prompt": ask["content"],
            "prompt_id": _new_id(dice) + _new_id(dice),
            "chosen": chosen,
            "rejected": rejected,
            "messages": chosen,
            "score_chosen": scores[1] / 2,
            "score_rejected": scores[0] / 2,
        }
