"""`raysft train` on the driver: finding the store, making the spec, taking the run's lock, and joining Ray."""

import os
import time
from collections.abc import Mapping
from typing import Any

from raysft import files
from raysft.cluster import checks, output
from raysft.cluster.connecting import connect
from raysft.console import say
from raysft.errors import RaysftError, UsageError
from raysft.formats.load_recipe import load_recipe
from raysft.modeling.weights.compatibility import check_model, check_shards, starting_model
from raysft.modeling.weights.pretrained import quietly
from raysft.recipe.schema import Recipe
from raysft.store.lock import Lock, reading, writer_lock
from raysft.store.manifest import Manifest
from raysft.store.reader import Store, open_store
from raysft.store.runs import pin, pinned, unpin
from raysft.training.driver.preflight import check_trainable
from raysft.training.reporting.metrics import read_events
from raysft.training.reporting.spike_text import describe_spikes
from raysft.training.reporting.spikes import find_spikes
from raysft.training.reporting.trackers import tracking
from raysft.training.saving.checkpoints import State, latest_state, sound_state, steps_done
from raysft.training.saving.finishing import is_run_finished, refuse_relabelling, remake_spec
from raysft.training.spec import RunSpec, make_spec


def train(
    store: Store | str | os.PathLike[str] | None = None,
    recipe: Recipe | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    address: str | None = None,
    **options: Any,
) -> str:
    """Fine-tune a model on a store, and return the folder that it is saved in. With no store, the recipe's is prepared.

    `options` are the keys of the recipe's `train:` block. A run that has checkpoints goes on from the newest.

    Example:
        folder = raysft.train("store", out="run", epochs=2, lora_rank=16)
    """
    model_to_prepare_for = None if store else options.get("model")
    recipe = load_recipe(recipe, address=address, model=model_to_prepare_for, train=options)
    if recipe.train.out is None:
        raise UsageError("the run needs a folder. Give --out, or `train.out` in the recipe.")
    if store is None and not recipe.sources and recipe.out is None:
        raise UsageError(
            "there is nothing to train on. Name a STORE, or give --recipe a file with `sources` and `out`."
        )
    run = files.locate(recipe.train.out)
    checks.check_writable(run)
    with quietly():
        store = _find_store(store, recipe, run)
        if run == store.path:
            raise UsageError("the run's folder is the store's. Give --out a folder of its own.")
        with reading(store.path):
            store = _store_as_the_run_began(store, recipe, run)
            _train_unless_finished(store, recipe, run)
        unpin(store.path, run)
    _say_spikes(store, run)
    return files.join(run, "model")


def _find_store(store: Store | str | os.PathLike[str] | None, recipe: Recipe, run: str) -> Store:
    if isinstance(store, Store):
        return store
    if store is not None:
        return open_store(store)
    if recipe.sources:
        return _prepare_store(recipe, run)
    return open_store(str(recipe.out))


def _prepare_store(recipe: Recipe, run: str) -> Store:
    """Prepare the recipe's store. If the run has a checkpoint, only a store that it can go on with is accepted."""
    from raysft.preparing.prepare import prepare_store  # a run that is given its store starts without this import

    state = latest_state(run)
    location = files.locate(str(recipe.out))
    if state is None or recipe.out is None:
        return prepare_store(recipe)

    def check_resumable(manifest: Manifest) -> None:
        store = Store(location, manifest)
        options = recipe.train
        model = starting_model(store, options.model or recipe.model, state)
        try:
            spec = make_spec(store, run, model, check_model(store, model), options, options.context_parallel, state)
            refuse_relabelling(spec, state)
        except RaysftError as error:
            message = f"{error} The store is unchanged."
            if manifest.fingerprint != state["data"]["fingerprint"]:
                command = f"raysft train {files.redact(location)} --recipe FILE"
                message += f" To go on with the store as it is, run: {command}."
            raise type(error)(message) from None

    return prepare_store(recipe, accept=check_resumable)


def _store_as_the_run_began(store: Store, recipe: Recipe, run: str) -> Store:
    """Return the store, or the earlier one that `prepare` has kept for this run if it has replaced that since."""
    state = latest_state(run)
    kept = pinned(store.path, run)
    if not state or not kept or recipe.train.allow_changes:
        return store
    was_replaced = kept.fingerprint != store.fingerprint
    if was_replaced and kept.fingerprint == state["data"]["fingerprint"]:
        say("The store was prepared again. This run goes on with its own shards; --allow-changes takes the new ones.")
        return Store(store.path, kept)
    return store


def _train_unless_finished(store: Store, recipe: Recipe, run: str) -> None:
    options = recipe.train
    state = latest_state(run)
    check_shards(store)
    model = starting_model(store, options.model or recipe.model, state)
    spec = make_spec(store, run, model, check_model(store, model), options, options.fewest_workers, state)
    if not is_run_finished(spec):
        check_trainable(spec, recipe.address)
        with writer_lock(run) as lock:
            if not is_run_finished(spec):  # another run may have finished meanwhile
                _train_on_ray(spec, lock, recipe.address)
                return
    say(f"This run has finished its {spec.steps:,} steps. To train on, raise --steps or --epochs.")


def _train_on_ray(spec: RunSpec, lock: Lock, address: str | None) -> None:
    state = sound_state(spec.run)
    spec = remake_spec(spec, spec.options.fewest_workers, state)
    if state:
        _say_changes(spec, state)
    pin(spec.store.path, spec.store.manifest, spec.run)
    say("starting ...")
    began = time.monotonic()
    with tracking(spec) as log, connect(address, "raysft.training.driver.restarts"):
        from raysft.training.driver.restarts import train_to_the_end  # Ray Train takes a second to import

        with output.quiet("ray.train"):
            train_to_the_end(spec, state, lock, log, began)


def _say_spikes(store: Store, run: str) -> None:
    events = read_events(run)
    if events:
        say("\n".join(describe_spikes(find_spikes(events, store), store, run)))


def _say_changes(spec: RunSpec, state: State) -> None:
    """Say how this start differs from the checkpoint that it resumes."""
    if steps_done(state) == spec.steps:
        say("Every step is done, and the model is missing or incomplete. It is saved from the last checkpoint.")
        return
    changes = list(spec.plan().changes(state["data"]))
    schedule = spec.schedule
    for key, saved in state["schedule"].items():
        if schedule.get(key) != saved:
            changes.append(f"{key} went from {saved} to {schedule.get(key)}")
    if changes:
        say(f"Since the checkpoint, {'; '.join(changes)}.")
