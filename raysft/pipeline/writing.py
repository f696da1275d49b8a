"""What a task of `prepare` does with one split: nothing if it is finished, else its shards and then its receipt."""

from raysft import storage
from raysft.errors import Reject
from raysft.formats.entries import parse_split
from raysft.pipeline.job import Job, Work
from raysft.pipeline.keys import Keys
from raysft.pipeline.overlap import read_drops
from raysft.pipeline.split import process_split
from raysft.reading.splits import Split
from raysft.store.manifest import Shard, checksum, digest
from raysft.store.shards import group_packs
from raysft.store.work import Receipt, read_receipt, work_file, write_receipt
from raysft.store.writer import write_shard
from raysft.types import Pack, Side


def receipt_name(work: Work, split: str) -> str:
    return digest([split, work.drops[split]]) if split in work.drops else split


def _size(job: Job, file: str) -> int | None:
    found = storage.info(storage.join(job.store, file))
    return found.size if found else None


def _is_intact(job: Job, shard: Shard) -> bool:
    return checksum(storage.read_bytes(storage.join(job.store, shard.file))) == shard.checksum


def index_split(job: Job, work: Work, split: Split) -> str:
    """Write the split's keys, for the steps that must see every record before any is tokenized. Gives its name."""
    name = job.name(work, split.digest)
    if not _size(job, work_file(name, "keys")):
        keys = Keys()
        for source, line, record in parse_split(split, work.source, job.recipe):
            if not isinstance(record, Reject):
                keys.add(source, line, record)
        storage.write_bytes(storage.join(job.store, work_file(name, "keys")), keys.to_bytes())
    return name


def prepare_split(job: Job, work: Work, split: Split) -> tuple[str, Receipt, bool]:
    """The split's name and receipt, and whether it had to be tokenized."""
    name = job.name(work, split.digest)
    has_keys = _size(job, work_file(name, "keys"))
    receipt = read_receipt(job.store, receipt_name(work, name), lambda file: _size(job, file)) if has_keys else None
    if receipt and (not job.recipe.overwrite or all(_is_intact(job, shard) for shard in receipt.shards)):
        return name, receipt, False

    def write(side: Side, packs: list[Pack]) -> Shard:
        return write_shard(job.store, packs, work.source.name, side, group_packs(job.recipe.max_length))

    result = process_split(job, work, split, read_drops(job, work, name), write)
    if not has_keys:
        storage.write_bytes(storage.join(job.store, work_file(name, "keys")), result.keys.to_bytes())
    receipt = Receipt(receipt_name(work, name), result.emitted, result.tally)
    write_receipt(job.store, receipt, result.rejects)
    return name, receipt, True
