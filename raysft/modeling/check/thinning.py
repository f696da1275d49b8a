"""A thinned model runs only the first block of each kind, and its other blocks pass their input on.

The check before training tests a model's code and not its depth, so this makes it cost less than one real pass.
Two blocks are of one kind if they run the same code on the same shapes.
"""

import re
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

from raysft.modeling.anatomy import text_blocks, unwrapped

_IGNORED_ATTRIBUTE = re.compile(r"idx|index|layer_(id|num)|^_compiled_call_impl$")
"""These attributes only say where a block stands, or are set by `thinned` itself."""


@contextmanager
def thinned(model: Any, every_block: bool = False) -> Iterator[None]:
    """Thin the model in this context. With `every_block`, nothing is skipped, and only FSDP is put to rest.

    A tower runs whole, since a model may take its features from any of its blocks.
    Under FSDP all ranks enter and leave together. In between, passes send nothing and FSDP keeps no account of them,
    so one may fail at any point, on any rank, and leave nothing behind. Take gradients with `torch.autograd.grad`.
    """
    sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
    skipped = {} if every_block else _modules_to_skip(unwrapped(model), sharded)
    idle = {module for block in skipped for module in block.modules()}

    # A block may return a tuple. One that is skipped then repeats the further items of the first of its kind.
    further_outputs: dict[Any, tuple[Any, ...] | None] = {}

    def remember_outputs(block: Any, inputs: Any, output: Any) -> None:
        further_outputs[block] = output[1:] if isinstance(output, tuple) else None

    def pass_input_on(first_of_kind: Any, *args: Any, **options: Any) -> Any:
        hidden = args[0] if args else options["hidden_states"]
        further = further_outputs[first_of_kind]
        if further is None:
            return hidden
        return (hidden, *further)

    with ExitStack() as stack:
        for first_of_kind in set(skipped.values()):
            stack.enter_context(first_of_kind.register_forward_hook(remember_outputs))
        for block, first_of_kind in skipped.items():
            stack.callback(setattr, block, "_compiled_call_impl", block._compiled_call_impl)
            # torch calls this attribute in place of the module and of all its hooks.
            block._compiled_call_impl = partial(pass_input_on, first_of_kind)
        for module in sharded:
            if module not in idle:
                stack.enter_context(_gathered(module))
        yield


def _modules_to_skip(inner: Any, sharded: list[Any]) -> dict[Any, Any]:
    """Return each module that is to be skipped, with the first block of its kind."""
    layer_types = getattr(inner.config.get_text_config(), "layer_types", None) or ()
    first_by_kind: dict[Hashable, Any] = {}
    skipped = {}
    for block in text_blocks(inner):
        first_of_kind = first_by_kind.setdefault(_kind_of(block, layer_types), block)
        if first_of_kind is not block:
            skipped[block] = first_of_kind
    # An FSDP wrapper around one skipped block is skipped too, or it would gather that block's weights.
    for wrapper in sharded:
        wrapped = [module for module in wrapper.modules() if module in skipped or module in first_by_kind.values()]
        if len(wrapped) == 1 and wrapped[0] in skipped:
            skipped[wrapper] = skipped[wrapped[0]]
    return skipped


def _kind_of(block: Any, layer_types: Any) -> Hashable:
    """Return a key that is equal for two blocks of one kind: their modules' classes, simple settings and weights."""
    facts: list[Any] = []
    for name, module in block.named_modules():
        settings = {key: setting for key, setting in vars(module).items() if isinstance(setting, int | str | None)}
        layer_index = settings.get("layer_idx")
        layer_type = layer_types[layer_index] if layer_index in range(len(layer_types)) else None
        facts.append((name, type(module), layer_type))
        facts += [(key, setting) for key, setting in settings.items() if not _IGNORED_ATTRIBUTE.search(key)]
        facts += [(weight.shape, weight.dtype, weight.requires_grad) for weight in module.parameters(recurse=False)]
    return tuple(facts)


@contextmanager
def _gathered(module: Any) -> Iterator[None]:
    """Give a module its whole weights, and make FSDP's hooks as idle as they are while activations are recomputed."""
    state = module._get_fsdp_state()
    module.unshard()
    previous = state._training_state
    state._training_state = TrainingState.PRE_BACKWARD
    try:
        yield
    finally:
        state._training_state = previous
        module.reshard()
