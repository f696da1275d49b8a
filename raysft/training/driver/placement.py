"""How many workers a run gets, and what each one reserves."""

import math
from dataclasses import dataclass

import ray

from raysft.cluster.capacity import Resources, alive_nodes, available_gpus, largest_cluster
from raysft.console import say
from raysft.recipe.training import TrainOptions

_CORES_PER_GPU = 4
"""A GPU worker uses them to launch kernels, and to collate, read and compile."""


@dataclass(frozen=True)
class Placement:
    workers: int
    gpu: bool
    resources: Resources
    """What each worker reserves."""
    nodes: frozenset[str] = frozenset()
    """The nodes that Ray Train may put the workers on. It does not keep to where their room was reserved."""


def place_workers(options: TrainOptions) -> Placement:
    """Choose GPUs where the cluster has any or can start any, and else CPUs. Of a range of workers, take the fewest."""
    gpus = available_gpus(options.device)
    workers = options.fewest_workers
    if options.device == "gpu" or gpus:
        if options.workers is None:
            workers = _usable_gpus(options, max(gpus, workers))
        return Placement(workers, gpu=True, resources=_gpu_worker_resources())
    return Placement(workers, gpu=False, resources=_cpu_worker_resources(workers))


def _usable_gpus(options: TrainOptions, gpus: int) -> int:
    """Return the most of these GPUs that the global batch can be divided among."""
    teams = gpus // options.context_parallel  # the workers of a team share their packs
    if options.global_batch and not options.uneven:
        micro_batches = options.global_batch // options.micro_batch
        teams = max(count for count in range(1, teams + 1) if micro_batches % count == 0)
    workers = teams * options.context_parallel
    if workers < gpus:
        say(f"Using {workers} of {gpus} GPUs: a global batch of {options.global_batch} does not divide among more.")
    return workers


def _gpu_worker_resources() -> Resources:
    """Return a GPU, and the cores that go with one on every GPU node, so that other tasks do not starve the worker."""
    largest = largest_cluster()
    nodes = largest.nodes if largest else [node["Resources"] for node in alive_nodes()]
    cores = min((node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU")), default=0)
    if not cores:
        return {"GPU": 1}
    return {"GPU": 1, "CPU": min(cores, _CORES_PER_GPU)}


def _cpu_worker_resources(workers: int) -> Resources:
    """Return a core, or a share of one where the workers outnumber the cores.

    Reading needs none set aside, since its tasks reserve no CPU.
    """
    cores = ray.cluster_resources().get("CPU", 0)
    workers_per_core = math.ceil(workers / cores) if cores else 1
    return {"CPU": math.floor(1000 / workers_per_core) / 1000}
