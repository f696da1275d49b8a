"""The training loop of one worker. It needs no Ray, and no process group where it is alone."""

import gc
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from raysft.errors import RaysftError
from raysft.loading.batches import Batches
from raysft.loading.collate import Batch, Collator
from raysft.loading.device import to_device
from raysft.modeling.backends import attention_backends, uses_bf16
from raysft.modeling.check.checking import Paths, check_paths, compile_blocks, take_paths
from raysft.scoring.models import weights_identity
from raysft.scoring.packs import Scorer
from raysft.scoring.ranks import missing_parts, score_parts, shared_scores
from raysft.store.lock import Lock
from raysft.store.scores import Scores
from raysft.training.checked import check_name, checked_once
from raysft.training.evaluation import evaluation_sources, means, summed
from raysft.training.model import build_model, build_reference, is_sharded, make_optimizer, place, replicated
from raysft.training.objectives.group_loss import FIGURES, wanted_scores
from raysft.training.objectives.loss import token_loss
from raysft.training.objectives.router import router_loss
from raysft.training.reporting.flops import cost_of, peak_flops
from raysft.training.reporting.forecast import Setting, shapes_of, shortfall
from raysft.training.reporting.memory import device_memory, explaining_out_of_memory, peak_memory, workers_on_this_node
from raysft.training.saving import checkpoints
from raysft.training.saving.checkpointer import Checkpointer
from raysft.training.saving.export import check_room, save_model
from raysft.training.spec import RunSpec

Event = dict[str, Any]


class _Stopped(Exception):
    """Ends an evaluation early. One may take longer than a notice of preemption gives."""


