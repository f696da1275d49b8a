"""The generated inputs. A smaller file of a workload is the beginning of a larger one with the same seed."""

import random
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
import zstandard

from benchmarks import hub_shapes
from benchmarks.english import English
from benchmarks.text import Text

MB = 1_000_000
SMALL_FILE = 100_000
"""Bytes in each of the small files: a gigabyte is 10,000 of them."""

Record = dict[str, Any]
Texts = Text | English
_LABELS = (
    "spam fails_task lang_mismatch pii not_appropriate hate_speech sexual_content quality toxicity humor helpfulness "
    "creativity violence"
)
# How many replies a message has at each depth, in about the proportions of OpenAssistant's English trees.
_REPLIES = [
    (2, 3, 3, 3, 3, 3, 3, 4),
    (0, 0, 0, 1, 1, 1, 1, 1, 1, 2),
    (0, 0, 0, 1, 2, 2, 3, 3),
    (0, 0, 0, 1),
    (0, 0, 0, 1),
]


def chats(text: Texts, dice: random.Random, style: str = "english", budget: int = 8000) -> Iterator[Record]:
    """Chats of one to six exchanges. None starts past `budget` characters, so that each chat fits 4,096 tokens."""
    scale = 0.6 if style == "chinese" else 1
    prompts = text.messages(style, int(90 * scale), int(1000 * scale))
    answers = text.answers(style, int(550 * scale), int(3600 * scale))
    while True:
        messages, size = [], 0
        if dice.random() < 0.2:
            messages.append({"role": "system", "content": next(prompts)})
        for _ in range(dice.choice((1, 1, 1, 2, 2, 3, 4, 6))):
            prompt, answer = next(prompts), next(answers)
            messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
            if (size := size + len(prompt) + len(answer)) > budget:
                break
        yield {"messages": messages}


