"""This module has the executor that runs functions as Ray Data tasks.

Ray Data moves blocks, which are Arrow tables. Python values travel in them pickled, one in each row. Usually one task
reads a unit and processes its splits. A streamed unit is a file that cannot be divided: one task reads it, and feeds
its splits to other tasks.
"""

import pickle
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysft import files
from raysft.cluster import output
from raysft.cluster.executor import FinishedSplit, T
from raysft.cluster.signals import sigterm_masked
from raysft.console import verbose
from raysft.errors import RaysftError
from raysft.reading.splits import Split, read_splits
from raysft.reading.units import Unit
from raysft.recipe.schema import Recipe
from raysft.store.work import Folder, MemoryFolder

# The reader of a streamed unit runs beside the tasks that it feeds, even on a single CPU. It asks for a little, not
# for nothing, to stay off a head node that has none.
_READER_CPUS = 0.002
_FED_TASK_CPUS = 0.99
_MOST_TASKS = 8_000
"""Each task costs the driver some milliseconds. This many still give every core of a hundred nodes several."""
_TASKS_PER_CPU = 4
"""Where tasks are queued, this many are under way for each core."""
_shared_cache: dict[str, Any] = {}
"""A worker keeps the latest shared value here, under its key."""


@dataclass(frozen=True)
class _Shared:
    """A value that all tasks need. It is sent once, and each worker unpickles it once."""

    key: str
    reference: Any

    @classmethod
    def put(cls, value: Any) -> "_Shared":
        return cls(uuid.uuid4().hex, ray.put(value))

    def get(self) -> Any:
        if self.key not in _shared_cache:
            _shared_cache.clear()
            _shared_cache[self.key] = ray.get(self.reference)
        return _shared_cache[self.key]


def block_of(value: Any) -> pa.Table:
    """Return a block that holds this one value."""
    return _block_of_pickles([pickle.dumps(value, pickle.HIGHEST_PROTOCOL)])


def _block_of_pickles(pickles: list[bytes]) -> pa.Table:
    return pa.table({"pickle": pa.array(pickles, pa.large_binary())})


def values_in(block: pa.Table) -> Iterator[Any]:
    return (pickle.loads(cell.as_buffer()) for cell in block["pickle"])


def dataset_of(items: Sequence[Any]) -> Any:
    """Return a Dataset with a block, and so a task, for each item. If there are very many, a few share a block."""
    pickles = [cloudpickle.dumps(item) for item in items]
    per_block = 1 + len(items) // _MOST_TASKS
    blocks = [_block_of_pickles(pickles[start : start + per_block]) for start in range(0, len(pickles), per_block)]
    dataset = ray.data.from_blocks(blocks)  # from_arrow would run a task for each block
    context = dataset.context
    context.enable_progress_bars = verbose()
    context.print_on_execution_start = verbose()
    return dataset


def _flat_map(
    dataset: Any, function: Callable[[Any], Iterator[Any]], name: str, *, as_tables: bool = False, **options: Any
) -> Any:
    """Return a Dataset of all that `function` yields for each value. `options` go to `map_batches`.

    A failure that the user can mend travels on as a value, since Ray would wrap it in tracebacks. With `as_tables`,
    the function yields Arrow tables, which become the blocks as they are. A failure must then be raised.
    """

    def apply(block: pa.Table) -> Iterator[pa.Table]:
        for value in values_in(block):
            try:
                if isinstance(value, RaysftError):
                    raise value
                with sigterm_masked(False):  # a user's transform may start processes, and end them
                    if as_tables:
                        yield from function(value)
                    else:
                        yield from map(block_of, function(value))
            except (RaysftError, OSError) as error:
                if as_tables:
                    raise
                if isinstance(error, RaysftError):
                    yield block_of(error)
                else:
                    yield block_of(RaysftError(files.redact(str(error))))

    apply.__name__ = name  # Ray names the tasks after it
    # Without `memory=0`, Ray Data asks for as much as earlier tasks put out. An autoscaler whose node types state no
    # memory can start no node for such a task, so a job that had lost its nodes would wait for ever.
    return dataset.map_batches(
        apply, batch_size=None, batch_format="pyarrow", zero_copy_batch=True, memory=0, **options
    )


def results_of(dataset: Any) -> Iterator[Any]:
    """Run the Dataset and yield its values. A failure among them is raised."""
    try:
        for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for value in values_in(block):
                if isinstance(value, RaysftError):
                    raise value
                yield value
    except ray.exceptions.RayError as error:
        if verbose():
            raise
        cause = output.cause_of(error)
        raise RaysftError(
            f"a Ray task failed ({cause}). Run the command again to go on; --verbose shows more."
        ) from error


