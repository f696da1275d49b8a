"""Hashes of records and prompts, and finding among them the duplicates and the prompts that evaluation shares."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import orjson
from numpy.typing import NDArray

from raysft.samples.identity import prompt_hash, record_hash
from raysft.types import Record

KEY = np.dtype([("high", "<u8"), ("low", "<u8"), ("prompt", "<u8"), ("line", "<i8"), ("file", "<i4"), ("at", "<i4")])


@dataclass
class Keys:
    """Those of one split's well-formed records, in order."""

    hashes: list[bytes] = field(default_factory=list)
    prompts: list[int] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)

    def add(self, source: str, line: int, record: Record) -> int:
        """Note a record, and give its prompt's hash."""
        prompt = prompt_hash(record)
        self.hashes.append(record_hash(record))
        self.prompts.append(prompt)
        self.lines.append(line)
        self.sources.append(source)
        return prompt

    def to_bytes(self) -> bytes:
        """A line of JSON with the files' names, then a KEY for each record."""
        files = {name: number for number, name in enumerate(dict.fromkeys(self.sources))}
        rows = np.zeros(len(self.lines), KEY)
        rows["high"], rows["low"] = np.frombuffer(b"".join(self.hashes), "<u8").reshape(-1, 2).T
        rows["prompt"], rows["line"], rows["at"] = np.array(self.prompts, np.uint64), self.lines, range(len(rows))
        rows["file"] = [files[name] for name in self.sources]
        return orjson.dumps(list(files)) + b"\n" + rows.tobytes()


class Overlap:
    """Among the records whose prompt falls in one of `parts` parts. Equal records have equal prompts, so they meet."""

    def __init__(self, splits: Iterable[tuple[bytes, bool]], part: int = 0, parts: int = 1) -> None:
        """`splits` gives each split's keys, and whether it is evaluation data. Of equal records, the first is kept."""
        self._files: list[list[str]] = []
        self._rows: list[NDArray] = []
        held_out = []
        for data, is_eval in splits:
            names, _, packed = data.partition(b"\n")
            rows = np.frombuffer(packed, KEY)
            self._files.append(orjson.loads(names))
            self._rows.append(rows[rows["prompt"] % parts == part])
            held_out.append(is_eval)
        sizes = [len(rows) for rows in self._rows]
        self._starts = np.cumsum([0, *sizes])
        is_held_out = np.repeat(np.array(held_out, bool), sizes)
        self.duplicates = self._duplicates(is_held_out)
        """Rows of later copies, and of the record that each repeats."""
        self.eval_prompts = self._eval_prompts(is_held_out)
        """Rows of training records, and of an evaluation record with the same prompt."""

    def _column(self, name: str) -> NDArray:
        return np.concatenate([np.zeros(0, KEY[name]), *(rows[name] for rows in self._rows)])

    def _duplicates(self, is_held_out: NDArray) -> tuple[NDArray, NDArray]:
        high = self._column("high")
        ordered = np.sort(high)
        suspects = np.flatnonzero(np.isin(high, ordered[1:][ordered[1:] == ordered[:-1]]))
        # A record on both sides is a matter for `eval_prompts`: evaluation keeps its copy.
        whole = np.stack([high[suspects], self._column("low")[suspects], is_held_out[suspects]], axis=1)
        _, first, group = np.unique(whole, axis=0, return_index=True, return_inverse=True)
        originals = suspects[first[group.reshape(-1)]]
        return suspects[suspects != originals], originals[suspects != originals]

    def _eval_prompts(self, is_held_out: NDArray) -> tuple[NDArray, NDArray]:
        held = np.flatnonzero(is_held_out)
        if not len(held):
            return held, held
        prompts = self._column("prompt")
        known, first = np.unique(prompts[held], return_index=True)
        nearest = np.minimum(np.searchsorted(known, prompts), len(known) - 1)
        shared = np.flatnonzero((known[nearest] == prompts) & ~is_held_out)
        return shared, held[first[nearest[shared]]]

    def cases(self, rows: Sequence[NDArray]) -> Iterator[tuple[int, int, tuple[str, int], tuple[str, int]]]:
        """For each pair of rows: the first's split and number in it, then the file and line of each."""
        for row, other in zip(*rows, strict=True):
            split, key, place = self._place(row)
            yield split, int(key["at"]), place, self._place(other)[2]

    def _place(self, row: int) -> tuple[int, NDArray, tuple[str, int]]:
        split = int(np.searchsorted(self._starts, row, "right")) - 1
        key = self._rows[split][row - self._starts[split]]
        return split, key, (self._files[split][key["file"]], int(key["line"]))
