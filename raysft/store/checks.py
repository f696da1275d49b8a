"""What must hold in a table of packs. Every shard is held to it before it is written, and again by `verify`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raysft.ragged import Indices, owners_of, starts_of, sums_of
from raysft.store.arrays import sizes_of, values_of


@dataclass(frozen=True)
class PackLimits:
    max_length: int
    pack_length: int
    vocab_size: int


def fault_in(packs: pa.Table, limits: PackLimits) -> str | None:
    """The first thing that is wrong with the packs, as the end of a sentence about their shard."""
    for batch in packs.to_batches():
        fault = _fault_in_ids(batch, limits) or _fault_in_runs(batch) or _fault_in_samples(batch, limits)
        if fault:
            return fault
    return None


def _fault_in_ids(packs: pa.RecordBatch, limits: PackLimits) -> str | None:
    tokens = sizes_of(packs["input_ids"])
    if (tokens == 0).any():
        return "has a pack with no tokens"
    if (tokens > limits.pack_length).any():
        return f"has a pack of more than {limits.pack_length:,} tokens"
    if (sums_of(values_of(packs["run_length"].flatten()), sizes_of(packs["run_length"])) != tokens).any():
        return "has a pack whose runs do not add up to its tokens"
    # As an unsigned number, a negative id is larger than any vocabulary.
    if values_of(packs["input_ids"].flatten()).view(np.uint32).max(initial=0) >= limits.vocab_size:
        return f"has an id that is not among the tokenizer's {limits.vocab_size:,}"
    return None


def _fault_in_runs(packs: pa.RecordBatch) -> str | None:
    runs = sizes_of(packs["run_length"])
    if (sizes_of(packs["run_parent"]) != runs).any() or (sizes_of(packs["run_weight"]) != runs).any():
        return "has a pack whose runs do not each have a length, a parent and a weight"
    if (values_of(packs["run_length"].flatten()) <= 0).any():
        return "has a run with no tokens"
    parents = values_of(packs["run_parent"].flatten())
    numbers = np.arange(len(parents)) - np.repeat(starts_of(runs), runs)
    if ((parents < -1) | (parents >= numbers)).any():
        return "has a run that does not follow its parent"
    return None


def _fault_in_samples(packs: pa.RecordBatch, limits: PackLimits) -> str | None:
    runs = sizes_of(packs["run_length"])
    pack_of_sample = owners_of(sizes_of(packs["samples"]))
    samples = packs["samples"].flatten()
    last_runs = values_of(samples.field("run"))
    if ((last_runs < 0) | (last_runs >= runs[pack_of_sample])).any():
        return "has a sample that ends in no run of its pack"
    lengths = _path_lengths(packs)[last_runs + starts_of(runs)[pack_of_sample]]
    if (lengths > limits.max_length).any():
        return f"has a sample of more than {limits.max_length:,} tokens"

    target_counts = sizes_of(samples.field("targets"))
    if (target_counts == 0).any():
        return "has a sample that trains nothing"
    targets = samples.field("targets").flatten()
    starts = values_of(targets.field("start"))
    ends = values_of(targets.field("end"))
    earliest = np.roll(ends, 1)
    earliest[starts_of(target_counts)] = 1  # nothing predicts a sample's first token
    if ((starts < earliest) | (ends <= starts) | (ends > np.repeat(lengths, target_counts))).any():
        return "has a target that is empty, overlaps another, or lies outside its sample"

    weights = values_of(targets.field("weight")).astype(np.float64)
    by_targets = np.bincount(np.repeat(pack_of_sample, target_counts), weights * (ends - starts), len(packs))
    if not np.allclose(by_targets, _weight_of_runs(packs), rtol=1e-5, atol=1e-30):
        return "has a pack whose runs and targets differ in their loss weights"
    return None


def _weight_of_runs(packs: pa.RecordBatch) -> NDArray:
    """The sum of each pack's loss weights."""
    weights = values_of(packs["run_weight"].flatten()).astype(np.float64)
    lengths = values_of(packs["run_length"].flatten())
    return np.bincount(owners_of(sizes_of(packs["run_length"])), weights * lengths, len(packs))


def _path_lengths(packs: pa.RecordBatch) -> Indices:
    """The tokens from a root to the end of each run. Each pass doubles the number of runs that are summed."""
    runs = sizes_of(packs["run_length"])
    lengths = values_of(packs["run_length"].flatten()).astype(np.int64)
    parents = values_of(packs["run_parent"].flatten())
    above = np.where(parents < 0, -1, parents + np.repeat(starts_of(runs), runs))
    unfinished = np.flatnonzero(above >= 0)
    while len(unfinished):
        lengths[unfinished] += lengths[above[unfinished]]
        above[unfinished] = above[above[unfinished]]
        unfinished = unfinished[above[unfinished] >= 0]
    return lengths
