"""The search for near-duplicates, under `dedup: near`. `curation/likeness.py` says when two records are alike.

Among the training records, and among the held-out ones, a record is left out if it is like an earlier one that stays.
A training record is also left out if it is like any held-out record, as a whole or in its first question.

Each stage is a task for each share, and holds the signatures of that share alone:

1. `_send_bands` sends each band of each signature to the share that its hash picks.
2. `_send_pairs` pairs the records that have an equal band, and sends each pair to the share of its earlier record.
3. `_send_likenesses` adds that record's likeness, and sends the pair on to the share of its later record.
4. `_compare_pairs` keeps the pairs that are alike.

One last task, `_pick_drops`, goes through those pairs in order, with a byte for each record, to settle which stay.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from raysft.cluster.executor import Executor
from raysft.curation.likeness import LIKENESS, similarity_of
from raysft.curation.minhash import band_hashes, candidate_pairs
from raysft.curation.sorted_hashes import opens_group
from raysft.preparing.plan import Job
from raysft.preparing.searches.eval_questions import eval_prompt_omission
from raysft.preparing.searches.shares import DropFiles, FileLine, SentRows, Shares
from raysft.ragged import Indices
from raysft.store.work import read_sealed, work_file, write_json
from raysft.types import Omission

LikenessKind = Literal["signatures", "questions"]
"""The work files to compare: those of whole records, or those of first questions. The latter are compared only between
training and held-out records."""

_ORIGINALS_FILE = work_file("near-duplicates", "originals")
_EXAMPLES_PER_SOURCE = 2
_COMPARED_AT_ONCE = 50_000
_MOST_QUESTIONS_WITH_A_BAND = 3
"""A band that more evaluation questions have is their common instructions, and says nothing of a leak."""

# In these rows, a record goes by its id, which counts from 0 through all splits.
_BAND = np.dtype([("hash", "<u8"), ("record", "<i8"), ("held_out", "?")])
_PAIR_FIELDS = [("earlier", "<i8"), ("later", "<i8"), ("across", "?")]
"""A pair is `across` if it has a held-out record and a training record. The held-out one then counts as the earlier."""
_LOCATED_PAIR_FIELDS = [*_PAIR_FIELDS, ("file", "<i4"), ("line", "<i8")]
"""The `file`, the `line` and the `likeness` below are those of the earlier record."""
_PAIR = np.dtype(_PAIR_FIELDS)
_PAIR_WITH_LIKENESS = np.dtype([*_LOCATED_PAIR_FIELDS, ("likeness", LIKENESS)])
_SIMILAR_PAIR = np.dtype([*_LOCATED_PAIR_FIELDS, ("similarity", "<f4")])


class RecordInSplit(NamedTuple):
    split: int
    number: int


class NearCopy(NamedTuple):
    """A record that is left out, and the earlier one that it is like."""

    similarity: float
    record: RecordInSplit
    original: RecordInSplit


class NearDuplicates(NamedTuple):
    examples: list[NearCopy]
    drop_files: DropFiles


@dataclass(frozen=True)
class _Stage:
    """What each task of a stage gets."""

    shares: Shares
    kind: LikenessKind
    first_ids: Indices
    """The id of each split's first record, and then the number of records."""
    sent: Sequence[SentRows] = ()
    """What the tasks of the stage before have sent."""

    def first_id_in(self, share: int) -> int:
        return int(self.first_ids[self.shares.bounds[share]])

    def shares_of(self, ids: Indices) -> Indices:
        return np.searchsorted(self.first_ids[self.shares.bounds], ids, "right") - 1

    def find_record(self, record_id: int) -> RecordInSplit:
        split = int(np.searchsorted(self.first_ids, record_id, "right")) - 1
        return RecordInSplit(split, record_id - int(self.first_ids[split]))

    def read_likenesses(self, splits: Sequence[int]) -> NDArray:
        return np.frombuffer(b"".join([self.shares.read(split, self.kind) for split in splits]), LIKENESS)


