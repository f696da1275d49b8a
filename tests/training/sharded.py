"""Run under torchrun by test_without_ray.py: the jobs of a JSON list, one after another, on one process group."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

import raysft
from raysft.errors import RaysftError
from raysft.loading import fetches
from tests.training.runs import run_here

dist.init_process_group("gloo")
order = json.loads(sys.argv[1])
for store, run, options in order["jobs"]:
    events = run_here(raysft.open_store(store), run, workers=dist.get_world_size(), **options)
    assert "recurrent" in run or not [event for event in events if "notice" in event], events
    dist.barrier()

read_shard, groups = fetches.read_shard, []
fetches.read_shard = lambda path, shard, some: groups.extend(some) or read_shard(path, shard, some)
batches = raysft.Batches(order["large"], 6, micro_batch=1)
seen = {"tokens": [batch["input_ids"][0, : batch["tokens"]].tolist() for batch in batches], "groups": len(groups)}
try:
    list(raysft.Batches(order["damaged"], 6))
except RaysftError as error:
    seen["error"] = str(error)
Path(order["out"], f"{dist.get_rank()}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
