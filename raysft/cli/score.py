"""`raysft score` runs a model over a store, and lists the records that it finds worst."""

from typing import Any

import click

from raysft.cli.options import PATH_OR_URL, cluster_options, device_option, precision_option, store_argument
from raysft.console import printable

_RECORDS_LISTED = 10


@click.command("score")
@store_argument
@click.option("--model", help="Score with this model, a Hub name or a folder.  [default: the store's model]")
@click.option(
    "--top-k",
    type=click.IntRange(0),
    default=0,
    metavar="K",
    help="Also keep the model's K likeliest tokens at each trained position, for distillation.",
)
@click.option(
    "--ifd",
    is_flag=True,
    help="Also compute each record's instruction-following difficulty: its loss with its prompt, divided by its loss "
    "without.",
)
@click.option(
    "--to",
    type=PATH_OR_URL,
    metavar="FILE",
    help="Write each record's scores to this .parquet, .jsonl, .jsonl.gz or .jsonl.zst file.",
)
@click.option(
    "--workers", type=click.IntRange(1), help="Run this many copies of the model.  [default: as many as the GPUs allow]"
)
@click.option(
    "--model-gpus", type=click.IntRange(1), metavar="N", help="Spread each copy of a large model over this many GPUs."
)
@device_option
@precision_option
@click.option(
    "--micro-batch",
    type=click.IntRange(1),
    metavar="PACKS",
    help="Put this many packs in each forward pass.  [default: 1]",
)
@click.option(
    "--keep-in", type=PATH_OR_URL, metavar="FOLDER", help="Keep the scores in this folder if the store is read-only."
)
@cluster_options
def command(
    store: str,
    top_k: int,
    ifd: bool,
    to: str | None,
    model_gpus: int | None,
    keep_in: str | None,
    address: str | None,
    **options: Any,
) -> None:
    """Score a store with a model, and list the worst records.

    It runs the model over the store once, and saves the log-probability of each trained token in the store's folder.
    `raysft train` reuses these scores when the model is its teacher or its reference. Run it again to resume, or
    after the mix has changed: it computes only the shards that have no scores yet.

    \b
    Examples:
      raysft score store --ifd --to losses.parquet
      raysft score store --model Qwen/Qwen3-32B --top-k 32
    """
    from raysft import files
    from raysft.formats.load_recipe import load_recipe
    from raysft.modeling.weights.pretrained import quietly
    from raysft.scoring.score import Pool, score
    from raysft.scoring.user_table import check_table_file, write_table
    from raysft.store.reader import open_store
    from raysft.store.scores import Wanted, worst_rows

    if keep_in:
        keep_in = files.locate(keep_in)
    opened_store = open_store(store)
    if to:
        check_table_file(to, opened_store)
    with quietly():
        train_options = load_recipe(train=options).train
        records = score(opened_store, train_options, Wanted(top_k=top_k, ifd=ifd), Pool(address, model_gpus, keep_in))
    if to:
        write_table(to, opened_store, records)
    _print_table(worst_rows(records, _RECORDS_LISTED), ["loss", "ifd"] if ifd else ["loss"])


def _print_table(rows: list[dict[str, Any]], columns: list[str]) -> None:
    headings = "".join(f"{column:>8}" for column in columns)
    click.echo(f"{headings}{'tokens':>9}  record")
    for row in rows:
        figures = "".join(f"{row[column]:>8.3f}" for column in columns)
        click.echo(f"{figures}{row['trained_tokens']:>9,}  {printable(row['source'])}:{row['line']}")
