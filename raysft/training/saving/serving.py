"""The small files that a saved model needs to be served: tokenizer, template, processor and stop tokens."""

import tempfile
from pathlib import Path
from typing import Any

import orjson

from raysft.files import write_files
from raysft.formats.load_recipe import load_recipe
from raysft.modeling.weights.pretrained import Pretrained
from raysft.store.reader import Store
from raysft.store.served_tokenizer import tokenizer_files
from raysft.tokenizing.finding import TOKENIZER_FILES, ModelLocation
from raysft.tokenizing.model_files import load_model_files

_ALWAYS_COPIED = ["*processor_config.json", "LICENSE*", "NOTICE*"]
_VOCABULARY_FILES = ["tokenizer.model", "vocab.json", "merges.txt"]
"""Other tools read these. They are right while no token has been added."""
_COPIED_FOR_MISTRAL = [*(name for name in TOKENIZER_FILES if name != "config.json"), "chat_template.*"]
"""A store of mistral-common's has only that library's file, which AutoTokenizer does not read."""


def serving_files(store: Store, pretrained: Pretrained) -> dict[str, bytes]:
    """Return, by name, the store's tokenizer and template, and the starting model's files that go with them."""
    store_files = tokenizer_files(store)
    patterns = list(_ALWAYS_COPIED)
    if "tokenizer.json" not in store_files:
        patterns += _COPIED_FOR_MISTRAL
    elif not store.manifest.tokenizer.added_ids:
        patterns += _VOCABULARY_FILES

    folder = pretrained.folder(*patterns)
    model_files = {}
    for pattern in patterns:
        for path in folder.glob(pattern):
            if path.is_file():
                model_files[path.name] = path.read_bytes()

    sentencepiece = next((store_files[name] for name in store_files if name.startswith("tokenizer.model.v")), None)
    if sentencepiece and "tokenizer.json" not in model_files:
        model_files.setdefault("tokenizer.model", sentencepiece)  # the same file, by a name that AutoTokenizer knows
        config = {"config.json": (folder / "config.json").read_bytes()}  # the model's type decides how text is cut
        model_files = _convert_tokenizer(pretrained.name, model_files | config) | model_files
    return model_files | store_files


def _convert_tokenizer(model_name: str, contents: dict[str, bytes]) -> dict[str, bytes]:
    """Return tokenizer.json and its config, made from a SentencePiece tokenizer's files.

    Without them, the order in which a folder is listed decides whether AutoTokenizer loads it.
    """
    with tempfile.TemporaryDirectory() as folder:
        write_files(folder, contents)
        return load_model_files(
            load_recipe(model=model_name), ModelLocation(model_name, Path(folder), templates={})
        ).files


def generation_file(store: Store, model: Any) -> dict[str, bytes]:
    """Return the model's generation config, by its name, with the store's stop tokens before the model's own.

    It is written as JSON: `save_pretrained` refuses settings that published models have, such as `temperature` alone.
    """
    if not model.can_generate():
        return {}
    tokenizer = store.manifest.tokenizer
    config = orjson.loads(model.generation_config.to_json_string())
    model_stop_ids = config.get("eos_token_id")
    if isinstance(model_stop_ids, int):
        model_stop_ids = [model_stop_ids]
    stop_ids = list(dict.fromkeys([*tokenizer.stop_ids, *(model_stop_ids or [])]))
    config["eos_token_id"] = stop_ids or None
    config["pad_token_id"] = tokenizer.pad_id
    config.pop("_from_model_config", None)
    return {"generation_config.json": orjson.dumps(config, option=orjson.OPT_INDENT_2 | orjson.OPT_SORT_KEYS)}
