"""Check that a command's `--to` can be written, and would not replace or join any of its input."""

import glob
import os
import re
from collections.abc import Iterable
from typing import Any

from fsspec.utils import glob_translate

from raysft import files
from raysft.errors import UsageError
from raysft.store.manifest import MANIFEST, REJECTS
from raysft.store.reader import Store
from raysft.store.row_files import extension_of, is_parquet

_UNWRITTEN_EXTENSIONS = (".csv", ".tsv", ".arrow", ".feather", ".bz2", ".xz", ".zip")


def check_output_file(to: str, inputs: Iterable[str]) -> None:
    """Raise if `to` names a format that is not written, a folder, or an existing file among the inputs.

    Each of `inputs` is a file, a folder or a glob.
    """
    if to == "-":
        return
    shown = files.redact(to)
    if extension_of(to) in _UNWRITTEN_EXTENSIONS:
        raise UsageError(f"{shown}: give --to a .jsonl, .jsonl.gz, .jsonl.zst or .parquet file.")
    existing = files.info(files.locate(to))
    if not existing:
        return
    if existing.is_folder:
        raise UsageError(f"{shown} is a folder. Give --to the name of a file.")
    for path in inputs:
        if _lies_in(to, path):
            raise UsageError(f"{shown} is an input ({files.redact(path)}). Give --to another file.")


def check_output_folder(to: str, inputs: Iterable[str]) -> None:
    """Raise if `to` looks like a file, or lies among the inputs, where `prepare` would take its files for data."""
    shown = files.redact(to)
    if to == "-" or is_parquet(to) or extension_of(to) in (".jsonl", ".json", ".gz", ".zst", *_UNWRITTEN_EXTENSIONS):
        raise UsageError(f"--for writes a folder, and {shown} names a file. Give --to a folder.")
    for path in inputs:
        if _lies_in(to, path):
            raise UsageError(f"{shown} lies in an input ({files.redact(path)}). Give --to another folder.")


def check_not_read(to: str, store: Store) -> None:
    """Raise if the store's next `prepare` in this working folder would read the file `to`, once that exists."""
    shown = files.redact(to)
    for table in score_tables_of(store):
        if _is_covered(to, table):
            raise UsageError(
                f"{shown} is an input: a source has it as its `scores`, and a table of this store would lack the "
                "records that were filtered out. Give --to another file."
            )
    if _is_covered(to, store.path):  # a source's folder or glob passes over a store
        return
    for path in _data_paths(store):
        if _is_covered(to, path):
            raise UsageError(
                f"{shown} is an input ({files.redact(path)}), so `prepare` would read it as data. "
                "Give --to another file."
            )


def _lies_in(output: str, input_path: str) -> bool:
    return _is_covered(output, input_path) or _may_be_covered(output, input_path)


def _is_covered(output: str, input_path: str) -> bool:
    """Return whether the output is the input, lies in it, or matches it as a glob."""
    root = _comparable(input_path).rstrip("/")
    path = _comparable(output)
    return path == root or path.startswith(f"{root}/") or _matches(path, root)


def _may_be_covered(output: str, input_path: str) -> bool:
    """A store records a relative path as it was typed, so try it from any other working folder."""
    if files.is_url(input_path) or os.path.isabs(input_path):
        return False
    tail = re.sub(r"^(\.\.?/|~/)*", "", input_path).strip("/.")
    if not tail:
        return False
    path = _comparable(output)
    is_found_from_here = any(glob.iglob(files.locate(input_path)))
    if is_found_from_here and not files.is_url(output):
        path = os.path.relpath(path)  # a folder above this one may have the input's name by chance
    return _matches(path.lstrip("/"), f"**/{tail}")


def _matches(path: str, pattern: str) -> bool:
    """Return whether a glob matches the file or a folder above it. As in a source, `*` stays within one name."""
    pattern = "/".join(part if part == "**" else re.sub(r"\*+", "*", part) for part in pattern.split("/"))
    return any(re.fullmatch(glob_translate(variant), path) for variant in (pattern, f"{pattern}/**/*"))


def _comparable(path: str) -> str:
    """Return a URL without its credentials and query, or a local path with its links resolved."""
    if files.is_url(path):
        return files.redact(path).partition("?")[0]
    return os.path.realpath(files.locate(path))


def inputs_of(store: Store) -> list[str]:
    """Return the paths that an export must not write to: all that the store was made from, and its own files."""
    paths = _data_paths(store) + score_tables_of(store)
    for name in (MANIFEST, REJECTS, "train", "eval", "work", "images", "scores", store.manifest.tokenizer.folder):
        paths.append(files.join(store.path, name))
    return paths


def score_tables_of(store: Store) -> list[str]:
    """Return the tables that the store's sources have as their `scores`."""
    return [source["scores"] for source in _recorded_inputs(store) if source.get("scores")]


def _data_paths(store: Store) -> list[str]:
    return [source["path"] for source in _recorded_inputs(store)]


def _recorded_inputs(store: Store) -> list[dict[str, Any]]:
    return [source for key in ("sources", "eval", "decontaminate") for source in store.manifest.recipe.get(key, ())]
