"""Stores of groups to train on, and a step's gradient. Under torchrun, it runs jobs on several world sizes."""

import json
import os
import random
import sys

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

import raysft
from raysft.loading import fetches
from raysft.training.loop import Worker
from tests import support
from tests.groups import prepared
from tests.training.runs import run_here, spec_for

_WORDS = "the quick brown fox jumps over a lazy dog while rivers run down to sea".split()  # noqa: SIM905


def rated_rows(count, most, seed=0):
    """Prompts with 2 to `most` answers. The more often an answer says `fox`, the better it is. Some begin alike."""
    dice = random.Random(seed)

    def text(foxes):
        return " ".join(dice.choices(_WORDS[:3], k=dice.randint(1, 5)) + ["fox"] * foxes)

    def answers():
        scores = [0, 1, *dice.choices(range(3), k=dice.randint(0, most - 2))]
        return [{"response": text(score), "score": score} for score in scores]

    return [{"prompt": " ".join(dice.choices(_WORDS, k=9)), "completions": answers()} for _ in range(count)]


def rated_store(folder, model, objective="preference", most=2, count=24, **keys):
    rows = [
        support.write_jsonl(folder / f"{seed}.jsonl", rated_rows(size, most, seed))
        for seed, size in enumerate((count, 4))
    ]
    keys = {"max_length": 160, "eval": rows[1:], **keys}
    return prepared(folder / "store", rows[:1], model, objective, **keys)


def nearby_model(model, folder):
    """Another model, so that the policy differs from its reference at the first step."""
    loaded = AutoModelForCausalLM.from_pretrained(model)
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in loaded.parameters():
            parameter += 0.03 * torch.randn_like(parameter)
    loaded.save_pretrained(support.write_tokenizer(folder))
    return str(folder)


def gradient_of(model):
    found = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([(one.full_tensor() if isinstance(one, DTensor) else one).flatten() for one in found])


def first_step(store, run, **options):
    """The loss of step 0 with any accuracy and margin, its gradient, and the worker."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    worker = Worker(spec_for(store, run, ranks, steps=1, **options), torch.device("cpu"), lambda event: None)
    worker.start(0)
    figures = worker.accumulate(worker.even_out(next(worker.batches.by_step()))).figures
    if ranks > 1:
        dist.all_reduce(figures)
    return figures / ranks, gradient_of(worker.model), worker


def what_loaders_give(store):
    """Of each of four ranks: its slices, the row groups that it read for those, and its packs in a group of two."""
    read_shard, groups = fetches.read_shard, []
    fetches.read_shard = lambda path, shard, some: groups.extend(some) or read_shard(path, shard, some)
    slices = [(one["pack_ids"], one["input_ids"]) for one in raysft.Batches(store, 2, context_parallel=2)]
    fetches.read_shard = read_shard
    columns = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    in_a_group = [one["pack_ids"] for one in raysft.Batches(store, 2, group=columns[dist.get_rank() % 2])]
    every = [None] * 4
    dist.all_gather_object(every, (slices, len(groups), in_a_group))
    return every


def run_jobs(jobs):
    for path, run, options in jobs:
        if "loaders" in options:
            found = what_loaders_give(path)
        elif "steps" in options:
            found = run_here(raysft.open_store(path), run, workers=dist.get_world_size(), **options)
        else:
            found = first_step(raysft.open_store(path), run, **options)[:2]
        if dist.get_rank() == 0:
            torch.save(found, f"{run}.pt")
        dist.barrier()


if __name__ == "__main__":
    rank, folder = int(os.environ["RANK"]), sys.argv[1]
    for ranks, jobs in json.loads(sys.argv[2]):
        if rank < ranks:
            dist.init_process_group("gloo", f"file://{folder}/{ranks}", rank=rank, world_size=ranks)
            run_jobs(jobs)
            dist.destroy_process_group()
