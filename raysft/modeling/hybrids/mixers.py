"""Mixers: the layers of a hybrid model that go along the row. Each is run so that a token follows its ancestors."""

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
from raysft.loading.slices import Slicing, whole
from raysft.modeling.hybrids.forest import Forest
from raysft.modeling.hybrids.states import STAND_INS
from raysft.modeling.sliced import all_tokens

Mixing = Literal["states", "paths"]
"""`states` hands the state on. `paths`, its slow twin, runs every path from a root to a leaf."""
mixings: WeakKeyDictionary[torch.nn.Module, Mixing] = WeakKeyDictionary()
"""By transformers model, what has passed the check before training."""
_found: WeakKeyDictionary[torch.nn.Module, list[torch.nn.Module]] = WeakKeyDictionary()


class Route:
    """What a forward pass hands down to the mixers, as its keyword argument `route`.

    It is no dataclass, since FSDP copies those to cast their tensors, and `taken` must reach the caller.
    """

    def __init__(self, forest: Forest, mixing: Mixing, slicing: Slicing | None) -> None:
        self.forest = forest
        self.mixing = mixing
        self.slicing = slicing
        self.taken = False
        """Whether it has reached any. Some families' layers pass no keyword arguments on."""


def mixers(inner: Any) -> list[torch.nn.Module]:
    """Every known kind of mixer has a convolution of its own."""
    if inner not in _found:
        modules = inner.get_decoder().modules()
        _found[inner] = [one for one in modules if any(isinstance(own, torch.nn.Conv1d) for own in one.children())]
    return _found[inner]


def route_of(inner: Any, batch: Batch) -> Route | None:
    """None for a model that has no mixers, and for a batch with a row for each sample."""
    if "attention_mask" in batch or not mixers(inner):
        return None
    for mixer in mixers(inner):
        mixer.forward = partial(_forward, mixer)
    depth = whole(batch)["position_ids"].flatten().cpu().numpy()
    return Route(Forest(depth), mixings.get(inner, "paths"), batch.get("slicing"))


@torch.compiler.disable
def _forward(mixer: Any, hidden_states: Tensor, *given: Any, route: Route | None = None, **options: Any) -> Tensor:
    if route is None:
        return type(mixer).forward(mixer, hidden_states, *given, **options)
    route.taken = True
    if route.slicing is None or not torch.is_grad_enabled():
        return _mixed(mixer, hidden_states, route)
    # Ranks that share a pack each run all of it here. So they keep only their slice, and run it again going back.
    return checkpoint(_mixed, mixer, hidden_states, route, use_reentrant=False)


def _mixed(mixer: Any, hidden: Tensor, route: Route) -> Tensor:
    own, rows = partial(type(mixer).forward, mixer), all_tokens(hidden, route.slicing)
    tokens = rows.flatten(0, 1)
    if route.mixing == "states":
        with _standing_in(sys.modules[type(mixer).__module__], route.forest):
            made = own(tokens[None])
    else:
        paths, places = (torch.from_numpy(one).to(tokens.device) for one in route.forest.paths)
        made = own(tokens[paths]).flatten(0, 1)[places]
    made = made.reshape(*rows.shape[:2], -1)
    return made if route.slicing is None else made[:, route.slicing.rank :: route.slicing.size]


@contextmanager
def _standing_in(family: Any, forest: Forest) -> Iterator[None]:
    with ExitStack() as stack:
        for name in STAND_INS.keys() & vars(family).keys():
            own = getattr(family, name)
            stack.callback(setattr, family, name, own)
            setattr(family, name, partial(STAND_INS[name], own, forest))
        yield
