"""Build the JSON that `raysft diff --json` prints. The text and the page show the same findings.

Scripts read these keys, so they must not change.
"""

import tempfile
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raysft import files
from raysft.console import counted
from raysft.inspecting.diff.causes import Cause, Causes, left_out
from raysft.inspecting.diff.changes import StoredRecord, describe_change, opening
from raysft.inspecting.diff.counting import MatchCounts
from raysft.inspecting.diff.hashes import name_hash, record_rows, token_texts
from raysft.inspecting.diff.matching import KINDS, Kind, match
from raysft.inspecting.diff.settings import bears_on_tokens, changed_settings, changed_template, changed_tokenizer
from raysft.inspecting.lines import LineRange
from raysft.inspecting.lookup import find_lines
from raysft.inspecting.vocabulary import load_vocabulary
from raysft.loading.mix_summary import epoch_findings, weight_notes
from raysft.loading.mixing import SourceSize
from raysft.loading.plan import Plan
from raysft.store.manifest import totals
from raysft.store.reader import Store, check_counts

_EXAMPLES_OF_THE_SAME = 3


def diff_findings(old: Store, new: Store) -> dict[str, Any]:
    check_counts(old)
    check_counts(new)
    settings = changed_settings(old, new)
    tokenizer = changed_tokenizer(old, new)
    template = changed_template(old.tokenizer_files(), new.tokenizer_files())
    # Other settings can change every token of a record, and then only its line tells that it is the same one.
    by_place = bool(tokenizer or template) or any(map(bears_on_tokens, settings))

    counts = MatchCounts()
    most_rows = old.counts["samples"] + new.counts["samples"]
    with tempfile.TemporaryDirectory(prefix="raysft-diff-") as folder:
        causes = Causes(old, new, folder, most_rows)
        for matches in match(_rows_of_both(old, new), most_rows, folder, by_place=by_place):
            counts.add(matches)
            causes.add(matches)
        removed_rows = [example.old for example in counts.examples("removed") if example.old is not None]
        removed_causes = causes.of(removed_rows)

    return {
        "old": _store_findings(old),
        "new": _store_findings(new),
        "settings": settings,
        "tokenizer": tokenizer,
        "template": template,
        "sources": _source_findings(old, new, counts),
        "records": {kind: counts.total(kind) for kind in KINDS},
        "moved": counts.moved,
        "examples": _examples(_RecordReader(old), _RecordReader(new), counts, removed_causes),
        "notes": _notes(old, new, counts),
    }


def _rows_of_both(old: Store, new: Store) -> Iterator[NDArray]:
    texts = token_texts(old)
    yield from record_rows(old, texts, is_new=False)
    if new.manifest.tokenizer.files != old.manifest.tokenizer.files:
        texts = token_texts(new)
    yield from record_rows(new, texts, is_new=True)


def _store_findings(store: Store) -> dict[str, Any]:
    return {
        "path": files.redact(store.path),
        "fingerprint": store.fingerprint,
        "records": store.counts["kept"],
        "trained_tokens": store.counts["sides"]["train"]["trained_tokens"],
    }


def _source_findings(old: Store, new: Store, counts: MatchCounts) -> list[dict[str, Any]]:
    old_sources = _source_figures(old)
    new_sources = _source_figures(new)
    return [
        {
            "name": name,
            "old": old_sources.get(name),
            "new": new_sources.get(name),
            "records": {kind: counts.by_source[kind][name_hash(name)] for kind in KINDS},
        }
        for name in old_sources | new_sources
    ]


def _source_figures(store: Store) -> dict[str, dict[str, Any]]:
    """Return each source's figures by its name. Its share is of the tokens that an epoch trains."""
    sizes = _training_sources(store)
    drawn = {source["name"]: source for source in epoch_findings(sizes)} if sizes else {}
    figures = {}
    for name, counts in store.counts["sources"].items():
        figures[name] = {
            "records": counts["kept"],
            "trained_tokens": totals(shard for shard in store.shards() if shard.source == name)["trained_tokens"],
            "share": drawn.get(name, {}).get("trained_token_share", 0.0),
            "times_seen": drawn.get(name, {}).get("epochs", 0.0),
            "left_out": dict(left_out(store, name)),
        }
    return figures


def _training_sources(store: Store) -> list[SourceSize]:
    return Plan(store, 1).sources if store.shards() else []


class _RecordReader:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._vocabulary = load_vocabulary(store.tokenizer_files())
        self._read_pack = lru_cache(64)(store.pack)

    def read(self, row: np.void | None) -> StoredRecord:
        assert row is not None
        line = int(row["line"])
        shards = self._store.manifest.shards[row["first_shard"] : row["last_shard"] + 1]
        samples = []
        for hit in sorted(find_lines(self._store, [LineRange(None, line, line)], among=shards)):
            if name_hash(hit.source) == row["file"]:
                in_pack = self._read_pack(hit.pack_id, hit.side).samples()
                samples += [sample for sample in in_pack if (sample.source, sample.line) == (hit.source, line)]
        samples.sort(key=lambda sample: (sample.targets[0][0], -(sample.score or 0), sample.key()))
        return StoredRecord(samples, shards[0].side, self._vocabulary)


def _examples(
    old: _RecordReader, new: _RecordReader, counts: MatchCounts, removed_causes: list[Cause]
) -> dict[Kind, list[dict[str, Any]]]:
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


def _notes(old: Store, new: Store, counts: MatchCounts) -> list[str]:
    notes = []
    in_both = counts.total("same") + counts.total("changed")
    for name, store, only_in_it in (("old", old, counts.total("removed")), ("new", new, counts.total("added"))):
        compared = in_both + only_in_it
        if compared == store.counts["kept"]:
            continue
        cause = "Records that come from one line are compared together."
        if store.manifest.recipe["concat_docs"]:
            cause = (
                "`concat_docs` joins documents and cuts them elsewhere, so one edit changes the samples after it. "
                "To compare documents, prepare both stores without it."
            )
        notes.append(f"The {name} store's {counted(store.counts['kept'], 'record')} count as {compared:,}. {cause}")
    return notes + [f"In the new store: {note}" for note in weight_notes(_training_sources(new))]
