"""Read the `FILE:12-15` by which a user names records, and write lists of lines in the same form."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from raysft import files
from raysft.errors import UsageError

_LINE_RANGE = re.compile(r"(?:(?P<file>.+):)?(?P<lines>(?P<first>[0-9]{1,18})(?:-(?P<last>[0-9]{1,18}))?)", re.DOTALL)
_ENDS_IN_A_HOST = re.compile(r"://[^/]*$|[?&]endpoint\w*=[^&]*$")


@dataclass(frozen=True)
class LineRange:
    """These are the lines from `first` to `last`, both included, of one file. With no `file`, they are of any file."""

    file: str | None
    first: int
    last: int

    def matches_file(self, file: str) -> bool:
        """Return whether the user means this file. They may give its whole path, or only the last parts."""
        if self.file is None or file == self.file or file.endswith(f"/{self.file}"):
            return True
        return not files.is_url(self.file) and os.path.abspath(file) == os.path.abspath(self.file)

    def contains(self, file: str, line: int) -> bool:
        return self.first <= line <= self.last and self.matches_file(file)

    def pick(self, records: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
        """Return the files and lines that the user means. A file of exactly their name rules out the others."""
        matches = [(file, line) for file, line in records if self.contains(file, line)]
        return [(file, line) for file, line in matches if file == self.file] or matches

    def __str__(self) -> str:
        lines = f"line {self.first}" if self.first == self.last else f"lines {self.first}-{self.last}"
        if self.file:
            return f"{lines} of {self.file}"
        return lines


def parse_line_range(text: str) -> LineRange:
    match = _LINE_RANGE.fullmatch(text)
    if not match:
        raise UsageError(f"--line is {text!r}. Give 12, 12-15 or FILE:12.")
    first = int(match["first"])
    last = int(match["last"] or first)
    if not 1 <= first <= last:
        raise UsageError(
            f"{files.redact(text)} names no line. Lines count from 1, and a range starts at its lower end."
        )
    file = match["file"]
    if file:
        file = files.redact(file)
    return LineRange(file, first, last)


def split_off_lines(text: str) -> tuple[str, list[LineRange]]:
    """Split `PATH:12` into the path and its lines. A port, or a part of an existing file's name, stays in the path."""
    match = _LINE_RANGE.fullmatch(text)
    if not match or not match["file"] or os.path.exists(text) or _ENDS_IN_A_HOST.search(match["file"]):
        return text, []
    return match["file"], [parse_line_range(match["lines"])]


def file_line_text(record: dict[str, Any]) -> str:
    return f"{record['source']}:{record['line']}"


def file_lines_text(file_lines: Iterable[tuple[str, int]]) -> str:
    """Return some files and lines in short, as in `a.jsonl:1-3,7 b.jsonl:2`."""
    lines_by_file = defaultdict(set)
    for file, line in file_lines:
        lines_by_file[file].add(line)
    return " ".join(f"{file}:{','.join(_ranges(lines_by_file[file]))}" for file in sorted(lines_by_file))


def _ranges(lines: set[int]) -> Iterator[str]:
    firsts = sorted(line for line in lines if line - 1 not in lines)
    lasts = sorted(line for line in lines if line + 1 not in lines)
    for first, last in zip(firsts, lasts, strict=True):
        yield str(first) if first == last else f"{first}-{last}"
