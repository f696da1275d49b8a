"""`raysft.pipeline` does the work of `prepare`, but gives its packs as a lazy Ray Dataset and writes no store."""

import atexit
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from raysft.cluster.choosing import Executors
from raysft.cluster.connecting import connect
from raysft.cluster.output import RELAY
from raysft.console import say
from raysft.errors import UsageError
from raysft.formats.load_recipe import load_recipe
from raysft.preparing.inputs.doubts import check_doubts
from raysft.preparing.inputs.where_keys import check_where_keys
from raysft.preparing.plan import Job, builder_of, file_units, make_job
from raysft.preparing.run import run_in_memory, with_datasets, with_line_numbers
from raysft.preparing.searches.shares import read_drops
from raysft.preparing.sinks import to_dataset
from raysft.preparing.split import process_split
from raysft.reading.splits import Split
from raysft.reading.units import Unit
from raysft.recipe.schema import Recipe
from raysft.store.shards import empty_table
from raysft.store.summary import reason_lines
from raysft.types import Side

if TYPE_CHECKING:
    import ray.data

_REASONS_SHOWN = 3
_connection = ExitStack()


def keep_connected(address: str | None) -> None:
    """Join or start Ray for as long as the process lasts, since a lazy Dataset runs after its maker has returned."""
    _connection.enter_context(connect(address))
    atexit.register(_connection.close)


def pipeline(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | Recipe | None = None, side: Side = "train", **overrides: Any
) -> "ray.data.Dataset":
    """Return a Dataset with a row for each pack of one side, in the columns of a store's shards. It writes nothing.

    Nothing is tokenized until it is read. If Ray is not running, it is started, and lasts as long as the process.

    Example:
        packs = raysft.pipeline(sources=["chats.jsonl"], model="HuggingFaceTB/SmolLM2-135M-Instruct")
        print(packs.count())
    """
    from raysft.cluster.ray_data import over_splits

    recipe = load_recipe(recipe, **overrides)
    if any(source.weight is not None or source.repeat > 1 for source in recipe.sources):
        raise UsageError("mixing by weight or `repeat` needs a store. Use raysft.prepare.")
    units = file_units(recipe)
    job = make_job(recipe, units)
    for warning in builder_of(job).warnings():
        say(f"Warning: {warning}")
    keep_connected(recipe.address)

    with ExitStack() as stack:
        executors = Executors(stack, recipe)
        units = with_datasets(units, recipe, executors)
        if recipe.removes_records:
            job = run_in_memory(job, units, executors).search()
        else:
            check_where_keys(job, units, executors)
            check_doubts(job, units)
        units = [unit for unit in units if _feeds_side(unit, side, recipe)]
        units = with_line_numbers(units, executors)
    if not units:
        raise UsageError(f"the recipe has no {side} data. Give it `eval` or `eval_fraction`.")

    first, *others = over_splits(partial(_pack_split, side), job, units, job.recipe, as_tables=True)
    return first.union(*others) if others else first


def _feeds_side(unit: Unit, side: Side, recipe: Recipe) -> bool:
    if recipe.is_eval(unit.source):
        return side == "eval"
    return side == "train" or recipe.eval_fraction > 0


def _pack_split(side: Side, job: Job, unit_index: int, unit: Unit, split: Split) -> Iterator[pa.Table]:
    """Yield the split's packs of one side. This runs in a Ray task."""
    name, split = job.named(unit.source, split)
    result = process_split(job, unit.source, split, read_drops(job, name), to_dataset)
    if any("images" in shard.packs.column_names for shard in result.shards):
        raise UsageError(f"{unit.source.name} has images, which only a store holds. Use raysft.prepare.")
    for line in reason_lines(result.tally, _REASONS_SHOWN):
        say(f"{RELAY}{line}")
    tables = [shard.packs for shard in result.shards if shard.side == side]
    if tables:
        yield from tables
    else:
        yield empty_table(job.recipe.objective)
