"""One split, from its bytes to its packs. It knows nothing of Ray."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np
import pyarrow as pa

from raysft.accounting.secrets import without_secrets
from raysft.accounting.tally import UNLISTED, Counted, Tally
from raysft.curation.duplicates import Drops, Hashes
from raysft.curation.where import parsed_where
from raysft.errors import RaysftError, Reject, Skip
from raysft.formats.columns.chats import Batch
from raysft.formats.seen import Seen
from raysft.preparing.collector import without_collection
from raysft.preparing.curating import curated, hashed
from raysft.preparing.images import SplitImages
from raysft.preparing.plan import Job, builder_of
from raysft.preparing.sharding import Sharder
from raysft.preparing.sinks import Sink, Sunk
from raysft.reading.splits import Split
from raysft.recipe.source import Source
from raysft.rendering.outcome import Outcome
from raysft.samples.answers import answers_in_columns, answers_in_records
from raysft.samples.audit import Auditor, Disagreement
from raysft.samples.builder import SampleBuilder
from raysft.samples.column_builder import ColumnOutcomes
from raysft.samples.columns import SampleColumns
from raysft.store.checks import PackLimits, fault_in
from raysft.types import Chat, Record, Sample, Side

_FEWEST_BUILT = 32
_BUILT_TOKENS = 1_000_000
"""About so many are made at once. A system prompt or a template may add far more to a record than its row holds."""


@dataclass
class Result(Generic[Sunk]):
    images: SplitImages
    sunk: list[Sunk] = field(default_factory=list)
    """What the sink gave for each shard."""
    tally: Tally = field(default_factory=Tally)
    rejects: list[dict[str, Any]] = field(default_factory=list)
    hashes: Hashes = field(default_factory=Hashes)


def process_split(job: Job, source: Source, split: Split, drops: Drops, sink: Sink[Sunk]) -> Result[Sunk]:
    """Give the sink each shard's packs, and account for every record. A job with no model only parses."""
    builder = builder_of(job, source) if job.model else None
    with without_collection():
        try:
            return _Pass(job, source, split, builder, sink).run(drops)
        except Disagreement:
            result = _Pass(job, source, split, builder and builder.slow_twin, sink, audited=False).run(drops)
            result.tally.notes["audit_failed"] += 1
            return result


