"""Splits: what one task parses, tokenizes and packs."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain

import pyarrow as pa
import xxhash

from raysft import files
from raysft.errors import RaysftError
from raysft.reading.containers.detect import cut_file
from raysft.reading.containers.lines import cut_range
from raysft.reading.excerpts import Excerpt, outline
from raysft.reading.gathering.kinds import Grouping
from raysft.reading.gathering.records import cut_groups
from raysft.reading.gathering.scored_rows import Gather, cut_by_prompt
from raysft.reading.listing import InputFile
from raysft.reading.spellings import Spellings
from raysft.reading.streams import BLOCK_BYTES, HEAD_BYTES, open_stream
from raysft.reading.units import THREADS, Unit
from raysft.recipe.reading import FileOptions, ReadOptions
from raysft.recipe.source import Source

_FETCHED_WHOLE = 4 * BLOCK_BYTES


@dataclass(frozen=True)
class Split:
    index: int
    """Its place in its unit."""
    digest: str
    """Of its records, their files' names and their lines."""
    size: int
    """Its share of the unit's size."""
    excerpts: tuple[Excerpt, ...]
    is_transformed: bool = False
    """Its rows have been through their source's transform."""


def read_splits(unit: Unit, recipe: ReadOptions) -> Iterator[Split]:
    if unit.fetch:
        return iter([unit.fetch()])
    if unit.split_bytes:
        recipe = recipe.model_copy(update={"split_bytes": unit.split_bytes})
    if unit.grouping or unit.gather:
        return gathered_splits(_excerpts(unit, recipe), unit.size, unit.source, recipe, unit.grouping, unit.gather)
    return splits_of(_excerpts(unit, recipe), unit.size, recipe.split_bytes)


def opening_split(unit: Unit, recipe: ReadOptions) -> Split | None:
    """A unit's first split, for a look at its records. Rows are gathered only from about one split's worth of them."""
    splits = read_splits(replace(unit, grouping=None, gather=None), recipe)
    first = next(splits, None)
    if first and unit.grouping:
        excerpts = [(excerpt, 0.0) for excerpt in first.excerpts]
        return next(gathered_splits(excerpts, first.size, unit.source, recipe, unit.grouping), None)
    return first


def gathered_splits(
    excerpts: Iterable[tuple[Excerpt, float]],
    total: int,
    source: Source,
    recipe: ReadOptions,
    grouping: Grouping | None,
    gather: Gather | None = None,
) -> Iterator[Split]:
    """Splits that part neither the rows of a record nor the answers to a prompt. Their sizes add up to `total`.

    Each excerpt comes with the share of `total` that is read by then, or with 0.
    """
    size = recipe.split_bytes
    if grouping:
        keys = Spellings(recipe.for_source(source).field_names)
        excerpts = cut_groups((excerpt for excerpt, _ in excerpts), grouping, keys, size, recipe.limits)
        if not gather or not source.group_by:  # a tree holds all its answers, and a log has no scores
            yield from splits_of(excerpts, total, size)
            return
    assert gather
    # Most sets are pairs throughout. Rows are gathered only from the first excerpt on that has any other.
    leading = _Leading(excerpts, gather.is_whole)
    count = given = 0
    for split in splits_of(leading, total, size):
        # `splits_of` gives its last split all the size that is left, and the other excerpts need theirs.
        own_size = 0 if leading.has_stopped() else split.size
        yield replace(split, size=own_size)
        count += 1
        given += own_size
    done = 0
    for index, (held, share) in enumerate(cut_by_prompt(leading.others(), gather, size), count):
        reached = int(share * (total - given))
        yield replace(make_split(index, held, reached - done), is_transformed=True)
        done = reached


class _Leading:
    """Iterates over the excerpts before the first that fails a test, each with its share."""

    def __init__(self, excerpts: Iterable[tuple[Excerpt, float]], test: Callable[[Excerpt], bool]) -> None:
        self._unread = iter(excerpts)
        self._test = test
        self._failed: list[Excerpt] = []

    def __iter__(self) -> Iterator[tuple[Excerpt, float]]:
        for excerpt, share in self._unread:
            if not self._test(excerpt):
                self._failed.append(excerpt)
                return
            yield excerpt, share

    def has_stopped(self) -> bool:
        return bool(self._failed)

    def others(self) -> Iterator[Excerpt]:
        return chain(self._failed, (excerpt for excerpt, _ in self._unread))


