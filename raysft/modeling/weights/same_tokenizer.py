"""This file checks that a model has the tokenizer that a store was prepared with. `compatibility.py` calls it."""

import os
import re
import tempfile
from typing import Any

from transformers import AutoTokenizer

from raysft.errors import RaysftError
from raysft.files import write_files
from raysft.formats.load_recipe import load_recipe
from raysft.modeling.weights.pretrained import Pretrained, first_line
from raysft.store.manifest import checksum
from raysft.store.reader import Store
from raysft.tokenizing.finding import TOKENIZER_FILES, find_model
from raysft.tokenizing.resolve import vocabulary_option

_TEST_TEXT = "The 3 quick foxes' jumps:\n\n  naïve café, 12345 + x_y == 'Z' 你好"
_TOKENIZER_FILE = re.compile(r"tokenizer|tekken|vocab|\.model")
_MISTRAL_FILE = re.compile(r"tekken\.json|tokenizer\.model\.v\w+")


def check_same_tokenizer(store: Store, model: Pretrained, embedding_rows: int) -> list[int]:
    """Refuse a model with another tokenizer than the store's. Return the ids of the added tokens that are new to it."""
    if any(_MISTRAL_FILE.fullmatch(name) for name in store.manifest.tokenizer.files):
        _check_mistral(store, model, embedding_rows)
        return []  # mistral-common's tokenizers take no added tokens
    return _check_transformers(store, model, embedding_rows)


def _check_transformers(store: Store, model: Pretrained, embedding_rows: int) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        write_files(folder, store.tokenizer_files())
        store_tokenizer = AutoTokenizer.from_pretrained(folder)
        store_vocabulary = store_tokenizer.get_vocab()
        test_ids = store_tokenizer.encode(_TEST_TEXT, add_special_tokens=False)
    added_ids = set(store.manifest.tokenizer.added_ids)

    if _has_no_tokenizer(model):  # then only the number of its embeddings can be checked
        new_ids = {token_id for token_id in added_ids & set(store_vocabulary.values()) if token_id >= embedding_rows}
        highest = max(set(store_vocabulary.values()) - new_ids)
        if highest >= embedding_rows:
            difference = f"the store has token {highest}, and the model has only {embedding_rows} embeddings"
            raise _other_tokenizer(store, model, difference)
        return sorted(new_ids)

    model_tokenizer = _load_tokenizer(model)
    model_vocabulary = model_tokenizer.get_vocab()
    new_ids = set()
    for token, token_id in store_vocabulary.items():
        if token_id in added_ids and (token not in model_vocabulary or token_id >= embedding_rows):
            new_ids.add(token_id)

    # A token must have the same id for the model, unless it is new and the model has no token of that id.
    free_ids = new_ids - set(model_vocabulary.values())
    mismatches = [
        (token_id, token)
        for token, token_id in store_vocabulary.items()
        if model_vocabulary.get(token) != token_id and token_id not in free_ids
    ]
    if mismatches:
        token_id, token = min(mismatches)
        model_id = model_vocabulary.get(token, "unknown")
        raise _other_tokenizer(store, model, f"{token!r} is token {token_id} in the store and {model_id} for the model")
    if new_ids.isdisjoint(test_ids) and model_tokenizer.encode(_TEST_TEXT, add_special_tokens=False) != test_ids:
        raise _other_tokenizer(store, model, "the two cut the same text into different tokens")
    return sorted(new_ids)


def _check_mistral(store: Store, model: Pretrained, embedding_rows: int) -> None:
    """A tokenizer of mistral-common is one file, so the model must have that same file."""
    tokenizer = store.manifest.tokenizer
    if tokenizer.vocab_size > embedding_rows:
        difference = f"it has {tokenizer.vocab_size} tokens, and the model only {embedding_rows} embeddings"
        raise _other_tokenizer(store, model, difference)
    if _has_no_tokenizer(model):
        return
    model_file = find_model(load_recipe(model=str(model.folder(*TOKENIZER_FILES)))).mistral_file
    if model_file is None or checksum(model_file.read_bytes()) not in tokenizer.files.values():
        raise _other_tokenizer(store, model, f"the model does not have the same {next(iter(tokenizer.files))}")


def _has_no_tokenizer(model: Pretrained) -> bool:
    return os.path.isdir(model.name) and not any(_TOKENIZER_FILE.search(name) for name in os.listdir(model.name))


def _load_tokenizer(model: Pretrained) -> Any:
    try:
        return AutoTokenizer.from_pretrained(model.name, revision=model.revision, **vocabulary_option(model.name))
    except (OSError, ValueError) as error:
        raise RaysftError(
            f"cannot load the tokenizer of {model.name} to compare with the store's: {first_line(error)}"
        ) from None


def _other_tokenizer(store: Store, model: Pretrained, difference: str) -> RaysftError:
    return RaysftError(
        f"the store was prepared with another tokenizer ({store.manifest.recipe['model']}) than that of {model.name}: "
        f"{difference}. Prepare it with --model {model.name}."
    )
