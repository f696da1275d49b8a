"""raysft_loss.json, which records in a saved model the loss and the reference that it was trained with.

`raysft evaluate` takes its defaults from that file.
"""

from typing import Any

import orjson

from raysft.errors import RaysftError, UsageError
from raysft.modeling.weights.compatibility import starting_model
from raysft.modeling.weights.pretrained import Pretrained
from raysft.objectives import OBJECTIVES
from raysft.recipe.training import LossOptions, TrainOptions
from raysft.store.reader import Store

_LOSS_FILE = "raysft_loss.json"


def loss_file(state: dict[str, Any]) -> dict[str, bytes]:
    """Return the file, by its name, for the model of a run with this checkpoint state. There is none for `sft`."""
    settings = {key: setting for key, setting in state["model"].items() if key in LossOptions.model_fields}
    if not settings:
        return {}
    contents = {"settings": settings, "reference": state.get("reference")}
    return {_LOSS_FILE: orjson.dumps(contents, option=orjson.OPT_INDENT_2 | orjson.OPT_SORT_KEYS)}


def _read_loss_file(model: Pretrained) -> dict[str, Any]:
    path = model.folder(_LOSS_FILE) / _LOSS_FILE
    if not path.exists():
        return {}
    try:
        return dict(orjson.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise RaysftError(f"{path} is damaged. Delete it, and give --loss, --beta and --reference.") from None


def with_trained_loss(options: TrainOptions, store: Store, model: Pretrained) -> TrainOptions:
    """Return the options, with the settings of the model's own loss in place of those that were not given.

    They stay as they are if that loss does not fit the store, or if they name another.
    """
    recorded = _read_loss_file(model)
    settings = recorded.get("settings", {})
    trained_loss = settings.get("loss")
    if trained_loss not in OBJECTIVES[store.objective].losses or options.loss not in (None, trained_loss):
        return options
    if trained_loss == "distill":
        settings["teacher"] = recorded["reference"]["model"]
    explicit_options = options.model_dump(exclude_unset=True, exclude_none=True)
    return TrainOptions(**settings | explicit_options)


def evaluation_reference(options: TrainOptions, store: Store, model: Pretrained) -> Pretrained:
    """Return the reference or the teacher that the options name, or else the one that the model was trained against.

    The store's own model is its own reference.
    """
    recorded = _read_loss_file(model).get("reference") or {}
    if options.reference:
        return starting_model(store, options.reference)
    if options.teacher and options.teacher != recorded.get("model"):
        return starting_model(store, options.teacher)
    if recorded:
        reference = Pretrained.find(recorded["model"], recorded["revision"])
        if not reference.is_known_as(recorded["weights"], reference.weights_name()):
            raise RaysftError(
                f"{model.name} was trained against {reference.name}, whose weights have changed since. "
                "Restore them, or name a reference with --reference."
            )
        return reference
    if model.name != starting_model(store, None).name:
        raise UsageError(
            f"{model.name} does not record which model it was trained against, and this loss compares the two. "
            f"Name that one with --reference: if it is the store's, --reference {store.model}."
        )
    return model
