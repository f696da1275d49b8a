"""Running plain functions over the work, as Ray Data tasks."""

import pickle
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import pyarrow as pa

from raysft import storage
from raysft.console import progress
from raysft.errors import RaysftError
from raysft.pipeline import chatter
from raysft.pipeline.job import Job, Work, sides_of, splits_of, without_dataset
from raysft.reading.splits import Split
from raysft.reading.units import count_lines, numbered
from raysft.recipe.schema import Recipe

Result = TypeVar("Result")

# A reader of a file that cannot be divided runs beside the tasks that it feeds, even on a single CPU. It asks for a
# little, not for nothing, to stay off a head node that has none.
_READER_CPUS, _FED_CPUS = 0.002, 0.99
_MOST_TASKS = 8_000
"""Each costs the driver some milliseconds. This many still give every core of a hundred nodes several."""
_kept: dict[str, Any] = {}


@dataclass(frozen=True)
class Shared:
    """A value that all tasks need. It is sent once, and a worker unpickles it once."""

    token: str
    reference: Any

    @classmethod
    def of(cls, value: Any) -> "Shared":
        import ray

        return cls(uuid.uuid4().hex, ray.put(value))

    def get(self) -> Any:
        import ray

        if self.token not in _kept:
            _kept.clear()
            _kept[self.token] = ray.get(self.reference)
        return _kept[self.token]


def _block(value: Any) -> pa.Table:
    return pa.table({"pickle": pa.array([pickle.dumps(value, pickle.HIGHEST_PROTOCOL)], pa.large_binary())})


def _values(block: pa.Table) -> Iterator[Any]:
    return (pickle.loads(cell.as_buffer()) for cell in block["pickle"])


def dataset_of(items: Sequence[Any]) -> Any:
    """A Dataset with a block, and so a task, for each item; or for each few, if there are very many."""
    import ray.data
    from ray import cloudpickle

    rows, each = [cloudpickle.dumps(item) for item in items], 1 + len(items) // _MOST_TASKS
    blocks = [
        pa.table({"pickle": pa.array(rows[at : at + each], pa.large_binary())}) for at in range(0, len(rows), each)
    ]
    dataset = ray.data.from_blocks(blocks)  # from_arrow would run a task for each block
    context = dataset.context
    context.enable_progress_bars = context.print_on_execution_start = chatter.verbose()
    return dataset


def step(dataset: Any, function: Callable[[Any], Iterator[Any]], name: str, last: bool = False, **options: Any) -> Any:
    """Map each value to any number of values, or of Arrow tables if `last`.

    A failure that the user can mend travels on as a value, since Ray would wrap it in tracebacks.
    """

    def apply(block: pa.Table) -> Iterator[pa.Table]:
        for value in _values(block):
            try:
                if isinstance(value, RaysftError):
                    raise value
                yield from function(value) if last else map(_block, function(value))
            except (RaysftError, OSError) as error:
                if last:
                    raise
                yield _block(error if isinstance(error, RaysftError) else RaysftError(storage.redact(str(error))))

    apply.__name__ = name
    return dataset.map_batches(apply, batch_size=None, batch_format="pyarrow", zero_copy_batch=True, **options)


def _results(dataset: Any) -> Iterator[Any]:
    import ray

    try:
        for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for value in _values(block):
                if isinstance(value, RaysftError):
                    raise value
                yield value
    except ray.exceptions.RayError as error:
        if chatter.verbose():
            raise
        cause = chatter.cause_of(error)
        raise RaysftError(
            f"a Ray task failed ({cause}). Run the command again to go on; --verbose shows more."
        ) from error


def map_items(function: Callable[[Any, Any], Result], shared: Any, items: Sequence[Any], what: str) -> list[Result]:
    """`function(shared, item)` for each item, in a task of its own. `what` names the result, should it take long."""
    common = Shared.of(shared)
    dataset = step(
        dataset_of(list(enumerate(items))), lambda one: iter([(one[0], function(common.get(), one[1]))]), "map"
    )
    with chatter.waiting(lambda: what, first=15):
        found = dict(_results(dataset))
    return [found[at] for at in range(len(items))]


