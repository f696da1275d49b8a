"""Whether a model can train on a store. It is settled from small files, before Ray starts."""

import os
import re
import tempfile
from dataclasses import replace
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from raysft import files
from raysft.errors import RaysftError
from raysft.files import write_files
from raysft.formats.load_recipe import load_recipe
from raysft.images.placement import check_placement
from raysft.images.processor import load_processor, settings_in_effect
from raysft.images.rules import PROCESSOR_FILES, family_of, has_rule, settings_of
from raysft.loading.dealing import measure
from raysft.modeling.anatomy import MASKED_LAYERS, layer_kinds
from raysft.modeling.weights.pretrained import Pretrained, first_line
from raysft.store.manifest import checksum
from raysft.store.reader import Store, check_counts, read_shard
from raysft.store.shards import from_table
from raysft.tokenizing.finding import TOKENIZER_FILES, find_model
from raysft.tokenizing.resolve import vocabulary_option

_PROBE = "The 3 quick foxes' jumps:\n\n  naïve café, 12345 + x_y == 'Z' 你好"
_TOKENIZER_FILE = re.compile(r"tokenizer|tekken|vocab|\.model")
_MISTRAL_FILE = re.compile(r"tekken\.json|tokenizer\.model\.v\w+")


def starting_model(store: Store, name: str | None, state: dict[str, Any] | None = None) -> Pretrained:
    """The model that is named, or else the store's, at the revision that the checkpoint or else the store records."""
    name = name or store.model
    resumed = state or {}
    revision = resumed.get("revision") if resumed.get("model", {}).get("model") == name else None
    found = Pretrained.find(name, revision or (store.model_revision if name == store.model else None))
    return replace(found, text_only=resumed.get("text_only", True) if state else False)


def check_model(store: Store, pretrained: Pretrained | str) -> list[int]:
    """Refuse a model that does not fit the store. Gives the added tokens that are new to it."""
    pretrained = Pretrained.find(pretrained) if isinstance(pretrained, str) else pretrained
    model, config = pretrained.name, pretrained.config()
    pretrained.model_class(config)
    if store.layout == "tree" and set(layer_kinds(config)).isdisjoint(MASKED_LAYERS):
        raise RaysftError(
            f"{model} cannot train on token trees: it has no layer that takes an attention mask. "
            "Prepare the store with --layout flat."
        )
    if store.has_images:
        _check_processor(store, pretrained, config.model_type)
    config = config.get_text_config()
    check = _check_mistral if any(map(_MISTRAL_FILE.fullmatch, store.manifest.tokenizer.files)) else _check_tokenizer
    new_ids = check(store, pretrained, config.vocab_size)
    _check_context(store, model, getattr(config, "max_position_embeddings", None))
    return new_ids


def check_shards(store: Store) -> None:
    """Refuse a store with a shard that is missing or cut short. Other damage shows when its page is read."""
    check_counts(store)
    found = files.list_files(store.path)
    for shard in store.manifest.shards:
        if shard.file not in found or found[shard.file].size != shard.size:
            fault = f"has {found[shard.file].size:,} bytes, not {shard.size:,}" if shard.file in found else "is missing"
            where = files.redact(files.join(store.path, shard.file))
            raise RaysftError(f"the store is damaged: {where} {fault}. Restore it, or run `raysft prepare` again.")


def check_sharing(store: Store, model: Pretrained, attention: str) -> None:
    """Refuse a model whose packs cannot be shared among workers, from its config."""
    config = model.config()
    kind = model.model_class(config)
    if attention == "padded" or (store.has_images and not has_rule(config.model_type)):
        cause = "it trains on padded batches"
    elif not kind._can_set_attn_implementation():
        cause = "its attention cannot be replaced"
    else:
        return
    raise RaysftError(f"the packs of {model.name} cannot be shared, since {cause}. Leave out --context-parallel.")


def _check_processor(store: Store, model: Pretrained, family: str) -> None:
    """A store's images have as many tokens as its own model's processor gives them."""
    ours, folder = store.manifest.images["processor"], model.folder(*PROCESSOR_FILES)
    theirs = {name: (folder / name).read_text() for name in PROCESSOR_FILES if (folder / name).exists()}
    tokenizer = store.tokenizer_files()
    if family != family_of(ours) or not theirs:
        difference: str | None = "has another image processor, or none"
    else:
        difference = _processor_difference(ours, theirs | {"config.json": ours["config.json"]}, tokenizer)
    if difference:
        raise RaysftError(
            f"the store's images were prepared for {store.manifest.recipe['model']}, and {model.name} {difference}. "
            f"Prepare it with --model {model.name}."
        )
    check_placement(model.name, ours, tokenizer)
    if store.layout == "tree" and not has_rule(family):
        raise RaysftError(f"{family} models train on images in padded batches. Prepare the store with --layout flat.")


