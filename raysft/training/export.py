"""The finished model, with the store's tokenizer, template and stop tokens."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from raysft import files
from raysft.training.model import is_sharded, load_model
from raysft.training.spec import RunSpec

FINISHED = "finished.json"


def is_finished(spec: RunSpec) -> bool:
    """Whether the run's folder holds the model that this run would end with."""
    location = files.join(spec.run, FINISHED)
    return files.info(location) is not None and files.read_bytes(location) == _record(spec)


def _record(spec: RunSpec) -> bytes:
    unsaved = {key: getattr(spec.options, key) for key in ("weight_decay", "clip", "precision")}
    return orjson.dumps({**spec.state(spec.steps), **unsaved}, option=orjson.OPT_INDENT_2 | orjson.OPT_SORT_KEYS)


def save_model(spec: RunSpec, model: Any, bf16: bool) -> None:
    """Every rank calls this, and rank 0 writes. An adapter is saved both alone and merged into the model."""
    first = not dist.is_initialized() or dist.get_rank() == 0
    if is_sharded(spec):
        model = _gathered(spec, model, bf16, first)
    if not first:
        return
    files.delete(files.join(spec.run, FINISHED))
    if spec.options.lora_rank:
        with _written(spec, "adapter") as folder:
            model.save_pretrained(folder, save_embedding_layers=False)
        model = model.merge_and_unload()
    stored = spec.store.manifest.tokenizer
    known = model.generation_config.eos_token_id
    stops = list(dict.fromkeys([*stored.stop_ids, *([known] if isinstance(known, int) else known or [])]))
    model.generation_config.eos_token_id = stops or None
    model.generation_config.pad_token_id = stored.pad_id
    with _written(spec, "model") as folder:
        model.to(torch.bfloat16 if bf16 else torch.float32).save_pretrained(folder)
    files.write_bytes(files.join(spec.run, FINISHED), _record(spec))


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


@contextmanager
def _written(spec: RunSpec, name: str) -> Iterator[str]:
    """A local folder to fill, which becomes a folder of the run, with the tokenizer."""
    target = files.join(spec.run, name)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=None if files.is_url(spec.run) else spec.run) as folder:
        yield folder
        for path in Path(folder).iterdir():
            if files.is_url(target):
                with path.open("rb") as source, files.open_write(files.join(target, path.name)) as file:
                    shutil.copyfileobj(source, file, 1 << 24)
            else:
                Path(target).mkdir(exist_ok=True)
                path.replace(Path(target, path.name))
    for file_name, data in spec.store.tokenizer_files().items():
        files.write_bytes(files.join(target, file_name), data)
