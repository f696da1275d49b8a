"""Finding the text that a source's records share, such as an instruction, so that it makes none a near-duplicate.

A run is 8 consecutive words, and it is shared if several texts of one source have it. `RunCounter` counts the runs of
one split, `shared_runs` adds up those counts, and `SharedText` then tells which words of a text are shared.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from raysft.curation.sorted_hashes import SortedHashes, opens_group
from raysft.curation.words import HashArray, Words, ngrams_within_texts, words_of
from raysft.ragged import Indices, owners_of

RUN_WORDS = 8
FEWEST_SHARERS = 4
"""If fewer records have the same words, they are a record and its copies."""
RUN_COUNT = np.dtype([("run", "<u8"), ("texts", "<u4")])
"""A run's hash, and how many different texts have it."""
_TEXT_ID_BITS = np.uint64(20)
"""A run's hash is this many bits short of 64, so that its text's id fits beside it while runs are sorted."""
_TEXT_IDS = 1 << int(_TEXT_ID_BITS)
_MOST_RUNS_OF_A_SPLIT = 1 << 18
_MOST_RUNS_OF_A_SMALL_SPLIT = 1 << 16
_MOST_RUNS = 1 << 20


def _runs_in(words: Words) -> tuple[HashArray, Indices]:
    """Return the hash of each run, and the position of its first word."""
    grams, positions = ngrams_within_texts(words, RUN_WORDS)
    return grams >> _TEXT_ID_BITS, positions


class RunCounter:
    """Counts the runs of a split. A prompt counts once however often it is answered, and so does a whole record."""

    def __init__(self) -> None:
        self._seen_texts: set[int] = set()
        self._runs_with_text_ids = [np.empty(0, np.uint64)]

    def add(self, records: Sequence[tuple[str, str]]) -> None:
        """Count a batch of records, each given as its prompt and its answer."""
        words = words_of([text for record in records for text in record])
        starts = words.starts.tolist()
        text_count = len(starts) - 1
        text_ids = np.zeros(text_count, np.uint64)
        is_new = np.zeros(text_count, bool)
        for text in range(text_count):
            # A prompt is known by its words. An answer is known by those of its prompt and itself together.
            index_in_record = text % 2
            record_so_far = words.hashes[starts[text - index_in_record] : starts[text + 1]]
            identity = xxh3_64_intdigest(record_so_far.data, index_in_record)
            is_new[text] = identity not in self._seen_texts
            self._seen_texts.add(identity)
            text_ids[text] = len(self._seen_texts) % _TEXT_IDS
        runs, positions = _runs_in(words)
        text_of_run = owners_of(np.diff(words.starts))[positions]
        with_text_ids = runs << _TEXT_ID_BITS | text_ids[text_of_run]
        self._runs_with_text_ids.append(with_text_ids[is_new[text_of_run]])

    def counts(self) -> NDArray:
        """Return rows of `RUN_COUNT`. A large split leaves out the runs of a single text, which are nearly all."""
        with_text_ids = np.sort(np.concatenate(self._runs_with_text_ids))
        runs = with_text_ids[opens_group(with_text_ids)] >> _TEXT_ID_BITS  # each run once for each text that has it
        firsts = np.flatnonzero(opens_group(runs))
        text_counts = np.diff(firsts, append=len(runs))
        is_small_split = len(firsts) <= _MOST_RUNS_OF_A_SMALL_SPLIT
        is_kept = (text_counts > 1) | is_small_split
        return _commonest(_count_rows(runs[firsts[is_kept]], text_counts[is_kept]), _MOST_RUNS_OF_A_SPLIT)


def _count_rows(runs: HashArray, text_counts: NDArray) -> NDArray:
    rows = np.empty(len(runs), RUN_COUNT)
    rows["run"] = runs
    rows["texts"] = text_counts
    return rows


def _commonest(counts: NDArray, limit: int) -> NDArray:
    """Keep at most `limit` rows, those with the highest counts, in the order that they had."""
    if len(counts) <= limit:
        return counts
    commonest_first = np.argsort(~counts["texts"], kind="stable")  # unsigned counts cannot be negated
    return counts[np.sort(commonest_first[:limit])]


def _merge(tables: Sequence[NDArray], combine: np.ufunc) -> NDArray:
    """Return one row for each run, in the order of their hashes. `combine` makes one count of a run's several."""
    counts = np.concatenate([np.empty(0, RUN_COUNT), *tables])
    counts = counts[np.argsort(counts["run"])]
    firsts = np.flatnonzero(opens_group(counts["run"]))
    merged = _count_rows(counts["run"][firsts], combine.reduceat(counts["texts"], firsts))
    return _commonest(merged, _MOST_RUNS)


def shared_runs(sources: Iterable[Iterable[NDArray]]) -> NDArray:
    """Return the runs that are shared within any one source, given the counts of each split of each source."""
    shared = np.empty(0, RUN_COUNT)
    for splits in sources:
        counts = _add_up(splits)
        shared = _merge([shared, counts[counts["texts"] >= FEWEST_SHARERS]], np.maximum)
    return shared


def _add_up(splits: Iterable[NDArray]) -> NDArray:
    """Add up the counts of a source's splits, holding only a few of them at once."""
    pending = []
    pending_rows = 0
    for counts in splits:
        pending.append(counts)
        pending_rows += len(counts)
        if pending_rows > 4 * _MOST_RUNS:
            pending = [_merge(pending, np.add)]
            pending_rows = len(pending[0])
    return _merge(pending, np.add)


class SharedText:
    """The result of `shared_runs`, ready for look-ups.

    One table serves all sources, so that a record and its copy in another source are judged on the same words.
    """

    def __init__(self, counts: NDArray) -> None:
        self._runs = SortedHashes(counts["run"])
        self._text_counts = counts["texts"]

    def sharers(self, words: Words) -> NDArray[np.uint32]:
        """Return, for each word, how many texts have the commonest shared run that it lies in, or 0 for none."""
        sharers = np.zeros(len(words.hashes), np.uint32)
        if not len(self._text_counts):
            return sharers
        runs, positions = _runs_in(words)
        shared, rows = self._runs.find(runs)
        starts = positions[shared]
        text_counts = self._text_counts[rows]
        for offset in range(RUN_WORDS):
            sharers[starts + offset] = np.maximum(sharers[starts + offset], text_counts)
        return sharers
