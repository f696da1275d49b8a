"""Trying a run's options on a model that has no weights, so that a mistake shows before Ray starts."""

from typing import Any

import torch

from raysft.cluster.connecting import starts_local_ray
from raysft.console import say
from raysft.modeling.backends import uses_bf16
from raysft.recipe.training import TrainOptions
from raysft.training.lora import adapter_summary
from raysft.training.model import apply_options
from raysft.training.reporting.forecast import MemoryChoices, check_memory, describe_memory, shapes_of
from raysft.training.reporting.memory import device_memory
from raysft.training.saving.export import check_saveable
from raysft.training.spec import RunSpec


def check_trainable(spec: RunSpec, address: str | None) -> None:
    """Raise if the model cannot be trained or saved. Say what will be trained, and how much memory that needs."""
    quantisation = spec.pretrained.quantisation
    if quantisation:
        say(f"{spec.model} has {quantisation} weights. It is dequantised, and trained and saved so.")
    architecture = spec.pretrained.architecture()
    check_saveable(spec, architecture)
    model = apply_options(architecture, spec)
    if spec.options.lora_rank:
        say(adapter_summary(model, spec))
    _forecast_memory(spec, model, on_this_machine=starts_local_ray(address))


def _forecast_memory(spec: RunSpec, model: Any, *, on_this_machine: bool) -> None:
    """Say what each worker will need. A cluster's devices are unknown here, so its workers compare for themselves."""
    options = spec.options
    local_gpus = torch.cuda.device_count()
    on_gpu = _expects_gpus(options, local_gpus, on_this_machine=on_this_machine)
    device = torch.device("cuda" if on_gpu else "cpu")
    is_device_here = on_this_machine and (local_gpus > 0 or not on_gpu)

    workers = options.fewest_workers
    if is_device_here and on_gpu and not options.workers:
        workers = local_gpus
    bf16 = options.precision != "fp32"  # a GPU that cannot be asked is taken to have bfloat16
    if is_device_here or not on_gpu:
        bf16 = uses_bf16(options, device)

    shapes = shapes_of(model, device)
    choices = MemoryChoices.of(spec, workers=workers, bf16=bf16)
    say(describe_memory(shapes, choices, on_gpu=on_gpu))
    if is_device_here:
        warning = check_memory(shapes, choices, device_memory(device, workers))
        if warning:
            say(warning)


def _expects_gpus(options: TrainOptions, local_gpus: int, *, on_this_machine: bool) -> bool:
    """Return whether the workers will likely have GPUs. A cluster is taken to have some."""
    if options.device == "auto":
        return local_gpus > 0 or not on_this_machine
    return options.device == "gpu"
