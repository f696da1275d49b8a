"""This file gives a model the images of a batch, from the keys that `loading/image_keys.py` describes.

In a packed batch, each distinct image goes through the vision tower once. A feature is one vector of the tower's
output, and it replaces the embedding of one of the image's tokens. `base` is the model without its output layer.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from raysft.loading.collate import Batch
from raysft.loading.slices import unsliced
from raysft.modeling.anatomy import tower_modules


@contextmanager
def image_inputs(inner: Any, batch: Batch, inputs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the model's inputs, with those for the batch's images added. Call the model inside this context.

    The tower runs in a hook, within the model's forward pass, because only then has FSDP gathered its weights.
    """
    base = inner.base_model
    images = batch.get("images")
    if images is None:
        yield inputs
    elif "processed" in images:  # a padded batch, for which the model does everything by itself
        if _has_grid_positions(base):
            inputs = {key: argument for key, argument in inputs.items() if key != "position_ids"}
        yield inputs | images["processed"]
    elif "pixels" in images:  # a packed batch
        if _has_grid_positions(base):
            inputs = inputs | {"position_ids": _grid_positions(base, batch)}
        with _hook_features(base, batch):
            yield inputs
    elif _other_ranks_need_tower(inner):  # a batch that happens to have no image
        with _hook_blank_image(inner, batch):
            yield inputs
    else:
        yield inputs


def _hook_features(base: Any, batch: Batch) -> Any:
    """Return a context in which the base model is handed the features of the batch's images."""

    def add_features(module: Any, args: Any, options: dict[str, Any]) -> Any:
        return args, options | {"mm_encoder_outputs": {"image": _placed_features(base, batch)}}

    return base.register_forward_pre_hook(add_features, with_kwargs=True)


def _hook_blank_image(inner: Any, batch: Batch) -> Any:
    """Return a context in which the tower runs on a blank image, and takes part in the gradient with no effect."""

    def add_zero(module: Any, args: Any, embeddings: Tensor) -> Tensor:
        tower_output = _run_tower(inner.base_model, batch["images"]["blank"](), embeddings.device)
        feature_sets = [tower_output.pooler_output, *(tower_output.get("deepstack_features") or ())]
        return embeddings + sum(_as_matrix(features)[:0].sum() for features in feature_sets)

    return inner.get_input_embeddings().register_forward_hook(add_zero)


def _other_ranks_need_tower(inner: Any) -> bool:
    """Return whether other ranks would wait for this one to run its tower, or to send the tower's gradient."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return False
    for module in tower_modules(inner):
        if isinstance(module, FSDPModule):
            return True
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters(recurse=False)):
            return True
    return False


def _run_tower(base: Any, pixels: dict[str, Any], device: torch.device) -> Any:
    """Run the tower and the projector. Pixels that come as bytes are normalised here, on the device."""
    tensors = {key: torch.as_tensor(array).to(device) for key, array in pixels.items()}
    if "scale" in tensors:
        tensors["pixel_values"] = tensors["pixel_values"] * tensors["scale"] + tensors["shift"]
    accepted = inspect.signature(base.get_image_features).parameters
    arguments = {key: tensor for key, tensor in tensors.items() if key in accepted}
    return base.get_image_features(**arguments, return_dict=True)


def _placed_features(base: Any, batch: Batch) -> Any:
    """Return the tower's output as if it had run once for each place at which an image stands."""
    image_rows = batch["image_rows"]
    feature_of_token = image_rows[image_rows >= 0]  # (image tokens,)
    expected = batch["images"]["features"]

    def place(features: Any) -> Any:
        matrix = _as_matrix(features)
        if len(matrix) != expected:
            raise ValueError(f"the tower gave {len(matrix):,} features for {expected:,} tokens")
        placed = matrix[feature_of_token]
        return placed if isinstance(features, Tensor) else [placed]

    tower_output = _run_tower(base, batch["images"]["pixels"], image_rows.device)
    tower_output.pooler_output = place(tower_output.pooler_output)
    if tower_output.get("deepstack_features"):
        tower_output.deepstack_features = [place(features) for features in tower_output.deepstack_features]
    return tower_output


def _as_matrix(features: Any) -> Tensor:
    """Return a matrix with a row for each feature. Some families give one tensor, and others one for each image."""
    if isinstance(features, Tensor):
        return features.flatten(0, -2)
    return torch.cat([of_image.flatten(0, -2) for of_image in features])


def _has_grid_positions(base: Any) -> bool:
    return hasattr(base, "get_rope_index")


def _grid_positions(base: Any, batch: Batch) -> Tensor:
    """Return Qwen's positions, of shape (4, rows, tokens): each token's depth, time, height and width.

    For text, all four go up by one with each token. An image takes only as many positions as its longer side has.
    """
    depth = unsliced(batch)["position_ids"]
    merge_size = base.config.vision_config.spatial_merge_size
    grids = (batch["images"]["pixels"]["image_grid_thw"][:, 1:] // merge_size).tolist()
    positions = depth.repeat(4, 1, 1)
    for row, start, end, subtree_end, image_number in batch["images"]["places"]:
        height, width = grids[image_number]
        index = torch.arange(end - start, device=depth.device)
        in_grid = torch.stack([torch.zeros_like(index), index // width, index % width])
        positions[1:, row, start:end] += in_grid - index
        # Every token that descends from the image moves back by the positions that the image did not take.
        positions[1:, row, end:subtree_end] -= end - start - max(height, width)
    slicing = batch.get("slicing")
    if slicing is None:
        return positions
    return positions[..., slicing.rank :: slicing.size]


def two_way_layers(config: Any) -> tuple[str, ...]:
    """Return the kinds of layer in which a token of an image also sees the later tokens of that image."""
    if config.model_type == "gemma3":
        return ("full_attention", "sliding_attention")
    if getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision":
        return ("sliding_attention",)
    return ()


def image_reach(batch: Batch) -> Tensor:
    """Return the index of the last token of each token's image, in the shape (rows, tokens). Text has its own index."""
    is_image = unsliced(batch)["image_rows"] >= 0
    length = is_image.shape[1]
    index = torch.arange(length, device=is_image.device).expand_as(is_image)
    image_goes_on = is_image & torch.nn.functional.pad(is_image[:, 1:], (0, 1))
    # A running minimum from the right gives each token the nearest index at which no image goes on.
    return index.masked_fill(image_goes_on, length).flip(1).cummin(1).values.flip(1)
