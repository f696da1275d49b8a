"""raysft's own stages in one process, without Ray: for files so small that the start-up would hide their rate."""

from collections.abc import Iterator
from functools import cache

from benchmarks.peers import MAX_LENGTH, PeerInput
from benchmarks.text import MODEL
from raysft.errors import Reject
from raysft.formats.entries import parse_split
from raysft.packing.packs import flat_bins
from raysft.reading.listing import list_source
from raysft.reading.splits import read_splits
from raysft.reading.units import plan_units
from raysft.recipe.load import load_recipe
from raysft.samples.builder import SampleBuilder
from raysft.store.shards import flat_table, group_packs
from raysft.store.writer import write_shard
from raysft.tokenizing.model_files import load_model_files
from raysft.types import Record


def records_by_split(path: str) -> Iterator[list[Record]]:
    recipe = load_recipe(sources=[path], model=MODEL)
    (source,) = recipe.sources
    for unit in plan_units(source, list_source(source), recipe):
        for split in read_splits(unit, recipe):
            yield [entry.record for entry in parse_split(split, source, recipe) if not isinstance(entry.record, Reject)]


@cache
def _builder() -> SampleBuilder:
    recipe = load_recipe(model=MODEL)
    return SampleBuilder(load_model_files(recipe), recipe)


def prepare(job: PeerInput, scratch: str) -> None:
    for records in records_by_split(job.input):
        samples = [sample for outcome in _builder().build(records) for sample in outcome.samples]
        packs = flat_table(flat_bins(samples, MAX_LENGTH, False))
        write_shard(scratch, packs, job.input, "train", group_packs(MAX_LENGTH))
