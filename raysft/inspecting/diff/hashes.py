"""Reduce each record of a store to a row of hashes, which do not depend on how its samples were packed.

A record is all the samples that come from one line of a file, in one source and on one side.
"""

import os
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from raysft.curation.sorted_hashes import opens_group
from raysft.curation.words import HashArray
from raysft.inspecting.vocabulary import load_vocabulary
from raysft.loading.prefetch import map_ahead
from raysft.ragged import Indices, bounds_of, in_arrow, lengths_of, owners_of, slices_of, starts_of, sums_of
from raysft.store.arrays import as_numpy, list_lengths
from raysft.store.checks import path_lengths
from raysft.store.reader import Store, read_shard
from raysft.types import Ids

RECORD = np.dtype(
    [
        ("content", "<u8"),  # all that training sees: tokens, images, loss weights, scores, fields and the side
        ("tokens", "<u8"),  # the tokens and images alone
        ("prompt", "<u8"),  # the tokens and images before the first target, in the sample where they are fewest
        ("answer", "<u8"),  # the text of the longest target, which is alike under any template and tokenizer
        ("source", "<u8"),  # the source's name
        ("file", "<u8"),  # the file's name
        ("line", "<i8"),
        ("first_shard", "<i4"),  # these two count through the manifest's shards
        ("last_shard", "<i4"),
        ("is_new", "?"),
        ("is_paired", "?"),
    ],
    align=True,
)

_OPENING_TOKENS = 16
"""A sample that is trained from its start has no prompt, so its first tokens stand for one."""
_LENGTH_SHIFT = 44
"""`prompt` and `answer` have a length in their top bits, so that a record can take the least or the greatest."""
_PORTION_TOKENS = 1 << 20
_MOST_THREADS = 8


def name_hash(name: str) -> int:
    return xxh3_64_intdigest(name.encode())


def mixed(*columns: NDArray) -> HashArray:
    """Return a hash of each row of some columns of whole numbers."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes += column.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        for shift in (32, 29):
            hashes ^= hashes >> shift
            hashes *= np.uint64(0xBF58476D1CE4E5B9)
        hashes ^= hashes >> 32
    return hashes


def token_texts(store: Store) -> pa.Array:
    """Return the bytes of each token, without white space. A special token has none."""
    vocabulary = load_vocabulary(store.tokenizer_files())
    spellings = map(vocabulary, range(store.manifest.tokenizer.vocab_size))
    texts = [b"" if special else b"".join(data.split()) for data, special in spellings]
    offsets = in_arrow(bounds_of(lengths_of(texts)), np.int32).buffers()[1]
    return pa.Array.from_buffers(pa.binary(), len(texts), [None, offsets, pa.py_buffer(b"".join(texts))])


def record_rows(store: Store, texts: pa.Array, is_new: bool) -> Iterator[NDArray]:
    """Yield the rows of all records of a store, about a shard's worth at a time. `texts` is its `token_texts`."""
    shards = store.manifest.shards

    def rows_of_shard(number: int) -> NDArray:
        shard = shards[number]
        batches = read_shard(store.path, shard).to_batches(max_chunksize=4 * store.manifest.group_packs)
        rows = np.concatenate([_sample_rows(packs, texts) for packs in batches])
        rows["content"] = mixed(rows["content"], np.full(len(rows), shard.side == "eval"))
        rows["source"] = name_hash(shard.source)
        rows["first_shard"] = number
        rows["last_shard"] = number
        rows["is_new"] = is_new
        return _by_record(rows)

    # A record's samples may go on in the next shard, so a shard's rows wait until that one is read.
    waiting = np.zeros(0, RECORD)
    previous = None
    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    rows_by_shard = map_ahead(rows_of_shard, range(len(shards)), depth=threads, threads=threads)
    for shard, rows in zip(shards, rows_by_shard, strict=True):
        if previous == (shard.source, shard.side):
            goes_on = np.isin(mixed(waiting["file"], waiting["line"]), mixed(rows["file"], rows["line"]))
            if goes_on.any():
                rows = _by_record(np.concatenate([waiting[goes_on], rows]))
                waiting = waiting[~goes_on]
        yield waiting
        waiting = rows
        previous = (shard.source, shard.side)
    yield waiting