def find_near_duplicates(
    shares: Shares, kind: LikenessKind, sizes: dict[str, int], executor: Executor
) -> NearDuplicates:
    """Run the search on one kind of work file. `sizes` has the size of each work file."""
    files = [shares.job.signature_files(split.name)[kind] for split in shares.splits]
    record_counts = [sizes[file] // LIKENESS.itemsize for file in files]
    stage = _Stage(shares, kind, first_ids=np.cumsum([0, *record_counts]))
    label = "near-duplicates to be found"
    for task in (_send_bands, _send_pairs, _send_likenesses, _compare_pairs):
        stage = replace(stage, sent=executor.map(task, stage, shares.all, label))
    (result,) = executor.map(_pick_drops, stage, [None], label)
    return result


def _send_bands(stage: _Stage, share: int) -> SentRows:
    shares = stage.shares
    parts = []
    for split, keys, is_kept in shares.read_keyed_splits(shares.splits_in(share)):
        likenesses = stage.read_likenesses([split])
        has_words = likenesses["signature"].any(axis=1)
        numbers = np.flatnonzero(is_kept & has_words)
        hashes = band_hashes(likenesses["signature"][numbers], shares.job.recipe.near_duplicates.threshold)
        bands = np.empty(hashes.shape, _BAND)  # a row for each record, and a column for each band
        bands["hash"] = hashes ^ likenesses["facts"][numbers, None]  # records with other facts are never paired
        bands["record"] = stage.first_ids[split] + numbers[:, None]
        bands["held_out"] = keys["held_out"][numbers, None]
        parts.append(bands.ravel())
    all_bands = np.concatenate(parts)
    return shares.send_by_hash(all_bands, all_bands["hash"])


def _send_pairs(stage: _Stage, share: int) -> SentRows:
    shares = stage.shares
    bands = shares.receive(stage.sent, share, _BAND)
    held_out = bands[bands["held_out"]]
    trained = bands[~bands["held_out"]]
    parts = []
    if stage.kind == "questions":
        hashes, counts = np.unique(held_out["hash"], return_counts=True)
        held_out = held_out[np.isin(held_out["hash"], hashes[counts <= _MOST_QUESTIONS_WITH_A_BAND])]
    else:
        parts.append(_pair_up(held_out))
        parts.append(_pair_up(trained))
    if not shares.job.recipe.keep_eval_prompts:
        like_held_out = trained[np.isin(trained["hash"], held_out["hash"])]
        mixed_pairs = _pair_up(np.concatenate([held_out, like_held_out]))
        parts.append(mixed_pairs[mixed_pairs["across"]])
    pairs = _distinct(np.concatenate(parts))
    return shares.send(pairs, stage.shares_of(pairs["earlier"]))


def _pair_up(bands: NDArray) -> NDArray:
    earlier, later = candidate_pairs(bands["hash"])
    pairs = np.empty(len(earlier), _PAIR)
    pairs["earlier"] = bands["record"][earlier]
    pairs["later"] = bands["record"][later]
    pairs["across"] = bands["held_out"][earlier] & ~bands["held_out"][later]
    return pairs


def _distinct(pairs: NDArray) -> NDArray:
    pairs = pairs[np.lexsort((pairs["earlier"], pairs["later"]))]
    return pairs[opens_group(pairs["earlier"]) | opens_group(pairs["later"])]


def _send_likenesses(stage: _Stage, share: int) -> SentRows:
    shares = stage.shares
    splits = shares.splits_in(share)
    pairs = _distinct(shares.receive(stage.sent, share, _PAIR))  # several bands may have found the same pair
    earlier = pairs["earlier"] - stage.first_id_in(share)
    keys = shares.read_keys(splits)

    rows = np.empty(len(pairs), _PAIR_WITH_LIKENESS)
    for name, _ in _PAIR_FIELDS:
        rows[name] = pairs[name]
    rows["file"] = keys["file"][earlier]
    rows["line"] = keys["line"][earlier]
    rows["likeness"] = stage.read_likenesses(splits)[earlier]
    return shares.send(rows, stage.shares_of(rows["later"]))


def _compare_pairs(stage: _Stage, share: int) -> SentRows:
    shares = stage.shares
    pairs = shares.receive(stage.sent, share, _PAIR_WITH_LIKENESS)
    likenesses = stage.read_likenesses(shares.splits_in(share))
    later = pairs["later"] - stage.first_id_in(share)

    rows = np.empty(len(pairs), _SIMILAR_PAIR)
    for name, _ in _LOCATED_PAIR_FIELDS:
        rows[name] = pairs[name]
    for start in range(0, len(pairs), _COMPARED_AT_ONCE):
        chunk = slice(start, start + _COMPARED_AT_ONCE)
        rows["similarity"][chunk] = similarity_of(pairs["likeness"][chunk], likenesses[later[chunk]])
    rows = rows[rows["similarity"] >= shares.job.recipe.near_duplicates.threshold]

    # `_pick_drops` takes them by their later record, and of its pairs first those with held-out records.
    rows = rows[np.lexsort((rows["earlier"], ~rows["across"], rows["later"]))]
    return shares.send(rows, np.full(len(rows), share))


def _pick_drops(stage: _Stage, _: None) -> NearDuplicates:
    shares = stage.shares
    locate = shares.locator()
    is_dropped = bytearray(int(stage.first_ids[-1]))
    drop_files: DropFiles = {}
    examples = []
    example_counts: Counter[str] = Counter()
    lists_originals = shares.job.lists_originals and stage.kind == "signatures"
    originals: defaultdict[int, dict[int, FileLine]] = defaultdict(dict)
    for share in shares.all:
        drops: defaultdict[int, dict[int, Omission]] = defaultdict(dict)
        pairs = shares.receive([stage.sent[share]], share, _SIMILAR_PAIR)
        for earlier, later, is_across, file, line, similarity in pairs.tolist():
            if is_dropped[later] or (is_dropped[earlier] and not is_across):
                continue
            is_dropped[later] = True
            record = stage.find_record(later)
            original = stage.find_record(earlier)
            location = locate(original.split, file, line)
            if is_across:
                drops[record.split][record.number] = eval_prompt_omission(location, is_exact=False)
                continue
            detail = f"it is about {similarity:.0%} like {location}, which stays."
            drops[record.split][record.number] = Omission("near_duplicate", detail)
            if lists_originals:
                originals[record.split][record.number] = location
            source = shares.splits[record.split].source
            if example_counts[source] < _EXAMPLES_PER_SOURCE:
                example_counts[source] += 1
                examples.append(NearCopy(round(similarity, 2), record, original))
        drop_files |= shares.write_drops(drops)
    if lists_originals:
        _write_originals(shares, originals)
    return NearDuplicates(examples, drop_files)


def _write_originals(shares: Shares, originals_by_split: dict[int, dict[int, FileLine]]) -> None:
    locate = shares.locator()
    pairs = []
    for split, originals in originals_by_split.items():
        keys = shares.read_keys([split])
        for number, original in originals.items():
            copy = locate(split, int(keys[number]["file"]), int(keys[number]["line"]))
            pairs.append([list(copy), list(original)])
    write_json(shares.job.folder, _ORIGINALS_FILE, pairs)


def read_originals(job: Job) -> dict[FileLine, FileLine]:
    """Return the record that each near-duplicate is like. The job must have been searched with `lists_originals`."""
    pairs = orjson.loads(read_sealed(job.folder, _ORIGINALS_FILE))
    return {FileLine(*copy): FileLine(*original) for copy, original in pairs}
