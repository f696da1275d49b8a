"""Make a model to start training from, which has an export's tokenizer, chat template and stop tokens.

An export holds a copy of this file, which needs transformers, and not raysft. It uses the `tokenizer` folder beside it.
The weights are linked to the original's. If the embeddings have too few rows, the files that hold them are rewritten.
"""

import argparse
import json
import pickle
import shutil
import tempfile
from pathlib import Path
from typing import Any

STOP_IDS = "stop_ids.json"
"""This file in the tokenizer's folder lists the tokens that end a turn."""
_CONFIG = "config.json"
_GENERATION_CONFIG = "generation_config.json"
_COPIED_FILES = [_CONFIG, _GENERATION_CONFIG, "*processor_config.json", "*quant*_config.json", "LICENSE*", "NOTICE*"]
_VOCABULARY_FILES = ["tokenizer.model", "vocab.json", "merges.txt"]
"""Other tools read these. They are right while the vocabulary has no new token."""
_WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
"""transformers loads the first of these that it finds."""
_NOT_DOWNLOADED = ["*/*", "consolidated*", "*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.ot", "*.pt", "*.pth", "*.tflite"]
_ROW_MULTIPLE = 64
"""Tensor parallelism divides the rows among its workers."""


def make_model(tokenizer_folder: Path, model: str, out: Path, revision: str | None = None) -> None:
    """Write `model`, a Hub name or a folder, to the new folder `out` with this tokenizer in place of its own."""
    from transformers import AutoConfig, AutoTokenizer

    if out.exists():
        raise ValueError(f"{out} exists already. Train from it, or delete it to make it again.")
    source = Path(model).expanduser()
    if not source.is_dir():
        source = _download(model, revision)
    vocabulary = AutoTokenizer.from_pretrained(tokenizer_folder).get_vocab()
    options = {"mistral_format": False} if (source / "tekken.json").exists() else {}
    model_vocabulary = AutoTokenizer.from_pretrained(source, **options).get_vocab()
    for token, token_id in model_vocabulary.items():
        if vocabulary.get(token) != token_id:
            raise ValueError(
                f"{model} has another tokenizer: the data does not have {token!r} as token {token_id}. "
                "Name the model that the data was prepared for."
            )
    config = AutoConfig.from_pretrained(source)
    weight_files = _find_weights(source, config)

    patterns = list(_COPIED_FILES)
    if vocabulary == model_vocabulary:
        patterns += _VOCABULARY_FILES
    if hasattr(config, "auto_map"):  # The model has code of its own.
        patterns.append("*.py")

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        folder = Path(scratch, "model")  # It gets its name last, so no trainer starts from half a model.
        folder.mkdir()
        _copy_files(source, folder, patterns)
        for name in weight_files:
            (folder / name).symlink_to((source / name).resolve())
        rows = max(vocabulary.values()) + 1
        if rows > config.get_text_config().vocab_size:
            _grow(folder, weight_files, config, rows + -rows % _ROW_MULTIPLE)
        shutil.copytree(tokenizer_folder, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(STOP_IDS))
        _add_stop_ids(folder, config, json.loads((tokenizer_folder / STOP_IDS).read_text()))
        folder.rename(out)


def _download(model: str, revision: str | None) -> Path:
    """Download one copy of the weights, though a repository may hold them in several formats."""
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(model, revision=revision, ignore_patterns=[*_NOT_DOWNLOADED, "pytorch_model*"]))
    if not any(folder.glob("*.safetensors")):
        snapshot_download(model, revision=folder.name, ignore_patterns=_NOT_DOWNLOADED)
    return folder


def _find_weights(source: Path, config: Any) -> list[str]:
    """Return the names of the weight files that transformers would load, and of their index."""
    from safetensors import SafetensorError

    if (source / "adapter_config.json").exists():
        raise ValueError(f"{source} holds an adapter. Merge it with peft's `merge_and_unload`, and name that model.")
    candidates = _WEIGHT_FILES
    if getattr(config, "transformers_weights", None):
        candidates = [config.transformers_weights]
    names = [name for name in candidates if (source / name).is_file()][:1]
    if not names:
        raise ValueError(f"{source} has no weights, such as {candidates[0]}. Name a model that transformers can load.")
    if names[0].endswith(".json"):
        names += sorted(set(_read_json(source / names[0])["weight_map"].values()))
    for name in names:
        if Path(name).name != name:
            raise ValueError(f"{source} has its weights in another folder: {name}. Save the model again.")
        try:
            _row_counts(source / name)
        except (OSError, SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"{source / name} cannot be read ({error}). Download or save the model again.") from None
    return names


