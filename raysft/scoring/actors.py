"""A pool of Ray Data actors, each with a copy of the model. Ray Data starts a lost one again, and repeats its task."""

import math
from collections.abc import Callable, Iterator, Sequence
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


class _Actor:
    def __init__(self, task: Callable[[Any], None], threads: int) -> None:
        self._task = task
        torch.set_num_threads(threads)

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        for number, part in values_in(block):
            try:
                self._task(part)
            except RaysftError as error:  # it travels as a value, since Ray would wrap it in tracebacks
                yield block_of(error)
            else:
                yield block_of(number)


def on_actors(
    task: Callable[[Any], None],
    parts: Sequence[Any],
    options: TrainOptions,
    gpus_each: int,
    readable: list[str],
    writable: str,
) -> Iterator[int]:
    """Run the task on each part, and yield each one's number when it is done."""
    gpus, cpus = available_gpus(options.device), ray.cluster_resources().get("CPU", 1)
    named = options.fewest_workers if options.workers else None
    if options.device == "gpu" or gpus:
        largest = largest_cluster()
        most = sum(node.get("GPU", 0) // gpus_each for node in largest.nodes) if largest else len(parts)
        actors, resources, threads = named or max(1, int(most)), {"GPU": float(gpus_each)}, 4
    else:
        actors = named or len(ray.nodes())
        threads = max(1, int(cpus) // actors)
        resources = {"CPU": min(1.0, math.floor(1000 * cpus / actors) / 1000)}
    actors = min(actors, len(parts))
    checks.check_resources([resources], "scoring")
    checks.check_visible(readable, writable)
    dataset = dataset_of(list(enumerate(parts))).map_batches(
        _Actor,
        fn_constructor_args=(task, threads),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            min_size=actors if named else 1, max_size=actors, max_tasks_in_flight_per_actor=1
        ),
        num_cpus=resources.get("CPU", 0),
        num_gpus=resources.get("GPU", 0),
    )
    return results_of(dataset)