def over_splits(
    job: Job, works: dict[int, Work], visit: Callable[[Job, int, Work, Split], Iterator[Any]], last: bool = False
) -> list[Any]:
    """Lazy Datasets of all that `visit` yields for each split."""
    import ray

    common, datasets = Shared.of(job), []

    def read(item: tuple[int, Work]) -> Iterator[tuple[int, Work, Split]]:
        return ((*item, split) for split in splits_of(item[1], common.get().recipe))

    def process(item: tuple[int, Work, Split]) -> Iterator[Any]:
        return visit(common.get(), *item)

    def read_and_process(item: tuple[int, Work]) -> Iterator[Any]:
        return (value for split in read(item) for value in process(split))

    cpus = max(1, int(ray.cluster_resources().get("CPU", 0)))
    streamed = {at: work for at, work in works.items() if work.unit and work.unit.streamed}
    if len(streamed) >= 4 * cpus + 4:  # enough of them to keep every core busy with one each
        streamed = {}
    if direct := [item for item in works.items() if item[0] not in streamed]:
        datasets.append(step(dataset_of(direct), read_and_process, "prepare", last, num_cpus=1))
    if streamed:
        dataset = dataset_of(list(streamed.items()))
        context = dataset.context
        context.target_max_block_size = max(1, job.recipe.split_bytes // 2)  # a block for each split, as it is read
        context.op_resource_reservation_ratio = 0.0  # else CPUs are set aside for the reader, and stay idle
        readers = ray.data.TaskPoolStrategy(size=1 + cpus // 8)
        dataset = step(dataset, read, "read", num_cpus=_READER_CPUS, compute=readers)
        datasets.append(step(dataset, process, "prepare", last, num_cpus=_FED_CPUS))
    return datasets


def map_splits(
    job: Job, works: dict[int, Work], function: Callable[[Job, Work, Split], Result], label: str, local: bool = False
) -> dict[int, list[Result]]:
    """The results of each work's splits, in order. `local` does it all in this process."""

    def visit(job: Job, at: int, work: Work, split: Split) -> Iterator[tuple[int, int, int, Result]]:
        yield at, split.index, split.size, function(job, work, split)

    if local:
        splits = ((at, work, split) for at, work in works.items() for split in splits_of(work, job.recipe))
        results = (value for item in splits for value in visit(job, *item))
    else:
        results = (value for dataset in over_splits(job, works, visit) for value in _results(dataset))
    found: dict[int, dict[int, Result]] = {at: {} for at in works}
    with progress(label, sum(work.size for work in works.values())) as advance:
        for at, index, size, result in results:
            found[at][index] = result
            advance(size)
    return {at: [parts[index] for index in sorted(parts)] for at, parts in found.items()}


def with_line_numbers(works: Sequence[Work], files: set[str] | None = None, local: bool = False) -> list[Work]:
    """The works with the first line of each byte range filled in, in these files or in all."""
    chosen = {
        at: work.unit
        for at, work in enumerate(works)
        if work.unit and work.unit.ranged and (files is None or work.unit.files[0].location in files)
    }
    units = list(chosen.values())
    if local or not units:
        counts = list(map(count_lines, units))
    else:
        each = max(8, 4 * len(units) // _MOST_TASKS)  # counting is quick, so it gets fewer tasks than the work
        groups = [units[start : start + each] for start in range(0, len(units), each)]
        counted = map_items(lambda _, group: list(map(count_lines, group)), None, groups, "lines to be counted")
        counts = [count for group in counted for count in group]
    done = dict(zip(chosen, numbered(units, counts), strict=True))
    return [replace(work, unit=done[at]) if at in done else work for at, work in enumerate(works)]


def with_datasets(works: Sequence[Work], recipe: Recipe) -> list[Work]:
    """The works, with those of the user's own Datasets in their places. This runs them."""
    from raysft.pipeline.user_dataset import dataset_splits

    whole: list[Work] = []
    for source, is_eval in sides_of(recipe):
        if source.dataset is None:
            whole += [work for work in works if work.source.name == source.name]
        else:
            bare = without_dataset(source)
            whole += [Work(bare, is_eval, held=held, size=size) for held, size in dataset_splits(source, recipe)]
    return whole
