"""These checks settle whether a model can train on a store. They read only small files, and run before Ray starts."""

from dataclasses import replace
from typing import Any

import numpy as np

from raysft import files
from raysft.errors import RaysftError
from raysft.images.placement import check_placement
from raysft.images.processor import load_processor, settings_in_effect
from raysft.images.rules import PROCESSOR_FILES, family_of, has_rule, settings_of
from raysft.loading.dealing import measure
from raysft.modeling.anatomy import MASKED_LAYERS, layer_kinds
from raysft.modeling.weights.pretrained import Pretrained
from raysft.modeling.weights.same_tokenizer import check_same_tokenizer
from raysft.store.reader import Store, check_counts, read_shard
from raysft.store.shards import from_table


def starting_model(store: Store, name: str | None, state: dict[str, Any] | None = None) -> Pretrained:
    """Return the model that is named, or else the store's. `state` is that of the checkpoint that a run resumes from.

    The model is pinned to the revision that the checkpoint records for it, or else to the one that the store does.
    """
    name = name or store.model
    revision = None
    if state and state.get("model", {}).get("model") == name:
        revision = state.get("revision")
    if not revision and name == store.model:
        revision = store.model_revision
    model = Pretrained.find(name, revision)
    if not state:
        return model
    return replace(model, text_only=state.get("text_only", True))  # the checkpoints of raysft 0.1.0 lack this key


def check_model(store: Store, pretrained: Pretrained | str) -> list[int]:
    """Refuse a model that does not fit the store. Return the ids of the store's added tokens that are new to it."""
    if isinstance(pretrained, str):
        pretrained = Pretrained.find(pretrained)
    config = pretrained.config()
    pretrained.model_class(config)  # this raises unless it is a causal language model
    if store.layout == "tree" and set(layer_kinds(config)).isdisjoint(MASKED_LAYERS):
        raise RaysftError(
            f"{pretrained.name} cannot train on token trees: it has no layer that takes an attention mask. "
            "Prepare the store with --layout flat."
        )
    if store.has_images:
        _check_processor(store, pretrained, config.model_type)
    text_config = config.get_text_config()
    new_ids = check_same_tokenizer(store, pretrained, embedding_rows=text_config.vocab_size)
    _check_context(store, pretrained.name, getattr(text_config, "max_position_embeddings", None))
    return new_ids


def check_shards(store: Store) -> None:
    """Refuse a store with a shard that is missing or cut short. Other damage shows when its page is read."""
    check_counts(store)
    listing = files.list_files(store.path)
    for shard in store.manifest.shards:
        if shard.file not in listing:
            fault = "is missing"
        elif listing[shard.file].size != shard.size:
            fault = f"has {listing[shard.file].size:,} bytes, not {shard.size:,}"
        else:
            continue
        location = files.redact(files.join(store.path, shard.file))
        raise RaysftError(f"the store is damaged: {location} {fault}. Restore it, or run `raysft prepare` again.")


def check_sharing(store: Store, model: Pretrained, attention: str) -> None:
    """Refuse context parallelism for a model whose config shows that workers cannot share its packs."""
    config = model.config()
    model_class = model.model_class(config)
    if attention == "padded" or (store.has_images and not has_rule(config.model_type)):
        cause = "it trains on padded batches"
    elif not model_class._can_set_attn_implementation():
        cause = "its attention cannot be replaced"
    else:
        return
    raise RaysftError(f"the packs of {model.name} cannot be shared, since {cause}. Leave out --context-parallel.")


def _check_processor(store: Store, model: Pretrained, family: str) -> None:
    """Refuse a model with another image processor than the store's, which fixed the number of each image's tokens."""
    store_files = store.manifest.images["processor"]
    folder = model.folder(*PROCESSOR_FILES)
    model_files = {name: (folder / name).read_text() for name in PROCESSOR_FILES if (folder / name).exists()}
    tokenizer_files = store.tokenizer_files()
    if family != family_of(store_files) or not model_files:
        difference: str | None = "has another image processor, or none"
    else:
        model_files["config.json"] = store_files["config.json"]
        difference = _processor_difference(store_files, model_files, tokenizer_files)
    if difference:
        raise RaysftError(
            f"the store's images were prepared for {store.manifest.recipe['model']}, and {model.name} {difference}. "
            f"Prepare it with --model {model.name}."
        )
    check_placement(model.name, store_files, tokenizer_files)
    if store.layout == "tree" and not has_rule(family):
        raise RaysftError(f"{family} models train on images in padded batches. Prepare the store with --layout flat.")


def _processor_difference(
    store_files: dict[str, str], model_files: dict[str, str], tokenizer_files: dict[str, bytes]
) -> str | None:
    """Return a phrase on the first setting in which two processors differ, or None."""
    if settings_of(model_files, {}) == settings_of(store_files, {}):
        return None
    # Files that differ may still hold the same processor, as they do once it has been saved again.
    of_store = settings_in_effect(load_processor(store_files, tokenizer_files))
    of_model = settings_in_effect(load_processor(model_files, tokenizer_files))
    for key in sorted(of_store.keys() | of_model.keys()):
        if of_store.get(key) != of_model.get(key):
            return f"has another image processor: its `{key}` is {of_model.get(key)}, not {of_store.get(key)}"
    return None


def _check_context(store: Store, model_name: str, context: int | None) -> None:
    """Refuse a store with a sample that is longer than the model's context. Its packs may be longer."""
    if not context or context < 0 or store.longest <= context:
        return
    for shard in store.manifest.shards:
        table = read_shard(store.path, shard)
        longest_by_pack = measure(table, np.arange(shard.packs)).longest
        if longest_by_pack.max() > context:
            [pack] = from_table(table.slice(int(longest_by_pack.argmax()), 1))
            sample = max(pack.samples(), key=lambda sample: len(sample.ids))
            raise RaysftError(
                f"{sample.source}:{sample.line} gives a sample of {len(sample.ids):,} tokens, and the context of "
                f"{model_name} is {context:,}. Prepare the store with --max-length {context}."
            )
