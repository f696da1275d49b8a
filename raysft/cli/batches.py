"""`raysft batches`: the plan that the workers follow."""

import json
from collections.abc import Callable
from typing import Any

import click


def _weights(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, float] | None:
    weights = {}
    for value in values:
        name, _, number = value.rpartition(":")
        try:
            weights[name] = float(number)
        except ValueError:
            raise click.BadParameter(f"{value!r} is not SOURCE:WEIGHT, as in chats.jsonl:0.3.") from None
    return weights or None


def order_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """The flags that decide the order of packs, beside the batch size."""
    by = click.Choice(["packs", "tokens"])
    reweigh = "A source's weight, in place of the store's. 0 leaves it out."
    for option in (
        click.option("--mix-by", type=by, help="Weights are shares of packs or of trained tokens.  [default: packs]"),
        click.option("--weight", "weights", multiple=True, metavar="SOURCE:WEIGHT", callback=_weights, help=reweigh),
        click.option("--seed", type=click.IntRange(0), help="Seeds the order of packs.  [default: the store's]"),
    ):
        function = option(function)
    return function


@click.command()
@click.argument("store", type=click.Path(readable=False))
@click.option("--global-batch", type=click.IntRange(1), default=8, show_default=True, help="The packs of one step.")
@click.option("--world-size", type=click.IntRange(1), default=1, show_default=True, help="The number of workers.")
@click.option("--steps", type=click.IntRange(0), help="How many steps to print.  [default: an epoch's worth]")
@click.option("--start-step", type=click.IntRange(0), default=0, show_default=True, help="Steps count from 0.")
@click.option("--uneven", is_flag=True, help="Allow a global batch that the workers do not divide.")
@order_options
def command(
    store: str, global_batch: int, world_size: int, steps: int | None, start_step: int, uneven: bool, **order: Any
) -> None:
    """Print the pack ids that each worker trains on, as a JSON line per step.

    An epoch's last step may list fewer packs: the rest of it is weightless padding.

    \b
    Examples:
      raysft batches store --global-batch 8 --world-size 2 --steps 3
      raysft batches store --global-batch 64 --start-step 1234 --steps 1
    """
    from raysft.loading.fetches import rank_packs
    from raysft.loading.plan import Plan
    from raysft.store.reader import check_counts, open_store

    check_counts(opened := open_store(store))
    plan = Plan(opened, global_batch, **{key: value for key, value in order.items() if value is not None})
    wanted = range(start_step, start_step + (plan.steps_per_epoch if steps is None else steps))
    for step, ranks in enumerate(rank_packs(plan, wanted, world_size, uneven), start_step):
        click.echo(json.dumps({"step": step, "ranks": ranks}))
