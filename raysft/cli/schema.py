"""`raysft schema` prints the JSON Schema of a recipe."""

import json

import click


@click.command("schema")
def command() -> None:
    """Print the JSON Schema of a recipe file.

    An editor can use it to complete and check your recipes.

    \b
    Example:
      raysft schema > recipe.schema.json

    \b
    Then begin a recipe with this line:
      # yaml-language-server: $schema=recipe.schema.json
    """
    from raysft.interop.json_schema import recipe_schema

    click.echo(json.dumps(recipe_schema(), indent=2))
