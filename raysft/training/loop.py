"""The training loop of one worker. It needs no Ray, and a worker that is alone needs no process group.

Every rank runs the same methods in the same order, since most of them contain a collective call. So a request to stop
takes effect only once the ranks have agreed on it. The worker prints nothing: it reports events, which
`reporting/events.py` describes.
"""

import gc
import math
import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple

import torch

from raysft.loading.collate import Batch
from raysft.loading.device import to_device
from raysft.modeling.backends import uses_bf16
from raysft.store.lock import Lock
from raysft.training.batches import Batches
from raysft.training.eval_sums import evaluation_sources, sum_figures
from raysft.training.objectives.group_loss import FIGURES
from raysft.training.objectives.loss import token_loss
from raysft.training.objectives.router import recording_routers
from raysft.training.optimizer import make_optimizer
from raysft.training.parallel import is_sharded, replicate
from raysft.training.precision import autocast, precision_name
from raysft.training.ranks import ObjectGather, gather_rows
from raysft.training.reporting.events import (
    RankStep,
    ReportEvent,
    check_finite,
    evaluation_event,
    step_event,
    timed_phase,
)
from raysft.training.reporting.flops import cost_of, peak_flops
from raysft.training.reporting.memory import explaining_out_of_memory, peak_memory
from raysft.training.reporting.step_losses import StepLosses
from raysft.training.saving import checkpoints
from raysft.training.saving.checkpointer import Checkpointer
from raysft.training.saving.export import save_model
from raysft.training.spec import RunSpec
from raysft.training.startup import Startup


class StepTotals(NamedTuple):
    """One rank's totals over the micro-batches of a step. They are still on the device."""

    figures: torch.Tensor
    """The loss, and for a loss over groups the other `FIGURES`."""
    flops: torch.Tensor
    parts: list[torch.Tensor]
    """The losses of the targets or answers, as `loading/loss_index.py` lays them out."""


class _EvaluationStopped(Exception):
    """This ends an evaluation early, since one may take longer than a notice of preemption gives."""


