"""The packs of a training step, from the plan or from a run's own record."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from raysft import files
from raysft.console import counted, say
from raysft.errors import RaysftError, UsageError
from raysft.inspecting.lookup import read_columns
from raysft.loading.fetches import fetch_of, pack_ids, read_groups, take
from raysft.loading.plan import Plan
from raysft.objectives import OBJECTIVES
from raysft.recipe.training import TrainOptions
from raysft.store.export import sample_rows
from raysft.store.reader import Store
from raysft.store.shards import from_table


@dataclass(frozen=True)
class StepPacks:
    title: str
    ranks: list[list[int]]
    """The pack ids of each worker. A step from the plan has them all in one list."""


def planned_step(store: Store, step: int, options: TrainOptions) -> StepPacks:
    size = options.step_packs(1, store.samples_per_pack())
    plan = Plan(store, size, seed=options.seed, weights=options.weights, mix_by=options.mix_by)
    title = (
        f"step {step}, in epoch {step // plan.steps_per_epoch + 1:,} ({counted(plan.steps_per_epoch, 'step')} each), "
        f"with global batch {size} and seed {plan.seed}"
    )
    return StepPacks(title, [plan.packs(step)])


def trained_rows(plan: Plan, steps: int) -> Iterator[dict[str, Any]]:
    """The samples of the first steps as `export` writes them, in the order of training, with `step` and `pack`."""
    store = plan.store
    tables = read_columns(store, store.shards(), ["groups"]) if OBJECTIVES[store.objective].has_groups else []
    first_groups = np.concatenate([[0], *(table["groups"].to_numpy() for table in tables)]).cumsum()
    for stretch in plan.fetches(range(steps)):
        fetch = fetch_of(plan, stretch)
        table, held = read_groups(fetch), pack_ids(fetch)
        for step, ids in zip(stretch, fetch.steps, strict=True):
            for pack_id, pack in zip(ids.tolist(), from_table(take(table, held.searchsorted(ids))), strict=True):
                samples = list(pack.samples())
                for sample in samples:
                    if sample.group is not None:
                        sample.group += int(first_groups[pack_id])
                yield from (row | {"step": step, "pack": pack_id} for row in sample_rows(store, samples))


def logged_step(store: Store, step: int, run: str) -> StepPacks:
    """What the run logged. A step that it has not logged is planned with its newest checkpoint's settings."""
    from raysft.training.reporting.metrics import METRICS
    from raysft.training.saving.checkpoints import latest_state

    folder, shown = files.locate(run), files.redact(run)
    if not files.info(files.join(folder, METRICS)):
        raise UsageError(f"{shown} has no {METRICS}, so it is not a run. Give the folder of `raysft train --out`.")
    event = _event(files.read_bytes(files.join(folder, METRICS)), step)
    state = (latest_state(folder) or {}).get("data")
    if state and state["fingerprint"] != store.fingerprint:
        raise RaysftError(
            f"{shown} was trained on another store, or this one has changed since, so its pack ids mean other packs. "
            "Name the store that it was trained on."
        )
    if event:
        if not state:
            say(f"{shown} has no checkpoint, so nothing confirms that it was trained on this store.")
        return StepPacks(f"step {step} of {shown}, with loss {event['loss']:.4f}", event["ranks"])
    if not state:
        raise RaysftError(
            f"{shown} has not logged step {step}, and has no checkpoint. In place of --run, give its --global-batch, "
            "and its --seed, --weight and --mix-by if it had any."
        )
    settings = {key: state[key] for key in ("global_batch", "seed", "weights", "mix_by")}
    planned = planned_step(store, step, TrainOptions(**settings))
    return StepPacks(f"{planned.title}; {shown} has not logged it", planned.ranks)


def _event(log: bytes, step: int) -> dict[str, Any] | None:
    for line in reversed(log.splitlines()):
        if b"%d" % step in line:
            with suppress(orjson.JSONDecodeError):  # a line that is still being written
                if (event := orjson.loads(line)).get("step") == step:
                    return dict(event)
    return None
