"""This module gives a recipe's keys as a store records them, in its manifest and in its fingerprint.

A key that was added after format 1 of the store is left out while it has its default. So a new key changes neither the
fingerprint nor the manifest of a store that does not use it.
"""

from collections.abc import Collection
from functools import cache
from typing import Any

from pydantic import BaseModel
from xxhash import xxh32_hexdigest

from raysft.accounting.secrets import without_secrets

_FILE_OPTIONS = "format field_names role_names encoding"
_FORMAT_1 = {
    "Recipe": f"""{_FILE_OPTIONS} preset concat_docs dynamic_chunk_fn_call openassistant steerlm verdict limits
        split_bytes model sources eval eval_fraction seed chat_template template_variables date add_tokens reasoning
        special_tokens content_tokens train_on shared_turns max_length overflow layout merge_records dedup
        keep_eval_prompts max_rejects""",
    "Source": f"{_FILE_OPTIONS} path weight shuffle",
    "OpenAssistantOptions": "languages max_rank keep_deleted",
    "SteerLMOptions": "mask_role type labels scale system",
    "VerdictOptions": "accept reject rewrites",
    "Limits": "record_bytes depth paths",
}
"""Format 1 always records these keys of each block. Never add to them."""
_FREE_TEXT_KEYS = ("system", "template_variables", "where")


def recorded(section: BaseModel, exclude: Collection[str] = ()) -> dict[str, Any]:
    """Return the keys of a recipe, or of one of its blocks, as JSON values with no secrets."""
    section_class = type(section)
    always_recorded = _FORMAT_1.get(section_class.__name__, "").split()
    keys = {}
    for key, as_json in section.model_dump(mode="json", by_alias=False, exclude=set(exclude)).items():
        value = getattr(section, key)
        if key not in always_recorded and value == _default(section_class, key):
            continue
        if isinstance(value, BaseModel):
            as_json = recorded(value)
        elif isinstance(value, list) and value and isinstance(value[0], BaseModel):
            as_json = [recorded(block) for block in value]
        elif key in _FREE_TEXT_KEYS:
            as_json = _mask_secrets(as_json)
        keys[section_class.model_fields[key].alias or key] = as_json
    return keys


def _mask_secrets(value: Any) -> Any:
    """Hide the secrets in a value. A text that had one gets its checksum, so another secret makes another store."""
    if isinstance(value, dict):
        return {_mask_secrets(key): _mask_secrets(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_mask_secrets(inner) for inner in value]
    if not isinstance(value, str):
        return value
    masked = without_secrets(value)
    if masked == value:
        return value
    return f"{masked} (checksum {xxh32_hexdigest(value.encode(errors='replace'))})"


@cache
def _default(section_class: type[BaseModel], key: str) -> Any:
    """Return a key's default. It is cached because pydantic takes a millisecond to inspect a default's factory."""
    return section_class.model_fields[key].get_default(call_default_factory=True)
