"""The converters of other trainers' configs, `axolotl.py` and `llama_factory.py`, share this module.

A converter holds the config in a dict called `keys`, and pops each key that it carries over into the recipe. A key that
is left over is either harmless, which means that it has no bearing on what is learnt, or it fails the conversion. So a
recipe never silently differs from its config. A recipe's key that is set to None is left out when it is printed.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from raysft.console import say
from raysft.errors import UsageError
from raysft.formats.load_recipe import load_recipe
from raysft.objectives import OBJECTIVES

_HARMLESS = re.compile(
    r"""
    # Logs, checkpoints and evaluations
    (wandb|mlflow|comet|swanlab|hub|ddp|dataloader|logging|preprocessing|loss_watchdog)_.* | report_to | run_name
    | use_(wandb|mlflow|tensorboard) | plot_loss | debug | strict | (eval|save|evaluation)_strategy | do_eval
    | (evals|saves)_per_epoch | save_(steps|total_limit|only_model|safetensors|first_step) | auto_resume_.*
    | eval_(steps|batch_size|table_size|max_new_tokens) | per_device_eval_batch_size | overwrite_(cache|output_dir)
    # Speed, precision and loading
    | bf16 | fp16 | tf32 | pure_bf16 | bfloat16 | float16 | (flash|sdp|xformers|flex|eager)_attention | flash_attn.*
    | attn_implementation | torch_compile | (enable_)?liger_.* | cut_cross_entropy | lora_(mlp|qkv|o)_kernel | deepspeed
    | gradient_checkpointing_kwargs | pad_to_sequence_len | eval_sample_packing | neat_packing | local_rank | cache_dir
    | dataset_(processes|num_proc) | remove_unused_columns | trust_remote_code | use_fast_tokenizer | hf_use_auth_token
    | skip_prepare_dataset | video_(max_pixels|min_pixels|fps|maxlen)
    | model_type | tokenizer_type | is_\w+_derived_model
    """,
    re.VERBOSE,
)
_SAME_AS_RAYSFT: dict[str, tuple[Any, ...]] = {
    "adam_beta1": (0.9,),
    "adam_beta2": (0.999,),
    "adam_epsilon": (1e-8,),
    "optim": ("adamw_torch", "adamw_torch_fused"),
    "optimizer": ("adamw_torch", "adamw_torch_fused"),
    "train_on_eos": ("turn",),
    "roles_to_train": (["assistant"], ["gpt"]),
    "do_train": (True,),
}
"""These values of these keys ask for what raysft does anyway."""
_FALSE_IS_A_CHOICE = re.compile(r"shuffle.*|do_train|double_quantization|train_on_eos|adam_.*")
"""These keys are on by default, so false or 0 changes the run. Any other key with such a value asks for nothing."""
_QUANTIZATION_KEYS = ("load_in_4bit", "load_in_8bit", "quantization_bit", "quantization_method", "double_quantization")
_ADAMW_VARIANT = re.compile(r"(paged_)?adamw_(bnb_)?(8|32)bit")

# These map transformers' names to the recipe's.
_DECAYS = {"cosine": "cosine", "linear": "linear", "constant": "none", "constant_with_warmup": "none"}
_STEP_COUNTS = {
    "max_steps": "steps",
    "eval_steps": "eval_every",
    "save_steps": "checkpoint_every",
    "logging_steps": "log_every",
}


@dataclass
class Converted:
    """The recipe that a config becomes, and what the user must be told about it."""

    recipe: dict[str, Any] = field(default_factory=dict)
    harmless: list[str] = field(default_factory=list)
    """The config's keys that have no bearing on what is learnt."""
    refused: list[str] = field(default_factory=list)
    """A line for each key that would make the recipe another experiment."""
    notes: list[str] = field(default_factory=list)
    """Smaller differences, which do not fail the conversion."""

    def all_sources(self) -> list[dict[str, Any]]:
        return [*self.recipe["sources"], *self.recipe["eval"]]

    def refuse(self, key: str, why: str = "raysft has no such setting") -> None:
        self.refused.append(f"`{key}`: {why}.")

    def check_leftovers(self, keys: Mapping[str, Any], prefix: str = "") -> None:
        """Sort the keys that were not carried over. `prefix` says where in the config they stand."""
        for key, value in keys.items():
            if _changes_nothing(key, value):
                continue
            if _HARMLESS.fullmatch(str(key)):
                self.harmless.append(f"{prefix}{key}")
            elif key in _QUANTIZATION_KEYS:
                self.notes.append("The weights are not quantized, which takes more memory.")
            elif key in ("optim", "optimizer") and _ADAMW_VARIANT.fullmatch(str(value)):
                self.notes.append(f"AdamW keeps its state in float32 on the device, unlike `{value}`.")
            else:
                self.refuse(f"{prefix}{key}")

    def show(self) -> None:
        """Print the recipe to stdout, and the notes to stderr. Raise UsageError if any key was refused."""
        if self.refused:
            lines = "".join(f"\n  {line}" for line in dict.fromkeys(self.refused))
            raise UsageError(
                f"the recipe would not be the same experiment:{lines}\n"
                "To train without one of these, remove it from a copy of the config, and convert that."
            )
        recipe = _without_empty_keys(self.recipe)
        load_recipe(recipe)  # raises if the recipe is not valid
        print(yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True, width=120), end="")
        for note in dict.fromkeys(self.notes):
            say(f"Note: {note}")
        if self.harmless:
            say(f"Left out, with no bearing on what is learnt: {', '.join(self.harmless)}.")


