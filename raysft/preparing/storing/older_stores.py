"""Preparing again a store that an earlier raysft made. Unless it is overwritten, it stays as it was."""

from dataclasses import replace

from raysft import files
from raysft.cluster.choosing import Executors
from raysft.console import say
from raysft.errors import RaysftError
from raysft.preparing.plan import Job
from raysft.preparing.run import Run, with_line_numbers
from raysft.preparing.sinks import to_checksum
from raysft.preparing.storing.commit import recorded_recipe, source_infos
from raysft.preparing.storing.revisions import changes_since
from raysft.reading.splits import Split
from raysft.reading.units import Unit
from raysft.store.arrays import content_checksum
from raysft.store.manifest import Manifest, digest
from raysft.store.reader import Store, check_windows, read_shard
from raysft.store.work import work_file


def as_it_was(job: Job, units: list[Unit], executors: Executors, old: Manifest) -> Manifest:
    """The manifest of a store of other rules, with the recipe's weights. Raises if its input may have changed."""
    shown = files.redact(job.folder.location)
    check_windows(Store(job.folder.location, old))
    if not (_has_same_input(job, units, executors, old) or _gives_same_packs(job, units, executors, old)):
        raise RaysftError(
            f"{shown} was made by other rules than this raysft's, and its input has changed, or nothing shows that it "
            "has not. It stays as it is, and can be trained on. --overwrite replaces it; finish any run on it first."
        )
    changes = "; ".join(changes_since(old.revision, job.recipe))
    say(
        f"{shown} stays as an earlier raysft made it. Since then, {changes}. "
        "--overwrite prepares it anew; a run on it then goes on only if the packs are the same."
    )
    return replace(old, recipe=recorded_recipe(job.recipe), sources=source_infos(job.recipe))


def _has_same_input(job: Job, units: list[Unit], executors: Executors, old: Manifest) -> bool:
    """The result of each search is named after all the splits that it saw, so its file is a witness of the input."""
    recipe, sizes = job.recipe, job.folder.sizes()
    if any(source.transform for source in recipe.all_sources):  # its splits were named after its code
        return False
    if any(sizes.get(shard.file) != shard.size for shard in old.shards):
        return False
    units = with_line_numbers(units, executors)
    done = executors.for_work(units).map_splits(_name, replace(job, revision=old.revision), units, recipe)
    splits = [(name, recipe.is_eval(units[unit].source)) for unit, _, _, name in sorted(done)]
    witnesses = [digest(splits if old.revision < 5 else [name for name, _ in splits])]
    if recipe.selects:
        takes = [repr(source.take) for source in recipe.all_sources]
        witnesses.append(digest([[name for name, _ in splits], takes, job.questions_digest]))
    return all(work_file(name, "overlap") in sizes for name in witnesses)


def _name(job: Job, unit: Unit, split: Split) -> str:
    return job.name(unit.source, split.digest)


def _gives_same_packs(job: Job, units: list[Unit], executors: Executors, old: Manifest) -> bool:
    """Nothing is written in the store to find out."""
    scratch = replace(job, folder=executors.for_work(units).scratch())
    shards, store = Run(scratch, units, executors).finish(to_checksum, "Comparing").shards, job.folder.location
    sizes = job.folder.sizes()
    if len(shards) != len(old.shards) or any(sizes.get(shard.file) != shard.size for shard in old.shards):
        return False
    held = ((one.source, one.side, one.content or content_checksum(read_shard(store, one))) for one in old.shards)
    return all((one.source, one.side, one.content) == was for one, was in zip(shards, held, strict=True))
