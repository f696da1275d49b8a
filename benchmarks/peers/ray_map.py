"""Plain Ray Data: `read_json`, `map_batches` with `apply_chat_template` and its assistant mask, `write_parquet`."""

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import ray

from benchmarks.peers import PeerInput, load_tokenizer
from benchmarks.peers.packs import packed
from raysft.cluster.local import local_ray

session = local_ray
"""The Ray that raysft would start: on loopback, with no dashboard to compete for the cores."""


def _batch(table: pa.Table, template: str | None) -> pa.Table:
    tokenizer = load_tokenizer(template, marked=True)
    samples = [
        tokenizer.apply_chat_template(
            row["messages"],
            tools=orjson.loads(row.get("tools", "null")),
            return_assistant_tokens_mask=True,
            **row.get("chat_template_kwargs", {"trained_turns": len(row["messages"])}),
        )
        for row in table.to_pylist()
    ]
    ids = [np.array(sample["input_ids"], np.int32) for sample in samples]
    return packed(ids, [np.array(sample["assistant_masks"], bool) for sample in samples])


def prepare(job: PeerInput, scratch: str) -> str:
    opening = {"compression": "zstd"} if job.input.endswith(".zst") else None
    # A slice would be a single block, and leave every core but one idle.
    rows = ray.data.read_json(job.files(), arrow_open_stream_args=opening, override_num_blocks=4 * job.cores)
    options = {"batch_size": None, "batch_format": "pyarrow", "fn_kwargs": {"template": job.template}}
    rows.map_batches(_batch, **options).write_parquet(scratch)
    return scratch


def keep(packs: str, file: str) -> None:
    pq.write_table(pq.read_table(packs), file)
