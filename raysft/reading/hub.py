"""The files of a Hub data set, or of a folder in its layout. `datasets` names them, and raysft reads them."""

import os
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from raysft import files
from raysft.errors import RaysftError, UsageError
from raysft.files.failures import attempt
from raysft.reading.listing import InputFile, list_source
from raysft.recipe.source import Source

_HUB = "hf://datasets/"
_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_FILE_NAME = re.compile(r"\.(jsonl?|ndjson|parquet|arrow|[ct]sv|txt|gz|zst|bz2)$", re.IGNORECASE)
_READABLE = ("json", "parquet", "arrow", "csv", "text")


def find_files(source: Source, usual_split: str = "train") -> tuple[list[InputFile], str | None]:
    """A source's files, and their commit if they were found by a name on the Hub."""
    picks, name = source.config or source.split or source.revision, source.path.removeprefix(_HUB).rstrip("/")
    if not os.path.exists(folder := files.locate(source.path)) and _NAME.fullmatch(name):
        # Without those keys, what looks like a mistyped path is not looked up.
        like_a_path = "/" not in name or _FILE_NAME.search(name) or os.path.isdir(os.path.dirname(name))
        if picks or not (like_a_path or source.path.startswith(_HUB)):
            return _on_hub(name, source, usual_split)
    if not picks:
        return list_source(source), None
    if not os.path.isdir(folder):
        list_source(source)  # it explains a path that is missing
        raise UsageError(
            f"{source.name}: `config`, `split` and `revision` are for a Hub name or a local folder. Drop them here."
        )
    if os.path.exists(os.path.join(folder, "dataset_dict.json")):  # written by `save_to_disk`
        splits = sorted(entry.name for entry in os.scandir(folder) if entry.is_dir())
        part = os.path.join(source.path, _chosen("split", source.split, usual_split, splits, source))
        return list_source(source.model_copy(update={"path": part})), None
    with _quiet_datasets():
        locations = _split_files(folder, source, usual_split)
    named = [os.path.join(source.path, os.path.relpath(location, folder)) for location in locations]
    return [file for path in named for file in list_source(source.model_copy(update={"path": path}))], None


def _on_hub(name: str, source: Source, usual_split: str) -> tuple[list[InputFile], str]:
    with _quiet_datasets():
        locations = attempt("read", _HUB + name, lambda: _split_files(name, source, usual_split))
    commit = locations[0].removeprefix(f"{_HUB}{name}@").partition("/")[0]
    listed = {
        found.location: found
        for folder in dict.fromkeys(map(posixpath.dirname, locations))
        for found in files.list_files(folder, recursive=False).values()
    }
    # A name has no commit, so that a file's splits stay finished when another file of the data set changes.
    return [
        InputFile(one.replace(f"@{commit}", "", 1), one, listed[one].size, listed[one].modified_ns) for one in locations
    ], commit


@contextmanager
def _quiet_datasets() -> Iterator[None]:
    """No progress bars, and no request but to the Hub itself: neither a download count nor the viewer's metadata."""
    from unittest.mock import patch

    import datasets

    with (
        patch.multiple(datasets.config, HF_UPDATE_DOWNLOAD_COUNTS=False, USE_PARQUET_EXPORT=False),
        patch.dict(os.environ, TQDM_DISABLE="1"),
    ):
        yield


def _split_files(path: str, source: Source, usual_split: str) -> list[str]:
    import datasets
    from datasets.exceptions import DatasetNotFoundError

    try:
        module = datasets.load.dataset_module_factory(path, revision=source.revision)
        known = module.builder_configs_parameters
        names = [config.name for config in known.builder_configs]
        config = _chosen("config", source.config, known.default_config_name, names, source)
        builder: Any = datasets.load_dataset_builder(path, config, revision=module.hash or source.revision)
    except DatasetNotFoundError as error:
        raise UsageError(
            f"{source.name} is no file or folder, and the Hub does not give it: {error} Check the name and the "
            "revision. For a gated or private data set, run `hf auth login`, or set HF_TOKEN on every node."
        ) from None
    except (FileNotFoundError, RuntimeError, ValueError) as error:
        raise RaysftError(
            f"{source.name}: `datasets` finds no data in it: {str(error).rstrip('.')}. Name its files instead, as in "
            f"'{_HUB * (not os.path.isabs(path))}{source.path.removeprefix(_HUB)}/data/*.parquet'."
        ) from None
    if builder.name not in _READABLE or not builder.config.data_files:
        raise RaysftError(f"{source.name} is a data set of the kind {builder.name}, and raysft reads text tables.")
    splits = {str(split): list(found) for split, found in builder.config.data_files.items()}
    return splits[_chosen("split", source.split, usual_split, splits, source)]


def _chosen(key: str, given: str | None, usual: str | None, known: Collection[str], source: Source) -> str:
    """The config or split that is asked for, else the usual one, else the only one."""
    choice = given or (usual if usual in known else next(iter(known)) if len(known) == 1 else None)
    if choice is not None and choice in known:
        return choice
    fault = f"has no {key} {given!r}" if given else f"has several {key}s"
    sliced = " For a part of a split, use `take`." if given and "[" in given else ""
    raise UsageError(
        f"{source.name} {fault}. Give --{key}, or `{key}:` in a recipe, one of: {', '.join(known)}.{sliced}"
    )
