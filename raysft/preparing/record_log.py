"""Accounting for the records of one split: each is counted as kept, or listed with the reason why it is not.

`split.py` tells the log what became of each record. The log keeps the split's tally, and the rows of its rejects file.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from raysft.accounting.secrets import without_secrets
from raysft.accounting.tally import UNLISTED, Tally
from raysft.curation.where import parsed_where
from raysft.errors import Reject, Skip
from raysft.formats.columns.chats import ChatColumns
from raysft.formats.seen import Seen
from raysft.ragged import Flags
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source
from raysft.rendering.outcome import Outcome
from raysft.samples.answers import answers_in_columns, answers_in_records
from raysft.samples.builder import SampleBuilder
from raysft.types import Record


class RecordLog:
    def __init__(self, recipe: Recipe, source: Source) -> None:
        self.tally = Tally()
        self.rejects: list[dict[str, Any]] = []
        self._recipe = recipe
        self._source = source
        self._source_recipe = recipe.with_options_of(source)

    def add_refusal(self, file: str, line: int, refusal: Reject) -> None:
        """Count a record that is left out."""
        self._add_reject(file, line, _kind_of(refusal), refusal.reason, refusal.detail)

    def add_outcome(self, file: str, line: int, outcome: Outcome) -> None:
        """Count a record that reached the builder as an object, with all that it lost."""
        tally = self.tally
        for reason, detail in outcome.dropped:
            self._add_reject(file, line, "turn", reason, detail)
        for needed_length, tokens in outcome.lost:
            tally.lost[str(_round_up(needed_length))] += tokens
        for reason, tokens in outcome.untrained:
            tally.untrained[reason] += tokens

        refusal = outcome.refusal
        if refusal is None:
            tally.counts["kept"] += 1
            if outcome.notes:
                tally.notes.update(outcome.notes)
        else:
            self.add_refusal(file, line, refusal)
            if self._recipe.curates:
                tally.unbuilt[f"{_kind_of(refusal)}:{refusal.reason}"] += 1

    def add_answers(self, kept_records: Iterable[Record]) -> None:
        """Count the answers of records that `add_outcome` has counted as kept."""
        self.tally.counts += answers_in_records(kept_records, self._source_recipe)

    def add_kept_chats(self, chats: ChatColumns, is_kept: Flags) -> None:
        """Count the chats whose flag is set as kept, with their answers."""
        self.tally.counts += Counter(kept=int(is_kept.sum()))
        self.tally.counts += answers_in_columns(chats, is_kept, self._source_recipe)

    def add_files(self, records_by_file: Counter[str], seen: Seen) -> None:
        """Count the split's records by their files' formats, and the keys that nothing has read."""
        self.tally.counts["records"] = records_by_file.total()
        for file, count in records_by_file.items():
            self.tally.formats[seen.formats.get(file, "unknown")] += count

        read_by_where = set()
        if self._source.where:
            read_by_where = {path[0] for path in parsed_where(self._source.where).paths}
        for counted, count in seen.keys.items():
            if counted.place != "record" or counted.key not in read_by_where:
                self.tally.keys[counted] += count

    @contextmanager
    def counting_slow_paths(self, builder: SampleBuilder | None) -> Iterator[None]:
        """Count how often the builder leaves its fast paths within the block. Its own counters span many splits."""
        if builder is None:
            yield
            return
        texts_before = builder.tokenizer.fallbacks
        branches_before = builder.slow_path_count
        yield
        self.tally.notices.update(builder.tokenizer.notices)
        self.tally.notes += Counter(reference_rows=builder.tokenizer.fallbacks - texts_before)
        self.tally.counts += Counter(by_definition=builder.slow_path_count - branches_before)

    def _add_reject(self, file: str, line: int, kind: str, reason: str, detail: str) -> None:
        detail = without_secrets(detail).encode(errors="backslashreplace").decode()
        row = {"source": file, "line": line, "reason": reason, "detail": detail, "kind": kind}
        if reason not in UNLISTED:
            self.rejects.append(row)
        self.tally.add_reject(row)


def _kind_of(refusal: Reject) -> str:
    return "skipped" if isinstance(refusal, Skip) else "rejected"


def _round_up(length: int) -> int:
    """Round up to one of sixteen steps in each doubling, which keeps the histogram of lengths small."""
    step = 1 << max(0, length.bit_length() - 5)
    return (length + step - 1) // step * step
