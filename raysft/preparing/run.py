"""Drive a run from its input to its account, for `prepare`, `validate` and the other commands that read a recipe.

A unit is what one task reads, and a split is about 16 MB of a unit. A run skips the splits that its job's folder shows
to be finished, so it can be repeated after a crash. It has six steps, which this file follows in order:

1. List the files, cut them into units and load the tokenizer: `plan.file_units`, `plan.make_job`, `with_datasets`.
2. Pick the executor, which is this process or Ray: `Executors.for_work`, asked when there is work to do.
3. Count the lines of each byte range: `with_line_numbers`, called before the first task reads a unit.
4. Search across splits for the records to leave out: `Run.search`.
5. Take each split from bytes to packs: `Run.finish`.
6. Add up the receipts: `Run.finish` returns them as an `Account`, from which storing/commit.py writes the manifest.
"""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from raysft.cluster.choosing import Executors
from raysft.console import progress, say
from raysft.files import is_url
from raysft.preparing.account import Account
from raysft.preparing.image_stamps import renamed_splits
from raysft.preparing.inputs.doubts import check_doubts
from raysft.preparing.inputs.memory_rows import memory_units
from raysft.preparing.inputs.prompt_keys import prompt_keys_of
from raysft.preparing.inputs.where_keys import check_where_keys
from raysft.preparing.known_splits import KnownSplits, index_files_of, signature_files_of
from raysft.preparing.plan import Job
from raysft.preparing.searching import Searches
from raysft.preparing.sinks import Sink
from raysft.preparing.tasks import index_split, prepare_split, receipt_name, sign_split
from raysft.reading.splits import Split
from raysft.reading.units import Unit, count_lines, with_first_lines
from raysft.recipe.schema import Recipe
from raysft.recipe.sources import is_ray_dataset
from raysft.store.manifest import Shard
from raysft.store.work import Receipt, for_each, read_receipt, work_file

_COUNTED_HERE = 2_000_000_000
"""The driver counts the lines of up to so many bytes of local files while Ray starts, sooner than tasks would."""
_MOST_COUNTING_TASKS = 2_000
"""Counting lines is quick, so it gets fewer tasks than the work does."""
_FEWEST_RANGES_PER_TASK = 8

_TaskResult = TypeVar("_TaskResult")


# Steps 1 and 2: the units, and where their work is done.


def with_datasets(units: list[Unit], recipe: Recipe, executors: Executors) -> list[Unit]:
    """Return the files' units and those of the user's own Datasets, in the recipe's order. This runs the Datasets."""
    all_units: list[Unit] = []
    for source in recipe.all_sources:
        all_units += [unit for unit in units if unit.source.name == source.name]
        if is_ray_dataset(source.dataset):
            from raysft.preparing.inputs.user_dataset import dataset_units

            executors.on_ray(units)
            all_units += dataset_units(source.dataset, source.for_tasks(), recipe, prompt_keys_of(source, recipe))
        elif source.dataset is not None:
            all_units += memory_units(source.dataset, source.for_tasks(), recipe, prompt_keys_of(source, recipe))
    return all_units


def run_in_memory(job: Job, units: list[Unit], executors: Executors) -> "Run":
    """Return a run that keeps its work files in the memory of its executor, and so writes nothing."""
    folder = executors.for_work(units).scratch()
    return Run(replace(job, folder=folder), units, executors)


# Step 3: line numbers.


