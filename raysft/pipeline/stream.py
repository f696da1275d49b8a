"""A store's steps as a Ray Data stream: each span is read once, and every rank takes its own packs from it."""

import logging
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import pyarrow as pa
import ray
import ray.data

from raysft.errors import RaysftError
from raysft.loading.plan import Plan
from raysft.loading.spans import locate, of_rank, read_span

_SPANS_PER_DATASET = 4
"""The stream is a chain of short datasets: that bounds what is read ahead, and no step is planned before its time."""


def _read(row: pa.Table, world_size: int) -> pa.Table:
    try:
        return read_span(pickle.loads(row["span"][0].as_py()), world_size)
    except RaysftError as error:  # as an exception it would reach the user inside Ray's tracebacks
        return pa.table({"error": [str(error)]})


def stream(plan: Plan, steps: range, world_size: int, nodes: list[str]) -> Iterator[pa.Table]:
    """The dealt packs of each span, in order, read by tasks on these nodes."""
    spans = plan.spans(steps)
    while some := list(islice(spans, _SPANS_PER_DATASET)):
        # Not from_arrow, which runs a task that waits for a free CPU.
        dataset = ray.data.from_blocks([pa.table({"span": [pickle.dumps(locate(plan, span))]}) for span in some])
        dataset.context.execution_options.preserve_order = True
        dataset.context.target_max_block_size = None  # a span stays one block
        dataset.context.enable_progress_bars = False
        # The tasks reserve no CPU, so workers that hold them all cannot starve the stream.
        dataset = dataset.map_batches(
            _read,
            fn_args=[world_size],
            batch_size=None,
            batch_format="pyarrow",
            num_cpus=0,
            compute=ray.data.TaskPoolStrategy(size=1),
            label_selector={"ray.io/node-id": f"in({','.join(nodes)})"},
        )
        yield from dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)


@dataclass
class _Pass:
    tables: Iterator[tuple[int, pa.Table]]
    waiting: dict[int, tuple[pa.Table, set[int]]] = field(default_factory=dict)
    """The spans that some ranks have yet to take, with those ranks."""


@ray.remote(num_cpus=0)
class Feeder:
    """Runs the stream for a group of ranks. Ray's `streaming_split` deals by block size, and drops rows."""

    def __init__(self, plan: Plan, world_size: int, nodes: list[str]) -> None:
        if not os.environ.get("RAYSFT_VERBOSE"):
            logging.getLogger("ray.data").setLevel(logging.ERROR)
        self._plan, self._world_size, self._nodes = plan, world_size, nodes
        self._passes: dict[int, _Pass] = {}
        self._latest = [0] * world_size

    def take(self, rank: int, turn: int, steps: range, span: int) -> pa.Table | RaysftError:
        """A rank's rows of the `span`-th span of `steps`. `turn` counts the times that the rank began to iterate."""
        self._latest[rank] = turn
        self._passes = {key: value for key, value in self._passes.items() if key >= min(self._latest)}
        if turn not in self._passes:
            self._passes[turn] = _Pass(enumerate(stream(self._plan, steps, self._world_size, self._nodes)))
        current = self._passes[turn]
        while span not in current.waiting:
            index, table = next(current.tables)
            current.waiting[index] = (table, set(range(self._world_size)))
        table, ranks = current.waiting[span]
        ranks.remove(rank)
        if not ranks:
            del current.waiting[span]
        return RaysftError(table["error"][0].as_py()) if "error" in table.column_names else of_rank(table, rank)
