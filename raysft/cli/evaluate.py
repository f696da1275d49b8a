"""`raysft evaluate` prints a model's loss on a store's evaluation data."""

import json
from typing import Any, NamedTuple

import click

from raysft.cli.options import device_option, loss_options, precision_option, store_argument
from raysft.console import printable


class _Column(NamedTuple):
    key: str
    width: int
    format: str


_COLUMNS = (
    _Column("loss", 8, ".4f"),
    _Column("perplexity", 12, ",.2f"),
    _Column("trained_tokens", 15, ","),
    _Column("accuracy", 9, ".1%"),
    _Column("margin", 9, ".4f"),
    _Column("groups", 9, ","),
)


@click.command("evaluate")
@store_argument
@click.option(
    "--model", help="Evaluate this model, a Hub name or a folder such as RUN/model.  [default: the store's model]"
)
@device_option
@precision_option
@click.option(
    "--micro-batch",
    type=click.IntRange(1),
    metavar="PACKS",
    help="Put this many packs in each forward pass.  [default: 1]",
)
@loss_options
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def command(store: str, as_json: bool, **options: Any) -> None:
    """Print a model's loss on a store's evaluation data.

    It prints the loss and the perplexity for each source and for all together. For preference or binary data it
    prints the loss, the accuracy and the margin. This is the same loss that `raysft train` reports, but it is computed
    on one device and without Ray. By default it uses the loss and the reference that the model was trained with.

    \b
    Examples:
      raysft evaluate store
      raysft evaluate store --model run/model --json
    """
    from raysft.formats.load_recipe import load_recipe
    from raysft.modeling.weights.pretrained import quietly
    from raysft.training.evaluation import evaluate

    with quietly():
        metrics = evaluate(store, load_recipe(train=options).train)
    if as_json:
        click.echo(json.dumps(metrics))
    else:
        _print_table(metrics)


def _print_table(metrics: dict[str, Any]) -> None:
    columns = [column for column in _COLUMNS if column.key in metrics]
    headings = [column.key.replace("_", " ").rjust(column.width) for column in columns]
    click.echo(f"{' '.join(headings)}  source")
    for source, figures in [*metrics["sources"].items(), ("(all)", metrics)]:
        cells = [format(figures[column.key], column.format).rjust(column.width) for column in columns]
        click.echo(f"{' '.join(cells)}  {printable(source)}")
