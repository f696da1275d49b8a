"""Setting up Ray Train to start the workers once, and quickly. Every restart is the driver's."""

import os
from collections.abc import Callable

import ray
import ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from raysft import files
from raysft.cluster import private
from raysft.cluster.local import environment
from raysft.training.driver.backend import WorkerProcesses
from raysft.training.driver.placement import Placement

_TIMING_DEFAULTS = {
    "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "1",  # not 5, since a notice may be as short as 30
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # not 2, since each end of the workers waits for a poll
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",  # not 60, since their room was there a moment ago
}
_UNUSED_CALLBACKS = ("DatasetsCallback", "PlacementGroupCleanerCallback")
"""Each starts a process. The cleaner also holds every end up for 12 seconds where Ray has no dashboard."""


def run_workers(function: Callable[[], None], placement: Placement, run: str) -> None:
    """Run the function on each worker. The caller removes their placement group if Ray Train's controller dies."""
    filesystem, path = files.resolve_location(run, retrying=True)
    # Ray Train would start the workers again at the step that they began at. Its elastic scaling is no use either:
    # it ends them with no checkpoint to resize them, and it counts a draining node as one that can take a worker.
    no_restarts = ray.train.FailureConfig(max_failures=0, max_preemption_failures=0, controller_failure_limit=0)
    trainer = DataParallelTrainer(
        function,
        scaling_config=ray.train.ScalingConfig(
            num_workers=placement.workers, use_gpu=placement.gpu, resources_per_worker=placement.resources
        ),
        backend_config=WorkerProcesses(),
        run_config=ray.train.RunConfig(
            name="ray", storage_path=path, storage_filesystem=filesystem, failure_config=no_restarts
        ),
    )
    _drop_unused_callbacks(trainer)
    _start_shared_actors(placement)
    timings = {name: os.environ.get(name, seconds) for name, seconds in _TIMING_DEFAULTS.items()}
    with environment(**timings):
        trainer.fit()


def _drop_unused_callbacks(trainer: DataParallelTrainer) -> None:
    default_callbacks = private.TRAIN_CALLBACKS.get()
    if default_callbacks:
        used = [callback for callback in default_callbacks(trainer) if type(callback).__name__ not in _UNUSED_CALLBACKS]
        setattr(trainer, private.TRAIN_CALLBACKS.name, lambda: used)


def _start_shared_actors(placement: Placement) -> None:
    """Start two of Ray's actors now. Ray would start each when it is first needed, and keeps it for good."""
    start_coordinator = private.COORDINATOR.get()
    if start_coordinator:
        start_coordinator()  # the controller would wait for it
    if placement.nodes == {ray.get_runtime_context().get_node_id()}:
        return
    start_statistics = private.DATA_STATISTICS.get()
    if start_statistics:
        start_statistics()  # on a worker's node it would be lost with that node, or keep it from being given back
