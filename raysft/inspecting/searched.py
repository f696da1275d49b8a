"""Run a recipe's searches for `inspect`, to learn whether they leave out the records that it shows.

A search, such as that for duplicates, compares the records of all sources. It is run in memory and in this process, so
it is skipped for a large input.
"""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from raysft import files
from raysft.cluster.choosing import SMALL_BYTES, Executors
from raysft.console import say
from raysft.curation.texts import record_text
from raysft.errors import Reject, Skip
from raysft.inspecting.curation import curation_summary
from raysft.inspecting.lines import LineRange
from raysft.inspecting.records import PickedRecord, records_at
from raysft.preparing.plan import Job, builder_of, file_units, make_job
from raysft.preparing.run import run_in_memory
from raysft.preparing.searches.duplicates import dropped_lines
from raysft.preparing.searches.near_duplicates import read_originals
from raysft.preparing.searches.shares import FileLine
from raysft.preparing.sinks import to_tally
from raysft.reading.units import Unit
from raysft.recipe.schema import Recipe
from raysft.types import Record


class SearchedRecords(NamedTuple):
    picks: list[PickedRecord]
    """The records, with a `Skip` in place of each that a search leaves out."""
    curation: dict[str, Any] | None
    """The `curation_summary`, if the recipe curates and the input is small enough."""


def apply_searches(picks: list[PickedRecord], recipe: Recipe, job: Job) -> SearchedRecords:
    """Run the searches of the whole `recipe`. The `job` is the one that parsed the picks."""
    if not (recipe.removes_records or recipe.curates):
        return SearchedRecords(picks, None)
    # The search is far quicker without the model, which bears only on records with keys that its template reads.
    records = [pick.entry.record for pick in picks if not isinstance(pick.entry.record, Reject)]
    needs_model = job.model is not None and builder_of(job).passed_keys(records)
    recipe = recipe.model_copy(update={"model": recipe.model if needs_model else None, "address": None})
    units = file_units(recipe)
    if sum(unit.unpacked_size for unit in units) > SMALL_BYTES:
        say(
            "The input is too large for `inspect` to search, so a record that is shown may yet be left out, "
            "as a duplicate for example. `raysft validate` searches all of it."
        )
        return SearchedRecords(picks, None)

    curation = None
    with ExitStack() as stack:
        whole_job = replace(make_job(recipe, units), lists_originals=True)
        run = run_in_memory(whole_job, units, Executors(stack, recipe, prefer_here=True))
        if recipe.curates:
            account = run.finish(to_tally, "Checking")
            searched_job = account.job
            curation = curation_summary(account.tallies, account.curation)
        else:
            searched_job = run.search()
    return SearchedRecords(_skip_dropped(picks, searched_job, units), curation)


def _skip_dropped(picks: list[PickedRecord], job: Job, units: list[Unit]) -> list[PickedRecord]:
    # The user may have typed a file's path in another way than the recipe does, so files go by their locations.
    omissions = {(files.locate(file), line): omission for (file, line), omission in dropped_lines(job).items()}
    originals = {}
    if any(omission.reason == "near_duplicate" for omission in omissions.values()):
        originals = {(files.locate(file), line): original for (file, line), original in read_originals(job).items()}
    checked_picks = []
    for pick in picks:
        file, line, record = pick.entry
        file_line = (files.locate(file), line)
        omission = omissions.get(file_line)
        if omission and not isinstance(record, Reject):
            similar_texts = None
            if omission.reason == "contaminated":
                similar_texts = _leak_texts(record, job)
            elif omission.reason == "near_duplicate":
                similar_texts = _near_duplicate_texts(record, originals[file_line], job, units)
            entry = pick.entry._replace(record=Skip(omission.reason, omission.detail))
            pick = replace(pick, entry=entry, similar_texts=similar_texts)
        checked_picks.append(pick)
    return checked_picks


def _leak_texts(record: Record, job: Job) -> tuple[str, str] | None:
    assert job.questions
    leaks = job.questions.leaks([record])
    if not leaks:
        return None
    worst_leak = max(leaks, key=lambda leak: leak.coverage)  # this is the one that the search names
    return worst_leak.turn, job.questions.all[worst_leak.question].text


def _near_duplicate_texts(record: Record, original_at: FileLine, job: Job, units: list[Unit]) -> tuple[str, str]:
    picks = records_at(units, job, LineRange(original_at.file, original_at.line, original_at.line))
    original = next(pick.entry.record for pick in picks if not isinstance(pick.entry.record, Reject))
    compared_part = job.recipe.near_duplicates.by
    return record_text(record, compared_part), record_text(original, compared_part)
