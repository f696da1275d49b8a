"""The search for exact duplicates. It always counts them, and under `dedup` it leaves out all but the first of each.

One task can search the keys of a few million records. Past that, a first stage sends the keys to shares by their hash,
and a second searches each share.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.accounting.tally import EXAMPLES
from raysft.cluster.executor import Executor
from raysft.curation.keys import KEY, decode_file_names, decode_keys
from raysft.curation.sorted_hashes import SortedHashes, opens_group
from raysft.preparing.plan import Job
from raysft.preparing.searches.shares import Collision, DropFiles, FileLine, SentRows, Shares, read_drops
from raysft.ragged import Indices
from raysft.store.work import read_sealed, work_file
from raysft.types import Omission

PART_RECORDS = 2_000_000
"""This search holds nothing but keys, so its shares have this many records in place of `SHARE_RECORDS`."""


class _Stage(NamedTuple):
    shares: Shares
    sent: Sequence[SentRows]
    """The keys by their hash. This is empty where one task searches them all."""


class _Duplicates(NamedTuple):
    """What one task found."""

    total: int
    examples: list[Collision]
    drop_files: DropFiles


def parts_for(key_bytes: int) -> int:
    """Return how many tasks it takes to search this many bytes of keys."""
    return 1 + key_bytes // KEY.itemsize // PART_RECORDS


def find_duplicates(shares: Shares, executor: Executor) -> dict[str, Any]:
    """Return JSON with the number of `duplicates`, their first `examples`, and the `drops` files of each split.

    Its `eval_prompts` are empty. The run fills them in from a later search.
    """
    label = "duplicates to be counted"
    sent = []
    if len(shares.all) > 1:
        sent = executor.map(send_keys, shares, shares.all, label)
    results = executor.map(_search_share, _Stage(shares, sent), shares.all, label)
    examples = sorted(example for result in results for example in result.examples)[:EXAMPLES]
    return {
        "drops": shares.with_drops(result.drop_files for result in results).job.drops,
        "examples": {"duplicates": [example.to_json() for example in examples], "eval_prompts": []},
        "duplicates": sum(result.total for result in results),
        "eval_prompts": 0,
    }


def send_keys(shares: Shares, share: int) -> SentRows:
    keys = shares.read_keys(shares.splits_in(share))
    return shares.send_by_hash(keys, keys["high"])


def find_copies(keys: NDArray) -> tuple[Indices, Indices]:
    """Return the index of each key that equals an earlier one, and for each the index of the first that it equals."""
    # Sorting half of each hash is quick, and leaves only a few suspects to be compared in full.
    ordered = np.sort(keys["high"])
    repeated = SortedHashes(ordered[~opens_group(ordered)])
    suspects, _ = repeated.find(keys["high"])
    # A held-out record is no copy of a training record: evaluation keeps it, and the search for shared questions
    # drops the other.
    identities = np.stack([keys[column][suspects] for column in ("high", "low", "held_out")], axis=1)
    _, first_of_group, group_of_suspect = np.unique(identities, axis=0, return_index=True, return_inverse=True)
    originals = suspects[first_of_group[group_of_suspect.reshape(-1)]]
    is_copy = suspects != originals
    return suspects[is_copy], originals[is_copy]


def _search_share(stage: _Stage, share: int) -> _Duplicates:
    shares = stage.shares
    keys = shares.receive(stage.sent, share, KEY) if stage.sent else shares.read_keys(shares.splits_in(share))
    copy_indices, original_indices = find_copies(keys)
    copies = keys[copy_indices]
    originals = keys[original_indices]
    locate = shares.locator()

    def location_of(key: np.void) -> FileLine:
        return locate(int(key["split"]), int(key["file"]), int(key["line"]))

    drops: defaultdict[int, dict[int, Omission]] = defaultdict(dict)
    if shares.job.recipe.dedup:
        for copy, original in zip(copies, originals, strict=True):
            omission = Omission("duplicate", f"it repeats {location_of(original)}.")
            drops[int(copy["split"])][int(copy["number"])] = omission
    examples = [
        Collision(int(copy["split"]), int(copy["number"]), location_of(copy), location_of(original))
        for copy, original in zip(copies[:EXAMPLES], originals[:EXAMPLES], strict=True)
    ]
    return _Duplicates(len(copies), examples, shares.write_drops(drops))


def dropped_lines(job: Job) -> dict[tuple[str, int], Omission]:
    """Return why each record that any search leaves out is left out, by its file and line."""
    dropped = {}
    for split in job.drops:
        keys_file = read_sealed(job.folder, work_file(split, "keys"))
        file_names = decode_file_names(keys_file)
        keys = decode_keys([(0, keys_file)])
        for number, omission in read_drops(job, split).items():
            key = keys[number]
            dropped[file_names[key["file"]], int(key["line"])] = omission
    return dropped
