"""`raysft convert axolotl` uses this module to turn an Axolotl config into a recipe.

`foreign.py` says how a converter works. Here a slice is a part of a Hub split, written as in `train[:90%]`.
"""

import os
import re
from typing import Any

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

_AXOLOTL_DEFAULTS = {"lr_scheduler": "cosine", "sequence_len": 512}
_SLICE = re.compile(r"(?P<split>\w+)\[(?P<start>-?\d*)(?P<start_percent>%?):(?P<end>-?\d*)(?P<end_percent>%?)\]")
_LANGUAGE_MODEL_TARGETS = re.compile(
    r"(?:model\.)?language_model\.(?:model\.)?layers\.\[\\d\]\+\."
    r"\(mlp\|(?:cross_attn\|)?self_attn\)\.\((?P<projections>[a-z|]+)\)_proj"
)
"""This matches the pattern by which Axolotl's configs for images keep LoRA out of the vision tower."""
_DATA_FILE = re.compile(r"\.(jsonl?|parquet|csv|arrow|gz|zst)$")
_DATASETS_BUILDERS = ("json", "parquet", "csv", "arrow", "text")
"""As a `path`, each of these names a reader of the `datasets` library, and no data set on the Hub."""
_TYPE_FIELDS = ("instruction", "input", "output", "system", "prompt", "completion", "chosen", "rejected", "label")
"""A data set's `type` may be a block, which renames each of these with a key `field_NAME`."""
_DPO_LOSSES = {"sigmoid": "dpo", "sigmoid_norm": "dpo_norm", "ipo": "ipo"}


def from_axolotl(path: str) -> Converted:
    keys = with_defaults(read_recipe_file(path).keys, _AXOLOTL_DEFAULTS)
    if not isinstance(keys.get("datasets"), list):
        raise UsageError(f"{path} has no list of `datasets`, so it is not an Axolotl config for fine-tuning.")
    converted = Converted()
    recipe = converted.recipe
    recipe["model"] = keys.pop("base_model", None)
    recipe["sources"] = _convert_datasets(keys, converted, "datasets")
    recipe["eval"] = _convert_datasets(keys, converted, "test_datasets")
    _convert_preparation(keys, converted)

    is_packed = bool(keys.pop("sample_packing", None))
    convert_training(keys, converted, scheduler_key="lr_scheduler")
    convert_batch_size(keys, converted, micro_batch_key="micro_batch_size", is_packed=is_packed)
    recipe["train"]["epochs"] = keys.pop("num_epochs", None)
    _convert_loss(keys, converted)
    _convert_images(keys, converted)
    _convert_lora(keys, converted)
    fsdp_settings = [keys.pop(key, None) for key in ("fsdp", "fsdp_config", "fsdp_version")]
    if any(fsdp_settings):
        recipe["train"]["strategy"] = "fsdp"
    converted.check_leftovers(keys)
    return converted


def _convert_datasets(keys: dict[str, Any], converted: Converted, list_key: str) -> list[dict[str, Any]]:
    """Return the sources for one of the config's lists of data sets."""
    sources = []
    for index, dataset in enumerate(keys.pop(list_key, None) or ()):
        sources += _convert_dataset(dataset, converted, label=f"{list_key}[{index}]")
    return sources


def _convert_dataset(dataset: Any, converted: Converted, label: str) -> list[dict[str, Any]]:
    """Return one source for a data set, or one for each of its `data_files`. `label` names it in messages."""
    if not (isinstance(dataset, dict) and isinstance(dataset.get("path"), str)):
        raise UsageError(f"`{label}` has no `path`. Give each data set one.")
    keys = dict(dataset)
    source = pop_as(keys, path="path", config="name", revision="revision")

    split = keys.pop("split", None) or keys.pop("train_on_split", None)
    sliced = _SLICE.fullmatch(split or "")
    if sliced:
        split = sliced["split"]
        source["take"] = _slice_size(sliced)
        if source["take"] <= 0:
            converted.refuse(f"{label}.split", f"write `{sliced[0]}` with both ends, or in percent")
        converted.notes.append(f"{label}: records are picked by a hash, where `{sliced[0]}` takes a range of them.")

    source |= _convert_row_format(keys, converted, label)
    _convert_template(keys, converted)
    data_files = None
    if not isinstance(keys.get("data_files"), dict):  # a dict of them is left over, and so refused
        data_files = keys.pop("data_files", None)
    keys.pop("ds_type", None)  # a file's kind is detected
    converted.check_leftovers(keys, f"{label}.")

    if data_files:
        paths = _data_file_paths(source["path"], source["revision"], data_files)
        return [source | {"path": path, "config": None, "revision": None} for path in paths]
    is_file = files.is_url(source["path"]) or _DATA_FILE.search(source["path"])
    if not is_file and split != "train":
        source["split"] = split
    return [source]


