"""The batches inside a Ray Train worker."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import ray
import ray.train.collective
import ray.train.torch
import torch.distributed as dist
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysft.errors import RaysftError, UsageError
from raysft.loading.batches import Batches
from raysft.pipeline.stream import Feeder


class RayBatches(Batches):
    """`Batches` that come through Ray Data, on the worker's device. Every worker of a `TorchTrainer` makes one."""

    def __init__(self, *args: Any, **options: Any) -> None:
        if not (ray.is_initialized() and dist.is_initialized()):
            raise UsageError("raysft.RayBatches works inside a TorchTrainer's loop. Elsewhere, use raysft.Batches.")
        super().__init__(*args, **{"device": ray.train.torch.get_device(), **options})
        if not self._together:
            raise UsageError("raysft.RayBatches takes its rank from Ray Train. To choose one, use raysft.Batches.")
        here, nodes = ray.get_runtime_context().get_node_id(), [""] * self.world_size
        dist.all_gather_object(nodes, here)
        feeder = None
        if self.rank == 0:
            placed = Feeder.options(scheduling_strategy=NodeAffinitySchedulingStrategy(here, soft=False))  # type: ignore[attr-defined]
            feeder = placed.remote(self.plan, self.world_size, sorted(set(nodes)))
        self._feeder, self._turn = ray.train.collective.broadcast_from_rank_zero(feeder), 0

    def _tables(self, steps: range) -> Iterator[pa.Table]:
        self._turn += 1
        turn = self._turn
        asked = (self._feeder.take.remote(self.rank, turn, steps, at) for at, _ in enumerate(self.plan.spans(steps)))
        following = next(asked, None)
        while following is not None:
            table = ray.get(following)
            if isinstance(table, RaysftError):
                raise table
            following = next(asked, None)
            if following is not None:
                ray.wait([following], timeout=0, fetch_local=True)
            yield table
