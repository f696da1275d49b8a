"""`convert messages`: the records that `prepare` would tokenize, as OpenAI messages."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from raysft.cluster.choosing import Executors
from raysft.curation.duplicates import Hashes
from raysft.errors import RaysftError, Reject
from raysft.formats.values import number
from raysft.images.places import MARK, data_uri
from raysft.objectives import OBJECTIVES
from raysft.preparing.account import Account
from raysft.preparing.curating import curated, hashed
from raysft.preparing.plan import Job, file_units, make_job
from raysft.preparing.run import run_in_memory, with_datasets
from raysft.preparing.searches.shares import read_drops
from raysft.preparing.sinks import to_tally
from raysft.reading.encode import as_written
from raysft.reading.spellings import SCORE_KEYS
from raysft.reading.splits import Split
from raysft.reading.units import Unit
from raysft.recipe.schema import Recipe
from raysft.rendering.outcome import Outcome
from raysft.samples.flatten import flatten
from raysft.samples.scored.groups import Group, groups_of
from raysft.store.export import check_target, is_parquet, write_rows
from raysft.types import Chat, Document, Image, Message, Passage, Record, Side, leaf_paths

_TEXT, _IDS, _NUMBER = pa.string(), pa.list_(pa.int64()), pa.float64()
_JSON = pa.json_()
"""No one schema fits arguments or tools. `datasets` gives a column of this type back as objects."""
_STRETCH = pa.struct({"begin_offset": pa.int64(), "end_offset": pa.int64(), "weight": _NUMBER})
_CALL = pa.struct({"id": _TEXT, "type": _TEXT, "function": pa.struct({"name": _TEXT, "arguments": _JSON})})
_MESSAGE = dict.fromkeys(["role", "content", "reasoning_content", "name", "tool_call_id"], _TEXT)
_AS_JSON = ("tools", "chat_template_kwargs")
_MESSAGES = pa.list_(
    pa.struct(_MESSAGE | {"tool_calls": pa.list_(_CALL), "weight": _NUMBER, "train_detail": pa.list_(_STRETCH)})
)
_COLUMNS = {
    "messages": _MESSAGES,
    "completions": pa.list_(pa.struct({"completion": _MESSAGES, "score": _NUMBER, "label": pa.bool_()})),
    "segments": pa.list_(pa.struct({"text": _TEXT, "label": pa.bool_()})),
    **dict.fromkeys(SCORE_KEYS, _NUMBER),
    **{"input_ids": _IDS, "loss_mask": pa.list_(_NUMBER)},
    **dict.fromkeys(_AS_JSON, _JSON),
    **dict.fromkeys(["text", "prompt", "completion"], _TEXT),
    **{"prompt_ids": _IDS, "completion_ids": _IDS, "label": pa.bool_(), "source": _TEXT, "line": pa.int64()},
}


def convert(recipe: Recipe, to: str, side: Side, prefer_here: bool = False) -> tuple[Account, int]:
    """Write one side's records in the order of the input. Gives the run's account and the number of rows."""
    recipe = recipe.model_copy(update={"model": None})
    units = file_units(recipe)
    read = [file.location for unit in units for file in unit.files]
    check_target(to, [*read, *(benchmark.path for benchmark in recipe.decontaminate)])
    with ExitStack() as stack:
        executors, spool = Executors(stack, recipe, None, prefer_here), stack.enter_context(tempfile.TemporaryFile())
        run = run_in_memory(make_job(recipe, units), with_datasets(units, recipe, executors), executors)
        account = run.finish(to_tally, "Checking")
        if failure := account.failure():
            raise RaysftError(failure)
        offsets, keys, job = {}, set[str](), run.job
        for unit, split, _, rows in executors.for_work(run.units).map_splits(_rows, (job, side), run.units, job.recipe):
            offsets[unit, split] = spool.tell()
            keys.update(*rows)
            if is_parquet(to) and any(map(_has_parts, rows)):
                raise RaysftError(
                    "a record has an image, and a Parquet file's `content` is text. Give --to a .jsonl file."
                )
            pickle.dump(rows, spool)
        if not keys:
            raise RaysftError(f"no record is on the {side} side. Check --side, --eval and --eval-fraction.")

        def in_order() -> Iterator[dict[str, Any]]:
            for place in sorted(offsets):
                spool.seek(offsets[place])
                yield from (
                    _written(row, bytes.decode if is_parquet(to) else orjson.Fragment) for row in pickle.load(spool)
                )

        return account, write_rows(to, in_order(), pa.schema({key: _COLUMNS[key] for key in _COLUMNS if key in keys}))


def _rows(given: tuple[Job, Side], unit: Unit, split: Split) -> list[dict[str, Any]]:
    (job, side), rows = given, []
    name, split = job.named(unit.source, split)
    recipe, is_held_out = job.recipe.with_options_of(unit.source), job.holding_out(unit.source)
    for batch in hashed(job, unit.source, curated(job, unit.source, split), Hashes(), read_drops(job, name)):
        for source, line, record in batch.all_entries():
            if not isinstance(record, Reject) and is_held_out(record) == (side == "eval"):
                label = {} if isinstance(record, Chat) or record.score is None else {"label": bool(record.score)}
                place = {"source": _shareable(source), "line": line}
                rows += [row | label | place for row in as_rows(record, recipe)]
    return rows


def _shareable(name: str) -> str:
    """A file's name without the folders of this machine."""
    if not os.path.isabs(name):
        return name
    return os.path.relpath(name) if Path(name).is_relative_to(Path.cwd()) else os.path.basename(name)


