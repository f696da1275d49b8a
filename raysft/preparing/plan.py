"""This module settles a run before any task starts: the units to read, and the job.

The job holds all else that a task needs: the recipe, the tokenizer and the curation steps. It also names each split by
a hash of everything that bears on the split's result, which is how a later run knows that the work is finished.
"""

import datetime
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import islice
from typing import Any, TypeVar

from raysft import files
from raysft.curation.benchmarks import read_questions
from raysft.curation.leaks import Questions
from raysft.curation.questions import HeldOut, InstructionHashes
from raysft.curation.scores import check_scored
from raysft.curation.steps import Step, row_edit, steps_of, transform_split
from raysft.errors import RaysftError, UsageError
from raysft.formats.entries import parse_split
from raysft.preparing.inputs.checks import without_store_files
from raysft.preparing.inputs.image_sizes import choose_split_bytes
from raysft.preparing.inputs.prompt_keys import prompt_keys_of
from raysft.reading.first_splits import read_first_splits
from raysft.reading.hub import find_files
from raysft.reading.listing import InputFile
from raysft.reading.splits import Split
from raysft.reading.units import Unit, plan_units
from raysft.recipe.recorded import recorded
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Input, Source
from raysft.samples.builder import SampleBuilder
from raysft.samples.scored.groups import make_builder
from raysft.store.manifest import checksum, digest
from raysft.store.older.formats import hashed_revision
from raysft.store.older.revisions import revision_of
from raysft.store.work import Folder, MemoryFolder, work_file
from raysft.tokenizing.finding import find_model, no_template_error
from raysft.tokenizing.model_files import ModelFiles, load_model_files
from raysft.types import Chat

_AnyInput = TypeVar("_AnyInput", bound=Input)

_NO_BEARING_ON_SHARDS = {
    "model",
    "out",
    "sources",
    "eval",
    "max_rejects",
    "max_lost",
    "overwrite",
    "address",
    "train",
    "date",
    "decontaminate",  # benchmarks are input, as sources are
}
"""These keys of a recipe are not among a job's options."""
_NO_BEARING_ON_SPLITS = {"path", "weight", "repeat", "take", "revision"}
"""These keys of a source are not in a split's name. What `take` leaves out is in the name of the split's receipt."""


