"""This module turns Arrow's rows back into the JSON values that they were made from.

An Arrow struct has every key in every row, so a null field stands for a key that was not there, and is left out. A
converter is a function that makes JSON of one column's Python values. Most columns need none.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from raysft.errors import Reject
from raysft.images.places import as_json
from raysft.reading.containers.class_names import class_namer
from raysft.reading.decode import from_json
from raysft.reading.refusals import not_utf8, too_large, unreadable_value
from raysft.recipe.reading import Limits

_BATCH_ROWS = 256
_Converter = Callable[[Any], Any]


def arrow_rows(data: bytes, limits: Limits) -> Iterator[dict[str, Any] | Reject]:
    for batch in pa.ipc.open_stream(data):
        yield from batch_rows(batch, limits)


def rows_apart_from(data: bytes, places: Sequence[int]) -> list[range]:
    """Return the rows, counted from 0, of those batches of a stream that contain none of these byte offsets."""
    reader = pa.BufferReader(data)
    stream = pa.ipc.open_stream(reader)
    batch_start = reader.tell()
    if places and (min(places) < batch_start or "dictionary<" in str(stream.schema.types)):
        return []  # any row may use the schema's names or a dictionary's texts
    row_ranges = []
    first_row = 0
    for batch in stream:
        batch_end = reader.tell()
        if not any(batch_start <= place < batch_end for place in places):
            row_ranges.append(range(first_row, first_row + len(batch)))
        batch_start = batch_end
        first_row += len(batch)
    return row_ranges


def are_all_filled(data: bytes, names: Sequence[str]) -> bool:
    """Return whether these columns of a stream hold a non-empty text or list in every row."""
    for batch in pa.ipc.open_stream(data):
        for name in names:
            if batch.schema.names.count(name) != 1 or not _is_filled(batch[name]):
                return False
    return True


def _is_filled(column: pa.Array) -> bool:
    is_small = pa.types.is_string(column.type) or pa.types.is_list(column.type)
    is_large = pa.types.is_large_string(column.type) or pa.types.is_large_list(column.type)
    if column.null_count or not (is_small or is_large):
        return False
    offsets = np.frombuffer(column.buffers()[1], np.int64 if is_large else np.int32)
    lengths = np.diff(offsets[column.offset : column.offset + len(column) + 1])
    return bool(lengths.all())


def batch_rows(batch: pa.RecordBatch, limits: Limits) -> Iterator[dict[str, Any] | Reject]:
    """Yield each row of a batch as a JSON object, or as a Reject if it cannot be read."""
    convert = _struct_converter(batch.schema.names, batch.columns)
    name_classes = class_namer(batch.schema)
    for start in range(0, len(batch), _BATCH_ROWS):
        rows = _convert_rows(batch.slice(start, _BATCH_ROWS), convert, limits)
        yield from map(name_classes, rows) if name_classes else rows


def _convert_rows(batch: pa.RecordBatch, convert: _Converter | None, limits: Limits) -> list[dict[str, Any] | Reject]:
    """Convert the rows all at once. If that fails, convert them one by one, so that only the bad ones are refused."""
    try:
        if batch.nbytes > limits.record_bytes:
            raise too_large(limits)
        rows = batch.to_pylist()
        return list(map(convert, rows)) if convert else rows
    except (Reject, ValueError, OverflowError) as error:
        if len(batch) > 1:
            return [_convert_rows(batch.slice(index, 1), convert, limits)[0] for index in range(len(batch))]
        if isinstance(error, Reject):
            return [error]
        if isinstance(error, UnicodeDecodeError):
            return [not_utf8(error)]
        return [unreadable_value(error)]


def _converter(array: pa.Array) -> _Converter | None:
    """Return the converter of an array, or None if its Python values are JSON already."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return from_json if kind.extension_name == "arrow.json" else None
    if pa.types.is_struct(kind):
        children = [array.field(index) for index in range(kind.num_fields)]
        return _struct_converter([field.name for field in kind], children)
    if pa.types.is_map(kind):
        return _map_converter(_converter(array.items))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return _list_converter(_converter(array.values))
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return _convert_bytes
    if pa.types.is_decimal(kind):
        return lambda number: from_json(format(number, "f"))
    if pa.types.is_floating(kind):
        return lambda number: None if number != number else number  # NaN becomes null
    if pa.types.is_temporal(kind):
        return str
    return None


def _map_converter(convert: _Converter | None) -> _Converter:
    if convert is None:
        return lambda pairs: {str(key): value for key, value in pairs}
    return lambda pairs: {str(key): None if value is None else convert(value) for key, value in pairs}


def _list_converter(convert: _Converter | None) -> _Converter | None:
    if convert is None:
        return None
    return lambda elements: [None if element is None else convert(element) for element in elements]


def _struct_converter(names: list[str], children: list[pa.Array]) -> _Converter | None:
    converters = {}
    for name, child in zip(names, children, strict=True):
        convert = _converter(child)
        if convert:
            converters[name] = convert
    if not converters and not any(child.null_count for child in children):
        return None
    return lambda row: {
        key: converters[key](value) if key in converters else value for key, value in row.items() if value is not None
    }


def _convert_bytes(data: bytes) -> Any:
    """Return the bytes as text if they are UTF-8, since some writers mark no column as text. Others may be an image."""
    with suppress(UnicodeDecodeError):
        return data.decode()
    return as_json(data)
