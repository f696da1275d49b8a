"""A cache of the check that chooses a model's fast paths before training.

The check runs once for a model, a device, the shapes of the batches and the versions of the code. Its result is kept
in the run's folder and in this machine's cache folder.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from raysft import files, modeling
from raysft.loading.collate import Collator
from raysft.modeling.anatomy import unwrapped
from raysft.modeling.check.checking import Paths
from raysft.store.manifest import checksum, digest
from raysft.training.ranks import is_first_rank

_PACKAGES = (
    "torch",
    "transformers",
    "peft",
    "triton",
    "flash-attn",
    "causal-conv1d",
    "flash-linear-attention",
    "mamba-ssm",
)


def check_key(model: Any, weights: str | None, collator: Collator, backends: Sequence[str]) -> str:
    """Return a digest of all that the check's result depends on. Every rank calls this, and gets the same key."""
    inner = unwrapped(model)
    device = next(model.parameters()).device
    parameters = [
        (name, type(parameter).__name__, list(parameter.shape), str(parameter.dtype), parameter.requires_grad)
        for name, parameter in model.named_parameters()
    ]
    collator_settings = {
        **vars(collator),
        "decoder": collator.decoder.settings if collator.decoder else None,
        "slicing": collator.slicing.size if collator.slicing else None,
    }
    rank_key = digest(
        {
            "model": [weights, inner.config.to_json_string(), parameters, inner.is_activation_checkpointing],
            "device": _device_name(device),
            "autocast": torch.is_autocast_enabled(device.type),
            "shapes": [collator_settings, list(backends)],
            "versions": _versions(),
        }
    )
    rank_keys: list[Any] = [rank_key]
    if dist.is_initialized():
        rank_keys = [None] * dist.get_world_size()
        dist.all_gather_object(rank_keys, rank_key)
    return digest(sorted(set(rank_keys)))


def check_once(run: str, key: str, check: Callable[[], Paths]) -> Paths:
    """Return the cached result for this key, or else call `check` and cache its result. Every rank calls this."""
    in_run = files.join(run, "checked", f"{key}.json")
    on_machine = str(files.cache_folder() / "checked" / f"{key}.json")

    cached: list[Paths | None] = [None]
    if is_first_rank():
        cached = [_read_cached([in_run, on_machine])]
    if dist.is_initialized():
        dist.broadcast_object_list(cached)
    paths = cached[0] or check()

    if is_first_rank():
        _write_cached(in_run, paths)
        # A result that dropped a path is kept only with its run, since the cause may be mended.
        if not paths.notices:
            _write_cached(on_machine, paths)
    return paths


def _read_cached(locations: list[str]) -> Paths | None:
    for location in locations:
        with suppress(FileNotFoundError, files.StorageError, msgspec.DecodeError):
            return msgspec.json.decode(files.read_bytes(location), type=Paths)
    return None


def _write_cached(location: str, paths: Paths) -> None:
    with suppress(files.StorageError):  # such as a home folder that is read-only
        files.write_bytes(location, msgspec.json.encode(paths))


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return device.type


@cache
def _versions() -> dict[str, str]:
    """Return each package's version. For raysft it is a checksum of `modeling`, which may change between releases."""
    sources = sorted(Path(modeling.__file__).parent.rglob("*.py"))
    versions = {"raysft": checksum(b"".join(source.read_bytes() for source in sources))}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
