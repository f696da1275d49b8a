"""What an export needs to know of a trainer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import yaml

from raysft.interop.exports.unfolding import Tokens
from raysft.ragged import Indices, in_arrow
from raysft.store.arrays import lists
from raysft.types import IGNORE, Side

SPLITS: dict[Side, str] = {"train": "train", "eval": "validation"}
"""The folder of each side, which is also its split's name in `datasets`."""
TOKENIZER = "tokenizer"


@dataclass(frozen=True)
class Settings:
    """What shapes an export's rows and the trainer's config."""

    pack_length: int
    longest: int
    """No sample is longer."""
    context_parallel: int
    weighted: bool
    has_eval: bool

    @property
    def multiple(self) -> int:
        """Context parallelism cuts a sequence into two equal pieces for each worker."""
        return 2 * self.context_parallel if self.context_parallel > 1 else 1


@dataclass(frozen=True)
class Rows:
    """Some rows of an export. Each is a sample, or a pack of them."""

    tokens: Tokens
    samples: Indices
    """The number of samples in each row."""

    def of_tokens(self, values: np.ndarray) -> pa.Array:
        """A column, from a value for each token."""
        ends = np.cumsum(self.tokens.sizes)[np.cumsum(self.samples) - 1]
        return lists(np.diff(ends, prepend=0), in_arrow(values))

    def of_samples(self, values: np.ndarray) -> pa.Array:
        """A column, from a whole number for each sample."""
        return lists(self.samples, in_arrow(values, np.int32))

    def ids_and_labels(self) -> dict[str, pa.Array]:
        """The labels are unshifted, as transformers takes them."""
        labels = np.where(self.tokens.weights > 0, self.tokens.ids, np.int32(IGNORE))
        return {"input_ids": self.of_tokens(self.tokens.ids), "labels": self.of_tokens(labels)}


@dataclass(frozen=True)
class Trainer:
    title: str
    columns: Callable[[Rows, Settings], dict[str, pa.Array]]
    config: Callable[[str, Settings, str], str]
    """The lines of its config, from the export's folder, settings and fingerprint."""
    language: str
    """That of those lines."""
    takes_packs: Callable[[Settings], bool] = lambda settings: False
    room: Callable[[Indices, Settings], Indices] = lambda lengths, settings: lengths
    """The places in a pack that samples of these lengths take, with their padding."""
    shifts: bool = False
    """Its loader leaves out each sample's last token, so a sample is written one longer than its room."""
    carries: tuple[str, ...] = ()
    """Those of `refusals.FEATURES` that it can train on as they are."""
    extension: str = "parquet"
    other_files: Callable[[dict[str, list[str]], str], dict[str, bytes]] = lambda names, fingerprint: {}
    """What else it reads, by name, from the names of each split's files and the export's fingerprint."""


def as_yaml(keys: dict[str, object]) -> str:
    return yaml.safe_dump(keys, sort_keys=False, allow_unicode=True, width=10_000).rstrip()
