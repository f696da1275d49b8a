"""Keep track of an export's folder: whether it may be written, and which of its files are finished.

The index names all the export's files, and is written first. Each finished file gets a receipt with its counts and its
checksum, which is a sealed work file like those of `prepare`. Only files that an export wrote are ever replaced.
"""

from typing import NamedTuple

import orjson

from raysft import files
from raysft.errors import UsageError
from raysft.store.work import StorageFolder, for_each, read_json, write_json

VERSION = 3
"""Raise this whenever the same settings would give other files, so that a restart never mixes the two."""
_WORK_FOLDER = ".raysft"
_INDEX = f"{_WORK_FOLDER}/export.json"
"""It has no seal, so that any version of raysft can learn which files it may replace."""


class _Index(NamedTuple):
    fingerprint: str
    files: list[str]
    version: int


def claim_folder(folder: str, fingerprint: str, names: list[str], *, overwrite: bool) -> set[str]:
    """Make the folder that of this export, which will write `names`. Return the files that it holds afterwards."""
    present = list(files.list_files(folder))
    has_index = _INDEX in present
    old = _read_index(folder) if has_index else None
    if old is None:
        foreign = {name for name in present if not name.startswith(".")}
        if has_index:  # it is damaged, and the folder is still this export's if it has no other files
            foreign -= set(names)
        if foreign:
            raise UsageError(
                f"{files.redact(folder)} holds files that are not an export's. Give --to a new or empty folder."
            )

    stale = [name for name in present if files.is_partial(name)]
    if old and old.fingerprint != fingerprint:
        if not overwrite:
            cause = "of another store, or with other options"
            if old.version != VERSION:
                cause = "that another version of raysft wrote"
            raise UsageError(
                f"{files.redact(folder)} holds an export {cause}. "
                "Give --overwrite to replace it, or --to another folder."
            )
        # The card was written last and goes first, so that a folder with a card is always complete.
        stale += reversed(old.files)
        stale += map(_receipt_file, old.files)

    remaining = set(present)
    for name in stale:
        if name in remaining:
            files.delete(files.join(folder, name))
            remaining.remove(name)
    files.write_bytes(files.join(folder, _INDEX), orjson.dumps(_Index(fingerprint, names, VERSION)._asdict()))
    return remaining


def _read_index(folder: str) -> _Index | None:
    """Return None if the index is damaged."""
    try:
        data = orjson.loads(files.read_bytes(files.join(folder, _INDEX)))
        return _Index(data["fingerprint"], data["files"], data.get("version", 1))
    except (orjson.JSONDecodeError, KeyError, TypeError):
        return None


def mark_finished(folder: str, name: str, counts: dict[str, int], checksum: str) -> None:
    write_json(StorageFolder(folder), _receipt_file(name), {"counts": counts, "checksum": checksum})


def finished_files(folder: str, names: list[str], present: set[str]) -> dict[str, dict[str, int]]:
    """Return the counts of each of these files that is still as it was written. Each is read to its end."""

    def counts_if_intact(name: str) -> dict[str, int] | None:
        receipt = read_json(StorageFolder(folder), _receipt_file(name))
        if receipt and receipt["checksum"] == files.file_checksum(files.join(folder, name)):
            return receipt["counts"]
        return None

    candidates = [name for name in names if name in present and _receipt_file(name) in present]
    all_counts = for_each(folder, counts_if_intact, candidates)
    return {name: counts for name, counts in zip(candidates, all_counts, strict=True) if counts}


def _receipt_file(name: str) -> str:
    return f"{_WORK_FOLDER}/{name.replace('/', '-')}.json"
