"""A data loader for torchtitan 0.4 and 0.5 that reads a store in raysft's order, and resumes on any number of ranks.

First make a copy of the store's model that has the store's tokenizer, chat template and stop tokens:

    python examples/torchtitan_loader.py store assets

Then, in the function that makes your `Trainer.Config`, for a store with packs of 4,096 tokens:

    config.hf_assets_path = "assets"
    config.training.num_tokens_per_microbatch_per_dp_rank = 2 * 4096
    config.training.num_tokens_per_train_step = 64 * 4096
    config.dataloader = StoreLoader.Config(dataset_path="store", global_batch_size=64)

The model's `vocab_size` must be that of assets/config.json. Its attention must be flex or varlen, which keep samples
apart by their positions. torchtitan saves only weights, so serve them with the other files of `assets`.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grain.python as grain
import numpy as np
from torchtitan.components.data import DatasetBuildContext, TextCollator, TextSequence, TrainingMicrobatch
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.tokenizer import BaseTokenizer

import raysft
from raysft.files import write_files
from raysft.interop.exports.refusals import check_carried
from raysft.interop.exports.tokenizer import exported_tokenizer
from raysft.modeling.weights.make_model import make_model
from raysft.types import IGNORE, Pack

PADDING = TextSequence(input_ids=np.zeros(1, np.int64), labels=np.full(1, IGNORE), padding_mask=np.ones(1, bool))
"""An epoch's last step may leave a rank no pack, and torchtitan's collator needs a row."""


@dataclass(frozen=True)
class SequenceCollator(raysft.Collator):
    """This gives each sample as torchtitan's collator takes it, with shifted labels."""

    def __call__(self, packs: Sequence[Pack]) -> dict[str, Any]:
        sequences = []
        for pack in packs:
            for sample in pack.samples():
                ids = np.array(sample.ids[:-1], np.int64)
                labels = np.array(sample.labels()[1:], np.int64)
                sequences.append(TextSequence(input_ids=ids, labels=labels))
        return {"sequences": sequences}


class StoreLoader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        dataset_path: str
        global_batch_size: int = 8
        """The packs of a step: `training.num_tokens_per_train_step` over the pack length. No loader is told that."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: BaseTokenizer,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **unused: Any,
    ) -> None:
        store = raysft.open_store(config.dataset_path)
        check_carried(store, "torchtitan")
        if tokenizer.get_vocab_size() < store.manifest.tokenizer.vocab_size:
            raise ValueError("The store has more tokens than hf_assets_path. Make that folder by running this file.")
        if max_context_length < store.longest:
            raise ValueError(f"The context must hold a sample. Set max_context_length to {store.longest} or more.")
        if num_tokens_per_microbatch % store.pack_length:
            raise ValueError(f"Set num_tokens_per_microbatch_per_dp_rank to a multiple of {store.pack_length}.")

        self.max_num_documents = config.max_num_documents
        context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=grain.ReadOptions(),
            num_mtp_layers=config.num_mtp_layers,
        )
        self.collate = TextCollator.Config().build(context=context)
        self.batches = raysft.Batches(
            store,
            config.global_batch_size,
            collator=SequenceCollator(store.manifest.tokenizer.pad_id),
            micro_batch=num_tokens_per_microbatch // store.pack_length,
            steps=sys.maxsize,  # epoch after epoch, until `training.steps` ends the run
            rank=dp_rank,
            world_size=dp_world_size,
        )
        self.within_step = False

    def __iter__(self) -> Iterator[TrainingMicrobatch]:
        for batch in self.batches:
            self.within_step = not batch["ends_step"]
            sequences = batch["sequences"]
            if self.max_num_documents and len(sequences) > self.max_num_documents:
                raise ValueError(f"A micro-batch has {len(sequences)} samples. Raise dataloader.max_num_documents.")
            yield self.collate(sequences or [PADDING])

    def state_dict(self) -> dict[str, Any]:
        """One value that is the same on every rank, so a checkpoint holds it once and any rank can load it."""
        if self.within_step:
            raise ValueError(
                "A step ended within a global batch. "
                "Set training.num_tokens_per_train_step to global_batch_size times the pack length."
            )
        return {"raysft": json.dumps(self.batches.state_dict())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.batches.load_state_dict(json.loads(state_dict["raysft"]))


def make_assets(store_path: str, out: str) -> None:
    store = raysft.open_store(store_path)
    tokenizer_files, tokenizer = exported_tokenizer(store)
    if tokenizer.mistral_file:
        raise ValueError("torchtitan cannot load mistral-common's tokenizer. Give hf_assets_path the model's folder.")
    with tempfile.TemporaryDirectory() as folder:
        write_files(folder, tokenizer_files)
        make_model(Path(folder), store.model, Path(out), store.model_revision)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Make the folder for torchtitan's hf_assets_path.")
    parser.add_argument("store")
    parser.add_argument("out")
    arguments = parser.parse_args()
    make_assets(arguments.store, arguments.out)