class _Pass(Generic[Sunk]):
    def __init__(
        self,
        job: Job,
        source: Source,
        split: Split,
        builder: SampleBuilder | None,
        sink: Sink[Sunk],
        audited: bool = True,
    ) -> None:
        self.job, self.recipe, self.source, self.split = job, job.recipe, source, split
        self.builder, self.sink, self.is_held_out = builder, sink, job.holding_out(source)
        self.result: Result[Sunk] = Result(SplitImages(job, source))
        # Apart, so that the order of packs does not depend on how many records were audited.
        random, audit_random = np.random.default_rng([self.recipe.seed, int(split.digest, 16)]).spawn(2)
        self.sharder = Sharder(self.recipe, source, random, self.result.tally, self._write)
        self.auditor = Auditor(builder, audit_random) if builder and audited else None
        self.portion_size = _FEWEST_BUILT
        self.source_recipe = self.recipe.with_options_of(source)

    def run(self, drops: Drops) -> Result[Sunk]:
        tally, by_file, seen = self.result.tally, Counter[str](), Seen()
        fallbacks, defined = (self.builder.tokenizer.fallbacks, self.builder.by_definition) if self.builder else (0, 0)
        batches = curated(self.job, self.source, self.split, seen, self.result.images)
        for batch in hashed(self.job, self.source, batches, self.result.hashes, drops):
            self._build_in_portions(batch, first_place=by_file.total())
            by_file.update(batch.chats.sources.tolist())
            by_file.update([entry.source for entry in batch.entries])
        self.result.images.delete_downloads()
        self.sharder.flush()
        tally.counts["records"] = by_file.total()
        for name, count in by_file.items():
            tally.formats[seen.formats.get(name, "unknown")] += count
        tally.keys.update(_without_keys_of_where(seen.keys, self.source))
        if self.builder:
            tally.notices.update(self.builder.tokenizer.notices)
            tally.notes += Counter(reference_rows=self.builder.tokenizer.fallbacks - fallbacks)
            tally.counts += Counter(by_definition=self.builder.by_definition - defined)
        return self.result

    def _build_in_portions(self, batch: Batch, first_place: int) -> None:
        """Each is sized by the tokens of the one before it."""
        start = 0
        while start < len(batch):
            portion = batch.between(start, start + self.portion_size)
            tokens = self._build(portion, first_place + start)
            start += len(portion)
            self.portion_size = max(_FEWEST_BUILT, _BUILT_TOKENS * len(portion) // (tokens + 1))
            if self.sharder.is_full():
                self.sharder.flush()

    def _build(self, batch: Batch, first_place: int) -> int:
        """Gives the number of tokens that it made."""
        chats = batch.chats
        if not self.builder:
            self.result.tally.counts += Counter(kept=len(chats))
            self.result.tally.counts += answers_in_columns(chats, np.ones(len(chats), bool), self.source_recipe)
            records = [entry.record for entry in batch.entries if not isinstance(entry.record, Reject)]
            self._keep_entries(batch, first_place, [Outcome(dropped=list(one.left_out or ())) for one in records])
            return 0
        of_chats = self.builder.build_columns(chats)
        self._keep_columns(batch, first_place, of_chats)
        batch = batch.as_entries(~of_chats.are_built())
        records = [entry.record for entry in batch.entries if not isinstance(entry.record, Reject)]
        outcomes = self.builder.build(records)
        self._keep_entries(batch, first_place, outcomes)
        if self.auditor:
            self.auditor.audit_batch(chats, of_chats, records, outcomes)
        return len(of_chats.samples.ids) + sum([sample.length for outcome in outcomes for sample in outcome.samples])

    def _keep_columns(self, batch: Batch, first_place: int, outcomes: ColumnOutcomes) -> None:
        if not len(outcomes.samples):
            return
        self.result.tally.counts["kept"] += int(outcomes.are_built().sum())
        self.result.tally.counts += answers_in_columns(batch.chats, outcomes.are_built(), self.source_recipe)
        self.result.tally.notes += outcomes.counted_notes()
        places = first_place + np.flatnonzero(batch.in_columns)
        is_held_out = self.is_held_out.of_chats(batch.chats)
        self.sharder.add(outcomes.samples, places[outcomes.owners], is_held_out[outcomes.owners])

    def _keep_entries(self, batch: Batch, first_place: int, outcomes: list[Outcome]) -> None:
        """There is an outcome for each entry that was not refused before."""
        entries = batch.entries
        built = iter(outcomes)
        samples: list[Sample] = []
        kept: list[Record] = []
        counts = np.zeros(len(entries), np.int64)
        is_held_out = np.zeros(len(entries), bool)
        for at, (source, line, record) in enumerate(entries):
            if isinstance(record, Reject):
                self._refuse(source, line, record)
                continue
            outcome = next(built)
            if not self._account(source, line, record, outcome):
                continue
            kept.append(record)
            is_held_out[at] = self.is_held_out(record)
            if outcome.joinable:
                self.sharder.add_documents(outcome.samples, is_held_out[at])
            else:
                samples += outcome.samples
                counts[at] = len(outcome.samples)
        self.result.tally.counts += answers_in_records(kept, self.source_recipe)
        if samples:
            places = first_place + np.flatnonzero(~batch.in_columns)
            self.sharder.add(SampleColumns.of(samples), np.repeat(places, counts), np.repeat(is_held_out, counts))

    def _refuse(self, source: str, line: int, refusal: Reject) -> str:
        """Gives the key that it is counted under."""
        kind = "skipped" if isinstance(refusal, Skip) else "rejected"
        self._leave_out(source, line, kind, refusal.reason, refusal.detail)
        return f"{kind}:{refusal.reason}"

    def _leave_out(self, source: str, line: int, kind: str, reason: str, detail: str) -> None:
        detail = without_secrets(detail).encode(errors="backslashreplace").decode()
        entry = {"source": source, "line": line, "reason": reason, "detail": detail, "kind": kind}
        if reason not in UNLISTED:
            self.result.rejects.append(entry)
        self.result.tally.add_reject(entry)

    def _account(self, source: str, line: int, record: Record, outcome: Outcome) -> bool:
        """Count what became of a record, and give its samples their file and line. Gives whether it is kept."""
        tally = self.result.tally
        for reason, detail in outcome.dropped:
            self._leave_out(source, line, "turn", reason, detail)
        for needed, tokens in outcome.lost:
            tally.lost[str(_rounded_up(needed))] += tokens
        for reason, tokens in outcome.untrained:
            tally.untrained[reason] += tokens
        if outcome.refusal is not None:
            key = self._refuse(source, line, outcome.refusal)
            if self.recipe.curates:
                tally.unbuilt[key] += 1
            return False
        tally.counts["kept"] += 1
        if isinstance(record, Chat) and record.images:
            self.result.images.store(record, outcome.samples)
        if outcome.notes:
            tally.notes.update(outcome.notes)
        for sample in outcome.samples:
            sample.source, sample.line = source, line
        return True

    def _write(self, side: Side, packs: pa.Table) -> None:
        assert self.builder
        limits = PackLimits(self.recipe.max_length, self.recipe.pack_tokens, self.builder.tokenizer.vocab_size)
        if fault := fault_in(packs, limits):
            raise RaysftError(
                f"raysft made a shard of {self.source.name} that {fault}, and has not written it. Please report this."
            )
        self.result.sunk.append(self.sink(self.job, self.source.name, side, packs))


def _without_keys_of_where(counts: Counter[Counted], source: Source) -> dict[Counted, int]:
    """The ledger's counts of unread keys, less those of the keys that the source's `where` reads."""
    read = {path[0] for path in parsed_where(source.where).paths} if source.where else set()
    return {one: count for one, count in counts.items() if one.place != "record" or one.key not in read}


def _rounded_up(length: int) -> int:
    """To one of sixteen steps in each doubling, which keeps the histogram small."""
    step = 1 << max(0, length.bit_length() - 5)
    return -(-length // step) * step