def long_chats(text: Texts, dice: random.Random, turns: int) -> Iterator[Record]:
    speakers = [("user", text.messages("english", 50, 400)), ("assistant", text.messages("english", 150, 1000))]
    while True:
        yield {"messages": [{"role": role, "content": next(said)} for role, said in speakers * (turns // 2)]}


def medium_chats(text: Texts, dice: random.Random) -> Iterator[Record]:
    """Chats of 20 to 60 short messages."""
    speakers = [("user", text.messages("english", 50, 200)), ("assistant", text.messages("english", 150, 500))]
    while True:
        yield {"messages": [{"role": role, "content": next(said)} for role, said in speakers * dice.randint(10, 30)]}


def trees(text: Texts, dice: random.Random) -> Iterator[Record]:
    """OpenAssistant trees. As in the real export, the labels are about half of the bytes."""
    speakers = [("prompter", text.messages("english", 70, 800)), ("assistant", text.answers("english", 600, 3000))]
    labels = [
        {name: {"value": dice.choice((0, 0, 0, 1, 3, 5, 9)) / 12, "count": 3} for name in _LABELS.split()}
        | {"spam": {"value": 0.0, "count": 3}}  # spam would be left out, and a peer would train it
        for _ in range(256)
    ]

    def message(depth: int, rank: int | None) -> Record:
        role, said = speakers[depth % 2]
        replies = dice.choice(_REPLIES[depth]) if depth < len(_REPLIES) else 0
        return {
            "message_id": f"{dice.getrandbits(128):032x}",
            "text": next(said),
            "role": role,
            "lang": "en",
            "deleted": False,
            "rank": rank,
            "labels": dice.choice(labels),
            "replies": [message(depth + 1, place) for place in range(replies)],
        }

    while True:
        prompt = message(0, None)
        yield {"message_tree_id": prompt["message_id"], "tree_state": "ready_for_export", "prompt": prompt}


def tool_calls(text: Texts, dice: random.Random) -> Iterator[Record]:
    """Chats of one to three exchanges in OpenAI's format, most with a call. Each has one to three tools of its own."""
    prompts, answers = text.messages("english", 80, 400, 0.7), text.messages("english", 200, 1000, 0.8)
    results, phrases = text.messages("code", 120, 600, 0.8), text.stretches("english", 40, 120, 0.5)
    names = ["_".join(filter(str.isalpha, phrase.lower().split()[:3])) or "run" for phrase in islice(phrases, 5000)]

    def tool(number: int) -> Record:
        keys = dice.sample(names, dice.randint(1, 3))
        properties = {key: {"type": "string", "description": next(phrases)} for key in keys}
        parameters = {"type": "object", "properties": properties, "required": keys[:1]}
        function = {"name": f"{dice.choice(names)}_{number}", "description": next(phrases), "parameters": parameters}
        return {"type": "function", "function": function}

    while True:
        tools = [tool(number) for number in range(dice.randint(1, 3))]
        messages: list[Record] = []
        for _ in range(dice.randint(1, 3)):
            messages.append({"role": "user", "content": next(prompts)})
            if dice.random() < 0.7:
                function, call_id = dice.choice(tools)["function"], f"call_{dice.getrandbits(48):012x}"
                arguments = orjson.dumps({key: next(phrases) for key in function["parameters"]["properties"]})
                called = {"name": function["name"], "arguments": arguments.decode()}
                call = {"id": call_id, "type": "function", "function": called}
                messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
                messages.append({"role": "tool", "content": next(results), "tool_call_id": call_id})
            messages.append({"role": "assistant", "content": next(answers)})
        yield {"messages": messages, "tools": tools}


def agent_traces(text: Texts, dice: random.Random, calls: int) -> Iterator[Record]:
    """One request, so many calls with a result each, and an answer."""
    results, phrases = text.messages("code", 120, 600, 0.8), text.stretches("english", 40, 120, 0.5)
    parameters = {"type": "object", "properties": {"command": {"type": "string", "description": next(phrases)}}}
    tools = [
        {"type": "function", "function": {"name": "shell", "description": next(phrases), "parameters": parameters}}
    ]
    while True:
        messages: list[Record] = [{"role": "user", "content": next(phrases)}]
        for _ in range(calls):
            call_id = f"call_{dice.getrandbits(48):012x}"
            called = {"name": "shell", "arguments": orjson.dumps({"command": next(phrases)}).decode()}
            call = {"id": call_id, "type": "function", "function": called}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "content": next(results), "tool_call_id": call_id})
        yield {"messages": [*messages, {"role": "assistant", "content": next(phrases)}], "tools": tools}


def hub_chats(text: Texts, dice: random.Random) -> Iterator[Record]:
    return hub_shapes.with_id_and_source(chats(text, dice), dice)


def sharegpt(text: Texts, dice: random.Random) -> Iterator[Record]:
    return hub_shapes.as_sharegpt(chats(text, dice), dice)


def hub_tool_calls(text: Texts, dice: random.Random) -> Iterator[Record]:
    return hub_shapes.with_id_and_source(tool_calls(text, dice), dice)


def _write_plain(path: Path, lines: Iterator[bytes]) -> None:
    with path.open("wb", buffering=1 << 20) as file:
        file.writelines(lines)


def _write_zstd(path: Path, lines: Iterator[bytes]) -> None:
    with zstandard.open(path, "wb", cctx=zstandard.ZstdCompressor(level=1, threads=1)) as file:
        for line in lines:
            file.write(line)


def _write_parquet(path: Path, lines: Iterator[bytes]) -> None:
    """In row groups of 1,000 rows, as `datasets` writes them."""
    groups = (pa.Table.from_pylist(rows) for rows in iter(lambda: list(map(orjson.loads, islice(lines, 1000))), []))
    first = next(groups)
    with pq.ParquetWriter(path, first.schema) as writer:
        for group in chain([first], groups):
            writer.write_table(group)


def _write_folder(path: Path, lines: Iterator[bytes]) -> None:
    path.mkdir()
    written = 0
    for number in count():
        part = b"".join(_until(lines, (number + 1) * SMALL_FILE - written))
        if not part:
            return
        written += (path / f"{number:06}.jsonl").write_bytes(part)


def _until(lines: Iterator[bytes], size: int) -> Iterator[bytes]:
    for line in lines:
        yield line
        if (size := size - len(line)) <= 0:
            return


@dataclass(frozen=True)
class Workload:
    title: str
    records: Callable[[Texts, random.Random], Iterator[Record]]
    write: Callable[[Path, Iterator[bytes]], None] = _write_plain
    suffix: str = ".jsonl"
    template: str | None = None
    """The name of a stock template that replaces the model's own."""
    flatten: bool = False
    """Whether a record is several samples, so that the peers need it flattened."""
    cost: float = 1.0
    """Roughly what a byte costs the peers, against plain chats. It only sizes their slices."""
    keys: dict[str, Any] = field(default_factory=dict)
    """Recipe keys that differ from the defaults."""


_AS_TREES = {"layout": "tree"}


WORKLOADS = {
    "chats": Workload("plain chats", chats),
    "trees": Workload("OpenAssistant trees", trees, flatten=True, cost=0.8),
    "tools": Workload("tool calls, Qwen3's template", tool_calls, template="qwen3", flatten=True, cost=4),
    "chinese": Workload("Chinese chats", partial(chats, style="chinese", budget=900), cost=1.7),
    "zstd": Workload("one zstd file", chats, _write_zstd, ".jsonl.zst"),
    "files": Workload("files of 100 kB", chats, _write_folder, ""),
    "medium": Workload("chats of 20 to 60 messages, Qwen3's template", medium_chats, template="qwen3", keys=_AS_TREES),
    "turns200": Workload("chats of 200 turns", partial(long_chats, turns=200)),
    "turns2000": Workload("chats of 2,000 turns", partial(long_chats, turns=2000)),
    "calls200": Workload("traces of 200 calls", partial(agent_traces, calls=200), template="qwen3", keys=_AS_TREES),
    "calls2000": Workload("traces of 2,000 calls", partial(agent_traces, calls=2000), template="qwen3", keys=_AS_TREES),
    "hub_chats": Workload("chats in Parquet, with `id` and `source`", hub_chats, _write_parquet, ".parquet"),
    "sharegpt": Workload("ShareGPT", sharegpt),
    "alpaca": Workload("Alpaca", hub_shapes.alpaca),
    "reasoning": Workload(
        "long reasoning in Parquet, Qwen3's template",
        hub_shapes.reasoning,
        _write_parquet,
        ".parquet",
        template="qwen3",
        keys={"max_length": 32_768},
    ),
    "pairs": Workload(
        "pairs in Parquet", hub_shapes.pairs, _write_parquet, ".parquet", keys={"objective": "preference"}
    ),
    "hub_tools": Workload(
        "tool calls as trees, Qwen3's template", hub_tool_calls, template="qwen3", flatten=True, cost=4, keys=_AS_TREES
    ),
}
HUB_SHAPES = ["hub_chats", "sharegpt", "alpaca", "reasoning", "pairs", "hub_tools"]
AGAINST_TRL = [name for name in HUB_SHAPES if name != "pairs"]
"""TRL's SFT trainer takes no pairs."""
COMPARED = ["chats", "trees", "tools", "chinese", "zstd", "files"]


def stock_template(name: str) -> Path:
    """A chat template as the trl package ships it."""
    spec = find_spec("trl")
    if spec is None or spec.origin is None:
        raise SystemExit("The benchmark needs trl. Run `pip install -e '.[dev]'`.")
    return Path(spec.origin).parent / "chat_templates" / f"{name}.jinja"


def generate(name: str, size: int, work: Path, seed: int = 0, english: Sequence[Path] = ()) -> Path:
    """A workload of `size` bytes of JSON lines and the rest of its last record. It is made once, and then kept.

    Its texts are from the prose in the files `english`, if there are any, and else generated.
    """
    workload = WORKLOADS[name]
    code = [Path(__file__).with_name(file) for file in ("english.py", "hub_shapes.py", "text.py", "workloads.py")]
    made_from = b"".join(file.read_bytes() for file in (*code, *english))
    path = work / f"data-{xxhash.xxh32_hexdigest(made_from)}" / f"{name}-{size}-{seed}{workload.suffix}"
    if not path.exists():
        unfinished = work / "unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        dice = random.Random(f"{name} {seed}")
        rng = np.random.default_rng(dice.getrandbits(64))
        records = workload.records(English(english, rng) if english else Text(rng), dice)
        lines = (orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE) for record in records)
        workload.write(unfinished / path.name, _until(lines, size))
        path.parent.mkdir(exist_ok=True)
        (unfinished / path.name).rename(path)
    return path
