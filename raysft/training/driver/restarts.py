"""Starting the workers again and again until the model is saved: after a preemption, a failure, or to grow."""

import os
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from typing import Any

from raysft import files
from raysft.cluster import checks, output
from raysft.console import counted, say
from raysft.errors import RaysftError
from raysft.loading.mix_summary import mix_lines
from raysft.store.lock import Lock
from raysft.store.manifest import MANIFEST
from raysft.training.driver.attempt import AttemptEnding, Reason, run_attempt
from raysft.training.driver.placement import Placement, place_workers
from raysft.training.driver.sizing import reserved
from raysft.training.reporting.metrics import Log, Metrics
from raysft.training.saving.checkpoints import State, sound_state, steps_done
from raysft.training.saving.finishing import remake_spec
from raysft.training.spec import RunSpec

_MOST_LOST_NODES = 10
"""If more nodes go with no notice between two checkpoints, it is likely the run itself that takes them down."""


def train_to_the_end(spec: RunSpec, state: State | None, lock: Lock, log: Log, began: float) -> None:
    """Make attempts until one saves the model, or raise once too many have failed.

    `state` is that of the newest sound checkpoint. `began` is the `time.monotonic` at which the phase `starting` began.
    """
    # A run that took the GPUs that there were goes on with those that are left, unless its memory is spread over them.
    may_shrink = spec.options.workers is None and spec.options.strategy != "fsdp"
    spec = _settle_on_cluster(spec, state)
    say("\n".join(mix_lines(spec.plan(), spec.steps)))
    endings_since_checkpoint: Counter[Reason] = Counter()
    source_names = [source.name for source in spec.store.manifest.sources]
    fingerprint = state["data"]["fingerprint"] if state else None
    metrics = Metrics(spec.run, steps_done(state), spec.steps, spec.options.log_every, log, source_names, fingerprint)
    with closing(metrics):
        while True:
            with reserved(spec.options) as placement:
                _check_nodes(spec)
            _say_padding(spec, placement)
            ending = run_attempt(spec, placement, steps_done(state), lock, metrics, began)
            if ending.reason is Reason.FINISHED:
                return

            began = time.monotonic()
            previous_state = state
            with output.waiting(lambda: "the newest checkpoint to be read against its checksums"):
                state = sound_state(spec.run)
            if state != previous_state:
                endings_since_checkpoint.clear()
            endings_since_checkpoint[ending.reason] += 1
            times = endings_since_checkpoint[ending.reason]
            _give_up_if_hopeless(spec, ending, step=steps_done(state), times=times)
            _go_back(spec, metrics, ending, step=steps_done(state), times=times)
            if may_shrink and ending.reason in (Reason.PREEMPTED, Reason.NODE_LOST):
                may_shrink = False
                spec = _with_options(spec, workers=f"{spec.options.context_parallel}:{placement.workers}")


def _settle_on_cluster(spec: RunSpec, state: State | None) -> RunSpec:
    """Make the choices that no later state of the cluster may change: the device and the global batch."""
    options = spec.options
    if state:
        options = options.model_copy(update={"global_batch": spec.global_batch})
    placement = place_workers(options)
    spec = remake_spec(spec, placement.workers, state)
    purpose = f"training on {counted(placement.workers, 'worker')}"
    checks.check_possible([placement.resources] * placement.workers, purpose)
    device = "gpu" if placement.gpu else "cpu"
    workers = options.workers or placement.workers
    return _with_options(spec, device=device, global_batch=spec.global_batch, workers=workers)


def _with_options(spec: RunSpec, **changes: Any) -> RunSpec:
    return replace(spec, options=spec.options.model_copy(update=changes))


def _check_nodes(spec: RunSpec) -> None:
    """Raise unless the nodes see the store, the folders of the models, and the run's folder."""
    models = {spec.model}
    if spec.reference:
        models.add(spec.reference.pretrained.name)
    readable = [files.join(spec.store.path, MANIFEST)]
    readable += [os.path.join(model, "config.json") for model in sorted(models) if os.path.isdir(model)]
    checks.check_visible(readable, spec.run)


def _say_padding(spec: RunSpec, placement: Placement) -> None:
    packs_at_once = placement.workers // spec.options.context_parallel * spec.options.micro_batch
    padding = -spec.global_batch % packs_at_once
    if padding:
        packs = counted(padding, "weightless pack")
        say(f"The global batch does not divide among the workers, so each step has {packs}.")


def _give_up_if_hopeless(spec: RunSpec, ending: AttemptEnding, *, step: int, times: int) -> None:
    """Raise if attempts have ended in this way too many `times` since the checkpoint of `step` steps."""
    origin = _from_step(step)
    if ending.reason is Reason.FAILED and times > spec.options.max_failures:
        raise RaysftError(f"training failed: {ending.cause}. The same command goes on {origin}; --verbose shows more.")
    if ending.reason is Reason.NODE_LOST and times > _MOST_LOST_NODES:
        raise RaysftError(
            f"training failed: nodes went {times} times with no notice and no checkpoint between. If they were not "
            f"preempted, see whether they ran out of memory or disk. The same command goes on {origin}."
        )


def _go_back(spec: RunSpec, metrics: Metrics, ending: AttemptEnding, *, step: int, times: int) -> None:
    """Forget the steps from `step` on, and say why the workers start again."""
    origin = _from_step(step)
    lost_steps = metrics.go_back_to(step)
    if ending.reason is Reason.FAILED:
        retry = f"retry {times} of {spec.options.max_failures}"
        say(f"A worker failed: {ending.cause}. Starting again {origin} ({retry}, {counted(lost_steps, 'step')} lost).")
    elif ending.reason is Reason.GROWING:
        say(f"Starting again {origin}, to take more workers.")
    elif ending.reason is Reason.NO_ROOM:
        say("The workers' room was taken before they could start. Asking for it again.")
    else:
        metrics.record({"preempted": step, "lost_steps": lost_steps, "had_notice": ending.reason is Reason.PREEMPTED})


def _from_step(step: int) -> str:
    return f"from step {step:,}" if step else "from the start"
