"""`raysft score`: the pass over a whole store, on a pool of Ray Data actors or in this process."""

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
from raysft.scoring.models import check_scorer, ready, weights_identity
from raysft.scoring.packs import Scorer
from raysft.scoring.ranks import score_part
from raysft.scoring.records import keep_records, record_table
from raysft.store.lock import reading
from raysft.store.reader import Store
from raysft.store.scores import Part, Scores, Wanted, find_scores, is_sound, make_writable, parts_of

_USABLE = 0.8
"""The share of a GPU's memory that weights may take."""


@dataclass(frozen=True)
class Pool:
    """Where the pass runs."""

    address: str | None = None
    model_gpus: int | None = None
    """The GPUs that each copy of the model takes. By default as many of this machine's as its weights need, or one."""
    elsewhere: str | None = None
    """The folder for the scores of a read-only store."""


def score(store: Store, options: TrainOptions, wanted: Wanted, pool: Pool) -> pa.Table:
    """Compute the parts that are missing, and give the table of records."""
    check_shards(store)
    model = starting_model(store, options.model)
    check_scorer(store, model)
    with reading(store.path):
        scores = find_scores(store, model.name, weights_identity(model, model.weights_name()), wanted, pool.elsewhere)
        make_writable(scores)
        _delete_damaged(scores)
        missing = [part for part in parts_of(store, store.manifest.shards) if not scores.location(*part)]
        if missing:
            sizes = [shard.size // len(parts_of(store, [shard])) for shard, _ in missing]
            task = _Task(scores, model, options, pool.model_gpus or _gpus_needed(model, options))
            with progress("Scoring", sum(sizes)) as advance:
                for number in _run(task, missing, pool.address):
                    advance(sizes[number])
            scores.refresh()
        say(f"{counted(len(missing), 'part')} scored. The scores are in {files.redact(scores.folders[0])}.")
        table = record_table(scores)
        keep_records(scores, table)
    return table


def _delete_damaged(scores: Scores) -> None:
    for location in scores.parts.values():
        if not is_sound(location, files.read_bytes(location)):
            files.delete(location)
    scores.refresh()


def _gpus_needed(model: Pretrained, options: TrainOptions) -> int:
    if options.device == "cpu" or not torch.cuda.is_available():
        return 1
    size = sum(one.numel() for one in model.architecture().parameters()) * (4 if options.precision == "fp32" else 2)
    return 1 + int(size // (_USABLE * torch.cuda.get_device_properties(0).total_memory))


@dataclass
class _Task:
    """Scores a part, and writes it. It loads the model at the first."""

    scores: Scores
    model: Pretrained
    options: TrainOptions
    gpus: int

    @cached_property
    def _devices(self) -> list[torch.device]:
        if self.options.device == "cpu" or (self.options.device == "auto" and not torch.cuda.is_available()):
            return [torch.device("cpu")]
        if torch.cuda.device_count() < self.gpus:
            found = counted(torch.cuda.device_count(), "GPU")
            raise RaysftError(f"the model takes {self.gpus} GPUs, and torch finds {found}. Pass --device cpu.")
        return [torch.device("cuda", at) for at in range(self.gpus)]

    @cached_property
    def _scorer(self) -> Scorer:
        store, bf16 = self.scores.store, uses_bf16(self.options, self._devices[0])
        return Scorer(store, *ready(store, self.model, self.options, self._devices, bf16, say), self.scores.wanted)

    def __call__(self, part: Part) -> None:
        bf16 = uses_bf16(self.options, self._devices[0])
        try:
            with quietly(), torch.autocast(self._devices[0].type, torch.bfloat16, enabled=bf16):
                self.scores.write(part, score_part(self._scorer, part), "bf16" if bf16 else "fp32")
        except torch.OutOfMemoryError:
            raise RaysftError(f"{self.model.name} does not fit. Give --model-gpus {2 * self.gpus}.") from None


def _run(task: _Task, parts: Sequence[Part], address: str | None) -> Iterator[int]:
    """The number of each part, once it is done. One copy of the model needs no Ray, unless a cluster is named."""
    copies = torch.cuda.device_count() // task.gpus if task.options.device != "cpu" else 1
    if task.options.workers:
        copies = task.options.fewest_workers
    if copies <= 1 and not (address or os.environ.get("RAY_ADDRESS")):
        for number, part in enumerate(parts):
            task(part)
            yield number
        return
    from raysft.cluster.connecting import connect
    from raysft.scoring.actors import on_actors

    readable = [files.join(task.scores.store.path, task.scores.store.manifest.shards[0].file)]
    readable += [os.path.join(task.model.name, "config.json")] * os.path.isdir(task.model.name)
    with connect(address):
        yield from on_actors(task, parts, task.options, task.gpus, readable, task.scores.folders[0])
