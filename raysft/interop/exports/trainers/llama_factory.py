"""LLaMA-Factory's `tokenized_path` names a folder in the form that `DatasetDict.save_to_disk` writes."""

import orjson

from raysft.interop.exports.trainer import SPLITS, ConfigInputs, Trainer, as_yaml
from raysft.interop.exports.trainers.axolotl import tokenized_columns


def _config(inputs: ConfigInputs) -> str:
    folder = inputs.folder
    settings = inputs.settings
    # Its parser asks for the names of data sets, though it never looks them up.
    keys: dict[str, object] = {"tokenized_path": folder, "dataset": SPLITS["train"]}
    if settings.has_eval:
        keys["eval_dataset"] = SPLITS["eval"]
    keys |= {"val_size": 0, "cutoff_len": settings.longest, "packing": False, "neat_packing": False}
    if inputs.start_model:  # It has no setting for a tokenizer, and takes that of the model's folder.
        keys["model_name_or_path"] = inputs.start_model
    keys["template"] = "empty"  # Many of the others replace the tokenizer's EOS or its chat template.
    return as_yaml(keys)


def _other_files(names_by_split: dict[str, list[str]], fingerprint: str) -> dict[str, bytes]:
    """`save_to_disk` needs all rows in one process, so its index is written here, around the tasks' files."""
    index: dict[str, object] = {}
    for split, names in names_by_split.items():
        index[f"{split}/dataset_info.json"] = {}  # the types come from the files, in any version of `datasets`
        index[f"{split}/state.json"] = {
            "_data_files": [{"filename": name} for name in names],
            "_fingerprint": f"{fingerprint}-{split}",
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
            "_split": split,
        }
    index["dataset_dict.json"] = {"splits": list(names_by_split)}
    return {name: orjson.dumps(value) for name, value in index.items()}


TRAINER = Trainer(
    title="LLaMA-Factory",
    columns=tokenized_columns,
    config=_config,
    language="yaml",
    extension="arrow",
    other_files=_other_files,
)