def _copy_files(source: Path, folder: Path, patterns: list[str]) -> None:
    for file in source.iterdir():
        if file.is_file() and any(map(file.match, patterns)):
            shutil.copyfile(file, folder / file.name)
    for file in folder.glob("*processor_config.json"):
        settings = _read_json(file)
        if settings.pop("chat_template", None):  # It would override the exported template.
            file.write_text(json.dumps(settings, indent=2))


def _grow(folder: Path, weight_files: list[str], config: Any, vocab_size: int) -> None:
    """Give the model in `folder` this many tokens, and change only the tensors that have a row for each token.

    Loading and saving the model would drop the weights that transformers does not use, and convert others.
    """
    from transformers import AutoConfig

    old_size = config.get_text_config().vocab_size
    settings = _read_json(folder / _CONFIG)
    _set_vocab_size(settings, config, old_size, vocab_size)
    (folder / _CONFIG).write_text(json.dumps(settings, indent=2))

    # A file may name a tensor otherwise than transformers does, so tensors are found by their number of rows.
    # The model tells which others have as many by chance.
    rows_before = _model_row_counts(config)
    rows_after = _model_row_counts(AutoConfig.from_pretrained(folder))
    new_sizes = {old_size: vocab_size}
    unchanged = set()
    for name, rows in rows_before.items():
        if rows == rows_after[name]:
            unchanged.add((_layer_name(name), rows))
        else:
            new_sizes[rows] = rows_after[name]

    for file_name in weight_files:
        new_rows = {}
        for name, rows in _row_counts(folder / file_name).items():
            if rows in new_sizes and (_layer_name(name), rows) not in unchanged:
                new_rows[name] = new_sizes[rows]
        if new_rows:
            _grow_file(folder / file_name, new_rows)


def _set_vocab_size(settings: dict[str, Any], config: Any, old_size: int, new_size: int) -> None:
    """Change the JSON of a config. It may leave out a size that has its default, and Gemma 4 has two sizes."""
    for key, value in vars(config).items():
        if key.startswith("vocab_size") and value == old_size:
            settings[key] = new_size
        elif key in config.sub_configs and isinstance(settings.get(key), dict):
            _set_vocab_size(settings[key], value, old_size, new_size)


def _model_row_counts(config: Any) -> dict[str, int]:
    import torch
    from transformers import MODEL_MAPPING, AutoModel, AutoModelForCausalLM

    auto_class = AutoModel if type(config) in MODEL_MAPPING else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto_class.from_config(config)
    return {name: len(tensor) for name, tensor in model.state_dict().items() if tensor.dim()}


def _layer_name(tensor_name: str) -> str:
    """Return the end of a tensor's name, such as `up_proj.weight`."""
    return ".".join(tensor_name.split(".")[-2:])


def _row_counts(file: Path) -> dict[str, int]:
    """Return the number of rows of each tensor in a file. An index has none."""
    import torch
    from safetensors import safe_open

    shapes = {}
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as tensors:
            shapes = {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
    elif file.suffix == ".bin":
        shapes = {name: tensor.shape for name, tensor in torch.load(file, "meta", weights_only=True).items()}
    return {name: shape[0] for name, shape in shapes.items() if shape}


def _grow_file(link: Path, new_rows: dict[str, int]) -> None:
    """Replace a link with a file in which these tensors have so many rows. A new row is the mean of the old ones."""
    import torch
    from safetensors.torch import load_file, save_file

    is_safetensors = link.suffix == ".safetensors"
    tensors = load_file(link) if is_safetensors else torch.load(link, "cpu", weights_only=True)
    for name, rows in new_rows.items():
        tensor = tensors[name]
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            raise ValueError(f"{name} needs more rows, but is quantised as {tensor.dtype}. Name the unquantised model.")
        mean = tensor.mean(0, dtype=torch.float32).to(tensor.dtype)
        tensors[name] = torch.cat([tensor, mean.expand(rows - len(tensor), *mean.shape)])
    link.unlink()  # Writing through the link would change the original.
    if is_safetensors:
        save_file(tensors, link, {"format": "pt"})
    else:
        torch.save(tensors, link)


def _read_json(file: Path) -> Any:
    return json.loads(file.read_text(encoding="utf-8-sig"))


def _add_stop_ids(folder: Path, config: Any, stop_ids: list[int]) -> None:
    from transformers import GenerationConfig

    file = folder / _GENERATION_CONFIG
    if file.exists():
        settings = _read_json(file)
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
    parser.add_argument("--revision", help="the commit of a model on the Hub")
    arguments = parser.parse_args()
    try:
        make_model(Path(__file__).with_name("tokenizer"), arguments.model, arguments.out, arguments.revision)
    except (OSError, ValueError) as error:
        parser.exit(1, f"Error: {error}\n")


if __name__ == "__main__":
    main()
