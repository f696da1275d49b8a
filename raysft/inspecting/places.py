"""Files and lines, as a user names them and as they are written out."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from raysft import files
from raysft.errors import UsageError

_PLACE = re.compile(r"(?:(.+):)?([0-9]{1,18})(?:-([0-9]{1,18}))?", re.DOTALL)


@dataclass(frozen=True)
class Place:
    """Some lines of the file of this name, or of any file."""

    file: str | None
    first: int
    last: int

    def names(self, file: str) -> bool:
        """A file goes by its name, or by the last parts of its path."""
        if self.file is None or file == self.file or file.endswith(f"/{self.file}"):
            return True
        return not files.is_url(self.file) and os.path.abspath(file) == os.path.abspath(self.file)

    def holds(self, file: str, line: int) -> bool:
        return self.first <= line <= self.last and self.names(file)

    def __str__(self) -> str:
        lines = f"line {self.first}" if self.first == self.last else f"lines {self.first}-{self.last}"
        return f"{lines} of {self.file}" if self.file else lines


def parse_place(text: str) -> Place:
    found = _PLACE.fullmatch(text)
    if not found:
        raise UsageError(f"--line is {text!r}. Give 12, 12-15 or FILE:12.")
    first, last = int(found[2]), int(found[3] or found[2])
    if not 1 <= first <= last:
        raise UsageError(f"{files.redact(text)} names no line: they count from 1, and a range goes upwards.")
    return Place(found[1] and files.redact(found[1]), first, last)


def split_target(text: str) -> tuple[str, list[Place]]:
    """A path, and the lines of a closing `:12`, unless that is a port or a part of an existing file's name."""
    found = _PLACE.fullmatch(text)
    if not found or not found[1] or os.path.exists(text) or re.search(r"://[^/]*$|[?&]endpoint\w*=[^&]*$", found[1]):
        return text, []
    return found[1], [parse_place(text[len(found[1]) + 1 :])]


def places_text(places: Iterable[tuple[str, int]]) -> str:
    """As `a.jsonl:1-3,7 b.jsonl:2`."""
    lines = defaultdict(set)
    for file, line in places:
        lines[file].add(line)
    return " ".join(f"{file}:{','.join(_ranges(lines[file]))}" for file in sorted(lines))


def _ranges(lines: set[int]) -> Iterable[str]:
    for _, run in groupby(enumerate(sorted(lines)), lambda pair: pair[1] - pair[0]):
        first, *others = (line for _, line in run)
        yield f"{first}-{others[-1]}" if others else str(first)
