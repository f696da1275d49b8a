"""Sum a store's scores into the table of records, which has each record's mean loss under the model.

`raysft score` saves the table with the scores, for the report and `inspect`. user_table.py writes a copy for the user.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raysft import files
from raysft.store.reader import read_shard
from raysft.store.score_files import read_score_file, records_stem, write_score_file
from raysft.store.scores import Scores, parts_of_shards, records_files

_AGGREGATIONS = {"trained_tokens": "sum", "weight": "sum", "loss": "sum", "alone": "sum", "pack": "min"}


def record_table(scores: Scores) -> pa.Table:
    """Return a row for each record, in the order of the files. `side` and `pack` say where one of its samples is."""
    store = scores.store
    tables = []
    for side in ("train", "eval"):
        first_pack_id = 0
        for shard, row_group in parts_of_shards(store, store.shards(side)):
            samples_by_pack = read_shard(store.path, shard, [row_group])["samples"].combine_chunks()
            sample_scores = read_score_file(str(scores.location(shard, row_group)), ["loss", "alone"])
            samples = _sample_table(samples_by_pack, sample_scores, first_pack_id, has_ifd=scores.wanted.ifd)
            samples = samples.append_column("side", pa.repeat(side, len(samples)))
            tables.append(_sum_by_record(samples))
            first_pack_id += len(samples_by_pack)
    # A record's samples may be in several parts.
    records = _sum_by_record(pa.concat_tables(tables)).sort_by([("source", "ascending"), ("line", "ascending")])

    columns = {name: records[name] for name in ("source", "line", "trained_tokens")}
    columns["loss"] = pc.divide(records["loss"], records["weight"])
    if scores.wanted.ifd:
        columns["ifd"] = pc.divide(records["loss"], records["alone"])
    columns["side"] = records["side"]
    columns["pack"] = records["pack"]
    return pa.table(columns)


def _sample_table(samples_by_pack: pa.Array, sample_scores: pa.Table, first_pack_id: int, *, has_ifd: bool) -> pa.Table:
    """Return a row for each sample of one part."""
    samples = samples_by_pack.flatten()
    targets = samples.field("targets").flatten()
    sample_of_target = pc.list_parent_indices(samples.field("targets")).to_numpy()
    sample_of_target = sample_of_target - sample_of_target[0]
    lengths = targets.field("end").to_numpy() - targets.field("start").to_numpy()
    losses = pc.list_flatten(sample_scores["loss"])
    return pa.table(
        {
            "source": samples.field("source"),
            "line": samples.field("line"),
            "pack": first_pack_id + np.repeat(np.arange(len(samples_by_pack)), samples_by_pack.value_lengths()),
            "trained_tokens": np.bincount(sample_of_target, lengths).astype(np.int64),
            "weight": np.bincount(sample_of_target, lengths * targets.field("weight").to_numpy()),
            "loss": losses,
            "alone": pc.list_flatten(sample_scores["alone"]) if has_ifd else losses,
        }
    )


def _sum_by_record(table: pa.Table) -> pa.Table:
    # A record's samples are all on one side, so `side` divides no record.
    grouped = table.group_by(["source", "line", "side"], use_threads=False).aggregate(list(_AGGREGATIONS.items()))
    return grouped.rename_columns({f"{name}_{function}": name for name, function in _AGGREGATIONS.items()})


def save_records(scores: Scores, table: pa.Table) -> None:
    """Make this the store's newest table of records, in place of any earlier one of the same model."""
    buffer = pa.BufferOutputStream()
    pq.write_table(table, buffer, compression="zstd")
    data = bytes(buffer.getvalue())
    if _is_newest(scores, data):
        return
    scores.make_writable()
    stem = records_stem(scores.store)
    for name, file in files.list_files(scores.folder).items():
        if name.startswith(stem):
            files.delete(file.location)
    write_score_file(scores.folder, stem, data)


def _is_newest(scores: Scores, data: bytes) -> bool:
    """Return whether the newest saved table is this one, undamaged and under the model's present name."""
    saved = records_files(scores.store, scores.homes)
    if not saved:
        return False
    file, identity = saved[0]
    return scores.has_model_of(identity) and files.read_bytes(file.location) == data
