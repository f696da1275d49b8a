"""List a store's samples in the order in which a run trains on them, for `raysft export --steps`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from raysft.inspecting.lookup import read_columns
from raysft.loading.fetches import fetch_of, pack_ids, read_groups, take_rows
from raysft.loading.plan import Plan
from raysft.objectives import OBJECTIVES
from raysft.store.export import sample_rows
from raysft.store.reader import Store
from raysft.store.shards import from_table


def trained_rows(plan: Plan, steps: int) -> Iterator[dict[str, Any]]:
    """Yield a row for each sample of the first steps, with its `step` and `pack`."""
    store = plan.store
    groups_before_pack = _groups_before_each_pack(store)
    for fetched_steps in plan.fetches(range(steps)):
        fetch = fetch_of(plan, fetched_steps)
        table = read_groups(fetch)
        ids_in_table = pack_ids(fetch)
        for step, ids in zip(fetched_steps, fetch.steps, strict=True):
            packs = from_table(take_rows(table, ids_in_table.searchsorted(ids)))
            for pack_id, pack in zip(ids.tolist(), packs, strict=True):
                samples = list(pack.samples())
                for sample in samples:
                    if sample.group is not None:  # a pack numbers its groups from 0, and a row through the whole store
                        sample.group += int(groups_before_pack[pack_id])
                for row in sample_rows(store, samples):
                    yield row | {"step": step, "pack": pack_id}


def _groups_before_each_pack(store: Store) -> np.ndarray:
    group_counts = [np.zeros(1, np.int64)]
    if OBJECTIVES[store.objective].has_groups:
        group_counts += [table["groups"].to_numpy() for table in read_columns(store, store.shards(), ["groups"])]
    return np.concatenate(group_counts).cumsum()
