"""This module holds `raysft.read`, which gives a source's rows as a lazy Ray Dataset."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import orjson
import pyarrow as pa

from raysft.cluster.choosing import Executors
from raysft.curation.steps import Step, row_edit
from raysft.errors import Reject, Skip, UsageError
from raysft.formats.load_recipe import load_recipe
from raysft.preparing.inputs.placed_rows import UNREADABLE
from raysft.preparing.inputs.row_json import encode_row
from raysft.preparing.inputs.where_keys import check_where_keys
from raysft.preparing.pipeline import keep_connected
from raysft.preparing.plan import Job, file_units, make_job
from raysft.preparing.run import with_datasets, with_line_numbers
from raysft.reading.excerpts import edited_rows_of
from raysft.reading.splits import Split
from raysft.reading.units import Unit
from raysft.recipe.source import Source

if TYPE_CHECKING:
    import ray.data

_SCHEMA = pa.schema({"source": pa.string(), "line": pa.int64(), "record": pa.large_string()})
_KEYS_FOR_RECORDS = ("weight", "take", "repeat", "train_on", "template_variables", "role_names")
"""`read` refuses these keys, and the key of any record step."""


def read(source: str | os.PathLike[str] | Mapping[str, Any], **keys: Any) -> "ray.data.Dataset":
    """Return a lazy Dataset of a source's records, in order, with the columns `source` (its file), `line` and `record`.

    `record` is JSON text, so its keys keep their order and no schema is forced on it. A Dataset with these columns is a
    source whose records keep their files and lines. The source's `transform` and `where` apply, and `keys` are recipe
    keys such as `address`. A line that cannot be read comes as `{"raysft_unreadable": ...}`, which `prepare` rejects.

    Example:
        rows = raysft.read("chats.jsonl").filter(lambda row: "lorem ipsum" not in row["record"])
        raysft.prepare(sources=[rows], model="HuggingFaceTB/SmolLM2-135M-Instruct", out="store")
    """
    from raysft.cluster.ray_data import over_splits

    recipe = load_recipe(sources=[source], **keys)
    units = file_units(recipe)
    job = make_job(recipe.model_copy(update={"model": None, "decontaminate": []}), units)
    _refuse_keys_for_records(recipe.sources[0], job.steps[recipe.sources[0].name])
    keep_connected(recipe.address)
    with ExitStack() as stack:
        executors = Executors(stack, recipe)
        units = with_line_numbers(with_datasets(units, recipe, executors), executors)
        check_where_keys(job, units, executors)
    if not units:
        raise UsageError(f"{recipe.sources[0].name} holds no records.")
    # Each unit is read and turned into rows by one task, so that the rows keep the order of the files.
    units = [replace(unit, streamed=False) for unit in units]
    (dataset,) = over_splits(_split_as_table, job, units, job.recipe, as_tables=True)
    dataset.context.execution_options.preserve_order = True
    return dataset


def _refuse_keys_for_records(source: Source, steps: list[Step]) -> None:
    keys = [key for key in _KEYS_FOR_RECORDS if key in source.model_fields_set]
    keys += [step.name for step in steps if step.takes == "records"]
    if keys:
        raise UsageError(f"`read` gives rows, and `{keys[0]}` is for records. Give it to `prepare`, with the Dataset.")


def _split_as_table(job: Job, unit_index: int, unit: Unit, split: Split) -> Iterator[pa.Table]:
    edit = row_edit(job.steps[unit.source.name], split)
    table_rows = []
    for excerpt in split.excerpts:
        for line, row in edited_rows_of(excerpt, job.recipe.limits, edit):
            data, row = encode_row(row)
            if isinstance(row, Skip):
                continue
            if isinstance(row, Reject):
                data = orjson.dumps({UNREADABLE: {"reason": row.reason, "detail": row.detail}})
            table_rows.append({"source": excerpt.name, "line": line, "record": data})
    yield pa.Table.from_pylist(table_rows, _SCHEMA)
