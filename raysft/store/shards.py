"""Define the columns of a shard, and convert packs to and from an Arrow table with a row for each pack.

A pack's `input_ids` are divided into runs: consecutive tokens with one loss weight, which follow the tokens of their
parent run, or nothing if the parent is -1. A sample is the path from a root to the end of its `run`, so the samples of
a token tree share runs. Its targets are the ranges of that path that it trains.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raysft.objectives import OBJECTIVES
from raysft.packing.runs import PackColumns
from raysft.ragged import Indices, Objects, bounds_of, in_arrow, owners_of, starts_of
from raysft.samples.columns import NO_GROUP, SampleColumns
from raysft.samples.scored.group_counts import AnswerColumns
from raysft.store.arrays import boolean_array, list_array, string_array
from raysft.types import AnswerPart, Image, ImageSpan, Member, ObjectiveName, Pack

_TARGET = pa.struct([("start", pa.int32()), ("end", pa.int32()), ("weight", pa.float32())])
_FIELDS = pa.map_(pa.string(), pa.float64())
_SAMPLE = pa.struct(
    [
        ("source", pa.string()),
        ("line", pa.int64()),
        ("run", pa.int32()),
        ("targets", pa.list_(_TARGET)),
        ("fields", _FIELDS),
    ]
)
SCHEMA = pa.schema(
    [
        ("input_ids", pa.list_(pa.int32())),
        ("run_length", pa.list_(pa.int32())),
        ("run_parent", pa.list_(pa.int32())),
        ("run_weight", pa.list_(pa.float32())),
        ("samples", pa.list_(_SAMPLE)),
    ]
)

_ANSWER_PART = pa.struct(
    [
        ("group", pa.int32()),
        ("answer", pa.int32()),
        ("score", pa.float64()),
        ("closes", pa.bool_()),
        ("mismatch", pa.list_(pa.int32())),
    ]
)
_GROUP_COLUMNS = pa.schema([("parts", pa.list_(_ANSWER_PART)), ("groups", pa.int32()), ("best_tokens", pa.int32())])
"""Packs of groups also have each sample's part in its answer, and the counts that a step's loss is divided by."""

_IMAGE = pa.struct(
    [
        ("sample", pa.int32()),
        ("start", pa.int32()),
        ("end", pa.int32()),
        ("name", pa.string()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("patches", pa.int32()),
    ]
)
_IMAGE_COLUMNS = pa.schema([("images", pa.list_(_IMAGE)), ("patches", pa.int64())])
"""Packs with images also have each image of each sample, and the number of patches in the distinct images."""

_IDS_WITHOUT_NULLS = pa.field("input_ids", pa.list_(pa.field("item", pa.int32(), nullable=False)), nullable=False)
"""Parquet writes ids far faster if it knows that none is null."""
_GROUP_TOKENS = 1 << 18
_MOST_GROUP_PACKS = 64


def group_packs(pack_length: int) -> int:
    """Return the number of packs in a row group, which is the least that a loader can read.

    It is small enough for packs to be mixed well, and large compared with the shard's footer.
    """
    return max(1, min(_MOST_GROUP_PACKS, _GROUP_TOKENS // pack_length))


def empty_table(objective: ObjectiveName) -> pa.Table:
    if OBJECTIVES[objective].has_groups:
        return pa.schema([*SCHEMA, *_GROUP_COLUMNS]).empty_table()
    return SCHEMA.empty_table()


def join_columns(left: pa.Table, right: pa.Table) -> pa.Table:
    return pa.Table.from_arrays([*left.columns, *right.columns], schema=pa.schema([*left.schema, *right.schema]))


def concat_pack_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenate tables of packs, even if only some of them have the columns for images."""
    return pa.concat_tables(tables, promote_options="default")


def image_names(packs: pa.Table) -> set[str]:
    names: set[str] = set()
    if "images" in packs.column_names:
        for chunk in packs["images"].chunks:
            names.update(chunk.flatten().field("name").to_pylist())
    return names


