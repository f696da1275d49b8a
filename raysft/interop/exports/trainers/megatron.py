"""Megatron-Bridge's packed Parquet. Its loader shifts each sample's ids, and takes the mask as shifted already."""

import numpy as np
import pyarrow as pa

from raysft.interop.exports.trainer import SPLITS, Rows, Settings, Trainer
from raysft.ragged import Indices, starts_of


def _room(lengths: Indices, settings: Settings) -> Indices:
    inputs = lengths - 1
    return inputs + -inputs % settings.multiple


def _columns(rows: Rows, settings: Settings) -> dict[str, pa.Array]:
    # A sample's first token is never trained, so shifting all at once carries nothing into the sample before.
    mask = np.roll(rows.tokens.weights > 0, -1).view(np.int8)
    starts = starts_of(rows.tokens.sizes)
    row_starts = starts[starts_of(rows.samples)]
    return {
        "input_ids": rows.of_tokens(rows.tokens.ids),
        "loss_mask": rows.of_tokens(mask),
        "seq_start_id": rows.of_samples(starts - np.repeat(row_starts, rows.samples)),
    }


def _config(folder: str, settings: Settings, fingerprint: str) -> str:
    train = f"{folder}/{SPLITS['train']}"
    validation = f"{folder}/{SPLITS['eval']}" if settings.has_eval else None
    return f"""\
from megatron.bridge.data.builders import GPTSFTDatasetConfig
from megatron.bridge.data.packing import PackedSequenceSpecs

cfg.dataset = GPTSFTDatasetConfig(
    dataset_root={folder!r},
    seq_length={settings.pack_length},
    enable_offline_packing=True,
    offline_packing_specs=PackedSequenceSpecs(
        packed_sequence_size={settings.pack_length},
        packed_train_data_path={train!r},
        packed_val_data_path={validation!r},
        pad_seq_to_mult={settings.multiple},
    ),
    dataset_kwargs={{"pad_to_max_length": True}},
    do_validation={settings.has_eval},
    do_test=False,
)
cfg.model.seq_length = {settings.pack_length}
cfg.model.context_parallel_size = {settings.context_parallel}
cfg.model.calculate_per_token_loss = True
cfg.ddp.average_in_collective = False
cfg.train.micro_batch_size = 1"""


TRAINER = Trainer(
    "Megatron-Bridge", _columns, _config, "python", takes_packs=lambda settings: True, room=_room, shifts=True
)
