"""Recognize the files that raysft writes in a store, and delete those that the store no longer needs.

A file that raysft did not write is never deleted. `prepare` cleans up at its end, and at its start uses the same
knowledge to leave a store's files out of its input.
"""

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress

from raysft import files
from raysft.console import say
from raysft.images.places import IMAGE_FILE, image_file
from raysft.store.input_stamps import INPUT_STAMPS
from raysft.store.lock import is_lock_file, living_reader
from raysft.store.manifest import MANIFEST, REJECTS, Manifest, checksum
from raysft.store.reader import images_in
from raysft.store.runs import unfinished_runs, unpin
from raysft.store.score_files import SCORES_FILE
from raysft.store.unused_scores import settle_unused_scores
from raysft.store.work import INDEX, WORK_FILE, WORK_FOLDER, for_each

FAILED_REJECTS = f"{WORK_FOLDER}/rejects.jsonl"
"""A run that fails writes its rejects here if the folder holds a store already, whose rejects must stay."""

_SHARD_FILE = re.compile(r"(?:train|eval)/(?P<checksum>[0-9a-f]{32})\.parquet")
_STORE_FILE_PATTERNS = [
    _SHARD_FILE.pattern,
    IMAGE_FILE.pattern,
    SCORES_FILE.pattern,
    WORK_FILE.pattern,
    r"tokenizer-[0-9a-f]{12}/.*",
    r"runs/[0-9a-f]{32}/.*",
    INDEX,
    INPUT_STAMPS,
    FAILED_REJECTS,
    REJECTS,
    MANIFEST,
]
_PATH_IN_STORE = re.compile(rf"(?P<store>.*?)/(?:{'|'.join(_STORE_FILE_PATTERNS)})")
_PARTIAL_SUFFIX = re.compile(r"\.\w{32}\.partial$")


def store_holding(location: str, is_store: Callable[[str], bool]) -> str | None:
    """Return the store that wrote this file, if one did. `is_store` is asked about the folder that would be it."""
    path = location
    if files.is_url(location):
        path = location.partition("?")[0]
    match = _PATH_IN_STORE.fullmatch(_PARTIAL_SUFFIX.sub("", path))
    if not match:
        return None
    query = location.removeprefix(path)
    store = match["store"] + query
    return store if is_store(store) else None


def is_store(folder: str) -> bool:
    """Return whether `prepare` has written in this folder, even if it did not finish."""

    def has(name: str) -> bool:
        return files.info(files.join(folder, name)) is not None

    return has(INDEX) or (has(MANIFEST) and has(REJECTS))


def delete_unused(
    store: str, new: Manifest, old: Manifest | None, work_in_use: Collection[str], *, force: bool
) -> None:
    """Delete what the new manifest has replaced. Call this under the writer's lock, once that manifest is written.

    Replaced shards stay while the store has a reader. Unless `force` is set, they also stay while a training run on
    them is unfinished.
    """
    pinned, released = _settle_unfinished_runs(store, new, force=force)
    kept = [new, *pinned]
    needed = _files_of(kept)
    unneeded = [name for name in files.list_files(store) if name not in needed and name not in work_in_use]
    unneeded = [name for name in unneeded if not is_lock_file(name)]

    replaced = _files_of(released) | _unused_images(store, unneeded, kept)
    if old:
        replaced |= _files_of([old])
    unneeded = _spare_for_readers(store, unneeded, replaced)

    def delete_if_written_by_raysft(name: str) -> None:
        if name in replaced or _is_leftover(store, name):
            files.delete(files.join(store, name))

    for _ in for_each(store, delete_if_written_by_raysft, unneeded):
        pass
    if old and old.tokenizer.folder != new.tokenizer.folder:
        _remove_empty_tokenizer_folder(store, old.tokenizer.folder)
    settle_unused_scores(store, kept, old, force=force)


def _files_of(manifests: list[Manifest]) -> set[str]:
    """Return the shards and the tokenizer's files that any of the manifests lists."""
    names: set[str] = set()
    for manifest in manifests:
        names.update(shard.file for shard in manifest.shards)
        names.update(f"{manifest.tokenizer.folder}/{name}" for name in manifest.tokenizer.files)
    return names


def _settle_unfinished_runs(store: str, new: Manifest, *, force: bool) -> tuple[list[Manifest], list[Manifest]]:
    """Decide which training runs keep their replaced files. Return their manifests, and those of the runs that do not.

    A run loses its files by `force`, or if its folder has been deleted.
    """
    pinned = []
    released = []
    new_files = _files_of([new])
    for run, manifest in unfinished_runs(store).items():
        if _files_of([manifest]) <= new_files:
            continue
        may_exist = files.is_url(run) or os.path.isdir(run)
        if may_exist and not force:
            say(f"The shards of the unfinished run {run} stay, so that it can go on. --overwrite deletes them.")
            pinned.append(manifest)
        else:
            unpin(store, run)
            released.append(manifest)
    return pinned, released


def _unused_images(store: str, names: list[str], kept: list[Manifest]) -> set[str]:
    images = set(filter(IMAGE_FILE.fullmatch, names))
    if not images:  # finding the used ones reads the shards
        return images
    shards = {shard for manifest in kept for shard in manifest.shards}
    return images - {image_file(name) for name in images_in(store, shards)}


def _spare_for_readers(store: str, unneeded: list[str], replaced: set[str]) -> list[str]:
    """Return the unneeded files, less those that a living reader of the store may still open."""
    readable = {name for name in unneeded if name in replaced or _SHARD_FILE.fullmatch(name)}
    if not readable:
        return unneeded
    reader = living_reader(store)
    if not reader:
        return unneeded
    say(f"The shards that were replaced stay, since {reader} reads them. A later `raysft prepare` deletes them.")
    return [name for name in unneeded if name not in readable]


def _is_leftover(store: str, name: str) -> bool:
    """Return whether a file that no manifest lists was left by a run of `prepare`."""
    if name == FAILED_REJECTS or WORK_FILE.fullmatch(name) or files.is_partial(name):
        return True
    # A file that looks like a shard is raysft's only if it is named by its own checksum.
    match = _SHARD_FILE.fullmatch(name)
    return match is not None and checksum(files.read_bytes(files.join(store, name))) == match["checksum"]


def _remove_empty_tokenizer_folder(store: str, folder: str) -> None:
    if files.is_url(store):
        return
    for name in (f"{folder}/additional_chat_templates", folder):
        with suppress(OSError):  # it is not there, or holds something of the user's
            os.rmdir(files.join(store, name))
