"""One split, from its bytes to its packs. This is the fused step, and it knows nothing of Ray."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from raysft.errors import Reject, Skip
from raysft.formats.entries import parse_split, split_formats
from raysft.packing.packs import pack_samples, trees_of
from raysft.pipeline.job import Job, Work, builder_of
from raysft.pipeline.keys import Keys
from raysft.reading.splits import Split
from raysft.samples.audit import audit
from raysft.samples.builder import SampleBuilder
from raysft.samples.drafts import Outcome
from raysft.samples.identity import is_held_out
from raysft.samples.overflow import concatenate
from raysft.store.tally import Tally, bucket_width
from raysft.types import Entry, Pack, Record, Sample, Side

Emitted = TypeVar("Emitted")
Drops = Mapping[int, tuple[str, str]]
"""Reason and detail for each record to leave out, by its number among the split's well-formed records."""

_BATCH = 64
_SHARD_TOKENS = 12_000_000
"""Samples are packed once this many tokens wait. It bounds memory where a template multiplies a split's tokens."""
_AUDITED_SHARE = 0.002
_TREE_ESTIMATE_SAMPLES = 500


@dataclass
class Result(Generic[Emitted]):
    emitted: list[Emitted] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    rejects: list[dict[str, Any]] = field(default_factory=list)
    keys: Keys = field(default_factory=Keys)


class _Disagreement(Exception):
    """A fast path gave something other than its slow twin."""


def process_split(
    job: Job, work: Work, split: Split, drops: Drops, emit: Callable[[Side, list[Pack]], Emitted]
) -> Result[Emitted]:
    """Call `emit` with each shard's packs, and account for every record. A job with no model only parses."""
    builder = builder_of(job) if job.model else None
    with _without_collection():
        try:
            return _Pass(job, work, split, builder, emit).run(drops)
        except _Disagreement:
            result = _Pass(job, work, split, builder and builder.slow_twin, emit, audited=False).run(drops)
            result.tally.notes["audit_failed"] += 1
            return result


