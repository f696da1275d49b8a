"""A loss index says how the losses that one rank computes in a step add up to the losses of its samples.

Those losses lie end to end, batch after batch, and a slot is an index into them. A batch of tokens has a weighted loss
for each of `target_ids`. A batch of groups has the loss of each pair, or of each lone answer, and then the
SFT term of each answer.

`raysft train` has the index made where a step is collated. It is made from the packs' columns, with no Python for each
sample, and it stays on the CPU.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raysft.loading.collate import Batch
from raysft.loading.runs import runs_of
from raysft.loading.slices import unsliced
from raysft.ragged import Indices, bounds_of, items_of, owners_of, spread, starts_of
from raysft.store.arrays import as_numpy, list_lengths, one_array

Floats = NDArray[np.float64]

_NO_SLOT = -1


class Origins(NamedTuple):
    """Where some samples come from. Each array has an entry for each sample."""

    files: list[str]
    file_numbers: Indices
    """The index of its file in `files`."""
    lines: Indices
    pack_ids: Indices


class SampleLosses(NamedTuple):
    """What a step's samples add to its loss. Under context parallelism, each rank has a part of each number."""

    origins: Origins
    sums: Floats
    """The weighted sums of their losses, with a row for each term: the objective's, and any SFT term of groups."""
    weights: Floats
    """What to divide those sums by."""
    tokens: Floats
    """How many tokens each loss is a mean over. It is 0 under a loss over groups."""


class _Entries(NamedTuple):
    """An entry adds the loss in a slot to a sample. Each array has an item for each entry."""

    slots: Indices
    samples: Indices
    factors: Floats
    """What the loss is multiplied by."""
    weights: Floats
    """What the entry adds to the weight of the sample."""


_NO_ENTRIES = _Entries(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0), np.empty(0))


class LossIndex:
    """A loss is the sum of its terms, each of which is a weighted mean. `terms` has the entries of each."""

    def __init__(self, origins: Origins, terms: Sequence[_Entries], *, over_tokens: bool) -> None:
        self._origins = origins
        self._terms = terms
        self._weights = np.stack([self._by_sample(term, term.weights) for term in terms])
        self._tokens = np.zeros(len(origins.lines))
        if over_tokens:
            self._tokens += np.bincount(terms[0].samples, minlength=len(origins.lines))

    def add_up(self, losses: Floats) -> SampleLosses:
        """Return the losses of the samples, given the loss in each slot."""
        sums = [self._by_sample(term, losses[term.slots] * term.factors) for term in self._terms]
        return SampleLosses(self._origins, np.stack(sums), self._weights, self._tokens)

    def _by_sample(self, term: _Entries, values: Floats) -> NDArray:
        return np.bincount(term.samples, values, minlength=len(self._origins.lines)).astype(np.float64)


class _Targets(NamedTuple):
    """The targets of some samples. `counts` has an entry for each sample, and the others one for each target."""

    counts: Indices
    starts: Indices
    ends: Indices
    weights: Floats


class _Samples(NamedTuple):
    """The samples of some packs. Arrow is asked for them only once, since each call counts in a short step."""

    origins: Origins
    targets: _Targets
    counts: Indices
    """How many each pack has."""
    last_runs: Indices


def index_packed(packs: pa.Table, batches: Sequence[Batch]) -> LossIndex:
    """Return the index of packed batches. `packs` has their packs in order, with the column `pack_id`."""
    samples = _samples_of(packs)
    target_numbers, tokens = _tokens_in_packs(packs, samples)
    return _token_index(samples, batches, target_numbers, tokens)


def index_padded(packs: pa.Table, batches: Sequence[Batch], sample_order: Indices) -> LossIndex:
    """Return the index of padded batches. `sample_order` has each row's number among the samples of `packs`."""
    samples = _samples_of(packs)
    targets = samples.targets
    target_order = items_of(targets.counts, sample_order)
    target_numbers = target_order.repeat((targets.ends - targets.starts)[target_order])
    return _token_index(samples, batches, target_numbers, np.arange(len(target_numbers)))


def index_groups(packs: pa.Table, batches: Sequence[Batch], *, compares: bool) -> LossIndex:
    """Return the index of batches of groups. If the objective `compares`, its losses are those of pairs."""
    objective_entries = [_NO_ENTRIES]
    sft_entries = [_NO_ENTRIES]
    first_slot = 0
    first_sample = 0
    for batch in batches:
        if "slicing" in batch and batch["slicing"].rank:
            break  # each rank that shares these packs has all their losses, so the first speaks for them
        _, first_samples = np.unique(batch["answer"].numpy(), return_index=True)
        sample_of_answer = first_sample + first_samples
        first_sample += len(batch["answer"])

        samples = sample_of_answer
        weights = np.ones(len(samples))
        if compares:
            samples = sample_of_answer[batch["pairs"][0].numpy()]
            weights = batch["pair_weights"].double().numpy()
        objective_entries.append(_Entries(first_slot + np.arange(len(samples)), samples, weights, weights))
        first_slot += len(samples)

        best = np.flatnonzero(batch["answer_is_best"].numpy())
        tokens = batch["answer_tokens"].double().numpy()[best]
        sft_entries.append(_Entries(first_slot + best, sample_of_answer[best], np.ones(len(best)), tokens))
        first_slot += len(sample_of_answer)
    terms = [_joined(objective_entries), _joined(sft_entries)]
    return LossIndex(_samples_of(packs).origins, terms, over_tokens=False)


