"""Tell the user of the scores whose shards a store no longer has, and delete them under `--overwrite`.

Scores take GPU time, and a source that was taken out may come back. So the run that removes a shard never deletes its
scores, and none are deleted without a line that says so.
"""

import os
from contextlib import suppress

from raysft import files
from raysft.console import counted, say, size_text
from raysft.store.lock import living_reader
from raysft.store.manifest import Manifest
from raysft.store.reader import Store
from raysft.store.score_files import IDENTITY, PartName, ScoreFolder, list_score_folders
from raysft.store.work import for_each

_Files = dict[str, files.FileInfo]
"""This holds some of a folder's files, by their names."""


def settle_unused_scores(store: str, kept: list[Manifest], old: Manifest | None, *, force: bool) -> None:
    """Say which scores none of the `kept` manifests uses. With `force`, delete those that `old` did not use either."""
    for folder in list_score_folders(store):
        unused = folder.listing
        for manifest in kept:
            unused = _unused_by(Store(store, manifest), folder, unused)
        if force and old and unused and not living_reader(store):
            deletable = _unused_by(Store(store, old), folder, unused)
            _delete(folder, deletable)
            unused = {name: file for name, file in unused.items() if name not in deletable}
        if _count_shards(unused):
            say(
                f"Kept {_describe(folder, unused)}, in case that data comes back. "
                "A later `raysft prepare --overwrite` deletes them."
            )


def _unused_by(store: Store, folder: ScoreFolder, candidates: _Files) -> _Files:
    """Return the candidates that are neither a part of one of the store's shards nor its table of records."""
    keys = set(folder.keys_of(store).values())
    tables = folder.tables_of(store)
    unused = {}
    for name, file in candidates.items():
        if name != IDENTITY and file not in tables and _key_in(name) not in keys:
            unused[name] = file
    return unused


def _delete(folder: ScoreFolder, unused: _Files) -> None:
    if _count_shards(unused):  # a table of records alone took no GPU time
        say(f"Deleting {_describe(folder, unused)}.")
    locations = [file.location for file in unused.values()]
    for _ in for_each(folder.location, files.delete, locations):
        pass
    if unused and folder.listing.keys() - unused.keys() == {IDENTITY}:
        files.delete(folder.listing[IDENTITY].location)
        if not files.is_url(folder.location):
            with suppress(OSError):  # it holds something of the user's
                os.rmdir(folder.location)


def _key_in(file_name: str) -> str | None:
    """Return the shard's key if this is the name of a part."""
    part = PartName.parse(file_name)
    return part.key if part else None


def _count_shards(score_files: _Files) -> int:
    return len({_key_in(name) for name in score_files} - {None})


def _describe(folder: ScoreFolder, unused: _Files) -> str:
    size = size_text(sum(file.size for file in unused.values()))
    model = folder.identity.get("model", "a model")
    return f"{size} of scores by {model} for {counted(_count_shards(unused), 'shard')} that the store no longer has"
