"""Building the model that a run trains, and its reference.

Both are built as skeletons: models whose weights are mostly still unread, on the meta device. `parallel.py` then reads
the weights, so that a sharded worker reads only its own part of them.
"""

from dataclasses import replace
from typing import Any

import torch

from raysft.errors import RaysftError
from raysft.modeling.anatomy import output_layer, trained_vision_modules
from raysft.modeling.weights.pretrained import Pretrained
from raysft.modeling.weights.skeleton import Skeleton, add_token_embeddings, seeming_loaded
from raysft.training.lora import add_adapter, trained_projectors
from raysft.training.objectives.router import balancing_function
from raysft.training.precision import compute_dtype
from raysft.training.spec import RunSpec


def build_model(spec: RunSpec, bf16: bool) -> Skeleton:
    """Return the model as it is before the first step. It is the same on every rank and in every attempt."""
    has_adapter = bool(spec.options.lora_rank)
    # Trained weights stay in float32: bfloat16 has too few digits to take an update of 1e-5.
    dtype = compute_dtype(bf16) if has_adapter else torch.float32
    skeleton = _seeded_skeleton(spec, spec.pretrained, spec.new_ids, dtype)
    if has_adapter:
        for projector in trained_projectors(skeleton.model, spec).values():
            skeleton.read_now(projector)  # peft trains a copy of it

    # An adapter changes the parameters' names, so the unread ones are followed by their identity.
    stored_as = {skeleton.model.get_parameter(name): stored for name, stored in skeleton.unread.items()}
    with seeming_loaded(skeleton.model):
        model = apply_options(skeleton.model, spec)
    unread = {name: stored_as[parameter] for name, parameter in model.named_parameters() if parameter.is_meta}
    return replace(skeleton, model=model, unread=unread)


def build_reference(spec: RunSpec, bf16: bool) -> Skeleton:
    """Return the reference or the teacher, frozen."""
    reference = spec.reference
    assert reference
    skeleton = _seeded_skeleton(spec, reference.pretrained, reference.new_ids, compute_dtype(bf16))
    if reference.new_ids:
        add_token_embeddings(skeleton.model, reference.new_ids)
    skeleton.model.requires_grad_(False)
    return skeleton


def _seeded_skeleton(spec: RunSpec, pretrained: Pretrained, new_ids: list[int], dtype: torch.dtype) -> Skeleton:
    """Seed torch, and read only the layers that new weights start from: the embeddings, or a classifier's score."""
    torch.manual_seed(spec.plan().seed)
    skeleton = pretrained.skeleton(dtype)
    if new_ids:
        skeleton.read_now(skeleton.model.get_input_embeddings())
    if new_ids or pretrained.classifier:
        skeleton.read_now(output_layer(skeleton.model))
    return skeleton


def apply_options(model: Any, spec: RunSpec) -> Any:
    """Return the model with the run's new tokens, gradient checkpointing and adapter. It may be on the meta device."""
    options = spec.options
    if spec.new_ids:
        add_token_embeddings(model, spec.new_ids)
    for part in trained_vision_modules(model, spec.vision).values():
        part.requires_grad_(True)
    if spec.group_loss:
        turn_off_dropout(model)
    if spec.pretrained.classifier:  # it finds a row's last token by this
        model.config.get_text_config().pad_token_id = spec.store.manifest.tokenizer.pad_id
    if options.router_loss:
        balancing_function(model)  # raises now if the model has none
    if options.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise RaysftError(f"{type(model).__name__} has no gradient checkpointing. Turn that option off.")
        model.activation_checkpointing_enable({"use_reentrant": False})
    if options.lora_rank:
        return add_adapter(model, spec)
    return model


def turn_off_dropout(model: Any) -> None:
    """Turn off all dropout but an adapter's. It would pass for a difference between answers, or from the reference."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for attribute, setting in vars(module).items():
            if attribute.endswith("dropout") and isinstance(setting, float):
                setattr(module, attribute, 0.0)