def _by_record(rows: NDArray) -> NDArray:
    """Join the rows that have the same file and line. The result does not depend on their order."""
    rows = rows[np.lexsort((rows["line"], rows["file"]))]
    firsts = np.flatnonzero(opens_group(rows["file"]) | opens_group(rows["line"]))
    records = rows[firsts]
    for field in ("content", "tokens"):
        records[field] = np.add.reduceat(rows[field], firsts)
    for field in ("prompt", "first_shard"):
        records[field] = np.minimum.reduceat(rows[field], firsts)
    for field in ("answer", "last_shard"):
        records[field] = np.maximum.reduceat(rows[field], firsts)
    return records


def _sample_rows(packs: pa.RecordBatch, texts: pa.Array) -> NDArray:
    """Return a row for each sample, with the fields that the packs decide."""
    samples = packs["samples"].flatten()
    rows = np.zeros(len(samples), RECORD)
    rows["file"] = _text_hashes(samples.field("source"))
    rows["line"] = as_numpy(samples.field("line"))
    images = _image_hashes(packs, len(samples))
    for chosen, ids, lengths in _unfolded(packs):
        targets = samples[chosen].field("targets")
        _hash_tokens(rows[chosen], ids, lengths, targets, images[chosen])
        rows["answer"][chosen] = _answer_hashes(ids, lengths, targets, texts)

    scores = np.zeros(len(samples))
    if "parts" in packs.column_names:
        scores = as_numpy(packs["parts"].flatten().field("score"))
    rows["content"] = mixed(rows["tokens"], _mask_hashes(samples), _field_hashes(samples), scores.view(np.uint64))
    return rows