class Worker:
    """A worker is one rank of a run. `report` takes its events, which are the same on every rank."""

    def __init__(
        self, spec: RunSpec, device: torch.device, report: ReportEvent, batches_class: type[Batches] = Batches
    ) -> None:
        options = spec.options
        self.spec = spec
        self.device = device
        self.bf16 = uses_bf16(options, device)
        self.report = report
        self.report_phase: ReportEvent = lambda event: None
        """This takes the events that begin and end each phase outside the steps."""
        self.lock: Lock | None = None
        """The driver's lock on the run's folder. Nothing is written there once it is lost."""
        self.stop = threading.Event()
        """Set it on any rank, and all write a checkpoint and return once a step is done."""
        self.stop_at_checkpoint = threading.Event()
        """Set it on any rank, and all return once the next checkpoint that is due is written."""

        # What the ranks have last agreed on.
        self._stopping = False
        self._stopping_at_checkpoint = False
        self._checkpoint_is_overdue = False

        self._group_loss = spec.group_loss
        self._batches_class = batches_class
        self.batches = batches_class(
            spec.store,
            spec.global_batch,
            steps=spec.steps,
            micro_batch=options.micro_batch,
            context_parallel=options.context_parallel,
            uneven=options.pads_steps,
            seed=options.seed,
            weights=options.weights,
            mix_by=options.mix_by,
            device=device,
        )
        self.batches.indexes_losses = True
        self._step_losses = StepLosses(self.batches.plan)
        self._gather = ObjectGather(device)

    def run(self, first_step: int) -> None:
        """Train from the checkpoint that has done `first_step` steps to the end, and save the model."""
        with explaining_out_of_memory(self.spec):
            self.start(first_step)
            if self._stopping:
                return
            try:
                is_complete = self._train(first_step)
            except Exception:
                with suppress(Exception):  # a checkpoint from before the failure is the one to go on from
                    self.checkpointer.wait()
                raise
            if not is_complete:
                return
            if self.lock and self.batches.rank == 0:
                self.lock.check()
            with timed_phase(self.report_phase, "saving"):
                save_model(self.spec, self.model, self.bf16)

    def start(self, first_step: int) -> None:
        """Get the model and the optimizer ready for `first_step`. Return early if stopped while scoring the store."""
        spec = self.spec
        options = spec.options
        startup = Startup(
            spec=spec,
            device=self.device,
            bf16=self.bf16,
            batches=self.batches,
            report=self.report,
            report_phase=self.report_phase,
            agree_on_stopping=self._agree_on_stopping,
        )
        self.batches.step = first_step
        self.batches.scores = startup.find_scores()
        if self.batches.scores is None:
            self.batches.read_ahead()

        # A named reference scores before the model is loaded, so that the two are never in memory together.
        if options.reference or options.teacher:
            startup.score_missing(first_step, startup.load_reference)
            gc.collect()
        if self._stopping:
            return

        self.model = startup.load_model()
        collator = startup.choose_fast_paths(self.model, spec.weights)
        collator = startup.compile_if_wanted(self.model, collator)
        self.optimizer = make_optimizer(spec, self.model)
        self._cost = cost_of(self.model)
        self._peak_flops = peak_flops(self.device, self.bf16, options.peak_tflops)

        # Any other reference is the model itself. It scores now, before a checkpoint changes it.
        startup.score_missing(first_step, lambda: (self.model, collator))
        if self._stopping:
            return

        self.batches.collator = collator
        self._replica = replicate(spec, self.model)
        if first_step:
            with timed_phase(self.report_phase, "resuming"):
                checkpoints.load_checkpoint(spec.run, first_step, self.model, self.optimizer)
        self.checkpointer = Checkpointer(spec.run, options.keep_checkpoints, self.lock, self.report)
        self.report(
            {
                "started": first_step,
                "workers": self.batches.world_size,
                "device": self.device.type,
                "attention": collator.attention,
                "precision": precision_name(self.bf16),
                "compiled": collator.fixed_shape,
            }
        )

    def _train(self, first_step: int) -> bool:
        """Run the remaining steps. Return False if the workers stopped before the last step or evaluation."""
        if self._owes_evaluation(first_step) and not self.evaluate(first_step):
            return False
        began = time.perf_counter()
        for batches in self.batches.by_step():
            self.train_step(batches, began)
            self.checkpointer.poll()
            if not self._end_step(self.batches.step):
                return False
            began = time.perf_counter()
        return True

    def train_step(self, batches: list[Batch], began: float) -> None:
        """Update the model on one step's micro-batches. `began` is when the loop started to wait for them."""
        waited = time.perf_counter() - began
        step = batches[0]["step"]
        # Dropout then depends on no generator's history, so a resumed run draws what an unbroken one does.
        torch.manual_seed(hash((self.batches.plan.seed, step, self.batches.rank)))

        totals = self.accumulate(self.even_out(batches))
        if self.spec.store.has_images:
            self._fill_missing_gradients()
        gradient_norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.spec.options.clip or math.inf)
        learning_rate = self.spec.learning_rate(step)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()

        ranks = self._share_step(batches, totals, began=began, waited=waited)
        event = step_event(
            step,
            ranks,
            self._step_losses,
            fingerprint=self.spec.store.fingerprint,
            gradient_norm=gradient_norm,
            learning_rate=learning_rate,
            seconds=time.perf_counter() - began,
            context_parallel=self.spec.options.context_parallel,
            peak_flops=self._peak_flops,
        )
        self.report(event)
        check_finite(event, self.spec.store)

    def even_out(self, batches: list[Batch]) -> list[Batch]:
        """Add empty batches until every rank has equally many, since sharded ranks meet in every forward pass."""
        if not is_sharded(self.spec) or self.batches.collator.attention != "padded":
            return batches  # only padded batches differ in number, because they are regrouped by length
        most = int(gather_rows([len(batches)], self.device).max())
        empty = [to_device(self.batches.collator([]), self.device) for _ in range(most - len(batches))]
        return batches + empty

    def accumulate(self, batches: list[Batch]) -> StepTotals:
        """Add up the gradients of a step's micro-batches, without ever waiting for the device."""
        self._replica.train()
        figure_count = len(FIGURES) if self._group_loss else 1
        figures = torch.zeros(figure_count, dtype=torch.float64, device=self.device)
        flops = torch.zeros((), dtype=torch.float64, device=self.device)
        parts: list[torch.Tensor] = []
        baseline: torch.Tensor | float = 0.0
        if self._group_loss:
            with autocast(self.device, self.bf16):
                baseline = self._group_loss.baseline(self.model, batches)

        for batch in batches:
            # DDP need average the gradients over the ranks only after the last micro-batch.
            defers_sync = self._replica is not self.model and batch is not batches[-1]
            with self._replica.no_sync() if defers_sync else nullcontext():
                with autocast(self.device, self.bf16):
                    loss, *other_figures = self._forward(batch, baseline, parts)
                loss.backward()
            figures += torch.stack([loss.double(), *other_figures]).detach()
            flops += self._cost.flops(batch)
        return StepTotals(figures, flops, parts)

    def _forward(self, batch: Batch, baseline: torch.Tensor | float, parts: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return the batch's part of the step's loss, with any router loss, and then of its other figures."""
        coefficient = self.spec.options.router_loss
        if not coefficient:
            return self._objective(batch, baseline, parts)
        with recording_routers(self.model, batch) as router_loss:
            loss, *other_figures = self._objective(batch, baseline, parts)
            return [loss + coefficient * router_loss(), *other_figures]

    def _objective(self, batch: Batch, baseline: torch.Tensor | float, parts: list[torch.Tensor]) -> list[torch.Tensor]:
        if self._group_loss:
            return list(self._group_loss.figures(self._replica, batch, baseline, parts))
        return [token_loss(self._replica, batch, self.spec.options.sft_weight, parts) / batch["num_items_in_batch"]]

    def _fill_missing_gradients(self) -> None:
        """Turn each None into zeros, so that a step with no image trains the projector as it does on several workers.

        There its gradient is zeros, whereas AdamW would skip a None.
        """
        for parameter in self.model.parameters():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def _share_step(self, batches: list[Batch], totals: StepTotals, *, began: float, waited: float) -> list[RankStep]:
        """Return what every rank has of the step, and agree in the same call on whether to stop or checkpoint."""
        on_device = [totals.figures, totals.flops[None], torch.cat(totals.parts).double()]
        figures, flops, parts = torch.cat(on_device).cpu().split(list(map(len, on_device)))  # in one transfer
        numbers = {
            **dict(zip(FIGURES, figures.tolist(), strict=False)),
            "flops": flops.item(),
            "tokens": sum(batch["tokens"] for batch in batches),
            "waited": waited,
            "memory": peak_memory(self.device),
            "stop": self.stop.is_set(),
            "stop_at_checkpoint": self.stop_at_checkpoint.is_set(),
            "overdue": self.checkpointer.is_overdue(time.perf_counter() - began),
        }
        losses = batches[0]["loss_index"].add_up(parts.numpy())
        ranks = self._gather(RankStep(numbers, batches[0]["pack_ids"], losses))
        self._stopping = any(rank.numbers["stop"] for rank in ranks)
        self._stopping_at_checkpoint = any(rank.numbers["stop_at_checkpoint"] for rank in ranks)
        self._checkpoint_is_overdue = any(rank.numbers["overdue"] for rank in ranks)
        return ranks

    def _end_step(self, steps_done: int) -> bool:
        """Evaluate and write a checkpoint where those are due. Return False if the workers leave work undone."""
        options = self.spec.options
        is_last = steps_done == self.spec.steps

        owes_evaluation = self._is_due(steps_done, options.eval_every)
        if owes_evaluation and not self._stopping:
            owes_evaluation = not self.evaluate(steps_done)

        checkpoint_is_due = self._is_due(steps_done, options.checkpoint_every)
        if options.checkpoint_every and self._checkpoint_is_overdue:
            checkpoint_is_due = True
        stops = self._stopping or (checkpoint_is_due and self._stopping_at_checkpoint)
        if checkpoint_is_due or stops:
            state = {**self.spec.state(steps_done), "bf16": self.bf16, "owes_evaluation": owes_evaluation}
            self.checkpointer.save(state, self.model, self.optimizer, in_background=not (stops or is_last))

        if is_last:
            return not owes_evaluation
        return not stops

    def _is_due(self, steps_done: int, every: int) -> bool:
        """Return whether work that recurs `every` steps, and after the last, is due. With 0 it never is."""
        if not every:
            return False
        return steps_done % every == 0 or steps_done == self.spec.steps

    def _owes_evaluation(self, first_step: int) -> bool:
        """Return whether to evaluate before `first_step`: in a new run, or where a stop cut an evaluation short."""
        if not self.spec.options.eval_every:
            return False
        if first_step == 0:
            return True
        state = checkpoints.read_state(self.spec.run, first_step) or {}
        return bool(state.get("owes_evaluation"))

    def evaluate(self, steps_done: int) -> bool:
        """Report the figures of the evaluation data, in all and by source. Return False if stopped before the end."""
        options = self.spec.options

        def before_step(batches: list[Batch]) -> list[Batch]:
            if self._agree_on_stopping():
                raise _EvaluationStopped
            return self.even_out(batches)

        sums_by_source = {}
        for name, weights in evaluation_sources(self.spec.store).items():
            loader = self._evaluation_batches(weights)
            try:
                with autocast(self.device, self.bf16):
                    sums = sum_figures(self.model, loader, self._group_loss, options.sft_weight, before_step)
            except _EvaluationStopped:
                return False
            sums_by_source[name] = gather_rows(sums.tolist(), self.device).sum(0)
        if sums_by_source:
            self.report(evaluation_event(steps_done, sums_by_source, self._group_loss))
        return True

    def _evaluation_batches(self, weights: dict[str, float]) -> Batches:
        options = self.spec.options
        packs_at_once = self.batches.world_size // options.context_parallel * self.batches.micro_batch
        loader = self._batches_class(
            self.spec.store,
            packs_at_once,
            side="eval",
            weights=weights,
            collator=replace(self.batches.collator, fixed_shape=False),  # nothing compiled runs here
            micro_batch=options.micro_batch,
            context_parallel=options.context_parallel,
            device=self.device,
        )
        loader.scores = self.batches.scores
        return loader

    def _agree_on_stopping(self) -> bool:
        """Return whether any rank has been told to stop."""
        self._stopping = bool(gather_rows([self.stop.is_set()], self.device).any())
        return self._stopping
