"""Parsing a split, and putting its records through their source's curation steps.

Everything that reads a split's records starts here: `prepare`, the searches for duplicates, `inspect` and `convert`.
"""

from collections.abc import Iterator

from raysft.curation.keys import Drops, SplitKeys, without_drops
from raysft.curation.steps import row_edit, run_steps
from raysft.formats.columns.chats import RecordBatch
from raysft.formats.entries import parse_batches
from raysft.formats.scored.groups import TemplateKeys
from raysft.formats.seen import Seen
from raysft.preparing.images import SplitImages
from raysft.preparing.plan import Job, builder_of
from raysft.reading.splits import Split
from raysft.recipe.source import Source


def curated_batches(
    job: Job, source: Source, split: Split, seen: Seen | None = None, images: SplitImages | None = None
) -> Iterator[RecordBatch]:
    """Yield the split's batches after the steps.

    Chats stay in columns, unless a step can only take objects, or the template reads a key of their metadata.
    """
    steps = job.steps[source.name]
    record_steps = [step for step in steps if step.takes == "records"]
    column_steps = [step.on_columns for step in record_steps if step.on_columns]
    steps_need_objects = len(column_steps) < len(record_steps)
    images = images or SplitImages(job, source)
    entry_steps = [images.step, *record_steps]
    template_keys = _template_keys(job, source)

    for batch in parse_batches(split, source, job.recipe, row_edit(steps, split), seen, template_keys):
        chats = batch.chats
        template_reads_metadata = False
        if len(chats) and template_keys:
            template_reads_metadata = bool(template_keys([chats.with_every_key()]))
        if steps_need_objects or template_reads_metadata:
            yield RecordBatch.of(run_steps(entry_steps, batch.all_entries()))
            continue
        if len(chats):
            for column_step in column_steps:
                chats = column_step(chats)
        yield RecordBatch(chats, run_steps(entry_steps, batch.entries), batch.in_columns)


def hash_and_drop(
    job: Job, source: Source, batches: Iterator[RecordBatch], hashes: SplitKeys, drops: Drops
) -> Iterator[RecordBatch]:
    """Add each record's hash and side to `hashes`. Yield the batches, less the records that a search has dropped."""
    is_held_out = job.holding_out(source)
    template_keys = _template_keys(job, source)
    for batch in batches:
        first_place = len(hashes.lines)
        hashes.add(batch, is_held_out, template_keys)
        if drops:
            batch = without_drops(batch, first_place, drops)
        yield batch


def _template_keys(job: Job, source: Source) -> TemplateKeys | None:
    if not job.model:
        return None
    return builder_of(job, source).passed_keys
