"""Score parts on a pool of Ray Data actors, each with a copy of the model, for `raysft score`.

If an actor is lost, Ray Data starts it again and repeats its task.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray
import ray.data
import torch

from raysft.cluster import checks
from raysft.cluster.capacity import available_gpus, largest_cluster
from raysft.cluster.ray_data import block_of, dataset_of, results_of, values_in
from raysft.errors import RaysftError
from raysft.recipe.training import TrainOptions

_THREADS_BESIDE_A_GPU = 4


class _Actor:
    def __init__(self, task: Callable[[Any], None], threads: int) -> None:
        self._task = task
        torch.set_num_threads(threads)

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        for index, part in values_in(block):
            try:
                self._task(part)
            except RaysftError as error:  # it travels as a value, since Ray would wrap it in tracebacks
                yield block_of(error)
            else:
                yield block_of(index)


@dataclass(frozen=True)
class _PoolSize:
    actors: int
    resources: dict[str, float]
    """What each actor reserves."""
    threads: int
    """The number of torch's threads in each actor."""


def on_actors(
    task: Callable[[Any], None],
    parts: Sequence[Any],
    options: TrainOptions,
    *,
    gpus_each: int,
    readable: list[str],
    writable: str,
) -> Iterator[int]:
    """Run the task on each part, and yield each part's index once it is done.

    Every node must be able to read the files in `readable`, and to write in the folder `writable`.
    """
    requested_actors = options.fewest_workers if options.workers else None
    if available_gpus(options.device) or options.device == "gpu":
        size = _gpu_pool(requested_actors, gpus_each, len(parts))
    else:
        size = _cpu_pool(requested_actors)
    most_actors = min(size.actors, len(parts))
    fewest_actors = most_actors if requested_actors else 1
    checks.check_resources([size.resources], "scoring")
    checks.check_visible(readable, writable)

    pool = ray.data.ActorPoolStrategy(min_size=fewest_actors, max_size=most_actors, max_tasks_in_flight_per_actor=1)
    dataset = dataset_of(list(enumerate(parts))).map_batches(
        _Actor,
        fn_constructor_args=(task, size.threads),
        batch_size=None,
        batch_format="pyarrow",
        compute=pool,
        num_cpus=size.resources.get("CPU", 0),
        num_gpus=size.resources.get("GPU", 0),
        memory=0,  # as in `cluster/ray_data.py`, so that an autoscaler can replace a lost node
    )
    return results_of(dataset)


def _gpu_pool(requested_actors: int | None, gpus_each: int, part_count: int) -> _PoolSize:
    """By default there are as many actors as the cluster could hold at its largest, or one for each part."""
    largest = largest_cluster()
    capacity = part_count
    if largest:
        capacity = int(sum(node.get("GPU", 0) // gpus_each for node in largest.nodes))
    actors = requested_actors or max(1, capacity)
    return _PoolSize(actors, {"GPU": float(gpus_each)}, _THREADS_BESIDE_A_GPU)


def _cpu_pool(requested_actors: int | None) -> _PoolSize:
    """By default there is an actor for each node. The actors share the cluster's cores."""
    cpus = ray.cluster_resources().get("CPU", 1)
    actors = requested_actors or len(ray.nodes())
    cpus_each = min(1.0, math.floor(1000 * cpus / actors) / 1000)
    return _PoolSize(actors, {"CPU": cpus_each}, threads=max(1, int(cpus) // actors))
