"""Start each search across splits for run.py, unless an earlier run has saved its result.

A result's work file is named by all that the search saw, so it is never taken for that of other input. A result has
`drops`: for each split that loses records, the work files that list them. The searches themselves are in searches/.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from raysft.cluster.choosing import Executors
from raysft.cluster.executor import Executor
from raysft.preparing.known_splits import index_files_of, signature_files_of
from raysft.preparing.plan import Job
from raysft.preparing.searches import survey
from raysft.preparing.searches.duplicates import find_duplicates, parts_for
from raysft.preparing.searches.selection import run_searches
from raysft.preparing.searches.shares import IndexedSplit, Shares
from raysft.reading.units import Unit
from raysft.store.manifest import digest
from raysft.store.work import read_json, work_file, write_json

_Result = dict[str, Any]


class Searches:
    def __init__(self, executors: Executors, earlier_files: Mapping[str, int]) -> None:
        """`earlier_files` lists the files of earlier runs that this run may rely on."""
        self._executors = executors
        self._earlier_files = earlier_files
        self.overlap: _Result = {}
        """What has been found so far. It is empty until `find_duplicates` is called."""
        self.work_files: set[str] = set()
        """The files that hold the searches' results."""

    @property
    def drops(self) -> dict[str, list[str]]:
        return self.overlap["drops"]

    def find_instructions(self, job: Job, splits: list[IndexedSplit]) -> list[int]:
        """Return the job's `instructions`. There are none unless a source has documents in its system prompts."""

        def search(sizes: dict[str, int]) -> _Result:
            return {"drops": {}, "instructions": self._survey(job, splits, sizes, survey.find_instructions, None)}

        return self._saved_or_run(job, digest([_names(splits), "instructions"]), search)["instructions"]

    def find_shared_text(self, job: Job, splits: list[IndexedSplit]) -> str:
        """Find the text that each source's records share, and return the work file that holds it."""
        file = work_file(digest(_names(splits)), "runs")
        if file not in self._earlier_files:
            self._survey(job, splits, job.folder.sizes(), survey.write_shared_text, file)
        self.work_files.add(file)
        return file

    def find_duplicates(self, job: Job, splits: list[IndexedSplit]) -> None:
        """Find the exact duplicates, and set `overlap`."""
        names = _names(splits)

        def search(sizes: dict[str, int]) -> _Result:
            size = sum(sizes[work_file(name, "keys")] for name in names)
            shares = Shares.evenly(replace(job, model=None, questions=None, drops={}), splits, parts_for(size))
            return find_duplicates(shares, self._executor_for(size))

        self.overlap = self._saved_or_run(job, digest(names), search)

    def select_records(self, job: Job, splits: list[IndexedSplit], units: list[Unit]) -> None:
        """Add to `overlap` the evaluation prompts, leaks and near-duplicates, and the records that `take` leaves."""
        names = _names(splits)

        def search(sizes: dict[str, int]) -> _Result:
            size = sum(sizes[file] for file in index_files_of(job, names))
            size += sum(sizes[file] for file in signature_files_of(job, names))
            executor = self._executor_for(size)
            return run_searches(Shares.of(replace(job, model=None), splits, sizes), units, sizes, executor)

        self.overlap |= self._saved_or_run(job, selection_name(job, names), search)
        eval_prompts = self.overlap.pop("shared")
        self.overlap["eval_prompts"] = eval_prompts["count"]
        self.overlap["examples"]["eval_prompts"] = eval_prompts["examples"]

    def _saved_or_run(self, job: Job, name: str, search: Callable[[dict[str, int]], _Result]) -> _Result:
        """Return the saved result of this name if all its files are there. Otherwise run `search`, and save its result.

        `search` gets the size of each file in the job's folder.
        """
        file = work_file(name, "overlap")
        result = read_json(job.folder, file) if file in self._earlier_files else None
        if not result or not _drops_files(result) <= self._earlier_files.keys():
            result = search(job.folder.sizes())
            write_json(job.folder, file, result)
        self.work_files |= {file, *_drops_files(result)}
        return dict(result)

    def _survey(
        self,
        job: Job,
        splits: list[IndexedSplit],
        sizes: dict[str, int],
        task: Callable[[Shares, Any], Any],
        argument: Any,
    ) -> Any:
        """Run one task that sees the index of every split, and return its result."""
        shares = Shares.of(replace(job, model=None, questions=None), splits, sizes)
        size = sum(sizes[file] for file in index_files_of(job, _names(splits)))
        [result] = self._executor_for(size).map(task, shares, [argument], "the sources to be surveyed")
        return result

    def _executor_for(self, work_file_bytes: int) -> Executor:
        return self._executors.for_work([], work_file_bytes)


def selection_name(job: Job, split_names: list[str]) -> str:
    """Return the name under which the result of `select_records` is saved."""
    takes = [repr(source.take) for source in job.recipe.all_sources]
    return digest([split_names, takes, job.questions_digest])


def _names(splits: list[IndexedSplit]) -> list[str]:
    return [split.name for split in splits]


def _drops_files(result: _Result) -> set[str]:
    return {file for files_of_split in result["drops"].values() for file in files_of_split}
