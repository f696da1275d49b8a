"""`raysft train` fine-tunes a model on a store."""

import gc
from typing import Any

import click

from raysft.cli.options import (
    PATH_OR_URL,
    cluster_options,
    device_option,
    loss_options,
    order_options,
    precision_option,
    recipe_option,
)


@click.command("train")
@click.argument("store", type=PATH_OR_URL, required=False)
@recipe_option
@click.option(
    "--out", type=PATH_OR_URL, help="Write the checkpoints, the metrics and the model to this folder, local or remote."
)
@click.option("--model", help="Start from this model, a Hub name or a folder.  [default: the store's model]")
@click.option(
    "--workers",
    metavar="N|MIN:MAX",
    help="Train with this many processes. With a range, the number follows the cluster.  [default: one for each GPU]",
)
@device_option
@click.option("--steps", type=int, help="Train for this many optimizer steps in all.")
@click.option("--epochs", type=float, help="Train for this many epochs, unless --steps is given.  [default: 1]")
@click.option(
    "--global-batch",
    type=int,
    metavar="PACKS",
    help="Put this many packs in each step, over all workers.  [default: 8, rounded up to suit the workers]",
)
@click.option(
    "--micro-batch", type=int, metavar="PACKS", help="Put this many packs in each forward pass.  [default: 1]"
)
@click.option(
    "--uneven",
    is_flag=True,
    default=None,
    help="Allow a global batch that the number of workers does not divide, and pad it.",
)
@order_options
@loss_options
@click.option(
    "--learning-rate", type=float, help="Set the peak learning rate.  [default: 2e-5 for sft, or 2e-4 with LoRA]"
)
@click.option("--lora-rank", type=int, help="Train a LoRA adapter of this rank, and not the whole model.")
@click.option(
    "--strategy",
    type=click.Choice(["ddp", "fsdp"]),
    help="Copy the model to each worker (ddp), or shard it over the workers (fsdp).  [default: ddp]",
)
@click.option("--context-parallel", type=int, metavar="N", help="Split each pack over this many workers.  [default: 1]")
@click.option(
    "--vision",
    type=click.Choice(["none", "projector", "all"]),
    help="Choose how much of the vision model is trained on data with images.  [default: projector]",
)
@precision_option
@click.option(
    "--attention",
    help="Compute attention with varlen, flex_attention, flash_attention_2, sdpa or eager, or turn packing off with "
    "padded.  [default: auto, which picks the fastest]",
)
@click.option(
    "--compile",
    type=click.Choice(["auto", "true", "false"]),
    help="Compile the model with torch.compile.  [default: auto, which compiles on GPUs]",
)
@click.option(
    "--gradient-checkpointing",
    is_flag=True,
    default=None,
    help="Recompute activations in the backward pass, which saves memory and costs time.",
)
@click.option("--log-every", type=int, metavar="STEPS", help="Print a line of metrics this often.  [default: 10]")
@click.option(
    "--report-to",
    multiple=True,
    type=click.Choice(["wandb", "mlflow"]),
    help="Send the metrics to this tracker too. It can be repeated.",
)
@click.option("--eval-every", type=int, metavar="STEPS", help="Evaluate this often, or with 0 never.  [default: 500]")
@click.option(
    "--checkpoint-every",
    type=int,
    metavar="STEPS",
    help="Write a checkpoint this often, or with 0 only when the run is interrupted.  [default: 500]",
)
@click.option(
    "--allow-changes",
    is_flag=True,
    default=None,
    help="Resume even if the store, the seed, the mix or the batch size has changed.",
)
@cluster_options
def command(store: str | None, recipe: str | None, report_to: tuple[str, ...], **options: Any) -> None:
    """Fine-tune a transformers model on a store.

    It trains with Ray Train, and prints the folder of the trained model. Run it again to resume from the newest
    checkpoint, on any number of workers. Without a STORE, it uses the recipe's store, and prepares that first if it
    has to. The recipe's `train:` block has more options. At the end it names the steps and records that spiked.

    \b
    Examples:
      raysft train store --out run
      raysft train store --out run --workers 8 --global-batch 64 --epochs 2 --strategy fsdp
      raysft train store --out run --workers 2:8
      raysft train store --out run --lora-rank 16 --weight code.jsonl:3
      raysft train --recipe recipe.yaml
    """
    gc.disable()  # collecting among the objects of torch's and transformers' imports would cost half a second
    try:
        from raysft.files import redact
        from raysft.training.driver.launch import train
    finally:
        gc.freeze()
        gc.enable()

    model_folder = train(store, recipe, report_to=list(report_to) or None, **options)
    click.echo(redact(model_folder))