def _slice_size(sliced: re.Match[str]) -> float:
    """Return a slice's share or count of rows, or 0 if that depends on the size of the split."""
    start = int(sliced["start"] or 0)
    end = int(sliced["end"] or 0)
    if sliced["start_percent"] or sliced["end_percent"]:
        if end <= 0:
            end += 100
        return (end - start % 100) / 100
    starts_from_front = start >= 0
    ends_from_front = end > 0
    if starts_from_front != ends_from_front:
        return 0
    return end - start


def _data_file_paths(dataset_path: str, revision: str | None, data_files: str | list[str]) -> list[str]:
    """Return where each of a data set's `data_files` is: on the Hub, in the data set's folder, or as it is written."""
    if isinstance(data_files, str):
        data_files = [data_files]
    hub_folder = ""
    is_on_hub = not (os.path.exists(dataset_path) or files.is_url(dataset_path) or dataset_path in _DATASETS_BUILDERS)
    if is_on_hub:
        at_revision = f"@{revision}" if revision else ""
        hub_folder = f"hf://datasets/{dataset_path}{at_revision}/"
    paths = []
    for file in data_files:
        path = hub_folder + file
        in_folder = os.path.join(dataset_path, path)
        paths.append(in_folder if os.path.isfile(in_folder) else path)
    return paths


def _convert_row_format(keys: dict[str, Any], converted: Converted, label: str) -> dict[str, Any]:
    """Pop a data set's keys that say how its rows are read, and return the source's keys for that."""
    source: dict[str, Any] = {}
    field_names = _pop_message_field_names(keys)
    dataset_type = keys.pop("type", None)
    if isinstance(dataset_type, dict):
        type_keys = dict(dataset_type)
        for name in _TYPE_FIELDS:
            field_names[type_keys.pop(f"field_{name}", None)] = name
        source["system"] = type_keys.pop("system_prompt", None)
        converted.check_leftovers(type_keys, f"{label}.type.")
    elif dataset_type == "completion":
        source["format"] = "text"
        field_names[keys.pop("field", None)] = "text"
    elif dataset_type and not dataset_type.startswith(("chat_template", "sharegpt")):
        converted.notes.append(
            f"{label}: its prompts go through the model's chat template, not through the text of Axolotl's "
            f"`{dataset_type}`."
        )

    # ShareGPT's keys need no renaming, unless the config gives them another meaning.
    for sharegpt_key in ("conversations", "from", "value"):
        name = field_names.pop(sharegpt_key, None)
        if name not in (None, "messages", "role", "content"):
            field_names[sharegpt_key] = name

    role_names = {}
    for role, data_roles in (keys.pop("roles", None) or {}).items():
        for data_role in data_roles:
            role_names[data_role] = role
    source["field_names"] = actual_renames(field_names)
    source["role_names"] = actual_renames(role_names)
    return source


def _pop_message_field_names(keys: dict[str, Any]) -> dict[Any, Any]:
    """Return a mapping from the data's keys to raysft's. What the config does not set lands under the key None."""
    field_names = {}
    field_names[keys.pop("field_messages", None)] = "messages"
    field_names[keys.pop("field_tools", None)] = "tools"
    for name, data_name in (keys.pop("message_property_mappings", None) or {}).items():
        field_names[data_name] = name
    field_names[keys.pop("message_field_role", None)] = "role"
    field_names[keys.pop("message_field_content", None)] = "content"
    field_names[keys.pop("field_chosen", None)] = "chosen"
    field_names[keys.pop("field_rejected", None)] = "rejected"
    field_names[keys.pop("message_field_training", None)] = "weight"
    return field_names


def _convert_preparation(keys: dict[str, Any], converted: Converted) -> None:
    """Carry over the keys that apply to all the data sets."""
    recipe = converted.recipe
    system = keys.pop("default_system_message", None)
    if system:
        for source in converted.all_sources():
            source["system"] = source.get("system") or system
    recipe |= pop_as(
        keys, max_length="sequence_len", seed="seed", add_tokens="tokens", template_variables="chat_template_kwargs"
    )
    recipe["out"] = keys.pop("dataset_prepared_path", None) or "store"
    convert_eval_fraction(keys, converted, "val_set_size")
    _hold_out_slices(converted)
    recipe["dedup"] = keys.pop("dataset_exact_deduplication", None) or None
    if keys.pop("train_on_inputs", None):
        recipe["train_on"] = "all"
    _convert_template(keys, converted)

    special_tokens = keys.pop("special_tokens", {})
    other_tokens = {key: token for key, token in special_tokens.items() if key != "pad_token"}
    converted.check_leftovers(other_tokens, "special_tokens.")


