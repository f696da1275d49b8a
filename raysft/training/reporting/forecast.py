"""Working out from a model's shapes how much memory each worker will need, and under which options the run would fit.

The driver prints the forecast before Ray starts, and each worker compares it with its device before it reads a weight.
"""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import torch

from raysft.errors import RaysftError
from raysft.modeling.anatomy import blocks, unwrapped
from raysft.modeling.chunks import chunk_rows
from raysft.modeling.weights.precision import is_experts
from raysft.training.reporting.flops import experts_per_token
from raysft.training.spec import RunSpec

_ACTIVATION_FACTOR = 1.3
"""A block keeps this many times the inputs and outputs of its matrices for its backward pass."""
_ADAPTER_SHARE = 0.005
"""An adapter of rank 16 adds about this share to a model's parameters."""
_MOST_WORKERS = 1024
_FP32_BYTES = 4
_BF16_BYTES = 2
_FSDP_FLAG = "--strategy fsdp"


@dataclass(frozen=True)
class ModelShapes:
    """The sizes that decide a model's memory. All count numbers, not bytes."""

    parameters: int
    trained_parameters: int
    largest_block: int
    outside_blocks: int
    activations: float
    """What all the blocks keep of one token for the backward pass."""
    largest_block_activations: float
    block_inputs: int
    """What all the blocks keep of one token under gradient checkpointing."""
    logits: int
    """Those of one chunk of the loss."""


@dataclass(frozen=True)
class MemoryChoices:
    """The options of a run that change a worker's memory."""

    workers: int
    sharded: bool
    micro_batch: int
    pack_length: int
    gradient_checkpointing: bool
    adapter: bool
    bf16: bool
    context_parallel: int = 1

    @classmethod
    def of(cls, spec: RunSpec, *, workers: int, bf16: bool) -> "MemoryChoices":
        options = spec.options
        return cls(
            workers=workers,
            sharded=options.strategy == "fsdp",
            micro_batch=options.micro_batch,
            pack_length=spec.store.pack_length,
            gradient_checkpointing=options.gradient_checkpointing,
            adapter=bool(options.lora_rank),
            bf16=bf16,
            context_parallel=options.context_parallel,
        )


@dataclass(frozen=True)
class MemoryNeed:
    """The bytes that one worker needs."""

    weights: float
    updates: float
    """Gradients, and AdamW's two moments."""
    passes: float
    """What a forward and a backward pass hold. Only this part is an estimate."""

    @property
    def total(self) -> float:
        return self.weights + self.updates + self.passes


def shapes_of(model: Any, device: torch.device) -> ModelShapes:
    """Measure a model, which may be on the meta device."""
    inner = unwrapped(model)
    config = inner.config.get_text_config()
    text_modules = set(inner.get_decoder().modules())
    text_blocks = [block for block in blocks(inner) if block in text_modules] or [inner]
    block_sizes = [_count_parameters(block) for block in text_blocks]
    block_activations = [_activations_per_token(block, config) for block in text_blocks]
    parameters = _count_parameters(model)

    head = inner.get_output_embeddings()
    logits = 0
    if head is not None:
        vocabulary = len(head.weight)
        logits = vocabulary * chunk_rows(device, vocabulary)
    return ModelShapes(
        parameters=parameters,
        trained_parameters=sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        largest_block=max(block_sizes),
        outside_blocks=max(0, parameters - sum(block_sizes)),
        activations=sum(block_activations),
        largest_block_activations=max(block_activations),
        block_inputs=len(text_blocks) * inner.get_input_embeddings().weight.shape[1],
        logits=logits,
    )