def splits_of(excerpts: Iterable[tuple[Excerpt, float]], total: int, size: int) -> Iterator[Split]:
    """Gather excerpts, each with the share of `total` that is read by then, into splits of about `size` bytes."""
    held: list[Excerpt] = []
    index = held_bytes = given = reached = 0
    for excerpt, share in excerpts:
        if held and held_bytes + len(excerpt.data) > size * 1.25:
            yield make_split(index, held, reached - given)
            held, index, held_bytes, given = [], index + 1, 0, reached
        held.append(excerpt)
        held_bytes += len(excerpt.data)
        reached = min(total, max(reached, int(share * total)))
    if held:
        yield make_split(index, held, total - given)


def make_split(index: int, excerpts: Sequence[Excerpt], size: int) -> Split:
    digest = xxhash.xxh3_128()
    for excerpt in excerpts:
        digest.update(ascii((excerpt.name, excerpt.kind, excerpt.first_line, excerpt.head, len(excerpt.data))).encode())
        digest.update(excerpt.data)
    return Split(index, digest.hexdigest(), size, tuple(excerpts))


def _excerpts(unit: Unit, recipe: ReadOptions) -> Iterator[tuple[Excerpt, float]]:
    if unit.kind == "files":
        options = recipe.for_source(unit.source)
        return _whole_files(unit, options, Spellings(options.field_names), recipe)
    return _part_of_file(unit, recipe)


def _whole_files(
    unit: Unit, options: FileOptions, keys: Spellings, recipe: ReadOptions
) -> Iterator[tuple[Excerpt, float]]:
    done = 0
    for file, raw in zip(unit.files, _opened(unit.files), strict=True):
        with raw, _unchanged(file):
            stream = open_stream(file.name, raw, options.encoding)
            for excerpt, share in cut_file(file.name, raw, stream, keys, recipe.split_bytes, recipe.limits):
                yield excerpt, (done + share * file.size) / max(1, unit.size)
        done += file.size


def _part_of_file(unit: Unit, recipe: ReadOptions) -> Iterator[tuple[Excerpt, float]]:
    file, limits = unit.files[0], recipe.limits
    with _unchanged(file), _open(file) as raw:
        if unit.ranged:
            if raw.size() != file.size:
                raise changed_error(file)
            opening = raw.read(HEAD_BYTES)
            head = outline(Excerpt(file.name, "lines", opening[: opening.rfind(b"\n") + 1], 1), limits)
            excerpts = (
                (excerpt, 1.0) for excerpt in cut_range(file.name, raw, unit.start, unit.end, unit.first_line, limits)
            )
            yield from ((replace(excerpt, head=head), share) for excerpt, share in excerpts)
        else:
            from raysft.reading.containers.columns import cut_parquet

            # All the rows of a Parquet file have the same columns, so each excerpt can tell the format by itself.
            yield from cut_parquet(file.name, raw, recipe.split_bytes, range(unit.start, unit.end), unit.first_line)


def changed_error(file: InputFile) -> RaysftError:
    return RaysftError(f"{file.name} changed while it was read. Run again once it is written.")


@contextmanager
def _unchanged(file: InputFile) -> Iterator[None]:
    """Raise if the file changes during the block. Both looks are this node's: another's copy may have another time."""
    before = None if _is_fetched_whole(file) else files.info(file.location)
    yield
    if before and files.info(file.location) != before:
        raise changed_error(file)


def _is_fetched_whole(file: InputFile) -> bool:
    return file.size <= _FETCHED_WHOLE and files.is_url(file.location)


def _open(file: InputFile) -> pa.NativeFile:
    try:
        if _is_fetched_whole(file):
            return pa.BufferReader(files.read_bytes(file.location))
        return files.open_read(file.location)
    except OSError as error:
        cause = files.redact(str(error))
        raise RaysftError(f"{file.name} cannot be read ({cause}). Check that it is there for every node.") from None


def _opened(inputs: Sequence[InputFile]) -> Iterator[pa.NativeFile]:
    """Small remote files are fetched ahead, since each costs a round trip and little else."""
    if len(inputs) == 1 or not files.is_url(inputs[0].location):
        yield from map(_open, inputs)
        return
    with ThreadPoolExecutor(THREADS) as pool:
        ahead: deque[Future[pa.NativeFile]] = deque()
        for file in inputs:
            ahead.append(pool.submit(_open, file))
            if len(ahead) > THREADS:
                yield ahead.popleft().result()
        yield from (fetched.result() for fetched in ahead)
