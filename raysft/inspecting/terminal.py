"""Print to stdout for `inspect`, `validate` and `diff`.

Trained text is coloured on a terminal, and stands in ⟦brackets⟧ in a pipe. The user's text is never printed as it is:
secrets are masked, and whatever could drive the terminal or pass for one of these marks is escaped.
"""

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Literal

from rich.console import Console
from rich.text import Text

from raysft.accounting.secrets import parts_without_secrets, without_secrets
from raysft.console import printable
from raysft.inspecting.gutters import PLAIN_GUTTER, Gutter
from raysft.inspecting.masks import ShownText
from raysft.inspecting.worst import ShadedText

Detail = Literal["brief", "text", "tokens"]
"""Whether a record is shown by its counts alone, with its text, or with a table of its tokens."""

FRAME_STYLE = "dim"
_TRAINED_STYLE = "black on green"
_WEIGHTED_STYLE = "black on yellow"
_STYLE_OF_SHADE = (_TRAINED_STYLE, _WEIGHTED_STYLE, "white on red", "bold white on magenta")

_MARKS = re.compile("[⟦⟧⟪⟫↵┃\u2028\u2029]")
_WIDTH_OF_A_PIPE = 120
_NARROWEST_COLUMN = 38
_LEGEND = (
    ShownText("context"),
    ShownText("trained", weight=1),
    ShownText("with another weight", weight=2),
    ShownText("special", special=True),
)