def _processor_difference(ours: dict[str, str], theirs: dict[str, str], tokenizer: dict[str, bytes]) -> str | None:
    """Files that differ may hold the same processor, as they do once it has been saved again."""
    if settings_of(theirs, {}) == settings_of(ours, {}):
        return None
    prepared = settings_in_effect(load_processor(ours, tokenizer))
    wanted = settings_in_effect(load_processor(theirs, tokenizer))
    for key in sorted(prepared.keys() | wanted.keys()):
        if prepared.get(key) != wanted.get(key):
            return f"has another image processor: its `{key}` is {wanted.get(key)}, not {prepared.get(key)}"
    return None


def _check_tokenizer(store: Store, model: Pretrained, rows: int) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        write_files(folder, store.tokenizer_files())
        ours = AutoTokenizer.from_pretrained(folder)
        vocabulary, probe = ours.get_vocab(), ours.encode(_PROBE, add_special_tokens=False)
    added = set(store.manifest.tokenizer.added_ids)
    theirs = _own_tokenizer(model)
    known = vocabulary if theirs is None else theirs.get_vocab()
    new = {at for token, at in vocabulary.items() if at in added and (token not in known or at >= rows)}
    taken = set() if theirs is None else set(known.values())
    wrong = [
        (at, token) for token, at in vocabulary.items() if known.get(token) != at and (at not in new or at in taken)
    ]
    difference = None
    if wrong:
        at, token = min(wrong)
        difference = f"{token!r} is token {at} in the store and {known.get(token, 'unknown')} for the model"
    elif theirs is None and (top := max(set(vocabulary.values()) - new)) >= rows:
        difference = f"the store has token {top}, and the model has only {rows} embeddings"
    elif theirs is not None and not new & set(probe) and theirs.encode(_PROBE, add_special_tokens=False) != probe:
        difference = "the two cut the same text into different tokens"
    if difference:
        raise _other_tokenizer(store, model, difference)
    return sorted(new)


def _check_mistral(store: Store, model: Pretrained, rows: int) -> list[int]:
    """mistral-common's tokenizers are one file each, and take no added tokens."""
    ours = store.manifest.tokenizer
    if ours.vocab_size > rows:
        raise _other_tokenizer(store, model, f"it has {ours.vocab_size} tokens, and the model only {rows} embeddings")
    if not _has_no_tokenizer(model):
        theirs = find_model(load_recipe(model=str(model.folder(*TOKENIZER_FILES)))).mistral_file
        if theirs is None or checksum(theirs.read_bytes()) not in ours.files.values():
            raise _other_tokenizer(store, model, f"the model does not have the same {next(iter(ours.files))}")
    return []


def _other_tokenizer(store: Store, model: Pretrained, difference: str) -> RaysftError:
    return RaysftError(
        f"the store was prepared with another tokenizer ({store.manifest.recipe['model']}) than that of {model.name}: "
        f"{difference}. Prepare it with --model {model.name}."
    )


def _has_no_tokenizer(model: Pretrained) -> bool:
    return os.path.isdir(model.name) and not any(_TOKENIZER_FILE.search(name) for name in os.listdir(model.name))


def _own_tokenizer(model: Pretrained) -> Any:
    if _has_no_tokenizer(model):
        return None
    try:
        return AutoTokenizer.from_pretrained(model.name, revision=model.revision, **vocabulary_option(model.name))
    except (OSError, ValueError) as error:
        raise RaysftError(
            f"cannot load the tokenizer of {model.name} to compare with the store's: {first_line(error)}"
        ) from None


def _check_context(store: Store, model: str, context: int | None) -> None:
    if not context or context < 0 or store.longest <= context:
        return
    # Packs may be longer than the context, so long as no sample is.
    for shard in store.manifest.shards:
        table = read_shard(store.path, shard)
        longest = measure(table, np.arange(shard.packs)).longest
        if longest.max() > context:
            pack = from_table(table.slice(int(longest.argmax()), 1))[0]
            sample = max(pack.samples(), key=lambda sample: len(sample.ids))
            raise RaysftError(
                f"{sample.source}:{sample.line} gives a sample of {len(sample.ids):,} tokens, and the context of "
                f"{model} is {context:,}. Prepare the store with --max-length {context}."
            )
