"""This module finds the files of a source, which may be a data set on the Hub, or a local folder laid out like one.

The `datasets` library says which files make up a config and a split, and raysft reads them itself. Any other path goes
to `listing`. In this module, "split" has the Hub's meaning: `train` or `test`.
"""

import os
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from raysft import files
from raysft.errors import RaysftError, UsageError
from raysft.files.failures import TRANSIENT_STATUSES, attempt
from raysft.reading.listing import InputFile, list_source
from raysft.recipe.source import Source

_HUB = "hf://datasets/"
_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_FILE_NAME = re.compile(r"\.(jsonl?|ndjson|parquet|arrow|[ct]sv|txt|gz|zst|bz2)$", re.IGNORECASE)
_READABLE_BUILDERS = ("json", "parquet", "arrow", "csv", "text")
_SETTINGS_THAT_KEEP_ROWS = ("name", "version", "data_dir", "data_files", "description", "features")


class FoundFiles(NamedTuple):
    inputs: list[InputFile]
    commit: str | None = None
    """This is set only for a data set that was found by its name on the Hub."""


class _Selection(NamedTuple):
    builder: Any
    """This is the `datasets` builder of the chosen config."""
    split: str
    commit: str


def find_files(source: Source, held_out: bool = False, usual_split: str = "train") -> FoundFiles:
    """Return the files of a source. `held_out` is for `list_source`, and `usual_split` is read if none is named."""
    has_hub_keys = bool(source.config or source.split or source.revision)
    name = source.path.removeprefix(_HUB).rstrip("/")
    folder = files.locate(source.path)
    if not os.path.exists(folder) and _NAME.fullmatch(name):
        # Without those keys, what looks like a mistyped path is not looked up.
        looks_like_path = "/" not in name or _FILE_NAME.search(name) or os.path.isdir(os.path.dirname(name))
        if has_hub_keys or not (looks_like_path or source.path.startswith(_HUB)):
            return _files_on_hub(name, source, usual_split)
    if has_hub_keys or (_has_card(folder) and not held_out):
        return FoundFiles(_files_in_local_data_set(folder, source, usual_split))
    return FoundFiles(list_source(source, held_out))


def _files_in_local_data_set(folder: str, source: Source, usual_split: str) -> list[InputFile]:
    if not os.path.isdir(folder):
        list_source(source)  # it explains a path that is missing
        raise UsageError(
            f"{source.name}: `config`, `split` and `revision` are for a Hub name or a local folder. Drop them here."
        )
    if os.path.exists(os.path.join(folder, "dataset_dict.json")):  # written by `save_to_disk`
        splits = sorted(entry.name for entry in os.scandir(folder) if entry.is_dir())
        return _list_within(source, _choose("split", source.split, usual_split, splits, source))
    with _quiet_datasets():
        builder, split, _ = _select(folder, source, usual_split)
        if _card_changes_rows(builder):
            return _prepared_files(builder, split, source.path)
    inputs = []
    for location in builder.config.data_files[split]:
        inputs += _list_within(source, os.path.relpath(location, folder))
    return inputs


def _list_within(source: Source, relative: str) -> list[InputFile]:
    return list_source(source.model_copy(update={"path": os.path.join(source.path, relative)}))


def _has_card(folder: str) -> bool:
    """Return whether the folder has a data set card: a README that says how its files are read."""
    card = Path(folder, "README.md")
    if not card.is_file():
        return False
    return re.match(rb"---\s.*\b(configs|dataset_info)\b.*\n---", card.read_bytes(), re.DOTALL) is not None


def _card_changes_rows(builder: Any) -> bool:
    """Return whether the card changes the rows: by `filters`, `field`, `sep` and the like, or by names for classes."""
    settings = vars(builder.config)
    defaults = vars(type(builder.config)())
    has_options = any(settings[key] != value for key, value in defaults.items() if key not in _SETTINGS_THAT_KEEP_ROWS)
    return has_options or "ClassLabel(" in repr(builder.info.features)


def _prepared_files(builder: Any, split: str, name: str) -> list[InputFile]:
    """Let `datasets` prepare the rows as `load_dataset` would, and return the Arrow files in its cache."""
    from datasets.exceptions import DatasetsError

    try:
        builder.download_and_prepare()
    except DatasetsError as error:
        raise RaysftError(
            f"{name}: `datasets` cannot read it as its card says: {error.__cause__ or error}. Name its files instead."
        ) from None
    inputs = []
    for index, cache_file in enumerate(builder.as_dataset(split).cache_files):
        path = Path(cache_file["filename"])
        stat = path.stat()
        inputs.append(InputFile(f"{name.rstrip('/')}/{split}-{index}.arrow", str(path), stat.st_size, stat.st_mtime_ns))
    return inputs