class Terminal:
    def __init__(self, color: bool | None = None, detail: Detail = "text") -> None:
        if color is None:
            color = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack the marks, or the user's script
        self.detail = detail
        self._color_console = None
        self._screen = None
        """The console again, if text must be wrapped to fit it."""
        if color:
            self._color_console = Console(force_terminal=True, color_system="standard", no_color=False)
            if sys.stdout.isatty():
                self._screen = self._color_console

    def write(self, text: str = "") -> None:
        """Print plain text, which may have several lines."""
        print(printable(without_secrets(text)), flush=True)

    def line(self, text: str, style: str = "") -> None:
        """Print exactly one line, even if a name or a message in it has a newline."""
        self._print(Text(printable(without_secrets(text)).replace("\n", "\\n"), style))

    def heading(self, text: str) -> None:
        self.line(text, "bold")

    def legend(self) -> None:
        if self.detail == "text":
            examples = [self._styled([example]) for example in _LEGEND]
            self._print(Text("  ").join([Text("key:"), *examples]))

    def text(self, texts: Iterable[ShownText], gutter: Gutter = PLAIN_GUTTER) -> None:
        """Print the user's text behind a gutter, with what is trained marked."""
        prefix = gutter.first_line
        for line in self.styled_lines(texts):
            parts = [line]
            if self._screen:
                parts = list(line.wrap(self._screen, max(20, self._screen.width - len(gutter.other_lines))))
            for part in parts:
                self._print(Text.assemble((prefix, FRAME_STYLE), part))
                prefix = gutter.other_lines

    def excerpt(self, texts: Iterable[ShownText], prefix: str) -> None:
        """Print a little of the user's text on one line, with what is trained marked."""
        pieces = [piece for line in _safe_lines(list(texts)) for piece in line]
        self._print(Text.assemble((prefix, FRAME_STYLE), self._styled(pieces)))

    def shaded_text(self, texts: Iterable[ShadedText]) -> None:
        """Print text whose trained tokens are shaded by their loss. In a pipe, a high loss is written out instead."""
        line = Text.assemble((PLAIN_GUTTER.first_line, FRAME_STYLE))
        for shaded in texts:
            style = "" if shaded.loss is None else _STYLE_OF_SHADE[shaded.shade]
            first_part, *later_parts = escape_marks(shaded.text).split("\n")
            if shaded.shade and self._color_console is None:
                first_part = f"⟦{shaded.loss:.0f}: {first_part}⟧"
            line.append(first_part, style)
            for part in later_parts:
                self._print(line.append("↵", style))
                line = Text.assemble((PLAIN_GUTTER.other_lines, FRAME_STYLE), (part, style))
        self._print(line)

    def columns(self, columns: Sequence[Sequence[Text]]) -> None:
        """Print lists of lines side by side. Those that do not fit go below."""
        full_width = self._screen.width if self._screen else _WIDTH_OF_A_PIPE
        columns_across = max(1, min(len(columns), full_width // _NARROWEST_COLUMN))
        width = max(10, full_width // columns_across - 3)  # the rule and its two spaces take 3
        for start in range(0, len(columns), columns_across):
            wrapped_columns = [self._wrapped(column, width) for column in columns[start : start + columns_across]]
            for *cells, last_cell in zip_longest(*wrapped_columns, fillvalue=Text()):
                padded_cells = [cell + " " * (width + 1 - cell.cell_len) for cell in cells]
                ruled_cells = [Text.assemble(("┃ ", FRAME_STYLE), cell) for cell in (*padded_cells, last_cell)]
                self._print(Text().join(ruled_cells))

    def styled_lines(self, texts: Iterable[ShownText]) -> list[Text]:
        """Return the user's text as lines that are safe to print, with what is trained marked."""
        return [self._styled(line) for line in _safe_lines(list(texts))]

    def _styled(self, line: Sequence[ShownText]) -> Text:
        if self._color_console:
            return _in_colors(line)
        return Text(_in_brackets(line))

    def _wrapped(self, lines: Sequence[Text], width: int) -> list[Text]:
        console = self._color_console or Console()
        return [part for line in lines for part in line.wrap(console, width)]

    def _print(self, text: Text) -> None:
        if self._color_console is None:
            print(text.plain, flush=True)
            return
        with self._color_console.capture() as captured:
            self._color_console.print(text, soft_wrap=True)
        print(captured.get(), end="", flush=True)


def escape_marks(text: str) -> str:
    """Return the user's text with nothing in it that can drive the terminal, or pass for one of raysft's marks."""
    return _MARKS.sub(lambda match: ascii(match[0])[1:-1], printable(text))


def _safe_lines(texts: Sequence[ShownText]) -> Iterator[list[ShownText]]:
    """Mask and escape the texts, and cut them into lines. Each newline is shown as ↵."""
    line: list[ShownText] = []
    masked_texts = parts_without_secrets([piece.text for piece in texts])
    for piece, masked_text in zip(texts, masked_texts, strict=True):
        text = escape_marks(masked_text)
        if piece.special:  # a special token stays in one piece
            text = text.replace("\n", "↵")
        *ended_parts, rest = text.split("\n")
        for part in ended_parts:
            yield [*line, piece._replace(text=part + "↵")]
            line = []
        if rest:
            line.append(piece._replace(text=rest))
    if line:
        yield line


def _in_brackets(line: Sequence[ShownText]) -> str:
    parts = []
    open_weight = 0.0
    for text, weight, special in line:
        if weight != open_weight:
            if open_weight:
                parts.append("⟧")
            if weight == 1:
                parts.append("⟦")
                if text.startswith("×"):  # it would read as a weight
                    text = "\\xd7" + text[1:]
            elif weight:
                parts.append(f"⟦×{weight:g}: ")
            open_weight = weight
        parts.append(f"⟪{text}⟫" if special else text)
    if open_weight:
        parts.append("⟧")
    return "".join(parts)


def _in_colors(line: Sequence[ShownText]) -> Text:
    colored = Text()
    previous_weight = 0.0
    for text, weight, special in line:
        if weight == 0:
            style = ""
        elif weight == 1:
            style = _TRAINED_STYLE
        else:
            style = _WEIGHTED_STYLE
            if weight != previous_weight:
                colored.append(f"×{weight:g}", "bold yellow")
        if special:
            colored.append(f"⟪{text}⟫", f"bold {style or 'cyan'}")
        else:
            colored.append(text, style)
        previous_weight = weight
    return colored
