"""One source of a recipe."""

from typing import Any

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from raysft.files import redact
from raysft.recipe.reading import FileOptions


class Source(FileOptions):
    """A file, folder, glob or URL that is mixed as one."""

    path: str = Field(min_length=1)
    """Where it is. It also names the source, without any credentials."""
    weight: float | None = Field(None, gt=0)
    """Its share of the mix."""
    shuffle: bool = True
    """False packs and reads it in file order."""
    dataset: SkipJsonSchema[Any] = Field(None, exclude=True, repr=False)
    """From Python only: a `ray.data.Dataset` to read in place of files. `path` is then just a name."""

    @property
    def name(self) -> str:
        return redact(self.path)
