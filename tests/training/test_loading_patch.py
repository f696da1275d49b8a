"""raysft replaces one private method of transformers, so that no worker reads a whole model. These guard that."""

import inspect

import pytest
import torch
import transformers

from raysft.errors import RaysftError
from raysft.modeling.weights import pretrained
from raysft.modeling.weights.pretrained import PATCH_TESTED_ON, Pretrained


def test_the_installed_transformers_is_the_one_that_the_patch_was_tested_on():
    assert PATCH_TESTED_ON == "5.27" and transformers.__version__.startswith(f"{PATCH_TESTED_ON}."), (
        "See whether this transformers has a public way to make a model and leave its weights unread. If not, run "
        "test_families.py and test_large_models.py on it, and then name it here and in PATCH_TESTED_ON."
    )
    method = inspect.getattr_static(transformers.PreTrainedModel, "_load_pretrained_model")
    assert isinstance(method, staticmethod)
    assert list(inspect.signature(method).parameters)[:4] == ["model", "state_dict", "checkpoint_files", "load_config"]


def test_no_weight_is_read_under_the_patch_and_nothing_is_left_of_it(tiny_model):
    model = Pretrained(tiny_model).skeleton(torch.float32).model
    assert all(parameter.is_meta for parameter in model.parameters())
    assert "_load_pretrained_model" not in vars(type(model))


def test_a_transformers_that_goes_round_the_patch_is_named(tiny_model, monkeypatch):
    monkeypatch.setattr(pretrained, "_loading_by", lambda kind, load: torch.no_grad())
    with pytest.raises(RaysftError, match=r"in a way that raysft does not know.*transformers~=5\.27\.0"):
        Pretrained(tiny_model).skeleton(torch.float32)
