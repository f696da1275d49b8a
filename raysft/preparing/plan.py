"""What a run has settled before any task starts: the recipe, the tokenizer, the steps, and the units to read."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

from raysft.curation.steps import Step, row_edit, steps_of
from raysft.errors import RaysftError, UsageError
from raysft.formats.entries import parse_split
from raysft.preparing.revisions import revision_of
from raysft.reading.listing import list_source
from raysft.reading.splits import read_splits
from raysft.reading.units import Unit, plan_units
from raysft.recipe.recorded import recorded
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source
from raysft.samples.builder import SampleBuilder
from raysft.store.manifest import checksum, digest
from raysft.store.work import Folder, MemoryFolder
from raysft.tokenizing.finding import find_model, no_template
from raysft.tokenizing.model_files import ModelFiles, load_model_files
from raysft.types import Chat

_NO_BEARING_ON_SHARDS = {"model", "out", "sources", "eval", "max_rejects", "overwrite", "address", "train", "date"}


@dataclass(frozen=True)
class Job:
    """All that a task needs beside its unit. It is sent to each worker once."""

    recipe: Recipe
    model: ModelFiles | None
    """None where records are only parsed."""
    options: dict[str, Any]
    """All but the input that decides the shards."""
    steps: Mapping[str, list[Step]]
    """By source name."""
    revision: int
    folder: Folder = field(default_factory=MemoryFolder)
    drops: Mapping[str, list[str]] = field(default_factory=dict)
    """For each split that loses records to a search across splits, the work files that list them."""

    @cached_property
    def key(self) -> str:
        return digest(["0.1.0" if self.revision == 1 else self.revision, self.options])

    def name(self, source: Source, content: Any) -> str:
        """A name for some content of a source, which changes with anything that bears on its result."""
        own, steps = recorded(source, {"path", "weight"}), self.steps[source.name]
        fingerprints = [[step.name, step.fingerprint] for step in steps]
        return digest([self.key, own, source.name, self.recipe.is_eval(source), content, *fingerprints])

    def unit_name(self, unit: Unit) -> str | None:
        """Made without reading the files: it trusts their sizes and times. A Dataset's unit has none."""
        inputs = [(ascii(file.name), file.size, file.modified_ns) for file in unit.files]
        return self.name(unit.source, [inputs, unit.kind, unit.start, unit.end]) if inputs else None


def file_units(recipe: Recipe) -> list[Unit]:
    """The units of every source but the user's Datasets, which get theirs once Ray runs."""
    if not recipe.sources:
        raise UsageError("no data is named. Give a SOURCE, or `sources:` in the recipe.")
    if both := {source.name for source in recipe.sources} & {source.name for source in recipe.eval}:
        raise UsageError(f"{min(both)} is both training and evaluation data. To hold part out, use --eval-fraction.")
    sources = [source for source in recipe.all_sources if source.dataset is None]
    return [unit for source in sources for unit in plan_units(source, list_source(source), recipe)]


def make_job(recipe: Recipe, units: list[Unit], date: str | None = None, needs_model: bool = False) -> Job:
    """`date` is that of the store as it stands, which a recipe without one keeps."""
    today = recipe.date or (datetime.date.fromisoformat(date) if date else datetime.date.today())
    steps, revision = {source.name: steps_of(source, recipe) for source in recipe.all_sources}, revision_of(recipe)
    # Tasks get the recipe, and must not get the user's Datasets with it.
    bare = {side: [without_dataset(one) for one in getattr(recipe, side)] for side in ("sources", "eval")}
    recipe = recipe.model_copy(update={"date": today, **bare})
    options = recorded(recipe, _NO_BEARING_ON_SHARDS)
    if recipe.model is None and not needs_model:
        return Job(recipe, None, options, steps, revision)
    found = find_model(recipe)
    if not found.renders_chats and _has_chats(units, recipe, steps):
        raise no_template(recipe.model)
    model = load_model_files(recipe, found)
    options["tokenizer"] = digest([checksum(model.files[model.tokenizer_file]), model.variables])
    options["chat_template"] = digest(model.templates) if model.templates else recipe.chat_template
    if any("strftime_now" in source for source in model.templates.values()):
        options["date"] = today.isoformat()
    return Job(recipe, model, options, steps, revision)


def without_dataset(source: Source) -> Source:
    return source.model_copy(update={"dataset": None})


def _has_chats(units: list[Unit], recipe: Recipe, steps: Mapping[str, list[Step]]) -> bool:
    for name, unit in {unit.source.name: unit for unit in reversed(units)}.items():
        for split in islice(read_splits(unit, recipe), 1):
            entries = parse_split(split, unit.source, recipe, row_edit(steps[name]))
            if any(isinstance(entry.record, Chat) for entry in islice(entries, 100)):
                return True
    return False


_builders: dict[str, SampleBuilder] = {}


def builder_of(job: Job) -> SampleBuilder:
    """Loading the tokenizer takes a second, so a process keeps the last job's."""
    if job.model is None:
        raise RaysftError("this needs a tokenizer. Give --model.")
    if job.key not in _builders:
        _builders.clear()
        _builders[job.key] = SampleBuilder(job.model, job.recipe)
    return _builders[job.key]
