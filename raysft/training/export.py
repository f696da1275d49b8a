"""Saving the trained model, and finding out before the first step whether that will work."""

import copy
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub import save_torch_state_dict
from torch.distributed.tensor import DTensor

from raysft import files
from raysft.errors import RaysftError
from raysft.training import finishing
from raysft.training.model import is_sharded, load_model
from raysft.training.pretrained import first_line
from raysft.training.serving import generation_file, serving_files, write_files
from raysft.training.spec import RunSpec
from raysft.training.weights import released_form, saved_tensors

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def check_saveable(spec: RunSpec, skeleton: Any) -> None:
    """Go through saving with a model that has no weights, and raise whatever that raises."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            _write_settings(folder, spec, skeleton, torch.float32)
        released_form(skeleton, skeleton.state_dict())
    except RaysftError:
        raise
    except Exception as error:  # a model's own checks raise any kind
        raise RaysftError(
            f"{spec.model} could not be saved after training: {first_line(error)} Correct its config.json."
        ) from None


def check_room(spec: RunSpec, model: Any, bf16: bool) -> None:
    """Raise unless this machine has room to write the model."""
    folder = Path(_staging(spec.run) or tempfile.gettempdir())
    free = shutil.disk_usage(next(one for one in (folder, *folder.parents) if one.exists())).free
    if (size := sum(one.numel() for one in model.parameters()) * (2 if bf16 else 4)) > free:
        other = "set TMPDIR to a larger disk" if files.is_url(spec.run) else "name another --out"
        raise RaysftError(
            f"the trained model will take {size / 1e6:,.1f} MB in {folder}, which has {free / 1e6:,.1f} MB free. "
            f"Free some space, or {other}."
        )


def save_model(spec: RunSpec, model: Any, bf16: bool) -> None:
    """Every rank calls this, and rank 0 writes. An adapter is saved both alone and merged into the model."""
    first = not dist.is_initialized() or dist.get_rank() == 0
    if is_sharded(spec):
        model = _gathered(spec, model, bf16, first)
    if not first:
        return
    files.delete(files.join(spec.run, finishing.FINISHED))
    if spec.options.lora_rank:
        with _written(spec.run, files.join(spec.run, "adapter")) as folder:
            model.save_pretrained(folder, save_embedding_layers=False)
            write_files(folder, serving_files(spec.store, spec.pretrained))
    write_model(spec, model, bf16, files.join(spec.run, "model"), spec.run)
    finishing.mark_finished(spec)


def write_model(spec: RunSpec, model: Any, bf16: bool, target: str, beside: str) -> None:
    """Write the model, with any adapter merged, to `target`. A local one is first made in the folder `beside`."""
    model = model.merge_and_unload() if spec.options.lora_rank else model
    dtype = torch.bfloat16 if bf16 else torch.float32
    with _written(beside, target) as folder:
        save_torch_state_dict(saved_tensors(model, spec.pretrained, dtype), folder, metadata={"format": "pt"})
        _write_settings(folder, spec, model, dtype)


def _write_settings(folder: str, spec: RunSpec, model: Any, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
            vars(part).pop("quantization_config", None)
    config.save_pretrained(folder)
    write_files(folder, serving_files(spec.store, spec.pretrained) | generation_file(spec.store, model))


def _gathered(spec: RunSpec, sharded: Any, bf16: bool, first: bool) -> Any:
    """On rank 0, a plain model on the CPU with the trained weights. They cross one tensor at a time."""
    whole = {}
    for name, parameter in sharded.named_parameters():
        if parameter.requires_grad:
            tensor = (parameter.full_tensor() if isinstance(parameter, DTensor) else parameter).detach()
            if first:
                whole[name] = tensor.cpu()
    if not first:
        return None
    model = load_model(spec, bf16)
    model.load_state_dict({**dict(sharded.named_buffers()), **whole}, strict=False)
    return model


def _staging(location: str) -> str | None:
    return None if files.is_url(location) else location


@contextmanager
def _written(beside: str, target: str) -> Iterator[str]:
    """A local folder to fill. Its files then replace those of `target`, whose other weights are deleted."""
    if staging := _staging(beside):
        Path(staging).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=staging) as folder:
        yield folder
        made = files.list_files(folder)
        for name, found in files.list_files(target).items():
            if _WEIGHTS.fullmatch(name) and name not in made:
                files.delete(found.location)
        for name, found in made.items():
            files.move(found.location, files.join(target, name))
