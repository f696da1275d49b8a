"""What the workers are to do, settled and checked before any of them starts."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from raysft import files
from raysft.console import counted
from raysft.errors import RaysftError
from raysft.loading.dealing import check_divides
from raysft.loading.mixing import forecast
from raysft.loading.plan import Plan
from raysft.loading.slices import slicing_of
from raysft.modeling.weights.compatibility import check_model, check_sharing
from raysft.modeling.weights.pretrained import Pretrained
from raysft.recipe.training import TrainOptions
from raysft.scoring.models import check_scorer
from raysft.store.reader import Store
from raysft.store.scores import IDENTITY, read_identity
from raysft.training.objectives.group_loss import GroupLoss, group_loss


class Referred(NamedTuple):
    """The model whose scores a run's loss reads: its reference, or its teacher."""

    pretrained: Pretrained
    new_ids: list[int]
    weights: str

    def recorded(self) -> dict[str, str | None]:
        return {"model": self.pretrained.name, "revision": self.pretrained.revision, "weights": self.weights}


@dataclass(frozen=True)
class RunSpec:
    store: Store
    run: str
    pretrained: Pretrained
    new_ids: list[int]
    """The store's added tokens that this model has never seen."""
    options: TrainOptions
    global_batch: int
    steps: int
    reference: Referred | None = None
    """For a loss that has a reference or a teacher."""
    weights: str | None = None
    """Names the weights that the run starts from: a Hub commit, or a checksum."""

    @property
    def loss(self) -> GroupLoss | None:
        return group_loss(self.store, self.options)

    @property
    def model(self) -> str:
        return self.pretrained.name

    @property
    def vision(self) -> str:
        return self.options.vision if self.store.has_images else "none"

    def plan(self) -> Plan:
        options = self.options
        return Plan(self.store, self.global_batch, seed=options.seed, weights=options.weights, mix_by=options.mix_by)

    @property
    def schedule(self) -> dict[str, Any]:
        """With the step, this is the whole state of the learning rate."""
        options = self.options
        full, with_lora = (1e-6, 1e-5) if self.loss and self.loss.name != "reward" else (2e-5, 2e-4)
        peak = options.learning_rate or (with_lora if options.lora_rank else full)
        shape = options.model_dump(include={"warmup", "warmup_steps", "decay", "final_rate"})
        return {"learning_rate": peak, "steps": self.steps, **shape}

    def rate(self, step: int) -> float:
        options, peak = self.options, float(self.schedule["learning_rate"])
        rising = math.ceil(options.warmup * self.steps) if options.warmup_steps is None else options.warmup_steps
        if step < rising:
            return peak * (step + 1) / rising
        done = (step - rising) / max(1, self.steps - 1 - rising)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "none": 1.0}[options.decay]
        return peak * (options.final_rate + (1 - options.final_rate) * left)

    def state(self, step: int) -> dict[str, Any]:
        """What a checkpoint records beside its tensors."""
        return {
            "data": self.plan().state(step),
            "model": self.trained,
            "schedule": self.schedule,
            **self.options.model_dump(include={"weight_decay", "clip", "precision", "lora_dropout", "router_loss"}),
            "store": files.redact(self.store.path),
            "revision": self.pretrained.revision,
            "text_only": self.pretrained.text_only,
            "start_weights": self.weights,
            "reference": self.reference and self.reference.recorded(),
        }

    @property
    def trained(self) -> dict[str, Any]:
        """What decides which tensors a checkpoint holds, and what they mean."""
        rank = self.options.lora_rank
        lora = {"lora_alpha": self.options.lora_alpha or 2 * rank, "lora_targets": self.options.lora_targets}
        loss = self.loss.settings if self.loss else {}
        if self.options.teacher:
            loss = {"loss": "distill", **self.options.model_dump(include={"top_k", "sft_weight"})}
        others = (lora if rank else {}) | loss | ({"vision": self.vision} if self.store.has_images else {})
        return {"model": self.model, "new_ids": self.new_ids, "lora_rank": rank, **others}


