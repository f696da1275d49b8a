"""`raysft validate` is a dry run of `prepare`, which prints its findings as text or as JSON."""

import json
from typing import Any

import click

from raysft.cli.options import cluster_options, mix_by_option, sample_options, selection_options, sources_argument
from raysft.errors import RaysftError, UsageError

_TRAIN_KEYS = ("global_batch", "steps", "epochs", "mix_by")


@click.command("validate")
@sources_argument
@sample_options
@selection_options
@click.option("--global-batch", type=int, metavar="PACKS", help="Count steps of this many packs each.  [default: 8]")
@click.option("--steps", type=int, help="Show what a run of this many steps would draw from each source.")
@click.option(
    "--epochs", type=float, help="Show that for a run of this many epochs, unless --steps is given.  [default: 1]"
)
@mix_by_option
@click.option("--json", "as_json", is_flag=True, help="Print the findings as one JSON object.")
@cluster_options
def command(recipe: str | None, as_json: bool, **options: Any) -> None:
    """Check data as `prepare` would, without writing anything.

    It prints each source's format, and each kind of problem with a count and the first lines that have it. With
    --model, it also prints the samples' lengths, what --max-length loses, and how many steps and epochs each source
    gets. It exits with 1 if `prepare` would fail. A small input needs no cluster.

    \b
    Examples:
      raysft validate chats.jsonl
      raysft validate chats/:3 code.parquet:1 --model HuggingFaceTB/SmolLM2-135M-Instruct --max-length 2048
      raysft validate --recipe recipe.yaml --json | jq .problems
    """
    from raysft.formats.load_recipe import load_recipe

    train_options = {key: options.pop(key) for key in _TRAIN_KEYS}
    loaded_recipe = load_recipe(recipe, train=train_options, **options)

    # These load slowly, so a mistake in the recipe is reported before them.
    from raysft.files import redact
    from raysft.inspecting.findings import findings_of
    from raysft.inspecting.findings_text import findings_text
    from raysft.inspecting.terminal import Terminal
    from raysft.preparing.validate import validate

    try:
        account, warnings = validate(loaded_recipe)
        findings = findings_of(account, warnings)
    except RaysftError as error:
        if as_json and not isinstance(error, UsageError):
            click.echo(json.dumps({"ok": False, "failure": redact(str(error))}, indent=2))
        raise
    if as_json:
        click.echo(json.dumps(findings, indent=2))
    else:
        Terminal().write(findings_text(findings))
    if findings["failure"]:
        raise RaysftError(f"`raysft prepare` would fail: {findings['failure'].splitlines()[0]}")
