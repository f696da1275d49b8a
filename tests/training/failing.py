"""Run under torchrun by test_failed_paths.py: runs in which a fast path fails part of the way through a pass."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

import raysft
from raysft.modeling import chunks, varlen
from raysft.modeling.check.checking import Paths
from raysft.training import checked, startup
from tests.training.runs import run_here


class FailingBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, outer):
        raise RuntimeError("injected")


def fail(*given):
    raise RuntimeError("injected")


def injected(where):
    right = varlen.each_sequence
    if where == "forward":
        return patch.object(varlen, "each_sequence", fail)
    if where == "backward":
        return patch.object(varlen, "each_sequence", lambda *given: FailingBackward.apply(right(*given)))
    if where == "head":
        return patch.object(chunks, "_linear_loss", fail)
    return torch.compiler.set_stance(force_backend=fail)


def without_code_generation():
    """What a sound rank compiles is dropped, so it need not be fast. test_gpu_settings.py has Inductor's own code."""
    return torch.compiler.set_stance(force_backend="aot_eager")


def never_tried(where):
    """Go straight to the path that follows the one that would fail there."""
    if where == "head":
        return patch.object(startup, "check_paths", lambda *given, together: Paths("varlen", None))
    return patch.object(startup, "attention_backends", lambda *given: ["sdpa"])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    store, folder = raysft.open_store(sys.argv[1]), Path(sys.argv[2])
    patch.object(startup, "attention_backends", lambda *given: ["varlen", "sdpa"]).start()
    patch.object(checked, "_read_cached", lambda places: None).start()
    for name, where, ranks, options in json.loads(sys.argv[3]):
        torch.compiler.reset()
        with ExitStack() as stack:
            if ranks is None:
                stack.enter_context(never_tried(where))
            elif dist.get_rank() in ranks:
                stack.enter_context(injected(where))
            elif where == "compilation":
                stack.enter_context(without_code_generation())
            events = run_here(store, folder / name, workers=2, compile=where == "compilation", **options)
        Path(folder, name, f"{dist.get_rank()}.json").write_text(json.dumps(events))
        dist.barrier()
    dist.destroy_process_group()
