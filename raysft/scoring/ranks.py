"""Score the parts that a training run or an evaluation needs, in the processes that will use them.

That is one process, or all the ranks of a run. The ranks divide each part's packs among them, and only the first rank
lists and writes files.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch.distributed as dist

from raysft.console import counted
from raysft.errors import RaysftError
from raysft.loading.fetches import fetch_of
from raysft.loading.plan import Plan
from raysft.scoring.packs import Scorer
from raysft.store.reader import Store, read_shard
from raysft.store.scores import PackScores, ScorePart, Scores, Wanted, find_scores, parts_of_shards, without_repeats
from raysft.store.shards import from_table

_SECONDS_BETWEEN_NOTICES = 30


def shared_scores(store: Store, model: str, weights: str, wanted: Wanted, elsewhere: str | None) -> Scores:
    """Call `find_scores` on the first rank, and return its result on every rank."""
    return on_first_rank(partial(find_scores, store, model, weights, wanted, elsewhere))


def missing_parts(scores: Scores, plan: Plan, steps: range, with_eval: bool = True) -> list[ScorePart]:
    """Return the unscored parts that these steps read, in that order, and then those of the evaluation side."""
    store = scores.store
    drawn_sources = {source.name for source in plan.sources if source.weight != 0}
    shards = [shard for shard in plan.shards if shard.source in drawn_sources]
    unscored = {part for part in parts_of_shards(store, shards) if not scores.is_finished(part)}

    missing = []
    for fetch_steps in plan.fetches(steps):
        if not unscored:
            break
        for shard, _, row_group in fetch_of(plan, fetch_steps).groups:
            part = ScorePart(shard, row_group)
            if part in unscored:
                unscored.remove(part)
                missing.append(part)
    if with_eval:
        missing += [part for part in parts_of_shards(store, store.shards("eval")) if not scores.is_finished(part)]
    return without_repeats(missing)


def describe_work(scores: Scores, missing: Sequence[ScorePart]) -> str:
    """Return a sentence on how much is to be scored, and how much is reused."""
    store = scores.store
    parts = without_repeats(parts_of_shards(store, store.manifest.shards))
    finished = [part for part in parts if scores.is_finished(part)]
    reused = f"the scores of {_describe_parts(store, finished)}"
    if not missing:
        return f"Reusing {reused}, by {scores.model}."
    scoring = f"Scoring {_describe_parts(store, missing)} with {scores.model}"
    if not finished:
        return f"{scoring}."
    return f"{scoring}, and reusing {reused}."


def _describe_parts(store: Store, parts: Sequence[ScorePart]) -> str:
    group_packs = store.manifest.group_packs
    packs = sum(min(group_packs, shard.packs - row_group * group_packs) for shard, row_group in parts)
    return f"{counted(packs, 'pack')} in {counted(len({part.shard for part in parts}), 'shard')}"


def score_parts(
    scores: Scores, scorer: Scorer, parts: Sequence[ScorePart], precision: str, tell: Callable[[str], None]
) -> Iterator[int]:
    """Score and save each part, and then yield its number of packs. Every rank must iterate over this to its end."""
    tell(describe_work(scores, parts))
    on_first_rank(scores.make_writable)
    last_notice = time.monotonic()
    for done, part in enumerate(parts, 1):
        packs = _score_on_all_ranks(scorer, part)
        yield on_first_rank(partial(_save_part, scores, part, packs, precision))
        if done < len(parts) and time.monotonic() - last_notice > _SECONDS_BETWEEN_NOTICES:
            last_notice = time.monotonic()
            tell(f"scoring: {done:,} of {len(parts):,} parts")
    scores.parts = on_first_rank(scores.refresh)


def score_part(scorer: Scorer, part: ScorePart, reader: int = 0, readers: int = 1) -> list[PackScores]:
    """Score one reader's even share of a part's packs, or by default all of them."""
    packs = from_table(read_shard(scorer.store.path, part.shard, [part.row_group]))
    share_size = -(-len(packs) // readers)
    share = packs[reader * share_size : (reader + 1) * share_size]
    micro_batch = scorer.collator.packs
    scores = []
    # A reader whose share is short still calls the scorer as often as the others.
    for start in range(0, share_size, micro_batch):
        scores += scorer(share[start : start + micro_batch])
    return scores


def _score_on_all_ranks(scorer: Scorer, part: ScorePart) -> list[PackScores]:
    """Return the scores of all the part's packs on the first rank. The other ranks get none."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return score_part(scorer, part)
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    # The ranks that each hold a slice of the same packs count as one reader, and have the same scores.
    ranks_per_reader = scorer.collator.slicing.size if scorer.collator.slicing else 1
    share = score_part(scorer, part, rank // ranks_per_reader, world_size // ranks_per_reader)
    if rank != 0:
        dist.gather_object(share)
        return []
    shares: list[Any] = [None] * world_size
    dist.gather_object(share, shares)
    return [pack for share in shares[::ranks_per_reader] for pack in share]


def _save_part(scores: Scores, part: ScorePart, packs: list[PackScores], precision: str) -> int:
    scores.write(part, packs, precision)
    return len(packs)


def on_first_rank(function: Callable[[], Any]) -> Any:
    """Call a function on the first rank, and return its result on all. All raise its error, or they would hang."""
    if not dist.is_initialized():
        return function()
    outcome = None
    if dist.get_rank() == 0:
        try:
            outcome = function()
        except RaysftError as error:
            outcome = error
    message = [outcome]
    dist.broadcast_object_list(message)
    [outcome] = message
    if isinstance(outcome, RaysftError):
        raise outcome
    return outcome
