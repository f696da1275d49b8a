"""The options that several commands share.

Each is named after its recipe key, and is None when it is not given, so that the recipe's value or default applies.
That is why the defaults are written into the help by hand.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

import click

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH_OR_URL = click.Path(readable=False)
"""The shell completes this as a path, and click does not check it, since it may be remote."""

_FLAG_OF_KEY = {"weights": "--weight", "add_tokens": "--add-token"}


def flag_name(key: str) -> str:
    """Return the flag that sets a recipe key."""
    return _FLAG_OF_KEY.get(key, "--" + key.replace("_", "-"))


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that the user gave."""
    return {key: value for key, value in options.items() if value is not None}


def _together(*options: Decorator) -> Decorator:
    """Return one decorator that adds these options, in this order."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def _set_verbose(context: click.Context, parameter: click.Parameter, is_given: bool) -> None:
    if is_given:
        os.environ["RAYSFT_VERBOSE"] = "1"


def _list_or_none(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    return list(values) or None


def _parse_take(context: click.Context, parameter: click.Parameter, text: str | None) -> int | float | None:
    if text is None:
        return None
    try:
        return int(text) if text.isdigit() else float(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither a count such as 2000 nor a share such as 0.1.") from None


def _parse_weights(
    context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> dict[str, float] | None:
    weights = {}
    for text in texts:
        source, _, weight = text.rpartition(":")
        try:
            weights[source] = float(weight)
        except ValueError:
            raise click.BadParameter(f"{text!r} is not SOURCE:WEIGHT, as in chats.jsonl:0.3.") from None
    return weights or None


store_argument = click.argument("store", type=PATH_OR_URL)

sources_argument = click.argument(
    "sources", nargs=-1, type=PATH_OR_URL, metavar="SOURCE[:WEIGHT]...", callback=_list_or_none
)

recipe_option = click.option(
    "--recipe", type=click.Path(), help="Read the settings from this YAML file. Flags override them."
)

cluster_options = _together(
    click.option("--address", help="Join this Ray cluster, or start one with `local`.  [default: RAY_ADDRESS]"),
    click.option(
        "--verbose",
        is_flag=True,
        expose_value=False,
        callback=_set_verbose,
        help="Show Ray's own logs, and the traceback of an error.",
    ),
)

# From files to samples

source_options = _together(
    click.option("--config", help="Read this config of each source that is a Hub data set."),
    click.option("--split", help="Read this split of each source that is a Hub data set.  [default: train]"),
    click.option(
        "--where", metavar="EXPRESSION", help="Keep only the rows for which this is true, as in 'score >= 4'."
    ),
    click.option("--group-by", metavar="KEY", help="Join the rows that share this key into one record, in file order."),
    click.option(
        "--transform",
        metavar="FILE.py:NAME",
        help="Pass each row to this function, which returns a row, a list of rows, or None to drop it.",
    ),
    click.option(
        "--allow",
        multiple=True,
        metavar="REASON",
        callback=_list_or_none,
        help="Train on records with this problem, which by default are left out or stop the run. It can be repeated.",
    ),
    click.option("--system", help="Add this system prompt to each chat that has none."),
    click.option(
        "--image-root", metavar="FOLDER", help="Look for images in this folder.  [default: the data file's folder]"
    ),
)

format_option = click.option("--format", help="Read the rows in this format.  [default: detected for each file]")

objective_option = click.option(
    "--objective",
    type=click.Choice(["sft", "preference", "binary"]),
    help="Prepare the data for supervised fine-tuning, for ranked answers as in DPO, or for good and bad answers as "
    "in KTO.  [default: sft]",
)

sample_options = _together(
    recipe_option,
    source_options,
    click.option("--model", help="Use the tokenizer and chat template of this model, a Hub name or a local folder."),
    format_option,
    click.option("--preset", help="Start from the settings of another system, open-llama or verdict-zh."),
    click.option(
        "--chat-template",
        type=click.Path(),
        help="Use this chat template: a Jinja file, another model, or a built-in one such as chatml.",
    ),
    click.option(
        "--add-token",
        "add_tokens",
        multiple=True,
        callback=_list_or_none,
        help="Add this special token to the tokenizer. It can be repeated.",
    ),
    click.option("--max-length", type=int, help="Limit each sample to this many tokens.  [default: 4096]"),
    click.option(
        "--pack-length",
        type=int,
        help="Pack samples into sequences of up to this many tokens.  [default: --max-length]",
    ),
    objective_option,
    click.option(
        "--overflow",
        type=click.Choice(["turns", "truncate", "drop", "segment"]),
        help="Choose whether a sample over --max-length is split between turns, truncated, dropped, or cut into "
        "pieces.  [default: turns]",
    ),
    click.option(
        "--train-on",
        type=click.Choice(["assistant", "last", "all"]),
        help="Train on every assistant turn, on the last one only, or on all tokens.  [default: assistant]",
    ),
    click.option(
        "--special-tokens",
        type=click.Choice(["text", "reject", "allow"]),
        help="Choose whether a special token that is typed inside a message stays plain text, rejects the record, or "
        "becomes the token.  [default: text]",
    ),
    click.option(
        "--layout",
        type=click.Choice(["flat", "tree"]),
        help="Store each sample in full, or merge samples into trees that compute a shared prefix once.  "
        "[default: flat for sft, else tree]",
    ),
)

selection_options = _together(
    click.option(
        "--eval",
        multiple=True,
        type=click.Path(),
        callback=_list_or_none,
        help="Use this source as evaluation data. It can be repeated.",
    ),
    click.option(
        "--eval-fraction", type=float, help="Hold out this share of the prompts for evaluation.  [default: 0]"
    ),
    # These two flags set one key, to True or to "near".
    click.option("--dedup", flag_value=True, type=click.UNPROCESSED, default=None, help="Remove exact duplicates."),
    click.option(
        "--near-dedup",
        "dedup",
        flag_value="near",
        type=click.UNPROCESSED,
        default=None,
        help="Remove exact duplicates and near-duplicates.",
    ),
    click.option(
        "--decontaminate",
        multiple=True,
        type=click.Path(),
        callback=_list_or_none,
        help="Remove the records that contain a question of this benchmark. It can be repeated.",
    ),
    click.option(
        "--take", metavar="N|SHARE", callback=_parse_take, help="Keep this many records of each source, or this share."
    ),
    click.option(
        "--max-rejects", type=float, help="Fail if more than this share of the records is malformed.  [default: 0.05]"
    ),
    click.option(
        "--max-lost",
        type=float,
        help="Fail if a source loses more than this share of its records or trainable tokens.  [default: 0.5]",
    ),
    click.option("--seed", type=int, help="Seed the evaluation split and the order of packs.  [default: 0]"),
)

# From a store to steps

mix_by_option = click.option(
    "--mix-by",
    type=click.Choice(["packs", "tokens"]),
    help="Read the sources' weights as shares of the packs, or of the trained tokens.  [default: packs]",
)

order_options = _together(
    click.option("--seed", type=click.IntRange(0), help="Seed the order of packs.  [default: the store's seed]"),
    click.option(
        "--weight",
        "weights",
        multiple=True,
        metavar="SOURCE:WEIGHT",
        callback=_parse_weights,
        help="Give a source this weight in the mix, in place of the store's. A weight of 0 leaves it out.",
    ),
    mix_by_option,
)

# Running a model

device_option = click.option(
    "--device",
    type=click.Choice(["auto", "gpu", "cpu"]),
    help="Run the model on this kind of device.  [default: auto, which prefers GPUs]",
)

precision_option = click.option(
    "--precision",
    type=click.Choice(["auto", "bf16", "fp32"]),
    help="Compute in this precision.  [default: auto, which is bf16 on GPUs that support it]",
)

loss_options = _together(
    click.option(
        "--loss",
        type=click.Choice(["sft", "dpo", "dpo_norm", "ipo", "simpo", "reward", "kto", "distill"]),
        help="Use this loss.  [default: sft, dpo or kto, whichever fits the store's objective]",
    ),
    click.option(
        "--beta", type=float, help="Scale the log-probabilities in a preference loss by this.  [default: 0.1]"
    ),
    click.option("--reference", metavar="MODEL", help="Use this model as the reference of a preference loss."),
    click.option("--teacher", metavar="MODEL", help="Distil from this model, which implies --loss distill."),
    click.option(
        "--top-k", type=int, help="Keep this many of the teacher's likeliest tokens at each position.  [default: 32]"
    ),
    click.option("--sft-weight", type=float, help="Add an SFT loss of this weight on the best answers.  [default: 0]"),
)
