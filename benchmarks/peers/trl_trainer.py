"""TRL: the preparation that `SFTTrainer` does when it is made, with assistant-only loss and packing."""

from functools import cache

from datasets import Dataset, load_dataset
from transformers import LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

from benchmarks.peers import PeerInput, load_tokenizer


@cache
def _model() -> LlamaForCausalLM:
    """The trainer needs one, and the preparation never uses it."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(load_tokenizer()), **sizes))


def prepare(job: PeerInput, scratch: str) -> Dataset:
    files = job.files()
    readers = job.cores if len(files) > 1 else None
    rows = load_dataset("json", data_files=files, split="train", cache_dir=scratch, num_proc=readers)
    settings = SFTConfig(
        scratch,
        assistant_only_loss=True,
        packing=True,
        max_length=job.max_length,
        dataset_num_proc=job.cores if job.cores > 1 else None,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    tokenizer = load_tokenizer(job.template, job.flattened)
    return SFTTrainer(_model(), settings, train_dataset=rows, processing_class=tokenizer).train_dataset


def keep(packs: Dataset, file: str) -> None:
    packs.to_parquet(file)
