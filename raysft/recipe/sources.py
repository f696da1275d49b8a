"""This module turns the ways of writing a source into mappings of the schema's keys, for the loader.

A user may write `path:weight`, a path, a mapping, or rows in Python.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raysft import files
from raysft.errors import UsageError
from raysft.recipe.source import Input

SOURCE_LISTS = ("sources", "eval", "decontaminate")
"""These keys of a recipe each hold a list of sources or benchmarks."""

_WEIGHT = re.compile(r"(.+):\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|[-+]?inf|nan)\s*", re.IGNORECASE | re.DOTALL)
_HOST_ALONE = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://[^/]*")
_PORT_SCHEMES = ("http", "https", "hdfs", "viewfs", "webhdfs", "ftp", "sftp", "ssh")


class WeightedPath(NamedTuple):
    path: str
    weight: float | None


def split_weight(text: str) -> WeightedPath:
    """Take a closing `:number` as a weight, unless it is a port or a part of an existing file's name."""
    match = _WEIGHT.fullmatch(text)
    if not match or os.path.exists(text):
        return WeightedPath(text, None)
    path, number = match.groups()
    if number.isdigit() and _ends_in_host(path):
        return WeightedPath(text, None)
    if not 0 < float(number) < float("inf"):
        raise UsageError(f"{files.redact(text)}: a weight must be a positive number. Leave the source out to drop it.")
    return WeightedPath(path, float(number))


def _ends_in_host(path: str) -> bool:
    """Return whether the path ends in the name of a host, so that a number after it would be a port."""
    if _HOST_ALONE.fullmatch(path):
        has_port = re.search(r":\d+$", path) is not None
        return path.partition("://")[0] in _PORT_SCHEMES and not has_port
    return files.is_url(path) and re.search(r"[?&]endpoint\w*=(\w+://)?[^&:]*$", path) is not None


def source_mappings(sources: Any, list_key: str) -> list[Any]:
    """Return a mapping for each source under `list_key`. What is no source is passed on, for the schema to refuse."""
    if sources is None:
        return []
    if not isinstance(sources, list | tuple):
        sources = [sources]
    return [_as_mapping(source, f"{list_key}-dataset-{number}") for number, source in enumerate(sources, 1)]


def _as_mapping(source: Any, dataset_name: str) -> Any:
    """Return the keys of one source. Rows from Python have no path, so they get `dataset_name` for one."""
    if isinstance(source, Input):
        fields = type(source).model_fields
        return {fields[key].alias or key: getattr(source, key) for key in source.model_fields_set}
    if isinstance(source, str):
        path, weight = split_weight(source)
        if weight is None:
            return {"path": path}
        return {"path": path, "weight": weight}
    if isinstance(source, os.PathLike):
        return {"path": os.fspath(source)}
    if isinstance(source, Mapping):
        keys = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in source.items()}
        if source.get("dataset") is None:
            return keys
        if not _is_dataset(source["dataset"]):
            raise UsageError(
                "a source's `dataset` takes a ray.data.Dataset, a datasets.Dataset, a pandas frame or a list of rows. "
                "Of a DatasetDict, give one split. Give files as `path`."
            )
        return {"path": dataset_name} | keys
    if _is_dataset(source):
        return {"path": dataset_name, "dataset": source}
    return source


def is_ray_dataset(value: Any) -> bool:
    return hasattr(value, "iter_internal_ref_bundles")


def _is_dataset(value: Any) -> bool:
    """Recognize rows from Python by their attributes, since importing their libraries takes seconds."""
    if isinstance(value, list):
        return not value or not isinstance(value[0], str | os.PathLike)
    is_pandas_frame = hasattr(value, "iloc")
    is_hub_dataset = hasattr(value, "features") and hasattr(value, "iter")
    return is_ray_dataset(value) or is_pandas_frame or is_hub_dataset


def name_dataset_parts(sources: Sequence[Any]) -> None:
    """Name the sources that are parts of one data set after their config and split, as in `cais/mmlu/anatomy/test`."""
    with_paths = [source for source in sources if isinstance(source, dict) and isinstance(source.get("path"), str)]
    path_counts = Counter(source["path"] for source in with_paths)
    for source in with_paths:
        parts = [str(source[key]) for key in ("config", "split") if source.get(key)]
        if parts and path_counts[source["path"]] > 1 and not source.get("name"):
            source["name"] = "/".join([files.redact(source["path"]).rstrip("/"), *parts])


def check_distinct(sources: Sequence[Input]) -> None:
    """Raise UsageError if two sources have the same name, or have no name and the same location."""
    seen: set[str] = set()
    for source in sources:
        identities = {source.name}
        if not source.label:
            identities.add(files.locate(source.path).rstrip("/"))
        if identities & seen:
            raise UsageError(
                f"{source.name} is given twice. Give it once; a weight, as in {source.name}:2, repeats it. "
                "To use it in two ways, give each a `name`."
            )
        seen |= identities
