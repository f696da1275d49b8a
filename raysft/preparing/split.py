"""Processing one split, from its bytes to its packs. This is the work of one task, and it knows nothing of Ray.

The records come parsed and curated, batch by batch. The builder makes their samples, `RecordLog` counts what became of
each record, and the sharder packs the samples. Each shard's packs are checked, and then handed to the run's sink.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np
import pyarrow as pa

from raysft.accounting.tally import Tally
from raysft.curation.keys import Drops, SplitKeys
from raysft.errors import RaysftError, Reject
from raysft.formats.columns.chats import RecordBatch
from raysft.formats.seen import Seen
from raysft.preparing.collector import without_garbage_collection
from raysft.preparing.curating import curated_batches, hash_and_drop
from raysft.preparing.images import SplitImages
from raysft.preparing.plan import Job, builder_of
from raysft.preparing.record_log import RecordLog
from raysft.preparing.sharding import Sharder
from raysft.preparing.sinks import Sink, SinkOutput
from raysft.reading.splits import Split
from raysft.recipe.source import Source
from raysft.rendering.outcome import Outcome
from raysft.samples.audit import Auditor, Disagreement
from raysft.samples.builder import SampleBuilder
from raysft.samples.column_builder import ColumnOutcomes
from raysft.samples.columns import SampleColumns
from raysft.store.checks import PackLimits, fault_in
from raysft.types import Chat, Record, Sample, Side

_SMALLEST_PORTION = 32
_PORTION_TOKENS = 1_000_000
"""A batch is built in portions of about this many tokens, which bounds memory.

The parser has sized the batch already, but only by the text in its rows. A system prompt, a template or a tree can
make a record's samples many times as large as its row, and only building shows that.
"""


@dataclass
class SplitResult(Generic[SinkOutput]):
    images: SplitImages
    tally: Tally
    rejects: list[dict[str, Any]]
    shards: list[SinkOutput] = field(default_factory=list)
    """What the sink returned for each shard."""
    hashes: SplitKeys = field(default_factory=SplitKeys)


def process_split(
    job: Job, source: Source, split: Split, drops: Drops, sink: Sink[SinkOutput]
) -> SplitResult[SinkOutput]:
    """Give the sink each shard's packs, and account for every record. A job with no model only parses."""
    builder = builder_of(job, source) if job.model else None
    with without_garbage_collection():
        try:
            return _Pass(job, source, split, builder, sink, audited=True).run(drops)
        except Disagreement:
            assert builder
            result = _Pass(job, source, split, builder.slow_twin, sink, audited=False).run(drops)
            result.tally.notes["audit_failed"] += 1
            return result


