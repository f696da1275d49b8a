"""The example's loader as torchtitan builds and saves it: some steps on 2 ranks, and more from a checkpoint on 3."""

import json
import sys
from pathlib import Path

import torch.distributed.checkpoint as checkpoint
from exchange import sequences

from examples.torchtitan_loader import StoreLoader

GLOBAL_BATCH = 12
SEQ_LEN = 256


def loaders(store, ranks, local_batch):
    config = StoreLoader.Config(dataset_path=store, global_batch_size=GLOBAL_BATCH)
    arguments = {"tokenizer": None, "seq_len": SEQ_LEN, "local_batch_size": local_batch, "snapshot_every_n_steps": None}
    return [config.build(dp_world_size=ranks, dp_rank=rank, **arguments) for rank in range(ranks)]


def steps(loaders, local_batch, count):
    """The sequences of each step, over all ranks."""
    sequences_by_step = [[] for _ in range(count)]
    for loader in loaders:
        batches = iter(loader)
        for step in sequences_by_step:
            for _ in range(GLOBAL_BATCH // (local_batch * len(loaders))):
                inputs, labels = next(batches)
                assert inputs.keys() == {"input", "positions"} and labels.shape == (local_batch, SEQ_LEN)
                starts = (inputs["positions"].flatten() == 0).nonzero().flatten().tolist()
                step += sequences(inputs["input"].flatten(), labels.flatten(), labels.flatten() != -100, starts)
    return sequences_by_step


def refusal(action):
    try:
        action()
    except Exception as error:
        return str(error)


def main(store, trees, out):
    first = loaders(store, 2, 3)
    second = loaders(store, 3, 2)
    sequences_by_step = steps(first, 3, 3)
    checkpoint.save({"dataloader": first[1]}, checkpoint_id="checkpoint")
    for loader in second:
        checkpoint.load({"dataloader": loader}, checkpoint_id="checkpoint")
    sequences_by_step += steps(second, 2, 4)
    next(iter(second[0]))
    refusals = [refusal(second[0].state_dict), refusal(lambda: loaders(trees, 1, 1))]
    Path(out).write_text(json.dumps({"steps": sequences_by_step, "refusals": refusals}))


if __name__ == "__main__":
    main(*sys.argv[1:])