def _changes_nothing(key: str, value: Any) -> bool:
    if value is None or value in _SAME_AS_RAYSFT.get(key, ()):
        return True
    return not value and not _FALSE_IS_A_CHOICE.fullmatch(str(key))


def _without_empty_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_empty_keys(element) for element in value]
    if not isinstance(value, dict):
        return value
    cleaned = {key: _without_empty_keys(inner) for key, inner in value.items()}
    return {key: inner for key, inner in cleaned.items() if inner not in (None, "", [], {})}


def with_defaults(keys: Mapping[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return a config as its own trainer reads it: a key that is missing or null has that trainer's default."""
    return defaults | {key: value for key, value in keys.items() if value is not None}


def pop_as(keys: dict[str, Any], **config_keys: str) -> dict[str, Any]:
    """Pop keys from a config, and return their values under the recipe's names. A missing key gives None.

    `pop_as(keys, model="base_model")` returns `{"model": keys.pop("base_model", None)}`.
    """
    return {recipe_key: keys.pop(config_key, None) for recipe_key, config_key in config_keys.items()}


def actual_renames(names: Mapping[Any, str]) -> dict[str, str]:
    """Return a mapping from the data's names to raysft's, without the names that are unset or need no change."""
    return {data_name: name for data_name, name in names.items() if data_name and data_name != name}


def convert_training(keys: dict[str, Any], converted: Converted, *, scheduler_key: str) -> None:
    """Start the recipe's `train` block with the keys that both trainers take from transformers."""
    train = pop_as(
        keys,
        out="output_dir",
        learning_rate="learning_rate",
        clip="max_grad_norm",
        weight_decay="weight_decay",
        warmup="warmup_ratio",
    )
    converted.recipe["train"] = train

    warmup_steps = keys.pop("warmup_steps", None)
    if isinstance(warmup_steps, float) and warmup_steps < 1:
        train["warmup"] = warmup_steps
    else:
        train["warmup_steps"] = warmup_steps

    for config_key, recipe_key in _STEP_COUNTS.items():
        if isinstance(keys.get(config_key), int):  # a fraction is a share of the run, and is left over
            count = keys.pop(config_key)
            train[recipe_key] = count if count > 0 else None

    schedule = keys.pop(scheduler_key)
    if schedule not in _DECAYS:
        converted.refuse(f"{scheduler_key}: {schedule}", f"the schedules are {', '.join(_DECAYS)}")
    train["decay"] = _DECAYS.get(schedule)
    train["final_rate"] = keys.pop("cosine_min_lr_ratio", 0)
    if schedule == "constant":  # this schedule ignores any warmup
        train["warmup"] = 0
        train["warmup_steps"] = None

    if keys.pop("gradient_checkpointing", None):
        train["gradient_checkpointing"] = True


def convert_batch_size(keys: dict[str, Any], converted: Converted, *, micro_batch_key: str, is_packed: bool) -> None:
    """Give each worker as much in a step as the config does. It counts packs if it packs, and else samples."""
    micro_batch = _pop_count(keys, micro_batch_key)
    step_size = micro_batch * _pop_count(keys, "gradient_accumulation_steps")
    train = converted.recipe["train"]
    if is_packed:
        train["micro_batch"] = micro_batch
        train["worker_packs"] = step_size
    else:
        train["worker_samples"] = step_size
        converted.recipe["pack_samples"] = step_size


def _pop_count(keys: dict[str, Any], key: str) -> int:
    count = keys.pop(key, 1)
    if not isinstance(count, int) or count < 1:
        raise UsageError(f"`{key}` is {count!r}. Make it a whole number from 1.")
    return count


def convert_loss(
    keys: dict[str, Any], converted: Converted, loss: str, *, config_line: str, loss_keys: dict[str, str]
) -> None:
    """Give the recipe this loss and its objective, or refuse `config_line`, by which the config asks for it.

    `loss_keys` maps each of the recipe's options for the loss to the config's key.
    """
    for name, objective in OBJECTIVES.items():
        if loss in objective.losses:
            if objective.has_groups:  # otherwise it is `sft`, the default
                converted.recipe["objective"] = name
                converted.recipe["train"] |= {"loss": loss, **pop_as(keys, **loss_keys)}
            return
    known_losses = [known for objective in OBJECTIVES.values() for known in objective.losses]
    converted.refuse(config_line, f"the losses are {', '.join(known_losses)}")


def convert_eval_fraction(keys: dict[str, Any], converted: Converted, key: str) -> None:
    size = keys.pop(key, None)
    if isinstance(size, int | float) and size >= 1:
        converted.refuse(key, "it is a count. Write it as a share of the records, such as 0.05")
    converted.recipe["eval_fraction"] = size or None


def refuse_adapter(keys: dict[str, Any], converted: Converted, key: str) -> None:
    if keys.pop(key, None):
        converted.refuse(key, "a run cannot start from an adapter. Merge it into the model, and name the merged model")
