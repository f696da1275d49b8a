"""`raysft convert llama-factory` uses this module to turn a LLaMA-Factory config into a recipe.

Such a config only names its data sets. The file `dataset_info.json` in its `dataset_dir` describes them. `foreign.py`
says how a converter works.
"""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from raysft import files
from raysft.errors import UsageError
from raysft.interop.foreign import (
    Converted,
    actual_renames,
    convert_batch_size,
    convert_eval_fraction,
    convert_loss,
    convert_training,
    pop_as,
    refuse_adapter,
    with_defaults,
)
from raysft.recipe.document import read_recipe_file

_LLAMA_FACTORY_DEFAULTS = {
    "cutoff_len": 2048,
    "finetuning_type": "lora",
    "learning_rate": 5e-5,
    "lr_scheduler_type": "linear",
    "num_train_epochs": 3,
    "per_device_train_batch_size": 8,
    "warmup_ratio": 0,
}
_DEFAULT_LORA_RANK = 8
_DEFAULT_MAX_PIXELS = 768 * 768

# These map LLaMA-Factory's names to raysft's.
_RENAMED_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output"}
_ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "observation_tag": "tool",
    "function_tag": "function_call",
    "system_tag": "system",
}
_LOSSES = {"pt": "sft", "rm": "reward", "sigmoid": "dpo"}

_SAME_COLUMNS = ("history", "messages", "system", "tools", "chosen", "rejected", "kto_tag", "images")
"""raysft knows these columns by the same names."""
_LOSS_KEYS = {
    "beta": "pref_beta",
    "sft_weight": "pref_ftx",
    "reference": "ref_model",
    "simpo_gamma": "simpo_gamma",
    "desirable_weight": "kto_chosen_weight",
    "undesirable_weight": "kto_rejected_weight",
}


@dataclass(frozen=True)
class _DatasetSettings:
    """What the config says about all its data sets."""

    folder: str
    descriptions: dict[str, Any]
    """The content of `dataset_info.json`."""
    stage: str
    max_samples: Any


class _Dataset(NamedTuple):
    source: dict[str, Any]
    has_images: bool


def from_llama_factory(path: str) -> Converted:
    keys = with_defaults(read_recipe_file(path).keys, _LLAMA_FACTORY_DEFAULTS)
    if not keys.get("dataset"):
        raise UsageError(f"{path} has no `dataset`, so it is not a LLaMA-Factory config for training.")
    folder = keys.pop("dataset_dir", None) or "data"
    stage = keys.pop("stage", None) or "sft"
    settings = _DatasetSettings(folder, _read_dataset_info(folder), stage, keys.pop("max_samples", None))

    converted = Converted()
    recipe = converted.recipe
    train_sets = [_convert_dataset(name, settings, converted) for name in _as_list(keys.pop("dataset"))]
    eval_sets = [_convert_dataset(name, settings, converted) for name in _as_list(keys.pop("eval_dataset", None))]
    recipe["model"] = keys.pop("model_name_or_path", None)
    recipe["sources"] = [dataset.source for dataset in train_sets]
    recipe["eval"] = [dataset.source for dataset in eval_sets]
    if settings.max_samples:
        converted.notes.append("`take` picks records by a hash, where `max_samples` takes the first ones.")
    _convert_mix(keys, recipe["sources"])
    _convert_preparation(keys, converted)

    packing = keys.pop("packing", stage == "pt")
    neat_packing = keys.pop("neat_packing", None)
    is_packed = bool(packing or neat_packing)
    convert_training(keys, converted, scheduler_key="lr_scheduler_type")
    convert_batch_size(keys, converted, micro_batch_key="per_device_train_batch_size", is_packed=is_packed)
    recipe["train"]["epochs"] = keys.pop("num_train_epochs")
    _convert_loss(keys, converted, stage)
    _convert_lora(keys, converted)
    image_sources = [dataset.source for dataset in train_sets + eval_sets if dataset.has_images]
    _convert_images(keys, converted, image_sources, folder)
    converted.check_leftovers(keys)
    return converted


def _as_list(value: Any) -> list[Any]:
    """A config mostly writes a list as one string with commas."""
    if isinstance(value, list):
        return value
    parts = [part.strip() for part in str(value or "").split(",")]
    return [part for part in parts if part]


def _read_dataset_info(folder: str) -> dict[str, Any]:
    file = os.path.join(folder, "dataset_info.json")
    try:
        return dict(orjson.loads(files.read_bytes(files.locate(file))))
    except FileNotFoundError:
        raise UsageError(
            f"{file} does not exist. Run this where you run LLaMA-Factory, or set `dataset_dir`."
        ) from None
    except (ValueError, TypeError) as error:
        raise UsageError(f"{file} is not a JSON object ({error}). Mend it.") from None


def _convert_dataset(name: str, settings: _DatasetSettings, converted: Converted) -> _Dataset:
    """Make a source of the description that `dataset_info.json` has under this name."""
    keys = dict(settings.descriptions.get(name) or {})
    source = {"name": name, **_pop_location(keys, name, settings.folder)}
    limits = [limit for limit in (keys.pop("num_samples", None), settings.max_samples) if limit]
    source["take"] = min(limits, default=None)

    columns = dict(keys.pop("columns", None) or {})
    tags = dict(keys.pop("tags", None) or {})
    has_images = bool(columns.get("images"))
    if settings.stage == "pt":
        source["format"] = "text"
        field_names = {columns.pop("prompt", "instruction"): "text"}
    else:
        field_names = _pop_field_names(columns, tags)
    role_names = {tags.pop(tag, None): role for tag, role in _ROLE_TAGS.items()}
    source["field_names"] = actual_renames(field_names)
    source["role_names"] = actual_renames(role_names)

    # raysft detects what these two say.
    keys.pop("formatting", None)
    keys.pop("ranking", None)
    converted.check_leftovers(keys, f"{name}.")
    converted.check_leftovers(columns, f"{name}.columns.")
    converted.check_leftovers(tags, f"{name}.tags.")
    return _Dataset(source, has_images)


