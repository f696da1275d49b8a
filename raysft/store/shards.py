"""Packs as Arrow rows, and shards as Parquet files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from raysft.objectives import OBJECTIVES
from raysft.packing.runs import PackColumns
from raysft.ragged import Indices, Objects, bounds_of, in_arrow, owners_of, starts_of
from raysft.samples.columns import NO_GROUP, SampleColumns
from raysft.samples.scored.group_counts import AnswerColumns
from raysft.store.arrays import booleans, lists, strings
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
_PART = pa.struct(
    [
        ("group", pa.int32()),
        ("answer", pa.int32()),
        ("score", pa.float64()),
        ("closes", pa.bool_()),
        ("mismatch", pa.list_(pa.int32())),
    ]
)
GROUP_COLUMNS = pa.schema([("parts", pa.list_(_PART)), ("groups", pa.int32()), ("best_tokens", pa.int32())])
"""What packs of groups have beside: a part for each sample, and the counts that a step's loss is divided by."""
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
IMAGE_COLUMNS = pa.schema([("images", pa.list_(_IMAGE)), ("patches", pa.int64())])
"""What packs with images have beside: each image of each sample, and the patches of the distinct ones."""
_NO_NULLS = pa.list_(pa.field("item", pa.int32(), nullable=False))
"""Parquet writes ids far faster where it knows that none is null."""
_GROUP_TOKENS = 1 << 18


