"""An attempt is one start of the workers. This file runs one, and works out why it ended.

`restarts.py` decides from that ending whether and how to start the workers again.
"""

import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any

import ray
from ray.train.v2.api.exceptions import PreemptionError, TrainingFailedError

from raysft import files
from raysft.cluster.output import cause_of
from raysft.cluster.reserving import gone_nodes
from raysft.cluster.signals import TERMINATED, handling
from raysft.console import say
from raysft.store.lock import Lock
from raysft.training.driver.following import Follower, Progress
from raysft.training.driver.placement import Placement
from raysft.training.driver.ray_train import run_workers
from raysft.training.driver.sizing import Growth
from raysft.training.driver.work import work
from raysft.training.reporting.metrics import Metrics
from raysft.training.saving.checkpoints import saved_steps
from raysft.training.saving.finishing import is_run_finished
from raysft.training.spec import RunSpec


class Reason(Enum):
    FINISHED = "the model is saved"
    GROWING = "there is room for more workers"
    NO_ROOM = "other work, or a node's end, took the room before the workers could"
    PREEMPTED = "a node gave notice"
    NODE_LOST = "a node went with no notice"
    FAILED = "a worker failed on a node that is still there"


@dataclass(frozen=True)
class AttemptEnding:
    reason: Reason
    cause: str = ""
    """What made a worker fail, on one line."""


def run_attempt(
    spec: RunSpec, placement: Placement, first_step: int, lock: Lock, metrics: Metrics, began: float
) -> AttemptEnding:
    """Run the workers once, and return why they ended. Raise a failure that is not worth another try.

    `began` is the `time.monotonic` at which the phase `starting` began.
    After SIGTERM the workers finish their step and write a checkpoint, and this raises SystemExit(143).
    """
    progress = Progress()
    failure = None
    with closing(Growth(spec.options, placement)) as growth:
        follower = Follower(progress, metrics, growth, began)
        # The lambda is pickled for the workers, so it must hold the queues and not the follower.
        events = follower.events
        orders = follower.orders
        with follower.following(), _interruptible(progress):
            try:
                run_workers(lambda: work(spec, first_step, lock, events, orders), placement, spec.run)
            except (TrainingFailedError, ray.exceptions.RayActorError) as error:
                failure = error
    if isinstance(failure, ray.exceptions.RayActorError) and progress.placement_group:
        ray.util.remove_placement_group(progress.placement_group)
    ending = _ending(spec, placement, progress, failure)
    if progress.terminated and ending.reason is not Reason.FINISHED:
        saved_step = max(saved_steps(spec.run), default=0)
        say(f"Stopped by SIGTERM. The same command goes on from step {saved_step:,}.")
        sys.exit(TERMINATED)
    return ending


def _ending(spec: RunSpec, placement: Placement, progress: Progress, failure: Exception | None) -> AttemptEnding:
    """Return why an attempt ended.

    When a node dies, the workers on the others fail in any way. So their errors count only if no node did.
    """
    if is_run_finished(spec):
        return AttemptEnding(Reason.FINISHED)
    start_failure = getattr(failure, "controller_failure", None)
    if type(start_failure).__name__ == "WorkerGroupStartupTimeoutError":
        return AttemptEnding(Reason.NO_ROOM)
    had_notice = progress.has_notice or isinstance(failure, PreemptionError)
    if failure and not had_notice and _has_lost_a_node(placement, progress):
        return AttemptEnding(Reason.NODE_LOST)
    if progress.refusals:  # also after a notice, which must not hide a checkpoint that could not be written
        raise progress.refusals[0]
    if had_notice:
        return AttemptEnding(Reason.PREEMPTED)
    if failure is None and progress.was_told_to_grow:
        return AttemptEnding(Reason.GROWING)
    if failure is None:
        return AttemptEnding(Reason.FAILED, f"the workers ended, and {files.redact(spec.run)} lacks their model")
    return AttemptEnding(Reason.FAILED, _cause(failure, progress.crashes))


def _has_lost_a_node(placement: Placement, progress: Progress) -> bool:
    if len(progress.nodes) == placement.workers:
        return bool(gone_nodes(set(progress.nodes)))
    return bool(gone_nodes(placement.nodes))  # a worker that has not begun may have been on any of them


def _cause(error: Exception, crashes: list[str]) -> str:
    """Return why an attempt failed, on one line."""
    if isinstance(error, ray.exceptions.RayActorError):
        return "Ray Train's controller died"
    start_failure = getattr(error, "controller_failure", None)
    if start_failure:
        if str(start_failure).endswith("failed to initialize."):  # all that Ray keeps of a process that said nothing
            return "a worker could not start (its process died)"
        return f"a worker could not start ({cause_of(start_failure)})"

    worker_failures = list(getattr(error, "worker_failures", {}).values()) or [error]
    texts = [str(failure).strip() for failure in worker_failures]
    if any("died" in text or "health check failed" in text for text in texts):
        return "its process died"
    if crashes:
        return files.redact(crashes[0]).rstrip(".")
    last_line = texts[0].rpartition("\n")[2] or type(error).__name__
    return files.redact(last_line).rstrip(".")


@contextmanager
def _interruptible(progress: Progress) -> Iterator[None]:
    """Note a SIGTERM, and turn Ctrl-C into KeyboardInterrupt: Ray Train answers it with a silent exit."""

    def on_sigterm(*handler_arguments: Any) -> None:
        is_first = not progress.terminated
        progress.terminated = True
        if is_first and not progress.started:  # there is nothing to save yet. The workers end with their queues
            raise KeyboardInterrupt

    try:
        with handling(signal.SIGINT), handling(signal.SIGTERM, on_sigterm):
            yield
    except (SystemExit, KeyboardInterrupt):
        if not progress.terminated:
            raise KeyboardInterrupt from None
