"""Megatron-Bridge reads packs from Parquet. It shifts each sample's ids itself, and takes the mask as shifted."""

import numpy as np
import pyarrow as pa

from raysft.interop.exports.trainer import SPLITS, ConfigInputs, ExportRows, ExportSettings, Trainer
from raysft.ragged import Indices, starts_of


def _room(lengths: Indices, settings: ExportSettings) -> Indices:
    input_lengths = lengths - 1  # a sample's last token is only a label
    padding = -input_lengths % settings.length_multiple
    return input_lengths + padding


def _columns(rows: ExportRows, settings: ExportSettings) -> dict[str, pa.Array]:
    # A sample's first token is never trained, so shifting all at once carries nothing into the sample before.
    mask = np.roll(rows.samples.weights > 0, -1).view(np.int8)
    sample_starts = starts_of(rows.samples.lengths)
    row_starts = sample_starts[starts_of(rows.samples_per_row)]
    return {
        "input_ids": rows.token_column(rows.samples.ids),
        "loss_mask": rows.token_column(mask),
        "seq_start_id": rows.sample_column(sample_starts - np.repeat(row_starts, rows.samples_per_row)),
    }


def _config(inputs: ConfigInputs) -> str:
    blocks = [_data_lines(inputs.folder, inputs.settings)]
    if inputs.tokenizer_folder:
        blocks.append(_tokenizer_lines(inputs.tokenizer_folder))
    if inputs.start_model:
        blocks.append(_model_lines(inputs.start_model))
    return "\n\n".join(blocks)


def _tokenizer_lines(tokenizer_folder: str) -> str:
    return f"""\
from megatron.bridge.training.tokenizers.config import TokenizerConfig

cfg.tokenizer = TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model={tokenizer_folder!r})"""


def _model_lines(start_model: str) -> str:
    """A checkpoint that is saved for transformers gets the tokenizer of `hf_source_path`, and not `cfg.tokenizer`."""
    return f"""\
from transformers import AutoConfig

cfg.checkpoint.pretrained_checkpoint = {start_model!r}
cfg.checkpoint.hf_source_path = {start_model!r}
cfg.model.vocab_size = AutoConfig.from_pretrained({start_model!r}).get_text_config().vocab_size"""


def _data_lines(folder: str, settings: ExportSettings) -> str:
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
        pad_seq_to_mult={settings.length_multiple},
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
    title="Megatron-Bridge",
    columns=_columns,
    config=_config,
    language="python",
    takes_packs=lambda settings: True,
    room=_room,
    drops_last_token=True,
)
