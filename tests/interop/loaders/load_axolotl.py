"""Axolotl's config, data set preparation and collators, with and without its own packing, and a step of training."""

import yaml


def load(lines, model):
    from axolotl.common.datasets import TrainDatasetMeta
    from axolotl.loaders import load_tokenizer
    from axolotl.train import train as run_training
    from axolotl.utils.collators import DataCollatorForSeq2Seq, V2BatchSamplerDataCollatorForSeq2Seq
    from axolotl.utils.config import normalize_config, validate_config
    from axolotl.utils.data.sft import prepare_datasets
    from axolotl.utils.dict import DictDefault
    from exchange import as_transformers_reads, new_folder

    base_config = {"base_model": model, "learning_rate": 1e-5, "micro_batch_size": 1, "gradient_accumulation_steps": 1}
    base_config |= {"dataset_num_proc": 1, "max_steps": 1, "output_dir": new_folder(), "bf16": False}
    # A user's config often has these, and the printed lines must undo them.
    base_config |= {"chat_template": "alpaca", "special_tokens": {"eos_token": "<|im_start|>"}}
    cfg = validate_config(DictDefault(base_config | yaml.safe_load(lines)))
    normalize_config(cfg)
    tokenizer = load_tokenizer(cfg)
    train, validation, *_ = prepare_datasets(cfg, tokenizer)
    loaded_data = {}
    for side, dataset in (("train", train), ("eval", validation)):
        if dataset:
            rows = list(dataset.select_columns([name for name in dataset.column_names if name != "length"]))
            if "position_ids" in dataset.column_names:
                batch = V2BatchSamplerDataCollatorForSeq2Seq(tokenizer, return_tensors="pt")([rows])
            else:
                batch = DataCollatorForSeq2Seq(tokenizer, return_tensors="pt")(rows)
            loaded_data[side] = as_transformers_reads(batch)
    if not validation:
        run_training(cfg, TrainDatasetMeta(train_dataset=train, total_num_steps=1))
        loaded_data["saved"] = cfg.output_dir
    return loaded_data


if __name__ == "__main__":  # the processes that Axolotl starts run this file again, so it imports late
    from exchange import answer

    answer(load)
