"""Read the records that `raysft score` found most likely to be wrong, with the loss of each trained token.

`inspect --worst` and the report draw them.
"""

import shlex
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raysft import files
from raysft.inspecting.lookup import numbered_shards
from raysft.inspecting.masks import shown_tokens
from raysft.inspecting.vocabulary import Vocabulary
from raysft.packing.packs import flat_pack
from raysft.store.reader import Store, read_shard
from raysft.store.score_files import UNNAMED_MODEL, PartName, list_score_folders, read_score_file
from raysft.store.scores import (
    Scores,
    Wanted,
    add_scores,
    find_scores,
    records_files,
    score_homes,
    with_score_columns,
    worst_rows,
)
from raysft.store.shards import from_table
from raysft.types import Pack, Sample, Side

_SHADE_THRESHOLDS = (1.0, 3.0, 6.0)
"""The losses from which a token gets each darker shade."""


class ShadedText(NamedTuple):
    """This is one trained token with its loss, or a stretch of context with none."""

    text: str
    loss: float | None

    @property
    def shade(self) -> int:
        """Return a number from 0 for the lightest shade to 3 for the darkest."""
        return len([threshold for threshold in _SHADE_THRESHOLDS if (self.loss or 0) >= threshold])


@dataclass(frozen=True)
class WorstRecord:
    title: str
    texts: list[ShadedText]
    """The text of the record's sample with the highest loss, among those in one of its packs."""


def worst_records(store: Store, vocabulary: Vocabulary, count: int) -> tuple[str, list[WorstRecord]]:
    """Return the model of the store's newest `raysft score`, and its worst records.

    There are none if the store or that model's folder has changed since, or if the store was never scored.
    """
    for file, identity in records_files(store, score_homes(store)):
        scores = find_scores(store, identity["model"], identity["weights"], Wanted())
        if scores.has_model_of(identity) and not scores.unfinished():
            rows = worst_rows(read_score_file(file.location), count)
            return scores.model, [_worst_record(scores, row, vocabulary) for row in rows]
    return "", []


def describe_missing_scores(store: Store) -> str:
    """Return why a store has no worst records, and the command that finds them."""
    command = ["raysft", "score", files.redact(store.path)]
    folders = [folder for folder in list_score_folders(store.path) if folder.identity]
    if not folders:
        return f"no model has scored this store. Run: {shlex.join(command)} --ifd"
    newest = max(folders, key=lambda folder: max(file.modified_ns for file in folder.listing.values()))
    if newest.identity["model"] not in (store.model, UNNAMED_MODEL):
        command += ["--model", newest.identity["model"]]
    parts = [PartName.parse(name) for name in newest.listing]
    if any(part.ifd for part in parts if part):  # asking for more than is saved would score every shard again
        command.append("--ifd")
    return (
        "this store's records are not scored, or it or the model has changed since. Scores that still hold are reused. "
        f"Run: {shlex.join(command)}"
    )


def _worst_record(scores: Scores, row: dict[str, Any], vocabulary: Vocabulary) -> WorstRecord:
    pack = _read_scored_pack(scores, row["side"], row["pack"])
    samples = [sample for sample in pack.samples() if (sample.source, sample.line) == (row["source"], row["line"])]
    worst_sample = max(samples, key=lambda sample: _losses(sample).mean())
    figures = ", ".join(f"{name} {row[name]:.2f}" for name in ("loss", "ifd") if name in row)
    return WorstRecord(f"{row['source']}:{row['line']}  {figures}", _shaded_texts(worst_sample, vocabulary))


def _losses(sample: Sample) -> np.ndarray:
    assert sample.values
    return -sample.values["logprobs"]


def _shaded_texts(sample: Sample, vocabulary: Vocabulary) -> list[ShadedText]:
    losses = iter(_losses(sample).tolist())
    texts: list[ShadedText] = []
    for token in shown_tokens(flat_pack([sample]), vocabulary):
        if token.weight:
            texts.append(ShadedText(token.text, next(losses)))
        elif texts and texts[-1].loss is None:
            texts[-1] = ShadedText(texts[-1].text + token.text, None)
        else:
            texts.append(ShadedText(token.text, None))
    return texts


def _read_scored_pack(scores: Scores, side: Side, pack_id: int) -> Pack:
    store = scores.store
    shards_so_far = [shard for shard in numbered_shards(store, side) if shard.first_pack_id <= pack_id]
    shard, first_pack_id = shards_so_far[-1]
    row_group, row = divmod(pack_id - first_pack_id, store.manifest.group_packs)
    part = str(scores.location(shard, row_group))
    table = with_score_columns(read_shard(store.path, shard, [row_group]), [part], scores.wanted)
    return add_scores(from_table(table), table)[row]
