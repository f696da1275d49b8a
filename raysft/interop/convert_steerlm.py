"""`raysft convert steerlm` turns OpenAssistant trees into NeMo's training and validation files.

The trees are shuffled, and the shuffle needs only their number. So tasks flatten each tree to its lines of output, and
the driver keeps those in a temporary file, the spool, until it has counted the trees.
"""

import json
import random
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import orjson

from raysft import files
from raysft.cluster.checks import check_writable
from raysft.cluster.choosing import Executors
from raysft.cluster.executor import FinishedSplit
from raysft.curation.steps import row_edit
from raysft.errors import RaysftError, Reject
from raysft.formats.context import context_of
from raysft.formats.records.openassistant import is_tree
from raysft.formats.records.steerlm import nemo_records
from raysft.formats.row_parser import as_row
from raysft.preparing.plan import Job, file_units, make_job
from raysft.preparing.run import with_line_numbers
from raysft.reading.excerpts import rows_of
from raysft.reading.splits import Split
from raysft.reading.units import Unit
from raysft.recipe.schema import Recipe


@dataclass
class Conversion:
    """What a conversion wrote, for the command's summary."""

    trees: int
    lines: dict[str, int]
    """The number of records in each file that was written."""
    languages: set[str]
    refusals: Counter[str]
    """How many rows were refused for each reason. They are listed in `PREFIX_rejects.jsonl`."""


@dataclass(frozen=True)
class _Refusal:
    """A line of the file of rejects, whose keys are these fields."""

    source: str
    line: int
    reason: str
    detail: str


@dataclass
class _FlattenedSplit:
    trees: list[bytes] = field(default_factory=list)
    """The lines of each tree. A tree that gives none still counts."""
    languages: set[str] = field(default_factory=set)
    refusals: list[_Refusal] = field(default_factory=list)


class _SpooledTree(NamedTuple):
    offset: int
    size: int


@dataclass
class _Spooled:
    """The trees and refusals of the whole input, in its order."""

    trees: list[_SpooledTree] = field(default_factory=list)
    languages: set[str] = field(default_factory=set)
    refusals: list[_Refusal] = field(default_factory=list)


def convert_to_steerlm(recipe: Recipe, prefix: str, ratio: float, seed: int) -> Conversion:
    """Convert the recipe's one source. `ratio` is the share of the trees that go to `PREFIX_train.jsonl`."""
    recipe = recipe.model_copy(update={"model": None, "eval": []})
    units = file_units(recipe)
    job = make_job(recipe, units)
    check_writable(_output_folder(prefix))

    with ExitStack() as stack:
        executors = Executors(stack, recipe)
        spool = stack.enter_context(tempfile.TemporaryFile())
        executor = executors.for_work(units)
        splits = executor.map_splits(_flatten_split, job, with_line_numbers(units, executors), job.recipe)
        spooled = _fill_spool(spool, splits)
        if spool.tell() == 0:
            raise _nothing_to_write(recipe.sources[0].name, spooled.refusals)

        trees = spooled.trees
        random.Random(seed).shuffle(trees)
        train_count = int(len(trees) * ratio)
        line_counts = {}
        for suffix, side_trees in (("train", trees[:train_count]), ("val", trees[train_count:])):
            file = stack.enter_context(files.open_write(_output_location(prefix, suffix)))
            line_counts[output_name(prefix, suffix)] = _copy_trees(spool, side_trees, file)

    _write_rejects(_output_location(prefix, "rejects"), spooled.refusals)
    reasons = Counter(refusal.reason for refusal in spooled.refusals)
    return Conversion(trees=len(trees), lines=line_counts, languages=spooled.languages, refusals=reasons)


def _flatten_split(job: Job, unit: Unit, split: Split) -> _FlattenedSplit:
    """Turn each tree of a split into its lines of output. This runs as a task."""
    context = context_of(unit.source, job.recipe)
    edit = row_edit(job.steps[unit.source.name])
    flattened = _FlattenedSplit()
    for excerpt in split.excerpts:
        rows: Iterator[tuple[int, Any]] = rows_of(excerpt, job.recipe.limits)
        if edit:
            rows = edit(excerpt.name, rows)
        for line, raw_row in rows:
            try:
                row = as_row(raw_row, context)
                if not _is_from_openassistant(row):
                    raise Reject("unknown_format", "it is no OpenAssistant tree: it has no `prompt` or `replies`.")
                flattened.trees.append(b"")  # the tree takes part in the shuffle even if it is refused below
                records, languages = nemo_records(row, context)
                lines = [json.dumps(record, ensure_ascii=False).encode() + b"\n" for record in records]
                flattened.trees[-1] = b"".join(lines)
                flattened.languages |= languages
            except Reject as refusal:
                flattened.refusals.append(_Refusal(excerpt.name, line, refusal.reason, refusal.detail))
    return flattened


def _is_from_openassistant(row: dict[str, Any]) -> bool:
    return is_tree(row) or ("role" in row and "text" in row) or "message_tree_id" in row


def _fill_spool(spool: IO[bytes], splits: Iterable[FinishedSplit[_FlattenedSplit]]) -> _Spooled:
    """Write the trees to the spool as their splits finish, which may be in any order."""
    spooled = _Spooled()
    trees_by_split = {}
    refusals_by_split = {}
    for finished in splits:
        flattened = finished.result
        trees = []
        offset = spool.tell()
        for text in flattened.trees:
            trees.append(_SpooledTree(offset, len(text)))
            offset += len(text)
        spool.writelines(flattened.trees)
        position = (finished.unit, finished.split)
        trees_by_split[position] = trees
        refusals_by_split[position] = flattened.refusals
        spooled.languages |= flattened.languages

    for position in sorted(trees_by_split):
        spooled.trees += trees_by_split[position]
        spooled.refusals += refusals_by_split[position]
    return spooled


def _nothing_to_write(source_name: str, refusals: list[_Refusal]) -> RaysftError:
    message = f"{source_name} has no OpenAssistant tree with a reply."
    if refusals:
        first = refusals[0]
        message += f" The first refusal: {first.source}:{first.line}: {first.detail}"
    return RaysftError(message)


def _copy_trees(spool: IO[bytes], trees: list[_SpooledTree], file: IO[bytes]) -> int:
    """Copy these trees from the spool to the file, and return the number of lines."""
    lines = 0
    for tree in trees:
        spool.seek(tree.offset)
        text = spool.read(tree.size)
        file.write(text)
        lines += text.count(b"\n")
    return lines


def _write_rejects(location: str, refusals: list[_Refusal]) -> None:
    if refusals:
        files.write_bytes(location, b"".join(orjson.dumps(refusal) + b"\n" for refusal in refusals))
    else:
        files.delete(location)  # an earlier run may have left one


def output_name(prefix: str, suffix: str) -> str:
    """Return the name of `PREFIX_SUFFIX.jsonl` as it is shown to the user, with no credentials."""
    return files.redact(_output_path(prefix, suffix))


def _output_location(prefix: str, suffix: str) -> str:
    return files.locate(_output_path(prefix, suffix))


def _output_path(prefix: str, suffix: str) -> str:
    if not files.is_url(prefix):
        return f"{prefix}_{suffix}.jsonl"
    base, question_mark, query = prefix.partition("?")
    return f"{base}_{suffix}.jsonl{question_mark}{query}"


def _output_folder(prefix: str) -> str:
    """Return the location of the output files without the file's name. A URL keeps its query."""
    return re.sub(r"/[^/?]*(\?\w+=.*)?$", r"/\1", _output_location(prefix, "train"), count=1)
