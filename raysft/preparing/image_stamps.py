"""Notice when a split's image files have changed, although its rows have not.

A stamp records the state of one image file, such as its size and times. A split's task saves its stamps in a work file.
The next run compares them with the files, and gives the split a new name if any differs, so that it is done again.
"""

import os
from collections.abc import Mapping
from typing import Any

from raysft import files
from raysft.errors import Reject
from raysft.files.locations import split_url
from raysft.images.reach import Reach
from raysft.preparing.plan import Job
from raysft.recipe.source import Source
from raysft.store.manifest import digest
from raysft.store.work import for_each, read_json, work_file, write_json

Stamp = list[int | str] | str | None
"""It is saved as JSON: a list for a file that exists, the reason for one that is refused, or None for a missing one."""
StampsByDataFile = dict[str, dict[str, Stamp]]
"""For each data file that has images, this holds the stamp of each path that its records name."""


def stamp_of(info: files.FileInfo | None) -> Stamp:
    if info is None:
        return None
    changed_ns = 0 if files.is_url(info.location) else os.stat(info.location).st_ctime_ns
    return [digest(ascii(files.redact(info.location))), info.size, info.modified_ns, changed_ns]


def save_stamps(job: Job, source: Source, split_name: str, stamps: StampsByDataFile) -> None:
    """Save a split's stamps, unless an earlier pass over it has: the first pass to see the images counts."""
    file = work_file(split_name, "images")
    if job.recipe.overwrite or not job.folder.size(file):
        write_json(job.folder, file, _image_state(job, source.name, stamps))


def renamed_splits(job: Job, sizes: Mapping[str, int]) -> dict[str, str]:
    """Return a new name for each split whose images, or their processor, have changed. `sizes` lists `job.folder`."""
    sources = {source.name: source for source in job.recipe.all_sources}
    new_names = {}
    for file in sizes:
        if not file.endswith(".images"):
            continue
        saved = read_json(job.folder, file) or {}
        source_name = saved.get("source")
        stamps: StampsByDataFile = {}
        if source_name in sources:
            for data_file, saved_stamps in saved["stamps"].items():
                reach = reach_of(job, sources[source_name], data_file)
                stamps[data_file] = _current_stamps(reach, list(saved_stamps))
        current = _image_state(job, source_name, stamps)
        if current != saved:
            split_name = file.rpartition("/")[2].removesuffix(".images")
            new_names[split_name] = digest([split_name, current])
    return new_names


def _image_state(job: Job, source_name: str | None, stamps: StampsByDataFile) -> dict[str, Any]:
    processor = job.model.processor if job.model else None
    return {"source": source_name, "stamps": stamps, "processor": digest(processor)}


def _current_stamps(reach: Reach, paths: list[str]) -> dict[str, Stamp]:
    """Look each path up anew: a link may lead elsewhere now, and the working folder may be another."""

    def look_up(path: str) -> Stamp:
        try:
            return stamp_of(files.info(reach.location(path)))
        except Reject as refusal:
            return refusal.reason

    # The requests are made in parallel if this is remote.
    storage = next(filter(files.is_url, paths), reach.image_root or reach.data_folder)
    return dict(zip(paths, for_each(storage, look_up, paths), strict=True))


def reach_of(job: Job, source: Source, file: str) -> Reach:
    """Return the places that the images of one of a source's data files may come from."""

    def locate(path: str) -> str:
        if files.is_url(path):
            return files.locate(path)
        return files.locate(os.path.join(job.origin, os.path.expanduser(path)))

    image_root = locate(source.image_root) if source.image_root else None
    hosts = job.recipe.images.fetch
    data_file = locate(file)
    if files.is_url(data_file):
        return Reach(None, _remote_folder(file, source.path), image_root, job.origin, hosts)
    is_dataset = source.path == file and not os.path.isfile(data_file)
    if is_dataset:
        return Reach(None, job.origin, image_root, job.origin, hosts)
    return Reach(data_file, os.path.dirname(data_file), image_root, job.origin, hosts)


def _remote_folder(file: str, source_path: str) -> str:
    """Return the folder of a remote file. A file's name has no credentials, so they come from the source's path."""
    folder = file.partition("?")[0].rpartition("/")[0]
    if not files.is_url(source_path):
        return folder
    folder_url = split_url(folder)
    source_url = split_url(source_path)
    query = f"?{source_url.query}" if source_url.query else ""
    return f"{folder_url.scheme}://{source_url.login}{folder_url.host}/{folder_url.path}{query}"
