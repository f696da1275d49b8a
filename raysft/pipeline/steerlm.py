"""`convert steerlm`: OpenAssistant trees to NeMo's training and validation files.

The order of the output is a permutation of the trees that needs only their number. So workers flatten the trees, the
driver counts them and draws the permutation, Ray Data sorts by it, and the driver writes what streams out.
"""

import json
import pickle
import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import ray

from raysft import storage
from raysft.errors import RaysftError, Reject
from raysft.formats.context import context_of
from raysft.formats.entries import as_row
from raysft.formats.openassistant import is_tree
from raysft.formats.steerlm import nemo_records
from raysft.pipeline.cluster import connect
from raysft.pipeline.preflight import check_visible, check_writable
from raysft.reading.files import list_source
from raysft.reading.pieces import rows_of
from raysft.reading.splits import read_splits
from raysft.reading.units import Unit, count_lines, numbered, plan_units
from raysft.recipe.schema import Recipe

_TREES = pa.schema(
    {
        "unit": pa.int64(),
        "split": pa.int64(),
        "tree": pa.int64(),  # its place among the split's trees, or -1 for a record that is none
        "text": pa.large_binary(),
        "paths": pa.int64(),
        "languages": pa.list_(pa.string()),
        "refusal": pa.binary(),
        "failure": pa.string(),  # of a whole file
    }
)


@dataclass
class Conversion:
    trees: int = 0
    paths: int = 0
    lines: dict[str, int] = field(default_factory=dict)
    """The records in each file that was written."""
    languages: set[str] = field(default_factory=set)
    refusals: Counter[str] = field(default_factory=Counter)
    """By reason. Each is listed in `PREFIX_rejects.jsonl`."""


def convert(recipe: Recipe, prefix: str, ratio: float, seed: int) -> Conversion:
    """Convert the recipe's one source."""
    source = recipe.sources[0]
    files = list_source(source)
    units = plan_units(source, files, recipe)
    check_writable(_folder(prefix))
    with connect(recipe.address):
        check_visible([files[0].location], None)
        count = ray.remote(count_lines)
        units = list(numbered(units, ray.get([count.remote(unit) for unit in units if unit.ranged])))
        trees = _flattened(units, recipe)
        done, firsts, refusals = _counted(trees)
        if not done.paths:
            first = (
                " The first refusal: {source}:{line}: {detail}".format(**orjson.loads(refusals[0])) if refusals else ""
            )
            raise RaysftError(f"{source.name} has no OpenAssistant tree with a reply.{first}")
        order = list(range(done.trees))
        random.Random(seed).shuffle(order)
        places = ray.put(np.argsort(order))
        placed = trees.map_batches(_placed, batch_format="pyarrow", batch_size=None, fn_args=[firsts, [places]])
        done.lines = _write(placed.sort("place"), prefix, int(done.trees * ratio))
    if refusals:
        storage.write_bytes(_location(prefix, "rejects"), b"".join(refusals))
    else:
        storage.delete(_location(prefix, "rejects"))
    return done


def _flattened(units: list[Unit], recipe: Recipe) -> Any:
    items = [{"unit": at, "plan": pickle.dumps(unit)} for at, unit in enumerate(units)]
    planned = ray.data.from_items(items, override_num_blocks=len(items))
    planned.context.execution_options.preserve_order = True
    planned.context.target_max_block_size = recipe.split_bytes
    # Materializing keeps the two steps apart, so that the splits of one compressed file are flattened on every core.
    splits = planned.map_batches(_read, batch_format="pyarrow", batch_size=None, fn_args=[recipe]).materialize()
    return splits.map_batches(_flatten, batch_format="pyarrow", batch_size=None, fn_args=[recipe]).materialize()


def _read(batch: pa.Table, recipe: Recipe) -> Iterator[pa.Table]:
    """A file's fault travels as data: raised here, Ray would print it with a traceback."""
    schema = pa.schema({"unit": pa.int64(), "split": pa.large_binary(), "failure": pa.string()})
    for row in batch.to_pylist():
        try:
            for split in read_splits(pickle.loads(row["plan"]), recipe.sources[0], recipe):
                yield pa.Table.from_pylist([{"unit": row["unit"], "split": pickle.dumps(split)}], schema)
        except RaysftError as error:
            yield pa.Table.from_pylist([{"unit": row["unit"], "failure": str(error)}], schema)


