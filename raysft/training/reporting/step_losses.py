"""Adding up the ranks' losses of samples into what a step's event says of its sources and records.

A record's samples may lie in several packs, and on several ranks, so nothing is ranked before all are added up. The
loss of a source or a record is what the step's would be if the step held nothing else.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raysft.loading.loss_index import Floats, Origins, SampleLosses
from raysft.loading.plan import Plan
from raysft.ragged import Indices
from raysft.training.reporting.spikes import LEAST_EXCESS, MOST_OUTLIERS, discount

_WORST_RECORDS = 5


class _Records(NamedTuple):
    """A step's records, by file and line. Each array has an entry for each."""

    samples: Indices
    """The number of one of its samples."""
    losses: Floats
    tokens: Floats


class StepLosses:
    """This describes the steps of a plan."""

    def __init__(self, plan: Plan) -> None:
        self._names = [source.name for source in plan.sources]
        number_of = {name: number for number, name in enumerate(self._names)}
        self._source_of_shard = np.array([number_of[shard.source] for shard in plan.shards])
        self._first_pack_ids = np.array(plan.first_ids)

    def describe(self, losses_by_rank: Sequence[SampleLosses], pack_ids: Sequence[int]) -> dict[str, Any]:
        """Return the keys `sources`, `worst`, `medians` and `suspects`. `pack_ids` has all the step's packs."""
        samples = _joined(losses_by_rank)
        origins = samples.origins
        sources = self._source_of_shard[np.searchsorted(self._first_pack_ids, origins.pack_ids, "right") - 1]
        source_losses = _means(samples, sources)
        records = _records_of(samples, pack_ids)
        record_sources = sources[records.samples]

        def describe_record(number: int) -> dict[str, Any]:
            sample = records.samples[number]
            return {
                "source": origins.files[origins.file_numbers[sample]],
                "line": int(origins.lines[sample]),
                "loss": float(records.losses[number]),
            }

        medians = _medians(records.losses, record_sources)
        suspects = []
        for number in _suspects(records, medians[record_sources]):
            name = self._names[record_sources[number]]
            suspects.append({**describe_record(number), "tokens": round(records.tokens[number]), "name": name})

        return {
            "sources": self._by_name(source_losses, sources),
            "worst": [describe_record(number) for number in _highest(records.losses, _WORST_RECORDS)],
            "medians": self._by_name(medians, record_sources),
            "suspects": suspects,
        }

    def _by_name(self, figures: Floats, sources: Indices) -> dict[str, float]:
        """Return the figure of each source that is among `sources`."""
        return {self._names[number]: float(figures[number]) for number in np.flatnonzero(np.bincount(sources))}


def _joined(parts: Sequence[SampleLosses]) -> SampleLosses:
    """Return the samples of all the parts, with the files in the order of their names."""
    files = sorted({file for part in parts for file in part.origins.files})
    number_of = {file: number for number, file in enumerate(files)}
    file_numbers = []
    for part in parts:
        new_numbers = np.array([number_of[file] for file in part.origins.files], np.int64)
        file_numbers.append(new_numbers[part.origins.file_numbers])
    origins = Origins(
        files=files,
        file_numbers=np.concatenate(file_numbers),
        lines=np.concatenate([part.origins.lines for part in parts]),
        pack_ids=np.concatenate([part.origins.pack_ids for part in parts]),
    )
    return SampleLosses(
        origins=origins,
        sums=np.concatenate([part.sums for part in parts], axis=1),
        weights=np.concatenate([part.weights for part in parts], axis=1),
        tokens=np.concatenate([part.tokens for part in parts]),
    )


def _records_of(samples: SampleLosses, pack_ids: Sequence[int]) -> _Records:
    origins = samples.origins
    keys = origins.file_numbers * (origins.lines.max() + 1) + origins.lines
    _, record_of_sample = np.unique(keys, return_inverse=True)
    # Two sources may have one record. It then counts among the records of the later, whichever ranks have them.
    last_pack_ids = np.zeros(record_of_sample.max() + 1, np.int64)
    np.maximum.at(last_pack_ids, record_of_sample, origins.pack_ids)
    is_in_last_pack = origins.pack_ids == last_pack_ids[record_of_sample]
    sample_of_record = np.empty_like(last_pack_ids)
    sample_of_record[record_of_sample[is_in_last_pack]] = np.flatnonzero(is_in_last_pack)

    # A pack that the step has twice does not make its records any longer.
    distinct_ids, copies = np.unique(pack_ids, return_counts=True)
    tokens = samples.tokens / copies[np.searchsorted(distinct_ids, origins.pack_ids)]
    record_tokens = np.bincount(record_of_sample, tokens).astype(np.float64)
    return _Records(sample_of_record, _means(samples, record_of_sample), record_tokens)


def _means(samples: SampleLosses, owners: Indices) -> Floats:
    """Return the loss of each source or record, given the number of each sample's. A term with no weight adds 0."""
    losses = np.zeros(owners.max() + 1)
    for sums, weights in zip(samples.sums, samples.weights, strict=True):
        total_weights = np.bincount(owners, weights)
        losses += np.bincount(owners, sums) / np.where(total_weights > 0, total_weights, 1)
    return losses


def _suspects(records: _Records, source_medians: Floats) -> list[int]:
    """Return the numbers of the records that are most likely outliers. `source_medians` has an entry for each record.

    The usual loss is not known until later steps are done, so two medians stand in for it. A few bad records can set
    that of their source, but not that of the whole step. A harder source lies above the step's, but not above its own.
    """
    discounts = discount(records.tokens)
    may_spike = np.flatnonzero(records.losses * discounts > LEAST_EXCESS)  # the usual loss is never below 0
    numbers = []
    for medians in (source_medians, _low_median(records.losses)):
        with np.errstate(invalid="ignore"):  # both may be infinite
            excesses = (records.losses - medians) * discounts
        numbers += may_spike[_highest(excesses[may_spike], MOST_OUTLIERS)].tolist()
    return list(dict.fromkeys(numbers))


def _medians(losses: Floats, sources: Indices) -> Floats:
    """Return the low median of each source's losses, or 0 for a source that has none."""
    counts = np.bincount(sources)
    medians = np.zeros(len(counts))
    losses_by_source = np.split(losses[np.argsort(sources, kind="stable")], np.cumsum(counts)[:-1])
    for source in np.flatnonzero(counts):
        medians[source] = _low_median(losses_by_source[source])
    return medians


def _low_median(losses: Floats) -> float:
    middle = (len(losses) - 1) // 2
    return float(np.partition(losses, middle)[middle])


def _highest(figures: Floats, count: int) -> Indices:
    """Return the indices of the highest figures, highest first. Any that is not finite comes before all the others."""
    keys = np.where(np.isfinite(figures), -figures, -np.inf)
    candidates = np.arange(len(keys))
    if len(keys) > count:
        candidates = np.flatnonzero(keys <= np.partition(keys, count - 1)[count - 1])
    return candidates[np.argsort(keys[candidates], kind="stable")[:count]]
