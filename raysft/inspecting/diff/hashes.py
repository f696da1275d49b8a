"""Reduce each record of a store to a row of hashes, which do not depend on how its samples were packed.

A record is all the samples that come from one line of a file, in one source and on one side.
"""

import os
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from raysft.curation.sorted_hashes import opens_group
from raysft.curation.words import HashArray, scramble
from raysft.inspecting.vocabulary import load_vocabulary
from raysft.loading.prefetch import map_ahead
from raysft.loading.runs import runs_of
from raysft.ragged import Flags, Indices, bounds_of, in_arrow, lengths_of, owners_of, slices_of, starts_of, sums_of
from raysft.store.arrays import as_numpy, list_lengths
from raysft.store.reader import Store, read_shard
from raysft.types import Ids

RECORD = np.dtype(
    [
        ("content", "<u8"),  # all that training sees: tokens, images, loss weights, scores, fields and the side
        ("tokens", "<u8"),  # the tokens and images alone
        ("prompt", "<u8"),  # the tokens before the first target, in the sample where they are fewest
        ("answer", "<u8"),  # the text of the longest target, which is alike under any template and tokenizer
        ("ending", "<u8"),  # the last bytes of that text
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
_ENDING_BYTES = 48
_ENDING_TOKENS = 64
"""So many tokens hold an ending, unless most of them are white space."""
_SIZE_BITS = 24
_LENGTH_SHIFT = 44
"""`prompt`, `answer` and `ending` have a length in their top bits, so that a record can take the least or greatest."""
_PORTION_TOKENS = 1 << 18
_MOST_THREADS = 8


class TokenTexts(NamedTuple):
    """These are the bytes of a vocabulary's tokens, without white space. A special token has none."""

    spellings: pa.Array
    byte_sums: Indices
    """Each token's sum of a hash of each of its bytes. The low `_SIZE_BITS` of such a sum count the bytes."""


class _Targets(NamedTuple):
    """These are the targets of some samples, end to end."""

    firsts: Indices
    """The index of each sample's first target."""
    starts: Indices
    sizes: Indices
    weights: NDArray[np.float32]
    ids: Ids


def name_hash(name: str) -> int:
    return xxh3_64_intdigest(name.encode())


def has_prompt(rows: NDArray) -> Flags:
    """Return whether each record has more than one token before its first target."""
    return rows["prompt"] >> _LENGTH_SHIFT > 1


def mixed(*columns: NDArray) -> HashArray:
    """Return a hash of each row of some columns of whole numbers."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes = scramble(hashes + column.astype(np.uint64) + np.uint64(1))  # `scramble` leaves 0 as it is
    return hashes


def token_texts(store: Store) -> TokenTexts:
    vocabulary = load_vocabulary(store.tokenizer_files())
    spellings = map(vocabulary, range(store.manifest.tokenizer.vocab_size))
    texts = [b"" if special else b"".join(data.split()) for data, special in spellings]
    data = np.frombuffer(b"".join(texts), np.uint8)
    sizes = lengths_of(texts)
    byte_sums = sums_of((mixed(data) << _SIZE_BITS | 1).view(np.int64), sizes)
    buffers = [None, pa.py_buffer(bounds_of(sizes).astype(np.int32)), pa.py_buffer(data)]
    return TokenTexts(pa.Array.from_buffers(pa.binary(), len(texts), buffers), byte_sums)


def record_rows(store: Store, texts: TokenTexts, is_new: bool) -> Iterator[NDArray]:
    """Yield the rows of all records of a store, about a shard's worth at a time. `texts` is its `token_texts`."""
    shards = store.manifest.shards
    positions = mixed(np.arange(store.max_length)).astype(np.uint32) | 1

    def rows_of_shard(number: int) -> NDArray:
        shard = shards[number]
        batches = read_shard(store.path, shard).to_batches(max_chunksize=4 * store.manifest.group_packs)
        rows = np.concatenate([_sample_rows(packs, texts, positions) for packs in batches])
        rows["content"] += shard.side == "eval"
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
        yield _finished(waiting)
        waiting = rows
        previous = (shard.source, shard.side)
    yield _finished(waiting)


def _finished(records: NDArray) -> NDArray:
    """Drop the length from each `ending`, which is to be equal also in answers of different lengths."""
    records["ending"] &= np.uint64((1 << _LENGTH_SHIFT) - 1)
    return records


def _by_record(rows: NDArray) -> NDArray:
    """Join the rows that have the same file and line. The result does not depend on their order."""
    rows = rows.take(np.lexsort((rows["line"], rows["file"])))
    firsts = np.flatnonzero(opens_group(rows["file"]) | opens_group(rows["line"]))
    records = rows.take(firsts)
    for field in ("content", "tokens"):
        records[field] = np.add.reduceat(rows[field], firsts)
    for field in ("prompt", "first_shard"):
        records[field] = np.minimum.reduceat(rows[field], firsts)
    for field in ("answer", "ending", "last_shard"):
        records[field] = np.maximum.reduceat(rows[field], firsts)
    return records


def _sample_rows(packs: pa.RecordBatch, texts: TokenTexts, positions: NDArray) -> NDArray:
    """Return a row for each sample, with the fields that the packs decide. `positions` has a hash of each position."""
    samples = packs["samples"].flatten()
    rows = np.zeros(len(samples), RECORD)
    rows["file"] = _text_hashes(samples.field("source"))
    rows["line"] = as_numpy(samples.field("line"))
    masks = np.zeros(len(samples), np.uint64)
    for chosen, ids, lengths in _unfolded(packs):
        targets = _targets_of(samples[chosen], ids, lengths)
        _hash_inputs(rows[chosen], ids, lengths, targets)
        _hash_answers(rows[chosen], targets, texts)
        masks[chosen] = _mask_hashes(targets, positions)

    scores = np.zeros(len(samples))
    if "parts" in packs.column_names:
        scores = as_numpy(packs["parts"].flatten().field("score"))
    rows["tokens"] = mixed(rows["tokens"], _image_hashes(packs, len(samples)))
    rows["content"] = mixed(rows["tokens"], _field_hashes(samples), scores.view(np.uint64)) + masks
    return rows


def _unfolded(packs: pa.RecordBatch) -> Iterator[tuple[slice, Ids, Indices]]:
    """Yield some samples at a time: which they are, their tokens end to end, and their lengths."""
    runs = runs_of(pa.Table.from_batches([packs]))
    run_bounds = bounds_of(runs.lengths)
    sequence_starts = runs.sequence_starts()
    last_runs = as_numpy(packs["samples"].flatten().field("run")) + runs.firsts.repeat(list_lengths(packs["samples"]))
    lengths = runs.end_depths[last_runs]
    stored_ids = as_numpy(packs["input_ids"].flatten())
    portion_starts = np.flatnonzero(opens_group(starts_of(lengths) // _PORTION_TOKENS)).tolist()
    for first, stop in pairwise([*portion_starts, len(lengths)]):
        sequences = []
        owners = np.arange(first, stop)
        ends = last_runs[first:stop]
        while len(owners):  # this goes from each sample's last sequence up to its root, and each is one slice
            starts = sequence_starts[ends]
            sequences.append(np.stack([owners, run_bounds[starts], run_bounds[ends + 1]]))
            has_parent = runs.parents[starts] >= 0
            owners = owners[has_parent]
            ends = runs.parents[starts][has_parent]
        owners, starts, ends = np.concatenate(sequences, axis=1)
        order = np.lexsort((starts, owners))
        yield slice(first, stop), slices_of(stored_ids, starts[order], (ends - starts)[order]), lengths[first:stop]


def _targets_of(samples: pa.Array, ids: Ids, lengths: Indices) -> _Targets:
    counts = list_lengths(samples.field("targets"))
    targets = samples.field("targets").flatten()
    starts = as_numpy(targets.field("start")).astype(np.int64)
    sizes = as_numpy(targets.field("end")) - starts
    trained_ids = slices_of(ids, starts + np.repeat(starts_of(lengths), counts), sizes)
    return _Targets(starts_of(counts), starts, sizes, as_numpy(targets.field("weight")), trained_ids)


def _hash_inputs(rows: NDArray, ids: Ids, lengths: Indices, targets: _Targets) -> None:
    """Fill in the rows' `tokens` and `prompt`."""
    starts = starts_of(lengths)
    rows["tokens"] = _slice_hashes(ids.data, starts, starts + lengths)
    prompt_lengths = targets.starts[targets.firsts]
    hashed_lengths = np.where(prompt_lengths > 1, prompt_lengths, np.minimum(lengths, _OPENING_TOKENS))
    rows["prompt"] = _after_length(prompt_lengths, _slice_hashes(ids.data, starts, starts + hashed_lengths))


def _hash_answers(rows: NDArray, targets: _Targets, texts: TokenTexts) -> None:
    """Fill in the rows' `answer` and `ending`.

    Spelling out every answer would take a third of the time. So only its end is, and the rest counts by its byte sum.
    """
    byte_sums = np.add.reduceat(texts.byte_sums.take(targets.ids), starts_of(targets.sizes))
    sizes = byte_sums & ((1 << _SIZE_BITS) - 1)
    longest = np.maximum.reduceat(sizes * len(sizes) + np.arange(len(sizes)), targets.firsts) % len(sizes)

    token_counts = np.minimum(targets.sizes[longest], _ENDING_TOKENS)
    last_ids = slices_of(targets.ids, np.cumsum(targets.sizes)[longest] - token_counts, token_counts)
    _, offsets, text = texts.spellings.take(in_arrow(last_ids)).buffers()
    bounds = np.frombuffer(offsets, np.int32)[bounds_of(token_counts)]
    endings = _slice_hashes(memoryview(text), np.maximum(bounds[:-1], bounds[1:] - _ENDING_BYTES), bounds[1:])
    rows["ending"] = _after_length(sizes[longest], endings)
    rows["answer"] = _after_length(sizes[longest], mixed(endings, byte_sums[longest]))


def _mask_hashes(targets: _Targets, positions: NDArray) -> HashArray:
    """Return for each sample a sum over its trained tokens, of a hash of the token's id, position and loss weight.

    A record's sum is then the same whichever of its samples trains a token that they share.
    """
    token_hashes = slices_of(positions, targets.starts, targets.sizes) * (targets.ids.view(np.uint32) + 1)
    target_hashes = np.add.reduceat(token_hashes, starts_of(targets.sizes), dtype=np.uint64)
    return np.add.reduceat(target_hashes * (mixed(targets.weights.view(np.uint32)) | 1), targets.firsts)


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
