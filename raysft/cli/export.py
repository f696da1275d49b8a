"""`raysft export`."""

import sys

import click

from raysft.console import say


@click.command("export")
@click.argument("store", type=click.Path(readable=False))
@click.option("--to", required=True, type=click.Path(readable=False), help="The JSONL file to write, or - for stdout.")
@click.option("--side", type=click.Choice(["train", "eval", "all"]), default="train", show_default=True)
def command(store: str, to: str, side: str) -> None:
    """Write a store's samples as JSON lines.

    Each line has input_ids, labels (unshifted, -100 where nothing is trained), source and line. It also has weights,
    if they are not all 1.

    \b
    Examples:
      raysft export store --to train.jsonl
      raysft export store --side eval --to - | head -n 1
    """
    from contextlib import nullcontext

    from raysft import files
    from raysft.store.export import export_lines
    from raysft.store.reader import open_store
    from raysft.types import Side

    opened = open_store(store)
    sides: list[Side] = [one for one in ("train", "eval") if side in (one, "all")]
    with nullcontext(sys.stdout.buffer) if to == "-" else files.open_write(files.locate(to)) as file:
        for line in export_lines(opened, sides):
            file.write(line)
    counts = opened.counts["sides"]
    held_out = counts["eval"]["samples"] if side == "train" else 0
    more = f" The {held_out:,} evaluation samples need --side eval." if held_out else ""
    say(f"Wrote {sum(counts[one]['samples'] for one in sides):,} samples.{more}")
