"""Tell from its work files which splits a store was made from. Earlier releases recorded nothing else of their input.

A split is named by its content, and its receipt lists its shards. A run that failed or was interrupted leaves receipts
too, so only those count whose shards are in the manifest.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import orjson

from raysft.store.manifest import Shard, digest
from raysft.store.work import Folder, read_json, work_file


def were_made_from(shards: Iterable[Shard], split_names: Iterable[str], folder: Folder) -> bool:
    """Return whether the receipts in a store's folder show that these splits gave exactly these shards."""
    stored = {shard.file for shard in shards}
    sizes = folder.sizes()
    receipts_after_searches = _receipts_after_searches(folder, sizes)
    made: set[str] = set()
    for split in split_names:
        receipts = [work_file(name, "receipt") for name in (split, *receipts_after_searches[split])]
        results = [_shard_files(folder, file) for file in receipts if file in sizes]
        stored_results = [result for result in results if result is not None and result <= stored]
        if not stored_results:
            return False
        made.update(*stored_results)
    return made == stored


def _receipts_after_searches(folder: Folder, work_files: Iterable[str]) -> dict[str, list[str]]:
    """Return the other names that each split's receipt may have, since it changes with the records that are dropped."""
    names = defaultdict(list)
    for file in work_files:
        if file.endswith(".overlap"):
            search = _read_work_file(folder, file) or {}
            for split, drops in search.get("drops", {}).items():
                names[split].append(digest([split, drops]))
    return names


def _shard_files(folder: Folder, receipt_file: str) -> set[str] | None:
    receipt = _read_work_file(folder, receipt_file)
    if receipt is None:
        return None
    return {shard["file"] for shard in receipt["shards"]}


def _read_work_file(folder: Folder, file: str) -> Any:
    """Return its JSON value, or None if it is damaged. The first two releases did not seal their work files."""
    try:
        return orjson.loads(folder.read(file))
    except (FileNotFoundError, ValueError):
        return read_json(folder, file)
