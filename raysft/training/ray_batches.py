"""The batches inside a Ray Train worker. Each rank has Ray Data read its part of a fetch, on the rank's own node."""

import logging
import pickle
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray
import ray.data
import ray.train.torch
import torch.distributed as dist

from raysft.cluster.output import verbose
from raysft.errors import RaysftError, UsageError
from raysft.loading.batches import Batches
from raysft.loading.fetches import Fetch, read_groups, read_pickled


class RayBatches(Batches):
    """`Batches` that come through Ray Data, on the worker's device. Every worker of a `TorchTrainer` makes one.

    Example:
        def loop():  # given to a TorchTrainer
            for batch in raysft.RayBatches("store", global_batch=8, model=model):
                raysft.loss(model, batch).backward()
    """

    if not TYPE_CHECKING:  # so that checkers and editors see the arguments of `Batches`

        def __init__(self, *args: Any, **options: Any) -> None:
            if not (ray.is_initialized() and dist.is_initialized()):
                raise UsageError("raysft.RayBatches works inside a TorchTrainer's loop. Elsewhere, use raysft.Batches.")
            super().__init__(*args, **{"device": ray.train.torch.get_device(), **options})
            if not self._together:
                raise UsageError("raysft.RayBatches takes its rank from Ray Train. To choose one, use raysft.Batches.")
            if not verbose():
                logging.getLogger("ray.data").setLevel(logging.ERROR)

    def _read(self, fetch: Fetch) -> pa.Table:
        return read_on_this_node(fetch)


def read_on_this_node(fetch: Fetch) -> pa.Table:
    """`read_groups` as a Ray Data task, which keeps fetching and decoding out of the training process."""
    if not fetch.groups:
        return read_groups(fetch)
    # Not from_arrow, which runs a task that waits for a free CPU.
    dataset = ray.data.from_blocks([pa.table({"fetch": [pickle.dumps(replace(fetch, steps=[]))]})])
    dataset.context.target_max_block_size = None  # the packs stay one block
    dataset.context.enable_progress_bars = False
    dataset = dataset.map_batches(
        read_pickled,
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=0,  # so that workers that hold every CPU cannot starve it
        label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
    )
    (table,) = dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
    if "error" in table.column_names:
        raise RaysftError(table["error"][0].as_py())
    return table
