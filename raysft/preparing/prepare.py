"""`prepare` turns raw files into a store.

This file plans the run and holds the store's lock. run.py does the work, and storing/ writes the result.
"""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from raysft import files
from raysft.cluster.checks import check_writable
from raysft.cluster.choosing import Executors
from raysft.console import counted, say
from raysft.errors import UsageError
from raysft.formats.load_recipe import load_recipe
from raysft.preparing.inputs.checks import refuse_changed_input
from raysft.preparing.plan import Job, builder_of, file_units, make_job, stamps_of
from raysft.preparing.run import Run, with_datasets
from raysft.preparing.sinks import to_store
from raysft.preparing.storing.commit import Destination, ManifestCheck, commit
from raysft.preparing.storing.existing import existing_manifest, refuse_other_options
from raysft.preparing.storing.older_stores import keep_older_store
from raysft.reading.units import Unit
from raysft.recipe.schema import Recipe
from raysft.samples.builder import SampleBuilder
from raysft.store.input_stamps import write_input_stamps
from raysft.store.lock import writer_lock
from raysft.store.lost_images import forget_lost_images
from raysft.store.manifest import Manifest
from raysft.store.reader import Store
from raysft.store.work import DamagedWorkFile, StorageFolder, delete_damaged


def prepare(recipe: str | os.PathLike[str] | Mapping[str, Any] | Recipe | None = None, **overrides: Any) -> Store:
    """Make the store that a recipe describes, or bring it up to date. Keyword arguments override the recipe's keys.

    It uses the caller's Ray, or the cluster that is named. With neither, it does a small input in this process, and
    starts a local Ray for a large one.

    Example:
        store = raysft.prepare(sources=["chats.jsonl"], model="HuggingFaceTB/SmolLM2-135M-Instruct", out="store")
        print(store.counts["kept"])
    """
    return prepare_store(load_recipe(recipe, **overrides))


def prepare_store(recipe: Recipe, prefer_here: bool = False, accept: ManifestCheck = lambda manifest: None) -> Store:
    """Do `prepare` for a loaded recipe. With `prefer_here`, a small input stays in this process even if Ray is running.

    `accept` sees the new manifest before it is written. If it raises, the store stays as it was.
    """
    if not recipe.out:
        raise UsageError("no place for the store is named. Give --out, or `out:` in the recipe.")
    store = files.locate(recipe.out)
    units = file_units(recipe)  # a unit is what one task reads
    stamps = set(stamps_of([file for unit in units for file in unit.files]))
    check_writable(store)
    old = existing_manifest(store)
    old_date = old.recipe["date"] if old else None
    job = replace(make_job(recipe, units, old_date, needs_model=True), folder=StorageFolder(store))
    refuse_other_options(job, old)
    builder = builder_of(job)
    for warning in builder.warnings():
        say(f"Warning: {warning}")

    with writer_lock(store) as lock, ExitStack() as stack:
        old = existing_manifest(store)  # another writer may have finished meanwhile
        refuse_other_options(job, old)
        destination = Destination(store, old, lock, accept)
        executors = Executors(stack, recipe, store, prefer_here)
        units = with_datasets(units, recipe, executors)
        # Splits that were made by different revisions of the rules never share a store.
        if old and old.revision != job.revision and not recipe.overwrite:
            manifest = keep_older_store(job, units, executors, builder, destination)
        else:
            manifest = _bring_up_to_date(job, units, executors, builder, destination)
        write_input_stamps(job.folder, manifest, stamps)
        return Store(store, manifest)


def _bring_up_to_date(
    job: Job, units: list[Unit], executors: Executors, builder: SampleBuilder, destination: Destination
) -> Manifest:
    if not job.recipe.overwrite:
        lost = forget_lost_images(destination.store)
        if lost:
            say(f"The store has lost {counted(lost, 'image')}, so the splits that need them are done again.")
    try:
        return _run_and_commit(job, units, executors, builder, destination)
    except DamagedWorkFile:
        say("Some files in the store's work folder are damaged, so their work is done again.")
        delete_damaged(job.folder)
        return _run_and_commit(job, units, executors, builder, destination)


def _run_and_commit(
    job: Job, units: list[Unit], executors: Executors, builder: SampleBuilder, destination: Destination
) -> Manifest:
    account = Run(job, units, executors).finish(to_store, "Preparing")
    if account.tokenized_any:
        refuse_changed_input(units, job.folder)
    return commit(account, builder, destination)
