"""This module translates the `data:` block of a mistral-finetune file into recipe keys, for the loader."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic import Field

from raysft.console import say
from raysft.errors import UsageError
from raysft.recipe.section import Section
from raysft.recipe.sources import WeightedPath, split_weight

_COUNTERPARTS = {
    "model_id_or_path": "model",
    "seq_len": "max_length",
    "run_dir": "train.out",
    "max_steps": "train.steps",
}


class InstructBlock(Section):
    shuffle: bool = True
    """Shuffle the chat sources."""
    dynamic_chunk_fn_call: bool = True
    """Train every assistant turn of a record with tools, each in its inference context."""


class DataBlock(Section):
    """This is the `data:` block of a mistral-finetune file."""

    data: str | None = None
    """List the plain-text sources, as in `path:weight,path:weight`."""
    instruct_data: str | None = None
    """List the chat sources, as in `path:weight,path:weight`."""
    eval_instruct_data: str | None = None
    """List the chat sources to evaluate on."""
    shuffle: bool = False
    """Shuffle the plain-text sources."""
    instruct: InstructBlock = Field(default_factory=InstructBlock)


def translate_data_block(
    block: DataBlock, other_keys: Mapping[str, Any], recipe_keys: Collection[str], file_name: str
) -> dict[str, Any]:
    """Return the recipe that a file with this block stands for. Its other keys are kept if raysft has them too."""
    if block.instruct.dynamic_chunk_fn_call and not block.instruct.shuffle:
        raise UsageError(
            f"{file_name}: dynamic chunking needs shuffled chats. "
            "Set data.instruct.shuffle: true, or data.instruct.dynamic_chunk_fn_call: false."
        )
    for key in ("eval", "sources"):
        if key in other_keys:
            raise UsageError(f"{file_name}: `data` and `{key}` both name sources. Keep one of them.")
    ignored = [_with_counterpart(key) for key in other_keys if key not in recipe_keys]
    if ignored:
        say(f"{file_name}: ignored keys: {', '.join(ignored)}")

    as_text = {"format": "text", "allow": ["rendered_text"]}
    texts = [_training_source(path, block.shuffle) | as_text for path in _parse_paths(block.data)]
    chats = [_training_source(path, block.instruct.shuffle) for path in _parse_paths(block.instruct_data)]
    translated = {
        "sources": texts + chats,
        "eval": [{"path": path, "shuffle": False} for path, _ in _parse_paths(block.eval_instruct_data)],
        "dynamic_chunk_fn_call": block.instruct.dynamic_chunk_fn_call,
    }
    return translated | {key: value for key, value in other_keys.items() if key in recipe_keys}


def _with_counterpart(key: str) -> str:
    if key in _COUNTERPARTS:
        return f"{key} (raysft's is {_COUNTERPARTS[key]})"
    return str(key)


def _parse_paths(text: str | None) -> list[WeightedPath]:
    return [split_weight(part.strip()) for part in (text or "").split(",") if part.strip()]


def _training_source(weighted: WeightedPath, shuffle: bool) -> dict[str, Any]:
    return {"path": weighted.path, "weight": weighted.weight or 1.0, "shuffle": shuffle}
