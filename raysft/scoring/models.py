"""Load a frozen model for scoring, on one device or spread over several."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import orjson
import torch
from torch.utils._pytree import tree_map_only

from raysft.errors import RaysftError
from raysft.loading.collate import Collator
from raysft.modeling.anatomy import text_blocks
from raysft.modeling.backends import attention_backends, scoring_collator
from raysft.modeling.check.checking import check_paths, take_paths
from raysft.modeling.weights.compatibility import check_model
from raysft.modeling.weights.pretrained import Pretrained
from raysft.modeling.weights.skeleton import Skeleton
from raysft.recipe.training import TrainOptions
from raysft.store.manifest import digest
from raysft.store.reader import Store


def weights_identity(model: Pretrained, weights: str, *made_up: Any) -> str:
    """Return a digest that changes with anything of the model's that its scores depend on.

    `weights` identifies its saved weights, and `made_up` any embedding rows that are added to them.
    """
    config = orjson.loads((model.folder() / "config.json").read_bytes())
    return digest([weights, config, *made_up])


def check_unchanged(model: Pretrained, weights: str) -> None:
    """Raise if the model's files no longer have these weights. Call this between loading it and saving its scores."""
    if not model.is_untouched() and model.weights_name() != weights:
        raise RaysftError(
            f"the weights in {model.name} have changed since this command started, or differ between nodes. "
            "Run it again with a folder that stays as it is."
        )


def check_scorer(store: Store, model: Pretrained) -> None:
    """Raise if the model cannot score this store."""
    lacks_added_tokens = check_model(store, model)
    if lacks_added_tokens:
        raise RaysftError(
            f"{model.name} lacks the tokens that the store added. Name a model that was trained with them."
        )


def load_scoring_model(
    store: Store,
    model: Pretrained,
    options: TrainOptions,
    devices: Sequence[torch.device],
    bf16: bool,
    tell: Callable[[str], None],
) -> tuple[Any, Collator]:
    """Load the model, and check which fast paths give its true results. Return it with the collator for those paths.

    With `bf16`, call this function and the model under autocast.
    """
    dtype = torch.bfloat16 if bf16 else torch.float32
    module = _load_on_devices(model.skeleton(dtype), devices).requires_grad_(False)
    collator = scoring_collator(module, Collator.for_store(store, "padded", options.micro_batch, fields=[]))
    backends = attention_backends(store, options, module, devices[0], bf16)
    paths = check_paths(module, collator, backends, together=False)
    return module, take_paths(module, collator, paths, tell)


def _load_on_devices(skeleton: Skeleton, devices: Sequence[torch.device]) -> Any:
    """Give each device some consecutive blocks. The first also has the rest of the model, and so one block fewer."""
    device_of_block = {}
    if len(devices) > 1:
        blocks = text_blocks(skeleton.model)
        for index, block in enumerate(blocks):
            device = devices[(index + 1) * len(devices) // (len(blocks) + 1)]
            device_of_block[block] = device
            block.register_forward_pre_hook(partial(_move_inputs, device), with_kwargs=True)
            block.register_forward_hook(partial(_move_output, devices[0]))
    return skeleton.filled(devices[0], device_of_block)


def _move_inputs(device: torch.device, block: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))


def _move_output(device: torch.device, block: torch.nn.Module, args: Any, output: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), output)
