"""An original stands for a record's image while the record is being prepared.

It keeps no bytes of its own, so memory does not grow with the number of images in a split.
"""

from contextlib import suppress
from dataclasses import dataclass, field

import xxhash

from raysft import files
from raysft.errors import RaysftError
from raysft.images.fetching import from_data_uri


@dataclass(frozen=True)
class Original:
    """An original has the fields of an `Image`, but reads its `data` again each time that is asked for."""

    name: str
    width: int
    height: int
    size: int
    """The file's size in bytes."""
    origin: str | bytes = field(compare=False, repr=False)
    """Where the data comes from: a local path, or the data URI or bytes that the record holds anyway."""

    @property
    def data(self) -> bytes:
        if isinstance(self.origin, bytes):
            return self.origin
        if self.origin.startswith("data:"):
            return from_data_uri(self.origin)
        with suppress(FileNotFoundError):
            data = files.read_bytes(self.origin, 0, self.size)
            if self.name.startswith(xxhash.xxh3_128_hexdigest(data)):
                return data
        raise RaysftError(f"the image {self.origin} changed while it was read. Run the same command again.")
