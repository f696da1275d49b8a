"""Splits: what one task parses, tokenizes and packs."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import pyarrow as pa
import xxhash

from raysft import storage
from raysft.errors import RaysftError
from raysft.reading.containers import cut_file
from raysft.reading.files import InputFile
from raysft.reading.forest import cut_forest
from raysft.reading.keys import Keys
from raysft.reading.lines import cut_range
from raysft.reading.pieces import Piece, outline
from raysft.reading.streams import BLOCK_BYTES, HEAD_BYTES, open_stream
from raysft.reading.units import THREADS, Unit
from raysft.recipe.reading import SPLIT_BYTES, FileOptions, ReadOptions, Source

__all__ = ["SPLIT_BYTES", "Split", "make_split", "read_splits", "splits_of"]

_FETCHED_WHOLE = 4 * BLOCK_BYTES


@dataclass(frozen=True)
class Split:
    index: int
    """Its place in its unit."""
    digest: str
    """Of its records, their files' names and their lines."""
    size: int
    """Its share of the unit's size."""
    pieces: tuple[Piece, ...]


def read_splits(unit: Unit, source: Source, recipe: ReadOptions) -> Iterator[Split]:
    return splits_of(_pieces(unit, recipe.for_source(source), recipe), unit.size, recipe.split_bytes)


def splits_of(pieces: Iterable[tuple[Piece, float]], total: int, size: int) -> Iterator[Split]:
    """Gather pieces, each with the share of `total` that is read by then, into splits of about `size` bytes."""
    held: list[Piece] = []
    index = held_bytes = given = reached = 0
    for piece, share in pieces:
        if held and held_bytes + len(piece.data) > size * 1.25:
            yield make_split(index, held, reached - given)
            held, index, held_bytes, given = [], index + 1, 0, reached
        held.append(piece)
        held_bytes += len(piece.data)
        reached = min(total, max(reached, int(share * total)))
    if held:
        yield make_split(index, held, total - given)


def make_split(index: int, pieces: Sequence[Piece], size: int) -> Split:
    digest = xxhash.xxh3_128()
    for piece in pieces:
        digest.update(ascii((piece.name, piece.kind, piece.first_line, piece.head, len(piece.data))).encode())
        digest.update(piece.data)
    return Split(index, digest.hexdigest(), size, tuple(pieces))


def _pieces(unit: Unit, options: FileOptions, recipe: ReadOptions) -> Iterator[tuple[Piece, float]]:
    keys = Keys(options.field_names)
    if unit.kind == "files":
        return _whole_files(unit, options, keys, recipe)
    if unit.kind == "flat_table":
        pieces = (piece for piece, _ in _whole_files(unit, options, keys, recipe))
        return cut_forest(pieces, keys, recipe.split_bytes, recipe.limits)
    return _part_of_file(unit, recipe)


def _whole_files(unit: Unit, options: FileOptions, keys: Keys, recipe: ReadOptions) -> Iterator[tuple[Piece, float]]:
    done = 0
    for file, raw in zip(unit.files, _opened(unit.files), strict=True):
        with raw:
            stream = open_stream(file.name, raw, options.encoding)
            for piece, share in cut_file(file.name, raw, stream, keys, recipe.split_bytes, recipe.limits):
                yield piece, (done + share * file.size) / max(1, unit.size)
        done += file.size


def _part_of_file(unit: Unit, recipe: ReadOptions) -> Iterator[tuple[Piece, float]]:
    file, limits = unit.files[0], recipe.limits
    with _open(file) as raw:
        if unit.ranged:
            if raw.size() != file.size:
                raise RaysftError(f"{file.name} changed while it was read. Run again once it is written.")
            opening = raw.read(HEAD_BYTES)
            head = outline(Piece(file.name, "lines", opening[: opening.rfind(b"\n") + 1], 1), limits)
            pieces = (
                (piece, 1.0) for piece in cut_range(file.name, raw, unit.start, unit.end, unit.first_line, limits)
            )
            yield from ((replace(piece, head=head), share) for piece, share in pieces)
        else:
            from raysft.reading.columns import cut_parquet

            # All the rows of a Parquet file have the same columns, so each piece can tell the format by itself.
            yield from cut_parquet(file.name, raw, recipe.split_bytes, range(unit.start, unit.end), unit.first_line)


def _open(file: InputFile) -> pa.NativeFile:
    try:
        if file.size <= _FETCHED_WHOLE and storage.is_url(file.location):
            return pa.BufferReader(storage.read_bytes(file.location))
        return storage.open_read(file.location)
    except OSError as error:
        cause = storage.redact(str(error))
        raise RaysftError(f"{file.name} cannot be read ({cause}). Check that it is there for every node.") from None


def _opened(files: Sequence[InputFile]) -> Iterator[pa.NativeFile]:
    """Small remote files are fetched ahead, since each costs a round trip and little else."""
    if len(files) == 1 or not storage.is_url(files[0].location):
        yield from map(_open, files)
        return
    with ThreadPoolExecutor(THREADS) as pool:
        ahead: deque[Future[pa.NativeFile]] = deque()
        for file in files:
            ahead.append(pool.submit(_open, file))
            if len(ahead) > THREADS:
                yield ahead.popleft().result()
        yield from (fetched.result() for fetched in ahead)
