"""How every search divides its work among tasks, passes rows between them, and writes the records to leave out.

A share is a range of consecutive splits, small enough for one task to hold. A search is a few stages, each with one
task for each share. To bring rows together, one stage sends each row to a share, and the next receives its own. They
meet in work files and not in a Ray shuffle, whose actors a small cluster has no CPU for.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from raysft.curation.keys import KEY, Drops, decode_file_names, decode_keys
from raysft.curation.words import HashArray
from raysft.preparing.plan import Job
from raysft.ragged import Flags, Indices, bounds_of
from raysft.store.manifest import checksum
from raysft.store.work import for_each, read_sealed, work_file, write_sealed
from raysft.types import Omission

SHARE_RECORDS = 200_000
"""One task holds the keys or signatures of about this many records."""

DropFiles = dict[str, str]
"""What one task leaves out: by a split's name, the work file that lists its drops."""


class IndexedSplit(NamedTuple):
    """A split whose index is written. Searches refer to a split by its position in `Shares.splits`."""

    name: str
    source: str
    """The name of its source."""
    unit: int
    """The index of the unit of input that it was read from."""
    index_in_unit: int


class KeyedSplit(NamedTuple):
    """A split with the key of each of its records."""

    split: int
    keys: NDArray
    is_kept: Flags
    """For each record, whether all earlier searches have left it in."""


class SentRows(NamedTuple):
    """A work file of rows, in the order of the shares that they are for."""

    file: str
    offsets: Indices
    """The byte at which each share's rows start, and then the size of all rows."""


class FileLine(NamedTuple):
    """Where the user finds a record."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Collision(NamedTuple):
    """A record that equals another, or shares its question. A few are kept to be shown as examples."""

    split: int
    number: int
    location: FileLine
    other: FileLine

    def to_json(self) -> tuple[object, ...]:
        return self.split, self.number, tuple(self.location), tuple(self.other)


@dataclass(frozen=True)
class Shares:
    """All splits in the order of the input, divided into shares. Every task of a search gets this."""

    job: Job
    """Its `drops` are those of the searches so far."""
    splits: Sequence[IndexedSplit]
    bounds: Sequence[int]
    """The first split of each share, and then the number of splits."""

    @classmethod
    def of(cls, job: Job, splits: Sequence[IndexedSplit], sizes: Mapping[str, int]) -> "Shares":
        """Divide the splits into shares of about `SHARE_RECORDS` records. `sizes` has the size of each work file."""
        record_counts = [sizes[work_file(split.name, "keys")] // KEY.itemsize for split in splits]
        records_before = np.cumsum([0, *record_counts])[:-1]
        _, first_splits = np.unique(records_before // SHARE_RECORDS, return_index=True)
        return cls(job, splits, [*first_splits.tolist(), len(splits)])

    @classmethod
    def evenly(cls, job: Job, splits: Sequence[IndexedSplit], count: int) -> "Shares":
        """Divide the splits into exactly this many shares, of which some may be empty."""
        return cls(job, splits, [len(splits) * share // count for share in range(count + 1)])

    @property
    def all(self) -> range:
        return range(len(self.bounds) - 1)

    def splits_in(self, share: int) -> range:
        return range(self.bounds[share], self.bounds[share + 1])

    def without_benchmarks(self) -> "Shares":
        """Return a copy for tasks that do not need the benchmarks' questions, which are large."""
        return replace(self, job=replace(self.job, questions=None))

    # Reading the index

    def read(self, split: int, kind: str) -> bytes:
        """Return one of the work files that `index.py` wrote for a split."""
        name = self.splits[split].name
        files = self.job.index_files(name) | self.job.signature_files(name)
        return read_sealed(self.job.folder, files[kind])

    def read_keys(self, splits: Sequence[int]) -> NDArray:
        """Return the keys of these splits end to end, those of dropped records included."""
        keys_files = for_each(self.job.folder.location, lambda split: self.read(split, "keys"), splits)
        return decode_keys(zip(splits, keys_files, strict=True))

    def read_keyed_splits(self, splits: Sequence[int]) -> Iterator[KeyedSplit]:
        def read_one(split: int) -> KeyedSplit:
            keys = decode_keys([(split, self.read(split, "keys"))])
            is_kept = np.ones(len(keys), bool)
            is_kept[[number for number, _ in _read_listed_drops(self.job, self.splits[split].name)]] = False
            return KeyedSplit(split, keys, is_kept)

        return for_each(self.job.folder.location, read_one, splits)

    def locator(self) -> Callable[[int, int, int], FileLine]:
        """Return a function from a key's `split`, `file` and `line` to its location. It caches the file names."""
        names_by_split: dict[int, list[str]] = {}

        def locate(split: int, file: int, line: int) -> FileLine:
            if split not in names_by_split:
                names_by_split[split] = decode_file_names(self.read(split, "keys"))
            return FileLine(names_by_split[split][file], line)

        return locate

    # Passing rows between tasks

    def send(self, rows: NDArray, receivers: NDArray) -> SentRows:
        """Write each row for the share that `receivers` names. A share's rows keep their order."""
        receivers = receivers.astype(np.int64)
        data = rows[np.argsort(receivers, kind="stable")].tobytes()
        file = work_file(checksum(data), "keys")
        write_sealed(self.job.folder, file, data)  # only this run reads it, in parts
        row_counts = np.bincount(receivers, minlength=len(self.all))
        return SentRows(file, rows.itemsize * bounds_of(row_counts))

    def send_by_hash(self, rows: NDArray, hashes: HashArray) -> SentRows:
        """Spread the rows over all shares, so that those with equal hashes meet in one."""
        return self.send(rows, hashes % np.uint64(len(self.all)))

    def receive(self, sent: Sequence[SentRows], share: int, row_type: np.dtype) -> NDArray:
        """Return the rows that were sent to this share, in the order of their senders."""
        folder = self.job.folder

        def read_part(rows: SentRows) -> bytes:
            start, end = rows.offsets[share : share + 2].tolist()
            if start == end:
                return b""
            return folder.read(rows.file, start, end - start)

        return np.frombuffer(b"".join(for_each(folder.location, read_part, sent)), row_type)

    # Leaving records out

    def write_drops(self, drops_by_split: Mapping[int, Drops]) -> DropFiles:
        """Write a work file for each split that has any drops. Each file is named by its content."""
        folder = self.job.folder

        def write(split: int) -> tuple[str, str]:
            data = orjson.dumps(sorted(drops_by_split[split].items()), default=tuple)  # an Omission becomes a list
            file = work_file(checksum(data), "drops")
            write_sealed(folder, file, data)
            return self.splits[split].name, file

        splits = [split for split, drops in drops_by_split.items() if drops]
        return dict(for_each(folder.location, write, splits))

    def with_drops(self, results: Iterable[DropFiles]) -> "Shares":
        """Return a copy whose job also has the drops that a search's tasks wrote."""
        files_by_split = {name: list(files) for name, files in self.job.drops.items()}
        for drop_files in results:
            for name, file in drop_files.items():
                files_by_split.setdefault(name, []).append(file)
        return replace(self, job=replace(self.job, drops=files_by_split))


def read_drops(job: Job, split: str) -> Drops:
    """Return what all searches so far leave out of the split with this name."""
    return {number: Omission(reason, detail) for number, (reason, detail) in _read_listed_drops(job, split)}


def _read_listed_drops(job: Job, split: str) -> list[tuple[int, list[str]]]:
    """Return the number of each dropped record, with its reason and detail as the files list them."""
    listed = []
    for file in job.drops.get(split, ()):
        listed += orjson.loads(read_sealed(job.folder, file))
    return listed