@dataclass(frozen=True)
class Job:
    """A job is all that a task needs beside its unit. It is sent to each worker once."""

    recipe: Recipe
    model: ModelFiles | None
    """This is None where records are only parsed."""
    options: dict[str, Any]
    """These are all the settings that decide the shards, apart from the input."""
    steps: Mapping[str, list[Step]]
    """These are the curation steps of each source, by its name."""
    revision: int
    """This is the revision of raysft's own rules for making samples."""
    folder: Folder = field(default_factory=MemoryFolder)
    drops: Mapping[str, list[str]] = field(default_factory=dict)
    """For each split that loses records to a search across splits, these work files list the records."""
    questions: Questions | None = None
    """These are the questions of the recipe's benchmarks."""
    questions_digest: str = ""
    searched: frozenset[str] | None = None
    """Once the searches across splits are done, this names the transformed splits that they saw."""
    origin: str = field(default_factory=os.getcwd)
    """This is the driver's working folder, from which an image's relative path starts."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """This gives a new name to each split whose images have changed."""
    instructions: InstructionHashes = frozenset()
    """A first index may find these. They change which records are held out, and so the name of every split."""
    shared_text_file: str = ""
    """Under `dedup: near`, this work file holds the text that each source's records share, once that is known."""
    lists_originals: bool = False
    """`inspect` sets this, to learn which record each near-duplicate is like. One task holds the whole list."""

    @cached_property
    def key(self) -> str:
        """Return a hash of the options and the revision."""
        return digest([hashed_revision(self.revision), self.options])

    def name(self, source: Source, content: Any) -> str:
        """Return a name for some content of a source, which changes with anything that bears on its result."""
        source_keys = recorded(source, _NO_BEARING_ON_SPLITS)
        fingerprints = [[step.name, step.fingerprint] for step in self.steps[source.name]]
        if self.recipe.curates:  # the split's tally then holds more
            fingerprints.append(["curated"])
        if self.instructions:
            fingerprints.append(list(map(str, sorted(self.instructions))))
        return digest([self.key, source_keys, source.name, self.recipe.is_eval(source), content, *fingerprints])

    def named(self, source: Source, split: Split) -> tuple[str, Split]:
        """Return the split's name, and the split once it has been through its source's transform."""
        split = transform_split(self.steps[source.name], split, self.recipe.limits)
        name = self.latest_name(self.name(source, split.digest))
        if source.transform and self.searched is not None and name not in self.searched:
            raise RaysftError(
                f"{source.name}: the transform {source.transform} gave other rows when it ran a second time. "
                "Make its result depend on the row alone; seed any random choice with the row's text."
            )
        return name, split

    def latest_name(self, split: str) -> str:
        """Return a split's current name. It gets a new one whenever its images change."""
        while split in self.renamed:
            split = self.renamed[split]
        return split

    def holding_out(self, source: Source) -> HeldOut:
        """Return the rule that picks a source's evaluation records. Of an evaluation source it picks them all."""
        fraction = 1 if self.recipe.is_eval(source) else self.recipe.eval_fraction
        return HeldOut(fraction, self.recipe.seed, self.instructions)

    def index_files(self, split: str) -> dict[str, str]:
        """Return the work files, by kind, that the searches across splits need of a split."""
        names = {"keys": split}
        if self.recipe.dedup == "near":
            names["runs"] = split
        if self.recipe.holds_out:
            names["asked"] = split
        if self.recipe.holds_out or self.recipe.dedup == "near":
            names["openings"] = split
        if self.questions_digest:
            names["leaks"] = digest([split, self.questions_digest])
        return {kind: work_file(name, kind) for kind, name in names.items()}

    def signature_files(self, split: str) -> dict[str, str]:
        """Return a split's work files for the near-duplicate search. There are none until the shared text is known."""
        if not self.shared_text_file:
            return {}
        kinds = ["signatures", "questions"] if self.recipe.holds_out else ["signatures"]
        return {kind: work_file(digest([split, self.shared_text_file]), kind) for kind in kinds}

    def unit_name(self, unit: Unit) -> str | None:
        """Return a name made from the sizes and times of a unit's files.

        Return None for a Dataset or a source with a transform, since only reading them shows what they hold.
        """
        if not unit.files or unit.source.transform:
            return None
        return self.name(unit.source, [_file_facts(unit.files), unit.kind, unit.start, unit.end])


def stamps_of(inputs: Sequence[InputFile]) -> list[str]:
    """Return for each file a hash that changes when it does, or when its name leads to another file. None is read."""
    return [digest(facts) for facts in _file_facts(inputs)]


def _file_facts(inputs: Sequence[InputFile]) -> list[list[str | int]]:
    """Return each file's name, size and times, and where any link leads, since two files can have the same times."""
    real_path = cache(os.path.realpath)  # it is slow, and most files share their folder
    all_facts = []
    for file in inputs:
        facts: list[str | int] = [ascii(file.name), file.size, file.modified_ns, _ctime_of(file)]
        folder = os.path.dirname(file.location)
        if not files.is_url(file.location) and (os.path.islink(file.location) or real_path(folder) != folder):
            facts.append(ascii(real_path(file.location)))
        all_facts.append(facts)
    return all_facts


def _ctime_of(file: InputFile) -> int:
    """Return a local file's ctime, which no copy or `touch` can set back. For a remote file, return 0."""
    if files.is_url(file.location):
        return 0
    try:
        return os.stat(file.location).st_ctime_ns
    except OSError:  # it has gone, which reading it will explain
        return 0


def file_units(recipe: Recipe) -> list[Unit]:
    """Return the units of every source but the user's Datasets, which get theirs once Ray runs."""
    if not recipe.sources:
        raise UsageError("no data is named. Give a SOURCE, or `sources:` in the recipe.")
    in_both = {source.name for source in recipe.sources} & {source.name for source in recipe.eval}
    if in_both:
        raise UsageError(f"{min(in_both)} is both training and evaluation data. To hold part out, use --eval-fraction.")
    units = []
    for source in recipe.all_sources:
        if source.dataset is None:
            units += units_of_source(source, recipe)
    return units


