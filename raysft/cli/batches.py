"""`raysft batches` prints the order in which the workers of a run get their packs."""

import json
from typing import Any

import click

from raysft.cli.options import given_options, order_options, store_argument


@click.command("batches")
@store_argument
@click.option(
    "--global-batch",
    type=click.IntRange(1),
    default=8,
    show_default=True,
    help="Put this many packs in each step, over all workers.",
)
@click.option(
    "--world-size", type=click.IntRange(1), default=1, show_default=True, help="Deal the packs to this many workers."
)
@click.option("--steps", type=click.IntRange(0), help="Print this many steps.  [default: one epoch]")
@click.option(
    "--start-step", type=click.IntRange(0), default=0, show_default=True, help="Begin at this step, counted from 0."
)
@click.option("--uneven", is_flag=True, help="Allow a global batch that the number of workers does not divide.")
@order_options
def command(
    store: str, global_batch: int, world_size: int, steps: int | None, start_step: int, uneven: bool, **order: Any
) -> None:
    """Print which packs each worker trains on at each step.

    It prints one line of JSON for each step, with the ids of each worker's packs. The last step of an epoch may list
    fewer packs, because the rest of it is padding that is not trained.

    \b
    Examples:
      raysft batches store --global-batch 8 --world-size 2 --steps 3
      raysft batches store --global-batch 64 --start-step 1234 --steps 1
    """
    from raysft.loading.fetches import rank_packs
    from raysft.loading.mix_summary import say_weight_notes
    from raysft.loading.plan import Plan
    from raysft.store.reader import check_counts, open_store

    opened_store = open_store(store)
    check_counts(opened_store)
    plan = Plan(opened_store, global_batch, **given_options(order))
    say_weight_notes(plan)
    if steps is None:
        steps = plan.steps_per_epoch
    step_range = range(start_step, start_step + steps)
    for step, ranks in enumerate(rank_packs(plan, step_range, world_size, uneven), start_step):
        click.echo(json.dumps({"step": step, "ranks": ranks}))
