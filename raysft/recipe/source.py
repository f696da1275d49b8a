"""This module defines the keys of a source, and those of a benchmark whose questions are kept out of training."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, WithJsonSchema, field_serializer, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from raysft.files import redact
from raysft.recipe.reading import FileOptions


class Input(FileOptions):
    """Sources and benchmarks share these keys, which say where the rows are and how to read them."""

    model_config = ConfigDict(serialize_by_alias=True)

    path: str = Field(min_length=1)
    """Read this file, folder, glob or URL, or the data set of this name on the Hub."""
    label: str | None = Field(None, alias="name", min_length=1)
    """Logs, reports and `--weight` use this name. The default is the path, without any credentials."""
    config: str | None = None
    """Read this config of a Hub data set, or of a folder that is laid out like one."""
    split: str | None = None
    """Read this split of a Hub data set. The default is `train`, or `test` for a benchmark."""
    revision: str | None = None
    """Read this branch, tag or commit on the Hub. The store records the commit."""

    @property
    def name(self) -> str:
        return self.label or redact(self.path)


class Benchmark(Input):
    """A benchmark holds questions that no training record may ask."""

    key: str | None = None
    """This key holds the question, as in `question` or `item.stem`. By default it is detected."""


class Source(Input):
    """A source is a file, folder, glob, URL or Hub data set that is mixed as one."""

    weight: float | None = Field(None, gt=0)
    """The source's share of the mix is in proportion to this weight."""
    shuffle: bool = True
    """If false, the source is packed and read in file order."""
    group_by: str | None = Field(None, min_length=1)
    """Rows that share this key, or with `__file__` a file, are one record. A transform gets `{"rows": [...]}`."""
    transform: Annotated[str | Callable[..., Any] | None, WithJsonSchema({"type": ["string", "null"]})] = None
    """Apply this function, `FILE.py:NAME` or `MODULE:NAME`, to each row. It returns a row, a list of rows, or None."""
    where: str | None = Field(None, min_length=1)
    """Keep the rows for which this Python expression is true, such as `score >= 4 and meta.lang == 'en'`."""
    scores: str | None = Field(None, min_length=1)
    """`where` reads the columns of this table, such as `loss`, as keys of a row. `raysft score --to` writes it."""
    take: Annotated[int | float | None, WithJsonSchema({"type": ["number", "null"], "exclusiveMinimum": 0})] = None
    """Keep this many records, or this share such as 0.1, picked by a seeded hash."""
    repeat: int = Field(1, ge=1)
    """An epoch goes through the source this many times. It cannot be combined with weights."""
    system: str | None = Field(None, min_length=1)
    """Chats that have no system prompt get this one."""
    image_root: str | None = Field(None, min_length=1)
    """Image paths start from this folder or URL. The default is the folder of the file that names them."""
    train_on: Literal["assistant", "last", "all"] | None = None
    """This overrides the recipe's `train_on` for this source."""
    template_variables: dict[str, Any] = Field(default_factory=dict)
    """These template variables are added to the recipe's for this source."""
    dataset: SkipJsonSchema[Any] = Field(None, exclude=True, repr=False)
    """From Python, read this Ray Dataset, `datasets.Dataset`, pandas frame or list of rows in place of files."""

    @field_validator("take", mode="plain")
    @classmethod
    def _check_take(cls, take: Any) -> int | float | None:
        if take is None or (type(take) is int and take >= 1) or (isinstance(take, float) and 0 < take <= 1):
            return take
        if isinstance(take, float) and take > 1:
            raise ValueError(
                f"a share is at most 1. For so many records write a whole number, such as {round(take)}; "
                "to go through the source several times, use `repeat`"
            )
        raise ValueError("should be a number of records such as 2000, or a share such as 0.1")

    @field_validator("transform", mode="plain")
    @classmethod
    def _check_transform(cls, transform: Any) -> Any:
        if transform is None or callable(transform):
            return transform
        if isinstance(transform, str):
            module, _, function = transform.rpartition(":")
            if module and function:
                return transform
        raise ValueError("should name a function, as in `edits.py:tidy` or `package.module:tidy`")

    @field_serializer("transform")
    def _function_name(self, transform: Any) -> str | None:
        if transform is None or isinstance(transform, str):
            return transform
        if not hasattr(transform, "__qualname__"):  # a callable object goes by its class
            transform = type(transform)
        return f"{transform.__module__}:{transform.__qualname__}"

    @model_validator(mode="after")
    def _check_scores_are_read(self) -> "Source":
        if self.scores and (self.dataset is not None or not self.where):
            raise ValueError("`scores` is for a source of files with a `where`, such as `loss < 3`")
        return self

    def for_tasks(self) -> "Source":
        """Return a copy without the user's Python objects, which tasks do not need and may be unable to unpickle."""
        return self.model_copy(update={"dataset": None, "transform": self._function_name(self.transform)})
