"""Compare what two stores were made with: their recipes, tokenizers and chat templates."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from difflib import unified_diff
from typing import Any

from raysft.accounting.secrets import without_secrets
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source
from raysft.store.manifest import checksum
from raysft.store.reader import Store
from raysft.store.served_tokenizer import template_names

Setting = dict[str, Any]
"""This has the `key` of a setting that differs, the `source` that has it or None, and its `old` and `new` values."""

_RULES = "revision of raysft's rules"
_KEYS_THAT_KEEP_PROMPTS = {
    *("model", "path", "config", "split", "revision", "split_bytes", "max_rejects", "max_lost", "limits", "allow"),
    *("side", "weight", "repeat", "shuffle", "seed", "layout", "merge_records", "pack_length", "pack_samples"),
    *("where", "scores", "take", "dedup", "near_duplicates", "decontaminate", "eval_fraction", "keep_eval_prompts"),
    *("max_length", "overflow", "shared_turns", _RULES),
}
"""A record that is kept has the same first prompt with any value of these keys, and so can be known by that."""


def changed_settings(old: Store, new: Store, new_names: Mapping[str, str]) -> list[Setting]:
    """`new_names` has the new name of each source whose keys are to be compared."""
    settings = list(_changed(_recipe_keys(old), _recipe_keys(new)))
    old_sources = source_keys(old)
    new_sources = source_keys(new)
    for old_name, name in new_names.items():
        settings += _changed(old_sources[old_name], new_sources[name], source=name)
    return settings


def can_change_prompts(setting: Setting, source: str) -> bool:
    return setting["source"] in (None, source) and setting["key"].partition(".")[0] not in _KEYS_THAT_KEEP_PROMPTS


def _recipe_keys(store: Store) -> dict[str, Any]:
    manifest = store.manifest
    keys = _with_defaults(manifest.recipe, Recipe.model_validate({}).model_dump(mode="json"))
    del keys["sources"], keys["eval"]
    keys["date"] = manifest.options.get("date")  # it counts only where the template reads it
    keys[_RULES] = manifest.revision
    return keys


def source_keys(store: Store) -> dict[str, dict[str, Any]]:
    """Return the keys of each source by its name, which is not among them."""
    defaults = Source.model_validate({"path": "-"}).model_dump(mode="json")
    keys_by_name = {}
    for side, key in (("train", "sources"), ("eval", "eval")):
        for source in store.manifest.recipe[key]:
            name = source.get("name", source["path"])
            keys_by_name[name] = _with_defaults(source, defaults) | {"name": None, "side": side}
    return keys_by_name


def _with_defaults(keys: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A manifest leaves out the newer keys that are at their defaults. This puts them back."""
    complete = defaults | keys
    for key, default in defaults.items():
        if isinstance(default, dict) and isinstance(complete[key], dict):
            complete[key] = _with_defaults(complete[key], default)
    return complete


def _changed(
    old: dict[str, Any], new: dict[str, Any], source: str | None = None, prefix: str = ""
) -> Iterator[Setting]:
    for key in old | new:
        old_value = old.get(key)
        new_value = new.get(key)
        if isinstance(old_value, dict) and isinstance(new_value, dict):
            yield from _changed(old_value, new_value, source, f"{prefix}{key}.")
        elif old_value != new_value:
            yield {"key": prefix + key, "source": source, "old": old_value, "new": new_value}


def changed_tokenizer(old: Store, new: Store) -> list[Setting]:
    """Return the tokenizer's sizes and ids that differ, and the checksums of its files and its processor's that do."""
    return list(_changed(_tokenizer_keys(old), _tokenizer_keys(new)))


def _tokenizer_keys(store: Store) -> dict[str, Any]:
    keys = asdict(store.manifest.tokenizer)
    del keys["folder"]
    checksums = keys.pop("files")
    templates = template_names(checksums)
    for name, file_checksum in checksums.items():
        if name not in templates:
            keys[name] = file_checksum[:12]
    for name, text in store.manifest.images.get("processor", {}).items():
        keys[name] = checksum(text.encode())[:12]
    return keys


def changed_template(old_files: dict[str, bytes], new_files: dict[str, bytes]) -> list[str]:
    """Return the lines of a unified diff of the templates among two tokenizers' files."""
    lines: list[str] = []
    for name in template_names(old_files | new_files):
        old_lines = without_secrets(old_files.get(name, b"").decode()).split("\n")
        new_lines = without_secrets(new_files.get(name, b"").decode()).split("\n")
        lines += unified_diff(old_lines, new_lines, f"old/{name}", f"new/{name}", n=1, lineterm="")
    return lines
