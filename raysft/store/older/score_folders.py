"""Find scores in the folders that earlier releases wrote, which each belonged to one store and one model.

Such a folder's identity has the store's fingerprint, and its parts are named after the checksums of the shards' files.
Before `prepare` changes the store, it adds those names to the identity, so that the parts stay in use.
"""

from typing import Any

from raysft.store.manifest import Manifest, digest

OLDER_FOLDER_NAME = r"[0-9a-f]{16}-[0-9a-f]{16}"
OLDER_RECORDS_STEM = "records"
OLDER_KEYS = "shards"
"""Under this key, an identity maps today's key of each shard to the one in the names of its parts."""


def is_older(identity: dict[str, Any]) -> bool:
    return "store" in identity


def was_made_for(identity: dict[str, Any], manifest: Manifest) -> bool:
    """Return whether an older folder belongs to the store that has this manifest."""
    has_same_tokenizer = identity.get("tokenizer") == digest(manifest.tokenizer.files)
    return identity["store"] == manifest.fingerprint and has_same_tokenizer


def older_keys(identity: dict[str, Any], manifest: Manifest, keys: dict[str, str]) -> dict[str, str]:
    """Map today's key of each shard to its key in an older folder. `keys` has today's, by the shards' checksums."""
    if OLDER_KEYS in identity:
        return dict(identity[OLDER_KEYS])
    if not was_made_for(identity, manifest):
        return {}
    return {key: checksum[:16] for checksum, key in keys.items()}
