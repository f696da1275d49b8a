"""The one driver of the stages. It does only what its job's folder does not hold already, so it can be run again."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from raysft.cluster.executor import Executors
from raysft.console import progress, say
from raysft.preparing.account import Account
from raysft.preparing.overlap import Search, find_overlap, parts_for, removes_records
from raysft.preparing.plan import Job, without_dataset
from raysft.preparing.sinks import Sink
from raysft.preparing.tasks import index_split, prepare_split, receipt_name
from raysft.reading.units import Unit, count_lines, numbered
from raysft.recipe.schema import Recipe
from raysft.store.manifest import Shard, digest
from raysft.store.work import INDEX, Receipt, for_each, read_json, read_receipt, work_file, write_json

_COUNTING_TASKS = 2_000
"""At most. Counting lines is quick, so it gets fewer tasks than the work does."""


def with_datasets(units: list[Unit], recipe: Recipe, executors: Executors) -> list[Unit]:
    """The units, with those of the user's own Datasets in their places. This runs them."""
    if all(source.dataset is None for source in recipe.all_sources):
        return units
    from raysft.preparing.user_dataset import dataset_units

    executors.on_ray(units)
    whole: list[Unit] = []
    for source in recipe.all_sources:
        whole += [unit for unit in units if unit.source.name == source.name]
        if source.dataset is not None:
            whole += dataset_units(source.dataset, without_dataset(source), recipe)
    return whole


def with_line_numbers(units: list[Unit], executors: Executors, locations: Collection[str] | None = None) -> list[Unit]:
    """The units with the first line of each byte range filled in, in the files at these locations or in all."""
    chosen = {
        at: unit
        for at, unit in enumerate(units)
        if unit.ranged and (locations is None or unit.files[0].location in locations)
    }
    if not (ranges := list(chosen.values())):
        return units
    each = max(8, len(ranges) // _COUNTING_TASKS)
    groups = [ranges[start : start + each] for start in range(0, len(ranges), each)]
    counted = executors.for_work(ranges).map(_count, None, groups, "lines to be counted")
    done = dict(zip(chosen, numbered(ranges, [count for group in counted for count in group]), strict=True))
    return [done.get(at, unit) for at, unit in enumerate(units)]


def _count(shared: None, units: Sequence[Unit]) -> list[int]:
    return list(map(count_lines, units))


def run_in_memory(job: Job, units: list[Unit], executors: Executors) -> "Run":
    """A run that leaves no file."""
    return Run(replace(job, folder=executors.for_work(units).scratch()), units, executors)


@dataclass
class Run:
    job: Job
    units: list[Unit]
    executors: Executors

    def __post_init__(self) -> None:
        self._numbered: set[str] = set()
        self._sizes = self.job.folder.sizes()
        if INDEX not in self._sizes:
            write_json(self.job.folder, INDEX, {})
        self._index = read_json(self.job.folder, INDEX) or {}
        self._splits: dict[int, list[str]] = {}
        """The names of each unit's splits, once they are known."""
        for at, unit in enumerate(self.units):
            names = self._index.get(self.job.unit_name(unit))
            if names is not None and all(work_file(name, "keys") in self._sizes for name in names):
                self._splits[at] = names
        self._overlap: dict[str, Any] = {}
        self._overlap_file = ""

    def settle(self) -> Job:
        """Find the records that a search across splits leaves out. Gives the job that knows of them."""
        if removes_records(self.job.recipe):
            self._splits |= self._map(self._splits, index_split, "Indexing")
            self._search()
            self.job = replace(self.job, drops=self._overlap["drops"])
        return self.job

    def finish(self, sink: Sink[Shard], label: str) -> Account:
        """Take every split that is not finished through to the sink. `label` is for the progress bar."""
        job = self.settle()
        receipts = {} if job.recipe.overwrite else self._finished()  # else the tasks check each split's shards
        done = self._map(receipts, partial(prepare_split, sink), label)
        for at, results in done.items():
            self._splits[at], receipts[at] = [name for name, _, _ in results], [one for _, one, _ in results]
        if not self._overlap:
            self._search()
        fresh = sum(was_made for results in done.values() for _, _, was_made in results)
        if done and (kept := sum(map(len, self._splits.values())) - fresh):
            say(f"Tokenized {fresh:,} splits, and kept {kept:,} that were finished.")
        names = {job.unit_name(unit): self._splits[at] for at, unit in enumerate(self.units) if unit.files}
        if names != self._index:
            write_json(job.folder, INDEX, names)
        ordered = [(unit.source.name, one) for at, unit in enumerate(self.units) for one in receipts[at]]
        in_use = {self._overlap_file, *self._drops_files()}
        in_use.update(work_file(name, "keys") for names in self._splits.values() for name in names)
        in_use.update(work_file(one.name, kind) for _, one in ordered for kind in ("receipt", "rejects"))
        return Account(job, ordered, self._overlap, fresh > 0, in_use)

    def _finished(self) -> dict[int, list[Receipt]]:
        """The receipts of the units whose splits all have one."""
        folder, known = self.job.folder, list(self._splits)

        def read(at: int) -> list[Any]:
            return [read_receipt(folder, receipt_name(self.job, name), self._sizes.get) for name in self._splits[at]]

        return {
            at: found for at, found in zip(known, for_each(folder.location, read, known), strict=True) if all(found)
        }

    def _map(self, finished: Collection[int], function: Callable[..., Any], label: str) -> dict[int, list[Any]]:
        """The function's results for the splits of each other unit, in order."""
        todo = [at for at in range(len(self.units)) if at not in finished]
        if not todo:
            return {}
        self.executors.for_work([self.units[at] for at in todo])  # so that nodes are asked for by the size of this work
        locations = {file.location for at in todo for file in self.units[at].files[:1]} - self._numbered
        self.units = with_line_numbers(self.units, self.executors, locations)
        self._numbered |= locations
        units = [self.units[at] for at in todo]
        results = self.executors.for_work(units).map_splits(function, self.job, units, self.job.recipe)
        found: list[dict[int, Any]] = [{} for _ in todo]
        with progress(label, sum(unit.size for unit in units)) as advance:
            for done in results:
                found[done.unit][done.split] = done.result
                advance(done.size)
        return {at: [parts[index] for index in sorted(parts)] for at, parts in zip(todo, found, strict=True)}

    def _search(self) -> None:
        job, units = self.job, enumerate(self.units)
        splits = [(name, job.recipe.is_eval(unit.source)) for at, unit in units for name in self._splits[at]]
        self._overlap_file = work_file(digest(splits), "overlap")
        self._overlap = read_json(job.folder, self._overlap_file) or {} if self._overlap_file in self._sizes else {}
        if self._overlap and self._drops_files() <= self._sizes.keys():
            return
        sizes = job.folder.sizes()
        size = sum(sizes[work_file(name, "keys")] for name, _ in splits)
        search = Search(replace(job, model=None), splits, parts_for(size))
        self._overlap = find_overlap(search, self.executors.for_work([], size))
        write_json(job.folder, self._overlap_file, self._overlap)

    def _drops_files(self) -> set[str]:
        return {file for listed in self._overlap["drops"].values() for file in listed}
