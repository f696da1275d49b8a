"""The steps that look across splits: duplicates, and training prompts that evaluation shares.

Each task reads every split's keys, 40 bytes a record, and keeps its own part of the prompts. No shuffle is needed, so
nothing waits for actors that a small cluster has no CPU for, and the answer does not depend on the cluster.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raysft import storage
from raysft.pipeline.job import Job, Work
from raysft.pipeline.keys import KEY, Overlap
from raysft.pipeline.split import Drops
from raysft.store.manifest import digest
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


def removes_records(job: Job) -> bool:
    return job.recipe.dedup or (bool(job.recipe.eval) and not job.recipe.keep_eval_prompts)


def parts_for(key_bytes: int) -> int:
    return 1 + key_bytes // KEY.itemsize // PART_RECORDS


def search_part(search: Search, part: int) -> dict[str, Any]:
    """The counts of one part, and for each split that loses records, the work file that lists them."""
    store, recipe = search.job.store, search.job.recipe

    def read(split: tuple[str, bool]) -> tuple[bytes, bool]:
        return storage.read_bytes(storage.join(store, work_file(split[0], "keys"))), split[1]

    overlap = Overlap(for_each(store, read, search.splits), part, search.parts)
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


def combine(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    drops: dict[str, list[str]] = {}
    for part in parts:
        for split, file in part["drops"].items():
            drops.setdefault(split, []).append(file)
    return {"drops": drops, **{name: sum(part[name] for part in parts) for name in ("duplicates", "eval_prompts")}}


def read_drops(job: Job, work: Work, split: str) -> Drops:
    return {
        at: (reason, detail)
        for file in work.drops.get(split, ())
        for at, (reason, detail) in read_json(job.store, file)
    }
