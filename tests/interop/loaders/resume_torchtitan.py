"""The example's loader as torchtitan builds and saves it: some steps on 2 ranks, and more from a checkpoint on 3."""

import json
import sys
from pathlib import Path

import torch.distributed.checkpoint as checkpoint
from exchange import sequences
from torchtitan.components.tokenizer import HuggingFaceTokenizer

from examples.torchtitan_loader import StoreLoader, make_assets

GLOBAL_BATCH = 12
PACK_LENGTH = 250


def loaders(store, ranks, local_batch, assets="assets", context=256, **options):
    """Build them with the arguments that torchtitan's trainer gives."""
    config = StoreLoader.Config(dataset_path=store, global_batch_size=GLOBAL_BATCH, **options)
    arguments = {
        "tokenizer": HuggingFaceTokenizer.Config().build(tokenizer_path=assets),
        "max_context_length": context,
        "num_tokens_per_microbatch": local_batch * PACK_LENGTH,
        "vision_processor": None,
        "dp_ranks": list(range(ranks)),
    }
    return [config.build(dp_world_size=ranks, dp_rank=rank, **arguments) for rank in range(ranks)]


def steps(loaders, local_batch, count):
    """The sequences of each step, over all ranks."""
    sequences_by_step = [[] for _ in range(count)]
    for loader in loaders:
        batches = iter(loader)
        for step in sequences_by_step:
            for _ in range(GLOBAL_BATCH // (local_batch * len(loaders))):
                batch = next(batches)
                is_target = batch.labels != -100
                assert batch.input.shape == (local_batch * PACK_LENGTH,)
                assert batch.loss_token_counts == is_target.sum() and not is_target[batch.padding_mask].any()
                starts = (batch.positions == 0).nonzero().flatten().tolist()
                step += sequences(batch.input, batch.labels, is_target, starts)
    return sequences_by_step


def refusal(action):
    try:
        action()
    except Exception as error:
        return str(error)


def main(store, trees, model, out):
    make_assets(store, "assets")
    first = loaders(store, 2, 3)
    second = loaders(store, 3, 2)
    sequences_by_step = steps(first, 3, 3)
    checkpoint.save({"dataloader": first[1]}, checkpoint_id="checkpoint")
    for loader in second:
        checkpoint.load({"dataloader": loader}, checkpoint_id="checkpoint")
    sequences_by_step += steps(second, 2, 4)
    next(iter(second[0]))
    refusals = [
        refusal(second[0].state_dict),
        refusal(lambda: loaders(trees, 1, 1)),
        refusal(lambda: loaders(store, 1, 1, assets=model)),
        refusal(lambda: loaders(store, 1, 1, context=8)),
        refusal(lambda: loaders(store, 1, 1.5)),
        refusal(lambda: next(iter(loaders(store, 1, 2, max_num_documents=1)[0]))),
    ]
    Path(out).write_text(json.dumps({"steps": sequences_by_step, "refusals": refusals}))


if __name__ == "__main__":
    main(*sys.argv[1:])
