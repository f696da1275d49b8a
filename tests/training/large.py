"""Run under torchrun by test_families.py and test_large_models.py.

The first argument names a function, and the others are its own.
"""

import json
import resource
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import raysft
from raysft.modeling.weights import weight_files
from raysft.modeling.weights.pretrained import Pretrained
from raysft.recipe.training import TrainOptions
from raysft.training.loop import Worker
from raysft.training.model import build_model
from raysft.training.parallel import load_onto_device
from raysft.training.spec import make_spec
from tests.training.families import FAMILIES
from tests.training.runs import run_here


def families(store, folder):
    """Each family is loaded in shards, held to transformers' own loading, and trained a step."""
    store, shares, stored = raysft.open_store(store), {}, weight_files.WeightFiles._stored
    read = []

    def counting(*given):
        read.append((tensor := stored(*given)).nbytes)
        return tensor

    weight_files.WeightFiles._stored = counting
    for name, family in FAMILIES.items():
        source = Pretrained(f"{folder}/{name}")

        def spec(rank, source=source):
            options = TrainOptions(steps=1, global_batch=2, learning_rate=0.02, eval_every=0, checkpoint_every=0)
            options = options.model_copy(update={"strategy": "fsdp", "lora_rank": rank})
            return make_spec(store, f"{source.name}-{rank}", source, [], options, 2, None)

        read.clear()
        model = load_onto_device(spec(0), build_model(spec(0), False), torch.device("cpu"), False)
        shares[name] = sum(read) / Path(source.name, "model.safetensors").stat().st_size
        config = source._class_and_config()[1]
        whole = getattr(transformers, family.served_by).from_pretrained(source.name, config=config, dtype=torch.float32)
        found, wanted = (
            model.state_dict() | dict(model.named_buffers()),
            whole.state_dict() | dict(whole.named_buffers()),
        )
        assert found.keys() == wanted.keys()
        for key, tensor in found.items():
            assert torch.equal(getattr(tensor, "full_tensor", tensor.detach)(), wanted[key]), (name, key)
        for rank in (0, 2):
            Worker(spec(rank), torch.device("cpu"), id).run(0)
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(shares))


def peak(store, model, run):
    """How far a run, from loading to saving, raises this process's resident memory."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    options = {"strategy": "fsdp", "lora_rank": 2, "steps": 1, "global_batch": 2, "eval_every": 0}
    run_here(raysft.open_store(store), run, workers=2, model=model, **options)
    Path(f"{run}-{dist.get_rank()}").write_text(
        str(1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))
    )


def converting(run, to):
    from raysft.training.saving.converting import convert_checkpoint

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    convert_checkpoint(run, None, to)
    print(1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](*sys.argv[2:])
    dist.destroy_process_group()
