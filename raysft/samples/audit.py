"""Doing a record again by the definition and the reference tokenizer, to check the fast paths on real data."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from raysft.formats.columns.chats import ChatColumns
from raysft.rendering.renderer import Outcome
from raysft.samples.builder import SampleBuilder
from raysft.samples.column_builder import ColumnOutcomes
from raysft.samples.length.windows import characters
from raysft.tokenizing.tokenizer import Draft
from raysft.types import Chat, Record, Sample, Tokens

_MOST_TURNS, _MOST_TOKENS, _MOST_CHARACTERS = 64, 200_000, 20_000
_TOKENS_FOR_ONE_AUDITED = 500
_MOST_IN_A_BATCH = 8


class Disagreement(Exception):
    """A fast path gave something other than its slow twin."""


class Auditor:
    """Audits a split's first record that is built in each way, and then a small share of its tokens."""

    def __init__(self, builder: SampleBuilder, random: np.random.Generator) -> None:
        self._builder = builder
        self._random = random
        self._credit = Counter(columns=1, records=1)
        """The tokens that may yet be audited."""

    def of_columns(self, chats: ChatColumns, outcomes: ColumnOutcomes) -> None:
        def pick() -> tuple[Record, Sequence[Sample]]:
            number = self._random.choice(np.flatnonzero(outcomes.are_built()), 1)
            samples = outcomes.samples.select(np.flatnonzero(outcomes.owners == number))
            return chats.select(number).chats()[0], samples.bare_samples()

        if len(outcomes.samples):
            self._spend("columns", int(outcomes.samples.lengths.sum()), pick)

    def of_records(self, records: Sequence[Record], outcomes: Sequence[Outcome]) -> None:
        def pick() -> tuple[Record, Sequence[Sample]]:
            at = int(self._random.integers(len(records)))
            return records[at], outcomes[at].samples

        if records:
            self._spend("records", sum([sample.length for outcome in outcomes for sample in outcome.samples]), pick)

    def _spend(self, way: str, built_tokens: int, pick: Callable[[], tuple[Record, Sequence[Sample]]]) -> None:
        self._credit[way] += built_tokens // _TOKENS_FOR_ONE_AUDITED
        for _ in range(_MOST_IN_A_BATCH):
            if self._credit[way] <= 0:
                return
            agrees, tokens = audit(self._builder, *pick())
            if not agrees:
                raise Disagreement
            self._credit[way] -= tokens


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
