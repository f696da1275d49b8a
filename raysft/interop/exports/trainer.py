"""Define what an export needs to know of a trainer. Each file in trainers/ fills in one `Trainer`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import yaml

from raysft.interop.exports.tokenizer import TOKENIZER, TokenizerFacts
from raysft.interop.exports.unfolding import PaddedSamples
from raysft.ragged import Indices, in_arrow
from raysft.store.arrays import list_array
from raysft.types import IGNORE, Side

SPLITS: dict[Side, str] = {"train": "train", "eval": "validation"}
"""Each side has a folder of this name, which is also the name of its split in `datasets`."""


@dataclass(frozen=True)
class ExportSettings:
    """These shape an export's rows and the trainer's config. The fields' names are part of its fingerprint."""

    pack_length: int
    longest: int
    """No sample is longer than this."""
    context_parallel: int
    weighted: bool
    has_eval: bool

    @property
    def length_multiple(self) -> int:
        """A sequence's length must be a multiple of this: context parallelism gives each worker two equal pieces."""
        return 2 * self.context_parallel if self.context_parallel > 1 else 1


@dataclass(frozen=True)
class ConfigInputs:
    """The lines for a trainer's config are made from these."""

    folder: str
    """Where the trainer will find the export."""
    settings: ExportSettings
    fingerprint: str
    tokenizer: TokenizerFacts
    start_model: str | None
    """The folder that make_model.py is to write, if the trainer's settings cannot give the model the tokenizer."""

    @property
    def tokenizer_folder(self) -> str | None:
        """The exported tokenizer's folder, or None if transformers cannot load it."""
        if self.tokenizer.mistral_file:
            return None
        return f"{self.folder}/{TOKENIZER}"


@dataclass(frozen=True)
class ExportRows:
    """These are some rows of an export. A row is one sample, or a pack of consecutive samples."""

    samples: PaddedSamples
    samples_per_row: Indices

    def token_column(self, values: np.ndarray) -> pa.Array:
        """Return a column with a list for each row, given a value for each token."""
        last_samples = np.cumsum(self.samples_per_row) - 1
        row_ends = np.cumsum(self.samples.lengths)[last_samples]
        return list_array(np.diff(row_ends, prepend=0), in_arrow(values))

    def sample_column(self, values: np.ndarray) -> pa.Array:
        """Return a column with a list for each row, given an integer for each sample."""
        return list_array(self.samples_per_row, in_arrow(values, np.int32))

    def ids_and_labels(self) -> dict[str, pa.Array]:
        """Return the columns `input_ids` and `labels`. The labels are unshifted, as transformers takes them."""
        labels = np.where(self.samples.weights > 0, self.samples.ids, np.int32(IGNORE))
        return {"input_ids": self.token_column(self.samples.ids), "labels": self.token_column(labels)}


@dataclass(frozen=True)
class Trainer:
    title: str
    columns: Callable[[ExportRows, ExportSettings], dict[str, pa.Array]]
    """It returns the columns that the trainer's loader reads."""
    config: Callable[[ConfigInputs], str]
    """It returns the lines for the trainer's config."""
    language: str
    """The language of those lines, for the data card."""
    takes_tokenizer: Callable[[TokenizerFacts], bool] = lambda tokenizer: False
    """It says whether the trainer's settings alone make it save a model with this changed tokenizer."""
    takes_packs: Callable[[ExportSettings], bool] = lambda settings: False
    """It says whether a row is a pack. Otherwise a row is one sample."""
    room: Callable[[Indices, ExportSettings], Indices] = lambda lengths, settings: lengths
    """It returns how many positions of a pack the samples of these lengths take, with their padding."""
    drops_last_token: bool = False
    """Whether its loader leaves out each sample's last token. A sample is then written one longer than its room."""
    carries: tuple[str, ...] = ()
    """The keys of `refusals.FEATURES` that it can train on as they are."""
    extension: str = "parquet"
    other_files: Callable[[dict[str, list[str]], str], dict[str, bytes]] = lambda names_by_split, fingerprint: {}
    """It returns any other files that the trainer reads, given each split's file names and the export's fingerprint."""


def as_yaml(keys: dict[str, object]) -> str:
    return yaml.safe_dump(keys, sort_keys=False, allow_unicode=True, width=10_000).rstrip()
