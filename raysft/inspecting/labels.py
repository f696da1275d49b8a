"""The form of the lines that `validate` and `inspect` print about a whole run: a label in the margin, and a text."""

from typing import NamedTuple

_MARGIN = 9


class LabelledLine(NamedTuple):
    label: str
    text: str

    def __str__(self) -> str:
        return f"{self.label:<{_MARGIN}}{self.text}".replace("\n", "\\n").rstrip()


BLANK_LINE = LabelledLine("", "")


def indented(text: str) -> LabelledLine:
    """Return a line that belongs to the label above it."""
    return LabelledLine("", text)
