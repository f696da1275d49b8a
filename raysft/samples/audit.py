"""The audit, which checks the fast paths on the user's real data by building a few records again on the slow path.

A wrong mask is silent and costs a training run, so `prepare` audits every split. If the two paths disagree, it builds
the whole split again on the slow path.
"""

from collections.abc import Sequence

import numpy as np

from raysft.formats.columns.chats import ChatColumns
from raysft.rendering.outcome import Outcome
from raysft.samples.builder import SampleBuilder
from raysft.samples.column_builder import ColumnOutcomes
from raysft.samples.length.windows import rough_characters
from raysft.tokenizing.tokenizer import Draft
from raysft.types import Chat, Document, Record, Sample, Tokens

_AUDITED_SHARE = 0.002
"""The share of a split's tokens that is audited."""
_MOST_IN_A_BATCH = 16
_MOST_TURNS = 64
_MOST_TOKENS = 200_000
"""A record with more turns or tokens than these is not built again. Only the tokenizer is checked on it."""
_TOKENIZER_CHECK_CHARACTERS = 20_000


class Disagreement(Exception):
    """A fast path gave something other than its slow twin."""


class Auditor:
    """It audits one record of a split's first batch, and then others, up to a small share of the split's tokens."""

    def __init__(self, builder: SampleBuilder, random: np.random.Generator) -> None:
        self._builder = builder
        self._random = random
        self._credit = 1.0
        """How many tokens may yet be audited. A record is audited whenever this is above 0."""

    def audit_batch(
        self,
        chats: ChatColumns,
        column_outcomes: ColumnOutcomes,
        records: Sequence[Record],
        outcomes: Sequence[Outcome],
    ) -> None:
        """Raise `Disagreement` for a wrong sample. Records in columns and as objects are equally likely to be drawn."""
        built_chats = np.flatnonzero(column_outcomes.are_built())
        tokens = column_outcomes.samples.lengths.sum()
        tokens += sum([sample.length for outcome in outcomes for sample in outcome.samples])
        self._credit += _AUDITED_SHARE * tokens

        candidates = len(records) + len(built_chats)
        for _ in range(min(_MOST_IN_A_BATCH, candidates)):
            if self._credit <= 0:
                return
            index = int(self._random.integers(candidates))
            if index < len(records):
                self._audit(records[index], outcomes[index].samples)
            else:
                number = built_chats[index - len(records)]
                [chat] = chats.select(np.array([number])).chats()
                samples = column_outcomes.samples.select(np.flatnonzero(column_outcomes.owners == number))
                self._audit(chat, samples.bare_samples())

    def _audit(self, record: Record, samples: Sequence[Sample]) -> None:
        if isinstance(record, Tokens) or _is_small(record, samples):
            [slow_outcome] = self._builder.slow_twin.build([record])
            _check_same(samples, slow_outcome.samples)
            self._credit -= sum(sample.length for sample in samples)
            return
        # The slow path's time is quadratic, and some turns of a long chat have been held to it already.
        drafts = [Draft(_opening_text(record), [])]
        [slow_sample] = self._builder.slow_twin.tokenizer.encode(drafts)
        _check_same(self._builder.tokenizer.encode(drafts), [slow_sample])
        self._credit -= slow_sample.length


def _is_small(record: Chat | Document, samples: Sequence[Sample]) -> bool:
    if sum(sample.length for sample in samples) > _MOST_TOKENS:
        return False
    if sum(len(sample.targets) for sample in samples) > _MOST_TURNS:
        return False
    if isinstance(record, Chat):  # most of it may have been too long to give any sample
        return sum(map(rough_characters, record.messages)) <= 2 * _MOST_TOKENS
    return True


def _opening_text(record: Chat | Document) -> str:
    if isinstance(record, Chat):
        texts = [message.content for message in record.messages]
    else:
        texts = [span.text for passage in record.passages for span in passage.spans]
    openings = [text[:_TOKENIZER_CHECK_CHARACTERS] for text in texts]
    return "\n".join(openings)[:_TOKENIZER_CHECK_CHARACTERS]


def _check_same(fast_samples: Sequence[Sample], slow_samples: Sequence[Sample]) -> None:
    if len(fast_samples) != len(slow_samples):
        raise Disagreement
    for fast, slow in zip(fast_samples, slow_samples, strict=True):
        if fast.targets != slow.targets or fast.key() != slow.key():
            raise Disagreement
