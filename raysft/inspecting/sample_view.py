"""Print tokenized samples as trees, as groups or as a table of tokens. The source and store views call this."""

from collections.abc import Sequence

from rich.text import Text

from raysft.accounting.secrets import MASK
from raysft.console import counted
from raysft.inspecting.groups import ShownAnswer, shown_groups
from raysft.inspecting.gutters import tree_gutters
from raysft.inspecting.lines import file_lines_text
from raysft.inspecting.masks import ShownText, ShownTree, shown_trees
from raysft.inspecting.terminal import FRAME_STYLE, Terminal, escape_marks
from raysft.inspecting.vocabulary import Vocabulary
from raysft.packing.packs import flat_pack, packs_of
from raysft.packing.trees import grow_trees
from raysft.samples.columns import SampleColumns
from raysft.types import Pack, Sample


def show_samples(
    terminal: Terminal, samples: Sequence[Sample], vocabulary: Vocabulary, *, tree_capacity: int | None
) -> None:
    """Show one record's samples. With a `tree_capacity`, they are merged into trees of at most that many tokens."""
    if _try_to_show_groups(terminal, samples, vocabulary):
        return
    if tree_capacity is None:
        noun = "sample"
        packs = [flat_pack([sample]) for sample in samples]
    else:
        noun = "part"
        columns = SampleColumns.of(samples)
        packs = packs_of(samples, columns, grow_trees(columns, tree_capacity, merge_records=False))
    for number, pack in enumerate(packs, 1):
        label = f"{noun} {number} of {len(packs)}" if len(packs) > 1 else None
        for tree in shown_trees(pack, vocabulary):
            _show_tree(terminal, tree, vocabulary, label)


def show_pack(terminal: Terminal, pack: Pack, vocabulary: Vocabulary, *, has_groups: bool) -> None:
    if has_groups and _try_to_show_groups(terminal, list(pack.samples()), vocabulary):
        return
    for tree in shown_trees(pack, vocabulary):
        first_token = tree.blocks[0].tokens[0]
        _show_tree(terminal, tree, vocabulary, label=f"from index {first_token.index_in_pack:,}")


def _show_tree(terminal: Terminal, tree: ShownTree, vocabulary: Vocabulary, label: str | None) -> None:
    file_lines = {(member.source, member.line) for member in tree.members}
    terminal.heading(f"{file_lines_text(file_lines)}  {_tree_summary(tree, label)}")
    if terminal.detail == "tokens":
        _show_token_table(terminal, tree, vocabulary)
    elif terminal.detail == "text":
        gutters = tree_gutters(block.nesting for block in tree.blocks)
        for block, gutter in zip(tree.blocks, gutters, strict=True):
            # A block that holds only a part of a character has no text, and its fork must still be drawn.
            terminal.text(block.texts or [ShownText(" ")], gutter)
            if block.ending_members and len(file_lines) > 1:
                ended = file_lines_text((member.source, member.line) for member in block.ending_members)
                terminal.line(f"{gutter.closing_line}end of {ended}", FRAME_STYLE)


def _tree_summary(tree: ShownTree, label: str | None) -> str:
    members = tree.members
    facts = [label] if label else []
    if len(members) > 1:
        facts.append(f"a tree of {len(members):,} samples")
    facts += [counted(len(tree.tokens), "token"), f"{tree.trained_tokens:,} trained"]
    if len(members) == 1 and members[0].fields:
        facts += [f"{name} {number:g}" for name, number in members[0].fields.items()]
    return ", ".join(facts)


def _show_token_table(terminal: Terminal, tree: ShownTree, vocabulary: Vocabulary) -> None:
    terminal.line(f"{'index':>7} {'position':>8} {'from':>7} {'id':>7} {'weight':>6}  token", FRAME_STYLE)
    for token in tree.tokens:
        if token.is_secret:
            token_id = MASK
            spelling = MASK
        else:
            token_id = str(token.id)
            spelling = escape_marks(vocabulary(token.id).data.decode(errors="backslashreplace")).replace("\n", "↵")
        quoted = f"⟪{spelling}⟫" if token.special else f'"{spelling}"'
        parent = "-" if token.parent < 0 else token.parent
        terminal.line(
            f"{token.index_in_pack:>7} {token.position:>8} {parent:>7} {token_id:>7} {token.weight:>6g}  {quoted}",
            "green" if token.weight else "",
        )


def _try_to_show_groups(terminal: Terminal, samples: Sequence[Sample], vocabulary: Vocabulary) -> bool:
    """Show each group's context with its answers side by side below it, and return whether there was any group."""
    if terminal.detail == "tokens":  # the table of tokens shows samples as they are stored
        return False
    groups = shown_groups(samples, vocabulary)
    for group in groups:
        terminal.heading(f"{group.file_line}  {group.title}")
        if terminal.detail == "brief":
            terminal.line("; ".join(answer.title for answer in group.answers))
        else:
            terminal.text(group.context)
            terminal.columns([_answer_lines(terminal, answer) for answer in group.answers])
    return bool(groups)


def _answer_lines(terminal: Terminal, answer: ShownAnswer) -> list[Text]:
    lines = [Text(f"── {answer.title}", "bold")]
    for number, texts in enumerate(answer.samples, 1):
        if len(answer.samples) > 1:
            lines.append(Text(f"── sample {number} of {len(answer.samples)}", FRAME_STYLE))
        lines += terminal.styled_lines(texts)
    return lines