def _pop_location(keys: dict[str, Any], name: str, folder: str) -> dict[str, Any]:
    """Return the source's keys that say where a data set is. The Hub comes before its mirrors and a local file."""
    repository = keys.pop("hf_hub_url", None)
    if not repository:
        if "file_name" not in keys:
            raise UsageError(f"{folder}/dataset_info.json gives no `file_name` or `hf_hub_url` for {name}. Add one.")
        return {"path": os.path.join(folder, keys.pop("file_name"))}
    for other_copy in ("ms_hub_url", "om_hub_url", "file_name"):
        keys.pop(other_copy, None)
    subfolder = keys.pop("folder", None)
    if subfolder:
        return {"path": f"hf://datasets/{repository}/{subfolder}"}
    return {"path": repository, **pop_as(keys, config="subset", split="split")}


def _pop_field_names(columns: dict[str, Any], tags: dict[str, Any]) -> dict[Any, str]:
    """Return a mapping from the data's keys to raysft's. What the description does not set lands under the key None."""
    field_names = {columns.pop(column, None): name for column, name in _RENAMED_COLUMNS.items()}
    for column in _SAME_COLUMNS:
        field_names[columns.pop(column, None)] = column
    field_names[tags.pop("role_tag", None)] = "role"
    field_names[tags.pop("content_tag", None)] = "content"
    return field_names


def _convert_mix(keys: dict[str, Any], sources: list[dict[str, Any]]) -> None:
    """Give the sources weights if the config interleaves them."""
    shares = _as_list(keys.pop("interleave_probs", None)) or [1] * len(sources)
    if keys.pop("mix_strategy", "concat") == "concat":
        return
    for source, share in zip(sources, shares, strict=False):
        source["weight"] = float(share)


def _convert_preparation(keys: dict[str, Any], converted: Converted) -> None:
    """Carry over the keys that apply to all the data sets."""
    recipe = converted.recipe
    recipe |= pop_as(keys, max_length="cutoff_len", seed="seed")
    recipe["out"] = keys.pop("tokenized_path", None) or "store"
    convert_eval_fraction(keys, converted, "val_size")

    train_on_prompt = keys.pop("train_on_prompt", None)
    mask_history = keys.pop("mask_history", None)
    if train_on_prompt:
        recipe["train_on"] = "all"
    elif mask_history:
        recipe["train_on"] = "last"
    recipe["template_variables"] = {"enable_thinking": keys.pop("enable_thinking", None)}

    system = keys.pop("default_system", None)
    if system:
        for source in converted.all_sources():
            source["system"] = system

    template = keys.pop("template", None)
    if template == "chatml":
        recipe["chat_template"] = template
    elif template:
        converted.notes.append(f"The model's own chat template is used, not LLaMA-Factory's `{template}`.")


def _convert_loss(keys: dict[str, Any], converted: Converted, stage: str) -> None:
    """The stage names the loss, except for `dpo`, under which `pref_loss` does."""
    if stage == "dpo":
        loss_name = keys.pop("pref_loss", None) or "sigmoid"
        config_line = f"pref_loss: {loss_name}"
    else:
        loss_name = stage
        config_line = f"stage: {stage}"
    convert_loss(keys, converted, _LOSSES.get(loss_name, loss_name), config_line=config_line, loss_keys=_LOSS_KEYS)


def _convert_lora(keys: dict[str, Any], converted: Converted) -> None:
    refuse_adapter(keys, converted, "adapter_name_or_path")
    # In a full fine-tuning these keys do nothing, so they are popped in any case.
    lora = {
        "lora_rank": keys.pop("lora_rank", _DEFAULT_LORA_RANK),
        "lora_alpha": keys.pop("lora_alpha", None),
        "lora_dropout": keys.pop("lora_dropout", None),
        "lora_targets": [name for name in _as_list(keys.pop("lora_target", None)) if name != "all"],
    }
    finetuning_type = keys.pop("finetuning_type")
    if finetuning_type == "lora":
        converted.recipe["train"] |= lora
    elif finetuning_type != "full":
        converted.refuse(f"finetuning_type: {finetuning_type}", "raysft trains the whole model, or LoRA")


def _convert_images(
    keys: dict[str, Any], converted: Converted, image_sources: list[dict[str, Any]], dataset_folder: str
) -> None:
    """Carry over the keys for images. They have no bearing if no data set has a column of images."""
    image_root = keys.pop("media_dir", None) or dataset_folder
    max_pixels = keys.pop("image_max_pixels", None) or _DEFAULT_MAX_PIXELS
    tower_learns = not keys.pop("freeze_vision_tower", True)
    projector_learns = not keys.pop("freeze_multi_modal_projector", True)
    if not image_sources:
        return
    for source in image_sources:
        source["image_root"] = image_root
    converted.recipe["images"] = {"max_pixels": max_pixels}

    train = converted.recipe["train"]
    if tower_learns and projector_learns:
        train["vision"] = "all"
    elif projector_learns:
        train["vision"] = "projector"
    elif tower_learns:
        converted.refuse("freeze_multi_modal_projector", "where the vision tower learns, the projector does too")
    else:
        train["vision"] = "none"