def with_line_numbers(units: list[Unit], executors: Executors, work: Sequence[Unit] | None = None) -> list[Unit]:
    """Return the units with the first line of each byte range filled in.

    If `work` has the units that are about to be read, only the ranges of their files are counted.
    """
    locations = {unit.files[0].location for unit in work or units if unit.files}
    indices = [index for index, unit in enumerate(units) if unit.is_byte_range and unit.files[0].location in locations]
    if not indices:
        return units
    ranges = [units[index] for index in indices]

    is_small = sum(unit.size for unit in ranges) <= _COUNTED_HERE
    if is_small and not any(map(is_url, locations)):
        with ThreadPoolExecutor(1) as pool:
            counting = pool.submit(_count_lines, None, ranges)
            executors.for_work(work or ranges)  # this may start Ray, which is mostly waiting
        line_counts = counting.result()
    else:
        per_task = max(_FEWEST_RANGES_PER_TASK, len(ranges) // _MOST_COUNTING_TASKS)
        tasks = [ranges[start : start + per_task] for start in range(0, len(ranges), per_task)]
        counts_by_task = executors.for_work(work or ranges).map(_count_lines, None, tasks, "lines to be counted")
        line_counts = [count for counts in counts_by_task for count in counts]

    numbered_units = list(units)
    for index, unit in zip(indices, with_first_lines(ranges, line_counts), strict=True):
        numbered_units[index] = unit
    return numbered_units


def _count_lines(shared: None, ranges: Sequence[Unit]) -> list[int]:
    return list(map(count_lines, ranges))


class Run:
    """A run takes steps 4 to 6. It replaces its `job` whenever it learns something that the tasks must know.

    Its dictionaries refer to a unit by its index in `units`.
    """

    def __init__(self, job: Job, units: list[Unit], executors: Executors) -> None:
        self._earlier_files = {} if job.recipe.overwrite else job.folder.sizes()
        """The size of each file of an earlier run that this one may rely on."""
        self._splits = KnownSplits(job.folder, self._earlier_files)
        self.job = replace(job, renamed=renamed_splits(job, self._earlier_files))
        self.units = units
        self._executors = executors
        self._splits.look_up(self.job, units)
        self._searches = Searches(executors, self._earlier_files)
        self._numbered_units: set[int] = set()

    # Step 4: the searches across splits.

    def search(self) -> Job:
        """Find the records that a search across splits leaves out, and return the job that knows of them."""
        recipe = self.job.recipe
        check_where_keys(self.job, self.units, self._executors)
        if len(self._splits.by_unit) < len(self.units):  # some input is new
            check_doubts(self.job, self.units)

        if recipe.removes_records:
            self._index_splits()
            if recipe.holds_out or recipe.dedup == "near":
                self._find_instructions()
            self._searches.find_duplicates(self.job, self._splits.in_order())
            self.job = replace(self.job, drops=self._searches.drops, searched=self._transformed_splits())
        if recipe.dedup == "near":
            self._sign_splits()
        if recipe.selects or recipe.holds_out:
            self._searches.select_records(self.job, self._splits.in_order(), self.units)
            self.job = replace(self.job, drops=self._searches.drops)
        return self.job

    def _index_splits(self) -> None:
        """Have tasks hash the records of each unit that is new, which also tells us the names of its splits."""
        self._splits.by_unit |= self._run_tasks(index_split, "Indexing", skip=self._splits.by_unit)

    def _find_instructions(self) -> None:
        """Index again if a source has documents in its system prompts, since they are part of its questions."""
        instructions = self._searches.find_instructions(self.job, self._splits.in_order())
        if instructions:
            self.job = replace(self.job, instructions=frozenset(instructions))  # this renames every split
            self._splits.keep_current_names()
            self._splits.look_up(self.job, self.units)
            self._index_splits()

    def _transformed_splits(self) -> frozenset[str]:
        return frozenset(
            name
            for index, unit in enumerate(self.units)
            if unit.source.transform
            for name in self._splits.by_unit[index]
        )

    def _sign_splits(self) -> None:
        """Find the text that each source's records share. Then have tasks write the signatures, which depend on it."""
        shared_text_file = self._searches.find_shared_text(self.job, self._splits.in_order())
        self.job = replace(self.job, shared_text_file=shared_text_file)
        signed_units = {
            index
            for index, names in self._splits.by_unit.items()
            if signature_files_of(self.job, names) <= self._earlier_files.keys()
        }
        self._run_tasks(sign_split, "Comparing", skip=signed_units)

    # Steps 5 and 6: the packs, and the account.

    def finish(self, sink: Sink[Shard], label: str) -> Account:
        """Take steps 4 to 6, giving the sink the packs of each unfinished split. `label` is for the progress bar."""
        self.search()

        receipts = self._earlier_receipts()
        prepared = self._run_tasks(partial(prepare_split, sink), label, skip=receipts)
        tokenized = 0
        for index, splits in prepared.items():
            self._splits.by_unit[index] = [split.name for split in splits]
            receipts[index] = [split.receipt for split in splits]
            tokenized += len([split for split in splits if split.was_tokenized])
        if not self._searches.overlap:  # duplicates are counted even if they are not removed
            self._searches.find_duplicates(self.job, self._splits.in_order())
        kept = len(self._splits.all_names()) - tokenized
        if prepared and kept:
            say(f"Tokenized {tokenized:,} splits, and kept {kept:,} that were finished.")
        self._splits.save()

        in_order = [(unit.source.name, receipt) for index, unit in enumerate(self.units) for receipt in receipts[index]]
        work_files = self._work_files_in_use([receipt for _, receipt in in_order])
        return Account(self.job, in_order, self._searches.overlap, tokenized_any=tokenized > 0, work_files=work_files)

    def _earlier_receipts(self) -> dict[int, list[Receipt]]:
        """Return the receipts of each unit whose splits all have one."""
        folder = self.job.folder

        def read_receipts(split_names: list[str]) -> list[Receipt | None]:
            return [read_receipt(folder, receipt_name(self.job, name), self._earlier_files.get) for name in split_names]

        by_unit = self._splits.by_unit
        finished = {}
        for index, receipts in zip(by_unit, for_each(folder.location, read_receipts, [*by_unit.values()]), strict=True):
            if all(receipts):
                finished[index] = [receipt for receipt in receipts if receipt]
        return finished

    def _work_files_in_use(self, receipts: list[Receipt]) -> set[str]:
        """Return the work files that a later run on the same input would read. `prepare` deletes the others."""
        job = self.job
        names = set(self._splits.all_names())
        indexed_names = names | self._splits.kept_names
        in_use = self._searches.work_files | index_files_of(job, indexed_names) | signature_files_of(job, names)
        for receipt in receipts:
            in_use |= {work_file(receipt.name, "receipt"), work_file(receipt.name, "rejects")}
        # The stamps under a split's former names are what leads a later run to its present name.
        former_names = {name for name in job.renamed if job.latest_name(name) in names}
        in_use |= {work_file(name, "images") for name in indexed_names | former_names}
        return in_use

    def _run_tasks(
        self, task: Callable[[Job, Unit, Split], _TaskResult], label: str, *, skip: Collection[int]
    ) -> dict[int, list[_TaskResult]]:
        """Run the task on every split of the units that are not in `skip`, and return each unit's results in order."""
        indices = [index for index in range(len(self.units)) if index not in skip]
        if not indices:
            return {}
        if not self._numbered_units.issuperset(indices):
            self.units = with_line_numbers(self.units, self._executors, work=[self.units[index] for index in indices])
            self._numbered_units.update(indices)
        units = [self.units[index] for index in indices]

        finished_tasks = self._executors.for_work(units).map_splits(task, self.job, units, self.job.recipe)
        results: dict[int, dict[int, _TaskResult]] = {index: {} for index in indices}
        with progress(label, sum(unit.size for unit in units)) as advance:
            for done in finished_tasks:  # they come in any order
                results[indices[done.unit]][done.split] = done.result
                advance(done.size)
        return {index: [by_split[split] for split in sorted(by_split)] for index, by_split in results.items()}
