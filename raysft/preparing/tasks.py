"""What a task does with one split: nothing if it is finished, else its shards and then its receipt."""

from raysft.curation.duplicates import Hashes, rows_of
from raysft.errors import RaysftError
from raysft.preparing.index import write_index
from raysft.preparing.plan import Job
from raysft.preparing.revisions import revision_of
from raysft.preparing.shares import read_drops
from raysft.preparing.sinks import Sink
from raysft.preparing.split import process_split
from raysft.reading.splits import Split
from raysft.reading.units import Unit
from raysft.store.manifest import Shard, checksum, digest
from raysft.store.work import Receipt, read_receipt, work_file, write_receipt


class OtherRevision(RaysftError):
    """A split is not finished, and this raysft does not have the job's rules to finish it by."""


def receipt_name(job: Job, split: str) -> str:
    return digest([split, job.drops[split]]) if split in job.drops else split


def index_split(job: Job, unit: Unit, split: Split) -> str:
    """Write the split's index, for the searches that must see every record before any is tokenized. Gives its name."""
    name = job.name(unit.source, split.digest)
    if any(job.folder.size(file) is None for file in job.index_files(name).values()):
        _check_revision(job)
        write_index(job, unit.source, split, name)
    return name


def prepare_split(sink: Sink[Shard], job: Job, unit: Unit, split: Split) -> tuple[str, Receipt, bool]:
    """The split's name and receipt, and whether it had to be tokenized."""
    name, folder = job.name(unit.source, split.digest), job.folder
    has_hashes = folder.size(work_file(name, "keys"))
    receipt = read_receipt(folder, receipt_name(job, name), folder.size) if has_hashes else None
    checked = receipt.shards if receipt and job.recipe.overwrite else []
    if receipt and all(checksum(folder.read(shard.file)) == shard.checksum for shard in checked):
        return name, receipt, False
    _check_revision(job)
    result = process_split(job, unit.source, split, read_drops(job, name), sink)
    if unit.source.transform and name in job.drops:
        _check_same_records(unit, result.hashes, folder.read(work_file(name, "keys")))
    if not has_hashes:
        folder.write(work_file(name, "keys"), result.hashes.to_bytes())
    receipt = Receipt(receipt_name(job, name), result.sunk, result.tally)
    if folder.location:  # nothing outlives a folder in memory
        write_receipt(folder, receipt, result.rejects)
    return name, receipt, True


def _check_same_records(unit: Unit, hashes: Hashes, keys: bytes) -> None:
    """Records are left out by their number in the split, so both passes over it must count them alike."""
    if hashes.lines != rows_of([(0, keys)])["line"].tolist():
        raise RaysftError(
            f"{unit.source.name}: the transform {unit.source.transform} kept other rows when it ran a second time. "
            "Make its result depend on the row alone; seed any random choice with the row's text."
        )


def _check_revision(job: Job) -> None:
    if job.revision != revision_of(job.recipe):
        raise OtherRevision
