"""Counting the arithmetic that a batch needs, for MFU. Padding and anything that is computed twice do not count."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from raysft.loading.collate import Batch
from raysft.modeling.anatomy import MASKED_LAYERS, layer_kinds, unwrapped
from raysft.modeling.weights.precision import is_experts

_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "H800": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "MI300X": 1307,
}
"""The makers' dense bfloat16 rates. The first key that is part of a device's name counts."""


@dataclass(frozen=True)
class Cost:
    """The FLOPs of a model's forward and backward pass."""

    per_token: float
    per_target: float
    """The output layer runs only on the tokens that are trained."""
    per_pair: dict[str, float]
    """For a token that attends to another, over all the layers of each kind."""
    sliding_window: int | None
    attention_chunk: int | None

    def flops(self, batch: Batch) -> torch.Tensor:
        """Return the batch's FLOPs on its device, so that nothing waits for the count."""
        tokens = batch["tokens"]
        if "slicing" in batch:
            tokens = tokens / batch["slicing"].size
        targets = (batch["target_weights"] != 0).sum().double()
        total = targets * self.per_target + tokens * self.per_token
        for kind, per_pair in self.per_pair.items():
            total += self._attended_tokens(batch["position_ids"], kind).sum().double() * per_pair
        return total

    def _attended_tokens(self, positions: Any, layer_kind: str) -> torch.Tensor:
        """Return how many earlier tokens each token attends to."""
        if layer_kind == "full_attention":
            return positions
        if layer_kind == "sliding_attention":
            return positions.clamp(max=self.sliding_window)
        return positions % self.attention_chunk


def cost_of(model: Any) -> Cost:
    inner = unwrapped(model)
    config = inner.config.get_text_config()
    head = inner.get_output_embeddings()
    head_modules = set() if head is None else set(head.modules())
    body_modules = [module for module in inner.get_decoder().modules() if module not in head_modules]
    layer_counts = Counter(getattr(config, "layer_types", None) or layer_kinds(config) * config.num_hidden_layers)
    width = _attention_width(config)
    return Cost(
        per_token=sum(_matrix_flops(module, config) for module in body_modules),
        per_target=sum(_matrix_flops(module, config) for module in head_modules),
        per_pair={kind: 12.0 * width * count for kind, count in layer_counts.items() if kind in MASKED_LAYERS},
        sliding_window=getattr(config, "sliding_window", None),
        attention_chunk=getattr(config, "attention_chunk_size", None),
    )


def experts_per_token(config: Any) -> int:
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1


def _matrix_flops(module: Any, config: Any) -> float:
    """Return the FLOPs for one token of the matrices that this module itself holds."""
    if isinstance(module, torch.nn.Embedding):
        return 0.0
    flops = 0
    for matrix in module.parameters(recurse=False):
        if matrix.ndim >= 2:
            products = 3 if matrix.requires_grad else 2  # a frozen matrix needs no product for its own gradient
            flops += 2 * products * matrix.numel()
    if is_experts(module):
        return float(experts_per_token(config) / module.num_experts * flops)
    return float(flops)


def _attention_width(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", 0)
    if not heads:
        return 0
    return heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)


def peak_flops(device: torch.device, bf16: bool, tflops: float | None) -> float | None:
    """Return the FLOP/s that MFU is a share of: `tflops` if it is given, or else the maker's figure if it is known."""
    if tflops is not None:
        return tflops * 1e12
    if device.type == "cuda" and bf16:
        device_name = torch.cuda.get_device_name(device)
        for name, makers_tflops in _PEAK_TFLOPS.items():
            if name in device_name:
                return makers_tflops * 1e12
    return None