def _unfolded(packs: pa.RecordBatch) -> Iterator[tuple[slice, Ids, Indices]]:
    """Yield some samples at a time: which they are, their tokens end to end, and their lengths."""
    run_counts = list_lengths(packs["run_length"])
    first_runs = starts_of(run_counts)
    run_bounds = bounds_of(as_numpy(packs["run_length"].flatten()))
    parents = as_numpy(packs["run_parent"].flatten())
    parents = np.where(parents < 0, -1, parents + np.repeat(first_runs, run_counts))
    # A chain is a row of runs of which each follows the one before it, so its tokens are one slice.
    runs = np.arange(len(parents))
    chain_starts = np.maximum.accumulate(np.where(parents == runs - 1, 0, runs))

    last_runs = as_numpy(packs["samples"].flatten().field("run"))
    last_runs = last_runs + np.repeat(first_runs, list_lengths(packs["samples"]))
    lengths = path_lengths(packs)[last_runs]
    stored_ids = as_numpy(packs["input_ids"].flatten())
    portion_starts = np.flatnonzero(opens_group(starts_of(lengths) // _PORTION_TOKENS)).tolist()
    for first, stop in pairwise([*portion_starts, len(lengths)]):
        chains = []
        owners = np.arange(first, stop)
        ends = last_runs[first:stop]
        while len(owners):  # this goes from each sample's last chain up to its root
            starts = chain_starts[ends]
            chains.append(np.stack([owners, run_bounds[starts], run_bounds[ends + 1]]))
            has_parent = parents[starts] >= 0
            owners = owners[has_parent]
            ends = parents[starts][has_parent]
        owners, starts, ends = np.concatenate(chains, axis=1)
        order = np.lexsort((starts, owners))
        yield slice(first, stop), slices_of(stored_ids, starts[order], (ends - starts)[order]), lengths[first:stop]


def _hash_tokens(rows: NDArray, ids: Ids, lengths: Indices, targets: pa.Array, images: HashArray) -> None:
    """Fill in the rows' `tokens` and `prompt`."""
    starts = starts_of(lengths)
    rows["tokens"] = mixed(_slice_hashes(ids.data, starts, starts + lengths), images)

    prompt_lengths = as_numpy(targets.flatten().field("start"))[starts_of(list_lengths(targets))]
    prompt_lengths = np.where(prompt_lengths > 1, prompt_lengths, np.minimum(lengths, _OPENING_TOKENS))
    prompts = mixed(_slice_hashes(ids.data, starts, starts + prompt_lengths), images)
    rows["prompt"] = _after_length(prompt_lengths, prompts)


def _answer_hashes(ids: Ids, lengths: Indices, targets: pa.Array, texts: pa.Array) -> HashArray:
    target_counts = list_lengths(targets)
    starts = as_numpy(targets.flatten().field("start")).astype(np.int64)
    token_counts = as_numpy(targets.flatten().field("end")) - starts
    trained_ids = slices_of(ids, starts + np.repeat(starts_of(lengths), target_counts), token_counts)

    _, offsets, text = texts.take(in_arrow(trained_ids)).buffers()
    bounds = np.frombuffer(offsets, np.int32)[bounds_of(token_counts)]
    hashes = _after_length(np.diff(bounds), _slice_hashes(memoryview(text), bounds[:-1], bounds[1:]))
    return np.maximum.reduceat(hashes, starts_of(target_counts))


def _mask_hashes(samples: pa.Array) -> HashArray:
    """Hash where each sample's loss weight changes. Two adjacent targets of one weight give the same as one."""
    targets = samples.field("targets").flatten()
    weights = as_numpy(targets.field("weight")).view(np.uint32)
    hashes = mixed(as_numpy(targets.field("end")), weights) - mixed(as_numpy(targets.field("start")), weights)
    return sums_of(hashes.view(np.int64), list_lengths(samples.field("targets"))).view(np.uint64)


def _field_hashes(samples: pa.Array) -> HashArray:
    hashes = np.zeros(len(samples), np.uint64)
    fields = samples.field("fields")
    if fields.null_count < len(fields):
        entries = fields.values[fields.offsets[0].as_py() : fields.offsets[-1].as_py()]
        entry_hashes = mixed(_text_hashes(entries.field(0)), as_numpy(entries.field(1)).view(np.uint64))
        np.add.at(hashes, owners_of(list_lengths(fields)), entry_hashes)
    return hashes


def _image_hashes(packs: pa.RecordBatch, sample_count: int) -> HashArray:
    hashes = np.zeros(sample_count, np.uint64)
    if "images" in packs.column_names:
        images = packs["images"].flatten()
        first_samples = np.repeat(starts_of(list_lengths(packs["samples"])), list_lengths(packs["images"]))
        numbers = [as_numpy(images.field(name)) for name in ("start", "width", "height")]
        image_hashes = mixed(_text_hashes(images.field("name")), *numbers)
        np.add.at(hashes, first_samples + as_numpy(images.field("sample")), image_hashes)
    return hashes


def _text_hashes(texts: pa.Array) -> HashArray:
    encoded = texts.dictionary_encode()
    hashes = np.array(list(map(name_hash, encoded.dictionary.to_pylist())), np.uint64)
    return hashes[as_numpy(encoded.indices)]


def _slice_hashes(data: memoryview, starts: NDArray, ends: NDArray) -> HashArray:
    bounds = zip(starts.tolist(), ends.tolist(), strict=True)
    return np.array([xxh3_64_intdigest(data[start:end]) for start, end in bounds], np.uint64)


def _after_length(lengths: NDArray, hashes: HashArray) -> HashArray:
    length_bits = 64 - _LENGTH_SHIFT
    capped_lengths = np.minimum(lengths, (1 << length_bits) - 1).astype(np.uint64)
    return capped_lengths << _LENGTH_SHIFT | hashes >> length_bits
