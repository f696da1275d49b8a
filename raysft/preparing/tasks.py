"""These are the tasks that run.py starts for each split. Each skips the work whose files an earlier run has left.

A task may run twice, as when Ray loses its worker, and then writes the same files again.
"""

from collections.abc import Iterable
from typing import NamedTuple

from raysft.preparing.plan import Job
from raysft.preparing.searches.index import write_index, write_signatures
from raysft.preparing.searches.shares import read_drops
from raysft.preparing.sinks import Sink
from raysft.preparing.split import process_split
from raysft.reading.splits import Split
from raysft.reading.units import Unit
from raysft.store.manifest import Shard, digest
from raysft.store.work import Receipt, read_receipt, work_file, write_receipt, write_sealed


class PreparedSplit(NamedTuple):
    name: str
    receipt: Receipt
    was_tokenized: bool
    """It is False if an earlier run had finished the split."""


def index_split(job: Job, unit: Unit, split: Split) -> str:
    """Write the split's index, for the searches that must see every record before any is tokenized. Return its name."""
    name, split = job.named(unit.source, split)
    if _must_write(job, job.index_files(name).values()):
        write_index(job, unit.source, split, name)
    return name


def sign_split(job: Job, unit: Unit, split: Split) -> None:
    """Write the signatures of the split's records, for the search for near-duplicates."""
    name, split = job.named(unit.source, split)
    if _must_write(job, job.signature_files(name).values()):
        write_signatures(job, unit.source, split, name)


def prepare_split(sink: Sink[Shard], job: Job, unit: Unit, split: Split) -> PreparedSplit:
    """Give the split's packs to the sink, and then write its records' hashes, its rejects and its receipt."""
    name, split = job.named(unit.source, split)
    folder = job.folder
    hashes_file = work_file(name, "keys")
    has_hashes = not job.recipe.overwrite and bool(folder.size(hashes_file))
    if has_hashes:
        receipt = read_receipt(folder, receipt_name(job, name), folder.size)
        if receipt:
            return PreparedSplit(name, receipt, was_tokenized=False)

    result = process_split(job, unit.source, split, read_drops(job, name), sink)
    result.images.save_stamps(name)
    if not has_hashes:
        write_sealed(folder, hashes_file, result.hashes.to_bytes())
    receipt = Receipt(receipt_name(job, name), result.shards, result.tally)
    if folder.location:  # a folder in memory has no later run to read a receipt
        write_receipt(folder, receipt, result.rejects)
    return PreparedSplit(name, receipt, was_tokenized=True)


def receipt_name(job: Job, split_name: str) -> str:
    """Return the name of a split's receipt, which changes with the records that the searches drop from it."""
    if split_name in job.drops:
        return digest([split_name, job.drops[split_name]])
    return split_name


def _must_write(job: Job, work_files: Iterable[str]) -> bool:
    return job.recipe.overwrite or any(job.folder.size(file) is None for file in work_files)
