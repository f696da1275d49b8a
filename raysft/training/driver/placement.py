"""How many workers a run gets, and what each one reserves."""

import math
from dataclasses import dataclass

import ray

from raysft.cluster.capacity import Resources, alive_nodes, available_gpus, largest_cluster
from raysft.console import say
from raysft.recipe.training import TrainOptions

_CORES_FOR_A_GPU = 4
"""For launching kernels, collating, reading and compiling."""


@dataclass(frozen=True)
class Placement:
    workers: int
    gpu: bool
    resources: Resources
    nodes: frozenset[str] = frozenset()
    """Those that Ray Train may put them on. It does not keep to where their room was reserved."""


def place_workers(options: TrainOptions) -> Placement:
    """GPUs where the cluster has any or can start any, else CPUs. Of a range of workers, it places the fewest."""
    gpus = available_gpus(options.device)
    workers = options.fewest_workers
    if options.device == "gpu" or gpus:
        if options.workers is None:
            workers = _dividing(options, max(gpus, workers))
        return Placement(workers, True, _with_a_gpu())
    cpus = ray.cluster_resources().get("CPU", 0)
    # Workers that outnumber the cores share them. Reading needs none set aside: its tasks reserve no CPU.
    on_a_core = math.ceil(workers / cpus) if cpus else 1
    return Placement(workers, False, {"CPU": math.floor(1000 / on_a_core) / 1000})


def _with_a_gpu() -> Resources:
    """A GPU, and the cores that go with one on every GPU node, so that other tasks do not starve the worker."""
    largest = largest_cluster()
    nodes = largest.nodes if largest else [node["Resources"] for node in alive_nodes()]
    cores = min((node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU")), default=0)
    return {"GPU": 1, "CPU": min(cores, _CORES_FOR_A_GPU)} if cores else {"GPU": 1}


def _dividing(options: TrainOptions, gpus: int) -> int:
    """The most of these GPUs that the global batch can be divided among."""
    passes = 0 if options.uneven else (options.global_batch or 0) // options.micro_batch
    sharing = options.context_parallel
    workers = sharing * max(count for count in range(1, gpus // sharing + 1) if passes % count == 0)
    if workers < gpus:
        say(f"Using {workers} of {gpus} GPUs: a global batch of {options.global_batch} does not divide among more.")
    return workers
