"""`raysft convert messages` writes the records that `prepare` would tokenize, as OpenAI messages.

It reads the input twice. The first pass checks it and finds the duplicates, as `validate` does. The second makes each
split's rows, with `message_rows.py`. Splits finish in any order, so their rows wait in a temporary file, the spool,
until they can be written in the order of the input.
"""

import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from raysft.cluster.choosing import Executors
from raysft.cluster.executor import FinishedSplit
from raysft.curation.keys import SplitKeys
from raysft.errors import RaysftError, Reject
from raysft.interop.message_rows import MessageRow, as_rows, finish_row, has_images, parquet_schema
from raysft.preparing.account import Account
from raysft.preparing.curating import curated_batches, hash_and_drop
from raysft.preparing.plan import Job, file_units, make_job
from raysft.preparing.run import run_in_memory, with_datasets
from raysft.preparing.searches.shares import read_drops
from raysft.preparing.sinks import to_tally
from raysft.reading.splits import Split
from raysft.reading.units import Unit
from raysft.recipe.schema import Recipe
from raysft.store.output_checks import check_output_file
from raysft.store.row_files import is_parquet, write_rows
from raysft.types import Chat, Side


def convert_to_messages(recipe: Recipe, to: str, side: Side, prefer_here: bool = False) -> tuple[Account, int]:
    """Write one side's records to the file `to`. Return the run's account, and the number of rows."""
    recipe = recipe.model_copy(update={"model": None})
    units = file_units(recipe)
    inputs = [file.location for unit in units for file in unit.files]
    inputs += [benchmark.path for benchmark in recipe.decontaminate]
    inputs += [source.scores for source in recipe.all_sources if source.scores]
    check_output_file(to, inputs)

    with ExitStack() as stack:
        executors = Executors(stack, recipe, prefer_here=prefer_here)
        spool = stack.enter_context(tempfile.TemporaryFile())
        run = run_in_memory(make_job(recipe, units), with_datasets(units, recipe, executors), executors)
        account = run.finish(to_tally, "Checking")
        failure = account.failure()
        if failure:
            raise RaysftError(failure)

        executor = executors.for_work(run.units)
        splits = executor.map_splits(_rows_of_split, (run.job, side), run.units, run.job.recipe)
        offsets, keys = _fill_spool(spool, splits, for_parquet=is_parquet(to))
        if not keys:
            raise RaysftError(f"no record is on the {side} side. Check --side, --eval and --eval-fraction.")
        rows = _read_spool(spool, offsets, for_parquet=is_parquet(to))
        return account, write_rows(to, rows, parquet_schema(keys))


def _rows_of_split(job_and_side: tuple[Job, Side], unit: Unit, split: Split) -> list[MessageRow]:
    """Return the rows of a split's records that are kept and are on this side. This runs as a task."""
    job, side = job_and_side
    split_name, split = job.named(unit.source, split)
    recipe = job.recipe.with_options_of(unit.source)
    is_held_out = job.holding_out(unit.source)
    wants_held_out = side == "eval"
    batches = hash_and_drop(
        job, unit.source, curated_batches(job, unit.source, split), SplitKeys(), read_drops(job, split_name)
    )

    rows = []
    for batch in batches:
        for file, line, record in batch.all_entries():
            if isinstance(record, Reject) or is_held_out(record) != wants_held_out:
                continue
            extra_keys: dict[str, Any] = {}
            if not isinstance(record, Chat) and record.score is not None:
                extra_keys["label"] = bool(record.score)
            extra_keys["source"] = _shareable_name(file)
            extra_keys["line"] = line
            rows += [row | extra_keys for row in as_rows(record, recipe)]
    return rows


def _shareable_name(file: str) -> str:
    """Return a file's name without the folders of this machine."""
    if not os.path.isabs(file):
        return file
    if Path(file).is_relative_to(Path.cwd()):
        return os.path.relpath(file)
    return os.path.basename(file)


def _fill_spool(
    spool: IO[bytes], splits: Iterable[FinishedSplit[list[MessageRow]]], *, for_parquet: bool
) -> tuple[list[int], set[str]]:
    """Write each split's rows to the spool. Return their offsets in the order of the input, and all the rows' keys."""
    offsets = {}
    keys: set[str] = set()
    for finished in splits:
        rows = finished.result
        if for_parquet and any(map(has_images, rows)):
            raise RaysftError("a record has an image, and a Parquet file's `content` is text. Give --to a .jsonl file.")
        keys.update(*rows)
        offsets[finished.unit, finished.split] = spool.tell()
        pickle.dump(rows, spool)
    return [offsets[position] for position in sorted(offsets)], keys


def _read_spool(spool: IO[bytes], offsets: list[int], *, for_parquet: bool) -> Iterator[MessageRow]:
    for offset in offsets:
        spool.seek(offset)
        for row in pickle.load(spool):
            yield finish_row(row, for_parquet=for_parquet)