def _joined(parts: Sequence[_Entries]) -> _Entries:
    return _Entries(*map(np.concatenate, zip(*parts, strict=True)))


def _samples_of(packs: pa.Table) -> _Samples:
    samples_by_pack = one_array(packs["samples"])
    counts = list_lengths(samples_by_pack)
    samples = samples_by_pack.flatten()
    files = samples.field("source").dictionary_encode()
    origins = Origins(
        files=files.dictionary.to_pylist(),
        file_numbers=as_numpy(files.indices),
        lines=as_numpy(samples.field("line")),
        pack_ids=as_numpy(one_array(packs["pack_id"])).repeat(counts),
    )
    return _Samples(origins, _targets_of(samples.field("targets")), counts, as_numpy(samples.field("run")))


def _targets_of(targets_by_sample: pa.Array) -> _Targets:
    targets = targets_by_sample.flatten()
    starts = as_numpy(targets.field("start")).astype(np.int64)
    weights = as_numpy(targets.field("weight")).astype(np.float64)
    ends = np.where(weights != 0, as_numpy(targets.field("end")), starts)  # float32 may round a weight to 0
    return _Targets(list_lengths(targets_by_sample), starts, ends, weights)


def _token_index(samples: _Samples, batches: Sequence[Batch], target_numbers: Indices, tokens: Indices) -> LossIndex:
    """Return the index in which each of `target_numbers` trains the token that stands beside it in `tokens`.

    Tokens are counted among the trained tokens of the batches.
    """
    slot_of_token, weight_of_token = _trained_tokens(batches)
    is_computed_here = slot_of_token[tokens] != _NO_SLOT
    tokens = tokens[is_computed_here]
    target_numbers = target_numbers[is_computed_here]

    # The loss of a shared token comes with the sum of its weights. Each sample takes its own part of that.
    weights = samples.targets.weights[target_numbers]
    owners = owners_of(samples.targets.counts)[target_numbers]
    entries = _Entries(slot_of_token[tokens], owners, weights / weight_of_token[tokens], weights)
    return LossIndex(samples.origins, [entries], over_tokens=True)


def _trained_tokens(batches: Sequence[Batch]) -> tuple[Indices, Floats]:
    """Return the slot and the loss weight of each trained token. One that is in another rank's slice has no slot."""
    slots = []
    weights = []
    first_slot = 0
    for batch in batches:
        own_weights = batch["target_weights"].numpy()
        whole_weights = unsliced(batch)["target_weights"].numpy()
        batch_slots = first_slot + np.arange(own_weights.size).reshape(own_weights.shape)
        if "slicing" in batch:
            own_slots = np.where(own_weights != 0, batch_slots, _NO_SLOT)
            batch_slots = np.full(whole_weights.shape, _NO_SLOT)
            np.put_along_axis(batch_slots, batch["target_slots"].numpy(), own_slots, axis=1)
        is_trained = whole_weights != 0
        slots.append(batch_slots[is_trained])
        weights.append(whole_weights[is_trained])
        first_slot += own_weights.size
    return np.concatenate(slots), np.concatenate(weights)


def _tokens_in_packs(packs: pa.Table, samples: _Samples) -> tuple[Indices, Indices]:
    """Return two arrays with an entry for each token of each target: the target's number, and the token's.

    Tokens are counted among the trained tokens of the packs. A sample's path through a tree is made of sequences, in
    each of which every run continues the one before it. Each pass finds the part of every target that lies in one
    sequence, and hands the rest on to the sequence above. So flat packs take one pass.
    """
    runs = runs_of(packs)
    start_depths = runs.end_depths - runs.lengths
    shifts = starts_of(runs.lengths) - start_depths  # a token's index in the packs, less its depth
    sequence_starts = runs.sequence_starts()
    trained_before = bounds_of((runs.weights != 0).repeat(runs.lengths))

    targets = samples.targets
    last_runs = samples.last_runs + runs.firsts.repeat(samples.counts)

    # These three have an item for each target that is not yet wholly placed.
    numbers = np.arange(len(targets.ends))
    first_runs = sequence_starts[last_runs.repeat(targets.counts)]
    ends = targets.ends
    found_numbers = [numbers[:0]]
    found_tokens = [numbers[:0]]
    while len(numbers):
        starts = np.maximum(targets.starts[numbers], start_depths[first_runs])
        has_part = starts < ends
        lengths = (ends - starts)[has_part]
        found_numbers.append(numbers[has_part].repeat(lengths))
        found_tokens.append(spread(trained_before[(starts + shifts[first_runs])[has_part]], lengths))

        has_rest = starts > targets.starts[numbers]
        numbers = numbers[has_rest]
        first_runs = sequence_starts[runs.parents[first_runs[has_rest]]]
        ends = np.minimum(starts, ends)[has_rest]
    return np.concatenate(found_numbers), np.concatenate(found_tokens)
