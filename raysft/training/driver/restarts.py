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
from raysft.store.lock import Lock
from raysft.store.manifest import MANIFEST
from raysft.training.driver.attempt import Ending, Reason, attempt
from raysft.training.driver.placement import Placement, place_workers
from raysft.training.driver.sizing import reserved
from raysft.training.reporting.metrics import Metrics
from raysft.training.reporting.trackers import Log
from raysft.training.saving.checkpoints import State, sound_state
from raysft.training.saving.finishing import for_workers
from raysft.training.spec import RunSpec, outline

_MOST_LOST_NODES = 10
"""Between two checkpoints, with no notice. Past that, it is likely the run itself that takes its nodes down."""


def train_to_the_end(spec: RunSpec, state: State | None, lock: Lock, log: Log, began: float) -> None:
    """`state` is that of the newest sound checkpoint. `began` is when the phase `starting` did."""
    # A run that took the GPUs that there were goes on with those that are left, unless its memory is spread over them.
    may_shrink = spec.options.workers is None and spec.options.strategy != "fsdp"
    spec = _settled(spec, state)
    say(outline(spec))
    endings_since_checkpoint: Counter[Reason] = Counter()
    with closing(Metrics(spec.run, _step_of(state), spec.steps, spec.options.log_every, log)) as metrics:
        while True:
            with reserved(spec.options) as placement:
                _check_nodes(spec)
            _say_gaps(spec, placement)
            ending = attempt(spec, placement, _step_of(state), lock, metrics, began)
            if ending.reason is Reason.FINISHED:
                return
            began = time.monotonic()
            resumed = state
            with output.waiting(lambda: "the newest checkpoint to be read against its checksums"):
                state = sound_state(spec.run)
            if state != resumed:
                endings_since_checkpoint.clear()
            endings_since_checkpoint[ending.reason] += 1
            _go_back(spec, metrics, _step_of(state), ending, endings_since_checkpoint[ending.reason])
            if may_shrink and ending.reason in (Reason.PREEMPTED, Reason.NODE_LOST):
                may_shrink = False
                spec = _with_options(spec, workers=f"{spec.options.context_parallel}:{placement.workers}")


def _settled(spec: RunSpec, state: State | None) -> RunSpec:
    """The spec with the choices made that no later state of the cluster may change: the device and the global batch."""
    options = spec.options
    if state:
        options = options.model_copy(update={"global_batch": spec.global_batch})
    placement = place_workers(options)
    spec = for_workers(spec, placement.workers, state)
    what = f"training on {counted(placement.workers, 'worker')}"
    checks.check_possible([placement.resources] * placement.workers, what)
    device = "gpu" if placement.gpu else "cpu"
    return _with_options(
        spec, device=device, global_batch=spec.global_batch, workers=options.workers or placement.workers
    )


def _with_options(spec: RunSpec, **changes: Any) -> RunSpec:
    return replace(spec, options=spec.options.model_copy(update=changes))


def _step_of(state: State | None) -> int:
    return int(state["data"]["step"]) if state else 0


def _go_back(spec: RunSpec, metrics: Metrics, step: int, ending: Ending, times: int) -> None:
    """Forget the steps from `step` on, and say why. Raises if attempts have ended so too many `times`."""
    since = f"from step {step:,}" if step else "from the start"
    most_failures = spec.options.max_failures
    if ending.reason is Reason.FAILED and times > most_failures:
        raise RaysftError(f"training failed: {ending.cause}. The same command goes on {since}; --verbose shows more.")
    if ending.reason is Reason.NODE_LOST and times > _MOST_LOST_NODES:
        raise RaysftError(
            f"training failed: nodes went {times} times with no notice and no checkpoint between. If they were not "
            f"preempted, see whether they ran out of memory or disk. The same command goes on {since}."
        )
    lost_steps = metrics.go_back_to(step)
    if ending.reason is Reason.FAILED:
        retry = f"retry {times} of {most_failures}"
        say(f"A worker failed: {ending.cause}. Starting again {since} ({retry}, {counted(lost_steps, 'step')} lost).")
    elif ending.reason is Reason.GROWING:
        say(f"Starting again {since}, to take more workers.")
    elif ending.reason is Reason.NO_ROOM:
        say("The workers' room was taken before they could start. Asking for it again.")
    else:
        metrics.record({"preempted": step, "lost_steps": lost_steps, "had_notice": ending.reason is Reason.PREEMPTED})


def _say_gaps(spec: RunSpec, placement: Placement) -> None:
    packs_at_once = placement.workers // spec.options.context_parallel * spec.options.micro_batch
    if gaps := -spec.global_batch % packs_at_once:
        say(f"The global batch does not divide among the workers, so each step has {counted(gaps, 'weightless pack')}.")


def _check_nodes(spec: RunSpec) -> None:
    readable = [files.join(spec.store.path, MANIFEST)]
    models = {spec.model, spec.reference.pretrained.name if spec.reference else spec.model}
    readable += [os.path.join(model, "config.json") for model in sorted(models) if os.path.isdir(model)]
    checks.check_visible(readable, spec.run)
