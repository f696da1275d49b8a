"""Check that a table of packs is well formed. Every shard is checked before it is written, and again by `verify`.

shards.py describes the columns, and says what a run and a target are.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raysft.ragged import Indices, owners_of, starts_of, sums_of
from raysft.store.arrays import as_numpy, list_lengths


@dataclass(frozen=True)
class PackLimits:
    max_length: int
    pack_length: int
    vocab_size: int


def fault_in(packs: pa.Table, limits: PackLimits) -> str | None:
    """Return the first thing that is wrong with the packs, worded to follow "the shard", or None if nothing is."""
    for batch in packs.to_batches():
        # Each check relies on those before it.
        fault = _fault_in_ids(batch, limits) or _fault_in_runs(batch) or _fault_in_samples(batch, limits)
        if fault:
            return fault
    return None


def _fault_in_ids(packs: pa.RecordBatch, limits: PackLimits) -> str | None:
    token_counts = list_lengths(packs["input_ids"])
    if (token_counts == 0).any():
        return "has a pack with no tokens"
    if (token_counts > limits.pack_length).any():
        return f"has a pack of more than {limits.pack_length:,} tokens"

    run_lengths = as_numpy(packs["run_length"].flatten())
    run_counts = list_lengths(packs["run_length"])
    if (sums_of(run_lengths, run_counts) != token_counts).any():
        return "has a pack whose runs do not add up to its tokens"

    # As an unsigned number, a negative id is larger than any vocabulary.
    unsigned_ids = as_numpy(packs["input_ids"].flatten()).view(np.uint32)
    if unsigned_ids.max(initial=0) >= limits.vocab_size:
        return f"has an id that is not among the tokenizer's {limits.vocab_size:,}"
    return None


def _fault_in_runs(packs: pa.RecordBatch) -> str | None:
    run_counts = list_lengths(packs["run_length"])
    for column in ("run_parent", "run_weight"):
        if (list_lengths(packs[column]) != run_counts).any():
            return "has a pack whose runs do not each have a length, a parent and a weight"
    if (as_numpy(packs["run_length"].flatten()) <= 0).any():
        return "has a run with no tokens"

    parents = as_numpy(packs["run_parent"].flatten())
    indices_in_pack = np.arange(len(parents)) - np.repeat(starts_of(run_counts), run_counts)
    if ((parents < -1) | (parents >= indices_in_pack)).any():
        return "has a run that does not follow its parent"
    return None


def _fault_in_samples(packs: pa.RecordBatch, limits: PackLimits) -> str | None:
    run_counts = list_lengths(packs["run_length"])
    pack_of_sample = owners_of(list_lengths(packs["samples"]))
    samples = packs["samples"].flatten()
    last_runs = as_numpy(samples.field("run"))
    if ((last_runs < 0) | (last_runs >= run_counts[pack_of_sample])).any():
        return "has a sample that ends in no run of its pack"

    last_runs_in_batch = last_runs + starts_of(run_counts)[pack_of_sample]
    sample_lengths = _path_lengths(packs)[last_runs_in_batch]
    if (sample_lengths > limits.max_length).any():
        return f"has a sample of more than {limits.max_length:,} tokens"
    return _fault_in_targets(packs, pack_of_sample, sample_lengths)


def _fault_in_targets(packs: pa.RecordBatch, pack_of_sample: Indices, sample_lengths: Indices) -> str | None:
    targets_by_sample = packs["samples"].flatten().field("targets")
    target_counts = list_lengths(targets_by_sample)
    if (target_counts == 0).any():
        return "has a sample that trains nothing"

    targets = targets_by_sample.flatten()
    starts = as_numpy(targets.field("start"))
    ends = as_numpy(targets.field("end"))
    earliest_starts = np.roll(ends, 1)
    earliest_starts[starts_of(target_counts)] = 1  # nothing predicts a sample's first token
    latest_ends = np.repeat(sample_lengths, target_counts)
    if ((starts < earliest_starts) | (ends <= starts) | (ends > latest_ends)).any():
        return "has a target that is empty, overlaps another, or lies outside its sample"

    weights = as_numpy(targets.field("weight")).astype(np.float64)
    pack_of_target = np.repeat(pack_of_sample, target_counts)
    weight_of_targets = np.bincount(pack_of_target, weights * (ends - starts), len(packs))
    if not np.allclose(weight_of_targets, _weight_of_runs(packs), rtol=1e-5, atol=1e-30):
        return "has a pack whose runs and targets differ in their loss weights"
    return None


def _weight_of_runs(packs: pa.RecordBatch) -> NDArray:
    """Return the sum of each pack's loss weights, according to its runs."""
    weights = as_numpy(packs["run_weight"].flatten()).astype(np.float64)
    lengths = as_numpy(packs["run_length"].flatten())
    pack_of_run = owners_of(list_lengths(packs["run_length"]))
    return np.bincount(pack_of_run, weights * lengths, len(packs))


def _path_lengths(packs: pa.RecordBatch) -> Indices:
    """Return, for each run, the number of tokens from the root of its tree to its end."""
    run_counts = list_lengths(packs["run_length"])
    lengths = as_numpy(packs["run_length"].flatten()).astype(np.int64)
    parents = as_numpy(packs["run_parent"].flatten())
    # This is pointer jumping: each pass doubles the number of runs that a length covers.
    ancestors = np.where(parents < 0, -1, parents + np.repeat(starts_of(run_counts), run_counts))
    unfinished = np.flatnonzero(ancestors >= 0)
    while len(unfinished):
        lengths[unfinished] += lengths[ancestors[unfinished]]
        ancestors[unfinished] = ancestors[ancestors[unfinished]]
        unfinished = unfinished[ancestors[unfinished] >= 0]
    return lengths
