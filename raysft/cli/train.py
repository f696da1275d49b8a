"""`raysft train`: fine-tune a model on a store."""

import gc
from typing import Any

import click

from raysft.cli.batches import order_options
from raysft.cli.options import cluster_options, loss_options, recipe_option


@click.command()
@click.argument("store", type=click.Path(readable=False), required=False)
@recipe_option
@click.option("--out", type=click.Path(readable=False), help="The run's folder, local or remote.")
@click.option("--model", help="The model to start from.  [default: the store's]")
@click.option("--workers", metavar="N|MIN:MAX", help="The number of processes, or a range.  [default: one per GPU]")
@click.option("--device", type=click.Choice(["auto", "gpu", "cpu"]), help="auto takes GPUs where there are any.")
@click.option("--steps", type=int, help="The optimizer steps of the whole run.")
@click.option("--epochs", type=float, help="The length of the run, if --steps is not given.  [default: 1]")
@click.option("--global-batch", type=int, metavar="PACKS", help="Per step, over all workers.  [default: 8 or more]")
@click.option("--micro-batch", type=int, metavar="PACKS", help="Per forward pass.  [default: 1]")
@click.option("--uneven", is_flag=True, default=None, help="Pad a global batch that the workers do not divide.")
@order_options
@loss_options
@click.option("--learning-rate", type=float, help="The peak rate.  [default: 2e-5 for sft, with LoRA 2e-4]")
@click.option("--lora-rank", type=int, help="Train a LoRA adapter of this rank, not the whole model.")
@click.option("--strategy", type=click.Choice(["ddp", "fsdp"]), help="fsdp shards the model.  [default: ddp]")
@click.option("--context-parallel", type=int, metavar="N", help="The workers that share each pack.  [default: 1]")
@click.option("--vision", type=click.Choice(["none", "projector", "all"]), help="What else learns from images.")
@click.option("--precision", type=click.Choice(["auto", "bf16", "fp32"]), help="auto is bf16 on GPUs that have it.")
@click.option("--attention", help="auto, varlen, flex_attention, flash_attention_2, sdpa, eager or padded.")
@click.option("--compile", type=click.Choice(["auto", "true", "false"]), help="torch.compile. auto does so on GPUs.")
@click.option("--gradient-checkpointing", is_flag=True, default=None, help="Save memory, at the cost of time.")
@click.option("--log-every", type=int, metavar="STEPS", help="Between lines on the terminal.  [default: 10]")
@click.option("--report-to", multiple=True, type=click.Choice(["wandb", "mlflow"]), help="A tracker to report to.")
@click.option("--eval-every", type=int, metavar="STEPS", help="0 for no evaluation at all.  [default: 500]")
@click.option("--checkpoint-every", type=int, metavar="STEPS", help="0 writes one only to stop.  [default: 500]")
@click.option("--allow-changes", is_flag=True, default=None, help="Resume with another store, seed, mix or batch.")
@cluster_options
def command(store: str | None, recipe: str | None, report_to: tuple[str, ...], **options: Any) -> None:
    """Fine-tune a transformers model on a store, with Ray Train, and print the folder of the result.

    Run it again to go on from the newest checkpoint, on any number of workers. With no STORE, the recipe's store is
    prepared first where that is needed. The recipe's `train:` block has more options.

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

    click.echo(redact(train(store, recipe, report_to=list(report_to) or None, **options)))
