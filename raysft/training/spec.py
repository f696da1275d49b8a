"""A run's spec: what the workers are to do, settled and checked by the driver before any of them starts.

A state is what a checkpoint records of the spec, beside its tensors. A spec that resumes a checkpoint must agree with
its state. The keys of a state are on disk, in the checkpoints of every release.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from raysft import files
from raysft.errors import RaysftError
from raysft.loading.dealing import check_divides
from raysft.loading.plan import Plan
from raysft.loading.slices import slicing_of
from raysft.modeling.weights.compatibility import check_model, check_sharing
from raysft.modeling.weights.pretrained import Pretrained
from raysft.recipe.training import TrainOptions
from raysft.scoring.models import check_scorer
from raysft.store.reader import Store
from raysft.store.score_files import IDENTITY, read_identity
from raysft.training.objectives.group_loss import GroupLoss, choose_group_loss
from raysft.training.saving.checkpoints import State, steps_done


class ReferenceModel(NamedTuple):
    """The model whose scores a run's loss reads: its reference, or its teacher."""

    pretrained: Pretrained
    new_ids: list[int]
    weights: str

    def state(self) -> dict[str, str | None]:
        return {"model": self.pretrained.name, "revision": self.pretrained.revision, "weights": self.weights}


@dataclass(frozen=True)
class RunSpec:
    store: Store
    run: str
    """The run's folder."""
    pretrained: Pretrained
    """The model that the run starts from."""
    new_ids: list[int]
    """The store's added tokens that this model has never seen."""
    options: TrainOptions
    global_batch: int
    steps: int
    reference: ReferenceModel | None = None
    """It is set where the loss has a reference or a teacher."""
    weights: str | None = None
    """A Hub commit or a checksum, which names the weights that the run starts from."""

    @property
    def group_loss(self) -> GroupLoss | None:
        """The loss over groups of answers, or None where the loss is over tokens."""
        return choose_group_loss(self.store, self.options)

    @property
    def model(self) -> str:
        """The name or the folder of the model that the run starts from."""
        return self.pretrained.name

    @property
    def vision(self) -> str:
        """What learns beside the language model. Without images, nothing does."""
        return self.options.vision if self.store.has_images else "none"

    def plan(self) -> Plan:
        """Return the order in which the run draws its packs."""
        return Plan.of_run(self.store, self.global_batch, self.options)

    def learning_rate(self, step: int) -> float:
        options = self.options
        peak = self._peak_learning_rate()
        warmup_steps = options.warmup_steps
        if warmup_steps is None:
            warmup_steps = math.ceil(options.warmup * self.steps)
        if step < warmup_steps:
            return peak * (step + 1) / warmup_steps

        progress = (step - warmup_steps) / max(1, self.steps - 1 - warmup_steps)
        if options.decay == "cosine":
            remaining = (1 + math.cos(math.pi * progress)) / 2
        elif options.decay == "linear":
            remaining = 1 - progress
        else:
            remaining = 1.0
        return peak * (options.final_rate + (1 - options.final_rate) * remaining)

    def _peak_learning_rate(self) -> float:
        if self.options.learning_rate:
            return self.options.learning_rate
        if self.group_loss and self.group_loss.name != "reward":
            return 1e-5 if self.options.lora_rank else 1e-6
        return 2e-4 if self.options.lora_rank else 2e-5

    @property
    def schedule(self) -> dict[str, Any]:
        """The settings that, with the step, decide the learning rate."""
        shape = self.options.model_dump(include={"warmup", "warmup_steps", "decay", "final_rate"})
        return {"learning_rate": self._peak_learning_rate(), "steps": self.steps, **shape}

    @property
    def model_settings(self) -> dict[str, Any]:
        """The settings that decide which tensors a checkpoint holds, and what they mean."""
        options = self.options
        settings: dict[str, Any] = {"model": self.model, "new_ids": self.new_ids, "lora_rank": options.lora_rank}
        if options.lora_rank:
            settings["lora_alpha"] = options.lora_alpha or 2 * options.lora_rank
            settings["lora_targets"] = options.lora_targets
        if options.teacher:
            settings |= {"loss": "distill", **options.model_dump(include={"top_k", "sft_weight"})}
        elif self.group_loss:
            settings |= self.group_loss.settings
        if self.store.has_images:
            settings["vision"] = self.vision
        return settings

    def state(self, step: int) -> State:
        """Return the state of the checkpoint that has done `step` steps."""
        return {
            "data": self.plan().state(step),
            "model": self.model_settings,
            "schedule": self.schedule,
            **self.options.model_dump(include={"weight_decay", "clip", "precision", "lora_dropout", "router_loss"}),
            "store": files.redact(self.store.path),
            "revision": self.pretrained.revision,
            "text_only": self.pretrained.text_only,
            "start_weights": self.weights,
            "reference": self.reference.state() if self.reference else None,
        }


