"""Packing for the peers that have none of their own, in the columns that TRL uses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from benchmarks.peers import MAX_LENGTH
from raysft.packing.bins import best_fit_decreasing


def packed(ids: Sequence[NDArray[np.int32]], masks: Sequence[NDArray[Any]]) -> pa.Table:
    bins = best_fit_decreasing([min(len(sample), MAX_LENGTH) for sample in ids], MAX_LENGTH)
    tokens = [np.concatenate([ids[item][:MAX_LENGTH] for item in items]) for items in bins]
    trained = [np.concatenate([masks[item][:MAX_LENGTH] for item in items]) for items in bins]
    return pa.table(
        {
            "input_ids": tokens,
            "labels": [np.where(mask, pack, -100) for pack, mask in zip(tokens, trained, strict=True)],
            "seq_lengths": [[min(len(ids[item]), MAX_LENGTH) for item in items] for items in bins],
        }
    )
