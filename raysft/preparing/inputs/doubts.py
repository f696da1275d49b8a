"""This module looks for doubts in each source's first records, so that the run stops before it has tokenized much."""

from collections.abc import Sequence

from raysft.accounting.tally import Tally
from raysft.errors import RaysftError
from raysft.formats.seen import Seen
from raysft.formats.unread import first_doubt
from raysft.preparing.collector import without_garbage_collection
from raysft.preparing.curating import curated_batches
from raysft.preparing.plan import Job
from raysft.preparing.sinks import to_tally
from raysft.preparing.split import process_split
from raysft.reading.first_splits import read_first_splits
from raysft.reading.units import Unit

_FIRST_BYTES = 1_000_000


@without_garbage_collection()
def check_doubts(job: Job, units: Sequence[Unit]) -> None:
    """Raise the first doubt at the start of any source that has no transform, since a transform may be slow.

    Any other doubt is found later, when its source is added up.
    """
    doubt = find_early_doubt(job, [unit for unit in units if not unit.source.transform], _FIRST_BYTES)
    if doubt:
        raise RaysftError(doubt)


def find_early_doubt(job: Job, units: Sequence[Unit], size: int) -> str | None:
    """Return the message of the first doubt in the first `size` bytes of any source, or None if there is none."""
    for source, split in read_first_splits(units, job.recipe, size):
        seen = Seen()
        for _ in curated_batches(job, source, split, seen=seen):
            pass  # parsing fills `seen`
        allowed = job.recipe.for_source(source).allow
        if not first_doubt(Tally(keys=seen.keys), allowed):
            continue
        # `where` or the chat template may read a key that parsing does not, so only the whole work settles it.
        doubt = first_doubt(process_split(job, source, split, {}, to_tally).tally, allowed)
        if doubt:
            return doubt
    return None
