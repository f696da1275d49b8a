"""`raysft.Batches` is the loader: a torch iterable over one rank's batches, whose whole state is the step.

It joins the stages of `raysft.loading`. The plan gives each step's packs, one thread reads them a fetch ahead, and
another collates them and copies them to the device two steps ahead. A share is the packs of one rank in one step.
"""

import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist

from raysft.errors import RaysftError, UsageError
from raysft.images.pixels import Decoder, Pixels
from raysft.loading.collate import Batch, Collator, bucket_by_length
from raysft.loading.dealing import check_divides, most_packs
from raysft.loading.device import start_copy, to_device
from raysft.loading.exchange import exchanged_tables
from raysft.loading.fetches import Fetch, read_groups
from raysft.loading.image_keys import images_of
from raysft.loading.loss_index import index_groups, index_packed, index_padded
from raysft.loading.mix_summary import say_weight_notes
from raysft.loading.mixing import MixBy
from raysft.loading.plan import Plan
from raysft.loading.prefetch import map_ahead
from raysft.loading.shares import Share, shares_of, tables_read_alone
from raysft.loading.slices import slicing_of
from raysft.objectives import OBJECTIVES
from raysft.store.lock import reading
from raysft.store.reader import Store, check_counts, open_store
from raysft.store.scores import Scores
from raysft.types import Image, Side

_STEPS_AHEAD = 2


class _StepToCollate(NamedTuple):
    share: Share
    table: pa.Table
    """The share's packs as columns."""
    pixels: Iterator[dict[str, Pixels]]
    """The steps of a fetch have this in common. Its next item is the decoded images of this step."""


class _CollatedStep(NamedTuple):
    step: int
    finish_copy: Callable[[], list[Batch]]
    """It returns the step's batches, on the device."""


