"""`raysft export` writes a store's samples as a folder for another trainer, or as one file of rows."""

from typing import Any, Literal

import click

from raysft.cli.options import PATH_OR_URL, cluster_options, flag_name, given_options, order_options, store_argument
from raysft.console import counted, printable, say
from raysft.errors import UsageError

_Sides = Literal["train", "eval", "all"]
_TRAINERS = ["trl", "megatron", "verl", "axolotl", "llama-factory"]
_ONLY_FOR_A_TRAINER = ("context_parallel", "pack_length", "overwrite", "address")


@click.command("export")
@store_argument
@click.option(
    "--to",
    required=True,
    type=PATH_OR_URL,
    help="Write to this .jsonl, .gz, .zst or .parquet file, or with - to stdout. With --for, this is a folder.",
)
@click.option("--for", "trainer", type=click.Choice(_TRAINERS), help="Write a folder that this trainer can load.")
@click.option(
    "--side",
    type=click.Choice(["train", "eval", "all"]),
    help="Write the training data, the evaluation data, or both.  [default: train; with --for, all]",
)
@click.option("--steps", type=click.IntRange(1), help="Write the samples of this many training steps, in their order.")
@click.option(
    "--global-batch", type=click.IntRange(1), metavar="PACKS", help="Put this many packs in each step.  [default: 8]"
)
@order_options
@click.option(
    "--context-parallel",
    type=click.IntRange(1),
    help="Write for a trainer that splits each sequence over this many workers.",
)
@click.option(
    "--pack-length",
    type=click.IntRange(2),
    help="Give the trainer packs of this many tokens.  [default: the store's pack length]",
)
@click.option("--overwrite", is_flag=True, default=None, help="Replace a different export that is in the folder.")
@cluster_options
def command(store: str, to: str, trainer: str | None, side: _Sides | None, steps: int | None, **options: Any) -> None:
    """Write a store's samples for another trainer, or to one file.

    With --for, it writes a folder with the mixed training data, the evaluation data, the tokenizer with its chat
    template, and a data card. It then prints the lines that give all of them to that trainer. After a failure, run it
    again to resume.

    Without --for, it writes one row for each sample, in the format that the file's extension names. A row has
    input_ids, labels, source and line. The labels are not shifted, and are -100 where nothing is trained. A row also
    has weights if they are not all 1, and group, answer and score in preference or binary data. With --steps, the rows
    are mixed and ordered as in training, and each has its step and pack.

    \b
    Examples:
      raysft export store --for trl --to for-trl
      raysft export s3://bucket/store --for megatron --context-parallel 2 --to s3://bucket/for-megatron
      raysft export store --to train.jsonl
      raysft export store --side eval --to - | head -n 1
      raysft export store --steps 1000 --global-batch 64 --to mix.parquet
    """
    options = given_options(options)
    if trainer:
        _write_folder(store, to, trainer, side or "all", steps, options)
    else:
        _write_file(store, to, side or "train", steps, options)


def _write_folder(
    store_path: str, to: str, trainer: str, side: str, steps: int | None, options: dict[str, Any]
) -> None:
    if side != "all":
        raise UsageError("--for always writes both the training and the evaluation data. Drop --side.")
    if "global_batch" in options and not steps:
        raise UsageError("--global-batch sets the size of a step. Give --steps too.")

    from raysft.interop.exports.run import export_for
    from raysft.interop.exports.summary import export_summary, local_folder
    from raysft.store.reader import open_store

    export = export_for(open_store(store_path), trainer, to, steps=steps, **options)
    job = export.job
    say(f"{export_summary(export)}\nGive {job.trainer.title} these lines:")
    click.echo(printable(job.config(local_folder(export))))


def _write_file(store_path: str, to: str, side: _Sides, steps: int | None, options: dict[str, Any]) -> None:
    _check_file_options(side, steps, options)

    from raysft.inspecting.trained_rows import trained_rows
    from raysft.loading.mix_summary import say_weight_notes
    from raysft.loading.plan import Plan
    from raysft.recipe.training import DEFAULT_GLOBAL_BATCH
    from raysft.store.export import sample_schema, stored_rows
    from raysft.store.output_checks import check_output_file, inputs_of
    from raysft.store.reader import open_store
    from raysft.store.row_files import write_rows

    store = open_store(store_path)
    check_output_file(to, inputs_of(store))
    if steps:
        global_batch = options.pop("global_batch", DEFAULT_GLOBAL_BATCH)
        plan = Plan(store, global_batch, **options)
        say_weight_notes(plan)
        rows = trained_rows(plan, steps)
        extra_columns = {"step": "int64", "pack": "int64"}
    elif side == "all":
        rows = stored_rows(store, ["train", "eval"])
        extra_columns = {"side": "string"}
    else:
        rows = stored_rows(store, [side])
        extra_columns = {}
    row_count = write_rows(to, rows, sample_schema(store, extra_columns))

    message = f"Wrote {counted(row_count, 'sample')}."
    eval_samples = store.counts["sides"]["eval"]["samples"]
    if eval_samples and side == "train" and not steps:
        message += f" To write the {counted(eval_samples, 'evaluation sample')}, give --side eval."
    say(message)


def _check_file_options(side: str, steps: int | None, options: dict[str, Any]) -> None:
    for key in _ONLY_FOR_A_TRAINER:
        if key in options:
            raise UsageError(f"{flag_name(key)} applies only to a trainer's folder. Give --for too, or drop it.")
    if options and not steps:
        raise UsageError("--global-batch, --seed, --weight and --mix-by decide what each step holds. Give --steps too.")
    if steps and side != "train":
        raise UsageError("--steps writes only training data, in the order of training. Drop --side.")
