"""A run's optimizer. The loop sets its learning rate before each step, from `RunSpec.learning_rate`."""

from typing import Any

import torch

from raysft.training.spec import RunSpec


def make_optimizer(spec: RunSpec, model: Any) -> torch.optim.Optimizer:
    """Return AdamW over the trained parameters. Matrices decay, and norms and biases do not."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in trained if parameter.ndim >= 2]
    vectors = [parameter for parameter in trained if parameter.ndim < 2]
    groups: list[dict[str, Any]] = []
    if matrices:
        groups.append({"params": matrices, "weight_decay": spec.options.weight_decay})
    if vectors:
        groups.append({"params": vectors, "weight_decay": 0.0})
    # The CPU's fused kernel would silently update the wrong elements of a weight that is a slice of another.
    can_fuse = all(parameter.is_contiguous() for parameter in trained)
    return torch.optim.AdamW(groups, fused=can_fuse or None)  # None leaves the choice of kernel to torch