@dataclass(frozen=True)
class OnRay:
    """This executor makes the calls in Ray Data tasks. `Executor` describes its methods."""

    can_grow: bool
    """Whether the cluster has an autoscaler."""

    def map(self, function: Callable[[Any, Any], T], shared: Any, items: Sequence[Any], what: str) -> list[T]:
        sent = _Shared.put(shared)

        def call(numbered_item: tuple[int, Any]) -> Iterator[tuple[int, T]]:
            index, item = numbered_item
            yield index, function(sent.get(), item)

        dataset = _flat_map(dataset_of(list(enumerate(items))), call, "map")
        with output.waiting(lambda: what, first=15):
            results = dict(results_of(dataset))
        return [results[index] for index in range(len(items))]

    def map_splits(
        self, function: Callable[[Any, Unit, Split], T], shared: Any, units: Sequence[Unit], recipe: Recipe
    ) -> Iterator[FinishedSplit[T]]:
        def visit(shared: Any, unit_index: int, unit: Unit, split: Split) -> Iterator[FinishedSplit[T]]:
            yield FinishedSplit(unit_index, split.index, split.size, function(shared, unit, split))

        datasets = over_splits(visit, shared, units, recipe, queued=not self.can_grow)
        return (result for dataset in datasets for result in results_of(dataset))

    def scratch(self) -> Folder:
        on_this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor_class = ray.remote(num_cpus=0, scheduling_strategy=on_this_node)(MemoryFolder)
        return _ActorFolder(actor_class.remote())


@dataclass(frozen=True)
class _ActorFolder:
    """This stands for a `MemoryFolder` in an actor. The actor lives as long as any copy of this object does."""

    actor: Any
    location: str = ""

    def read(self, file: str, start: int = 0, length: int | None = None) -> bytes:
        return bytes(ray.get(self.actor.read.remote(file, start, length)))

    def write(self, file: str, data: bytes) -> None:
        ray.get(self.actor.write.remote(file, data))

    def size(self, file: str) -> Any:
        return ray.get(self.actor.size.remote(file))

    def sizes(self) -> dict[str, int]:
        return dict(ray.get(self.actor.sizes.remote()))


def over_splits(
    visit: Callable[[Any, int, Unit, Split], Iterator[Any]],
    shared: Any,
    units: Sequence[Unit],
    recipe: Recipe,
    as_tables: bool = False,
    queued: bool = False,
) -> list[Any]:
    """Return lazy Datasets of all that `visit(shared, unit_index, unit, split)` yields for the splits of the units.

    `as_tables` is for Datasets that go to the user. `visit` must then yield Arrow tables, which become their blocks.

    `queued` keeps tasks waiting for each core. Ray Data would send the next a fifth of a second after the last has
    ended. It is not for a cluster that can grow, whose autoscaler would rent any kind of node for the waiting tasks.
    """
    sent = _Shared.put((shared, recipe))

    def read(numbered_unit: tuple[int, Unit]) -> Iterator[tuple[int, Unit, Split]]:
        unit_index, unit = numbered_unit
        _, sent_recipe = sent.get()
        for split in read_splits(unit, sent_recipe):
            yield unit_index, unit, split

    def process(split_of_unit: tuple[int, Unit, Split]) -> Iterator[Any]:
        unit_index, unit, split = split_of_unit
        sent_shared, _ = sent.get()
        return visit(sent_shared, unit_index, unit, split)

    def read_and_process(numbered_unit: tuple[int, Unit]) -> Iterator[Any]:
        for split_of_unit in read(numbered_unit):
            yield from process(split_of_unit)

    cpus = max(1, int(ray.cluster_resources().get("CPU", 0)))
    streamed = {index: unit for index, unit in enumerate(units) if unit.streamed}
    if len(streamed) >= 4 * cpus + 4:  # there are enough of them to keep every core busy with one each
        streamed = {}
    direct = [(index, unit) for index, unit in enumerate(units) if index not in streamed]

    datasets = []
    if direct:
        dataset = dataset_of(direct)
        pool = None
        if queued and dataset.context.execution_options.resource_limits.cpu >= cpus:
            dataset.context.op_resource_reservation_enabled = False
            pool = ray.data.TaskPoolStrategy(size=min(_TASKS_PER_CPU * cpus, dataset.num_blocks()))
        datasets.append(_flat_map(dataset, read_and_process, "prepare", as_tables=as_tables, num_cpus=1, compute=pool))
    if streamed:
        dataset = dataset_of(list(streamed.items()))
        context = dataset.context
        context.target_max_block_size = max(1, recipe.split_bytes // 2)  # a block for each split, as it is read
        context.op_resource_reservation_ratio = 0.0  # else CPUs are set aside for the reader, and stay idle
        readers = ray.data.TaskPoolStrategy(size=min(1 + cpus // 8, dataset.num_blocks()))
        splits = _flat_map(dataset, read, "read", num_cpus=_READER_CPUS, compute=readers)
        datasets.append(_flat_map(splits, process, "prepare", as_tables=as_tables, num_cpus=_FED_TASK_CPUS))
    return datasets
