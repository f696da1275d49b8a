"""`raysft.pipeline`: packs straight from raw files, as a lazy Ray Dataset with no store."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from raysft.console import say
from raysft.errors import UsageError
from raysft.pipeline.chatter import RELAY
from raysft.pipeline.job import Job, Work, builder_of, make_job, plan_works
from raysft.pipeline.split import process_split
from raysft.pipeline.tasks import over_splits, with_datasets, with_line_numbers
from raysft.reading.splits import Split
from raysft.recipe.load import load_recipe
from raysft.recipe.schema import Recipe
from raysft.samples import readiness
from raysft.store.shards import to_table
from raysft.store.summary import reason_lines
from raysft.types import Side

_session = ExitStack()


def pipeline(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | Recipe | None = None, side: Side = "train", **overrides: Any
) -> Any:
    """A `ray.data.Dataset` with a row for each pack of one side, in the columns of a store's shards.

    Nothing is tokenized until it is read. Where Ray is not running, it is started, and lasts as long as the process.
    """
    import atexit

    from raysft.pipeline.cluster import connect

    loaded = load_recipe(recipe, **overrides)
    if loaded.dedup or any(source.weight is not None for source in loaded.sources):
        raise UsageError("removing duplicates and mixing by weight need a store. Use raysft.prepare.")
    works = plan_works(loaded)
    job = make_job(loaded, works)
    for warning in readiness.warnings(builder_of(job)):
        say(f"Warning: {warning}")
    if loaded.eval and side == "train" and not loaded.keep_eval_prompts:
        say("Warning: without a store, training records whose prompt is in the evaluation data are not removed.")
    _session.enter_context(connect(loaded.address))
    atexit.register(_session.close)

    def packs(job: Job, at: int, work: Work, split: Split) -> Iterator[pa.Table]:
        result = process_split(job, work, split, {}, lambda its_side, made: to_table(made if its_side == side else []))
        for line in reason_lines(result.tally, 3):
            say(f"{RELAY}{line}")
        yield from result.emitted or [to_table([])]

    def has_side(work: Work) -> bool:
        return not work.is_eval if side == "train" else work.is_eval or loaded.eval_fraction > 0

    wanted = with_line_numbers([work for work in with_datasets(works, loaded) if has_side(work)])
    if not wanted:
        raise UsageError(f"the recipe has no {side} data. Give it `eval` or `eval_fraction`.")
    first, *others = over_splits(job, dict(enumerate(wanted)), packs, last=True)
    return first.union(*others) if others else first
