"""Handle `prepare` on a store that another revision of the rules made. Without --overwrite, it stays as it is.

Such a store cannot be added to, since its splits cannot be made again by its rules. So `prepare` only checks that it
still stands for the recipe's input, and updates the recipe and the weights in its manifest.
"""

from dataclasses import replace

from raysft import files
from raysft.cluster.choosing import Executors
from raysft.console import counted, say
from raysft.errors import RaysftError
from raysft.preparing.plan import Job
from raysft.preparing.run import run_in_memory, with_line_numbers
from raysft.preparing.searching import selection_name
from raysft.preparing.sinks import to_checksum
from raysft.preparing.storing.commit import Destination, recorded_recipe, source_infos
from raysft.reading.splits import Split
from raysft.reading.units import Unit
from raysft.samples.builder import SampleBuilder
from raysft.store.arrays import content_checksum
from raysft.store.lost_images import intact_images, lost_images
from raysft.store.manifest import Manifest, digest, write_manifest
from raysft.store.older.formats import duplicate_search_key
from raysft.store.older.receipts import were_made_from
from raysft.store.older.revisions import changes_since
from raysft.store.older.wrong_windows import refuse_wrong_windows
from raysft.store.reader import read_shard
from raysft.store.work import work_file


def keep_older_store(
    job: Job, units: list[Unit], executors: Executors, builder: SampleBuilder, destination: Destination
) -> Manifest:
    """Return the store's updated manifest. Raise if the store is faulty, or if its input may have changed."""
    store = destination.store
    old = destination.old
    assert old
    _refuse_lost_images(store, old)
    refuse_wrong_windows(store, old, read_shard)
    if not (_has_same_input(job, units, executors, old) or _gives_same_packs(job, units, executors, old)):
        raise RaysftError(
            f"{files.redact(store)} was made by other rules than this raysft's, and its input has changed, or nothing "
            "shows that it has not. It stays as it is, and can be trained on. --overwrite replaces it; finish any run "
            "on it first."
        )
    changes = "; ".join(changes_since(old.revision, job.recipe))
    say(
        f"{files.redact(store)} stays as an earlier raysft made it. Since then, {changes}. "
        "--overwrite prepares it anew; a run on it then goes on only if the packs are the same."
    )

    manifest = replace(old, recipe=recorded_recipe(job.recipe), sources=source_infos(job.recipe))
    destination.accept(manifest)
    if old.tokenizer.stop_ids != builder.stop_ids():
        say(
            f"Warning: the store's stop tokens are {old.tokenizer.stop_ids}, and those that end a turn are "
            f"{builder.stop_ids()}. --overwrite corrects them."
        )
    if manifest != old:
        destination.lock.check()
        write_manifest(store, manifest)
    return manifest


def _refuse_lost_images(store: str, old: Manifest) -> None:
    if not old.images:
        return
    lost = lost_images(store, old.shards, intact_images(store, files.list_files(store)))
    if lost:
        raise RaysftError(
            f"{files.redact(store)} was made by other rules than this raysft's, and has lost "
            f"{counted(len(lost), 'image')}, such as {min(lost)}. Restore the files, or give --overwrite."
        )


def _has_same_input(job: Job, units: list[Unit], executors: Executors, old: Manifest) -> bool:
    """Return whether the store's work files show that it was made from this input. It is read, but not tokenized.

    The result of each search is named after all the splits that it saw. So we name the splits as the store's revision
    did, and look for the results. A run that failed leaves such results too, so the receipts must agree.
    """
    recipe = job.recipe
    sizes = job.folder.sizes()
    if not _has_every_shard(old, sizes):
        return False

    units = with_line_numbers(units, executors)
    old_job = replace(job, revision=old.revision)
    splits = sorted(executors.for_work(units).map_splits(_name_split, old_job, units, recipe))
    split_names = [split.result for split in splits]
    are_eval = [recipe.is_eval(units[split.unit].source) for split in splits]

    result_names = [digest(duplicate_search_key(old.revision, split_names, are_eval))]
    if recipe.selects:
        result_names.append(selection_name(job, split_names))
    was_searched = all(work_file(name, "overlap") in sizes for name in result_names)
    return was_searched and were_made_from(old.shards, split_names, job.folder)


def _name_split(job: Job, unit: Unit, split: Split) -> str:
    name, _ = job.named(unit.source, split)
    return name


def _gives_same_packs(job: Job, units: list[Unit], executors: Executors, old: Manifest) -> bool:
    """Return whether today's rules make the store's packs from this input. Nothing is written in the store."""
    new_shards = run_in_memory(job, units, executors).finish(to_checksum, "Comparing").shards
    if len(new_shards) != len(old.shards) or not _has_every_shard(old, job.folder.sizes()):
        return False
    for new_shard, old_shard in zip(new_shards, old.shards, strict=True):
        # The first manifests do not have the checksum of a shard's content.
        old_content = old_shard.content or content_checksum(read_shard(job.folder.location, old_shard))
        if (new_shard.source, new_shard.side, new_shard.content) != (old_shard.source, old_shard.side, old_content):
            return False
    return True


def _has_every_shard(manifest: Manifest, sizes: dict[str, int]) -> bool:
    return all(sizes.get(shard.file) == shard.size for shard in manifest.shards)
