"""Compiling a model block by block. Blocks of one kind share their code, so a model costs what one block does."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from raysft.modeling.anatomy import text_blocks, unwrapped
from raysft.modeling.head import heads


def set_compiled(model: Any, compiled: bool) -> None:
    """Compile the blocks and the cross-entropy when they next run with gradients, or stop doing so."""
    inner = unwrapped(model)
    for block in text_blocks(inner):  # a vision tower has another shape in each batch
        vars(block).pop("forward", None)
        if compiled:  # `forward` and not the module, so that FSDP's hooks stay outside
            block.forward = partial(_forward, block)
            _leave_out_adapted_experts(block)
    if head := heads.get(inner):
        heads[inner] = replace(head, compiled=compiled)


def _leave_out_adapted_experts(block: Any) -> None:
    """In every pass, peft gives the experts that it adapts a new class. Each would be compiled anew."""
    for module in block.modules():
        if type(module).__name__ == "ParamWrapper":
            module.forward = torch.compiler.disable(partial(type(module).forward, module))


def _forward(block: Any, hidden: torch.Tensor, *args: Any, **options: Any) -> Any:
    forward = type(block).forward
    if not torch.is_grad_enabled():  # evaluation is too short to pay for a graph of its own
        return forward(block, hidden, *args, **options)
    # Under LoRA the first block's input needs no gradient, which would make it a graph of its own too.
    hidden = hidden if hidden.requires_grad else hidden.requires_grad_()
    if getattr(block, "gradient_checkpointing", False) and block.training:
        # Around the compiled code. Within it, any side effect of the model's would leave the whole block uncompiled.
        compiled = partial(_compiled(forward.__wrapped__), block, **options)
        return block._gradient_checkpointing_func(compiled, hidden, *args)
    return _compiled(forward)(block, hidden, *args, **options)


@cache
def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    # DDP would have a graph cut up to send gradients early. They already leave block by block.
    torch._dynamo.config.optimize_ddp = False
    return torch.compile(forward, dynamic=False)
