"""Say what a run will draw from each source, in figures and in words. Every command that shows a mix uses this."""

from collections.abc import Sequence
from typing import Any

from raysft.console import counted, say
from raysft.errors import UsageError
from raysft.loading import mixing
from raysft.loading.mixing import MixBy, SourceSize
from raysft.loading.plan import Plan
from raysft.recipe.training import TrainOptions
from raysft.store.reader import Store

_SOURCES_NAMED = 5


def mix_findings(sources: Sequence[SourceSize], global_batch: int, steps: int, mix_by: MixBy) -> list[dict[str, Any]]:
    """Return for each source the share that its weight asks for, and what this many steps draw from it."""
    draws = mixing.forecast(sources, global_batch, steps, mix_by)
    rates = mixing.rates(sources, mix_by)
    asked_weights: Sequence[float] = rates
    if mixing.is_weighted(sources):
        asked_weights = [1.0 if source.weight is None else source.weight for source in sources]
    drawn_packs = sum(draw.packs for draw in draws)
    drawn_trained_tokens = sum(draw.trained_tokens for draw in draws)
    return [
        {
            "name": source.name,
            "weight": source.weight,
            "packs": source.packs,
            "asked_share": asked_weight / sum(asked_weights),
            "drawn_packs": draw.packs,
            "pack_share": draw.packs / drawn_packs,
            "drawn_trained_tokens": draw.trained_tokens,
            "trained_token_share": draw.trained_tokens / max(1, drawn_trained_tokens),
            "epochs": draw.epochs,
            "steps_per_pass": source.packs * sum(rates) / rate / global_batch if rate else None,
        }
        for source, draw, rate, asked_weight in zip(sources, draws, rates, asked_weights, strict=True)
    ]


def epoch_findings(sources: Sequence[SourceSize], mix_by: MixBy = "packs") -> list[dict[str, Any]]:
    """Return the `mix_findings` of one epoch, which do not depend on the global batch."""
    return mix_findings(sources, global_batch=1, steps=mixing.epoch_packs(sources), mix_by=mix_by)


def mix_lines(plan: Plan, steps: int) -> list[str]:
    """Return the length of a run, a table of what it draws from each source, and any note on the weights."""
    lines = [
        f"{counted(steps, 'step')} of {counted(plan.global_batch, 'pack')}; "
        f"an epoch is {counted(plan.steps_per_epoch, 'step')}.",
        f"{'packs':>10} {'share':>6} {'trained tokens':>15} {'share':>6} {'times seen':>11}  source",
    ]
    for source in mix_findings(plan.sources, plan.global_batch, steps, plan.mix_by):
        packs = f"{source['drawn_packs']:>10,} {source['pack_share']:>6.1%}"
        token_count = f"{source['drawn_trained_tokens']:,}"
        if source["drawn_packs"] % source["packs"]:  # a part of a pass is estimated from the source's mean pack
            token_count = f"~{token_count}"
        tokens = f"{token_count:>15} {source['trained_token_share']:>6.1%}"
        lines.append(f"{packs} {tokens} {source['epochs']:>11,.2f}  {source['name']}")
    return lines + weight_notes(plan.sources, plan.mix_by)


def planned_mix_lines(store: Store, options: TrainOptions) -> list[str]:
    """Return the `mix_lines` of a run with these options. One source that is seen once in an epoch needs none."""
    if not store.shards("train"):
        return []
    try:
        plan = Plan.of_run(store, options.step_packs(1, store.samples_per_pack()), options)
    except UsageError as error:  # the store is sound, and only the recipe's `train:` block is wrong
        return [f"`raysft train` would stop: {error}"]
    if len(plan.sources) == 1 and plan.sources[0].repeat == 1:
        return []
    return mix_lines(plan, options.run_steps(plan.steps_per_epoch))


def weight_notes(sources: Sequence[SourceSize], mix_by: MixBy = "packs") -> list[str]:
    """Return a note if a weight on some sources has changed how often those without one are seen."""
    if not mixing.is_weighted(sources):
        return []
    changes = []
    for source, drawn in zip(sources, epoch_findings(sources, mix_by), strict=True):
        if source.weight is None and drawn["epochs"] != source.repeat:
            changes.append(f"{source.name} {drawn['epochs']:,.2f} times (without weights, {source.repeat})")
    if not changes:
        return []
    if len(changes) > _SOURCES_NAMED:
        changes[_SOURCES_NAMED:] = [f"and so on for {len(changes) - _SOURCES_NAMED:,} more"]
    return [
        "Once a source has a weight, each source without one gets weight 1, whatever its size. "
        f"So an epoch sees {', '.join(changes)}. Give every source a weight to choose its share."
    ]


def say_weight_notes(plan: Plan) -> None:
    for note in weight_notes(plan.sources, plan.mix_by):
        say(note)