def _files_on_hub(name: str, source: Source, usual_split: str) -> FoundFiles:
    url = _HUB + name
    with _quiet_datasets():
        builder, split, commit = attempt("read", url, lambda: _select(name, source, usual_split))
        if _card_changes_rows(builder):
            return FoundFiles(attempt("read", url, lambda: _prepared_files(builder, split, url)), commit)
    locations = builder.config.data_files[split]
    infos: dict[str, files.FileInfo] = {}
    for folder in dict.fromkeys(map(posixpath.dirname, locations)):
        infos |= {info.location: info for info in files.list_files(folder, recursive=False).values()}
    inputs = []
    for location in locations:
        # A name has no commit, so that the work on a file stays finished when another file of the data set changes.
        file_name = location.replace(f"@{commit}", "", 1)
        inputs.append(InputFile(file_name, location, infos[location].size, infos[location].modified_ns))
    return FoundFiles(inputs, commit)


@contextmanager
def _quiet_datasets() -> Iterator[None]:
    """Keep `datasets` from showing progress bars, counting a download and asking for the viewer's metadata.

    Its cache is turned off too. When the Hub is busy, `datasets` would answer from there, with no files and no commit.
    """
    import datasets

    def not_cached(*args: Any, **kwargs: Any) -> None:
        raise FileNotFoundError

    changes = [
        (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        (datasets.config, "USE_PARQUET_EXPORT", False),
        (datasets.load, "CachedDatasetModuleFactory", not_cached),
    ]
    with ExitStack() as stack:
        for module, name, value in changes:
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield


def _select(path: str, source: Source, usual_split: str) -> _Selection:
    """Choose the config and the split of a data set. `path` is its name on the Hub, or its folder."""
    import datasets
    from datasets.exceptions import DatasetNotFoundError

    try:
        module = datasets.load.dataset_module_factory(path, revision=source.revision)
        configs = module.builder_configs_parameters
        names = [config.name for config in configs.builder_configs]
        config = _choose("config", source.config, configs.default_config_name, names, source)
        builder: Any = datasets.load_dataset_builder(path, config, revision=module.hash or source.revision)
    except DatasetNotFoundError as error:
        raise UsageError(
            f"{source.name} is no file or folder, and the Hub does not give it: {error} Check the name and the "
            "revision. For a gated or private data set, run `hf auth login`, or set HF_TOKEN on every node."
        ) from None
    except (FileNotFoundError, RuntimeError, ValueError) as error:
        transient_failure = _transient_cause(error)
        if transient_failure:
            raise transient_failure from None
        prefix = "" if os.path.isabs(path) else _HUB
        raise RaysftError(
            f"{source.name}: `datasets` finds no data in it: {str(error).rstrip('.')}. Name its files instead, as in "
            f"'{prefix}{source.path.removeprefix(_HUB)}/data/*.parquet'."
        ) from None
    if builder.name not in _READABLE_BUILDERS or not builder.config.data_files:
        raise RaysftError(f"{source.name} is a data set of the kind {builder.name}, and raysft reads text tables.")
    splits = list(map(str, builder.config.data_files))
    return _Selection(builder, _choose("split", source.split, usual_split, splits, source), commit=module.hash)


def _transient_cause(error: BaseException | None) -> BaseException | None:
    """Return the transient HTTP failure behind an error, if any. `datasets` reports one on the README as no file."""
    while error:
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) in TRANSIENT_STATUSES:
            return error
        error = error.__cause__ or error.__context__
    return None


def _choose(key: str, requested: str | None, usual: str | None, choices: Collection[str], source: Source) -> str:
    """Return the config or split that was requested, or else the usual one, or else the only one."""
    remedy = f"Give --{key}, or `{key}:` in a recipe, one of: {', '.join(choices)}."
    if requested:
        if requested in choices:
            return requested
        if "[" in requested:
            remedy += " For a part of a split, use `take`."
        raise UsageError(f"{source.name} has no {key} {requested!r}. {remedy}")
    if usual is not None and usual in choices:
        return usual
    if len(choices) == 1:
        return next(iter(choices))
    raise UsageError(f"{source.name} has several {key}s. {remedy}")
