"""`raysft prepare` writes a store, and prints its summary."""

from typing import Any

import click

from raysft.cli.options import PATH_OR_URL, cluster_options, sample_options, selection_options, sources_argument
from raysft.console import printable


@click.command("prepare")
@sources_argument
@click.option("--out", type=PATH_OR_URL, help="Write the store to this folder, which may be local or remote.")
@sample_options
@selection_options
@click.option(
    "--overwrite", is_flag=True, default=None, help="Prepare everything again, and reuse nothing in the folder."
)
@cluster_options
def command(recipe: str | None, **options: Any) -> None:
    """Tokenize, mask and pack raw data into a store.

    A store is a folder of training data. It holds packs, which are sequences of one or more samples.

    A SOURCE is a file, a folder, a glob, an object-store URL or a Hub data set. Its WEIGHT sets its share of the mix.
    Run the command again to resume after a failure, or to add new files.

    \b
    Examples:
      raysft prepare chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --out store
      raysft prepare chats/:3 code.parquet:1 --model ./model --out store --eval-fraction 0.01
      raysft prepare HuggingFaceH4/no_robots --take 2000 --near-dedup --model ./model --out store
      raysft prepare --recipe recipe.yaml --layout tree
    """
    from raysft.files import redact
    from raysft.formats.load_recipe import load_recipe
    from raysft.loading.mix_summary import planned_mix_lines
    from raysft.preparing.prepare import prepare_store
    from raysft.store.summary import store_summary

    loaded_recipe = load_recipe(recipe, **options)
    store = prepare_store(loaded_recipe)
    summary = store_summary(store.manifest, planned_mix_lines(store, loaded_recipe.train))
    click.echo(printable(f"store    {redact(store.path)}\n{summary}"))