class _Pass(Generic[SinkOutput]):
    """One pass over a split. A record's place is its index among the split's records."""

    def __init__(
        self,
        job: Job,
        source: Source,
        split: Split,
        builder: SampleBuilder | None,
        sink: Sink[SinkOutput],
        audited: bool,
    ) -> None:
        self._job = job
        self._source = source
        self._split = split
        self._builder = builder
        self._sink = sink
        self._is_held_out = job.holding_out(source)
        self._log = RecordLog(job.recipe, source)
        self._result: SplitResult[SinkOutput] = SplitResult(
            SplitImages(job, source), self._log.tally, self._log.rejects
        )
        self._portion_size = _SMALLEST_PORTION

        # There are two generators, so that the order of packs does not depend on how many records were audited.
        packing_random, audit_random = np.random.default_rng([job.recipe.seed, int(split.digest, 16)]).spawn(2)
        self._sharder = Sharder(job.recipe, source, packing_random, self._log.tally, self._write_shard)
        self._auditor = None
        if builder and audited:
            self._auditor = Auditor(builder, audit_random)

    def run(self, drops: Drops) -> SplitResult[SinkOutput]:
        result = self._result
        seen = Seen()
        records_by_file = Counter[str]()
        batches = curated_batches(self._job, self._source, self._split, seen, result.images)
        with self._log.counting_slow_paths(self._builder):
            for batch in hash_and_drop(self._job, self._source, batches, result.hashes, drops):
                self._build_in_portions(batch, first_place=records_by_file.total())
                records_by_file.update(batch.chats.sources.tolist())
                records_by_file.update([entry.source for entry in batch.entries])
            result.images.delete_downloads()
            self._sharder.flush()
            self._log.add_files(records_by_file, seen)
        return result

    def _build_in_portions(self, batch: RecordBatch, first_place: int) -> None:
        start = 0
        while start < len(batch):
            portion = batch.between(start, start + self._portion_size)
            if self._builder:
                tokens = self._build(self._builder, portion, first_place + start)
            else:
                tokens = 0
                self._keep_unbuilt(portion, first_place + start)
            start += len(portion)
            # The next records are likely to give as many tokens each as these did.
            self._portion_size = max(_SMALLEST_PORTION, _PORTION_TOKENS * len(portion) // (tokens + 1))
            if self._sharder.is_full():
                self._sharder.flush()

    def _build(self, builder: SampleBuilder, batch: RecordBatch, first_place: int) -> int:
        """Build and keep the batch's samples, and return how many tokens that made."""
        chats = batch.chats
        column_outcomes = builder.build_columns(chats)
        self._keep_columns(batch, first_place, column_outcomes)

        batch = batch.as_entries(~column_outcomes.are_built())  # the other chats become objects
        records = _parsed_records(batch)
        outcomes = builder.build(records)
        self._keep_entries(batch, first_place, outcomes)

        if self._auditor:
            self._auditor.audit_batch(chats, column_outcomes, records, outcomes)
        entry_tokens = sum([sample.length for outcome in outcomes for sample in outcome.samples])
        return len(column_outcomes.samples.ids) + entry_tokens

    def _keep_unbuilt(self, batch: RecordBatch, first_place: int) -> None:
        """With no model, every record that parses counts as kept."""
        self._log.add_kept_chats(batch.chats, np.ones(len(batch.chats), bool))
        outcomes = [Outcome(dropped=list(record.left_out or ())) for record in _parsed_records(batch)]
        self._keep_entries(batch, first_place, outcomes)

    def _keep_columns(self, batch: RecordBatch, first_place: int, outcomes: ColumnOutcomes) -> None:
        if not len(outcomes.samples):
            return
        self._log.add_kept_chats(batch.chats, outcomes.are_built())
        self._log.tally.notes += outcomes.count_notes()
        places = first_place + np.flatnonzero(batch.in_columns)
        is_held_out = self._is_held_out.of_chats(batch.chats)
        self._sharder.add(outcomes.samples, places[outcomes.owners], is_held_out[outcomes.owners])

    def _keep_entries(self, batch: RecordBatch, first_place: int, outcomes: list[Outcome]) -> None:
        """Log the batch's entries, and keep their samples. `outcomes` are those of `_parsed_records(batch)`."""
        remaining_outcomes = iter(outcomes)
        kept_records: list[Record] = []
        samples: list[Sample] = []
        sample_counts = np.zeros(len(batch.entries), np.int64)
        is_held_out = np.zeros(len(batch.entries), bool)
        for index, (file, line, record) in enumerate(batch.entries):
            if isinstance(record, Reject):
                self._log.add_refusal(file, line, record)
                continue
            outcome = next(remaining_outcomes)
            self._log.add_outcome(file, line, outcome)
            if outcome.refusal is not None:
                continue

            kept_records.append(record)
            if isinstance(record, Chat) and record.images:
                self._result.images.store(record, outcome.samples)
            for sample in outcome.samples:
                sample.source = file
                sample.line = line
            is_held_out[index] = self._is_held_out(record)
            if outcome.joinable:
                self._sharder.add_documents(outcome.samples, is_held_out[index])
            else:
                samples += outcome.samples
                sample_counts[index] = len(outcome.samples)

        self._log.add_answers(kept_records)
        if samples:
            places = first_place + np.flatnonzero(~batch.in_columns)
            self._sharder.add(
                SampleColumns.of(samples), np.repeat(places, sample_counts), np.repeat(is_held_out, sample_counts)
            )

    def _write_shard(self, side: Side, packs: pa.Table) -> None:
        assert self._builder
        recipe = self._job.recipe
        fault = fault_in(packs, PackLimits(recipe.max_length, recipe.pack_tokens, self._builder.tokenizer.vocab_size))
        if fault:
            raise RaysftError(
                f"raysft made a shard of {self._source.name} that {fault}, and has not written it. Please report this."
            )
        self._result.shards.append(self._sink(self._job, self._source.name, side, packs))


def _parsed_records(batch: RecordBatch) -> list[Record]:
    """Return the records of the batch's entries that have not been refused."""
    return [entry.record for entry in batch.entries if not isinstance(entry.record, Reject)]
