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
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from raysft import files
from raysft.errors import RaysftError
from raysft.files import write_files
from raysft.modeling.anatomy import unwrapped
from raysft.modeling.weights.pretrained import first_line, untied_names
from raysft.modeling.weights.skeleton import Skeleton
from raysft.training.model import build_model
from raysft.training.parallel import is_sharded
from raysft.training.precision import compute_dtype
from raysft.training.ranks import is_first_rank
from raysft.training.saving.checkpoints import State
from raysft.training.saving.finishing import mark_run_finished, unmark_run_finished
from raysft.training.saving.safetensors_files import FILE_BYTES, write_safetensors
from raysft.training.saving.serving import generation_file, serving_files
from raysft.training.saving.trained_with import loss_file
from raysft.training.saving.weights import ReadTensor, in_saved_dtypes, released_tensors
from raysft.training.spec import RunSpec

_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def check_saveable(spec: RunSpec, architecture: Any) -> None:
    """Go through saving with a model that has no weights, and raise if that fails."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            _write_configs(folder, spec, architecture, torch.float32)
        tensors = architecture.state_dict()
        revert_weight_conversion(architecture, {name: tensors[name] for name in untied_names(architecture)})
    except RaysftError:
        raise
    except Exception as error:  # a model's own checks raise any kind
        raise RaysftError(
            f"{spec.model} could not be saved after training: {first_line(error)} Correct its config.json."
        ) from None


def check_disk_space(spec: RunSpec, model: Any, bf16: bool) -> None:
    """Raise unless this machine has room to write the model. That of a remote run is first written here too."""
    if files.is_url(spec.run):
        folder = Path(tempfile.gettempdir())
        remedy = "set TMPDIR to a larger disk"
    else:
        folder = Path(spec.run)
        remedy = "name another --out"
    existing_folder = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing_folder).free
    size = sum(parameter.numel() for parameter in model.parameters()) * compute_dtype(bf16).itemsize
    spooled = min(size, FILE_BYTES)
    if size + spooled > free:
        raise RaysftError(
            f"the trained model will take {size / 1e6:,.1f} MB in {folder}, which has {free / 1e6:,.1f} MB free. "
            f"Writing it takes {spooled / 1e6:,.1f} MB more. Free some space, or {remedy}."
        )


def save_model(spec: RunSpec, model: Any, bf16: bool) -> None:
    """Save the model, and mark the run as finished. An adapter is saved both alone and merged into the model.

    Every rank calls this, and rank 0 writes.
    """
    if not is_first_rank() and not is_sharded(spec):
        return
    skeleton = build_model(spec, bf16)
    tensors = model.state_dict()

    def read(name: str) -> torch.Tensor:
        tensor = tensors[name]
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    adapter = {}
    if spec.options.lora_rank:
        adapter = {name: read(name).cpu() for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not is_first_rank():
        for _ in released_tensors(skeleton, read):  # each tensor is gathered by all ranks together
            pass
        return

    unmark_run_finished(spec)
    if adapter:
        _write_adapter(spec, skeleton, adapter)
    target = files.join(spec.run, "model")
    write_model(spec, skeleton, read, spec.state(spec.steps), bf16=bf16, target=target, stage_in=spec.run)
    mark_run_finished(spec)


def _write_adapter(spec: RunSpec, skeleton: Skeleton, adapter: dict[str, torch.Tensor]) -> None:
    with _staged_folder(files.join(spec.run, "adapter"), stage_in=spec.run) as folder:
        state_dict = skeleton.model.state_dict() | adapter
        skeleton.model.save_pretrained(folder, state_dict=state_dict, save_embedding_layers=False)
        write_files(folder, serving_files(spec.store, spec.pretrained))


def write_model(
    spec: RunSpec, skeleton: Skeleton, read: ReadTensor, state: State, *, bf16: bool, target: str, stage_in: str
) -> None:
    """Write the model, with any adapter merged, to `target`. `state` is what a checkpoint records of the run."""
    inner = unwrapped(skeleton.model)
    dtype = compute_dtype(bf16)
    tensors = in_saved_dtypes(released_tensors(skeleton, read), inner, spec.pretrained, dtype)
    with _staged_folder(target, stage_in=stage_in) as folder:
        write_safetensors(tensors, Path(folder))
        _write_configs(folder, spec, inner, dtype)
        write_files(folder, loss_file(state))


def _write_configs(folder: str, spec: RunSpec, model: Any, dtype: torch.dtype) -> None:
    """Write config.json, the generation config and the tokenizer's files."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    sub_configs = [getattr(config, name) for name in config.sub_configs]
    for part in [config, *sub_configs]:
        if part is not None:
            part.dtype = dtype
            vars(part).pop("quantization_config", None)
    config.save_pretrained(folder)
    write_files(folder, serving_files(spec.store, spec.pretrained) | generation_file(spec.store, model))


@contextmanager
def _staged_folder(target: str, *, stage_in: str) -> Iterator[str]:
    """Yield a local folder to fill. Its files then replace those of `target`, whose other weights are deleted.

    The folder is made in `stage_in`, or in the system's temporary folder if that is remote.
    """
    parent = None
    if not files.is_url(stage_in):
        parent = stage_in
        Path(parent).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=parent) as folder:
        yield folder
        new_files = files.list_files(folder)
        for name, old_file in files.list_files(target).items():
            if _WEIGHT_FILE.fullmatch(name) and name not in new_files:
                files.delete(old_file.location)
        for name, new_file in new_files.items():
            files.move(new_file.location, files.join(target, name))
