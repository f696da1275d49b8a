"""`raysft train` on the driver: the checks before Ray starts, and the lock."""

import os
import time
from collections.abc import Mapping
from typing import Any

import torch

from raysft import files
from raysft.cluster import checks, output
from raysft.cluster.connecting import connect, is_local
from raysft.console import say
from raysft.errors import RaysftError, UsageError
from raysft.modeling.backends import uses_bf16
from raysft.modeling.weights.compatibility import check_model, check_shards, starting_model
from raysft.modeling.weights.pretrained import quietly
from raysft.recipe.load import load_recipe
from raysft.recipe.schema import Recipe
from raysft.store.lock import reading, writer_lock
from raysft.store.manifest import Manifest
from raysft.store.reader import Store, open_store
from raysft.store.runs import pin, pinned, unpin
from raysft.training.lora import adapter_summary
from raysft.training.model import with_options
from raysft.training.reporting.forecast import Setting, described, shapes_of, shortfall
from raysft.training.reporting.memory import device_memory
from raysft.training.reporting.trackers import tracking
from raysft.training.saving.checkpoints import State, latest_state, sound_state
from raysft.training.saving.export import check_saveable
from raysft.training.saving.finishing import for_workers, is_finished, refuse_relabelling
from raysft.training.spec import RunSpec, make_spec


def train(
    store: Store | str | os.PathLike[str] | None = None,
    recipe: Recipe | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    address: str | None = None,
    **options: Any,
) -> str:
    """Fine-tune a model on a store, and give the folder that it is saved in. With no store, the recipe's is prepared.

    `options` are the keys of the recipe's `train:` block. A run that has checkpoints goes on from the newest.

    Example:
        folder = raysft.train("store", out="run", epochs=2, lora_rank=16)
    """
    model = options.get("model")
    loaded = load_recipe(recipe, address=address, model=None if store else model, train=options)
    if loaded.train.out is None:
        raise UsageError("the run needs a folder. Give --out, or `train.out` in the recipe.")
    if store is None and not loaded.sources and loaded.out is None:
        raise UsageError(
            "there is nothing to train on. Name a STORE, or give --recipe a file with `sources` and `out`."
        )
    run = files.locate(loaded.train.out)
    checks.check_writable(run)
    with quietly():
        if store is None:
            store = _prepared(loaded, run) if loaded.sources else str(loaded.out)
        store = store if isinstance(store, Store) else open_store(store)
        if run == store.path:
            raise UsageError("the run's folder is the store's. Give --out a folder of its own.")
        with reading(store.path):
            _train(_as_the_run_began(store, run, loaded), run, loaded)
        unpin(store.path, run)
    return files.join(run, "model")


def _prepared(recipe: Recipe, run: str) -> Store:
    """The recipe's store. Where the run has a checkpoint, nothing is replaced unless it can go on from that."""
    from raysft.preparing.prepare import prepare_store  # a run that is given its store starts without this import

    state, place = latest_state(run), files.locate(str(recipe.out))
    if state is None or recipe.out is None:
        return prepare_store(recipe)

    def accept(manifest: Manifest) -> None:
        store, options = Store(place, manifest), recipe.train
        model = starting_model(store, options.model or recipe.model, state)
        try:
            refuse_relabelling(
                make_spec(store, run, model, check_model(store, model), options, options.context_parallel, state), state
            )
        except RaysftError as error:
            as_it_is = f"To go on with the store as it is, run: raysft train {files.redact(place)} --recipe FILE."
            same = manifest.fingerprint == state["data"]["fingerprint"]
            raise type(error)(f"{error} The store is unchanged.{'' if same else f' {as_it_is}'}") from None

    return prepare_store(recipe, accept=accept)


def _as_the_run_began(store: Store, run: str, recipe: Recipe) -> Store:
    """The store, or what `prepare` has kept of it for this run, if it has replaced that since."""
    state, kept = latest_state(run), pinned(store.path, run)
    wanted = state and state["data"]["fingerprint"]
    if kept and wanted == kept.fingerprint != store.fingerprint and not recipe.train.allow_changes:
        say("The store was prepared again. This run goes on with its own shards; --allow-changes takes the new ones.")
        return Store(store.path, kept)
    return store


def _train(store: Store, run: str, recipe: Recipe) -> None:
    options, state = recipe.train, latest_state(run)
    check_shards(store)
    model = starting_model(store, options.model or recipe.model, state)
    spec = make_spec(store, run, model, check_model(store, model), options, options.fewest_workers, state)
    if not is_finished(spec):
        _check_trainable(spec, recipe.address)
        with writer_lock(run) as lock:
            if not is_finished(spec):  # another run may have finished meanwhile
                state = sound_state(run)
                spec = for_workers(spec, options.fewest_workers, state)
                if state:
                    _say_changes(spec, state)
                pin(store.path, store.manifest, run)
                say("starting ...")
                began = time.monotonic()
                with tracking(spec) as log, connect(recipe.address, "raysft.training.driver.restarts"):
                    from raysft.training.driver.restarts import train_to_the_end  # Ray Train takes a second to import

                    with output.quiet("ray.train"):
                        train_to_the_end(spec, state, lock, log, began)
                return
    say(f"This run has finished its {spec.steps:,} steps. To train on, raise --steps or --epochs.")


def _check_trainable(spec: RunSpec, address: str | None) -> None:
    """Try the run's options and its save on a model that has no weights, and say what will be trained."""
    if method := spec.pretrained.quantisation:
        say(f"{spec.model} has {method} weights. It is dequantised, and trained and saved so.")
    check_saveable(spec, architecture := spec.pretrained.architecture())
    model = with_options(architecture, spec)
    if spec.options.lora_rank:
        say(adapter_summary(model, spec))
    _forecast_memory(spec, model, is_local(address))


def _forecast_memory(spec: RunSpec, model: Any, local: bool) -> None:
    """Say what each worker will need. A cluster's devices are unknown here, so its workers compare for themselves."""
    options, gpus = spec.options, torch.cuda.device_count()
    on_gpu = options.device == "gpu" or (options.device == "auto" and (gpus > 0 or not local))
    device = torch.device("cuda" if on_gpu else "cpu")
    known = local and (gpus > 0 or not on_gpu)
    workers = gpus if known and on_gpu and not options.workers else options.fewest_workers
    bf16 = (
        uses_bf16(options, device) if known else options.precision == "bf16" or (on_gpu and options.precision == "auto")
    )
    shapes, setting = shapes_of(model, device), Setting.of(options, workers, spec.store.pack_length, bf16)
    say(described(shapes, setting, "GPU" if on_gpu else "worker"))
    if known and (warning := shortfall(shapes, setting, device_memory(device, workers))):
        say(warning)


def _say_changes(spec: RunSpec, state: State) -> None:
    if state["data"]["step"] == spec.steps:
        say("Every step is done, and the model is missing or incomplete. It is saved from the last checkpoint.")
    elif changes := spec.plan().changes(state["data"]) + _schedule_changes(spec, state):
        say(f"Since the checkpoint, {'; '.join(changes)}.")


def _schedule_changes(spec: RunSpec, state: State) -> list[str]:
    saved, now = state["schedule"], spec.schedule
    return [f"{key} went from {was} to {now.get(key)}" for key, was in saved.items() if now.get(key) != was]
