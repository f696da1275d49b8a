"""`prepare`: raw files in, a store out."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from raysft import storage
from raysft.console import say
from raysft.errors import RaysftError, UsageError
from raysft.pipeline.commit import existing_manifest, failure, make_manifest, refuse_other_options, write_rejects
from raysft.pipeline.job import Job, make_job, plan_works, sides_of
from raysft.pipeline.preflight import check_writable
from raysft.pipeline.run import Run
from raysft.recipe.load import load_recipe
from raysft.recipe.schema import Recipe
from raysft.samples import readiness
from raysft.samples.builder import SampleBuilder
from raysft.store.lock import Lock, writer_lock
from raysft.store.manifest import REJECTS, Manifest, TokenizerInfo, write_manifest
from raysft.store.reader import Store
from raysft.store.tally import Tally
from raysft.store.tidy import FAILED_REJECTS, tidy
from raysft.store.writer import write_tokenizer


def prepare(recipe: str | os.PathLike[str] | Mapping[str, Any] | Recipe | None = None, **overrides: Any) -> Store:
    """Make the store that a recipe describes, or bring it up to date. Keyword arguments override the recipe's keys.

    It uses the caller's Ray, or the cluster that is named, or starts a local one and stops it afterwards.
    """
    return prepare_store(load_recipe(recipe, **overrides))


def prepare_store(recipe: Recipe, local: bool = False) -> Store:
    if not recipe.out:
        raise UsageError("no place for the store is named. Give --out, or `out:` in the recipe.")
    store, works = storage.locate(recipe.out), plan_works(recipe)
    check_writable(store)
    old = existing_manifest(store)
    job = make_job(recipe, works, store, old.recipe["date"] if old else None)
    refuse_other_options(job, old)
    assert job.model
    builder = SampleBuilder(job.model, job.recipe, fast=False)
    for warning in readiness.warnings(builder):
        say(f"Warning: {warning}")
    with writer_lock(store) as lock:
        old = existing_manifest(store)  # another writer may have finished meanwhile
        refuse_other_options(job, old)
        with ExitStack() as stack:
            run = Run(job, works, stack, local)
            run.add_datasets(recipe)
            run.finish()
        return Store(store, _commit(job, run, builder, old, lock))


def _commit(job: Job, run: Run, builder: SampleBuilder, old: Manifest | None, lock: Lock) -> Manifest:
    receipts, tallies = [], {source.name: Tally() for source, _ in sides_of(job.recipe)}
    for at, work in enumerate(run.works):
        for receipt in run.receipts[at]:
            receipts.append(receipt)
            tallies[work.source.name].add(receipt.tally)
    packs = {side: sum(s.packs for one in receipts for s in one.shards if s.side == side) for side in ("train", "eval")}
    lock.check()
    if cause := failure(job.recipe, tallies, packs["train"]):
        file = FAILED_REJECTS if old else REJECTS
        write_rejects(job.store, file, receipts)
        listed = any(receipt.rejects for receipt in receipts)
        raise RaysftError(
            cause + (f"\nAll are listed in {storage.redact(storage.join(job.store, file))}." if listed else "")
        )
    if job.recipe.eval_fraction and not packs["eval"]:
        say(f"Warning: --eval-fraction {job.recipe.eval_fraction} held out no record. Raise it, or give --eval.")
    tokenizer = TokenizerInfo(
        *write_tokenizer(job.store, builder.model.files),
        vocab_size=builder.tokenizer.vocab_size,
        pad_id=builder.tokenizer.pad_id,
        stop_ids=readiness.stop_ids(builder),
        added_ids=list(builder.model.added_ids),
    )
    manifest = make_manifest(job, receipts, tallies, run.overlap, tokenizer)
    if manifest != old or run.worked or not storage.info(storage.join(job.store, REJECTS)):
        write_rejects(job.store, REJECTS, receipts)
        lock.check()
        write_manifest(job.store, manifest)
    else:
        say("The store is up to date.")
    lock.check()
    tidy(job.store, manifest, old, run.work_files())
    return manifest
