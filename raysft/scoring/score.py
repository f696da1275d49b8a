"""`raysft score` scores a whole store, in this process or on a pool of Ray Data actors."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import torch

from raysft import files
from raysft.console import counted, progress, say
from raysft.errors import RaysftError
from raysft.modeling.backends import uses_bf16
from raysft.modeling.weights.compatibility import check_shards, starting_model
from raysft.modeling.weights.pretrained import Pretrained, quietly
from raysft.recipe.training import TrainOptions
from raysft.scoring.models import check_scorer, check_unchanged, load_scoring_model, weights_identity
from raysft.scoring.packs import Scorer
from raysft.scoring.ranks import describe_work, score_part
from raysft.scoring.records import record_table, save_records
from raysft.store.lock import reading
from raysft.store.reader import Store
from raysft.store.score_files import matches_its_name
from raysft.store.scores import ScorePart, Scores, Wanted, find_scores, parts_of_shards

_MEMORY_FOR_WEIGHTS = 0.8
"""This is the share of a GPU's memory that a model's weights may take."""


@dataclass(frozen=True)
class Pool:
    """This says where the scoring runs, and where its results may go."""

    address: str | None = None
    model_gpus: int | None = None
    """The GPUs that each copy of the model takes. By default as many of this machine's as its weights need, or one."""
    elsewhere: str | None = None
    """The folder for the scores of a read-only store."""


def score(store: Store, options: TrainOptions, wanted: Wanted, pool: Pool) -> pa.Table:
    """Score the parts that are missing or damaged, and return the table of records."""
    check_shards(store)
    model = starting_model(store, options.model)
    check_scorer(store, model)
    if options.precision != "auto":
        wanted = wanted._replace(precision=options.precision)
    with reading(store.path):
        weights = model.weights_name()
        scores = find_scores(store, model.name, weights_identity(model, weights), wanted, pool.elsewhere)
        check_unchanged(model, weights)  # or the stamp that is saved with the scores would be of other weights
        _delete_damaged_parts(scores)
        missing = scores.unfinished()
        say(describe_work(scores, missing))
        if missing:
            scores.make_writable()
            part_bytes = [part.shard.size // len(parts_of_shards(store, [part.shard])) for part in missing]
            task = _Task(scores, model, weights, options, gpus=pool.model_gpus or _gpus_needed(model, options))
            with progress("Scoring", sum(part_bytes)) as advance:
                for index in _run_on_each_part(task, missing, pool.address):
                    advance(part_bytes[index])
            scores.refresh()
        folders = sorted({files.redact(location).rpartition("/")[0] for location in scores.parts.values()})
        say(f"{counted(len(missing), 'part')} scored. The scores are in {' and '.join(folders)}.")
        table = record_table(scores)
        save_records(scores, table)
    return table


def _delete_damaged_parts(scores: Scores) -> None:
    for location in set(scores.parts.values()):
        if not matches_its_name(location, files.read_bytes(location)):
            say(f"Deleting {files.redact(location)}, which is damaged.")
            files.delete(location)
    scores.refresh()


def _gpus_needed(model: Pretrained, options: TrainOptions) -> int:
    if options.device == "cpu" or not torch.cuda.is_available():
        return 1
    bytes_per_parameter = 4 if options.precision == "fp32" else 2
    parameters = sum(parameter.numel() for parameter in model.architecture().parameters())
    usable_bytes = _MEMORY_FOR_WEIGHTS * torch.cuda.get_device_properties(0).total_memory
    return 1 + int(parameters * bytes_per_parameter // usable_bytes)


@dataclass
class _Task:
    """Calling this scores a part and saves it. The model is loaded at the first call, in the process that makes it."""

    scores: Scores
    model: Pretrained
    weights: str
    """The name that the model's weights had when the command started."""
    options: TrainOptions
    gpus: int

    def __call__(self, part: ScorePart) -> None:
        bf16 = uses_bf16(self.options, self._devices[0])
        precision = "bf16" if bf16 else "fp32"
        try:
            with quietly(), torch.autocast(self._devices[0].type, torch.bfloat16, enabled=bf16):
                self.scores.write(part, score_part(self._scorer, part), precision)
        except torch.OutOfMemoryError:
            raise RaysftError(f"{self.model.name} does not fit. Give --model-gpus {2 * self.gpus}.") from None

    @cached_property
    def _devices(self) -> list[torch.device]:
        device = self.options.device
        if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
            return [torch.device("cpu")]
        if torch.cuda.device_count() < self.gpus:
            visible = counted(torch.cuda.device_count(), "GPU")
            raise RaysftError(f"the model takes {self.gpus} GPUs, and torch finds {visible}. Pass --device cpu.")
        return [torch.device("cuda", index) for index in range(self.gpus)]

    @cached_property
    def _scorer(self) -> Scorer:
        store = self.scores.store
        bf16 = uses_bf16(self.options, self._devices[0])
        module, collator = load_scoring_model(store, self.model, self.options, self._devices, bf16=bf16, tell=say)
        check_unchanged(self.model, self.weights)
        return Scorer(store, module, collator, self.scores.wanted)


def _run_on_each_part(task: _Task, parts: Sequence[ScorePart], address: str | None) -> Iterator[int]:
    """Yield the index of each part once it is done. One copy of the model needs no Ray, unless a cluster is named."""
    names_cluster = address or os.environ.get("RAY_ADDRESS")
    if _model_copies(task) <= 1 and not names_cluster:
        for index, part in enumerate(parts):
            task(part)
            yield index
        return

    from raysft.cluster.connecting import connect
    from raysft.scoring.actors import on_actors

    store = task.scores.store
    readable = [files.join(store.path, store.manifest.shards[0].file)]
    if os.path.isdir(task.model.name):
        readable.append(os.path.join(task.model.name, "config.json"))
    with connect(address):
        yield from on_actors(
            task, parts, task.options, gpus_each=task.gpus, readable=readable, writable=task.scores.folder
        )


def _model_copies(task: _Task) -> int:
    """Return the number of copies that the user asked for, or else the number that fit on this machine."""
    if task.options.workers:
        return task.options.fewest_workers
    if task.options.device == "cpu":
        return 1
    return torch.cuda.device_count() // task.gpus
