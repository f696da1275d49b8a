"""`raysft convert llama-factory` turns a LLaMA-Factory config into a recipe."""

import click

from raysft.cli.options import PATH_OR_URL


@click.command("llama-factory")
@click.argument("config", type=PATH_OR_URL)
def command(config: str) -> None:
    """Print a LLaMA-Factory config as a raysft recipe.

    It lists on stderr where raysft behaves differently, and which keys it left out. It looks up data sets in the
    dataset_info.json of the config's dataset_dir, which by default is data/.

    \b
    Example:
      raysft convert llama-factory llama3_lora_sft.yaml > recipe.yaml
    """
    from raysft.interop.llama_factory import from_llama_factory

    from_llama_factory(config).show()
