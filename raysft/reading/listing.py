"""This module lists the files of a source, which is one file, a folder at any depth, or a glob."""

import glob
import os
import re
from contextlib import suppress
from dataclasses import dataclass

import orjson
from fsspec.utils import glob_translate

from raysft import files
from raysft.console import say
from raysft.errors import RaysftError, UsageError
from raysft.reading.held_out import held_out_files
from raysft.recipe.source import Source

COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)
_DATA_SUFFIXES = (
    "jsonl",
    "ndjson",
    "jsonlines",
    "json",
    "parquet",
    "pq",
    "arrow",
    "feather",
    "ipc",
    "csv",
    "tsv",
    "xlsx",
    "tar",
)
DOCUMENT_SUFFIXES = ("txt", "md", "markdown")
_BOOKKEEPING = re.compile(
    r"(^|/)(\.|__MACOSX/|_SUCCESS$|_temporary/|_delta_log/|(dataset_infos?|dataset_dict|state)\.json$|README|LICENSE"
    r"|~\$|cache-[^/]*\.arrow$)"
)
_WILDCARD = re.compile(r"[*?[]")
_QUERY = re.compile(r"\?[\w.-]+=.*$")
_EXPANSION = 4
"""Text is about this many times as large once it is decompressed."""

_Listing = dict[str, files.FileInfo]
"""A listing holds files by their names relative to a folder."""


@dataclass(frozen=True)
class InputFile:
    name: str
    """This is the name as the user would type it, without credentials."""
    location: str
    size: int
    modified_ns: int

    @property
    def unpacked_size(self) -> int:
        """Estimate the file's size once it is decompressed, going by its name."""
        if COMPRESSED.search(self.name) or suffix(self.name) == "parquet":
            return self.size * _EXPANSION
        return self.size


def suffix(name: str) -> str:
    """Return a file's extension in lower case, ignoring that of any compression: `jsonl` for `a.JSONL.gz`."""
    return os.path.splitext(COMPRESSED.sub("", name))[1][1:].lower()


def list_source(source: Source, held_out: bool = False) -> list[InputFile]:
    """Return a source's files in natural order: `part-2` comes before `part-10`. Rows from Python have no files.

    Where training files lie beside test or validation files, only one kind is returned: the latter if `held_out`.
    """
    if source.dataset is not None:
        return []
    path, query = _split_off_query(source.path)
    name = files.redact(path)
    is_glob = _WILDCARD.search(path, _path_start(path)) is not None
    # A local file's name may hold a wildcard, so the name is first tried as it stands.
    info = None if is_glob and files.is_url(path) else files.info(files.locate(source.path))
    if info and not info.is_folder:
        return [InputFile(name, info.location, info.size, info.modified_ns)]
    if info:
        folder = name.rstrip("/") + "/"
        listing = _data_files(files.list_files(info.location), name)
    elif is_glob:
        folder, listing = _match_glob(path, query)
    else:
        raise UsageError(f"{name}: no such file or folder. {_advice_for_missing(path)}")

    inputs = []
    for relative in _keep_one_side(name, sorted(listing, key=_natural_order), held_out, is_folder=info is not None):
        file = listing[relative]
        inputs.append(InputFile(folder + relative, file.location, file.size, file.modified_ns))
    return inputs


def _split_off_query(path: str) -> tuple[str, str]:
    query = _QUERY.search(path) if files.is_url(path) else None
    if query is None:
        return path, ""
    return path[: query.start()], query[0]


def _path_start(path: str) -> int:
    """Return the offset after a URL's scheme and host, in which there are no wildcards. For a local path it is 0."""
    if not files.is_url(path):
        return 0
    return len(path) - len(path.split("/", 3)[-1])


def _advice_for_missing(path: str) -> str:
    if files.is_url(path):
        return "Check the URL, and that your credentials may read it."
    if path != os.devnull and os.path.exists(path):
        return "A pipe or a device cannot be read: save it to a file first."
    if "," in path:
        return "Give each source on its own, not joined by commas."
    if re.fullmatch(r"[\w.-]+/[\w-]+", path) and not os.path.isdir(os.path.dirname(path)):
        return f"Check the path. A data set on the Hub is hf://datasets/{path}."
    return f"Check the path; a relative one starts at {os.getcwd()}."


