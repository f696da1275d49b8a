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

from raysft import storage
from raysft.training.job import Job
from raysft.training.model import is_sharded, load_model

FINISHED = "finished.json"


def is_finished(job: Job) -> bool:
    """Whether the run's folder holds the model that this job would end with."""
    location = storage.join(job.run, FINISHED)
    return storage.info(location) is not None and storage.read_bytes(location) == _record(job)


def _record(job: Job) -> bytes:
    unsaved = {key: getattr(job.options, key) for key in ("weight_decay", "clip", "precision")}
    return orjson.dumps({**job.state(job.steps), **unsaved}, option=orjson.OPT_INDENT_2 | orjson.OPT_SORT_KEYS)


def save_model(job: Job, model: Any, bf16: bool) -> None:
    """Every rank calls this, and rank 0 writes. An adapter is saved both alone and merged into the model."""
    first = not dist.is_initialized() or dist.get_rank() == 0
    if is_sharded(job):
        model = _gathered(job, model, bf16, first)
    if not first:
        return
    storage.delete(storage.join(job.run, FINISHED))
    if job.options.lora_rank:
        with _written(job, "adapter") as folder:
            model.save_pretrained(folder, save_embedding_layers=False)
        model = model.merge_and_unload()
    stored = job.store.manifest.tokenizer
    known = model.generation_config.eos_token_id
    stops = list(dict.fromkeys([*stored.stop_ids, *([known] if isinstance(known, int) else known or [])]))
    model.generation_config.eos_token_id = stops or None
    model.generation_config.pad_token_id = stored.pad_id
    with _written(job, "model") as folder:
        model.to(torch.bfloat16 if bf16 else torch.float32).save_pretrained(folder)
    storage.write_bytes(storage.join(job.run, FINISHED), _record(job))


def _gathered(job: Job, sharded: Any, bf16: bool, first: bool) -> Any:
    """On rank 0, a plain model on the CPU with the trained weights. They cross one tensor at a time."""
    whole = {}
    for name, parameter in sharded.named_parameters():
        if parameter.requires_grad:
            tensor = parameter.detach().full_tensor() if isinstance(parameter, DTensor) else parameter.detach()
            if first:
                whole[name] = tensor.cpu()
    if not first:
        return None
    model = load_model(job, bf16)
    model.load_state_dict({**dict(sharded.named_buffers()), **whole}, strict=False)
    return model


@contextmanager
def _written(job: Job, name: str) -> Iterator[str]:
    """A local folder to fill, which becomes a folder of the run, with the tokenizer."""
    target = storage.join(job.run, name)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=None if storage.is_url(job.run) else job.run) as folder:
        yield folder
        for path in Path(folder).iterdir():
            if storage.is_url(target):
                with path.open("rb") as source, storage.open_write(storage.join(target, path.name)) as file:
                    shutil.copyfileobj(source, file, 1 << 24)
            else:
                Path(target).mkdir(exist_ok=True)
                path.replace(Path(target, path.name))
    for file_name, data in job.store.tokenizer_files().items():
        storage.write_bytes(storage.join(target, file_name), data)
