"""Axolotl takes a data set with `input_ids`, `labels` and `attention_mask` as tokenized, and does its own packing."""

import numpy as np
import pyarrow as pa

from raysft.interop.exports.trainer import SPLITS, ConfigInputs, ExportRows, ExportSettings, Trainer, as_yaml


def tokenized_columns(rows: ExportRows, settings: ExportSettings) -> dict[str, pa.Array]:
    attention_mask = np.ones(len(rows.samples.ids), np.int8)
    return rows.ids_and_labels() | {"attention_mask": rows.token_column(attention_mask)}


def _config(inputs: ConfigInputs) -> str:
    folder = inputs.folder
    settings = inputs.settings
    keys: dict[str, object] = {"datasets": [{"path": folder, "split": SPLITS["train"], "type": None}]}
    if settings.has_eval:
        keys["test_datasets"] = [{"path": folder, "split": SPLITS["eval"], "type": None}]
    keys |= {
        "val_set_size": 0,
        "sequence_len": settings.pack_length,
        "excess_length_strategy": "raise",  # by default it drops the sample
        "dataset_exact_deduplication": False,  # it would undo the mix's repeats
        "dataset_prepared_path": f"last_run_prepared/{inputs.fingerprint}",  # its cache goes by the data's path alone
    }
    if inputs.start_model:
        keys["base_model"] = inputs.start_model
    keys["tokenizer_config"] = inputs.tokenizer_folder
    # Each of these would replace a part of the tokenizer. Axolotl grows the embeddings by itself.
    keys |= {"chat_template": None, "special_tokens": None, "tokens": None}
    return as_yaml(keys)


TRAINER = Trainer(
    title="Axolotl",
    columns=tokenized_columns,
    config=_config,
    language="yaml",
    takes_tokenizer=lambda tokenizer: True,
)
