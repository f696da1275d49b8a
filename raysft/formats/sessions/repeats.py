"""Train each answer once where the requests of a session repeat their history.

Merging threads into a tree is not enough, because a later request may change the system prompt or drop older turns.
"""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from raysft.errors import Reject
from raysft.formats.sessions.merging import is_single_path
from raysft.reading.decode import to_json
from raysft.types import Chat, Entry, Message, Record


class _AnswerKey(NamedTuple):
    """Identifies an answer even in a later request that has dropped its reasoning or older turns."""

    exchange: bytes
    """The text before the answer, and the answer's text and calls."""
    occurrence: int
    """How often the thread has had that exchange so far."""


def untrain_repeats(entries: list[Entry]) -> None:
    """Give weight 0 to each answer in a request's history that another request trains, or may have refused."""
    answers_by_entry = [_answers_of(entry.record) for entry in entries]
    # Each request trains its last answer, wherever it stands among the others.
    trained = {next(reversed(answers)) for answers in answers_by_entry if answers}
    follows_refusal = False
    for entry, answers in zip(entries, answers_by_entry, strict=True):
        history = list(answers)[:-1]
        for key in history:
            if follows_refusal or key in trained:
                answers[key].weight = 0.0
        trained.update(history)
        if isinstance(entry.record, Reject):
            follows_refusal = True


def _answers_of(record: Record | Reject) -> dict[_AnswerKey, Message]:
    """Return the assistant's turns of a thread, in order."""
    if not isinstance(record, Chat) or not is_single_path(record):
        return {}
    answers = {}
    counts: Counter[bytes] = Counter()
    for previous, message in pairwise(record.messages):
        if message.role == "assistant":
            calls = [call["function"] for call in message.tool_calls or ()]
            exchange = to_json([previous.content.strip(), message.content.strip(), calls])
            counts[exchange] += 1
            answers[_AnswerKey(exchange, counts[exchange])] = message
    return answers
