"""Doing a record again by the definition and the reference tokenizer, to check the fast paths on real data."""

from collections.abc import Sequence

import numpy as np

from raysft.formats.columns.chats import ChatColumns
from raysft.rendering.outcome import Outcome
from raysft.samples.builder import SampleBuilder
from raysft.samples.column_builder import ColumnOutcomes
from raysft.samples.length.windows import characters
from raysft.tokenizing.tokenizer import Draft
from raysft.types import Chat, Record, Sample, Tokens

_MOST_TURNS, _MOST_TOKENS, _MOST_CHARACTERS = 64, 200_000, 20_000
_AUDITED_SHARE = 0.002
_MOST_IN_A_BATCH = 16


class Disagreement(Exception):
    """A fast path gave something other than its slow twin."""


class Auditor:
    """Audits a record of a split's first batch, and then others, up to a small share of the split's tokens."""

    def __init__(self, builder: SampleBuilder, random: np.random.Generator) -> None:
        self._builder = builder
        self._random = random
        self._credit = 1.0
        """The tokens that may yet be audited."""

    def audit_batch(
        self, chats: ChatColumns, of_chats: ColumnOutcomes, records: Sequence[Record], outcomes: Sequence[Outcome]
    ) -> None:
        """Raises Disagreement. Each record is as likely to be picked, whether it was built in columns or alone."""
        built = np.flatnonzero(of_chats.are_built())
        tokens = of_chats.samples.lengths.sum() + sum([one.length for outcome in outcomes for one in outcome.samples])
        self._credit += _AUDITED_SHARE * tokens
        for _ in range(min(_MOST_IN_A_BATCH, len(built) + len(records))):
            if self._credit <= 0:
                return
            at = int(self._random.integers(len(records) + len(built)))
            if at < len(records):
                self._audit(records[at], outcomes[at].samples)
            else:
                number = built[at - len(records)]
                samples = of_chats.samples.select(np.flatnonzero(of_chats.owners == number))
                self._audit(chats.select(np.array([number])).chats()[0], samples.bare_samples())

    def _audit(self, record: Record, samples: Sequence[Sample]) -> None:
        agrees, tokens = audit(self._builder, record, samples)
        if not agrees:
            raise Disagreement
        self._credit -= tokens


def audit(builder: SampleBuilder, record: Record, samples: Sequence[Sample]) -> tuple[bool, int]:
    """Whether the slow twin gives the same samples, and how many tokens it took to see."""
    tokens = sum(sample.length for sample in samples)
    small = tokens <= _MOST_TOKENS and sum(len(sample.targets) for sample in samples) <= _MOST_TURNS
    if isinstance(record, Chat):  # most of it may have been too long to give any sample
        small &= sum(map(characters, record.messages)) <= 2 * _MOST_TOKENS
    if small or isinstance(record, Tokens):
        return _same(samples, builder.slow_twin.build([record])[0].samples), tokens
    # The definition is quadratic, and a long chat has had some turns put to it already. So the engine alone is checked.
    if isinstance(record, Chat):
        texts = [message.content for message in record.messages]
    else:
        texts = [span.text for passage in record.passages for span in passage.spans]
    drafts = [Draft("\n".join([text[:_MOST_CHARACTERS] for text in texts])[:_MOST_CHARACTERS], [])]
    slow = builder.slow_twin.tokenizer.encode(drafts)
    return _same(builder.tokenizer.encode(drafts), slow), len(slow[0].ids)


def _same(some: Sequence[Sample], others: Sequence[Sample]) -> bool:
    return len(some) == len(others) and all(
        one.targets == other.targets and one.key() == other.key() for one, other in zip(some, others, strict=True)
    )
