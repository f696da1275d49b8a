"""`raysft train` on the driver: the checks, the TorchTrainer, and starting it again after a failure."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import ray
import ray.train
import torch
import transformers
from ray.train.torch import TorchTrainer, get_device
from ray.train.v2.api.exceptions import TrainingFailedError
from ray.util.queue import Empty, Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import raysft
from raysft import files
from raysft.cluster import checks, output
from raysft.cluster.connecting import connect
from raysft.console import say
from raysft.errors import RaysftError, UsageError
from raysft.recipe.load import load_recipe
from raysft.recipe.schema import Recipe
from raysft.store.manifest import MANIFEST
from raysft.store.reader import Store, open_store
from raysft.training.checkpoints import latest_state
from raysft.training.compatibility import check_model, check_shards
from raysft.training.export import is_finished
from raysft.training.loop import Worker
from raysft.training.metrics import Metrics
from raysft.training.model import check_peft
from raysft.training.placement import Placement, place_workers
from raysft.training.ray_batches import RayBatches
from raysft.training.spec import RunSpec, make_spec, outline

_SILENCE_SECONDS = 30.0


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
    with ExitStack() as stack:
        if not output.verbose():
            stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
            transformers.logging.set_verbosity_error()
        if store is None:
            store = raysft.prepare(loaded) if loaded.sources else str(loaded.out)
        _train(store if isinstance(store, Store) else open_store(store), run, loaded)
    return files.join(run, "model")


def _train(store: Store, run: str, recipe: Recipe) -> None:
    options = recipe.train
    if run == store.path:
        raise UsageError("the run's folder is the store's. Give --out a folder of its own.")
    model = options.model or recipe.model or store.manifest.recipe["model"]
    model = os.path.abspath(model) if os.path.isdir(model) else model
    check_shards(store)
    new_ids, state = check_model(store, model), latest_state(run)
    spec = make_spec(store, run, model, new_ids, options, options.workers or 1, state)
    check_peft(spec)
    if is_finished(spec):
        say(f"This run has finished its {spec.steps:,} steps. To train on, raise --steps or --epochs.")
        return
    if state and (changes := spec.plan().changes(state["data"]) + _schedule_changes(spec, state)):
        say(f"Since the checkpoint, {'; '.join(changes)}.")
    failures = 0
    with connect(recipe.address), output.quiet("ray.train"):
        while True:
            known = spec.global_batch if state else options.global_batch
            placement = place_workers(options.model_copy(update={"global_batch": known}))
            spec = make_spec(store, run, model, new_ids, options, placement.workers, state)
            if not failures:
                say(outline(spec))
            if gaps := -spec.global_batch % (placement.workers * options.micro_batch):
                say(f"The global batch does not divide among the workers, so each step has {gaps} weightless packs.")
            _check_cluster(spec, placement)
            cause = _attempt(spec, placement, state["data"]["step"] if state else 0)
            if cause is None:
                return
            before, state = state, latest_state(run)
            failures = failures + 1 if state == before else 1
            since = f"from step {state['data']['step']:,}" if state else "from the start"
            if failures > options.max_failures:
                raise RaysftError(f"training failed: {cause}. The same command goes on {since}; --verbose shows more.")
            say(f"A worker failed: {cause}. Starting again {since} (retry {failures} of {options.max_failures}).")


def _schedule_changes(spec: RunSpec, state: dict[str, Any]) -> list[str]:
    saved = state["schedule"]
    return [f"{key} went from {saved.get(key)} to {now}" for key, now in spec.schedule.items() if saved.get(key) != now]


def _check_cluster(spec: RunSpec, placement: Placement) -> None:
    checks.check_resources([placement.resources] * placement.workers, f"training on {placement.workers} workers")
    readable = [files.join(spec.store.path, MANIFEST)]
    if os.path.isdir(spec.model):
        readable.append(os.path.join(spec.model, "config.json"))
    checks.check_visible(readable, spec.run)


def _attempt(spec: RunSpec, placement: Placement, start: int) -> str | None:
    """Run the workers once. Gives the cause of a failure that is worth another try, and raises any other."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    # ray.train.report would hold every worker until the controller's next poll.
    events = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
    system, path = files.resolve(spec.run, retrying=True)
    trainer = TorchTrainer(
        lambda: work(spec, start, events),
        scaling_config=ray.train.ScalingConfig(
            num_workers=placement.workers, use_gpu=placement.gpu, resources_per_worker=placement.resources
        ),
        run_config=ray.train.RunConfig(name="ray", storage_path=path, storage_filesystem=system),
    )
    with _shown(events, spec, start) as refusals, _interruptible():
        try:
            trainer.fit()
            return None
        except TrainingFailedError as error:
            cause = _cause(error)
    if refusals:
        raise refusals[0]
    return cause


def work(spec: RunSpec, start: int, events: Queue) -> None:
    """What each Ray Train worker runs."""
    context, device = ray.train.get_context(), get_device()
    if device.type == "cpu":  # Ray gives a worker one thread for each CPU that it reserves
        here = ray.get_runtime_context().get_node_id()
        cores = next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == here)
        torch.set_num_threads(max(1, int(cores) // context.get_local_world_size()))
    transformers.logging.disable_progress_bar()
    try:
        Worker(spec, device, events.put if context.get_world_rank() == 0 else lambda event: None, RayBatches).run(start)
    except RaysftError as error:  # the driver may hear first of another rank, which only lost this one
        events.put(error)
        raise


def _cause(error: Exception) -> str:
    failures = list(getattr(error, "worker_failures", {}).values()) or [error]
    texts = [str(failure).strip() for failure in failures]
    if any("died" in text or "health check failed" in text for text in texts):
        return "its process or its node died"
    return files.redact(texts[0].splitlines()[-1].rstrip(".")) if texts[0] else type(failures[0]).__name__


@contextmanager
def _shown(events: Queue, spec: RunSpec, start: int) -> Iterator[list[RaysftError]]:
    """Record the workers' events while the block lasts. Yields the list that their refusals go to."""
    refusals: list[RaysftError] = []
    over, began = threading.Event(), time.monotonic()

    def follow() -> None:
        heard, awaited = time.monotonic(), "the workers to start, and to load, check and compile the model"
        with closing(Metrics(spec.run, start, spec.steps, spec.options.log_every)) as metrics:
            while True:
                ending = over.is_set()
                try:
                    event = events.get(timeout=0.2)
                except Empty:
                    if ending:
                        return
                    if time.monotonic() - heard > _SILENCE_SECONDS:
                        heard = time.monotonic()
                        say(f"Waiting for {awaited} ({heard - began:.0f} s in all).")
                    continue
                if isinstance(event, RaysftError):
                    refusals.append(event)
                    continue
                metrics.record(event)
                heard, awaited = time.monotonic(), "the workers' next step, evaluation or checkpoint"

    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(follow)
        try:
            yield refusals
        finally:
            over.set()
    events.shutdown(force=True)
    following.result()


@contextmanager
def _interruptible() -> Iterator[None]:
    """Ray Train keeps Ctrl-C for itself, and answers it with exit status 0."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as stop:
        if stop.code:
            raise
        raise KeyboardInterrupt from None
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGINT, handler)
