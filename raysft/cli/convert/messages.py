"""`raysft convert messages` writes data of any format as OpenAI messages."""

from typing import Any

import click

from raysft.cli.options import (
    PATH_OR_URL,
    cluster_options,
    format_option,
    objective_option,
    recipe_option,
    selection_options,
    source_options,
    sources_argument,
)
from raysft.console import counted, say


@click.command("messages")
@sources_argument
@click.option(
    "--to",
    required=True,
    type=PATH_OR_URL,
    help="Write to this .jsonl, .gz, .zst or .parquet file, or with - to stdout.",
)
@click.option(
    "--side",
    type=click.Choice(["train", "eval"]),
    default="train",
    show_default=True,
    help="Write the training data or the evaluation data.",
)
@format_option
@objective_option
@recipe_option
@source_options
@selection_options
@cluster_options
def command(recipe: str | None, to: str, side: Any, **options: Any) -> None:
    """Write data of any format as OpenAI messages.

    It writes the records that `prepare` would tokenize, each with its file and line, and needs no model. A
    conversation tree becomes one row for each branch, where a turn that is not trained has weight 0. With --objective
    preference or binary, a row has a prompt and its scored `completions`.

    \b
    Examples:
      raysft convert messages sharegpt.json alpaca.jsonl --near-dedup --to clean.jsonl
      raysft convert messages --recipe recipe.yaml --to mix.parquet
    """
    from raysft.accounting.funnel import benchmark_lines, funnel_text
    from raysft.formats.load_recipe import load_recipe
    from raysft.interop.convert_messages import convert_to_messages
    from raysft.store.summary import reason_lines

    account, row_count = convert_to_messages(load_recipe(recipe, **options), to, side)
    for source, tally in account.tallies.items():
        say(f"{source}: {funnel_text(tally)}")
    for line in (
        *benchmark_lines(account.curation["benchmarks"]),
        *reason_lines(account.total_tally),
        *account.warnings(),
    ):
        say(line)
    say(f"Wrote {counted(row_count, 'row')}.")
