"""Turn a store's samples into plain rows, and write rows to the file that a command's `--to` names."""

import gzip
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from fnmatch import fnmatch
from itertools import islice
from typing import IO, Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from raysft import files
from raysft.errors import UsageError
from raysft.images.places import image_file
from raysft.objectives import OBJECTIVES
from raysft.samples.scored.group_counts import answers_of, best_answers
from raysft.store.manifest import MANIFEST, REJECTS
from raysft.store.reader import Store
from raysft.types import Sample, Side


def stored_rows(store: Store, sides: Sequence[Side]) -> Iterator[dict[str, Any]]:
    """Yield a row for each sample. With more than one side, each row also says its `side`."""
    for side in sides:
        for row in _rows_of_side(store, side):
            if len(sides) > 1:
                row["side"] = side
            yield row


def _rows_of_side(store: Store, side: Side) -> Iterator[dict[str, Any]]:
    samples = store.samples(side)
    if OBJECTIVES[store.objective].has_groups:
        # The samples of a group need not be neighbours, but they are in one pack.
        for pack in store.packs(side):
            yield from sample_rows(store, list(islice(samples, len(pack.members))))
    else:
        for sample in samples:
            yield _sample_row(store, sample, is_best=False)


def sample_rows(store: Store, samples: Sequence[Sample]) -> list[dict[str, Any]]:
    """Return a row for each of these samples, which must include every sample of their groups."""
    best_samples: set[int] = set()
    for group in answers_of(samples):
        for answer in best_answers(group):
            best_samples.update(answer.samples)
    return [_sample_row(store, sample, is_best=index in best_samples) for index, sample in enumerate(samples)]


def _sample_row(store: Store, sample: Sample, *, is_best: bool) -> dict[str, Any]:
    row: dict[str, Any] = {"input_ids": sample.ids, "labels": sample.labels()}
    if store.manifest.weighted:
        row["weights"] = sample.weights()
    row |= {"source": sample.source, "line": sample.line}
    if store.has_images:
        row["images"] = [image_file(span.image.name) for span in sample.images]
    if sample.part:
        row |= {"group": sample.group, "answer": sample.part.answer, "score": sample.score, "best": is_best}
    if sample.fields:
        row["fields"] = sample.fields
    return row


