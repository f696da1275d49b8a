"""Remember the names of each unit's splits from one run to the next, in the store's `work/index.json`.

A unit is the input of one reading task (see `reading/units.py`), and gives one or more splits. A split is named by its
content, which only reading it tells. A unit is named by its files' sizes and times. So this file lets run.py find the
work files of an unchanged unit without reading the unit.

To *index* a split is to hash its records for the searches. Its *index files* hold those hashes.
"""

from collections.abc import Iterable, Mapping

from raysft.preparing.plan import Job
from raysft.preparing.searches.shares import IndexedSplit
from raysft.reading.units import Unit
from raysft.store.work import INDEX, Folder, read_json, write_json


class KnownSplits:
    """The names of each unit's splits: those that earlier runs saved, and those that this run has learned."""

    def __init__(self, folder: Folder, earlier_files: Mapping[str, int]) -> None:
        """`earlier_files` lists the files of earlier runs that this run may rely on."""
        if INDEX not in earlier_files:
            write_json(folder, INDEX, {})
        self._folder = folder
        self._earlier_files = earlier_files
        self._saved: dict[str, list[str]] = read_json(folder, INDEX) or {}
        self._kept: dict[str, list[str]] = {}
        self._source_names: list[str] = []
        self._unit_names: list[str | None] = []
        self.by_unit: dict[int, list[str]] = {}
        """The names of each unit's splits, by the unit's index. The run adds those that its tasks learn."""
        self.kept_names: set[str] = set()
        """The names that the splits had when `keep_current_names` was called."""

    def look_up(self, job: Job, units: list[Unit]) -> None:
        """Start `by_unit` afresh, with the units that an earlier run has indexed and that have not changed since.

        Call this before reading the units, so that a file that changes meanwhile has another name in the next run.
        """
        self._source_names = [unit.source.name for unit in units]
        self._unit_names = [job.unit_name(unit) for unit in units]
        self.by_unit = {}
        for index, unit_name in enumerate(self._unit_names):
            if unit_name is None or unit_name not in self._saved:
                continue
            split_names = self._saved[unit_name]
            has_changed_images = any(name in job.renamed for name in split_names)
            if not has_changed_images and index_files_of(job, split_names) <= self._earlier_files.keys():
                self.by_unit[index] = split_names

    def keep_current_names(self) -> None:
        """Keep these names too, since the next run will start from them.

        Call this before `Job.instructions` is set. That changes which records are held out, and so every split's name.
        """
        self._kept = self._by_unit_name()
        self.kept_names = set(self.all_names())

    def all_names(self) -> list[str]:
        return [name for names in self.by_unit.values() for name in names]

    def in_order(self) -> list[IndexedSplit]:
        """Return every split, in the order of the input. All units must be in `by_unit`."""
        splits = []
        for unit_index, source_name in enumerate(self._source_names):
            for split_index, name in enumerate(self.by_unit[unit_index]):
                splits.append(IndexedSplit(name, source_name, unit_index, split_index))
        return splits

    def save(self) -> None:
        current = self._kept | self._by_unit_name()
        if current != self._saved:
            write_json(self._folder, INDEX, current)

    def _by_unit_name(self) -> dict[str, list[str]]:
        """A unit of a Dataset or of a transform has no name, so it is read in every run."""
        return {name: self.by_unit[index] for index, name in enumerate(self._unit_names) if name}


def index_files_of(job: Job, split_names: Iterable[str]) -> set[str]:
    return {file for name in split_names for file in job.index_files(name).values()}


def signature_files_of(job: Job, split_names: Iterable[str]) -> set[str]:
    return {file for name in split_names for file in job.signature_files(name).values()}
