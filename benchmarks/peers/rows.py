"""Records as rows that the peers can take. Writing them is not timed, which favours the peers.

Those of trees and tool calls are the fewest rows that train each reply once in its own context. A row says how many
of its last replies are trained, so no peer has to tokenize a prompt twice, as TRL does with rows of prompt and
completion.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import orjson
import pyarrow.parquet as pq

from raysft.types import Message

Row = dict[str, Any]
_ROLES = {"system": "system", "human": "user", "gpt": "assistant"}


def _row(messages: list[Row], turns: int, **columns: str) -> Row:
    return {"messages": messages, "chat_template_kwargs": {"trained_turns": turns}, **columns}


def path_rows(messages: Sequence[Message]) -> Iterator[Row]:
    """A row for each reply that no other reply follows. It trains the replies that no earlier row has."""
    seen: set[int] = set()
    replies = {at for at, message in enumerate(messages) if message.role == "assistant"}
    for last in sorted(replies, reverse=True):
        if last in seen:
            continue
        path = [last]
        while messages[path[-1]].parent >= 0:
            path.append(messages[path[-1]].parent)
        new = replies.intersection(path) - seen
        seen |= new
        yield _row([{"role": messages[at].role, "content": messages[at].content} for at in reversed(path)], len(new))


def _tree_messages(tree: Row) -> list[Message]:
    nodes = [(tree["prompt"], -1)]
    for at, (node, _) in enumerate(nodes):
        nodes += [(reply, at) for reply in node["replies"]]
    return [Message(node["role"].replace("prompter", "user"), node["text"], parent) for node, parent in nodes]


def turn_rows(chat: Row) -> Iterator[Row]:
    """A row for each reply, since Qwen3's template renders the last reply differently from those before it."""
    messages: list[Row] = []
    # Tools and arguments stay strings, or Arrow would merge their schemas. The arguments are as `tojson` writes them.
    tools = orjson.dumps(chat["tools"]).decode()
    for message in chat["messages"]:
        calls = [
            {"name": called["name"], "arguments": json.dumps(orjson.loads(called["arguments"]), ensure_ascii=False)}
            for called in (call["function"] for call in message.get("tool_calls", ()))
        ]
        messages.append({"role": message["role"], "content": message["content"], "tool_calls": calls})
        if message["role"] == "assistant":
            yield _row(list(messages), 1, tools=tools)


def write_rows(rows: Iterable[Row], target: Path) -> Path:
    with target.open("wb") as file:
        file.writelines(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)
    return target


def flatten(source: Path) -> Iterator[Row]:
    """The rows of a generated file. It is read without raysft's readers, so that the comparison covers them too."""
    for record in map(orjson.loads, source.read_bytes().splitlines()):
        yield from path_rows(_tree_messages(record)) if "prompt" in record else turn_rows(record)


def as_messages(source: Path) -> Iterator[Row]:
    """The chats of a generated file in one of the Hub's shapes, under `messages` and with no metadata."""
    is_parquet = source.suffix == ".parquet"
    for record in (
        pq.read_table(source).to_pylist() if is_parquet else map(orjson.loads, source.read_bytes().splitlines())
    ):
        if "conversations" in record:
            turns = [(_ROLES[turn["from"]], turn["value"]) for turn in record["conversations"]]
        elif "instruction" in record:
            request = "\n\n".join(filter(None, [record["instruction"], record["input"]]))
            turns = [("user", request), ("assistant", record["output"])]
        else:
            turns = [(message["role"], message["content"]) for message in record["messages"]]
        yield {"messages": [{"role": role, "content": content} for role, content in turns]}