class Batches(torch.utils.data.IterableDataset[Batch]):
    """This iterable gives one rank's part of each global batch. It needs no Ray.

    Iterating goes on from the current step: up to `steps` where that is given, else to the end of the epoch. Each rank
    yields as many batches as any other, and `batch["ends_step"]` marks the last of a step. The evaluation side always
    starts afresh.

    With `model`, the batches take the shape that its attention wants, after a check that it keeps packed samples apart.
    `rank` and `world_size` default to the process group's. Its ranks then share the reading, so all must iterate.
    `group` names the data-parallel group, where that is not all ranks. With `context_parallel`, that many consecutive
    ranks share each pack, and each gets a slice of it.

    Example:
        batches = raysft.Batches("store", global_batch=8, model=model, micro_batch=2)
        for batch in batches:
            raysft.loss(model, batch).backward()
            if batch["ends_step"]:
                optimizer.step()
                optimizer.zero_grad()
    """

    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        global_batch: int,
        *,
        model: torch.nn.Module | None = None,
        collator: Collator | None = None,
        micro_batch: int | None = None,
        uneven: bool = False,
        steps: int | None = None,
        seed: int | None = None,
        weights: Mapping[str, float] | None = None,
        mix_by: MixBy = "packs",
        side: Side = "train",
        device: torch.device | str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        context_parallel: int = 1,
        group: Any = None,
    ) -> None:
        if not isinstance(store, Store):
            store = open_store(store)
        check_counts(store)
        self.plan = Plan(store, global_batch, seed=seed, weights=weights, mix_by=mix_by, side=side)

        self._in_process_group = rank is None and world_size is None and dist.is_initialized()
        """Whether the rank is that of a process group, whose ranks then share the reading."""
        if group is not None and not self._in_process_group:
            raise UsageError("`group` gives the rank and the world size. Leave out `rank` and `world_size`.")
        if group is None and self._in_process_group:
            group = dist.group.WORLD
        self._group = group
        self.rank, self.world_size = _rank_and_world_size(rank, world_size, group)
        if weights and self.rank == 0:  # `prepare` has said what the store's own weights do
            say_weight_notes(self.plan)
        self.slicing = slicing_of(self.rank, self.world_size, context_parallel, group)
        self._context_parallel = context_parallel
        self._shares_per_step = self.world_size // context_parallel

        check_divides(global_batch, self._shares_per_step, micro_batch, uneven=uneven)
        share_packs = most_packs(global_batch, self._shares_per_step)
        self.micro_batch = micro_batch or share_packs
        self.accumulation = math.ceil(share_packs / self.micro_batch)
        """The number of batches that this rank yields in each step."""

        self.collator = collator or Collator.for_store(store, micro_batch=self.micro_batch)
        if self.slicing:
            self.collator = replace(self.collator, slicing=self.slicing)
        if model is not None and self.collator.attention != "padded":
            # This is imported late, so that a loader without a model does not wait for the code that runs one.
            from raysft.modeling.check.checking import checked_collator

            self.collator = checked_collator(model, self.collator)
        if device is None:
            device = "cpu" if model is None else next(model.parameters()).device
        self.device = torch.device(device)

        self.scores: Scores | None = None
        """Set this to a model's scores of the store, and they are read with the packs."""
        self.indexes_losses = False
        """Set this, and the first batch of each step of `by_step` has the step's `loss_index`."""
        self.step = 0
        self._stop_step = steps
        self._tables_read_ahead: dict[range, Iterator[pa.Table]] = {}
        self._holds_store = False

    def state_dict(self) -> dict[str, Any]:
        """Return the state at the first step that has not been yielded whole, whatever was prefetched.

        It is the same on every rank.
        """
        return self.plan.state(self.step)

    def load_state_dict(self, state: Mapping[str, Any], allow_changes: bool = False) -> None:
        """Resume from a state, which may have been saved on any number of ranks."""
        changes = self.plan.changes(state)
        if changes and not allow_changes:
            raise RaysftError(
                f"this state belongs to other batches: {'; '.join(changes)}. "
                "Restore those settings, or pass allow_changes=True to go on from the same step of the new order."
            )
        self.step = int(state["step"])

    def __len__(self) -> int:
        return len(self._remaining_steps()) * self.accumulation

    def read_ahead(self) -> None:
        """Start reading for the next iteration now, while the caller loads or compiles its model."""
        steps = self._remaining_steps()
        self._tables_read_ahead = {steps: self._rank_tables(steps)}

    def __iter__(self) -> Iterator[Batch]:
        self._refuse_mixed_lengths()
        for step, batches in self._batches_by_step(self._collate_micro_batches):
            for batch in batches:
                self.step = step + 1 if batch["ends_step"] else step
                yield batch

    def by_step(self) -> Iterator[list[Batch]]:
        """Yield the batches of each step as a list.

        Padded batches are regrouped by length here, so that none is larger than its packs were. Their number then
        differs between ranks. The samples of a group stay together.
        """
        if self.collator.attention == "padded" and not self._has_groups:
            collate = self._collate_by_length
        else:
            self._refuse_mixed_lengths()
            collate = self._collate_micro_batches
        for step, batches in self._batches_by_step(collate):
            self.step = step + 1
            yield batches

    @property
    def _has_groups(self) -> bool:
        return OBJECTIVES[self.plan.store.objective].has_groups

    def _refuse_mixed_lengths(self) -> None:
        """Refuse to collate whole packs for a model whose long and short samples must not share a batch."""
        threshold = self.collator.apart_above
        if not threshold:
            return
        remedy = f"Prepare the store with --max-length {threshold}"
        if self.collator.attention == "padded" and not self._has_groups:
            remedy += ", or use `raysft train` or `by_step()`, which keep them apart"
        raise RaysftError(
            f"this model's LongRoPE changes a whole batch that has a sample of over {threshold:,} tokens. {remedy}."
        )

    def _remaining_steps(self) -> range:
        start = self.step if self.plan.side == "train" else 0
        if self._stop_step is not None:
            return range(start, self._stop_step)
        epoch = start // self.plan.steps_per_epoch
        return range(start, (epoch + 1) * self.plan.steps_per_epoch)

    def _batches_by_step(self, collate: Callable[[Share, pa.Table], list[Batch]]) -> Iterator[tuple[int, list[Batch]]]:
        """Yield the number and the batches of each remaining step."""
        if torch.utils.data.get_worker_info() is not None:
            raise UsageError("raysft.Batches prefetches by itself. Iterate over it directly, or set num_workers=0.")
        steps = self._remaining_steps()
        copy_stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

        def collate_step(upcoming: _StepToCollate) -> _CollatedStep:
            share = _with_pixels(upcoming.share, next(upcoming.pixels))
            batches = collate(share, upcoming.table)
            self._add_step_keys(batches, share)
            if copy_stream is not None:
                return _CollatedStep(share.step, start_copy(batches, copy_stream))
            if self.device.type != "cpu":
                batches = [to_device(batch, self.device) for batch in batches]
            return _CollatedStep(share.step, lambda: batches)

        for collated in map_ahead(collate_step, self._steps_to_collate(steps), depth=_STEPS_AHEAD):
            yield collated.step, collated.finish_copy()

    def _steps_to_collate(self, steps: range) -> Iterator[_StepToCollate]:
        tables = self._tables_read_ahead.pop(steps, None)
        if tables is None:
            tables = self._rank_tables(steps)
        for table, fetch_steps in zip(tables, self.plan.fetches(steps), strict=True):
            shares = list(shares_of(table, fetch_steps))
            pixels: Iterator[dict[str, Pixels]] = repeat({})
            if self.collator.decoder and self.collator.attention != "padded":
                pixels = self._decode_images(self.collator.decoder, [images_of(share.packs) for share in shares])
            first_row = 0
            for share in shares:
                yield _StepToCollate(share, table.slice(first_row, len(share.packs)), pixels)
                first_row += len(share.packs)

    def _rank_tables(self, steps: range) -> Iterator[pa.Table]:
        """Start reading, and return an iterator that gives this rank's packs of each fetch as a table."""
        if self.rank == 0 and not self._holds_store:
            self._hold_store()
        if self._in_process_group and self.world_size > 1:
            return exchanged_tables(
                self.plan,
                steps,
                self._read,
                group=self._group,
                context_parallel=self._context_parallel,
                scores=self.scores,
            )
        return tables_read_alone(
            self.plan,
            steps,
            self._read,
            rank=self.rank // self._context_parallel,
            world_size=self._shares_per_step,
            scores=self.scores,
        )

    def _hold_store(self) -> None:
        """Mark the store as being read for as long as this object lives, and so also between epochs."""
        self._holds_store = True
        claim = ExitStack()
        claim.enter_context(reading(self.plan.store.path))
        weakref.finalize(self, claim.close)

    def _read(self, fetch: Fetch) -> pa.Table:
        """Read the row groups of a fetch. `RayBatches` has a task do this."""
        return read_groups(fetch)

    def _decode_images(self, decoder: Decoder, images_by_step: list[list[Image]]) -> Iterator[dict[str, Pixels]]:
        """Decode the images of each step when the collating thread asks for them. `RayBatches` has tasks do this."""
        return map(decoder.decode, images_by_step)

    def _collate_micro_batches(self, share: Share, table: pa.Table) -> list[Batch]:
        """Return `accumulation` batches. Where the share is short, the last of them have no packs."""
        batches = [self.collator(share.packs[self._micro_batch_slice(number)]) for number in range(self.accumulation)]
        if self.indexes_losses and self._has_groups:
            compares = OBJECTIVES[self.plan.store.objective].compares
            batches[0]["loss_index"] = index_groups(table, batches, compares=compares)
        elif self.indexes_losses:
            batches[0]["loss_index"] = index_packed(table, batches)
        return batches

    def _collate_by_length(self, share: Share, table: pa.Table) -> list[Batch]:
        samples = [sample for pack in share.packs for sample in pack.samples()]
        budget = self.micro_batch * self.plan.store.pack_length
        buckets = bucket_by_length(samples, budget, self.collator.apart_above) or [[]]
        batches = [self.collator.pad(bucket) for bucket in buckets]
        if self.indexes_losses:
            number_of = {id(sample): number for number, sample in enumerate(samples)}
            sample_order = np.array([number_of[id(sample)] for bucket in buckets for sample in bucket], np.int64)
            batches[0]["loss_index"] = index_padded(table, batches, sample_order)
        return batches

    def _micro_batch_slice(self, number: int) -> slice:
        return slice(number * self.micro_batch, (number + 1) * self.micro_batch)

    def _add_step_keys(self, batches: list[Batch], share: Share) -> None:
        for number, batch in enumerate(batches):
            # Ranks average their gradients, so each divides its loss by an even part of the global batch's weight.
            batch["num_items_in_batch"] = (share.step_weight / self._shares_per_step) or 1.0
            batch["step"] = share.step
            batch["ends_step"] = number == len(batches) - 1
            batch["pack_ids"] = share.pack_ids
            if "groups" in batch:
                batch["best_tokens_in_batch"] = (share.step_best_tokens / self._shares_per_step) or 1.0
                batch["own_pack_ids"] = share.pack_ids[self._micro_batch_slice(number)]


def _with_pixels(share: Share, pixels: dict[str, Pixels]) -> Share:
    if not pixels:
        return share
    return replace(share, packs=[replace(pack, pixels=pixels) for pack in share.packs])


def _rank_and_world_size(rank: int | None, world_size: int | None, group: Any) -> tuple[int, int]:
    """Return those that the user gave, or else the process group's, or else those that torchrun has set."""
    if rank is None and world_size is None:
        if dist.is_initialized():
            return dist.get_rank(group), dist.get_world_size(group)
        return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise UsageError(f"rank is {rank} and world_size is {world_size}. Give both, with 0 <= rank < world_size.")
    return rank, world_size
