"""Sum a store's scores into the table of records, which has each record's mean loss under the model.

`raysft score` saves the table with the scores, for the report and `inspect`, and writes a copy for the user.
"""

from contextlib import suppress

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raysft import files
from raysft.console import say
from raysft.curation.scores import CHECKSUMS
from raysft.errors import RaysftError
from raysft.preparing.plan import ctime_of
from raysft.reading.hub import find_files
from raysft.recipe.source import Source
from raysft.store.manifest import MANIFEST
from raysft.store.reader import Store, read_shard
from raysft.store.scores import (
    RECORDS_STEM,
    Scores,
    complete_score_files,
    parts_of_shards,
    read_score_file,
    write_score_file,
)
from raysft.store.work import INDEX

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
    """Write the table of records beside the parts, in place of any earlier one."""
    folder = scores.folders[0]
    for stem, file in complete_score_files(files.list_files(folder)):
        if stem == RECORDS_STEM:
            files.delete(file.location)
    write_score_file(folder, RECORDS_STEM, _to_parquet(table))


def records_parquet(store: Store, table: pa.Table) -> bytes:
    """Return the table of records as the Parquet file that a source's `scores` can name.

    Its metadata has the checksum of each data file, so that the scores are never applied to a file that has changed.
    """
    scored_files = set(table["source"].unique().to_pylist())
    checksums = _checksums_of_unchanged_files(store, scored_files)
    unknown_files = scored_files - checksums.keys()
    if unknown_files:
        say(f"{min(unknown_files)} is not here as it was prepared, so its scores cannot be a source's `scores`.")
    table = table.drop_columns(["side", "pack"]).replace_schema_metadata({CHECKSUMS: orjson.dumps(checksums)})
    return _to_parquet(table)


def _checksums_of_unchanged_files(store: Store, names: set[str]) -> dict[str, str]:
    """Return the checksum of each of these data files that has not changed since the store was last prepared."""
    infos = [files.info(files.join(store.path, name)) for name in (MANIFEST, INDEX)]
    prepared_ns = max(info.modified_ns for info in infos if info)
    checksums = {}
    for key in ("sources", "eval"):
        for source in store.manifest.recipe.get(key, ()):
            with suppress(RaysftError):  # it is a Dataset, or lies elsewhere by now
                data_files, _ = find_files(Source.model_validate(source), held_out=key == "eval")
                for file in data_files:
                    if file.name in names and max(file.modified_ns, ctime_of(file)) <= prepared_ns:
                        checksums[file.name] = files.file_checksum(file.location)
    return checksums


def _to_parquet(table: pa.Table) -> bytes:
    buffer = pa.BufferOutputStream()
    pq.write_table(table, buffer, compression="zstd")
    return bytes(buffer.getvalue())
