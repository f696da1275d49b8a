"""Axolotl takes a data set with `input_ids`, `labels` and `attention_mask` as tokenized, and does its own packing."""

import numpy as np
import pyarrow as pa

from raysft.interop.exports.trainer import SPLITS, TOKENIZER, ExportRows, ExportSettings, Trainer, as_yaml


def tokenized_columns(rows: ExportRows, settings: ExportSettings) -> dict[str, pa.Array]:
    attention_mask = np.ones(len(rows.samples.ids), np.int8)
    return rows.ids_and_labels() | {"attention_mask": rows.token_column(attention_mask)}


def _config(folder: str, settings: ExportSettings, fingerprint: str) -> str:
    keys: dict[str, object] = {"datasets": [{"path": folder, "split": SPLITS["train"], "type": None}]}
    if settings.has_eval:
        keys["test_datasets"] = [{"path": folder, "split": SPLITS["eval"], "type": None}]
    keys |= {
        "val_set_size": 0,
        "tokenizer_config": f"{folder}/{TOKENIZER}",
        "sequence_len": settings.pack_length,
        "excess_length_strategy": "raise",  # by default it drops the sample
        "dataset_exact_deduplication": False,  # it would undo the mix's repeats
        "dataset_prepared_path": f"last_run_prepared/{fingerprint}",  # its cache goes by the data's path alone
    }
    return as_yaml(keys)


TRAINER = Trainer(title="Axolotl", columns=tokenized_columns, config=_config, language="yaml")