def units_of_source(source: Source, recipe: Recipe) -> list[Unit]:
    inputs, commit = find_files(source, held_out=recipe.is_eval(source))
    out = files.locate(recipe.out) if recipe.out else None
    inputs = without_store_files(source.name, inputs, out)
    if source.scores:
        check_scored(source.scores, inputs)
    prompt_keys = prompt_keys_of(source, recipe)
    source = _pin_commit(source.for_tasks(), commit)
    split_bytes = choose_split_bytes(source, inputs[0], recipe)
    if split_bytes == recipe.split_bytes:
        return plan_units(source, inputs, recipe, prompt_keys)
    units = plan_units(source, inputs, recipe.model_copy(update={"split_bytes": split_bytes}), prompt_keys)
    return [replace(unit, split_bytes=split_bytes) for unit in units]


def _pin_commit(source: _AnyInput, commit: str | None) -> _AnyInput:
    return source.model_copy(update={"revision": commit}) if commit else source


def make_job(recipe: Recipe, units: list[Unit], date: str | None = None, needs_model: bool = False) -> Job:
    """Return the job of a run. `date` is that of the existing store, which a recipe with no date keeps."""
    today = _template_date(recipe, date)
    steps = {source.name: steps_of(source, recipe) for source in recipe.all_sources}
    revision = revision_of(recipe)

    questions = []
    benchmarks = []
    for benchmark in recipe.decontaminate:
        benchmark_questions, commit = read_questions(benchmark, recipe)
        questions += benchmark_questions
        benchmarks.append(_pin_commit(benchmark, commit))

    settled_keys = {
        "date": today,
        "decontaminate": benchmarks,
        "sources": _sources_for_tasks(recipe.sources, units),
        "eval": _sources_for_tasks(recipe.eval, units),
    }
    recipe = recipe.model_copy(update=settled_keys)
    job = Job(recipe, model=None, options=recorded(recipe, _NO_BEARING_ON_SHARDS), steps=steps, revision=revision)
    if questions:
        job = replace(job, questions=Questions(questions), questions_digest=checksum(ascii(questions).encode()))
    if recipe.model is None and not needs_model:
        return job
    return _with_model(job, units, today)


def _template_date(recipe: Recipe, store_date: str | None) -> datetime.date:
    if recipe.date:
        return recipe.date
    if store_date:
        return datetime.date.fromisoformat(store_date)
    return datetime.date.today()


def _sources_for_tasks(sources: list[Source], units: list[Unit]) -> list[Source]:
    """Return the sources at the commits that were listed, and without the user's Datasets, which tasks must not get."""
    commits = {unit.source.name: unit.source.revision for unit in units}
    return [_pin_commit(source.for_tasks(), commits.get(source.name)) for source in sources]


def _with_model(job: Job, units: list[Unit], today: datetime.date) -> Job:
    """Load the tokenizer and the chat template, and add what they bring to the job's options."""
    recipe = job.recipe
    located_model = find_model(recipe)
    if not located_model.renders_chats and _starts_with_chats(job, units):
        raise no_template_error(recipe.model)
    model = load_model_files(recipe, located_model)
    options = dict(job.options)
    options["tokenizer"] = digest([checksum(model.files[model.tokenizer_file]), model.variables])
    options["chat_template"] = digest(model.templates) if model.templates else recipe.chat_template
    if any("strftime_now" in template for template in model.templates.values()):
        options["date"] = today.isoformat()
    return replace(job, model=model, options=options)


def _starts_with_chats(job: Job, units: list[Unit]) -> bool:
    """Return whether any source has a chat among its first 100 records."""
    for source, split in read_first_splits(units, job.recipe):
        entries = parse_split(split, source, job.recipe, row_edit(job.steps[source.name], split))
        if any(isinstance(entry.record, Chat) for entry in islice(entries, 100)):
            return True
    return False


_builders: dict[str, dict[str, SampleBuilder]] = {}
"""This caches the builders of the last job, by its key and then by the options that a source may override."""


def builder_of(job: Job, source: Source | None = None) -> SampleBuilder:
    """Return the job's sample builder, with a source's own options. It is cached, since making one takes a second."""
    if job.model is None:
        raise RaysftError("this needs a tokenizer. Give --model.")
    if job.key not in _builders or any(builder.model != job.model for builder in _builders[job.key].values()):
        _builders.clear()
    builders = _builders.setdefault(job.key, {})
    recipe = job.recipe.with_options_of(source) if source else job.recipe
    source_options = repr((recipe.train_on, recipe.template_variables, recipe.allow))
    if source_options not in builders:
        builders[source_options] = make_builder(job.model, recipe)
    return builders[source_options]
