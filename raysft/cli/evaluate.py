"""`raysft evaluate`: a model's loss on a store's evaluation data."""

import json
from typing import Any

import click

from raysft.console import printable


@click.command()
@click.argument("store", type=click.Path(readable=False))
@click.option("--model", help="A Hub name or a folder, such as RUN/model.  [default: the store's]")
@click.option("--device", type=click.Choice(["auto", "gpu", "cpu"]), help="auto takes a GPU where there is one.")
@click.option("--precision", type=click.Choice(["auto", "bf16", "fp32"]), help="auto is bf16 on GPUs that have it.")
@click.option("--micro-batch", type=click.IntRange(1), metavar="PACKS", help="Per forward pass.  [default: 1]")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def command(store: str, as_json: bool, **options: Any) -> None:
    """Print a model's loss and perplexity on the evaluation side of STORE, for each source and for all.

    It is the loss that `raysft train` reports, computed in this process on one device, with no Ray.

    \b
    Examples:
      raysft evaluate store
      raysft evaluate store --model run/model --json
    """
    from raysft.recipe.training import TrainOptions
    from raysft.training.evaluation import evaluate
    from raysft.training.pretrained import quietly

    with quietly():
        found = evaluate(store, TrainOptions(**{key: value for key, value in options.items() if value is not None}))
    if as_json:
        click.echo(json.dumps(found))
        return
    click.echo(f"{'loss':>8} {'perplexity':>12} {'trained tokens':>15}  source")
    for name, one in [*found["sources"].items(), ("(all)", found)]:
        click.echo(f"{one['loss']:>8.4f} {one['perplexity']:>12,.2f} {one['trained_tokens']:>15,}  {printable(name)}")
