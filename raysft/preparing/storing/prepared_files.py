"""Find the data files that are still as they were when a store was prepared from them."""

from collections.abc import Iterator
from contextlib import suppress

from pydantic import ValidationError

from raysft.curation.steps import steps_of
from raysft.errors import RaysftError
from raysft.preparing.plan import Job, stamps_of, units_of_source
from raysft.reading.hub import find_files
from raysft.reading.listing import InputFile
from raysft.reading.splits import read_splits
from raysft.reading.units import Unit, count_lines, with_first_lines
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source
from raysft.store.input_stamps import read_input_stamps
from raysft.store.older.receipts import were_made_from
from raysft.store.reader import Store
from raysft.store.work import StorageFolder


def prepared_files(store: Store) -> set[InputFile]:
    """Return the files that have their recorded stamps. Where one does not, its source is read to compare it."""
    stamps = read_input_stamps(store)
    unchanged: set[InputFile] = set()
    for key in ("sources", "eval"):
        for source_keys in store.manifest.recipe.get(key, ()):
            with suppress(RaysftError, ValidationError):  # it is a Dataset, or lies elsewhere by now
                source = Source.model_validate(source_keys)
                inputs, _ = find_files(source, held_out=key == "eval")
                stamped = {file for file, stamp in zip(inputs, stamps_of(inputs), strict=True) if stamp in stamps}
                unchanged |= stamped
                # A store may be someone else's, so code that its manifest names is never run.
                if len(stamped) < len(inputs) and not source.transform:
                    unchanged |= _files_with_same_content(store, source)
    return unchanged


def _files_with_same_content(store: Store, source: Source) -> set[InputFile]:
    """Return all the source's files if its shards were made from what they hold now, and otherwise none."""
    manifest = store.manifest
    recipe = Recipe.model_validate(manifest.recipe)
    steps = {source.name: steps_of(source, recipe)}
    job = Job(recipe, model=None, options=manifest.options, steps=steps, revision=manifest.revision)
    units = units_of_source(source, recipe)
    shards = [shard for shard in manifest.shards if shard.source == source.name]
    if not were_made_from(shards, _split_names(job, units), StorageFolder(store.path)):
        return set()
    return {file for unit in units for file in unit.files}


def _split_names(job: Job, units: list[Unit]) -> Iterator[str]:
    line_counts = (count_lines(unit) for unit in units if unit.is_byte_range)
    for unit in with_first_lines(units, line_counts):
        for split in read_splits(unit, job.recipe):
            yield job.name(unit.source, split.digest)