def _count_parameters(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _activations_per_token(block: Any, config: Any) -> float:
    widths = 0
    for module in block.modules():
        uses = experts_per_token(config) if is_experts(module) else 1
        for matrix in module.parameters(recurse=False):
            if matrix.ndim >= 2:
                widths += uses * sum(matrix.shape[-2:])
    return _ACTIVATION_FACTOR * widths


def estimate_memory(shapes: ModelShapes, choices: MemoryChoices) -> MemoryNeed:
    compute_bytes = _BF16_BYTES if choices.bf16 else _FP32_BYTES
    trained = shapes.trained_parameters
    if choices.adapter and trained > shapes.parameters / 2:  # the adapter is only being considered
        trained = int(_ADAPTER_SHARE * shapes.parameters)
    frozen_bytes = compute_bytes if choices.adapter else _FP32_BYTES
    weights = (shapes.parameters - trained) * frozen_bytes + trained * _FP32_BYTES
    updates = 3 * trained * _FP32_BYTES

    per_token = shapes.activations
    if choices.gradient_checkpointing:
        per_token = shapes.block_inputs + shapes.largest_block_activations
    tokens = choices.micro_batch * choices.pack_length / choices.context_parallel
    passes = per_token * tokens * compute_bytes + shapes.logits * (_FP32_BYTES + 2 * compute_bytes)

    if not choices.sharded:
        if choices.bf16:  # autocast keeps a narrow copy of each trained weight
            passes += trained * _BF16_BYTES
        return MemoryNeed(weights=weights, updates=updates, passes=passes)
    # The embeddings, the running block and the next are whole, and so are their gradients.
    unsharded = shapes.outside_blocks + 2 * shapes.largest_block
    gradient_bytes = 0 if choices.adapter else _FP32_BYTES
    passes += unsharded * (compute_bytes + gradient_bytes)
    return MemoryNeed(weights=weights / choices.workers, updates=updates / choices.workers, passes=passes)


def describe_memory(shapes: ModelShapes, choices: MemoryChoices, *, on_gpu: bool) -> str:
    need = estimate_memory(shapes, choices)
    holder = "GPU" if on_gpu else "worker"
    sharding = f", sharded over {choices.workers}" if choices.sharded else ""
    return (
        f"Each {holder} needs about {_format_bytes(need.total)}{sharding}: {_format_bytes(need.weights)} of weights, "
        f"{_format_bytes(need.updates)} of gradients and optimizer, and {_format_bytes(need.passes)} for a pass."
    )


def check_memory(shapes: ModelShapes, choices: MemoryChoices, capacity: float) -> str | None:
    """Return a warning if the estimate is over `capacity`. Raise if even the part that is no estimate is."""
    need = estimate_memory(shapes, choices)
    if need.total <= capacity:
        return None
    remedies = _remedies(shapes, choices, capacity)
    advice = "Use a smaller model, or larger devices."
    if remedies:
        advice = f"It would fit with {'; or with '.join(remedies)}."
    message = f"each worker needs about {_format_bytes(need.total)}, and has {_format_bytes(capacity)}. {advice}"
    if need.weights + need.updates > capacity:
        raise RaysftError(message)
    return f"Warning: {message}"


def _remedies(shapes: ModelShapes, choices: MemoryChoices, capacity: float) -> list[str]:
    """Return each smallest set of flags with which the run fits."""
    changes_by_flag: dict[str, dict[str, Any]] = {
        "--micro-batch 1": {"micro_batch": 1},
        "--gradient-checkpointing": {"gradient_checkpointing": True},
        "--lora-rank 16": {"adapter": True},
        _FSDP_FLAG: {"sharded": True},
    }
    doubled = 2 * choices.context_parallel
    if choices.workers % doubled == 0:
        changes_by_flag[f"--context-parallel {doubled}"] = {"context_parallel": doubled}

    remedies = []
    sufficient_sets: list[set[str]] = []
    for count in range(1, len(changes_by_flag) + 1):
        for flags in combinations(changes_by_flag, count):
            if any(sufficient <= set(flags) for sufficient in sufficient_sets):
                continue
            changed = choices
            for flag in flags:
                changed = replace(changed, **changes_by_flag[flag])
            remedy = " ".join(flags)
            if _FSDP_FLAG in flags:
                changed = _with_enough_workers(shapes, changed, capacity)
                remedy += f" --workers {changed.workers}"
            if estimate_memory(shapes, changed).total <= capacity:
                sufficient_sets.append(set(flags))
                remedies.append(remedy)
    return remedies


def _with_enough_workers(shapes: ModelShapes, choices: MemoryChoices, capacity: float) -> MemoryChoices:
    """Double the workers until the run fits, or until there are too many."""
    while choices.workers < _MOST_WORKERS and estimate_memory(shapes, choices).total > capacity:
        choices = replace(choices, workers=2 * choices.workers)
    return choices


def _format_bytes(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:,.1f} MB"
