"""Read the few records that a diff shows from their stores, and describe each."""

from typing import Any

import numpy as np

from raysft.inspecting.diff.causes import Cause
from raysft.inspecting.diff.changes import StoredRecord, describe_change, opening
from raysft.inspecting.diff.counting import MatchCounts
from raysft.inspecting.diff.hashes import name_hash
from raysft.inspecting.diff.matching import KINDS, Kind
from raysft.inspecting.lines import LineRange
from raysft.inspecting.lookup import find_lines
from raysft.inspecting.vocabulary import load_vocabulary
from raysft.store.reader import Store

_EXAMPLES_OF_THE_SAME = 3


class _RecordReader:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._vocabulary = load_vocabulary(store.tokenizer_files())

    def read(self, row: np.void | None) -> StoredRecord:
        assert row is not None
        line = int(row["line"])
        shards = self._store.manifest.shards[row["first_shard"] : row["last_shard"] + 1]
        hits = find_lines(self._store, [LineRange(None, line, line)], among=shards)
        file = next(hit.source for hit in hits if name_hash(hit.source) == row["file"])
        samples = []
        for pack in self._store.packs_by_id(sorted(hit.pack_id for hit in hits if hit.source == file), shards[0].side):
            samples += [sample for sample in pack.samples() if (sample.source, sample.line) == (file, line)]
        samples.sort(key=lambda sample: (sample.targets[0][0], -(sample.score or 0), sample.key()))
        return StoredRecord(samples, shards[0].side, self._vocabulary)


def read_examples(
    old_store: Store, new_store: Store, counts: MatchCounts, removed_causes: list[Cause]
) -> dict[Kind, list[dict[str, Any]]]:
    old = _RecordReader(old_store)
    new = _RecordReader(new_store)
    examples: dict[Kind, list[dict[str, Any]]] = {kind: [] for kind in KINDS}
    for example in counts.examples("same", _EXAMPLES_OF_THE_SAME):
        examples["same"].append(_place(new.read(example.new)) | {"old": _place(old.read(example.old))})
    for example in counts.examples("added"):
        record = new.read(example.new)
        examples["added"].append(_place(record) | {"text": opening(record)})
    for example, cause in zip(counts.examples("removed"), removed_causes, strict=True):
        record = old.read(example.old)
        examples["removed"].append(
            _place(record) | {"reasons": cause.reasons, "why": cause.text, "text": opening(record)}
        )
    for example in counts.examples("changed"):
        old_record = old.read(example.old)
        new_record = new.read(example.new)
        change = describe_change(old_record, new_record)
        examples["changed"].append(_place(new_record) | {"old": _place(old_record)} | change)
    return examples


def _place(record: StoredRecord) -> dict[str, Any]:
    return {"source": record.samples[0].source, "line": record.samples[0].line}
