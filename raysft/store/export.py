"""A store's samples as JSON lines."""

from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from raysft.store.reader import Store
from raysft.types import Side


def export_lines(store: Store, sides: Sequence[Side]) -> Iterator[bytes]:
    """A line for each sample. Token trees are unfolded, and `weights` is there if any in the store is not 1."""
    for side in sides:
        for sample in store.samples(side):
            row: dict[str, Any] = {"input_ids": sample.ids, "labels": sample.labels()}
            if store.manifest.weighted:
                row["weights"] = sample.weights()
            row |= {"source": sample.source, "line": sample.line}
            if len(sides) > 1:
                row["side"] = side
            if sample.fields:
                row["fields"] = sample.fields
            yield orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)