@contextmanager
def _without_collection() -> Iterator[None]:
    """A split makes millions of objects and few cycles, so the collector would scan and scan for nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class _Pass(Generic[Emitted]):
    def __init__(
        self,
        job: Job,
        work: Work,
        split: Split,
        builder: SampleBuilder | None,
        emit: Callable[[Side, list[Pack]], Emitted],
        audited: bool = True,
    ) -> None:
        self.recipe, self.work, self.split, self.builder, self.emit = job.recipe, work, split, builder, emit
        self.result: Result[Emitted] = Result()
        self.waiting: dict[Side, list[Sample]] = {"train": [], "eval": []}
        self.joinable: dict[Side, list[Sample]] = {"train": [], "eval": []}
        self.waiting_tokens = 0
        self.audit_credit = 1.0 if audited else -np.inf
        # Apart, so that the order of packs does not depend on how many records were audited.
        self.random, self.audit_random = np.random.default_rng([self.recipe.seed, int(split.digest, 16)]).spawn(2)

    def run(self, drops: Drops) -> Result[Emitted]:
        tally, files = self.result.tally, Counter[str]()
        fallbacks = self.builder.tokenizer.fallbacks if self.builder else 0
        entries = parse_split(self.split, self.work.source, self.recipe)
        while batch := list(islice(entries, _BATCH)):
            files.update([entry.source for entry in batch])
            self._batch(batch, drops)
            if self.waiting_tokens > _SHARD_TOKENS:
                self._flush()
        self._flush()
        tally.counts["records"] = files.total()
        formats = split_formats(self.split, self.work.source, self.recipe)
        for name, count in files.items():
            tally.formats[formats.get(name, "unknown")] += count
        if self.builder:
            tally.notices.update(self.builder.tokenizer.notices)
            tally.notes += Counter(reference_rows=self.builder.tokenizer.fallbacks - fallbacks)
        return self.result

    def _batch(self, batch: list[Entry], drops: Drops) -> None:
        keys = self.result.keys
        refusals: list[Reject | None] = []
        records: list[Record] = []
        prompts: list[int] = []
        for source, line, record in batch:
            if isinstance(record, Reject):
                refusals.append(record)
                continue
            drop, prompt = drops.get(len(keys.lines)), keys.add(source, line, record)
            refusals.append(Skip(*drop) if drop else None)
            if not drop:
                records.append(record)
                prompts.append(prompt)
        outcomes = self.builder.build(records) if self.builder else [_unbuilt(record) for record in records]
        tokens = self.waiting_tokens
        built = zip(outcomes, prompts, strict=True)
        for (source, line, _), refusal in zip(batch, refusals, strict=True):
            if refusal is None:
                outcome, prompt = next(built)
                self._account(source, line, outcome, prompt)
                refusal = outcome.refusal
            if refusal is not None:
                kind = "skipped" if isinstance(refusal, Skip) else "rejected"
                self._leave_out(source, line, kind, refusal.reason, refusal.detail)
        self.audit_credit += _AUDITED_SHARE * (self.waiting_tokens - tokens)
        if self.builder and records and self.audit_credit > 0:
            self._audit(self.builder, records, outcomes)

    def _leave_out(self, source: str, line: int, kind: str, reason: str, detail: str) -> None:
        detail = detail.encode(errors="backslashreplace").decode()
        entry = {"source": source, "line": line, "reason": reason, "detail": detail, "kind": kind}
        self.result.rejects.append(entry)
        self.result.tally.add_reject(entry)

    def _account(self, source: str, line: int, outcome: Outcome, prompt: int) -> None:
        tally, recipe = self.result.tally, self.recipe
        for reason, detail in outcome.dropped:
            self._leave_out(source, line, "turn", reason, detail)
        for needed, tokens in outcome.lost:
            tally.lost[str(_rounded_up(needed))] += tokens
        if outcome.refusal is not None:
            return
        tally.counts["kept"] += 1
        if outcome.notes:
            tally.notes.update(outcome.notes)
        held_out = self.work.is_eval or (
            recipe.eval_fraction and is_held_out(prompt, recipe.eval_fraction, recipe.seed)
        )
        waiting = (self.joinable if outcome.joinable else self.waiting)["eval" if held_out else "train"]
        for sample in outcome.samples:
            sample.source, sample.line = source, line
            self.waiting_tokens += len(sample.ids)
            waiting.append(sample)

    def _audit(self, builder: SampleBuilder, records: list[Record], outcomes: list[Outcome]) -> None:
        at = int(self.audit_random.integers(len(records)))
        agrees, tokens = audit(builder, records[at], outcomes[at].samples)
        self.audit_credit -= tokens
        if not agrees:
            raise _Disagreement

    def _flush(self) -> None:
        recipe, ordered = self.recipe, not self.work.source.shuffle
        for side, samples in self.waiting.items():
            if self.joinable[side]:
                samples += concatenate(self.joinable[side], recipe.max_length)
            if samples:
                packs = pack_samples(samples, recipe.max_length, recipe.layout, recipe.merge_records, ordered)
                if not ordered:  # best fit leaves them sorted by length
                    packs = [packs[at] for at in self.random.permutation(len(packs))]
                self._measure(samples, packs)
                self.result.emitted.append(self.emit(side, packs))
            samples.clear()
            self.joinable[side].clear()
        self.waiting_tokens = 0

    def _measure(self, samples: list[Sample], packs: list[Pack]) -> None:
        tally, recipe = self.result.tally, self.recipe
        lengths, width = np.array([len(sample.ids) for sample in samples]), bucket_width(recipe.max_length)
        for bucket, count in zip(*np.unique(-(-lengths // width), return_counts=True), strict=True):
            tally.lengths[str(bucket * width)] += int(count)
        tally.counts["weighted"] += sum(weight != 1 for sample in samples for _, _, weight in sample.targets)
        tally.sample_fields.update([name for sample in samples if sample.fields for name in sample.fields])
        flat = int(lengths.sum())
        if recipe.layout == "tree":
            tree = sum(len(pack.ids) for pack in packs)
        else:
            some = samples[:_TREE_ESTIMATE_SAMPLES]
            merged = sum(tree.size for tree in trees_of(some, recipe.max_length, recipe.merge_records))
            tree = round(flat * merged / lengths[: len(some)].sum())
        tally.counts.update(flat_tokens=flat, tree_tokens=tree)


def _unbuilt(record: Record) -> Outcome:
    return Outcome(dropped=list(record.left_out or ()))


def _rounded_up(length: int) -> int:
    """To one of sixteen steps in each doubling, which keeps the histogram small."""
    step = 1 << max(0, length.bit_length() - 5)
    return -(-length // step) * step
