"""What follows from a run's choice between bfloat16 and float32."""

import torch


def precision_name(bf16: bool) -> str:
    return "bf16" if bf16 else "fp32"


def compute_dtype(bf16: bool) -> torch.dtype:
    return torch.bfloat16 if bf16 else torch.float32


def autocast(device: torch.device, bf16: bool) -> torch.autocast:
    """Return the context in which every forward pass runs. It does nothing in float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=bf16)
