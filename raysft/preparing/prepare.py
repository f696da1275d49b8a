"""`prepare`: raw files in, a store out."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from raysft import files
from raysft.cluster.checks import check_writable
from raysft.cluster.executor import Executors
from raysft.console import say
from raysft.errors import RaysftError, UsageError
from raysft.preparing.account import Account
from raysft.preparing.commit import existing_manifest, make_manifest, refuse_other_options, write_rejects
from raysft.preparing.input_checks import refuse_changed_input
from raysft.preparing.plan import Job, file_units, make_job
from raysft.preparing.revisions import changes_since
from raysft.preparing.run import Run, with_datasets
from raysft.preparing.sinks import to_store
from raysft.preparing.tasks import OtherRevision
from raysft.reading.units import Unit
from raysft.recipe.load import load_recipe
from raysft.recipe.schema import Recipe
from raysft.samples.builder import SampleBuilder
from raysft.store.cleanup import FAILED_REJECTS, delete_unused
from raysft.store.lock import Lock, writer_lock
from raysft.store.manifest import REJECTS, Manifest, TokenizerInfo, write_manifest
from raysft.store.reader import Store
from raysft.store.work import StoreFolder, for_each, read_json
from raysft.store.writer import write_tokenizer


def prepare(recipe: str | os.PathLike[str] | Mapping[str, Any] | Recipe | None = None, **overrides: Any) -> Store:
    """Make the store that a recipe describes, or bring it up to date. Keyword arguments override the recipe's keys.

    It uses the caller's Ray, or the cluster that is named. With neither, it does a small input in this process, and
    starts a local Ray for a large one.

    Example:
        store = raysft.prepare(sources=["chats.jsonl"], model="HuggingFaceTB/SmolLM2-135M-Instruct", out="store")
        print(store.counts["kept"])
    """
    return prepare_store(load_recipe(recipe, **overrides))


def prepare_store(recipe: Recipe, prefer_here: bool = False) -> Store:
    """`prefer_here` does a small input in this process even while a cluster is running."""
    if not recipe.out:
        raise UsageError("no place for the store is named. Give --out, or `out:` in the recipe.")
    store = files.locate(recipe.out)
    units = file_units(recipe)
    check_writable(store)
    old = existing_manifest(store)
    job = make_job(recipe, units, old.recipe["date"] if old else None, needs_model=True)
    job = replace(job, folder=StoreFolder(store))
    refuse_other_options(job, old)
    assert job.model
    builder = SampleBuilder(job.model, job.recipe, fast=False)
    for warning in builder.warnings():
        say(f"Warning: {warning}")
    with writer_lock(store) as lock:
        old = existing_manifest(store)  # another writer may have finished meanwhile
        refuse_other_options(job, old)
        with ExitStack() as stack:
            executors = Executors(stack, recipe, store, prefer_here)
            units = with_datasets(units, recipe, executors)
            if old and old.revision != job.revision and not recipe.overwrite:
                account = _across_revisions(job, units, executors, old)
            else:
                account = Run(job, units, executors).finish(to_store, "Preparing")
        if account.worked:
            refuse_changed_input(units, job.folder)
        return Store(store, _commit(account, builder, old, lock))


def _across_revisions(job: Job, units: list[Unit], executors: Executors, old: Manifest) -> Account:
    """For a store of other rules: its own splits if they are all that the input needs, else all of them anew."""
    shown = files.redact(job.folder.location)
    with suppress(OtherRevision):
        account = Run(replace(job, revision=old.revision), units, executors).finish(to_store, "Comparing")
        if changes := changes_since(old.revision, job.recipe):
            say(
                f"{shown} stays as an earlier raysft made it. Since then, {'; '.join(changes)}. "
                "--overwrite prepares it anew; a run on it then goes on only if the packs are the same."
            )
        return account
    receipts = [name for name in job.folder.sizes() if name.endswith(".receipt")]
    read = for_each(job.folder.location, lambda name: read_json(job.folder, name) or {"shards": []}, receipts)
    known = {shard["file"] for receipt in read for shard in receipt["shards"]}
    account = Run(job, units, executors).finish(to_store, "Preparing")
    if account.shards == old.shards:
        return account
    if not known >= {shard.file for shard in old.shards}:
        raise RaysftError(
            f"{shown} was made by other rules than this raysft's, and without its work folder nothing shows whether "
            "its input has changed. It stays as it is, and can be trained on. --overwrite replaces it."
        )
    say(f"The input of {shown} has changed, so all of it is prepared anew, by this raysft's rules.")
    return account


def _with_old_stops(tokenizer: TokenizerInfo, old: Manifest | None, job: Job) -> TokenizerInfo:
    """A store that an earlier raysft gave other stop tokens stays as it is, with a notice."""
    if not old or job.recipe.overwrite or old.tokenizer.stop_ids == tokenizer.stop_ids:
        return tokenizer
    say(
        f"Warning: the store's stop tokens are {old.tokenizer.stop_ids}, and those that end a turn are "
        f"{tokenizer.stop_ids}. --overwrite corrects them, and runs on the store still resume."
    )
    return replace(tokenizer, stop_ids=old.tokenizer.stop_ids)


def _commit(account: Account, builder: SampleBuilder, old: Manifest | None, lock: Lock) -> Manifest:
    job, store = account.job, account.job.folder.location
    lock.check()
    if cause := account.failure():
        write_rejects(account, file := FAILED_REJECTS if old else REJECTS)
        listed = f"\nAll are listed in {files.redact(files.join(store, file))}." if account.whole.reasons else ""
        raise RaysftError(cause + listed)
    for warning in account.warnings():
        say(f"Warning: {warning}")
    tokenizer = TokenizerInfo(
        *write_tokenizer(store, builder.model.files),
        vocab_size=builder.tokenizer.vocab_size,
        pad_id=builder.tokenizer.pad_id,
        stop_ids=builder.stop_ids(),
        added_ids=list(builder.model.added_ids),
    )
    manifest = make_manifest(account, _with_old_stops(tokenizer, old, job))
    # Other rules that gave the very same packs leave a store's account as it is, too.
    kept = old if old and old.revision != job.revision and not job.recipe.overwrite else None
    if kept and kept.fingerprint == manifest.fingerprint:
        manifest = replace(kept, recipe=manifest.recipe, sources=manifest.sources)
    if not old or job.recipe.overwrite or "model" in old.statistics or old.recipe["model"] != job.recipe.model:
        manifest = replace(manifest, statistics={**manifest.statistics, "model": builder.model.origin})
    if manifest != old or (account.worked and not kept) or job.folder.size(REJECTS) is None:
        write_rejects(account, REJECTS)
        lock.check()
        write_manifest(store, manifest)
    else:
        say("The store is up to date.")
    lock.check()
    delete_unused(store, manifest, old, account.work_files)
    return manifest
