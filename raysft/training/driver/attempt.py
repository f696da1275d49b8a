"""One start of the workers, and why it ended."""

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
from raysft.training.saving.finishing import is_finished
from raysft.training.spec import RunSpec


class Reason(Enum):
    FINISHED = "the model is saved"
    GROWING = "there is room for more workers"
    NO_ROOM = "other work, or a node's end, took the room before the workers could"
    PREEMPTED = "a node gave notice"
    NODE_LOST = "a node went with no notice"
    FAILED = "a worker failed on a node that is still there"


@dataclass(frozen=True)
class Ending:
    reason: Reason
    cause: str = ""
    """Of a failure, on one line."""


def attempt(spec: RunSpec, placement: Placement, start: int, lock: Lock, metrics: Metrics, began: float) -> Ending:
    """Run the workers once. Raises a failure that is not worth another try.

    `began` is when the phase `starting` did, by `time.monotonic`.
    After SIGTERM the workers finish their step and write a checkpoint, and this raises SystemExit(143).
    """
    progress = Progress()
    failure = None
    with closing(Growth(spec.options, placement)) as growth:
        follower = Follower(progress, metrics, growth, began)
        events, orders = follower.events, follower.orders
        with follower.following(), _interruptible(progress):
            try:
                run_workers(lambda: work(spec, start, lock, events, orders), placement, spec.run)
            except (TrainingFailedError, ray.exceptions.RayActorError) as error:
                failure = error
    if isinstance(failure, ray.exceptions.RayActorError) and progress.group:
        ray.util.remove_placement_group(progress.group)
    ending = _ending(spec, placement, progress, failure)
    if progress.terminated and ending.reason is not Reason.FINISHED:
        say(f"Stopped by SIGTERM. The same command goes on from step {max(saved_steps(spec.run), default=0):,}.")
        sys.exit(TERMINATED)
    return ending


def _ending(spec: RunSpec, placement: Placement, progress: Progress, failure: Exception | None) -> Ending:
    """When a node dies, the workers on the others fail in any way. So their errors count only if none did."""
    if is_finished(spec):
        return Ending(Reason.FINISHED)
    if type(getattr(failure, "controller_failure", None)).__name__ == "WorkerGroupStartupTimeoutError":
        return Ending(Reason.NO_ROOM)
    had_notice = progress.has_notice or isinstance(failure, PreemptionError)
    are_all_placed = len(progress.nodes) == placement.workers
    if failure and not had_notice and gone_nodes(set(progress.nodes) if are_all_placed else placement.nodes):
        return Ending(Reason.NODE_LOST)
    if progress.refusals:  # also after a notice, which must not hide a checkpoint that could not be written
        raise progress.refusals[0]
    if had_notice:
        return Ending(Reason.PREEMPTED)
    if failure is None and progress.was_told_to_grow:
        return Ending(Reason.GROWING)
    if failure is None:
        return Ending(Reason.FAILED, f"the workers ended, and {files.redact(spec.run)} lacks their model")
    return Ending(Reason.FAILED, _cause(failure, progress.crashes))


def _cause(error: Exception, crashes: list[str]) -> str:
    """Why an attempt failed, on one line."""
    if isinstance(error, ray.exceptions.RayActorError):
        return "Ray Train's controller died"
    if start := getattr(error, "controller_failure", None):
        died = str(start).endswith("failed to initialize.")  # all that Ray keeps of a process that said nothing
        return f"a worker could not start ({'its process died' if died else cause_of(start)})"
    texts = [str(failure).strip() for failure in getattr(error, "worker_failures", {}).values() or [error]]
    if any("died" in text or "health check failed" in text for text in texts):
        return "its process died"
    last_line = texts[0].rpartition("\n")[2] or type(error).__name__
    return files.redact(crashes[0] if crashes else last_line).rstrip(".")


@contextmanager
def _interruptible(progress: Progress) -> Iterator[None]:
    """Note a SIGTERM, and turn Ctrl-C into KeyboardInterrupt: Ray Train answers it with a silent exit."""

    def terminate(*given: Any) -> None:
        first, progress.terminated = not progress.terminated, True
        if first and not progress.started:  # there is nothing to save yet. The workers end with their queues
            raise KeyboardInterrupt

    try:
        with handling(signal.SIGINT), handling(signal.SIGTERM, terminate):
            yield
    except (SystemExit, KeyboardInterrupt):
        if not progress.terminated:
            raise KeyboardInterrupt from None
