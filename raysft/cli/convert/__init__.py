"""`raysft convert` is a group. Its subcommands are the `command` of each module in this package."""

from importlib import import_module
from pkgutil import iter_modules

import click


@click.group("convert")
def command() -> None:
    """Convert data, configs or checkpoints to or from other tools.

    \b
    Examples:
      raysft convert messages sharegpt.json --to chats.jsonl
      raysft convert axolotl lora.yml > recipe.yaml
      raysft convert steerlm trees.jsonl.gz --output-prefix data/oasst
    """


for _module in iter_modules(__path__):
    command.add_command(import_module(f"{__name__}.{_module.name}").command)
