"""The texts of a few near-duplicates, to be shown side by side. The search has no text, so it is read again here."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from raysft.cluster.executor import Executor
from raysft.curation.texts import preview_of, record_text
from raysft.errors import Reject
from raysft.preparing.curating import curated_batches
from raysft.preparing.searches.near_duplicates import NearCopy, RecordInSplit
from raysft.preparing.searches.shares import Shares
from raysft.reading.splits import read_splits
from raysft.reading.units import Unit


class _WantedRecords(NamedTuple):
    unit: Unit
    split: int
    numbers: set[int]


def describe_near_copies(
    shares: Shares, units: Sequence[Unit], copies: Sequence[NearCopy], executor: Executor
) -> list[dict[str, Any]]:
    """Return JSON for the manifest, with the file, line and text of each copy and of its original."""
    if not copies:
        return []
    numbers_by_split = defaultdict(set)
    for copy in copies:
        for split, number in (copy.record, copy.original):
            numbers_by_split[split].add(number)
    wanted = [
        _WantedRecords(units[shares.splits[split].unit], split, numbers) for split, numbers in numbers_by_split.items()
    ]
    descriptions: dict[RecordInSplit, dict[str, Any]] = {}
    for of_split in executor.map(_describe_records, shares, wanted, "near-duplicates to be read"):
        descriptions |= of_split
    return [
        {
            "reason": "near_duplicate",
            "name": shares.splits[copy.record.split].source,
            **descriptions[copy.record],
            "share": copy.similarity,
            "matches": descriptions[copy.original],
        }
        for copy in copies
    ]


def _describe_records(shares: Shares, wanted: _WantedRecords) -> dict[RecordInSplit, dict[str, Any]]:
    job = shares.job
    splits_of_unit = read_splits(wanted.unit, job.recipe)
    split = next(islice(splits_of_unit, shares.splits[wanted.split].index_in_unit, None))
    lines = shares.read_keys([wanted.split])["line"]  # the true lines, which a byte range of a file may not know
    descriptions = {}
    number = 0
    for batch in curated_batches(job, wanted.unit.source, split):
        for entry in batch.all_entries():
            if isinstance(entry.record, Reject):
                continue
            if number in wanted.numbers:
                descriptions[RecordInSplit(wanted.split, number)] = {
                    "source": entry.source,
                    "line": int(lines[number]),
                    "text": preview_of(record_text(entry.record, job.recipe.near_duplicates.by)),
                }
            number += 1
        if len(descriptions) == len(wanted.numbers):
            break
    return descriptions
