"""Read the records that `raysft score` found most likely to be wrong, with the loss of each trained token.

`inspect --worst` and the report draw them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raysft import files
from raysft.inspecting.lookup import numbered_shards
from raysft.inspecting.masks import shown_tokens
from raysft.inspecting.vocabulary import Vocabulary
from raysft.packing.packs import flat_pack
from raysft.store.reader import Store, read_shard
from raysft.store.scores import (
    RECORDS_STEM,
    SCORES_FOLDER,
    Scores,
    Wanted,
    add_scores,
    complete_score_files,
    read_identity,
    read_score_file,
    score_locations,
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


class _RecordsFile(NamedTuple):
    """The table of records that one `raysft score` wrote. These sort by age."""

    modified_ns: int
    location: str
    folder: str


def worst_records(store: Store, vocabulary: Vocabulary, count: int) -> tuple[str, list[WorstRecord]]:
    """Return the model of the store's newest `raysft score`, and its worst records. An unscored store has none."""
    records_files = _records_files(store)
    if not records_files:
        return "", []
    newest = max(records_files)
    identity = read_identity(newest.folder)
    scores = Scores(store, identity, folders=[newest.folder], wanted=Wanted(), parts={})
    scores.refresh()
    rows = worst_rows(read_score_file(newest.location), count)
    return identity["model"], [_worst_record(scores, row, vocabulary) for row in rows]


def _records_files(store: Store) -> list[_RecordsFile]:
    records_files = []
    for home in score_locations(store):
        for name, file in complete_score_files(files.list_files(files.join(home, SCORES_FOLDER))):
            if name.startswith(store.fingerprint[:16]) and name.endswith(f"/{RECORDS_STEM}"):
                folder = files.join(home, SCORES_FOLDER, name.partition("/")[0])
                records_files.append(_RecordsFile(file.modified_ns, file.location, folder))
    return records_files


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
    # If the part is missing, reading it raises an error that calls it by these words.
    part = scores.location(shard, row_group) or "a part of the scores"
    table = with_score_columns(read_shard(store.path, shard, [row_group]), [part], scores.wanted)
    return add_scores(from_table(table), table)[row]
