"""This decodes rows into msgspec structs, which is far quicker than into dicts, and checks their types on the way.

`keys.py` makes the struct types from a file's keys. A row that does not fit its type is left to the row parser.
"""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import msgspec

from raysft.reading.decode import typed_decoder

_DOES_NOT_FIT = (msgspec.MsgspecError, ValueError, RecursionError)


class StructType:
    """The type of a row or of a message. Each of its keys may be missing or null, and no other key may be there."""

    def __init__(self, types: Mapping[str, Any], file_keys: Mapping[str, str]) -> None:
        """For each of raysft's keys, `types` gives the type of its value and `file_keys` gives the file's spelling."""
        # A key need not be a valid name in Python, so the attributes are numbered.
        attributes = {key: f"field_{number}" for number, key in enumerate(types)}
        self._getters = {key: attrgetter(attribute) for key, attribute in attributes.items()}
        self.struct = msgspec.defstruct(
            "Fields",
            [(attributes[key], value_type, None) for key, value_type in types.items()],
            rename={attribute: file_keys[key] for key, attribute in attributes.items()},
            forbid_unknown_fields=True,
            gc=False,
        )
        self._decode_json = typed_decoder(self.struct)

    def column(self, structs: Iterable[Any], key: str) -> list[Any]:
        """Return each struct's value under a key."""
        return list(map(self._getters[key], structs))

    def decode(self, rows: Sequence[Any]) -> list[Any]:
        """Return each row's struct, or None if it does not fit. A row is a view of its JSON, or is decoded already."""
        decode_json = self._decode_json
        structs = []
        for row in rows:
            try:
                if type(row) is memoryview:
                    structs.append(decode_json(row))
                else:
                    structs.append(msgspec.convert(row, self.struct))
            except _DOES_NOT_FIT:
                structs.append(None)
        return structs