def _flatten(batch: pa.Table, recipe: Recipe) -> pa.Table:
    context, found = context_of(recipe.sources[0], recipe), []
    for item in batch.to_pylist():
        if item["failure"]:
            found.append({"failure": item["failure"]})
            continue
        split, trees = pickle.loads(item["split"]), 0
        for piece in split.pieces:
            for line, given in rows_of(piece, recipe.limits):
                own = {"unit": item["unit"], "split": split.index, "tree": -1, "paths": 0, "languages": []}
                try:
                    row = as_row(given, context)
                    if not is_tree(row) and not ("role" in row and "text" in row) and "message_tree_id" not in row:
                        raise Reject("unknown_format", "it is no OpenAssistant tree: it has no `prompt` or `replies`.")
                    own["tree"], trees = trees, trees + 1
                    records, languages = nemo_records(row, context)
                    lines = [json.dumps(record, ensure_ascii=False).encode() + b"\n" for record in records]
                    own |= {"text": b"".join(lines), "paths": len(lines), "languages": sorted(languages)}
                except Reject as refusal:
                    listed = {"source": piece.name, "line": line, "reason": refusal.reason, "detail": refusal.detail}
                    own["refusal"] = orjson.dumps(listed, option=orjson.OPT_APPEND_NEWLINE)
                found.append(own)
    return pa.Table.from_pylist(found, _TREES)


def _counted(trees: Any) -> tuple[Conversion, dict[tuple[int, int], int], list[bytes]]:
    """The totals, the number of each split's first tree, and the refusals."""
    done, refusals = Conversion(), []
    counts: Counter[tuple[int, int]] = Counter()
    small = trees.select_columns([name for name in _TREES.names if name != "text"])
    for batch in small.iter_batches(batch_format="pyarrow", batch_size=10_000):
        for row in batch.to_pylist():
            if row["failure"]:
                raise RaysftError(row["failure"])
            counts[row["unit"], row["split"]] += row["tree"] >= 0
            done.paths += row["paths"]
            done.languages.update(row["languages"])
            if row["refusal"]:
                refusals.append(row["refusal"])
                done.refusals[orjson.loads(row["refusal"])["reason"]] += 1
    firsts = {}
    for split in sorted(counts):
        firsts[split], done.trees = done.trees, done.trees + counts[split]
    return done, firsts, refusals


def _placed(batch: pa.Table, firsts: dict[tuple[int, int], int], places: list[ray.ObjectRef]) -> pa.Table:
    batch = batch.filter(batch["paths"].to_numpy() > 0)
    keys = zip(*(batch[name].to_pylist() for name in ("unit", "split", "tree")), strict=True)
    numbers = np.array([firsts[unit, split] + tree for unit, split, tree in keys], np.int64)
    return batch.select(["text", "paths"]).append_column("place", pa.array(ray.get(places[0])[numbers]))


def _write(ordered: Any, prefix: str, train_trees: int) -> dict[str, int]:
    lines = [0, 0]
    with storage.open_write(_location(prefix, "train")) as train, storage.open_write(_location(prefix, "val")) as val:
        for batch in ordered.iter_batches(batch_format="pyarrow", batch_size=256):
            for row in batch.to_pylist():
                held_out = row["place"] >= train_trees
                (val if held_out else train).write(row["text"])
                lines[held_out] += row["paths"]
    return {output_name(prefix, "train"): lines[0], output_name(prefix, "val"): lines[1]}


def _folder(prefix: str) -> str:
    return re.sub(r"/[^/?]*(\?\w+=.*)?$", r"/\1", _location(prefix, "train"), count=1)


def _path(prefix: str, side: str) -> str:
    base, mark, query = prefix.partition("?") if storage.is_url(prefix) else (prefix, "", "")
    return f"{base}_{side}.jsonl{mark}{query}"


def _location(prefix: str, side: str) -> str:
    return storage.locate(_path(prefix, side))


def output_name(prefix: str, side: str) -> str:
    return storage.redact(_path(prefix, side))