def make_spec(
    store: Store,
    run: str,
    model: Pretrained,
    new_ids: list[int],
    options: TrainOptions,
    workers: int,
    state: State | None,
    earlier: RunSpec | None = None,
) -> RunSpec:
    """Return the spec for this many workers. `state` is that of the checkpoint to resume, if there is one.

    `earlier` is a spec of the same run, whose checksums of models need not be taken again.
    """
    if state:
        global_batch = options.global_batch or state["data"]["global_batch"]
    else:
        global_batch = options.step_packs(workers, store.samples_per_pack())
    if options.context_parallel > 1 and not earlier:
        check_sharing(store, model, options.attention)
    _check_workers(options, workers, global_batch)

    plan = Plan.of_run(store, global_batch, options)
    steps = options.run_steps(plan.steps_per_epoch)
    group_loss = choose_group_loss(store, options)
    model = replace(model, classifier=group_loss is not None and group_loss.name == "reward")
    spec = RunSpec(
        store=store,
        run=run,
        pretrained=model,
        new_ids=new_ids,
        options=options,
        global_batch=global_batch,
        steps=steps,
        reference=earlier.reference if earlier else None,
        weights=earlier.weights if earlier else model.weights_name(),
    )
    if state:
        _check_resumable(spec, plan, state)

    needs_reference = options.teacher or (group_loss and group_loss.has_reference)
    if needs_reference and not spec.reference:
        spec = replace(spec, reference=_find_reference(spec))
    if state and spec.reference:
        _check_same_reference(run, spec.reference, state)
    return spec


def _check_workers(options: TrainOptions, workers: int, global_batch: int) -> None:
    """Raise unless the workers can share their packs as the options say, and can divide the global batch."""
    for count in options.worker_range or [workers]:
        slicing_of(0, count, options.context_parallel, None)
    check_divides(global_batch, workers // options.context_parallel, options.micro_batch, options.pads_steps)


def _find_reference(spec: RunSpec) -> ReferenceModel:
    """Return the teacher or the reference that the options name, or else the model that the run starts from."""
    if spec.options.teacher:
        teacher = Pretrained.find(spec.options.teacher)
        check_scorer(spec.store, teacher)
        return ReferenceModel(teacher, new_ids=[], weights=teacher.weights_name())
    if spec.options.reference:
        reference = Pretrained.find(spec.options.reference)
        return ReferenceModel(reference, new_ids=check_model(spec.store, reference), weights=reference.weights_name())
    return ReferenceModel(spec.pretrained, new_ids=spec.new_ids, weights=str(spec.weights))


def _check_resumable(spec: RunSpec, plan: Plan, state: State) -> None:
    checkpoint = f"the checkpoint in {files.redact(spec.run)}"
    model_changes = _model_changes(spec, state)
    if model_changes:
        subject = "model or loss" if spec.group_loss or spec.options.teacher else "model"
        raise RaysftError(
            f"{checkpoint} is of another {subject}: {'; '.join(model_changes)}. Restore that, or name a new --out."
        )
    check_same_weights(spec.run, state, spec.model, spec.weights)

    saved_dropout = state.get("lora_dropout", 0)
    if spec.options.lora_rank and bool(saved_dropout) != bool(spec.options.lora_dropout):
        raise RaysftError(f"{checkpoint} has a lora_dropout of {saved_dropout}. Restore that, or name a new --out.")

    batch_changes = plan.changes(state["data"])
    if batch_changes and not spec.options.allow_changes:
        raise RaysftError(
            f"{checkpoint} belongs to other batches: {'; '.join(batch_changes)}. Restore those settings, "
            "name a new --out, or pass --allow-changes to go on from the same step of the new order."
        )
    if steps_done(state) > spec.steps:
        raise RaysftError(
            f"{checkpoint} has done {steps_done(state):,} steps, more than the {spec.steps:,} asked for. "
            "Name a new --out."
        )


def _model_changes(spec: RunSpec, state: State) -> list[str]:
    saved = state["model"]
    current = {"loss": None} | spec.model_settings  # `sft` records no loss, and must not resume a run that has one
    return [f"{key} was {saved.get(key)} and is now {now}" for key, now in current.items() if saved.get(key) != now]


def check_same_weights(run: str, state: State, model: str, weights: str | None) -> None:
    """Raise if the weights that the run started from have changed. A checkpoint holds only those that are trained."""
    if not Pretrained(model).is_known_as(state.get("start_weights", weights), weights):
        raise RaysftError(
            f"the weights in {model} have changed since the run in {files.redact(run)} started from them. "
            "Restore them, or train anew with another --out."
        )


def _check_same_reference(run: str, reference: ReferenceModel, state: State) -> None:
    recorded = _saved_reference_weights(run, state)
    if recorded and not reference.pretrained.is_known_as(recorded, reference.weights):
        raise RaysftError(
            f"the checkpoint in {files.redact(run)} was trained against other weights than those of "
            f"{reference.pretrained.name}. Restore its --reference or --teacher, or name a new --out."
        )


def _saved_reference_weights(run: str, state: State) -> str | None:
    if state.get("reference"):
        return state["reference"].get("weights")
    # A run of an earlier release has the checksum of its reference in `reference/`.
    if files.info(files.join(run, "reference", IDENTITY)):
        return read_identity(files.join(run, "reference")).get("model")
    return None