class Worker:
    """One rank of a run. `report` takes the events, which are the same on every rank."""

    def __init__(
        self, spec: RunSpec, device: torch.device, report: Callable[[Event], None], loader: type[Batches] = Batches
    ) -> None:
        self.spec, self.device, self.report, options = spec, device, report, spec.options
        self.bf16, self._loader = uses_bf16(options, device), loader
        self.stop = threading.Event()
        """Set it on any rank, and all write a checkpoint and return once a step is done."""
        self.stop_at_checkpoint = threading.Event()
        """Set it on any rank, and all return once the next checkpoint that is due is written."""
        self.lock: Lock | None = None
        """The driver's lock on the run's folder. Nothing is written there once it is lost."""
        self.report_phase: Callable[[Event], None] = lambda event: None
        """Takes the events that begin and end each phase outside the steps."""
        self._group_loss = spec.loss
        # What the ranks have last agreed on.
        self._stopping = False
        self._stopping_at_checkpoint = False
        self._overdue = False
        self._loading: dict[str, Any] = {"micro_batch": options.micro_batch, "device": device}
        self._loading["context_parallel"] = options.context_parallel
        mix: dict[str, Any] = {"seed": options.seed, "weights": options.weights, "mix_by": options.mix_by}
        self.batches = loader(
            spec.store, spec.global_batch, steps=spec.steps, uneven=options.pads_steps, **mix, **self._loading
        )

    def start(self, step: int) -> None:
        """Load the model, choose its fast paths, and take up the checkpoint that has done `step` steps.

        It returns early if the workers are stopped while they score the store.
        """
        spec, options, device = self.spec, self.spec.options, self.device
        self.batches.step = step
        self.batches.scores = self._scores()
        if self.batches.scores is None:
            self.batches.read_ahead()
        if options.reference or options.teacher:  # before the model, so that the two are never held together
            self._score(step, self._ready_reference)
            gc.collect()
        if self._stopping:
            return
        with self._phase("loading"):
            skeleton = build_model(spec, self.bf16)
            self._check_fits(skeleton.model)
            self.model = place(spec, skeleton, device, self.bf16)
        collator = self._on_fast_paths(self.model, spec.weights)
        compiles = device.type == "cuda" if options.compile == "auto" else options.compile
        if compiles and collator.attention != "padded":
            with self._phase("compiling"), self._precision():
                collator = compile_blocks(self.model, collator, self._tell, together=True)
        self.optimizer = make_optimizer(spec, self.model)
        self.cost, self.peak = cost_of(self.model), peak_flops(device, self.bf16, options.peak_tflops)
        self._score(step, lambda: (self.model, collator))  # before a checkpoint changes it
        if self._stopping:
            return
        self.batches.collator, self.replica = collator, replicated(spec, self.model)
        if step:
            with self._phase("resuming"):
                checkpoints.load(spec.run, step, self.model, self.optimizer)
        self.checkpointer = Checkpointer(spec.run, options.keep_checkpoints, self.lock, self.report)
        how = {"attention": collator.attention, "precision": "bf16" if self.bf16 else "fp32"}
        where = {"workers": self.batches.world_size, "device": device.type}
        self.report({"started": step, **where, **how, "compiled": collator.fixed_shape})

    def _check_fits(self, model: Any) -> None:
        """Before any weight is read: the disk must hold the result, and the device the run."""
        spec = self.spec
        if self.batches.rank == 0:
            check_room(spec, model, self.bf16)
        setting = Setting.of(spec.options, self.batches.world_size, spec.store.pack_length, self.bf16)
        capacity = device_memory(self.device, workers_on_this_node())
        if warning := shortfall(shapes_of(model, self.device), setting, capacity):
            self._tell(warning)

    def _ready_reference(self) -> tuple[Any, Collator]:
        assert self.spec.reference
        with self._phase("loading the teacher" if self.spec.options.teacher else "loading the reference"):
            model = place(self.spec, build_reference(self.spec, self.bf16), self.device, self.bf16)
        return model, self._on_fast_paths(model, self.spec.reference.weights)

    def _on_fast_paths(self, model: Any, weights: str | None) -> Collator:
        """Put the model on the paths that pass the check, and give the collator for those."""
        store, options = self.spec.store, self.spec.options
        collator = Collator.for_store(store, "padded", options.micro_batch, fields=[], slicing=self.batches.slicing)
        backends = attention_backends(store, options, model, self.device, self.bf16)

        def check() -> Paths:
            with self._phase("checking"):
                return check_paths(model, collator, backends, together=True)

        with self._precision():
            paths = checked_once(self.spec.run, check_name(model, weights, collator, backends), check)
        return take_paths(model, collator, paths, self._tell)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        self.report_phase({"phase": name})
        yield
        self.report_phase({"phase": name, "took": time.perf_counter() - began})

    def _scores(self) -> Scores | None:
        """Those of the reference or the teacher, as far as they are computed."""
        spec, wanted = self.spec, wanted_scores(self._group_loss, self.spec.options, self.bf16)
        if not (spec.reference and wanted):
            return None
        model, new_ids, weights = spec.reference
        identity = weights_identity(model, weights, *([new_ids, self.batches.plan.seed] if new_ids else []))
        return shared_scores(spec.store, model.name, identity, wanted, spec.run)

    def _score(self, step: int, ready: Callable[[], tuple[Any, Collator]]) -> None:
        """Compute the scores that the steps from this one on, and the evaluations, still lack."""
        scores, steps = self.batches.scores, range(step, self.spec.steps)
        if scores is None:
            return
        missing = missing_parts(scores, self.batches.plan, steps, bool(self.spec.options.eval_every))
        if not missing:
            return
        scorer, began, packs = Scorer(scores.store, *ready(), scores.wanted), time.perf_counter(), 0
        with self._precision():
            for count in score_parts(scores, scorer, missing, "bf16" if self.bf16 else "fp32", self._tell):
                packs += count
                if self._agree_on_stopping():
                    return
        self.report({"scored": packs, "seconds": time.perf_counter() - began})

    def _tell(self, text: str) -> None:
        self.report({"notice": text})

    def run(self, start: int) -> None:
        """Train to the end, from the checkpoint that has done `start` steps, and save the model."""
        with explaining_out_of_memory(self.spec):
            self.start(start)
            if self._stopping:
                return
            try:
                is_complete = self._train(start)
            except Exception:
                with suppress(Exception):  # a checkpoint from before the failure is the one to go on from
                    self.checkpointer.wait()
                raise
            if not is_complete:
                return
            if self.lock and self.batches.rank == 0:
                self.lock.check()
            with self._phase("saving"):
                save_model(self.spec, self.model, self.bf16)

    def _train(self, start: int) -> bool:
        """False if it was stopped before its last step or its last evaluation."""
        spec, options = self.spec, self.spec.options
        owes_evaluation = not start or (checkpoints.read_state(spec.run, start) or {}).get("owes_evaluation")
        if options.eval_every and owes_evaluation and not self.evaluate(start):
            return False
        asked = time.perf_counter()
        for batches in self.batches.by_step():
            self.train_step(batches, asked)
            self.checkpointer.poll()
            if not self._end_step(self.batches.step):
                return False
            asked = time.perf_counter()
        return True

    def _end_step(self, done: int) -> bool:
        """Evaluate and write a checkpoint where those are due after `done` steps. False if the workers stop here."""
        spec, options = self.spec, self.spec.options
        is_last = done == spec.steps
        owes_evaluation = _due(done, options.eval_every, spec.steps)
        if owes_evaluation and not self._stopping:
            owes_evaluation = not self.evaluate(done)
        is_due = _due(done, options.checkpoint_every, spec.steps) or bool(options.checkpoint_every and self._overdue)
        stops = self._stopping or (is_due and self._stopping_at_checkpoint)
        if is_due or stops:
            state = {**spec.state(done), "bf16": self.bf16, "owes_evaluation": owes_evaluation}
            self.checkpointer.save(state, self.model, self.optimizer, in_background=not (stops or is_last))
        return not owes_evaluation if is_last else not stops

    def train_step(self, batches: list[Batch], asked: float) -> None:
        """One update. `asked` is when the loop began to wait for these batches."""
        waited, step, ids = time.perf_counter() - asked, batches[0]["step"], batches[0]["pack_ids"]
        # Dropout then depends on no generator's history, so a resumed run draws what an unbroken one does.
        torch.manual_seed(hash((self.batches.plan.seed, step, self.batches.rank)))
        total = self.accumulate(self._levelled(batches))
        for parameter in self.model.parameters() if self.spec.store.has_images else ():
            # A step with no image gives the projector zeros on several workers, and AdamW would skip a None.
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.spec.options.clip or math.inf)
        rate = self.spec.rate(step)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        gaps = [-1] * (self.batches.accumulation * self.batches.micro_batch - len(ids))
        loss, flops, *group_figures = total.tolist()
        numbers = {
            "loss": loss,
            **dict(zip(FIGURES[1:], group_figures, strict=False)),
            "flops": flops,
            "tokens": sum(batch["tokens"] for batch in batches),
            "waited": waited,
            "memory": peak_memory(self.device),
            "stop": self.stop.is_set(),
            "stop_at_checkpoint": self.stop_at_checkpoint.is_set(),
            "overdue": self.checkpointer.is_overdue(time.perf_counter() - asked),
        }
        ranks = self._gather([*numbers.values(), *ids, *gaps])
        by_rank = dict(zip(numbers, ranks.T, strict=False))
        self._stopping = bool(by_rank["stop"].any())
        self._stopping_at_checkpoint = bool(by_rank["stop_at_checkpoint"].any())
        self._overdue = bool(by_rank["overdue"].any())
        sharing = self.spec.options.context_parallel
        pack_ids = ranks[::sharing, len(numbers) :].tolist()
        seconds = time.perf_counter() - asked
        event = {
            "step": step,
            **{name: float(by_rank[name].mean()) for name in FIGURES if name in by_rank},
            "gradient_norm": float(norm.full_tensor() if isinstance(norm, DTensor) else norm),
            "learning_rate": rate,
            "tokens": int(by_rank["tokens"].sum()) // sharing,
            "seconds": seconds,
            "flops": float(by_rank["flops"].sum()),
            "mfu": self.peak and float(by_rank["flops"].mean()) / seconds / self.peak,
            "peak_memory": int(by_rank["memory"].max()),
            "waited": float(by_rank["waited"].max()),
            "ranks": [[int(pack) for pack in packs if pack >= 0] for packs in pack_ids],
        }
        if not math.isfinite(event["loss"] + event["gradient_norm"]):
            raise RaysftError(
                f"step {step} has a loss of {event['loss']} and a gradient norm of {event['gradient_norm']}, on packs "
                f"{event['ranks']}. Lower --learning-rate, or look at those packs with `raysft inspect`."
            )
        self.report(event)

    def accumulate(self, batches: list[Batch]) -> torch.Tensor:
        """Add up a step's gradients, never waiting for the device. Gives this rank's loss, FLOPs and other figures."""
        self.replica.train()
        total = torch.zeros(4 if self._group_loss else 2, dtype=torch.float64, device=self.device)
        with self._precision():
            baseline = self._group_loss.baseline(self.model, batches) if self._group_loss else 0.0
        for batch in batches:
            local = self.replica is not self.model and batch is not batches[-1]
            with self.replica.no_sync() if local else nullcontext():
                with self._precision():
                    part, *figures = self._figures(batch, baseline)
                part.backward()
            total += torch.stack([part.double(), self.cost.flops(batch), *figures]).detach()
        return total

    def _figures(self, batch: Batch, baseline: torch.Tensor | float) -> list[torch.Tensor]:
        """The batch's loss, and for groups their accuracy and margin."""
        coefficient, of_groups = self.spec.options.router_loss, self._group_loss
        with router_loss(self.model, batch) if coefficient else nullcontext() as balancing:
            if of_groups:
                first, *others = of_groups.figures(self.replica, batch, baseline)
            else:
                first = token_loss(self.replica, batch, self.spec.options.sft_weight) / batch["num_items_in_batch"]
                others = []
            return [first + coefficient * balancing() if balancing else first, *others]

    def evaluate(self, step: int) -> bool:
        """Report the figures over all evaluation data, for each source and for all. False if it was stopped first."""

        def unless_stopped(batches: list[Batch]) -> list[Batch]:
            if self._agree_on_stopping():
                raise _Stopped
            return self._levelled(batches)

        store, sums = self.spec.store, {}
        collator = replace(self.batches.collator, fixed_shape=False)  # nothing compiled runs here
        size = self.batches.world_size // self.spec.options.context_parallel * self.batches.micro_batch
        for name, alone in evaluation_sources(store).items():
            loader = self._loader(store, size, side="eval", weights=alone, collator=collator, **self._loading)
            loader.scores = self.batches.scores
            try:
                with self._precision():
                    total = summed(self.model, loader, self._group_loss, self.spec.options.sft_weight, unless_stopped)
            except _Stopped:
                return False
            sums[name] = self._gather(total.tolist()).sum(0)
        if sums:
            whole = means(torch.stack(list(sums.values())).sum(0), self._group_loss)
            sources = {name: means(own, self._group_loss)["loss"] for name, own in sums.items()}
            self.report({"evaluated": step, **{f"eval_{key}": one for key, one in whole.items()}, "sources": sources})
        return True

    def _agree_on_stopping(self) -> bool:
        self._stopping = bool(self._gather([self.stop.is_set()]).any())
        return self._stopping

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def _gather(self, numbers: list[float]) -> torch.Tensor:
        """A row of numbers from each rank."""
        own = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        if not dist.is_initialized():
            return own[None].cpu()
        rows = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(rows, own)
        return torch.stack(rows).cpu()

    def _levelled(self, batches: list[Batch]) -> list[Batch]:
        """Sharded ranks meet in every forward pass, so each must make as many."""
        if not is_sharded(self.spec) or self.batches.collator.attention != "padded":
            return batches
        missing = int(self._gather([len(batches)]).max()) - len(batches)
        return batches + [to_device(self.batches.collator([]), self.device) for _ in range(missing)]


def _due(done: int, every: int, last: int) -> bool:
    return bool(every) and (done % every == 0 or done == last)