def sample_schema(store: Store, more: Mapping[str, str]) -> pa.Schema:
    """Return the columns of `sample_rows`, followed by `more`, which maps a column to the name of its Arrow type."""
    columns = {"input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int64())}
    if store.manifest.weighted:
        columns["weights"] = pa.list_(pa.float32())
    columns |= {"source": pa.string(), "line": pa.int64()}
    if store.has_images:
        columns["images"] = pa.list_(pa.string())
    if OBJECTIVES[store.objective].has_groups:
        columns |= {"group": pa.int64(), "answer": pa.int64(), "score": pa.float64(), "best": pa.bool_()}
    if store.manifest.fields:
        columns["fields"] = pa.struct(dict.fromkeys(store.manifest.fields, pa.float64()))
    for name, type_name in more.items():
        columns[name] = pa.type_for_alias(type_name)
    return pa.schema(columns)


_UNWRITTEN_EXTENSIONS = (".csv", ".tsv", ".arrow", ".feather", ".bz2", ".xz", ".zip")
_ROW_GROUP_ROWS = 2_000


def write_rows(to: str, rows: Iterable[dict[str, Any]], schema: pa.Schema) -> int:
    """Write the rows in the format that the extension of `to` names, and return their number.

    Parquet gets this schema. Anything else is JSON lines: plain, `.gz` or `.zst`, or on stdout if `to` is `-`.
    """
    with ExitStack() as stack:
        file: Any = sys.stdout.buffer
        if to != "-":
            file = stack.enter_context(files.open_write(files.locate(to)))
        if is_parquet(to):
            return _write_parquet(file, iter(rows), schema)
        if _extension(to) in (".gz", ".gzip"):
            file = stack.enter_context(gzip.GzipFile(filename="", mode="wb", compresslevel=6, fileobj=file, mtime=0))
        elif _extension(to) in (".zst", ".zstd"):
            file = stack.enter_context(zstandard.open(file, "wb", closefd=False))
        return _write_json_lines(file, rows)


def _write_parquet(file: IO[bytes], rows: Iterator[dict[str, Any]], schema: pa.Schema) -> int:
    count = 0
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        storage_schema = pa.schema({field.name: _storage_type(field.type) for field in schema})
        while row_group := list(islice(rows, _ROW_GROUP_ROWS)):
            writer.write_table(pa.Table.from_pylist(row_group, storage_schema).cast(schema))
            count += len(row_group)
    return count


def _storage_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return the type with text in place of Arrow's JSON type, which pyarrow does not build from Python's values."""
    if pa.types.is_struct(arrow_type):
        return pa.struct({field.name: _storage_type(field.type) for field in arrow_type})
    if pa.types.is_list(arrow_type):
        return pa.list_(_storage_type(arrow_type.value_type))
    return getattr(arrow_type, "storage_type", arrow_type)


def _write_json_lines(file: IO[bytes], rows: Iterable[dict[str, Any]]) -> int:
    count = 0
    for row in rows:
        file.write(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE))
        count += 1
    return count


def is_parquet(to: str) -> bool:
    return _extension(to) in (".parquet", ".pq")


def _extension(to: str) -> str:
    path = to.partition("?")[0] if files.is_url(to) else to
    return os.path.splitext(path)[1].lower()


def check_target(to: str, inputs: Iterable[str]) -> None:
    """Raise if `to` names a format that is not written, a folder, or an existing file among the inputs.

    Each of `inputs` is a file, a folder or a glob.
    """
    if to == "-":
        return
    shown = files.redact(to)
    if _extension(to) in _UNWRITTEN_EXTENSIONS:
        raise UsageError(f"{shown}: give --to a .jsonl, .jsonl.gz, .jsonl.zst or .parquet file.")
    existing = files.info(files.locate(to))
    if not existing:
        return
    if existing.is_folder:
        raise UsageError(f"{shown} is a folder. Give --to the name of a file.")
    for path in inputs:
        if _lies_in(to, path):
            raise UsageError(f"{shown} is an input ({files.redact(path)}). Give --to another file.")


def check_folder(to: str, inputs: Iterable[str]) -> None:
    """Raise if `to` looks like a file, or lies among the inputs, where `prepare` would take its files for data."""
    shown = files.redact(to)
    if to == "-" or is_parquet(to) or _extension(to) in (".jsonl", ".json", ".gz", ".zst", *_UNWRITTEN_EXTENSIONS):
        raise UsageError(f"--for writes a folder, and {shown} names a file. Give --to a folder.")
    for path in inputs:
        if _lies_in(to, path):
            raise UsageError(f"{shown} lies in an input ({files.redact(path)}). Give --to another folder.")


def _lies_in(output: str, input_path: str) -> bool:
    roots = [_comparable(input_path).rstrip("/")]
    if not (files.is_url(input_path) or os.path.isabs(input_path)):
        # A store records a relative path as it was typed, maybe in another working folder.
        tail = re.sub(r"^(\.\.?/|~/)*", "", input_path).strip("/.")
        if tail:
            roots.append(f"*/{tail}")
    path = _comparable(output)
    return any(path == root or fnmatch(path, root) or fnmatch(path, f"{root}/*") for root in roots)


def _comparable(path: str) -> str:
    """Return a URL without its credentials and query, or a local path with its links resolved."""
    if files.is_url(path):
        return files.redact(path).partition("?")[0]
    return os.path.realpath(files.locate(path))


def inputs_of(store: Store) -> list[str]:
    """Return the paths that an export must not write to: all that the store was made from, and its own files."""
    paths: list[str] = []
    for key in ("sources", "eval", "decontaminate"):
        paths.extend(source["path"] for source in store.manifest.recipe.get(key, ()))
    for name in (MANIFEST, REJECTS, "train", "eval", "work", "images", "scores", store.manifest.tokenizer.folder):
        paths.append(files.join(store.path, name))
    return paths