def to_table(packs: PackColumns) -> pa.Table:
    """Return the packs as a table. It has the columns for groups and for images only if some sample needs them."""
    samples = packs.samples
    columns = [
        list_array(packs.token_counts, in_arrow(packs.ids)),
        list_array(packs.run_counts, in_arrow(packs.run_lengths, np.int32)),
        list_array(packs.run_counts, in_arrow(packs.run_parents, np.int32)),
        list_array(packs.run_counts, in_arrow(packs.run_weights, np.float32)),
        list_array(packs.sample_counts, _sample_array(samples, packs.last_runs)),
    ]
    table = pa.Table.from_arrays(columns, schema=SCHEMA)
    if (samples.about.groups != NO_GROUP).any():
        table = join_columns(table, _group_columns(samples, packs.sample_counts))
    if any(extras.images for _, extras in samples.extras):
        table = join_columns(table, _image_columns(samples, packs.sample_counts))
    return table


def _sample_array(samples: SampleColumns, last_runs: Indices) -> pa.Array:
    targets = samples.targets
    target_columns = [
        in_arrow(targets.starts, np.int32),
        in_arrow(targets.ends, np.int32),
        in_arrow(targets.weights, np.float32),
    ]
    if any(extras.fields for _, extras in samples.extras):
        fields = pa.array([extras.fields if extras else None for extras in samples.about.extras], _FIELDS)
    else:
        fields = pa.nulls(len(samples), _FIELDS)
    columns = [
        string_array(samples.about.sources.tolist()),
        in_arrow(samples.about.lines, np.int64),
        in_arrow(last_runs, np.int32),
        list_array(targets.counts, pa.StructArray.from_arrays(target_columns, fields=list(_TARGET))),
        fields,
    ]
    return pa.StructArray.from_arrays(columns, fields=list(_SAMPLE))


def _group_columns(samples: SampleColumns, sample_counts: Indices) -> pa.Table:
    about = samples.about
    pack_count = len(sample_counts)
    pack_of_sample = owners_of(sample_counts)

    # A pack's groups are numbered from 0, in the order of their first samples.
    _, first_samples, group_of_sample = np.unique(about.groups, return_index=True, return_inverse=True)
    group_counts = np.bincount(pack_of_sample[first_samples], minlength=pack_count)
    group_ranks = np.argsort(np.argsort(first_samples))
    groups_in_pack = group_ranks[group_of_sample] - starts_of(group_counts)[pack_of_sample]

    mismatch_type = _ANSWER_PART.field("mismatch").type
    if any(extras.mismatch is not None for _, extras in samples.extras):
        mismatches = pa.array([extras.mismatch if extras else None for extras in about.extras], mismatch_type)
    else:
        mismatches = pa.nulls(len(samples), mismatch_type)
    part_columns = [
        in_arrow(groups_in_pack, np.int32),
        in_arrow(about.answers, np.int32),
        in_arrow(about.scores),
        boolean_array(about.closes),
        mismatches,
    ]
    parts = list_array(sample_counts, pa.StructArray.from_arrays(part_columns, fields=list(_ANSWER_PART)))

    answers = AnswerColumns.of(samples)
    tokens_if_best = np.where(answers.are_best(), answers.tokens, 0)
    best_tokens = np.bincount(pack_of_sample[answers.first_samples], tokens_if_best, pack_count)
    columns = [parts, in_arrow(group_counts, np.int32), in_arrow(best_tokens, np.int32)]
    return pa.Table.from_arrays(columns, schema=_GROUP_COLUMNS)


def _image_columns(samples: SampleColumns, sample_counts: Indices) -> pa.Table:
    extras_by_pack = np.split(samples.about.extras, bounds_of(sample_counts)[1:-1])
    return pa.Table.from_pylist([_image_row(extras) for extras in extras_by_pack], _IMAGE_COLUMNS)


def _image_row(extras_by_sample: Objects) -> dict[str, Any]:
    images = []
    patches_by_image = {}
    for index, extras in enumerate(extras_by_sample):
        if not extras:
            continue
        for span in extras.images:
            images.append(
                {
                    "sample": index,
                    "start": span.start,
                    "end": span.end,
                    "name": span.image.name,
                    "width": span.image.width,
                    "height": span.image.height,
                    "patches": span.patches,
                }
            )
            patches_by_image[span.image] = span.patches
    return {"images": images, "patches": sum(patches_by_image.values())}