def _data_files(listing: _Listing, name: str) -> _Listing:
    """Return the files of a folder that hold data, and tell the user of those that are not read."""
    stores = _store_folders(listing)
    if "" in stores:
        raise UsageError(f"{name} is a store, not a source. `raysft train` and `raysft export` read it.")
    visible = [relative for relative in listing if not (_BOOKKEEPING.search(relative) or relative.startswith(stores))]
    visible = _without_stale_arrow_files(visible, listing)
    # Beside other data, a text file is more likely a note on it than a document.
    has_data = any(suffix(relative) in _DATA_SUFFIXES for relative in visible)
    suffixes = _DATA_SUFFIXES if has_data else DOCUMENT_SUFFIXES
    chosen = {relative: listing[relative] for relative in visible if suffix(relative) in suffixes}
    if not chosen:
        raise RaysftError(
            f"{name}: this folder has no .jsonl, .json, .parquet, .arrow, .csv, .tsv, .xlsx, .tar, .txt or .md file. "
            f"A glob reads files of any name: '{name.rstrip('/')}/*'."
        )
    unread = [relative for relative in visible if relative not in chosen]
    if unread:
        say(f"{name}: not read, for want of a data extension: {_first_few(unread)}. A glob reads files of any name.")
    return chosen


def _store_folders(listing: _Listing) -> tuple[str, ...]:
    """Return the prefix of each store in a listing. It is "" if the listed folder is itself a store."""
    folders = [relative.removesuffix("manifest.json") for relative in listing if relative.endswith("manifest.json")]
    return tuple(folder for folder in folders if f"{folder}rejects.jsonl" in listing)


def _without_stale_arrow_files(names: list[str], listing: _Listing) -> list[str]:
    """Keep only the Arrow files that `state.json` names, in a folder that `save_to_disk` wrote."""
    current_files: dict[str, set[str]] = {}
    for relative, info in listing.items():
        if os.path.basename(relative) == "state.json":
            with suppress(ValueError, KeyError, TypeError):  # another program wrote it
                state = orjson.loads(files.read_bytes(info.location))
                current_files[os.path.dirname(relative)] = {entry["filename"] for entry in state["_data_files"]}

    def is_stale(relative: str) -> bool:
        folder, file = os.path.split(relative)
        return suffix(file) == "arrow" and folder in current_files and file not in current_files[folder]

    return [relative for relative in names if not is_stale(relative)]


def _match_glob(path: str, query: str) -> tuple[str, _Listing]:
    """Return the folder before a glob's first wildcard, and the files that match. A folder that matches is read too."""
    wildcard = _WILDCARD.search(path, _path_start(path))
    assert wildcard
    folder = path[: path.rfind("/", 0, wildcard.start()) + 1]
    pattern = path[len(folder) :].rstrip("/")
    base = files.locate((folder or ".") + query)
    candidates = files.list_files(base) if files.is_url(path) else _local_candidates(base, pattern)

    # Within a part of a path, `**` means `*`, and glob_translate would refuse it.
    simplified = "/".join(part if part == "**" else re.sub(r"\*+", "*", part) for part in pattern.split("/"))
    file_regex = re.compile(glob_translate(simplified))
    in_folder_regex = re.compile(glob_translate(f"{simplified}/**/*"))

    def is_wanted(relative: str) -> bool:
        if file_regex.fullmatch(relative):
            return pattern.startswith(".") or not _BOOKKEEPING.search(relative)
        is_data = suffix(relative) in _DATA_SUFFIXES and not _BOOKKEEPING.search(relative)
        return is_data and in_folder_regex.fullmatch(relative) is not None

    matches = {relative: info for relative, info in candidates.items() if is_wanted(relative)}
    if not matches:
        raise UsageError(f"{files.redact(path)}: no file matches. `*` stays within a folder, and `**` goes deeper.")
    return files.redact(folder), matches


def _local_candidates(base: str, pattern: str) -> _Listing:
    """List only what a pattern reaches, since listing all of `base` would walk a whole home folder for `~/*.jsonl`."""
    listing: _Listing = {}
    for relative in glob.glob(pattern, root_dir=base, recursive=True):
        if relative in listing:
            continue
        info = files.info(os.path.join(base, relative))
        if info and info.is_folder:
            listing |= {f"{relative}/{inner}": file for inner, file in files.list_files(info.location).items()}
        elif info:
            listing[relative] = info
    return listing


def _natural_order(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", name)  # every second part is a number
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _keep_one_side(source_name: str, names: list[str], held_out: bool, is_folder: bool) -> list[str]:
    """Return the training files, or the held-out ones. If all the files are of one kind, return them all."""
    held_out_names = held_out_files(names, is_folder)
    training = [name for name in names if name not in held_out_names]
    evaluation = [name for name in names if name in held_out_names]
    if not training or not evaluation:
        return names
    if held_out:
        return evaluation
    say(
        f"{source_name}: not trained, as test or validation data: {_first_few(evaluation)}. "
        "Give such a file to --eval, or as a source of its own."
    )
    return training


def _first_few(names: list[str]) -> str:
    text = ", ".join(names[:3])
    if len(names) > 3:
        text += f" and {len(names) - 3:,} more"
    return text