def _hold_out_slices(converted: Converted) -> None:
    """Turn `train[:90%]` beside a test set of `train[90%:]` into an `eval_fraction`, since `take` has no ranges."""
    recipe = converted.recipe
    sources = recipe["sources"]
    test_sources = recipe["eval"]
    train_splits = [_split_identity(source) for source in sources]
    test_splits = [_split_identity(source) for source in test_sources]
    if not any(split in test_splits for split in train_splits):
        return

    # One `eval_fraction` can stand for the slices only if every split is divided into the same two shares.
    takes = [(source.get("take"), test.get("take")) for source, test in zip(sources, test_sources, strict=False)]
    are_shares = all(isinstance(take, float) for pair in takes for take in pair)
    if train_splits != test_splits or not are_shares or len(set(takes)) > 1:
        converted.refuse(
            "test_datasets", "it has a part of a split that is trained. Hold a share out with `val_set_size`"
        )
        return
    train_share, test_share = takes[0]
    total_share = round(train_share + test_share, 6)
    recipe["eval"] = []
    recipe["eval_fraction"] = round(test_share / total_share, 6)
    for source in sources:
        source["take"] = total_share if total_share < 1 else None


def _split_identity(source: dict[str, Any]) -> list[Any]:
    return [source.get(key) for key in ("path", "config", "split", "revision")]


def _convert_template(keys: dict[str, Any], converted: Converted) -> None:
    """Carry over the `chat_template` of the config, or of one of its data sets."""
    name = keys.pop("chat_template", None)
    if name == "chatml":
        converted.recipe["chat_template"] = name
    elif name and not name.startswith("tokenizer_default"):
        converted.notes.append(
            f"The model's own chat template is used, not Axolotl's `{name}`. For another, set `chat_template` to a "
            "Jinja file or to a model that has it."
        )


def _convert_loss(keys: dict[str, Any], converted: Converted) -> None:
    is_reward_model = keys.pop("reward_model", None)
    loss = "reward" if is_reward_model else str(keys.pop("rl", "sft"))
    config_line = f"rl: {loss}"
    if loss == "reward" and keys.get("num_labels") == 1:
        del keys["num_labels"]

    if loss == "dpo":
        variant = keys.pop("dpo_loss_type", None)
        if variant:
            variant_name = "+".join(map(str, variant)) if isinstance(variant, list) else str(variant)
            loss = _DPO_LOSSES.get(variant_name, "")  # no objective has the loss "", so it is refused
            config_line = f"dpo_loss_type: {variant_name}"
    if loss == "dpo" and keys.pop("dpo_norm_loss", None):
        loss = "dpo_norm"

    loss_keys = {
        "beta": "rl_beta",
        "simpo_gamma": "simpo_gamma",
        "desirable_weight": "kto_desirable_weight",
        "undesirable_weight": "kto_undesirable_weight",
        "sft_weight": "rpo_alpha",
    }
    if loss == "simpo":
        keys.setdefault("cpo_alpha", 1.0)
        loss_keys["sft_weight"] = "cpo_alpha"
    trl_keys = dict(keys.pop("trl", {}))
    if "beta" in trl_keys:
        keys["rl_beta"] = trl_keys.pop("beta")
    convert_loss(keys, converted, loss, config_line=config_line, loss_keys=loss_keys)
    converted.check_leftovers(trl_keys, "trl.")


def _convert_images(keys: dict[str, Any], converted: Converted) -> None:
    """A config with a processor is for images, whose paths start from the working folder."""
    if not keys.pop("processor_type", None):
        return
    for source in converted.all_sources():
        source["image_root"] = "."
    spares_tower = keys.get("adapter") and _LANGUAGE_MODEL_TARGETS.fullmatch(str(keys.get("lora_target_modules")))
    converted.recipe["train"]["vision"] = "none" if spares_tower else "all"


def _convert_lora(keys: dict[str, Any], converted: Converted) -> None:
    refuse_adapter(keys, converted, "lora_model_dir")
    # Without an adapter these keys do nothing, so they are popped in any case.
    lora = pop_as(keys, lora_rank="lora_r", lora_alpha="lora_alpha", lora_dropout="lora_dropout")
    targets = keys.pop("lora_target_modules", None)
    targets_all_linear = keys.pop("lora_target_linear", None)
    if keys.get("adapter") not in ("lora", "qlora"):
        return
    adapter = keys.pop("adapter")
    keys["load_in_4bit"] = adapter == "qlora" or keys.get("load_in_4bit")  # it is left over, and gives a note
    if not lora["lora_rank"]:
        converted.refuse("adapter", "it needs `lora_r`")
    if not targets_all_linear:
        lora["lora_targets"] = _lora_targets(targets, converted)
    converted.recipe["train"] |= lora


def _lora_targets(targets: Any, converted: Converted) -> list[str] | None:
    """Return `lora_target_modules` as a list of names, or None for all linear layers."""
    if isinstance(targets, list):
        return targets
    if not isinstance(targets, str) or targets == "all-linear":
        return None
    known_pattern = _LANGUAGE_MODEL_TARGETS.fullmatch(targets)
    if known_pattern:
        return [f"{name}_proj" for name in known_pattern["projections"].split("|")]
    converted.refuse("lora_target_modules", "it is a pattern. Write it as a list of names")
    return None