def as_rows(record: Record, recipe: Recipe) -> Iterator[dict[str, Any]]:
    """A row for each branch of a chat, with weights that train what the record would. Text and ids stay such."""
    if isinstance(record, Chat):
        given = zip(_AS_JSON, (record.tools, record.variables), strict=True)
        about: dict[str, Any] = {key: _Json(as_written(value)) for key, value in given if value}
        about |= _grades(record.unread or {})
        if record.answers:
            yield from (_scored(group, recipe) | about for group in groups_of(record, recipe.objective))
            return
        is_plain = all(message.parent == at - 1 for at, message in enumerate(record.messages))
        branches = [(one.messages, one.weights) for one in flatten(record, recipe, Outcome(), whole=is_plain)]
        untrained = (([record.messages[at] for at in path], [0.0] * len(path)) for path in leaf_paths(record.messages))
        for messages, weights in branches or untrained:
            yield {"messages": [_message(*pair, record) for pair in zip(messages, weights, strict=True)], **about}
    elif isinstance(record, Document):
        yield from (_passage(passage) | _grades(record.fields or {}) for passage in record.passages)
    elif record.weights:
        mask = [0.0] * len(record.prompt) + list(map(float, record.weights))
        yield {"input_ids": record.prompt + record.completion, "loss_mask": mask}
    else:
        yield {"prompt_ids": record.prompt, "completion_ids": record.completion}


def _grades(keys: dict[str, Any]) -> dict[str, float]:
    """The record's scores, which say how good its answers are to whoever reads the rows."""
    grades = {}
    for key in keys.keys() & SCORE_KEYS:
        with suppress(Reject):
            grades[key] = number(key, keys[key])
    return dict(sorted(grades.items()))


def _scored(group: Group, recipe: Recipe) -> dict[str, Any]:
    """A reader would take an assistant's message that closes the context for a copy of an answer, so it opens each."""
    context = [group.chat.messages[at] for at in group.history]
    shared = max((at for at, message in enumerate(context, 1) if message.role != "assistant"), default=len(context))
    completions = [
        {
            "completion": [
                _message(one, 1 if one.weight is None else one.weight, group.chat) for one in chat.messages[shared:]
            ],
            **({"label": bool(answer.score)} if OBJECTIVES[recipe.objective].has_labels else {"score": answer.score}),
        }
        for answer, chat in zip(group.answers, group.chats(group.history), strict=True)
    ]
    return {"messages": [_message(message, 1, group.chat) for message in context[:shared]], "completions": completions}


def _passage(passage: Passage) -> dict[str, Any]:
    runs = groupby((span for span in passage.spans if span.text), lambda span: span.weight > 0)
    segments: Any = [{"text": "".join(span.text for span in run), "label": trained} for trained, run in runs]
    match [segment["label"] for segment in segments]:
        case [True]:
            return {"text": segments[0]["text"]}
        case [False, True]:
            return {"prompt": segments[0]["text"], "completion": segments[1]["text"]}
    return {"segments": segments}


def _content(text: str, images: dict[str, Any] | None) -> str | list[dict[str, Any]]:
    """The text, or parts where it has images. Each is embedded, so that the file stands alone."""
    if not (images and MARK.search(text)):
        return text
    return [
        {"type": "image_url", "image_url": {"url": _uri(images[one])}}
        if one in images
        else {"type": "text", "text": one}
        for one in MARK.split(text)
        if one
    ]


def _uri(image: Image) -> str:
    assert image.data is not None
    return data_uri(image.data, "image/" + image.name.rpartition(".")[2].replace("jpg", "jpeg"))


def _has_parts(row: dict[str, Any]) -> bool:
    later = (message for answer in row.get("completions", ()) for message in answer["completion"])
    return any(isinstance(message["content"], list) for message in (*row.get("messages", ()), *later))


def _message(message: Message, weight: float, chat: Chat) -> dict[str, Any]:
    content = _content(message.content, chat.images)
    row: dict[str, Any] = {"role": message.role, "content": content, **(message.extra or {})}
    if message.reasoning:
        row["reasoning_content"] = message.reasoning
    if message.tool_calls:
        row["tool_calls"] = [call | {"function": _function(call["function"])} for call in message.tool_calls]
    if message.parts:
        sizes = [size for size, _ in message.parts.text]
        ends = accumulate(sizes, initial=len(message.content) - sum(sizes))
        row["train_detail"] = [
            {"begin_offset": start, "end_offset": end - 1, "weight": part}
            for (start, end), (_, part) in zip(pairwise(ends), message.parts.text, strict=True)
            if end > start
        ]
    if message.role == "assistant" and weight != 1:
        row["weight"] = weight or 0
    return row


def _function(function: dict[str, Any]) -> dict[str, Any]:
    """The arguments stay an object, as templates take them. Its JSON is made here, to keep the file's own digits."""
    return function | {"arguments": _Json(as_written(function.get("arguments")))}


class _Json(bytes):
    """A value's JSON, which is put in the row when its file's format is known."""


def _written(value: Any, as_json: Callable[[bytes], Any]) -> Any:
    """A row, with what `as_json` makes of each `_Json` in it."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_written(one, as_json) for one in value]
    if isinstance(value, dict):
        return {key: _written(one, as_json) for key, one in value.items()}
    return as_json(bytes(value)) if isinstance(value, _Json) else value
