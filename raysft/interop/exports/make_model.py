"""Make a model to start training from, which has an export's tokenizer, chat template and stop tokens.

An export holds a copy of this file, which needs transformers, and not raysft. It uses the `tokenizer` folder beside it.
The weights are linked to the original's. If the embeddings have too few rows, a grown copy is saved instead.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

STOP_IDS = "stop_ids.json"
"""This file in the tokenizer's folder lists the tokens that end a turn."""
_WEIGHT_FILES = ["*.safetensors", "*.safetensors.index.json", "pytorch_model*"]
_REPLACED_FILES = [
    "chat_template.*",
    "special_tokens_map.json",
    "added_tokens.json",
    "tekken.json",
    "tokenizer.model.v*",
]
"""These are left out, since they would override the exported files."""
_OTHER_LAYOUTS = ["consolidated*", "*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.ot", "*.tflite"]
_GENERATION_CONFIG = "generation_config.json"
_ROW_MULTIPLE = 64
"""Tensor parallelism divides the rows among its workers."""


def make_model(tokenizer_folder: Path, model: str, out: Path) -> None:
    """Write `model`, a Hub name or a folder, to the new folder `out` with this tokenizer in place of its own."""
    from transformers import AutoConfig, AutoTokenizer

    if out.exists():
        raise ValueError(f"{out} exists already. Train from it, or delete it to make it again.")
    source = Path(model).expanduser()
    if not source.is_dir():
        source = _download(model)
    vocabulary = AutoTokenizer.from_pretrained(tokenizer_folder).get_vocab()
    options = {"mistral_format": False} if (source / "tekken.json").exists() else {}
    for token, token_id in AutoTokenizer.from_pretrained(source, **options).get_vocab().items():
        if vocabulary.get(token) != token_id:
            raise ValueError(
                f"{model} has another tokenizer: the data does not have {token!r} as token {token_id}. "
                "Name the model that the data was prepared for."
            )

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        folder = Path(scratch, "model")  # It gets its name last, so no trainer starts from half a model.
        folder.mkdir()
        config = AutoConfig.from_pretrained(source)
        rows = max(vocabulary.values()) + 1
        must_grow = rows > config.get_text_config().vocab_size
        _copy_model(source, folder, with_weights=not must_grow)
        if must_grow:
            _save_grown(source, folder, config, rows)
        shutil.copytree(tokenizer_folder, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(STOP_IDS))
        _add_stop_ids(folder, config, json.loads((tokenizer_folder / STOP_IDS).read_text()))
        folder.rename(out)


def _download(model: str) -> Path:
    """Download one copy of the weights, though a repository may hold them in several formats."""
    from huggingface_hub import snapshot_download

    unwanted = ["*/*", *_OTHER_LAYOUTS]
    folder = Path(snapshot_download(model, ignore_patterns=[*unwanted, "pytorch_model*"]))
    if not any(folder.glob("*.safetensors")):
        snapshot_download(model, ignore_patterns=unwanted)
    return folder


def _copy_model(source: Path, folder: Path, *, with_weights: bool) -> None:
    for file in source.iterdir():
        if not file.is_file() or any(map(file.match, _REPLACED_FILES + _OTHER_LAYOUTS)):
            continue
        if not any(map(file.match, _WEIGHT_FILES)):
            shutil.copyfile(file, folder / file.name)
        elif with_weights:
            (folder / file.name).symlink_to(file.resolve())
    for file in folder.glob("*processor_config.json"):
        settings = json.loads(file.read_text(encoding="utf-8"))
        if settings.pop("chat_template", None):
            file.write_text(json.dumps(settings, indent=2))


def _save_grown(source: Path, folder: Path, config: Any, rows: int) -> None:
    import transformers

    model = getattr(transformers, config.architectures[0]).from_pretrained(source, dtype="auto")
    model.resize_token_embeddings(rows, pad_to_multiple_of=_ROW_MULTIPLE)
    # Saving refuses some published generation settings, so the original's file is put back afterwards.
    model.generation_config = transformers.GenerationConfig.from_model_config(model.config)
    model.save_pretrained(folder)
    if (source / _GENERATION_CONFIG).exists():
        shutil.copyfile(source / _GENERATION_CONFIG, folder / _GENERATION_CONFIG)


def _add_stop_ids(folder: Path, config: Any, stop_ids: list[int]) -> None:
    from transformers import GenerationConfig

    file = folder / _GENERATION_CONFIG
    if file.exists():
        settings = json.loads(file.read_text(encoding="utf-8"))
    else:
        settings = json.loads(GenerationConfig.from_model_config(config).to_json_string())
    model_stop_ids = settings.get("eos_token_id")
    if isinstance(model_stop_ids, int):
        model_stop_ids = [model_stop_ids]
    settings["eos_token_id"] = list(dict.fromkeys([*stop_ids, *(model_stop_ids or [])])) or None
    settings.pop("_from_model_config", None)
    file.write_text(json.dumps(settings, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the model that the data was prepared for: a Hub name or a folder")
    parser.add_argument("out", type=Path, help="the folder to make")
    arguments = parser.parse_args()
    try:
        make_model(Path(__file__).with_name("tokenizer"), arguments.model, arguments.out)
    except (OSError, ValueError) as error:
        parser.exit(1, f"Error: {error}\n")


if __name__ == "__main__":
    main()
