"""What a run has settled before any task starts: the recipe, the tokenizer, and the work to do."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from raysft import __version__
from raysft.errors import RaysftError, UsageError
from raysft.formats.entries import parse_split
from raysft.reading.files import list_source
from raysft.reading.splits import Split, read_splits
from raysft.reading.units import Unit, plan_units
from raysft.recipe.reading import Source
from raysft.recipe.schema import Recipe
from raysft.samples.builder import SampleBuilder
from raysft.samples.hub import find_model, no_template
from raysft.samples.model import Model, load_model
from raysft.store.manifest import checksum, digest
from raysft.types import Chat

_NO_BEARING_ON_SHARDS = {"model", "out", "sources", "eval", "max_rejects", "overwrite", "address", "train", "date"}


@dataclass(frozen=True)
class Work:
    """What one task reads."""

    source: Source
    is_eval: bool
    unit: Unit | None = None
    held: Any = None
    """In place of a unit: a reference to a split of the user's own Dataset."""
    size: int = 0
    drops: dict[str, list[str]] = field(default_factory=dict)
    """For each of its splits that has any, the work files that list the records to leave out."""


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    model: Model | None
    options: dict[str, Any]
    """All but the input that decides the shards."""
    key: str
    store: str = ""

    def name(self, work: Work, content: Any) -> str:
        """A name for some content of this work that changes with anything that bears on its result."""
        source = work.source.model_dump(mode="json", exclude={"path", "weight"})
        return digest([self.key, source, work.source.name, work.is_eval, content])

    def unit_name(self, work: Work) -> str | None:
        """Made without reading the files: it trusts their sizes and times."""
        if (unit := work.unit) is None:
            return None
        files = [(ascii(file.name), file.size, file.modified_ns) for file in unit.files]
        return self.name(work, [files, unit.kind, unit.start, unit.end])


def sides_of(recipe: Recipe) -> list[tuple[Source, bool]]:
    return [(source, False) for source in recipe.sources] + [(source, True) for source in recipe.eval]


def plan_works(recipe: Recipe) -> list[Work]:
    """The work on every file. A user's Dataset adds its own once Ray runs."""
    if not recipe.sources:
        raise UsageError("no data is named. Give a SOURCE, or `sources:` in the recipe.")
    if both := {source.name for source in recipe.sources} & {source.name for source in recipe.eval}:
        raise UsageError(f"{min(both)} is both training and evaluation data. To hold part out, use --eval-fraction.")
    return [
        Work(source, is_eval, unit, size=unit.size)
        for source, is_eval in sides_of(recipe)
        if source.dataset is None
        for unit in plan_units(source, list_source(source), recipe)
    ]


def splits_of(work: Work, recipe: Recipe) -> Iterator[Split]:
    if work.unit is not None:
        return read_splits(work.unit, work.source, recipe)
    import ray

    return iter([ray.get(work.held)])


def make_job(recipe: Recipe, works: list[Work], store: str = "", date: str | None = None) -> Job:
    """`date` is that of the store as it stands, which a recipe without one keeps."""
    today = recipe.date or (datetime.date.fromisoformat(date) if date else datetime.date.today())
    # Tasks get the recipe, and must not get the user's Datasets with it.
    bare = {side: [without_dataset(one) for one in getattr(recipe, side)] for side in ("sources", "eval")}
    recipe = recipe.model_copy(update={"date": today, **bare})
    options = recipe.model_dump(mode="json", exclude=_NO_BEARING_ON_SHARDS)
    if recipe.model is None and not store:
        return Job(recipe, None, options, digest([__version__, options]))
    found = find_model(recipe)
    if not (found.templates or found.mistral_file) and _has_chats(works, recipe):
        raise no_template(recipe.model)
    model = load_model(recipe, found)
    options["tokenizer"] = digest([checksum(model.files[model.mistral_file or "tokenizer.json"]), model.variables])
    options["chat_template"] = digest(model.templates) if model.templates else recipe.chat_template
    if any("strftime_now" in source for source in model.templates.values()):
        options["date"] = today.isoformat()
    return Job(recipe, model, options, digest([__version__, options]), store)


def without_dataset(source: Source) -> Source:
    return source.model_copy(update={"dataset": None})


def _has_chats(works: list[Work], recipe: Recipe) -> bool:
    firsts = {work.source.name: work for work in reversed(works)}
    for work in firsts.values():
        for split in islice(splits_of(work, recipe), 1):
            if any(isinstance(entry.record, Chat) for entry in islice(parse_split(split, work.source, recipe), 100)):
                return True
    return False


_builders: dict[str, SampleBuilder] = {}


def builder_of(job: Job) -> SampleBuilder:
    """Loading the tokenizer takes a second, so a worker keeps the last job's."""
    if job.model is None:
        raise RaysftError("this needs a tokenizer. Give --model.")
    if job.key not in _builders:
        _builders.clear()
        _builders[job.key] = SampleBuilder(job.model, job.recipe)
    return _builders[job.key]
