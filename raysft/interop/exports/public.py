"""Make a store's recipe fit to publish in a data card: with no credential, and no folder of the machine it ran on."""

import re
from typing import Any

from raysft import files
from raysft.accounting.secrets import without_secrets
from raysft.files.locations import scrub, split_url
from raysft.store.reader import Store

_PATH_KEYS = ("path", "name", "model", "transform", "chat_template", "image_root", "scores")
_SECRET_KEY = re.compile(
    r"secret|passw|credential|authoriz|^token$|(hf|auth|api|access)[_-]?(token|key)$", re.IGNORECASE
)
_HUB_NAME = re.compile(r"(hf://datasets/)?\w[\w.-]*(/[\w.-]+)?/?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_URL = r"""[A-Za-z][\w+.-]+://[^\s'"`]+"""
_ROOTED_PATH = r"(?<![\w<\[/.~-])(?:~|\.\.?)?(?:/[\w.@+*-]+){2,}/?"
"""This matches a path of two or more names that begins with `/`, `~/`, `./` or `../`."""
_LOCATION_IN_TEXT = re.compile(f"{_URL}|{_ROOTED_PATH}")


def public_recipe(store: Store) -> dict[str, Any]:
    recipe = _public_mapping(store.manifest.recipe)
    if store.model_revision:  # the model is on the Hub, so its name is not a local path
        recipe["model"] = store.manifest.recipe["model"]
    return recipe


def is_on_hub(source: dict[str, Any]) -> bool:
    """Return whether a recorded source is a Hub data set. `prepare` records a commit for each that it finds there."""
    return bool(_HUB_NAME.fullmatch(source["path"]) and _COMMIT.fullmatch(source.get("revision") or ""))


def _public_mapping(mapping: dict[str, Any]) -> dict[str, Any]:
    public = {key: _public_value(key, value) for key, value in mapping.items() if value not in (None, {}, [])}
    if isinstance(mapping.get("path"), str) and is_on_hub(mapping):
        public["path"] = mapping["path"]
    return public


def _public_value(key: str, value: Any) -> Any:
    if _SECRET_KEY.search(key):
        return "***"
    if isinstance(value, dict):
        return _public_mapping(value)
    if isinstance(value, list):
        return [_public_value(key, element) for element in value]
    if not isinstance(value, str):
        return value
    text = without_secrets(value)
    if key in _PATH_KEYS:
        text = _public_location(text)
    else:
        text = _LOCATION_IN_TEXT.sub(lambda match: _public_location(match[0]), text)
    return scrub(text, "")


def _public_location(path: str) -> str:
    """Return a URL without its login and its query, or the last name of a local path."""
    if files.is_url(path) and not path.startswith("file://"):
        url = split_url(path)
        return f"{url.scheme}://{url.host}/{url.path.partition('?')[0]}"
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]
