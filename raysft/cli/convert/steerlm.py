"""`raysft convert steerlm` writes OpenAssistant trees as the files that NeMo SteerLM trains on."""

import click

from raysft.cli.options import PATH_OR_URL, cluster_options, recipe_option
from raysft.console import printable, say


@click.command("steerlm")
@click.argument("source", metavar="INPUT", type=PATH_OR_URL)
@click.option(
    "--output-prefix",
    required=True,
    type=click.Path(),
    metavar="PREFIX",
    help="Write to PREFIX_train.jsonl and PREFIX_val.jsonl.",
)
@click.option(
    "--mask-role",
    type=click.Choice(["User", "Assistant"], case_sensitive=False),
    metavar="[User|Assistant]",
    help="Do not train on the turns of this role.  [default: User]",
)
@click.option(
    "--type",
    "direction",
    type=click.Choice(["TEXT_TO_VALUE", "VALUE_TO_TEXT"], case_sensitive=False),
    metavar="[TEXT_TO_VALUE|VALUE_TO_TEXT]",
    help="Predict the labels from the text, or the text from the labels.  [default: TEXT_TO_VALUE]",
)
@click.option(
    "--split-ratio",
    type=click.FloatRange(0, 1),
    default=0.95,
    show_default=True,
    help="Put this share of the trees in the training file.",
)
@click.option("--seed", type=int, default=10, show_default=True, help="Seed the order of the trees.")
@click.option("--labels", help="Put these attributes, joined by commas, in each label.  [default: NeMo's twelve]")
@click.option("--scale", type=int, help="Score each attribute from 0 up to this.  [default: 4]")
@recipe_option
@cluster_options
def command(
    source: str,
    output_prefix: str,
    mask_role: str | None,
    direction: str | None,
    split_ratio: float,
    seed: int,
    labels: str | None,
    scale: int | None,
    recipe: str | None,
    address: str | None,
) -> None:
    """Write OpenAssistant trees as NeMo SteerLM's data files.

    Each path from a root to a leaf becomes a record. A tree goes wholly to the training file or to the validation
    file. Records that cannot be converted are listed in PREFIX_rejects.jsonl.

    \b
    Examples:
      raysft convert steerlm trees.jsonl --output-prefix data/oasst
      raysft convert steerlm trees.jsonl --output-prefix data/sft --type VALUE_TO_TEXT --split-ratio 0.9
    """
    from raysft.formats.load_recipe import load_recipe

    attributes = None
    if labels is not None:
        attributes = [name.strip() for name in labels.split(",") if name.strip()]
    options = {"mask_role": mask_role, "type": direction, "labels": attributes, "scale": scale}
    loaded_recipe = load_recipe(recipe, sources=[{"path": source}], steerlm=options, address=address)
    if not 0 <= split_ratio <= 1:  # click's FloatRange lets nan through
        raise click.BadParameter("it is not a number from 0 to 1.", param_hint="--split-ratio")

    from raysft.interop.convert_steerlm import convert_to_steerlm, output_name

    conversion = convert_to_steerlm(loaded_recipe, output_prefix, split_ratio, seed)
    click.echo(f"{conversion.trees:,} trees")
    for file, record_count in conversion.lines.items():
        click.echo(printable(f"{file}: {record_count:,} records"))
    click.echo(printable(f"languages: {', '.join(sorted(conversion.languages)) or 'none'}"))
    if conversion.refusals:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in conversion.refusals.most_common())
        say(f"Rejected: {reasons}. See {output_name(output_prefix, 'rejects')}.")
