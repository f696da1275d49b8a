"""One split, from its bytes to its packs. It knows nothing of Ray."""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any, Generic

import numpy as np
import pyarrow as pa

from raysft.accounting.tally import UNLISTED, Counted, Tally, bucket_width
from raysft.curation.duplicates import Drops, Hashes
from raysft.curation.steps import Step, batches_through, row_edit
from raysft.curation.where import parsed_where
from raysft.errors import RaysftError, Reject, Skip
from raysft.formats.entries import parse_split
from raysft.formats.scored.rows import TemplateKeys
from raysft.formats.seen import Seen
from raysft.objectives import OBJECTIVES
from raysft.packing.packs import flat_bins, pack_samples, trees_of
from raysft.preparing.images import SplitImages
from raysft.preparing.plan import Job, builder_of
from raysft.preparing.sinks import Sink, Sunk
from raysft.reading.splits import Split
from raysft.recipe.source import Source
from raysft.rendering.renderer import Outcome
from raysft.samples.audit import audit
from raysft.samples.builder import SampleBuilder
from raysft.samples.length.overflow import concatenate
from raysft.samples.scored.group_counts import count_groups
from raysft.samples.scored.mismatches import add_mismatches
from raysft.store.checks import PackLimits, fault_in
from raysft.store.shards import count_tokens, flat_table, of_targets, to_table
from raysft.types import Chat, Entry, Record, Sample, Side

_SHARD_TOKENS = 12_000_000
"""Samples are packed once this many tokens wait. It bounds memory where a template multiplies a split's tokens."""
_BUILT_TOKENS, _MOST_BATCHES = 400_000, 16
"""Batches of short records are built several at once, which keeps the tokenizer's tables in the CPU's cache."""
_AUDITED_SHARE = 0.002
_TREE_ESTIMATE_SAMPLES = 500


@dataclass
class Result(Generic[Sunk]):
    images: SplitImages
    sunk: list[Sunk] = field(default_factory=list)
    """What the sink gave for each shard."""
    tally: Tally = field(default_factory=Tally)
    rejects: list[dict[str, Any]] = field(default_factory=list)
    hashes: Hashes = field(default_factory=Hashes)


class _Disagreement(Exception):
    """A fast path gave something other than its slow twin."""


def curated(
    job: Job, source: Source, split: Split, *last: Step, seen: Seen | None = None, images: SplitImages | None = None
) -> Iterator[list[Entry]]:
    """A split's entries in batches: parsed, and through the source's steps and then `last`. Every sink starts here."""
    steps = job.steps[source.name]
    entries = parse_split(split, source, job.recipe, row_edit(steps, split), seen, _template_keys(job, source))
    first = (images or SplitImages(job, source)).step
    return batches_through([first, *(step for step in steps if step.takes == "records"), *last], entries)


def hashing(job: Job, source: Source, hashes: Hashes, drops: Drops) -> Step:
    """The last step: it notes each record's hash and side, and leaves out those that a search has listed."""
    return hashes.step(drops, job.holding_out(source), _template_keys(job, source))


def _template_keys(job: Job, source: Source) -> TemplateKeys | None:
    return builder_of(job, source).passed_keys if job.model else None


def process_split(job: Job, source: Source, split: Split, drops: Drops, sink: Sink[Sunk]) -> Result[Sunk]:
    """Give the sink each shard's packs, and account for every record. A job with no model only parses."""
    builder = builder_of(job, source) if job.model else None
    with without_collection():
        try:
            return _Pass(job, source, split, builder, sink).run(drops)
        except _Disagreement:
            result = _Pass(job, source, split, builder and builder.slow_twin, sink, audited=False).run(drops)
            result.tally.notes["audit_failed"] += 1
            return result


