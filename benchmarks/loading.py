"""Collated tokens per second for one rank: reading, shuffling, dealing and collating a whole epoch.

python -m benchmarks.loading [--store STORE] [--ray WORKERS]
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterable
from itertools import islice

import numpy as np
import torch

from raysft.cluster.connecting import connect
from raysft.cluster.output import RELAY, quiet
from raysft.loading.collate import Batch, Collator
from raysft.modeling.attention import block_mask, dense_mask
from raysft.packing.packs import plan_packs
from raysft.packing.runs import lay_out
from raysft.samples.columns import SampleColumns
from raysft.store.manifest import Manifest, SourceInfo, TokenizerInfo, totals, write_manifest
from raysft.store.reader import Store, open_store
from raysft.store.shards import group_packs, to_table
from raysft.store.writer import write_shard
from raysft.training.batches import Batches
from raysft.types import Sample

LENGTH, GLOBAL_BATCH, SHARD_TOKENS = 4096, 32, 4_000_000


def generated_store(folder: str, tokens: int) -> Store:
    """Chats of two exchanges and about 500 tokens, whose ids are as hard to compress as those of text."""
    random, shards = np.random.default_rng(0), []
    for _ in range(-(-tokens // SHARD_TOKENS)):
        ids = (49152 ** random.random(SHARD_TOKENS)).astype(np.int32)
        ends = np.cumsum(random.lognormal(5.9, 0.8, SHARD_TOKENS // 100).clip(16, LENGTH).astype(int))
        samples = [
            Sample(part, [(len(part) // 8, len(part) // 2, 1.0), (len(part) * 5 // 8, len(part), 1.0)], "chats", line)
            for line, part in enumerate(np.split(ids, ends[ends < SHARD_TOKENS])[:-1], 1)
        ]
        columns = SampleColumns.of(samples)
        packs = to_table(lay_out(columns, plan_packs(columns, LENGTH)))
        shards.append(write_shard(folder, packs, "chats", "train", group_packs(LENGTH)))
    recipe, tokenizer = {"layout": "flat", "max_length": LENGTH}, TokenizerInfo("", {}, 49152, 0, [], [])
    manifest = Manifest(
        "generated", recipe, tokenizer, [SourceInfo("chats")], shards, group_packs(LENGTH), totals(shards)
    )
    write_manifest(folder, manifest)
    return open_store(folder)


def row(name: str, batches: Iterable[Batch]) -> str:
    """CPU time is that of all this process's threads."""
    wall, cpu = time.perf_counter(), time.process_time()
    millions = sum(batch["tokens"] for batch in batches) / 1e6
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return f"| {name} | {millions:.1f} | {millions / wall:.1f} | {millions / cpu:.1f} |"


def plain(store: Store) -> None:
    def batches(attention: str) -> Batches:
        return Batches(store, GLOBAL_BATCH, micro_batch=1, collator=Collator.for_store(store, attention))

    for attention in ("sdpa", "flex_attention", "flash_attention_2", "padded"):
        if store.layout == "flat" or "flash" not in attention:
            print(row(attention, batches(attention)), flush=True)
    # In training the masks are made on the model's device, which here is the CPU.
    for attention, mask, count in (("flex_attention", block_mask, None), ("sdpa", dense_mask, 200)):
        some = islice(batches(attention), count)
        masked = ({**batch, "mask": mask(batch["subtree_end"], batch["position_ids"])} for batch in some)
        print(row(f"{attention} and its {mask.__name__.replace('_', ' ')}", masked), flush=True)


def on_ray(store: Store, workers: int, folder: str) -> None:
    import ray.train.torch

    from raysft.training.ray_batches import RayBatches

    def loop() -> None:
        batches = RayBatches(store, GLOBAL_BATCH * workers, micro_batch=1)
        for epoch in ("first", "second"):
            line = row(f"sdpa, Ray Train rank {batches.rank} of {workers}, {epoch} epoch", batches)
            sys.stdout.write(f"{RELAY}{line}\n")  # Ray Train would also log a print, and it would show twice

    scaling = ray.train.ScalingConfig(num_workers=workers, resources_per_worker={"CPU": 0.25})
    with connect(), quiet("ray.train"):
        ray.train.torch.TorchTrainer(
            loop, scaling_config=scaling, run_config=ray.train.RunConfig(storage_path=folder)
        ).fit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", help="a store of your own; by default one is generated")
    parser.add_argument("--tokens", type=float, default=80e6, help="the size of the generated store")
    parser.add_argument("--ray", type=int, metavar="WORKERS", help="also through Ray Data, to this many Train workers")
    given = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        store = open_store(given.store) if given.store else generated_store(f"{folder}/store", int(given.tokens))
        print("| Batches | M tokens | M tokens/s | M tokens per CPU second |\n|---|---|---|---|")
        plain(store)
        if given.ray:
            on_ray(store, given.ray, folder)


if __name__ == "__main__":
    main()
