"""Read the records that `raysft score` found most likely to be wrong, with the loss of each trained token.

`inspect --worst` and the report draw them.
"""

import shlex
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raysft.errors import RaysftError
from raysft.inspecting.lookup import numbered_shards
from raysft.inspecting.masks import shown_tokens
from raysft.inspecting.vocabulary import Vocabulary
from raysft.packing.packs import flat_pack
from raysft.scoring.next_command import next_score_command
from raysft.store.reader import Store, read_shard
from raysft.store.score_files import read_score_file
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
    tables = records_files(store, score_homes(store))
    if not tables:
        return "", []
    file, identity = tables[0]
    scores = find_scores(store, identity["model"], identity["weights"], Wanted())
    if scores.unfinished() or not _is_same_model(scores, identity):
        return "", []
    rows = worst_rows(read_score_file(file.location), count)
    return scores.model, [_worst_record(scores, row, vocabulary) for row in rows]


def _is_same_model(scores: Scores, identity: dict[str, Any]) -> bool:
    """An earlier release saved no stamp of the model's folder, so the weights are read until `score` adds one."""
    if scores.stamp is None or "stamp" in identity:
        return scores.has_model_of(identity)

    from raysft.modeling.weights.pretrained import Pretrained  # torch takes seconds to import
    from raysft.scoring.models import weights_identity

    model = Pretrained(scores.model)
    try:
        return weights_identity(model, model.weights_name()) == scores.weights
    except RaysftError:  # the folder no longer holds a model
        return False


def describe_missing_scores(store: Store) -> str:
    """Return why a store has no worst records, and the command that finds them."""
    cause = "`raysft score` has not run on this store, or the store or the model has changed since."
    command = next_score_command(store)
    if command:
        return f"{cause} Run: {shlex.join(command)}"
    if store.manifest.tokenizer.added_ids:
        return f"{cause} Run it with a --model that was trained with the store's added tokens."
    return f"{cause} Run it with --model, since the store's own model, {store.model}, is gone."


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
