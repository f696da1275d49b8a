"""Sources as people give them: `path:weight`, a path, a mapping, or rows in Python."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from raysft import files
from raysft.errors import UsageError
from raysft.recipe.source import Input

_WEIGHT = re.compile(r"(.+):\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|[-+]?inf|nan)\s*", re.IGNORECASE | re.DOTALL)
_HOST_ALONE = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://[^/]*")
_PORT_SCHEMES = ("http", "https", "hdfs", "viewfs", "webhdfs", "ftp", "sftp", "ssh")


def split_weight(text: str) -> tuple[str, float | None]:
    """Take a closing `:number` as a weight, unless it is a port or a part of an existing file's name."""
    found = _WEIGHT.fullmatch(text)
    if not found or os.path.exists(text):
        return text, None
    path, number = found.groups()
    if number.isdigit() and _ends_in_host(path):
        return text, None
    if not 0 < float(number) < float("inf"):
        raise UsageError(f"{files.redact(text)}: a weight must be a positive number. Leave the source out to drop it.")
    return path, float(number)


def _ends_in_host(path: str) -> bool:
    if _HOST_ALONE.fullmatch(path):
        return path.startswith(tuple(f"{scheme}://" for scheme in _PORT_SCHEMES)) and not re.search(r":\d+$", path)
    return files.is_url(path) and re.search(r"[?&]endpoint\w*=(\w+://)?[^&:]*$", path) is not None


def source_list(given: Any, key: str) -> list[Any]:
    """One mapping for each source. What is no source is passed on, for the schema to name."""
    items = given if isinstance(given, list | tuple) else [given]
    return [_source(item, f"{key}-dataset-{at}") for at, item in enumerate(items, 1)]


def _source(item: Any, dataset_name: str) -> Any:
    if isinstance(item, Input):
        return {type(item).model_fields[key].alias or key: getattr(item, key) for key in item.model_fields_set}
    if isinstance(item, str):
        path, weight = split_weight(item)
        return {"path": path} if weight is None else {"path": path, "weight": weight}
    if isinstance(item, os.PathLike):
        return {"path": os.fspath(item)}
    if isinstance(item, Mapping):
        named = {"path": dataset_name} if item.get("dataset") is not None else {}
        if named and not _is_dataset(item["dataset"]):
            raise UsageError(
                "a source's `dataset` takes a ray.data.Dataset, a datasets.Dataset, a pandas frame or a list of rows. "
                "Of a DatasetDict, give one split. Give files as `path`."
            )
        return named | {
            key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in item.items()
        }
    return {"path": dataset_name, "dataset": item} if _is_dataset(item) else item


def is_ray_dataset(item: Any) -> bool:
    return hasattr(item, "iter_internal_ref_bundles")


def _is_dataset(item: Any) -> bool:
    """Told by their attributes, since importing those libraries takes seconds."""
    if isinstance(item, list):
        return not any(isinstance(row, str | os.PathLike) for row in item[:1])
    return is_ray_dataset(item) or hasattr(item, "iloc") or (hasattr(item, "features") and hasattr(item, "iter"))


def name_parts(sources: Sequence[Any]) -> None:
    """Name the mappings that are parts of one data set after their config and split: `cais/mmlu/anatomy/test`."""
    given = [one for one in sources if isinstance(one, dict) and isinstance(one.get("path"), str)]
    uses = Counter(one["path"] for one in given)
    for one in given:
        parts = [str(one[key]) for key in ("config", "split") if one.get(key)]
        if parts and uses[one["path"]] > 1 and not one.get("name"):
            one["name"] = "/".join([files.redact(one["path"]).rstrip("/"), *parts])


def check_distinct(sources: Sequence[Input]) -> None:
    seen: set[str] = set()
    for source in sources:
        own = {source.name} if source.label else {source.name, files.locate(source.path).rstrip("/")}
        if own & seen:
            raise UsageError(
                f"{source.name} is given twice. Give it once; a weight, as in {source.name}:2, repeats it. "
                "To use it in two ways, give each a `name`."
            )
        seen |= own
