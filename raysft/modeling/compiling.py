"""A model is compiled block by block. Blocks of one kind share their code, so compiling costs what one block does."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from raysft.modeling.anatomy import text_blocks, unwrapped
from raysft.modeling.head import heads


def set_compiled(model: Any, compiled: bool) -> None:
    """Have the blocks and the cross-entropy compiled when they next run with gradients, or undo that."""
    inner = unwrapped(model)
    for block in text_blocks(inner):  # a vision tower is left out, since its input has another shape in each batch
        vars(block).pop("forward", None)
        if compiled:
            # This compiles `forward` and not the module, so that FSDP's hooks stay outside the compiled code.
            block.forward = partial(_compiled_forward, block)
            _leave_out_adapted_experts(block)
    head = heads.get(inner)
    if head is not None:
        heads[inner] = replace(head, compiled=compiled)


def _leave_out_adapted_experts(block: Any) -> None:
    """In every pass, peft gives the experts that it adapts a new class. Each such class would be compiled anew."""
    for module in block.modules():
        if type(module).__name__ == "ParamWrapper":
            module.forward = torch.compiler.disable(partial(type(module).forward, module))


def _compiled_forward(block: Any, hidden: torch.Tensor, *args: Any, **options: Any) -> Any:
    forward = type(block).forward
    if not torch.is_grad_enabled():  # evaluation is too short to pay for a graph of its own
        return forward(block, hidden, *args, **options)
    if not hidden.requires_grad:
        # Under LoRA the first block's input needs no gradient, which would give that block a graph of its own too.
        hidden.requires_grad_()
    if getattr(block, "gradient_checkpointing", False) and block.training:
        # The checkpoint goes around the compiled code. Within it, any side effect of the model's would leave the whole
        # block uncompiled.
        compiled = partial(_compile(forward.__wrapped__), block, **options)
        return block._gradient_checkpointing_func(compiled, hidden, *args)
    return _compile(forward)(block, hidden, *args, **options)


@cache
def _compile(forward: Callable[..., Any]) -> Callable[..., Any]:
    # DDP would have a graph cut up, to send gradients early. They already leave block by block.
    torch._dynamo.config.optimize_ddp = False
    return torch.compile(forward, dynamic=False)
