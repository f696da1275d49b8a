"""Turn a store's samples into plain rows, for `raysft export` and `inspect`. Token trees are unfolded."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from raysft.images.places import image_file
from raysft.objectives import OBJECTIVES
from raysft.samples.scored.group_counts import answers_of, best_answers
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
