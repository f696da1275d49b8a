"""The steps that look across splits: duplicates, and training prompts that evaluation shares.

One task can search a few million records' keys. Past that, some tasks sort the keys into parts by prompt, and others
each search one part. They meet in work files, not in a shuffle, whose actors a small cluster has no CPU for.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raysft import storage
from raysft.pipeline.job import Job, Work
from raysft.pipeline.keys import KEY, Overlap, files_of, rows_of
from raysft.pipeline.split import Drops
from raysft.store.manifest import checksum, digest
from raysft.store.work import for_each, read_json, work_file, write_json

PART_RECORDS = 2_000_000
DETAILS = {
    "duplicate": "it repeats {}:{}.",
    "eval_prompt": "its prompt is also that of {}:{}, which is evaluation data. `keep_eval_prompts: true` keeps it.",
}


@dataclass(frozen=True)
class Search:
    job: Job
    splits: list[tuple[str, bool]]
    """Each split's name, and whether it is evaluation data."""
    parts: int
    sorted_keys: Sequence[tuple[str, NDArray]] = ()
    """Work files of keys in the order of their parts, each with the offset at which every part starts."""

    def keys(self, split: int) -> bytes:
        return storage.read_bytes(storage.join(self.job.store, work_file(self.splits[split][0], "keys")))

    def rows(self, splits: range) -> NDArray:
        return rows_of(zip(splits, for_each(self.job.store, self.keys, splits), strict=True))


def removes_records(job: Job) -> bool:
    return job.recipe.dedup or (bool(job.recipe.eval) and not job.recipe.keep_eval_prompts)


def parts_for(key_bytes: int) -> int:
    return 1 + key_bytes // KEY.itemsize // PART_RECORDS


def find_overlap(search: Search, map_tasks: Callable[[Callable, Search, range], list]) -> dict[str, Any]:
    """The counts, and for each split that loses records, the work files that list them."""
    if search.parts > 1:
        search = replace(search, sorted_keys=map_tasks(sort_keys, search, range(search.parts)))
    parts = map_tasks(search_part, search, range(search.parts))
    drops: dict[str, list[str]] = {}
    for part in parts:
        for split, file in part["drops"].items():
            drops.setdefault(split, []).append(file)
    return {"drops": drops, **{name: sum(part[name] for part in parts) for name in ("duplicates", "eval_prompts")}}


def sort_keys(search: Search, share: int) -> tuple[str, NDArray]:
    count = len(search.splits)
    rows = search.rows(range(count * share // search.parts, count * (share + 1) // search.parts))
    parts = (rows["prompt"] % search.parts).astype(np.int64)
    data = rows[np.argsort(parts, kind="stable")].tobytes()
    location = storage.join(search.job.store, work_file(checksum(data), "keys"))
    storage.write_bytes(location, data)
    return location, KEY.itemsize * np.cumsum([0, *np.bincount(parts, minlength=search.parts)])


def search_part(search: Search, part: int) -> dict[str, Any]:
    store, recipe = search.job.store, search.job.recipe

    def read(file: tuple[str, NDArray]) -> bytes:
        start, end = file[1][part : part + 2].tolist()
        return storage.read_bytes(file[0], start, end - start) if end > start else b""

    if search.sorted_keys:
        keys = np.frombuffer(b"".join(for_each(store, read, search.sorted_keys)), KEY)
    else:
        keys = search.rows(range(len(search.splits)))
    overlap = Overlap(keys, [is_eval for _, is_eval in search.splits], lambda split: files_of(search.keys(split)))
    drops: defaultdict[int, dict[int, tuple[str, str]]] = defaultdict(dict)
    for reason, rows, wanted in (
        ("duplicate", overlap.duplicates, recipe.dedup),
        ("eval_prompt", overlap.eval_prompts, not recipe.keep_eval_prompts),
    ):
        for split, at, _, other in overlap.cases(rows) if wanted else ():
            drops[split][at] = (reason, DETAILS[reason].format(*other))

    def write(split: int) -> tuple[str, str]:
        listed = sorted(drops[split].items())
        write_json(store, file := work_file(digest(listed), "drops"), listed)
        return search.splits[split][0], file

    files = dict(for_each(store, write, list(drops)))
    return {"duplicates": len(overlap.duplicates[0]), "eval_prompts": len(overlap.eval_prompts[0]), "drops": files}


def read_drops(job: Job, work: Work, split: str) -> Drops:
    return {
        at: (reason, detail)
        for file in work.drops.get(split, ())
        for at, (reason, detail) in read_json(job.store, file)
    }