def to_parquet(packs: pa.Table, row_group_packs: int) -> bytes:
    buffer = pa.BufferOutputStream()
    pq.write_table(
        _with_ids_field(packs, _IDS_WITHOUT_NULLS),
        buffer,
        row_group_size=row_group_packs,
        compression="zstd",
        compression_level=1,
        use_dictionary=["samples.list.element.source"],
        column_encoding={"input_ids.list.element": "BYTE_STREAM_SPLIT"},
        write_batch_size=65_536,
        write_statistics=False,
        store_schema=False,
        write_page_checksum=True,
    )
    return bytes(buffer.getvalue())


def with_nullable_ids(packs: pa.Table) -> pa.Table:
    """Give a table that was read from Parquet the type of ids that `SCHEMA` has."""
    return _with_ids_field(packs, SCHEMA.field("input_ids"))


def _with_ids_field(packs: pa.Table, field: pa.Field) -> pa.Table:
    chunks = [chunk.view(field.type) for chunk in packs[0].chunks]
    return packs.set_column(0, field, pa.chunked_array(chunks, field.type))


def from_table(table: pa.Table) -> list[Pack]:
    """Return the packs of a table that has a shard's columns. Their arrays are read-only views of the table."""
    names = [name for name in (*SCHEMA.names, "parts", "images") if name in table.column_names]
    packs = []
    for batch in table.select(names).to_batches():
        rows = zip(
            _numpy_cells(batch["input_ids"]),
            _numpy_cells(batch["run_length"]),
            _numpy_cells(batch["run_parent"]),
            _numpy_cells(batch["run_weight"]),
            _arrow_cells(batch, "samples"),
            _arrow_cells(batch, "parts"),
            _arrow_cells(batch, "images"),
            strict=True,
        )
        for ids, run_lengths, run_parents, run_weights, samples, parts, images in rows:
            packs.append(Pack(ids, run_lengths, run_parents, run_weights, _LazyMembers(samples, parts, images)))
    return packs


def _numpy_cells(column: pa.Array) -> list[Any]:
    """Return each row of a column of lists of numbers."""
    values = column.values.to_numpy()
    return [values[start:end] for start, end in pairwise(column.offsets.to_pylist())]


def _arrow_cells(batch: pa.RecordBatch, name: str) -> list[Any]:
    """Return each row of a column of lists, or a None for each row if there is no such column."""
    if name not in batch.column_names:
        return [None] * len(batch)
    column = batch[name]
    values = column.values
    return [values[start:end] for start, end in pairwise(column.offsets.to_pylist())]


class _LazyMembers(Sequence[Member]):
    """This leaves a pack's samples in Arrow until they are asked for, since training mostly needs only the runs."""

    def __init__(self, samples: pa.Array, parts: pa.Array | None, images: pa.Array | None) -> None:
        self._samples = samples
        self.parts = parts
        self.images = images

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __iter__(self) -> Iterator[Member]:
        parts = self.parts.to_pylist() if self.parts else [None] * len(self)
        spans_by_sample = self._image_spans()
        for index, (row, part) in enumerate(zip(self._samples.to_pylist(), parts, strict=True)):
            targets = [(target["start"], target["end"], target["weight"]) for target in row["targets"]]
            member = Member(row["run"], targets, row["source"], row["line"])
            if row["fields"]:
                member.fields = dict(row["fields"])
            member.images = spans_by_sample.get(index, ())
            if part:
                mismatch = np.array(part["mismatch"], np.int32) if part["mismatch"] else None
                member.group = part["group"]
                member.score = part["score"]
                member.part = AnswerPart(part["answer"], part["closes"], mismatch)
            yield member

    def _image_spans(self) -> dict[int, list[ImageSpan]]:
        spans_by_sample = defaultdict(list)
        if self.images:
            for row in self.images.to_pylist():
                image = Image(row["name"], row["width"], row["height"])
                spans_by_sample[row["sample"]].append(ImageSpan(row["start"], row["end"], image, row["patches"]))
        return spans_by_sample

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling an Arrow slice would copy the whole buffer behind it.
        return list, (list(self),)


def has_groups(pack: Pack) -> bool:
    """Return whether the pack's samples are in groups, without making objects of a stored pack's samples."""
    if isinstance(pack.members, _LazyMembers):
        return pack.members.parts is not None
    return any(member.part for member in pack.members[:1])


def has_image_columns(pack: Pack) -> bool:
    """Return whether any of the pack's samples has an image, without making objects of a stored pack's samples."""
    if isinstance(pack.members, _LazyMembers):
        return bool(pack.members.images)
    return any(member.images for member in pack.members)
