"""raysft's own stages in one process, without Ray: for files so small that the start-up would hide their rate."""

from collections.abc import Iterator

import raysft
from benchmarks.peers import PeerInput
from benchmarks.text import MODEL
from raysft.errors import Reject
from raysft.formats.entries import parse_split
from raysft.formats.load_recipe import load_recipe
from raysft.reading.listing import list_source
from raysft.reading.splits import read_splits
from raysft.reading.units import plan_units
from raysft.types import Record


def records_by_split(path: str) -> Iterator[list[Record]]:
    recipe = load_recipe(sources=[path], model=MODEL)
    (source,) = recipe.sources
    for unit in plan_units(source, list_source(source), recipe):
        for split in read_splits(unit, recipe):
            yield [entry.record for entry in parse_split(split, source, recipe) if not isinstance(entry.record, Reject)]


def prepare(job: PeerInput, scratch: str) -> None:
    raysft.prepare(sources=[job.input], model=MODEL, out=f"{scratch}/store")
