"""`raysft convert axolotl` turns an Axolotl config into a recipe."""

import click

from raysft.cli.options import PATH_OR_URL


@click.command("axolotl")
@click.argument("config", type=PATH_OR_URL)
def command(config: str) -> None:
    """Print an Axolotl config as a raysft recipe.

    It lists on stderr where raysft behaves differently, and which keys it left out.

    \b
    Example:
      raysft convert axolotl lora.yml > recipe.yaml
    """
    from raysft.interop.axolotl import from_axolotl

    from_axolotl(config).show()