def group_packs(pack_length: int) -> int:
    """Packs in a row group, the least that a loader can read: small for mixing, large beside the shard's footer."""
    return max(1, min(64, _GROUP_TOKENS // pack_length))


def empty_table(objective: ObjectiveName) -> pa.Table:
    return (SCHEMA if not OBJECTIVES[objective].has_groups else pa.schema([*SCHEMA, *GROUP_COLUMNS])).empty_table()


def to_table(packs: PackColumns) -> pa.Table:
    samples = packs.samples
    runs = (packs.run_lengths, np.int32), (packs.run_parents, np.int32), (packs.run_weights, np.float32)
    columns = [
        lists(packs.token_counts, in_arrow(packs.ids)),
        *(lists(packs.run_counts, in_arrow(values, kind)) for values, kind in runs),
        lists(packs.sample_counts, _samples(samples, packs.last_runs)),
    ]
    table = pa.Table.from_arrays(columns, schema=SCHEMA)
    if (samples.about.groups != NO_GROUP).any():
        table = beside(table, _group_columns(samples, packs.sample_counts))
    if any(extras.images for _, extras in samples.extras):
        of_packs = np.split(samples.about.extras, bounds_of(packs.sample_counts)[1:-1])
        table = beside(table, pa.Table.from_pylist(list(map(_image_cells, of_packs)), IMAGE_COLUMNS))
    return table


def beside(table: pa.Table, more: pa.Table) -> pa.Table:
    return pa.Table.from_arrays([*table.columns, *more.columns], schema=pa.schema([*table.schema, *more.schema]))


def end_to_end_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Packs of text and packs with images in one table."""
    return pa.concat_tables(tables, promote_options="default")


def _samples(samples: SampleColumns, last_runs: Indices) -> pa.Array:
    targets = samples.targets
    cells = [
        in_arrow(targets.starts, np.int32),
        in_arrow(targets.ends, np.int32),
        in_arrow(targets.weights, np.float32),
    ]
    fields = pa.nulls(len(samples), _FIELDS)
    if any(extras.fields for _, extras in samples.extras):
        fields = pa.array([extras and extras.fields for extras in samples.about.extras], _FIELDS)
    columns = [
        strings(samples.about.sources.tolist()),
        in_arrow(samples.about.lines, np.int64),
        in_arrow(last_runs, np.int32),
        lists(targets.counts, pa.StructArray.from_arrays(cells, fields=list(_TARGET))),
        fields,
    ]
    return pa.StructArray.from_arrays(columns, fields=list(_SAMPLE))


def count_tokens(packs: pa.Table) -> int:
    return sum(len(chunk.flatten()) for chunk in packs["input_ids"].chunks)


def of_targets(packs: pa.Table, name: str) -> NDArray:
    """The `start`, `end` or `weight` of every target."""
    cells = [chunk.flatten().field("targets").flatten().field(name) for chunk in packs["samples"].chunks]
    return np.concatenate(list(map(np.from_dlpack, cells)))


def _group_columns(samples: SampleColumns, sample_counts: Indices) -> pa.Table:
    """A pack's groups are numbered from 0, in the order of their first samples."""
    about = samples.about
    packs = owners_of(sample_counts)
    _, firsts, groups = np.unique(about.groups, return_index=True, return_inverse=True)
    group_counts = np.bincount(packs[firsts], minlength=len(sample_counts))
    numbers = np.argsort(np.argsort(firsts))[groups] - starts_of(group_counts)[packs]
    mismatches = pa.nulls(len(samples), _PART.field("mismatch").type)
    if any(extras.mismatch is not None for _, extras in samples.extras):
        mismatches = pa.array([extras and extras.mismatch for extras in about.extras], mismatches.type)
    cells = [
        in_arrow(numbers, np.int32),
        in_arrow(about.answers, np.int32),
        in_arrow(about.scores),
        booleans(about.closes),
        mismatches,
    ]
    answers = AnswerColumns.of(samples)
    best_tokens = np.bincount(packs[answers.first_samples], answers.tokens * answers.are_best(), len(sample_counts))
    parts = lists(sample_counts, pa.StructArray.from_arrays(cells, fields=list(_PART)))
    columns = [parts, in_arrow(group_counts, np.int32), in_arrow(best_tokens, np.int32)]
    return pa.Table.from_arrays(columns, schema=GROUP_COLUMNS)


def _image_cells(of_samples: Objects) -> dict[str, Any]:
    """From the extras of a pack's samples."""
    spans = [(at, span) for at, extras in enumerate(of_samples) if extras for span in extras.images]
    images = [
        {"sample": at, "start": start, "end": end, "patches": patches}
        | {"name": image.name, "width": image.width, "height": image.height}
        for at, (start, end, image, patches) in spans
    ]
    return {"images": images, "patches": sum({span.image: span.patches for _, span in spans}.values())}


def image_names(packs: pa.Table) -> set[str]:
    if "images" not in packs.column_names:
        return set()
    return {name for chunk in packs["images"].chunks for name in chunk.flatten().field("name").to_pylist()}


class _Members(Sequence[Member]):
    """A pack's samples, left in Arrow until they are wanted: training mostly needs the runs alone."""

    def __init__(self, rows: pa.Array, parts: pa.Array | None = None, images: pa.Array | None = None) -> None:
        self._rows, self.parts, self.images = rows, parts, images

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __iter__(self) -> Iterator[Member]:
        parts = self.parts.to_pylist() if self.parts else [None] * len(self)
        spans = defaultdict(list)
        for one in self.images.to_pylist() if self.images else ():
            image = Image(one["name"], one["width"], one["height"])
            spans[one["sample"]].append(ImageSpan(one["start"], one["end"], image, one["patches"]))
        for at, (row, part) in enumerate(zip(self._rows.to_pylist(), parts, strict=True)):
            targets = [(target["start"], target["end"], target["weight"]) for target in row["targets"]]
            member = Member(row["run"], targets, row["source"], row["line"], dict(row["fields"] or ()) or None)
            member.images = spans.get(at, ())
            if part:
                mismatch = np.array(part["mismatch"], np.int32) if part["mismatch"] else None
                member.group, member.score = part["group"], part["score"]
                member.part = AnswerPart(part["answer"], part["closes"], mismatch)
            yield member

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling an Arrow slice would copy the whole buffer behind it.
        return list, (list(self),)


def has_groups(pack: Pack) -> bool:
    members = pack.members
    return members.parts is not None if isinstance(members, _Members) else any(one.part for one in members[:1])


def has_images(pack: Pack) -> bool:
    members = pack.members
    return bool(members.images) if isinstance(members, _Members) else any(one.images for one in members)


def from_table(table: pa.Table) -> list[Pack]:
    """The packs of a table with the shards' columns. Their arrays are read-only views of it."""
    packs, names = [], [name for name in (*SCHEMA.names, "parts", "images") if name in table.column_names]
    for batch in table.select(names).to_batches():
        cells = []
        for at, column in enumerate(batch.columns):
            values = column.values.to_numpy() if at < 4 else column.values
            cells.append([values[start:end] for start, end in pairwise(column.offsets.to_pylist())])
        for ids, lengths, parents, weights, samples, *more in zip(*cells, strict=True):
            members = _Members(samples, **dict(zip(names[5:], more, strict=True)))
            packs.append(Pack(ids, lengths, parents, weights, members))
    return packs


def with_ids_as(packs: pa.Table, kind: pa.DataType) -> pa.Table:
    field = pa.field("input_ids", kind, nullable=kind != _NO_NULLS)
    return packs.set_column(0, field, pa.chunked_array([one.view(kind) for one in packs[0].chunks], kind))


def to_parquet(packs: pa.Table, group: int) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(
        with_ids_as(packs, _NO_NULLS),
        sink,
        row_group_size=group,
        compression="zstd",
        compression_level=1,
        use_dictionary=["samples.list.element.source"],
        column_encoding={"input_ids.list.element": "BYTE_STREAM_SPLIT"},
        write_batch_size=65_536,
        write_statistics=False,
        store_schema=False,
        write_page_checksum=True,
    )
    return bytes(sink.getvalue())
