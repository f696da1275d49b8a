"""`raysft convert`. Each subcommand is the `command` of a module here whose name starts with `convert_`."""

from importlib import import_module
from pkgutil import iter_modules

import click

from raysft import cli


@click.group("convert")
def command() -> None:
    """Turn data, settings or checkpoints into another system's form, or from it.

    \b
    Example:
      raysft convert steerlm trees.jsonl.gz --output-prefix data/oasst
    """


for _module in iter_modules(cli.__path__):
    if _module.name.startswith("convert_"):
        command.add_command(import_module(f"raysft.cli.{_module.name}").command)