@contextmanager
def without_collection() -> Iterator[None]:
    """Turn the garbage collector off: a split makes millions of objects and few cycles, so its scans are wasted."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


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
        self.waiting: dict[Side, list[Sample]] = {"train": [], "eval": []}
        self.joinable: dict[Side, list[Sample]] = {"train": [], "eval": []}
        self.waiting_tokens = 0
        self.audit_credit = 1.0 if audited else -np.inf
        # Apart, so that the order of packs does not depend on how many records were audited.
        self.random, self.audit_random = np.random.default_rng([self.recipe.seed, int(split.digest, 16)]).spawn(2)

    def run(self, drops: Drops) -> Result[Sunk]:
        tally, by_file, seen = self.result.tally, Counter[str](), Seen()
        fallbacks, defined = (self.builder.tokenizer.fallbacks, self.builder.by_definition) if self.builder else (0, 0)
        last = hashing(self.job, self.source, self.result.hashes, drops)
        batches, count = curated(self.job, self.source, self.split, last, seen=seen, images=self.result.images), 1
        while some := list(islice(batches, count)):
            by_file.update([entry.source for batch in some for entry in batch])
            tokens = self._build(some)
            count = min(_MOST_BATCHES, 1 + _BUILT_TOKENS * len(some) // (tokens + 1))
        self._flush()
        tally.counts["records"] = by_file.total()
        for name, count in by_file.items():
            tally.formats[seen.formats.get(name, "unknown")] += count
        tally.keys.update(_without_keys_of_where(seen.keys, self.source))
        if self.builder:
            tally.notices.update(self.builder.tokenizer.notices)
            tally.notes += Counter(reference_rows=self.builder.tokenizer.fallbacks - fallbacks)
            tally.counts += Counter(by_definition=self.builder.by_definition - defined)
        return self.result

    def _build(self, batches: list[list[Entry]]) -> int:
        """Gives the number of tokens that they came to."""
        records = [entry.record for batch in batches for entry in batch if not isinstance(entry.record, Reject)]
        outcomes = self.builder.build(records) if self.builder else [_unbuilt(record) for record in records]
        tokens, built = 0, iter(outcomes)
        for batch in batches:
            before = self.waiting_tokens
            self._account_for(batch, built)
            tokens += self.waiting_tokens - before
            if self.waiting_tokens > _SHARD_TOKENS:
                self._flush()
        self.audit_credit += _AUDITED_SHARE * tokens
        for _ in batches:
            if self.builder and records and self.audit_credit > 0:
                self._audit(self.builder, records, outcomes)
        return tokens

    def _account_for(self, batch: list[Entry], built: Iterator[Outcome]) -> None:
        for source, line, record in batch:
            refusal = record if isinstance(record, Reject) else self._account(source, line, record, next(built))
            if refusal is not None:
                kind = "skipped" if isinstance(refusal, Skip) else "rejected"
                self._leave_out(source, line, kind, refusal.reason, refusal.detail)
                if refusal is not record and self.recipe.curates:
                    self.result.tally.unbuilt[f"{kind}:{refusal.reason}"] += 1

    def _leave_out(self, source: str, line: int, kind: str, reason: str, detail: str) -> None:
        detail = detail.encode(errors="backslashreplace").decode()
        entry = {"source": source, "line": line, "reason": reason, "detail": detail, "kind": kind}
        if reason not in UNLISTED:
            self.result.rejects.append(entry)
        self.result.tally.add_reject(entry)

    def _account(self, source: str, line: int, record: Record, outcome: Outcome) -> Reject | None:
        """Count what became of a record, and keep its samples for packing. Gives its refusal, if it has none."""
        tally = self.result.tally
        for reason, detail in outcome.dropped:
            self._leave_out(source, line, "turn", reason, detail)
        for needed, tokens in outcome.lost:
            tally.lost[str(_rounded_up(needed))] += tokens
        for reason, tokens in outcome.untrained:
            tally.untrained[reason] += tokens
        if outcome.refusal is not None:
            return outcome.refusal
        tally.counts["kept"] += 1
        if isinstance(record, Chat) and record.images:
            self.result.images.store(record, outcome.samples)
        if outcome.notes:
            tally.notes.update(outcome.notes)
        waiting = (self.joinable if outcome.joinable else self.waiting)["eval" if self.is_held_out(record) else "train"]
        for sample in outcome.samples:
            sample.source, sample.line = source, line
            self.waiting_tokens += sample.length
            waiting.append(sample)
        return None

    def _audit(self, builder: SampleBuilder, records: list[Record], outcomes: list[Outcome]) -> None:
        at = int(self.audit_random.integers(len(records)))
        agrees, tokens = audit(builder, records[at], outcomes[at].samples)
        self.audit_credit -= tokens
        if not agrees:
            raise _Disagreement

    def _flush(self) -> None:
        recipe = self.recipe
        for side, samples in self.waiting.items():
            if self.joinable[side]:
                samples += concatenate(self.joinable[side], recipe.max_length)
            if samples and OBJECTIVES[recipe.objective].has_groups:
                self.result.tally.groups.update(count_groups(samples, side))
            if samples and OBJECTIVES[recipe.objective].has_labels:
                add_mismatches(samples, self.random)
            for some in _by_shard(samples, recipe.layout):
                self._pack(some, side)
            samples.clear()
            self.joinable[side].clear()
        self.waiting_tokens = 0

    def _pack(self, samples: list[Sample], side: Side) -> None:
        recipe, ordered, most = self.recipe, not self.source.shuffle, self.recipe.pack_samples
        if recipe.layout == "flat":
            packs = flat_table(self._shuffled(flat_bins(samples, recipe.pack_tokens, ordered, most)))
        else:
            trees = pack_samples(samples, recipe.pack_tokens, recipe.layout, recipe.merge_records, ordered, most)
            packs = to_table(self._shuffled(trees))
        self._check(packs)
        self._measure(samples, packs)
        self.result.sunk.append(self.sink(self.job, self.source.name, side, packs))

    def _check(self, packs: pa.Table) -> None:
        assert self.builder
        limits = PackLimits(self.recipe.max_length, self.recipe.pack_tokens, self.builder.tokenizer.vocab_size)
        if fault := fault_in(packs, limits):
            raise RaysftError(f"a shard of {self.source.name} {fault}, so it is not written.")

    def _shuffled(self, packs: list[Any]) -> list[Any]:
        """Best fit leaves them sorted by length."""
        return [packs[at] for at in self.random.permutation(len(packs)).tolist()] if self.source.shuffle else packs

    def _measure(self, samples: list[Sample], packs: pa.Table) -> None:
        tally, recipe = self.result.tally, self.recipe
        lengths, width = np.array([sample.length for sample in samples]), bucket_width(recipe.max_length)
        for bucket, count in zip(*np.unique(-(-lengths // width), return_counts=True), strict=True):
            tally.lengths[str(bucket * width)] += int(count)
        tally.counts["weighted"] += int(np.count_nonzero(of_targets(packs, "weight") != 1))
        tally.sample_fields.update([name for sample in samples if sample.fields for name in sample.fields])
        flat = int(lengths.sum())
        if recipe.layout == "tree":
            tree = count_tokens(packs)
        else:
            some = samples[:_TREE_ESTIMATE_SAMPLES]
            merged = sum(tree.size for tree in trees_of(some, recipe.pack_tokens, recipe.merge_records))
            tree = round(flat * merged / lengths[: len(some)].sum())
        tally.counts.update(flat_tokens=flat, tree_tokens=tree)


def _by_shard(samples: list[Sample], layout: str) -> Iterator[list[Sample]]:
    """The samples, in several parts if flat packs would unfold their shared tokens to more than two shards' worth."""
    start = tokens = 0
    if layout == "flat" and sum([sample.length for sample in samples]) > 2 * _SHARD_TOKENS:
        for at, (one, after) in enumerate(pairwise(samples), 1):
            tokens += one.length
            if tokens >= _SHARD_TOKENS and (one.group is None or (one.line, one.group) != (after.line, after.group)):
                yield samples[start:at]
                start, tokens = at, 0
    if samples:
        yield samples[start:]


def _without_keys_of_where(counts: Counter[Counted], source: Source) -> dict[Counted, int]:
    """The ledger's counts of unread keys, less those of the keys that the source's `where` reads."""
    read = {path[0] for path in parsed_where(source.where).paths} if source.where else set()
    return {one: count for one, count in counts.items() if one.place != "record" or one.key not in read}


def _unbuilt(record: Record) -> Outcome:
    return Outcome(dropped=list(record.left_out or ()))


def _rounded_up(length: int) -> int:
    """To one of sixteen steps in each doubling, which keeps the histogram small."""
    step = 1 << max(0, length.bit_length() - 5)
    return -(-length // step) * step
