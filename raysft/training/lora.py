"""LoRA: choosing the weights that get an adapter, and wrapping the model with peft."""

import re
from importlib.util import find_spec
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from raysft.errors import RaysftError
from raysft.modeling.anatomy import output_layer, towers, trained_vision_modules
from raysft.modeling.weights.precision import is_experts
from raysft.training.spec import RunSpec

_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")
_MAMBA_CLASS = re.compile(r"Mamba\d?(Mixer|Layer)$")


def add_adapter(model: Any, spec: RunSpec) -> Any:
    """Return the model in peft's wrapper. Only the adapter and the rows of new tokens are trained, in float32."""
    if find_spec("peft") is None:
        raise RaysftError("LoRA needs the peft package. Install it on every node: pip install 'raysft[lora]'.")
    from peft import LoraConfig, get_peft_model

    options = spec.options
    tied_names = _tied_embedding_names(model)
    targets = _target_arguments(model, spec)
    config = LoraConfig(
        task_type="SEQ_CLS" if spec.pretrained.classifier else "CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=spec.model_settings["lora_alpha"],
        lora_dropout=options.lora_dropout,
        trainable_token_indices=_new_token_rows(model, spec.new_ids),
        modules_to_save=list(trained_projectors(model, spec)) or None,
        **targets,
    )
    try:
        model = get_peft_model(model, config)
    except ValueError as error:
        raise RaysftError(f"cannot add LoRA to {spec.model}: {error} Set `train.lora_targets`.") from None

    tied_targets = tied_names.intersection(model.targeted_module_names)
    if tied_targets:
        raise RaysftError(
            f"{spec.model} ties its input and output embeddings, so an adapter on {min(tied_targets)} could not be "
            "merged into it. Take that out of `train.lora_targets`."
        )
    if not options.lora_targets and not spec.pretrained.text_only:
        # peft shortens the names, and on loading would take a short one for the experts' matrix of that name.
        model.active_peft_config.target_modules = set(targets["target_modules"])
    model.active_peft_config.revision = spec.pretrained.revision
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model


def trained_projectors(model: Any, spec: RunSpec) -> dict[str, Any]:
    """Return the image projectors that the run trains, by name. They are small, so they are trained whole."""
    return trained_vision_modules(model, "none" if spec.vision == "none" else "projector")


def _tied_embedding_names(model: Any) -> set[str]:
    """Return the names of the input and the output embeddings if they share their weight, and else none."""
    inputs = model.get_input_embeddings()
    outputs = model.get_output_embeddings()
    if outputs is None or outputs.weight is not inputs.weight:
        return set()
    return {name for name, module in model.named_modules() if module in (inputs, outputs)}


def _new_token_rows(model: Any, new_ids: list[int]) -> dict[str, list[int]] | None:
    """Return the rows to train in each embedding layer, by the layer's name."""
    if not new_ids:
        return None
    layers = [model.get_input_embeddings()]
    if not _tied_embedding_names(model):  # peft ties the rows of tied layers
        layers.append(model.get_output_embeddings())
    return {name: new_ids for name, module in model.named_modules() if module in layers}


def _target_arguments(model: Any, spec: RunSpec) -> dict[str, Any]:
    """Return the arguments of LoraConfig that choose the weights to adapt."""
    options = spec.options
    if spec.pretrained.text_only:  # the adapter that such a run's checkpoints hold
        return {"target_modules": options.lora_targets or "all-linear"}
    excluded_prefixes = _excluded_prefixes(model, spec)
    if not options.lora_targets:
        return _default_targets(model, excluded_prefixes, has_dropout=bool(options.lora_dropout))
    excluded_pattern = None
    if excluded_prefixes:
        excluded_pattern = f"({'|'.join(map(re.escape, excluded_prefixes))}).*"
    return {"target_modules": options.lora_targets, "exclude_modules": excluded_pattern}


def _excluded_prefixes(model: Any, spec: RunSpec) -> tuple[str, ...]:
    """Return how the names begin of the modules that get no adapter: frozen towers, and projectors."""
    adapted_parts = {}
    if spec.vision == "all":
        adapted_parts = trained_vision_modules(model, "all")
    frozen_towers = [name for name in towers(model) if name not in adapted_parts]
    return tuple(f"{name}." for name in [*frozen_towers, *trained_projectors(model, spec)])


def _default_targets(model: Any, excluded_prefixes: tuple[str, ...], *, has_dropout: bool) -> dict[str, Any]:
    """Choose every matrix of the language model, except its routers and its output layer."""
    head = output_layer(model)
    modules = {
        name: module
        for name, module in model.named_modules()
        if module is not head and not f"{name}.".startswith(excluded_prefixes) and not _ROUTER.search(name)
    }
    # Mamba's kernels read this layer's weight, and would pass its adapter by.
    fused = {f"{name}.out_proj" for name, module in modules.items() if _MAMBA_CLASS.search(type(module).__name__)}

    linear_layers = []
    expert_matrices = []
    for name, module in modules.items():
        if isinstance(module, torch.nn.Linear | Conv1D) and name not in fused:
            linear_layers.append(name)
        if is_experts(module) and not has_dropout:  # peft has no dropout for these
            for parameter_name, parameter in module.named_parameters(recurse=False):
                if parameter.ndim == 3:
                    expert_matrices.append(f"{name}.{parameter_name}")
    return {"target_modules": linear_layers, "target_parameters": expert_matrices or None}


def adapter_summary(model: Any, spec: RunSpec) -> str:
    """Return a sentence or two on what `add_adapter` adapted, and what it left alone."""
    layer_names = [name.rpartition(".")[2] for name in model.targeted_module_names]
    expert_names = [".".join(name.split(".")[-2:]) for name in model.targeted_parameter_names]
    names = dict.fromkeys(layer_names + expert_names)
    trained, total = model.get_nb_trainable_parameters()
    summary = f"LoRA adapts {', '.join(names)}: {trained:,} trained parameters, {trained / total:.2%} of all."

    has_experts = any(is_experts(module) for module in model.modules())
    if expert_names or not has_experts:
        return summary
    if spec.pretrained.text_only:
        return f"{summary} The experts stay frozen."
    if spec.options.lora_targets:
        return f"{summary} The experts stay frozen, since `lora_targets` does not name them."
    return f"{summary} The experts stay frozen, since peft has no dropout for them."
