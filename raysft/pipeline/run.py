"""Bringing a store's shards up to date with its input. Ray starts only if some work is not finished."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from raysft import storage
from raysft.console import say
from raysft.pipeline.job import Job, Work
from raysft.pipeline.overlap import Search, find_overlap, parts_for, removes_records
from raysft.pipeline.tasks import map_items, map_splits, with_datasets, with_line_numbers
from raysft.pipeline.writing import index_split, prepare_split, receipt_name
from raysft.recipe.schema import Recipe
from raysft.store.manifest import digest
from raysft.store.work import INDEX, Receipt, for_each, read_json, read_receipt, work_file, write_json

_SPLITS_PER_CPU = 16
"""A split is a second or two of work, and a node takes minutes to boot."""


def start_cluster(stack: ExitStack, recipe: Recipe, works: list[Work], store: str | None) -> None:
    """Join or start Ray until the stack closes, ask for nodes, and check that they can do this work."""
    from raysft.pipeline.cluster import connect, more_nodes
    from raysft.pipeline.preflight import check_resources, check_visible

    stack.enter_context(connect(recipe.address))
    splits = sum(max(1, work.size // recipe.split_bytes) for work in works)
    stack.enter_context(more_nodes(1 + splits // _SPLITS_PER_CPU))
    check_resources([{"CPU": 1}], "preparing")
    check_visible(list({file.location: None for work in works if work.unit for file in work.unit.files}), store)


class Run:
    def __init__(self, job: Job, works: list[Work], stack: ExitStack, local: bool = False) -> None:
        """`local` does the work in this process, for tests that compare it with a cluster's."""
        self.job, self.works, self._stack, self._local = job, works, stack, local
        self._started = local
        self._numbered: set[str] = set()
        self._sizes = self._list()
        if INDEX not in self._sizes:
            write_json(job.store, INDEX, {})
        self._index = read_json(job.store, INDEX) or {}
        self.splits: dict[int, list[str]] = {}
        """The names of each work's splits, once they are known."""
        self.receipts: dict[int, list[Receipt]] = {}
        self.overlap: dict[str, Any] = {}
        self._overlap_file = ""
        self.worked = False
        """Whether any split had to be tokenized."""

    def _list(self) -> dict[str, int]:
        return {name: found.size for name, found in storage.list_files(self.job.store).items()}

    def _start(self, works: list[Work]) -> None:
        if not self._started:
            start_cluster(self._stack, self.job.recipe, works, self.job.store)
            self._started = True

    def add_datasets(self, recipe: Recipe) -> None:
        if any(source.dataset is not None for source in (*recipe.sources, *recipe.eval)):
            self._start(self.works)
            self.works = with_datasets(self.works, recipe)

    def finish(self) -> None:
        for at, work in enumerate(self.works):
            names = self._index.get(self.job.unit_name(work))
            if names is not None and all(work_file(name, "keys") in self._sizes for name in names):
                self.splits[at] = names
        if removes_records(self.job):
            self.splits |= self._map(self.splits, index_split, "Indexing")
            self._search()
            drops = self.overlap["drops"]
            for at, names in self.splits.items():
                self.works[at] = replace(self.works[at], drops={name: drops[name] for name in names if name in drops})
        if not self.job.recipe.overwrite:  # which has the tasks read every split again, and check its shards
            self._read_receipts()
        done = self._map(self.receipts, prepare_split, "Preparing")
        for at, results in done.items():
            self.splits[at], self.receipts[at] = [name for name, _, _ in results], [one for _, one, _ in results]
        if not self.overlap:
            self._search()
        fresh = sum(was_made for results in done.values() for _, _, was_made in results)
        self.worked = fresh > 0
        if done and (kept := sum(map(len, self.splits.values())) - fresh):
            say(f"Tokenized {fresh:,} splits, and kept {kept:,} that were finished.")
        names = {self.job.unit_name(work): self.splits[at] for at, work in enumerate(self.works) if work.unit}
        if names != self._index:
            write_json(self.job.store, INDEX, names)

    def _read_receipts(self) -> None:
        def read(at: int) -> list[Receipt | None]:
            names = [receipt_name(self.works[at], name) for name in self.splits[at]]
            return [read_receipt(self.job.store, name, self._sizes.get) for name in names]

        known = list(self.splits)
        for at, receipts in zip(known, for_each(self.job.store, read, known), strict=True):
            if all(receipts):
                self.receipts[at] = [receipt for receipt in receipts if receipt]

    def _map(self, finished: dict[int, Any], function: Callable, label: str) -> dict[int, list]:
        todo = [at for at in range(len(self.works)) if at not in finished]
        if not todo:
            return {}
        self._start([self.works[at] for at in todo])
        files = {unit.files[0].location for at in todo if (unit := self.works[at].unit)} - self._numbered
        self.works = with_line_numbers(self.works, files, self._local)
        self._numbered |= files
        return map_splits(self.job, {at: self.works[at] for at in todo}, function, label, self._local)

    def _search(self) -> None:
        splits = [(name, work.is_eval) for at, work in enumerate(self.works) for name in self.splits[at]]
        self._overlap_file = work_file(digest(splits), "overlap")
        self.overlap = read_json(self.job.store, self._overlap_file) or {}
        if self.overlap and all(file in self._sizes for files in self.overlap["drops"].values() for file in files):
            return
        self._start([])
        sizes = self._list()
        parts = parts_for(sum(sizes[work_file(name, "keys")] for name, _ in splits))
        search = Search(replace(self.job, model=None), splits, parts)
        self.overlap = find_overlap(search, self._map_parts)
        write_json(self.job.store, self._overlap_file, self.overlap)

    def _map_parts(self, function: Callable, search: Search, parts: range) -> list:
        if self._local:
            return [function(search, part) for part in parts]
        return map_items(function, search, parts, "duplicates to be counted")

    def work_files(self) -> set[str]:
        """Those that the next run may use."""
        files = {self._overlap_file, *(file for files in self.overlap["drops"].values() for file in files)}
        files.update(work_file(name, "keys") for names in self.splits.values() for name in names)
        names = (receipt.name for receipts in self.receipts.values() for receipt in receipts)
        return files | {work_file(name, kind) for name in names for kind in ("receipt", "rejects")}
