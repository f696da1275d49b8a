"""verl's SFT trainer packs the samples and shifts the mask itself, and multiplies the loss by the mask."""

import re
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa

from raysft.interop.exports.tokenizer import TokenizerFacts
from raysft.interop.exports.trainer import SPLITS, ConfigInputs, ExportRows, ExportSettings, Trainer

_DATASET_FILE = "verl_dataset.py"
_DEFAULT_BATCH_TOKENS = 8192
"""This is verl's default for the tokens of a micro-batch, which must hold the longest sample."""


def _columns(rows: ExportRows, settings: ExportSettings) -> dict[str, pa.Array]:
    weights = rows.samples.weights
    mask = weights if settings.weighted else weights.astype(np.int8)
    return {"input_ids": rows.token_column(rows.samples.ids), "loss_mask": rows.token_column(mask)}


def _quote_for_hydra(path: str) -> str:
    """Quote a path unless it is plain, since Hydra gives commas, equals signs and much else a meaning."""
    if re.fullmatch(r"[A-Za-z0-9/._-]*", path):
        return path
    escaped = path.replace('"', '\\"')
    return f'"{escaped}"'


def _config(inputs: ConfigInputs) -> str:
    folder = inputs.folder
    settings = inputs.settings
    keys = {
        "data.train_files": _quote_for_hydra(f"{folder}/{SPLITS['train']}"),
        "data.val_files": _quote_for_hydra(f"{folder}/{SPLITS['eval']}") if settings.has_eval else "null",
        "data.custom_cls.path": _quote_for_hydra(f"{folder}/{_DATASET_FILE}"),
        "data.custom_cls.name": "TokenizedDataset",
        "data.pad_mode": "no_padding",
        "data.max_token_len_per_gpu": max(_DEFAULT_BATCH_TOKENS, settings.longest),
    }
    if inputs.start_model:
        keys["model.path"] = _quote_for_hydra(inputs.start_model)
    # verl looks for a processor only beside the tokenizer, so a model that has one must keep both in its own folder.
    keys["model.tokenizer_path"] = "null"
    if inputs.tokenizer_folder and not inputs.tokenizer.has_processor:
        keys["model.tokenizer_path"] = _quote_for_hydra(inputs.tokenizer_folder)
    return " \\\n".join(shlex.quote(f"{key}={value}") for key, value in keys.items())


def _takes_tokenizer(tokenizer: TokenizerFacts) -> bool:
    """verl does not grow embeddings, and it copies the model's generation config, which has the stop tokens."""
    return not tokenizer.added_tokens and not tokenizer.new_eos


def _other_files(names_by_split: dict[str, list[str]], fingerprint: str) -> dict[str, bytes]:
    return {_DATASET_FILE: Path(__file__).with_name(_DATASET_FILE).read_bytes()}


TRAINER = Trainer(
    title="verl",
    columns=_columns,
    config=_config,
    language="sh",
    takes_tokenizer=_takes_tokenizer,
    carries=("weights",),
    other_files=_other_files,
)
