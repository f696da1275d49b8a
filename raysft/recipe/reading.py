"""This module defines the recipe's keys for reading files and parsing records."""

import codecs
from difflib import get_close_matches
from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from raysft.accounting.table import ALLOWABLE
from raysft.recipe.openassistant import OpenAssistantOptions
from raysft.recipe.section import Section
from raysft.recipe.steerlm import SteerLMOptions
from raysft.recipe.verdict import VerdictOptions
from raysft.types import ObjectiveName


class FileOptions(Section):
    """A recipe gives these keys for all sources, and a source may give them for itself."""

    format: str | None = None
    """Read the records as this format. By default the format is detected."""
    field_names: dict[str, str] = Field(default_factory=dict)
    """Map your keys of records and messages to raysft's, as in `{dialog: messages, said: content}`."""
    role_names: dict[str, str] = Field(default_factory=dict)
    """Map your names for roles to the template's, as in `{customer: user, agent: assistant}`."""
    encoding: str | None = None
    """Read text files in this encoding, such as `cp1252`, unless they have a byte-order mark. The default is UTF-8."""
    ignore_keys: list[str] = Field(default_factory=list)
    """Leave out these keys without a note, as in `[id, source]`. A rating or a mask that is listed has no effect."""
    allow: list[Literal[*ALLOWABLE]] = Field(default_factory=list)  # type: ignore[valid-type]
    """Train on records with these problems, which otherwise leave a record out or stop the run: `[tools_dropped]`."""

    @field_validator("format")
    @classmethod
    def _check_format(cls, name: str | None, info: ValidationInfo) -> str | None:
        """Check the name against the formats that the loader hands in, since this package cannot import them."""
        formats = (info.context or {}).get("formats")
        if name is None or formats is None or name in formats:
            return name
        message = f"should be one of {', '.join(formats)}"
        close_names = get_close_matches(name.lower(), formats, 1)
        if close_names:
            message += f". Did you mean `{close_names[0]}`?"
        raise ValueError(message)

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        if not name:
            return name
        try:
            "a".encode(name)  # unlike `codecs.lookup`, this refuses codecs that are not for text
        except LookupError:
            raise ValueError("no such text encoding; try cp1252, latin-1, gb18030 or shift_jis") from None
        return codecs.lookup(name).name


class Limits(Section):
    """A record that exceeds any of these limits is rejected at once."""

    record_bytes: int = Field(128_000_000, ge=1)
    """A record may have this many bytes. So may the text of a tree, with every path written out."""
    depth: int = Field(20_000, ge=1)
    """A chat, or one path of a tree, may have this many turns."""
    paths: int = Field(10_000, ge=1)
    """A tree may have this many paths from its root to a leaf."""
    unpacked_bytes: int = Field(500_000_000, ge=1)
    """A workbook, or a compressed Parquet or Arrow file, is unpacked whole, and may then have this many bytes."""


class ReadOptions(FileOptions):
    """These are the keys of a recipe that reading and parsing need."""

    objective: ObjectiveName = "sft"
    """`preference` keeps pairs and rankings as groups of scored answers, and `binary` keeps good and bad answers."""
    preset: Literal["open-llama", "verdict-zh"] | None = None
    """Start from the settings of another system. The keys that you give override them."""
    concat_docs: bool = False
    """Join the segments of plain text into full windows."""
    dynamic_chunk_fn_call: bool = True
    """If false, a record with tools counts as already chunked, and only its last assistant turn is trained."""
    openassistant: OpenAssistantOptions = Field(default_factory=lambda: OpenAssistantOptions.model_validate({}))
    """This block filters the messages of OpenAssistant trees."""
    steerlm: SteerLMOptions = Field(default_factory=lambda: SteerLMOptions.model_validate({}))
    """This block says how the `steerlm` template labels and masks turns."""
    verdict: VerdictOptions = Field(default_factory=lambda: VerdictOptions.model_validate({}))
    """This block gives the verdict texts and the prompt rewrites of process-reward records."""
    limits: Limits = Field(default_factory=lambda: Limits.model_validate({}))
    """This block limits the size of a record."""
    split_bytes: int = Field(16_000_000, ge=64)
    """A split holds about this many input bytes. Splits are prepared in parallel, and a rerun keeps finished ones."""

    def for_source(self, source: FileOptions) -> FileOptions:
        """Return the options for reading a source, in which its own keys override the recipe's."""
        return FileOptions(
            format=source.format or self.format,
            field_names=self.field_names | source.field_names,
            role_names=self.role_names | source.role_names,
            encoding=source.encoding or self.encoding,
            ignore_keys=[*self.ignore_keys, *source.ignore_keys],
            allow=[*self.allow, *source.allow],
        )
