"""Finish a store once its shards are written: add the tokenizer, the rejects and the manifest, and then clean up.

Until the manifest is replaced, any earlier store in the folder stays readable.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from raysft import files
from raysft.accounting.tally import FATES, UNLISTED, Tally
from raysft.console import say
from raysft.errors import RaysftError
from raysft.preparing.account import Account
from raysft.recipe.recorded import recorded
from raysft.recipe.schema import Recipe
from raysft.samples.builder import SampleBuilder
from raysft.store.cleanup import FAILED_REJECTS, delete_unused
from raysft.store.lock import Lock
from raysft.store.manifest import REJECTS, Manifest, SourceInfo, TokenizerInfo, digest, write_manifest
from raysft.store.older.formats import FORMAT_VERSION, TEXT_FORMAT_VERSION
from raysft.store.reader import Store
from raysft.store.score_files import record_older_keys
from raysft.store.shards import group_packs
from raysft.store.work import for_each, read_sealed
from raysft.store.writer import write_tokenizer

ManifestCheck = Callable[[Manifest], None]

_KEYS_WITH_LOCATIONS = ("path", "transform", "scores", "image_root")


@dataclass(frozen=True)
class Destination:
    """This is the folder that `prepare` writes, while it holds the lock."""

    store: str
    old: Manifest | None
    """The manifest that the folder had before this run."""
    lock: Lock
    accept: ManifestCheck
    """It sees the new manifest before that is written, and may raise to leave the store as it was."""


def commit(account: Account, builder: SampleBuilder, destination: Destination) -> Manifest:
    """Make the run's shards the store, and return its manifest. If the run fails, write only its rejects, and raise."""
    job = account.job
    store = destination.store
    old = destination.old
    destination.lock.check()
    _raise_if_failed(account, destination)
    for warning in account.warnings():
        say(f"Warning: {warning}")

    manifest = make_manifest(account, _store_tokenizer(store, builder))
    manifest = replace(manifest, statistics={**manifest.statistics, "model": builder.model.origin})
    if old and old.shards == manifest.shards and old.options == manifest.options:
        manifest = replace(manifest, fingerprint=old.fingerprint)  # so that the training runs on it can resume
    destination.accept(manifest)

    if manifest != old or account.tokenized_any or job.folder.size(REJECTS) is None:
        _write_rejects(account, REJECTS)
        destination.lock.check()
        if old:
            record_older_keys(Store(store, old))
        write_manifest(store, manifest)
    else:
        say("The store is up to date.")
    destination.lock.check()
    delete_unused(store, manifest, old, account.work_files, force=job.recipe.overwrite)
    return manifest


def _raise_if_failed(account: Account, destination: Destination) -> None:
    message = account.failure()
    if not message:
        return
    rejects_file = FAILED_REJECTS if destination.old else REJECTS
    _write_rejects(account, rejects_file)
    if account.total_tally.lists_any:
        message += f"\nAll are listed in {files.redact(files.join(destination.store, rejects_file))}."
    raise RaysftError(message)


def _write_rejects(account: Account, file: str) -> None:
    """Join the rejects of all splits into one file."""
    folder = account.job.folder
    split_files = [receipt.rejects_file for _, receipt in account.receipts if receipt.rejects_file]
    with files.open_write(files.join(folder.location, file)) as output:
        for data in for_each(folder.location, partial(read_sealed, folder), split_files):
            output.write(data)


def _store_tokenizer(store: str, builder: SampleBuilder) -> TokenizerInfo:
    folder, checksums = write_tokenizer(store, builder.model.files)
    return TokenizerInfo(
        folder=folder,
        files=checksums,
        vocab_size=builder.tokenizer.vocab_size,
        pad_id=builder.tokenizer.pad_id,
        stop_ids=builder.stop_ids(),
        added_ids=list(builder.model.added_ids),
    )


def make_manifest(account: Account, tokenizer: TokenizerInfo) -> Manifest:
    job = account.job
    contents = [(shard.source, shard.side, shard.content) for shard in account.shards]
    has_images = any(shard.images for shard in account.shards)
    images = {}
    if job.model and has_images:
        images["processor"] = job.model.processor
    return Manifest(
        fingerprint=digest([job.options, contents]),
        recipe=recorded_recipe(job.recipe),
        tokenizer=tokenizer,
        sources=source_infos(job.recipe),
        shards=account.shards,
        group_packs=group_packs(job.recipe.pack_tokens),
        counts=_counts(account),
        weighted=bool(account.total_tally.counts["weighted"]),
        fields=sorted(account.total_tally.sample_fields),
        statistics=_statistics(account),
        options=job.options,
        revision=job.revision,
        images=images,
        format_version=FORMAT_VERSION if has_images else TEXT_FORMAT_VERSION,
    )


def _counts(account: Account) -> dict[str, Any]:
    by_source = {name: _record_counts(tally) | account.size(source=name) for name, tally in account.tallies.items()}
    counts = {
        **_record_counts(account.total_tally),
        **account.size(),
        "duplicates": account.overlap["duplicates"],
        "eval_prompts": account.overlap["eval_prompts"],
        "sides": {side: account.size(side) for side in ("train", "eval")},
        "sources": by_source,
    }
    unlisted = sum(account.total_tally.reasons[f"skipped:{reason}"] for reason in UNLISTED)
    if unlisted:
        counts["unlisted"] = unlisted
    return counts


def _record_counts(tally: Tally) -> dict[str, int]:
    return {fate: tally.counts[fate] for fate in FATES}


def _statistics(account: Account) -> dict[str, Any]:
    statistics = {
        "total": account.total_tally.to_json(),
        "sources": {name: tally.to_json() for name, tally in account.tallies.items()},
    }
    if any(account.curation.values()):
        statistics["curation"] = account.curation
    return statistics


def recorded_recipe(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe as a manifest holds it, without credentials."""
    keys = recorded(recipe, {"out", "overwrite", "address", "train"})
    for source in (*keys["sources"], *keys["eval"], *keys.get("decontaminate", ())):
        for key in _KEYS_WITH_LOCATIONS:
            if key in source:
                source[key] = files.redact(source[key])
    return keys


def source_infos(recipe: Recipe) -> list[SourceInfo]:
    return [SourceInfo(source.name, source.weight, source.shuffle) for source in recipe.all_sources]
