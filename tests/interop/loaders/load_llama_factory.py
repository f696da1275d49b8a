"""LLaMA-Factory's arguments, data loader and collator, and a step of training."""

import importlib
import sys
from unittest.mock import MagicMock

import yaml
from exchange import answer, as_transformers_reads, new_folder

importlib.import_module("transformers.trainer")  # it must not find the stand-in
sys.modules["torchaudio"] = MagicMock(__spec__=None)  # for audio alone, and built against another torch


def load(lines, model):
    from llamafactory.data import SFTDataCollatorWith4DAttentionMask, get_dataset, get_template_and_fix_tokenizer
    from llamafactory.hparams import get_train_args
    from llamafactory.model import load_tokenizer
    from llamafactory.train.tuner import run_exp

    keys = yaml.safe_load(lines)
    base_config = {
        "model_name_or_path": model,
        "stage": "sft",
        "do_train": True,
        "template": "chatml",
        "output_dir": new_folder(),
    }
    base_config |= {"do_eval": "eval_dataset" in keys, "report_to": "none", "finetuning_type": "full", "max_steps": 1}
    model_args, data_args, training_args, *_ = get_train_args(base_config | keys)
    tokenizers = load_tokenizer(model_args)
    template = get_template_and_fix_tokenizer(tokenizers["tokenizer"], data_args)
    datasets = get_dataset(template, model_args, data_args, training_args, stage="sft", **tokenizers)
    collator = SFTDataCollatorWith4DAttentionMask(
        template=template, pad_to_multiple_of=8, block_diag_attn=model_args.block_diag_attn, **tokenizers
    )
    loaded_data = {
        name.removesuffix("_dataset"): as_transformers_reads(collator(list(rows))) for name, rows in datasets.items()
    }
    if "eval_dataset" not in keys:
        run_exp(base_config | keys)
        loaded_data["saved"] = training_args.output_dir
    return loaded_data


if __name__ == "__main__":
    answer(load)
