"""Megatron-Bridge's config, data set builder, collator and the tokenizer that it saves, with no GPU."""

import importlib.util
import sys
import typing
from types import SimpleNamespace

import typing_extensions
from exchange import answer, new_folder, sequences

typing.override = typing_extensions.override  # new in Python 3.12
# These packages' `__init__` import every model, and so Transformer Engine, which needs a GPU. They are not run.
for name in ("megatron.bridge", "megatron.bridge.models", "megatron.bridge.models.conversion"):
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def load(lines, model):
    from megatron.bridge.data.builders import GPTSFTDatasetBuilder
    from megatron.bridge.training.tokenizers.tokenizer import build_tokenizer
    from megatron.training.checkpointing import save_tokenizer_assets

    cfg = SimpleNamespace(model=SimpleNamespace(), ddp=SimpleNamespace(), train=SimpleNamespace())
    cfg.checkpoint = SimpleNamespace(hf_source_path=model)
    exec(lines, {"cfg": cfg})
    cfg.dataset.finalize()
    tokenizer = build_tokenizer(cfg.tokenizer)
    checkpoint = new_folder()
    save_tokenizer_assets(tokenizer, cfg.tokenizer, checkpoint, raise_on_error=True)
    train, validation, _ = GPTSFTDatasetBuilder(cfg.dataset, tokenizer).build()
    workers = cfg.model.context_parallel_size
    loaded_data = {"saved": f"{checkpoint}/tokenizer", "model": cfg.checkpoint.hf_source_path}
    for side, dataset in (("train", train), ("eval", validation)):
        for index in range(len(dataset or ())):
            batch = dataset.collate_fn([dataset[index]])
            assert batch["tokens"].shape == (1, cfg.model.seq_length)
            bounds = batch["cu_seqlens_q_padded" if workers > 1 else "cu_seqlens_q"][0]
            assert workers == 1 or not (bounds % (2 * workers)).any()
            assert not batch["loss_mask"][batch["padding_mask"]].any()
            assert not batch["position_ids"][0][bounds[:-1]].any()
            row = [batch[key][0] for key in ("tokens", "labels", "loss_mask")]
            loaded_data.setdefault(side, []).extend(sequences(*row, bounds[:-1].tolist()))
    return loaded_data


if __name__ == "__main__":
    answer(load)