def make_spec(
    store: Store,
    run: str,
    model: Pretrained,
    new_ids: list[int],
    options: TrainOptions,
    workers: int,
    state: Any,
    earlier: RunSpec | None = None,
) -> RunSpec:
    """The run's settings for this many workers. `state` is the newest checkpoint's, if there is one.

    `earlier` is a spec of the same run, whose checksums of models need not be taken again.
    """
    default = state["data"]["global_batch"] if state else options.step_packs(workers, store.samples_per_pack())
    global_batch = options.global_batch or default
    if options.context_parallel > 1 and not earlier:
        check_sharing(store, model, options.attention)
    for count in options.worker_range or [workers]:
        slicing_of(0, count, options.context_parallel, None)
    check_divides(global_batch, workers // options.context_parallel, options.micro_batch, options.pads_steps)
    plan = Plan(store, global_batch, seed=options.seed, weights=options.weights, mix_by=options.mix_by)
    steps = options.steps or max(1, math.ceil(round(options.epochs * plan.steps_per_epoch, 6)))
    loss = group_loss(store, options)
    model = replace(model, classifier=loss is not None and loss.name == "reward")
    reference, weights = (earlier.reference, earlier.weights) if earlier else (None, model.weights_name())
    spec = RunSpec(store, run, model, new_ids, options, global_batch, steps, reference, weights)
    if state:
        _check_resumable(spec, plan, state)
    if not reference and (options.teacher or (loss and loss.has_reference)):
        spec = replace(spec, reference=_referred(spec))
    if state and spec.reference:
        _check_same_reference(spec.run, spec.reference, state)
    return spec


def _referred(spec: RunSpec) -> Referred:
    named = spec.options.teacher or spec.options.reference
    if not named:
        return Referred(spec.pretrained, spec.new_ids, str(spec.weights))
    model = Pretrained.find(named)
    if spec.options.teacher:
        check_scorer(spec.store, model)
    return Referred(model, [] if spec.options.teacher else check_model(spec.store, model), model.weights_name())


def _check_same_reference(run: str, reference: Referred, state: dict[str, Any]) -> None:
    """A run of an earlier release has the checksum of its reference in `reference/`."""
    older = None if state.get("reference") else files.info(files.join(run, "reference", IDENTITY))
    was = read_identity(files.join(run, "reference")).get("model") if older else None
    if (state.get("reference") or {}).get("weights", was) not in (None, reference.weights):
        raise RaysftError(
            f"the checkpoint in {files.redact(run)} was trained against other weights than those of "
            f"{reference.pretrained.name}. Restore its --reference or --teacher, or name a new --out."
        )


def check_same_weights(run: str, state: dict[str, Any], model: str, weights: str | None) -> None:
    """A checkpoint holds only what was trained, so the rest must still be what the run started from."""
    if state.get("start_weights", weights) != weights:
        raise RaysftError(
            f"the weights in {model} have changed since the run in {files.redact(run)} started from them. "
            "Restore them, or train anew with another --out."
        )


def _check_resumable(spec: RunSpec, plan: Plan, state: dict[str, Any]) -> None:
    where, saved = f"the checkpoint in {files.redact(spec.run)}", state["model"]
    trained = {"loss": None} | spec.trained
    if changes := [
        f"{key} was {saved.get(key)} and is now {now}" for key, now in trained.items() if saved.get(key) != now
    ]:
        what = "model or loss" if spec.loss or spec.options.teacher else "model"
        raise RaysftError(f"{where} is of another {what}: {'; '.join(changes)}. Restore that, or name a new --out.")
    check_same_weights(spec.run, state, spec.model, spec.weights)
    if spec.options.lora_rank and bool(was := state.get("lora_dropout", 0)) != bool(spec.options.lora_dropout):
        raise RaysftError(f"{where} has a lora_dropout of {was}. Restore that, or name a new --out.")
    if (changes := plan.changes(state["data"])) and not spec.options.allow_changes:
        raise RaysftError(
            f"{where} belongs to other batches: {'; '.join(changes)}. Restore those settings, name a new --out, "
            "or pass --allow-changes to go on from the same step of the new order."
        )
    if (step := state["data"]["step"]) > spec.steps:
        raise RaysftError(f"{where} has done {step:,} steps, more than the {spec.steps:,} asked for. Name a new --out.")


def outline(spec: RunSpec) -> str:
    """Steps, tokens and epochs per source."""
    plan = spec.plan()
    draws = forecast(plan.sources, spec.global_batch, spec.steps, plan.mix_by)
    packs, width = sum(draw.packs for draw in draws), max(6, *(len(draw.name) for draw in draws))
    lines = [
        f"{counted(spec.steps, 'step')} of {counted(spec.global_batch, 'pack')}; "
        f"an epoch is {counted(plan.steps_per_epoch, 'step')}.",
        f"{'source':<{width}}  {'share':>6} {'packs':>11} {'tokens':>15} {'trained':>15} {'epochs':>8}",
    ]
    lines += [
        f"{draw.name:<{width}}  {draw.packs / packs:>6.1%} {draw.packs:>11,} {draw.tokens:>15,} "
        f"{draw.trained_tokens:>15,} {draw.epochs:>8.2f}"
        for draw in draws
    ]
    return "\n".join(lines)
