"""TRL's `SFTTrainer` reads packs with `seq_lengths`, without which their samples would attend to each other."""

import pyarrow as pa

from raysft.interop.exports.tokenizer import TEMPLATE, TokenizerFacts
from raysft.interop.exports.trainer import SPLITS, ConfigInputs, ExportRows, ExportSettings, Trainer, as_yaml


def _takes_packs(settings: ExportSettings) -> bool:
    """TRL's context parallelism drops the mask that keeps packed samples apart."""
    return settings.context_parallel == 1


def _columns(rows: ExportRows, settings: ExportSettings) -> dict[str, pa.Array]:
    columns = rows.ids_and_labels()
    if _takes_packs(settings):
        columns["seq_lengths"] = rows.sample_column(rows.samples.lengths)
    return columns


def _config(inputs: ConfigInputs) -> str:
    folder = inputs.folder
    settings = inputs.settings
    keys: dict[str, object] = {"dataset_name": folder}
    if settings.has_eval:
        keys["dataset_test_split"] = SPLITS["eval"]
    # TRL's own preparing would cut rows at 1,024 tokens, and its packing would discard `seq_lengths`.
    keys |= {"dataset_kwargs": {"skip_prepare_dataset": True}, "max_length": None, "packing": False}
    # Recurrent and convolution layers keep samples apart only within a single row.
    keys["padding_free"] = _takes_packs(settings)
    if settings.length_multiple > 1:
        keys["pad_to_multiple_of"] = settings.length_multiple
    return as_yaml(keys | _tokenizer_keys(inputs))


def _takes_tokenizer(tokenizer: TokenizerFacts) -> bool:
    """`chat_template_path` gives the model exactly one template, and only the tokens that its vocabulary lacks."""
    return tokenizer.templates == (TEMPLATE,) and not tokenizer.marks_known_tokens


def _tokenizer_keys(inputs: ConfigInputs) -> dict[str, object]:
    tokenizer = inputs.tokenizer
    if inputs.start_model:
        return {"model_name_or_path": inputs.start_model, "chat_template_path": None}
    if not _takes_tokenizer(tokenizer):
        return {"chat_template_path": None}
    if tokenizer.added_tokens:  # Given a folder, TRL also takes its added tokens and EOS, and resizes the embeddings.
        return {"chat_template_path": inputs.tokenizer_folder}
    # A file leaves the embeddings alone, and keeps the model's other stop tokens.
    keys: dict[str, object] = {"chat_template_path": f"{inputs.tokenizer_folder}/{TEMPLATE}"}
    if tokenizer.new_eos:
        keys["eos_token"] = tokenizer.new_eos
    return keys


TRAINER = Trainer(
    title="TRL",
    columns=_columns,
    config=_config,
    language="yaml",
    takes_tokenizer=_takes_tokenizer,
    takes_packs=_takes_packs,
)
