"""`raysft convert checkpoint`: writing a checkpoint of a run as a model that transformers loads."""

from dataclasses import replace

import torch

from raysft import files
from raysft.cluster.checks import check_writable
from raysft.errors import RaysftError, UsageError
from raysft.modeling.weights.compatibility import check_model, starting_model
from raysft.modeling.weights.skeleton import Skeleton
from raysft.recipe.training import TrainOptions
from raysft.store.reader import Store, open_store
from raysft.training.model import build_model
from raysft.training.saving import checkpoints
from raysft.training.saving.checkpoints import OpenCheckpoint, State, steps_done
from raysft.training.saving.export import write_model
from raysft.training.saving.weights import ReadTensor
from raysft.training.spec import RunSpec, check_same_weights


def convert_checkpoint(run: str, step: int | None, to: str, store: str | None = None) -> int:
    """Write the checkpoint after `step` steps, or else the newest sound one, to the folder `to`. Return its step."""
    run = files.locate(run)
    to = files.locate(to)
    check_writable(to)
    if files.list_files(to):
        raise UsageError(f"{files.redact(to)} is not empty. Give --to a new folder.")
    state = _choose_state(run, step)
    store_path = store or state.get("store")
    if not store_path:
        raise UsageError("this checkpoint does not record its store, which has the tokenizer. Give --store.")

    spec = _spec_of_state(run, open_store(store_path), state)
    check_same_weights(run, state, spec.model, spec.pretrained.weights_name())
    bf16 = state.get("bf16", False)
    skeleton = build_model(spec, bf16)
    read = _tensor_reader(OpenCheckpoint(run, steps_done(state)), skeleton)
    write_model(spec, skeleton, read, state, bf16=bf16, target=to, stage_in=to)
    return steps_done(state)


def _choose_state(run: str, step: int | None) -> State:
    steps = checkpoints.saved_steps(run)
    if not steps:
        raise RaysftError(f"{files.redact(run)} has no checkpoints. Name the folder of `raysft train --out`.")
    if step is None:
        state = checkpoints.sound_state(run)
    else:
        if step not in steps:
            choices = ", ".join(map(str, reversed(steps)))
            raise RaysftError(
                f"{files.redact(run)} has no checkpoint after {step:,} steps. Give --step one of: {choices}."
            )
        damage = checkpoints.find_damage(run, step)
        if damage:
            raise RaysftError(
                f"that checkpoint is damaged: {damage}. Give another --step, or none for the newest sound one."
            )
        state = checkpoints.read_state(run, step)
    assert state
    return state


def _spec_of_state(run: str, store: Store, state: State) -> RunSpec:
    """Return a spec that builds the same model as the run that wrote this state did."""
    settings = dict(state["model"])
    model_name = settings.pop("model")
    new_ids = settings.pop("new_ids")
    pretrained = starting_model(store, model_name, state)
    if check_model(store, pretrained) != new_ids:
        raise RaysftError(
            f"{files.redact(store.path)} adds other tokens than this run's store did. Give --store that one."
        )
    teacher = None
    if settings.get("loss") == "distill":
        teacher = state["reference"]["model"]
    options = TrainOptions(
        **settings, teacher=teacher, lora_dropout=state.get("lora_dropout", 0.0), seed=state["data"]["seed"]
    )
    return RunSpec(
        store=store,
        run=run,
        pretrained=replace(pretrained, classifier=settings.get("loss") == "reward"),
        new_ids=new_ids,
        options=options,
        global_batch=state["data"]["global_batch"],
        steps=steps_done(state),
    )


def _tensor_reader(checkpoint: OpenCheckpoint, skeleton: Skeleton) -> ReadTensor:
    """Return a function that reads trained tensors from the checkpoint, and frozen ones from the starting model."""
    initial = skeleton.model.state_dict()
    trained = {name for name, parameter in skeleton.model.named_parameters() if parameter.requires_grad}

    def read(name: str) -> torch.Tensor:
        if name in trained or checkpoint.has(f"model/{name}"):
            tensor = torch.empty_like(initial[name], device="cpu")
            checkpoint.load({f"model/{name}": tensor})
            return tensor
        if initial[name].is_meta:
            return skeleton.files.read(skeleton.unread[name])
        return initial[name]

    return read
