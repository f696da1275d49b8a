"""`raysft validate`."""

import json
from typing import Any

import click

from raysft.cli.options import cluster_options, sample_options, selection_options, sources_argument
from raysft.errors import RaysftError, UsageError


@click.command("validate")
@sources_argument
@sample_options
@selection_options
@click.option("--global-batch", type=int, metavar="PACKS", help="For counting steps.  [default: 8]")
@click.option("--steps", type=int, help="The run's length, for counting each source's epochs.")
@click.option("--epochs", type=float, help="The run's length, if --steps is not given.  [default: 1]")
@click.option("--mix-by", type=click.Choice(["packs", "tokens"]), help="What weights are shares of.  [default: packs]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for scripts.")
@cluster_options
def command(recipe: str | None, as_json: bool, **flags: Any) -> None:
    """Do all that `prepare` does but write, and say what it finds. Exits with 1 if `prepare` would fail.

    It gives the format, and each kind of problem with a count and its first lines. With --model it also gives lengths,
    what --max-length loses, and steps and epochs per source. Small inputs need no cluster.

    \b
    Examples:
      raysft validate chats.jsonl
      raysft validate chats/:3 code.parquet:1 --model HuggingFaceTB/SmolLM2-135M-Instruct --max-length 2048
      raysft validate --recipe recipe.yaml --json | jq .problems
    """
    from raysft.recipe.load import load_recipe

    run = {key: flags.pop(key) for key in ("global_batch", "steps", "epochs", "mix_by")}
    loaded = load_recipe(recipe, train=run, **flags)

    from raysft.files import redact
    from raysft.inspecting.findings import findings
    from raysft.inspecting.findings_text import findings_text
    from raysft.inspecting.terminal import Terminal
    from raysft.preparing.validate import validate

    try:
        found = findings(*validate(loaded))
    except RaysftError as error:
        if as_json and not isinstance(error, UsageError):
            click.echo(json.dumps({"ok": False, "failure": redact(str(error))}, indent=2))
        raise
    if as_json:
        click.echo(json.dumps(found, indent=2))
    else:
        Terminal().write("\n".join(findings_text(found)))
    if found["failure"]:
        raise RaysftError(f"`raysft prepare` would fail: {found['failure'].splitlines()[0]}")
