"""A split's records, parsed and through their source's steps. Every sink starts here."""

from collections.abc import Iterator

from raysft.curation.duplicates import Drops, Hashes, without_drops
from raysft.curation.steps import row_edit, through
from raysft.formats.columns.chats import Batch
from raysft.formats.entries import parse_batches
from raysft.formats.scored.rows import TemplateKeys
from raysft.formats.seen import Seen
from raysft.preparing.images import SplitImages
from raysft.preparing.plan import Job, builder_of
from raysft.reading.splits import Split
from raysft.recipe.source import Source


def curated(
    job: Job, source: Source, split: Split, seen: Seen | None = None, images: SplitImages | None = None
) -> Iterator[Batch]:
    """Chats stay in columns, unless a step needs objects or the template reads a key of their metadata."""
    steps = job.steps[source.name]
    record_steps = [step for step in steps if step.takes == "records"]
    on_columns = [step.on_columns for step in record_steps if step.on_columns]
    image_step = (images or SplitImages(job, source)).step
    template_keys = _template_keys(job, source)
    for batch in parse_batches(split, source, job.recipe, row_edit(steps, split), seen, template_keys):
        has_template_keys = len(batch.chats) and template_keys and template_keys([batch.chats.with_every_key()])
        if len(on_columns) < len(record_steps) or has_template_keys:
            yield Batch.of(through([image_step, *record_steps], batch.all_entries()))
            continue
        chats = batch.chats
        for apply in on_columns if len(chats) else ():
            chats = apply(chats)
        yield Batch(chats, through([image_step, *record_steps], batch.entries), batch.in_columns)


def hashed(job: Job, source: Source, batches: Iterator[Batch], hashes: Hashes, drops: Drops) -> Iterator[Batch]:
    """Notes each record's hash and side, and leaves out those that a search has listed."""
    is_held_out = job.holding_out(source)
    template_keys = _template_keys(job, source)
    for batch in batches:
        first = len(hashes.lines)
        hashes.add(batch, is_held_out, template_keys)
        yield without_drops(batch, first, drops) if drops else batch


def _template_keys(job: Job, source: Source) -> TemplateKeys | None:
    return builder_of(job, source).passed_keys if job.model else None
