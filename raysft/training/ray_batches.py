"""`raysft.RayBatches`: the batches inside a Ray Train worker.

A fetch is the packs of some consecutive steps, which are read at once. Each rank has Ray Data read its part of a fetch
and decode its images, on the rank's own node.
"""

import logging
import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray
import ray.data
import ray.train.torch
import torch.distributed as dist

from raysft.console import verbose
from raysft.errors import RaysftError, UsageError
from raysft.images.pixels import Decoder, Pixels, decode_pickled
from raysft.loading.fetches import Fetch, read_groups, read_pickled
from raysft.training.batches import Batches
from raysft.types import Image

_DECODING_TASKS = 2
"""This many tasks decode for one rank at once. Each has threads of its own."""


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
            if not self._in_process_group:
                raise UsageError("raysft.RayBatches takes its rank from Ray Train. To choose one, use raysft.Batches.")
            if not verbose():
                logging.getLogger("ray.data").setLevel(logging.ERROR)

    def _rank_tables(self, steps: range) -> Iterator[pa.Table]:
        self._first_step = steps.start
        return super()._rank_tables(steps)

    def _read(self, fetch: Fetch) -> pa.Table:
        # The loop can only wait for its first fetch, and a task's process takes seconds to start. So that is read here.
        if fetch.first_step == self._first_step:
            return read_groups(fetch)
        return read_on_this_node(fetch)

    def _decode_images(self, decoder: Decoder, wanted: list[list[Image]]) -> Iterator[dict[str, Pixels]]:
        """Decode each step's images in a task. Ray Data bounds how far the tasks run ahead."""
        rows = [pa.table({"images": [pickle.dumps((decoder, images))]}) for images in wanted if images]
        tables = _map_on_this_node(rows, decode_pickled, most_tasks=_DECODING_TASKS)

        def next_pixels(images: list[Image]) -> dict[str, Pixels]:
            if not images:
                return {}
            return pickle.loads(next(tables)["pixels"][0].as_buffer())

        return map(next_pixels, wanted)


def read_on_this_node(fetch: Fetch) -> pa.Table:
    """Run `read_groups` as a Ray Data task, which keeps fetching and decoding out of the training process."""
    if not fetch.groups:
        return read_groups(fetch)
    rows = [pa.table({"fetch": [pickle.dumps(replace(fetch, steps=[]))]})]
    (table,) = _map_on_this_node(rows, read_pickled, most_tasks=1)
    return table


def _map_on_this_node(
    rows: list[pa.Table], function: Callable[[pa.Table], pa.Table], *, most_tasks: int
) -> Iterator[pa.Table]:
    """Call the function on each row in a task, with `most_tasks` running at once. Yield the results in order."""
    dataset = ray.data.from_blocks(rows)  # not from_arrow, which runs a task that waits for a free CPU
    dataset.context.target_max_block_size = None  # a result stays one block
    dataset.context.enable_progress_bars = False
    dataset.context.execution_options.preserve_order = True
    dataset = dataset.map_batches(
        function,
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.TaskPoolStrategy(size=min(most_tasks, len(rows))),
        num_cpus=0,  # so that workers that hold every CPU cannot starve it
        label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        # A node that has had notice of preemption takes no more tasks, and its worker must still finish its step.
        fallback_strategy=[{"label_selector": {}}],
    )
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        if "error" in table.column_names:
            raise RaysftError(table["error"][0].as_py())
        yield table
