"""The recipe's keys for reading files and parsing records."""

from typing import Any

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from raysft.recipe.section import Section


class Source(Section):
    """A file, folder, glob or URL that is mixed as one."""

    path: str
    """Where it is. It also names the source, without any credentials."""
    weight: float | None = Field(None, gt=0)
    """Its share of the mix."""
    shuffle: bool = True
    """False packs and reads it in file order."""
    format: str | None = None
    """The format of its records, where detection is not wanted."""
    dataset: SkipJsonSchema[Any] = Field(None, exclude=True, repr=False)
    """From Python only: a `ray.data.Dataset` to read in place of files. `path` is then just a name."""


class ReadOptions(Section):
    format: str | None = None
    """The format of every source's records, where detection is not wanted."""
    concat_docs: bool = False
    """Join the segments of plain text into full windows."""
