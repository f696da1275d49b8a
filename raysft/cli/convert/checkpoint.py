"""`raysft convert checkpoint` writes a run's checkpoint as a model."""

import click

from raysft.cli.options import PATH_OR_URL
from raysft.console import counted, printable, say


@click.command("checkpoint")
@click.argument("run", type=PATH_OR_URL)
@click.option(
    "--step",
    type=click.IntRange(1),
    help="Convert the checkpoint that was written after this many steps.  [default: the newest undamaged one]",
)
@click.option("--to", type=PATH_OR_URL, required=True, help="Write the model to this new folder, local or remote.")
@click.option("--store", type=PATH_OR_URL, help="Take the tokenizer from this store.  [default: the run's store]")
def command(run: str, step: int | None, to: str, store: str | None) -> None:
    """Write a checkpoint as a model that transformers can load.

    RUN is the folder that `raysft train --out` wrote. A LoRA adapter is merged into the weights. The command prints
    the model's folder.

    \b
    Example:
      raysft convert checkpoint run --step 500 --to model-500
    """
    from raysft.files import redact
    from raysft.modeling.weights.pretrained import quietly
    from raysft.training.saving.converting import convert_checkpoint

    with quietly():
        steps_done = convert_checkpoint(run, step, to, store)
    say(f"Wrote the model after {counted(steps_done, 'step')}.")
    click.echo(printable(redact(to)))
