"""A mixer is a layer of a hybrid model that works along the row, such as Mamba, a gated delta net or a convolution.

Left alone, it would carry its state from one packed sample into the next. This file replaces each mixer's `forward`, so
that a token follows only its own ancestors. `forward.py` passes a `Route` through the model to say what those are.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raysft.loading.collate import Batch
from raysft.loading.slices import Slicing, unsliced
from raysft.modeling.hybrids.forest import Forest
from raysft.modeling.hybrids.states import REPLACEMENTS
from raysft.modeling.sliced import all_tokens

Mixing = Literal["states", "paths"]
"""`states` hands the state on at each branch point. `paths`, its slow twin, runs every path from a root to a leaf."""

mixings: WeakKeyDictionary[torch.nn.Module, Mixing] = WeakKeyDictionary()
"""For each transformers model, the mixing that has passed the check before training."""
_mixers_cache: WeakKeyDictionary[torch.nn.Module, list[torch.nn.Module]] = WeakKeyDictionary()


class Route:
    """A forward pass hands this down to the mixers, as its keyword argument `route`.

    It is no dataclass, since FSDP copies those to cast their tensors, and `taken` must reach the caller.
    """

    def __init__(self, forest: Forest, mixing: Mixing, slicing: Slicing | None) -> None:
        self.forest = forest
        self.mixing = mixing
        self.slicing = slicing
        self.taken = False
        """Whether it has reached any mixer. The blocks of some families pass no keyword arguments on."""


def mixers(inner: Any) -> list[torch.nn.Module]:
    """Return a model's mixers. Every known kind has a convolution as a direct child."""
    if inner not in _mixers_cache:
        _mixers_cache[inner] = [module for module in inner.get_decoder().modules() if _has_convolution(module)]
    return _mixers_cache[inner]


def _has_convolution(module: torch.nn.Module) -> bool:
    return any(isinstance(child, torch.nn.Conv1d) for child in module.children())


def route_of(inner: Any, batch: Batch) -> Route | None:
    """Return the route of a batch, and make the model's mixers follow routes.

    Return None for a model that has no mixers, and for a padded batch, which has a row for each sample.
    """
    if "attention_mask" in batch or not mixers(inner):
        return None
    for mixer in mixers(inner):
        mixer.forward = partial(_routed_forward, mixer)
    depth = unsliced(batch)["position_ids"].flatten().cpu().numpy()
    return Route(Forest(depth), mixings.get(inner, "paths"), batch.get("slicing"))


@torch.compiler.disable
def _routed_forward(
    mixer: Any, hidden_states: Tensor, *args: Any, route: Route | None = None, **options: Any
) -> Tensor:
    if route is None:
        return type(mixer).forward(mixer, hidden_states, *args, **options)
    route.taken = True
    if route.slicing is None or not torch.is_grad_enabled():
        return _mix(mixer, hidden_states, route)
    # Ranks that share a pack each run all of it here. So they keep only their slice, and run it again going back.
    return checkpoint(_mix, mixer, hidden_states, route, use_reentrant=False)


def _mix(mixer: Any, hidden: Tensor, route: Route) -> Tensor:
    """Run a mixer along a route. Its input and its output have the shape (rows, this slice's tokens, features)."""
    stock_forward = type(mixer).forward
    rows = all_tokens(hidden, route.slicing)
    tokens = rows.flatten(0, 1)  # (tokens of all rows, features)
    if route.mixing == "states":
        with _replaced_functions(sys.modules[type(mixer).__module__], route.forest):
            output = stock_forward(mixer, tokens[None])
    else:
        # A copy waits for the device, so both are made before the mixer's work is queued.
        paths, places = (torch.from_numpy(indices).to(tokens.device) for indices in route.forest.paths)
        by_path = stock_forward(mixer, tokens[paths])  # (leaves, longest, features)
        output = by_path.flatten(0, 1)[places]
    output = output.reshape(*rows.shape[:2], -1)
    if route.slicing is None:
        return output
    return output[:, route.slicing.rank :: route.slicing.size]


@contextmanager
def _replaced_functions(family_module: Any, forest: Forest) -> Iterator[None]:
    """In this context, the convolution and the scan in a family's Python module are those of `states.py`."""
    with ExitStack() as stack:
        for name in REPLACEMENTS.keys() & vars(family_module).keys():
            original = getattr(family_module, name)
            stack.callback(setattr, family_module, name, original)
            setattr(family_module, name, partial(REPLACEMENTS[name], original, forest))
        yield
