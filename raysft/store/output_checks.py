"""Check that a command's `--to` can be written, and would not replace or join any of its input."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatch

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


def _lies_in(output: str, input_path: str) -> bool:
    roots = [_comparable(input_path).rstrip("/")]
    if not (files.is_url(input_path) or os.path.isabs(input_path)):
        # A store records a relative path as it was typed, maybe in another working folder.
        tail = re.sub(r"^(\.\.?/|~/)*", "", input_path).strip("/.")
        if tail:
            roots.append(f"*/{tail}")
    path = _comparable(output)
    return any(path == root or fnmatch(path, root) or fnmatch(path, f"{root}/*") for root in roots)


def _comparable(path: str) -> str:
    """Return a URL without its credentials and query, or a local path with its links resolved."""
    if files.is_url(path):
        return files.redact(path).partition("?")[0]
    return os.path.realpath(files.locate(path))


def inputs_of(store: Store) -> list[str]:
    """Return the paths that an export must not write to: all that the store was made from, and its own files."""
    paths: list[str] = []
    for key in ("sources", "eval", "decontaminate"):
        paths.extend(source["path"] for source in store.manifest.recipe.get(key, ()))
    for name in (MANIFEST, REJECTS, "train", "eval", "work", "images", "scores", store.manifest.tokenizer.folder):
        paths.append(files.join(store.path, name))
    return paths
