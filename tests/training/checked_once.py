"""The check before training is a dozen passes, most of a short run. In a quick run a process makes each once."""

from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist

from raysft.loading import checking
from raysft.loading.forward import unwrapped
from raysft.loading.head import heads

_passed = {}
"""The head that was learned, by the kind of each check that found no fault."""


def _kind(model, collator, backends):
    """All that a check is about, but for the values of the weights and the lengths of the store."""
    inner = unwrapped(model)
    settings = inner.config.to_dict() | {"_name_or_path": None}
    weights = [(name, type(one), one.dtype, one.requires_grad) for name, one in model.named_parameters()]
    how = (inner.is_activation_checkpointing, torch.is_autocast_enabled("cpu"), dist.is_initialized())
    return repr((settings, weights, how, collator.trees, backends))


def _faultless(model, collator):
    faults = dict.fromkeys(("head_fault", "forward_fault", "backward_fault"), lambda *_: None)
    return SimpleNamespace(longest=collator.longest, **faults)


def choose_paths(model, collator, backends, tell, compiled):
    kind, told = _kind(model, collator, backends), []
    if kind in _passed and not compiled:
        heads[unwrapped(model)] = _passed[kind]
        with patch.object(checking, "Probe", _faultless):
            return checking.choose_paths(model, collator, backends, tell, compiled)
    chosen = checking.choose_paths(model, collator, backends, lambda text: (told.append(text), tell(text)), compiled)
    if not (told or compiled):
        _passed[kind] = heads.get(unwrapped(model))
    return chosen
