"""Typed decoding of rows. The types are made from a file's keys, and a row that does not fit them is not decoded."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import msgspec

from raysft.reading.decode import typed_decoder

_UNFIT = (msgspec.MsgspecError, ValueError, RecursionError)


class Fields:
    """An object's type. Every key may be missing or null, and no other key may be there."""

    def __init__(self, types: Mapping[str, Any], spellings: Mapping[str, str]) -> None:
        """`types` goes by raysft's keys, and `spellings` gives the file's key for each."""
        names = {key: f"field_{number}" for number, key in enumerate(types)}
        self._getters = {key: attrgetter(name) for key, name in names.items()}
        self.struct = msgspec.defstruct(
            "Fields",
            [(names[key], kind, None) for key, kind in types.items()],
            rename={name: spellings[key] for key, name in names.items()},
            forbid_unknown_fields=True,
            gc=False,
        )
        self._decode = typed_decoder(self.struct)

    def column(self, structs: Iterable[Any], key: str) -> list[Any]:
        return list(map(self._getters[key], structs))

    def decoded(self, rows: Sequence[Any]) -> list[Any]:
        """The struct of each row, or None. A row is a view of its JSON, or a value that is decoded already."""
        decode, struct = self._decode, self.struct
        structs = []
        for row in rows:
            try:
                structs.append(decode(row) if type(row) is memoryview else msgspec.convert(row, struct))
            except _UNFIT:
                structs.append(None)
        return structs
