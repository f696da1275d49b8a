"""`raysft inspect` checks its options, works out whether it was given a source or a store, and picks the view."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from raysft.cli.options import PATH_OR_URL, flag_name, given_options, order_options, sample_options
from raysft.errors import UsageError

if TYPE_CHECKING:
    from raysft.inspecting.lines import LineRange
    from raysft.inspecting.terminal import Detail, Terminal
    from raysft.types import Side

_ORDER_KEYS = ("global_batch", "seed", "weights", "mix_by")


@dataclass(frozen=True)
class _Selection:
    """This is what the user asked to see. At most one of `lines`, `packs`, `worst` and `step` is set."""

    lines: list["LineRange"]
    packs: tuple[int, ...]
    side: "Side"
    worst: int | None
    step: int | None
    run: str | None
    order: dict[str, Any]
    """The options that decide which packs `step` holds, where there is no `run`."""

    def __post_init__(self) -> None:
        kinds = [bool(self.lines), bool(self.packs), self.worst is not None, self.step is not None]
        if kinds.count(True) > 1:
            raise UsageError("give only one of --line, --pack, --worst and --step.")

    @property
    def needs_store(self) -> bool:
        return bool(self.packs) or self.worst is not None or self.step is not None


@click.command("inspect")
@click.argument("target", metavar="SOURCE|STORE", type=PATH_OR_URL, required=False)
@click.option(
    "--line",
    "lines",
    multiple=True,
    metavar="[FILE:]N[-M]",
    help="Show the records on these lines. It can be repeated.",
)
@click.option(
    "--pack",
    "packs",
    multiple=True,
    type=click.IntRange(0),
    metavar="ID",
    help="Show this pack of a store, counted from 0. It can be repeated.",
)
@click.option(
    "--side",
    type=click.Choice(["train", "eval"]),
    help="Take --pack from the training data or the evaluation data.  [default: train]",
)
@click.option(
    "--worst",
    type=click.IntRange(1),
    metavar="N",
    help="Show the N records that `raysft score` found most likely to be wrong.",
)
@click.option(
    "--step", type=click.IntRange(0), metavar="N", help="Show the packs of this training step, counted from 0."
)
@click.option("--run", type=PATH_OR_URL, help="Look up --step in this folder, which `raysft train` wrote.")
@click.option(
    "--global-batch", type=click.IntRange(1), metavar="PACKS", help="Put this many packs in each step.  [default: 8]"
)
@order_options
@click.option("--brief", is_flag=True, help="Show only counts, files and lines, without the text.")
@click.option(
    "--tokens",
    is_flag=True,
    help="List each token with its position, the token that predicts it, its id and its loss weight.",
)
@click.option(
    "--color/--no-color",
    default=None,
    help="Show the trained tokens in colour, or in brackets.  [default: colour on a terminal]",
)
@sample_options
def command(
    target: str | None,
    lines: tuple[str, ...],
    packs: tuple[int, ...],
    side: "Side | None",
    worst: int | None,
    step: int | None,
    run: str | None,
    brief: bool,
    tokens: bool,
    color: bool | None,
    recipe: str | None,
    **options: Any,
) -> None:
    """Show data as the model sees it, with the trained tokens marked.

    By default it shows the first three records of a SOURCE, or the first pack of a STORE. If the recipe filters the
    data, it first shows how many records each filter removes. Without --model, it shows a source's records as they
    were parsed. You can paste FILE:LINE from any message of raysft's. It needs no cluster.

    \b
    Examples:
      raysft inspect chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct
      raysft inspect chats.jsonl:1200 --model ./model --max-length 1024 --tokens
      raysft inspect store --line chats.jsonl:1200
      raysft inspect store --pack 7
      raysft inspect store --worst 20
      raysft inspect store --step 1234 --run run --brief
    """
    order = given_options({key: options.pop(key) for key in _ORDER_KEYS})
    _check_step_options(step, run, order)
    if side and not packs:
        raise UsageError("--side applies only to a pack. Give --pack with it.")
    if not (target or recipe):
        raise UsageError("there is nothing to inspect. Give a SOURCE, a STORE or --recipe.")

    from raysft.formats.load_recipe import load_recipe
    from raysft.inspecting.lines import parse_line_range, split_off_lines
    from raysft.inspecting.store_view import looks_like_store
    from raysft.inspecting.terminal import Terminal

    terminal = Terminal(color, _detail(brief=brief, tokens=tokens))
    line_ranges: list[LineRange] = []
    if target:
        target, line_ranges = split_off_lines(target)
    line_ranges += map(parse_line_range, lines)
    selection = _Selection(
        lines=line_ranges, packs=packs, side=side or "train", worst=worst, step=step, run=run, order=order
    )
    if selection.needs_store and not target:
        target = load_recipe(recipe).out

    if target and looks_like_store(target):
        _inspect_store(terminal, target, selection, recipe, options)
    elif selection.needs_store:
        cause = f"{target} is not one" if target else "the recipe has no `out`"
        raise UsageError(
            f"--pack, --step and --worst need a store, and {cause}. Run `raysft prepare` first, or pick by --line."
        )
    else:
        _inspect_source(terminal, target, selection, recipe, options)


def _check_step_options(step: int | None, run: str | None, order: dict[str, Any]) -> None:
    step_flags = [flag_name(key) for key in order]
    if run:
        step_flags.insert(0, "--run")
    if step_flags and step is None:
        raise UsageError(f"{step_flags[0]} applies only to a training step. Give --step with it.")
    if run and order:
        raise UsageError(f"the run has recorded which packs each step held. Drop {step_flags[1]}, or drop --run.")


def _detail(*, brief: bool, tokens: bool) -> "Detail":
    if brief:
        return "brief"
    if tokens:
        return "tokens"
    return "text"


def _inspect_source(
    terminal: "Terminal", path: str | None, selection: _Selection, recipe_path: str | None, options: dict[str, Any]
) -> None:
    from raysft.formats.load_recipe import load_recipe
    from raysft.inspecting.source_view import show_source, source_for

    recipe = load_recipe(recipe_path, **options)
    if path and source_for(recipe, path) is None:
        # The path takes the place of the recipe's sources, so that flags such as --where apply to it.
        recipe = load_recipe(recipe_path, sources=[{"path": path}], **options)
    show_source(terminal, recipe, path, selection.lines)


def _inspect_store(
    terminal: "Terminal", path: str, selection: _Selection, recipe_path: str | None, options: dict[str, Any]
) -> None:
    from raysft.formats.load_recipe import load_recipe
    from raysft.inspecting import store_view
    from raysft.inspecting.steps import logged_step, planned_step
    from raysft.store.reader import open_store

    # A record's stored samples can be drawn in either layout. Every other option would need new tokens.
    layout = options.pop("layout") if selection.lines else None
    useless_flags = [flag_name(key) for key in given_options(options)]
    if useless_flags:
        raise UsageError(f"{path} is a store, so it is tokenized already. Drop {useless_flags[0]}, or name a source.")

    store = open_store(path)
    if selection.step is not None and selection.run:
        store_view.show_step(terminal, store, logged_step(store, selection.step, selection.run))
    elif selection.step is not None:
        train_options = load_recipe(recipe_path, train=selection.order).train
        store_view.show_step(terminal, store, planned_step(store, selection.step, train_options))
    elif selection.worst:
        store_view.show_worst(terminal, store, selection.worst)
    elif selection.lines:
        store_view.show_lines(terminal, store, selection.lines, layout)
    elif selection.packs:
        store_view.show_packs(terminal, store, selection.packs, selection.side)
    else:
        store_view.show_overview(terminal, store)
