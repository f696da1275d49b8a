"""The slow work of a worker before its first step: loading models, choosing fast paths, and scoring the store.

Some losses compare the model with a reference or a teacher. That model runs over the store once, before training, and
the steps read its saved scores. `Worker.start` calls these methods in order, on every rank.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from raysft.loading.collate import Collator
from raysft.modeling.backends import attention_backends
from raysft.modeling.check.checking import Paths, check_paths, compile_blocks, take_paths
from raysft.scoring.models import check_unchanged, weights_identity
from raysft.scoring.packs import Scorer
from raysft.scoring.ranks import describe_work, missing_parts, on_first_rank, score_parts, shared_scores
from raysft.store.scores import ScorePart, Scores
from raysft.training.batches import Batches
from raysft.training.checked import check_key, check_once
from raysft.training.model import build_model, build_reference
from raysft.training.objectives.group_loss import wanted_scores
from raysft.training.parallel import load_onto_device
from raysft.training.precision import autocast, precision_name
from raysft.training.reporting.events import ReportEvent, timed_phase
from raysft.training.reporting.forecast import MemoryChoices, check_memory, shapes_of
from raysft.training.reporting.memory import device_memory, workers_on_this_node
from raysft.training.saving.export import check_disk_space
from raysft.training.spec import RunSpec


@dataclass(frozen=True)
class Startup:
    spec: RunSpec
    device: torch.device
    bf16: bool
    batches: Batches
    report: ReportEvent
    report_phase: ReportEvent
    agree_on_stopping: Callable[[], bool]
    """It returns whether any rank has been told to stop. Every rank must call it."""

    def find_scores(self) -> Scores | None:
        """Return the scores of the reference or the teacher, as far as they are computed, if the loss reads any."""
        spec = self.spec
        reference = spec.reference
        wanted = wanted_scores(spec.group_loss, spec.options, self.bf16)
        if not (reference and wanted):
            return None
        if reference.new_ids:  # the rows of new tokens depend on the seed
            seed = self.batches.plan.seed
            identity = weights_identity(reference.pretrained, reference.weights, reference.new_ids, seed)
        else:
            identity = weights_identity(reference.pretrained, reference.weights)
        scores = shared_scores(spec.store, reference.pretrained.name, identity, wanted, spec.run)
        if scores.parts and not self._missing_parts(scores, self.batches.step):
            self._tell(describe_work(scores, []))
        return scores

    def _missing_parts(self, scores: Scores, first_step: int) -> list[ScorePart]:
        steps = range(first_step, self.spec.steps)
        return missing_parts(scores, self.batches.plan, steps, with_eval=bool(self.spec.options.eval_every))

    def score_missing(self, first_step: int, get_model: Callable[[], tuple[Any, Collator]]) -> None:
        """Compute the scores that the remaining steps and the evaluations lack, unless the workers are stopped.

        `get_model` is called only if any are missing.
        """
        scores = self.batches.scores
        if scores is None:
            return
        missing = self._missing_parts(scores, first_step)
        if not missing:
            return

        model, collator = get_model()
        reference = self.spec.reference
        assert reference
        on_first_rank(partial(check_unchanged, reference.pretrained, reference.weights))
        scorer = Scorer(scores.store, model, collator, scores.wanted)
        began = time.perf_counter()
        scored_packs = 0
        with autocast(self.device, self.bf16):
            for packs_in_part in score_parts(scores, scorer, missing, precision_name(self.bf16), self._tell):
                scored_packs += packs_in_part
                if self.agree_on_stopping():
                    return
        self.report({"scored": scored_packs, "seconds": time.perf_counter() - began})

    def load_reference(self) -> tuple[Any, Collator]:
        """Return the reference or the teacher, frozen and on its fast paths, and its collator."""
        assert self.spec.reference
        phase = "loading the teacher" if self.spec.options.teacher else "loading the reference"
        with timed_phase(self.report_phase, phase):
            model = load_onto_device(self.spec, build_reference(self.spec, self.bf16), self.device, self.bf16)
        return model, self.choose_fast_paths(model, self.spec.reference.weights)

    def load_model(self) -> Any:
        """Return the model to train, with the weights that the run starts from."""
        with timed_phase(self.report_phase, "loading"):
            skeleton = build_model(self.spec, self.bf16)
            self._check_fits(skeleton.model)
            return load_onto_device(self.spec, skeleton, self.device, self.bf16)

    def _check_fits(self, model: Any) -> None:
        """Check, before any weight is read, that the disk can hold the result and the device can hold the run."""
        spec = self.spec
        if self.batches.rank == 0:
            check_disk_space(spec, model, self.bf16)
        choices = MemoryChoices.of(spec, workers=self.batches.world_size, bf16=self.bf16)
        capacity = device_memory(self.device, workers_on_this_node())
        warning = check_memory(shapes_of(model, self.device), choices, capacity)
        if warning:
            self._tell(warning)

    def choose_fast_paths(self, model: Any, weights: str | None) -> Collator:
        """Put the model on the fast paths that pass the check, and return the collator that those need."""
        store = self.spec.store
        options = self.spec.options
        collator = Collator.for_store(store, "padded", options.micro_batch, fields=[], slicing=self.batches.slicing)
        backends = attention_backends(store, options, model, self.device, self.bf16)

        def check() -> Paths:
            with timed_phase(self.report_phase, "checking"):
                return check_paths(model, collator, backends, together=True)

        with autocast(self.device, self.bf16):
            paths = check_once(self.spec.run, check_key(model, weights, collator, backends), check)
        return take_paths(model, collator, paths, self._tell)

    def compile_if_wanted(self, model: Any, collator: Collator) -> Collator:
        """Compile the model if the options ask for that and its batches are packed. Return the collator to use."""
        is_wanted = self.spec.options.compile
        if is_wanted == "auto":
            is_wanted = self.device.type == "cuda"
        if not is_wanted or collator.attention == "padded":
            return collator
        with timed_phase(self.report_phase, "compiling"), autocast(self.device, self.bf16):
            return compile_blocks(model, collator, self._tell, together=True)

    def _tell(self, text: str) -> None:
        self.report({"notice": text})
