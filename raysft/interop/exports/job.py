"""This is the task of an export: it reads some stretches of the store's mix, and writes them as one file."""

import io
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from raysft import files
from raysft.interop.exports.filling import full_bins
from raysft.interop.exports.folder import mark_finished
from raysft.interop.exports.mix import ExportFile, Mix
from raysft.interop.exports.tokenizer import TokenizerFacts
from raysft.interop.exports.trainer import SPLITS, ConfigInputs, ExportRows, ExportSettings, Trainer
from raysft.interop.exports.trainers import TRAINERS
from raysft.interop.exports.unfolding import UnfoldedPacks
from raysft.loading.fetches import fetch_of, pack_ids, read_groups
from raysft.loading.shuffle import permutation
from raysft.ragged import spread, starts_of
from raysft.store.reader import Store
from raysft.types import Side

_GROUP_TOKENS = 1 << 17
"""A row group has about so many tokens. Megatron reads a whole row group for each row that it draws."""


@dataclass(frozen=True)
class ExportJob:
    """This is all that a task needs, apart from which file it is to write."""

    store: Store
    trainer_name: str
    settings: ExportSettings
    mixes: dict[Side, Mix]
    packs: dict[Side, int]
    """How many stored packs of each side's mix are exported."""
    folder: str
    fingerprint: str
    """A digest of all that decides the export's files."""
    tokenizer: TokenizerFacts

    @property
    def trainer(self) -> Trainer:
        return TRAINERS[self.trainer_name]

    @property
    def start_model(self) -> str | None:
        """The folder of the model that the user must make first, or None if the trainer's settings do it all.

        Its name has the fingerprint, so a model that was made for an earlier export is never taken for it.
        """
        tokenizer = self.tokenizer
        if not tokenizer.is_changed:
            return None
        if tokenizer.affects_other_files or not self.trainer.takes_tokenizer(tokenizer):
            return f"./model-{self.fingerprint}"
        return None

    def config(self, folder: str) -> str:
        """Return the lines for the trainer's config, given where the trainer will find the export."""
        inputs = ConfigInputs(folder, self.settings, self.fingerprint, self.tokenizer, self.start_model)
        return self.trainer.config(inputs)

    def name_of(self, file: ExportFile) -> str:
        """Return the file's path in the folder. It has the fingerprint, so no cache takes it for an earlier export."""
        return f"{SPLITS[file.side]}/part-{file.number:05}-{self.fingerprint}.{self.trainer.extension}"

    def passes_by_source(self) -> dict[str, float]:
        """Return how many times the training split holds each source."""
        mix = self.mixes["train"]
        drawn_packs = mix.packs_by_source(self.packs["train"])
        return {source.name: packs / source.packs for source, packs in zip(mix.sources, drawn_packs, strict=True)}


class _HashingFile(io.RawIOBase):
    """This hashes what is written to a file, so that a remote one need not be read back."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.hasher = xxhash.xxh3_128()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.hasher.update(data)
        return self._file.write(data)


def write_file(job: ExportJob, file: ExportFile) -> dict[str, int]:
    """Write one file of the export and then its receipt, and return its counts."""
    counts: Counter[str] = Counter()
    name = job.name_of(file)
    with files.open_write(files.join(job.folder, name)) as raw_output, ExitStack() as stack:
        output = _HashingFile(raw_output)
        writer = None
        for stretch in file.stretches:
            for rows in _row_groups(job, job.mixes[file.side], stretch, counts):
                table = pa.table(job.trainer.columns(rows, job.settings))
                if writer is None:  # only the first table tells the schema
                    writer = stack.enter_context(_open_writer(output, table.schema, job.trainer.extension))
                writer.write_table(table)
    mark_finished(job.folder, name, dict(counts), output.hasher.hexdigest())
    return dict(counts)


def _open_writer(output: _HashingFile, schema: pa.Schema, extension: str) -> Any:
    if extension == "arrow":
        return pa.ipc.new_stream(output, schema)
    return pq.ParquetWriter(
        output,
        schema,
        compression="zstd",
        compression_level=1,
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )


def _row_groups(job: ExportJob, mix: Mix, stretch: range, counts: Counter[str]) -> Iterator[ExportRows]:
    """Yield the shuffled rows of a stretch, a row group at a time, and add them to `counts`."""
    trainer = job.trainer
    fetch = fetch_of(mix, stretch)
    unfolded = UnfoldedPacks(read_groups(fetch))
    pa.default_memory_pool().release_unused()  # it would keep what the reading threads have freed

    # The row groups that were read may hold other packs than the stretch's too.
    samples = unfolded.samples_in(pack_ids(fetch).searchsorted(fetch.steps[0]))
    samples = samples[permutation(len(samples), mix.seed, "samples", stretch.start)]
    room = trainer.room(unfolded.lengths[samples], job.settings)

    if trainer.takes_packs(job.settings):
        bins = full_bins(room.tolist(), job.settings.pack_length)
        bins = [bins[index] for index in permutation(len(bins), mix.seed, "rows", stretch.start)]
        order = np.fromiter(chain.from_iterable(bins), np.int64)
        samples = samples[order]
        room = room[order]
        samples_per_row = np.array(list(map(len, bins)))
    else:
        samples_per_row = np.ones(len(samples), np.int64)
    counts.update(rows=len(samples_per_row), samples=len(samples), room=int(room.sum()))
    counts.update(tokens=int(unfolded.lengths[samples].sum()))

    written_lengths = room + 1 if trainer.drops_last_token else room
    first_samples = starts_of(samples_per_row)
    group_of_row = starts_of(room)[first_samples] // _GROUP_TOKENS
    group_starts = np.flatnonzero(np.diff(group_of_row)) + 1
    for rows in np.split(np.arange(len(samples_per_row)), group_starts):
        in_group = spread(first_samples[rows], samples_per_row[rows])
        padded = unfolded.gather(samples[in_group], written_lengths[in_group], _pad_id(job))
        counts.update(trained_tokens=int(np.count_nonzero(padded.weights)))
        yield ExportRows(padded, samples_per_row[rows])


def _pad_id(job: ExportJob) -> int:
    """Megatron takes an untrained EOS at a sample's end for padding. Mistral's EOS is the last of the stop tokens."""
    if job.tokenizer.eos_id is not None:
        return job.tokenizer.eos_id
    tokenizer = job.store.manifest.tokenizer
    return tokenizer.stop_ids[-1] if tokenizer.stop_ids else tokenizer.pad_id
