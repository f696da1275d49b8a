"""Every guess at what an unknown key holds, going by its name alone.

A guess never changes how a record is read. It only makes raysft ask the user, or picks the advice that it gives. The
keys whose meaning is known are in `reading/spellings.py` and in `schemas.py`.
"""

import re
from functools import lru_cache

from raysft.formats.scored.verdict_keys import LABELS, VERDICT_WORDS, name_words
from raysft.reading.spellings import OUTCOME_KEYS, SCORE_KEYS, words

_WORDS_BY_MEANING = {
    "metadata": "id ids uuid uid idx index hash url date time timestamp created at count length len tokens score type "
    "model lang language signature version name title",
    "rejected": "rejected reject bad wrong incorrect negative neg worse loser dispreferred distractor not non",
    "reasoning": "reasoning thinking thought thoughts think cot rationale explanation scratchpad",
    "system": "system sys persona preamble",
    "tools": "tools functions apis",
    "options": "options choices candidates",
    "completion": "completion answer a response reply output target tgt solution summary translation assistant bot "
    "generation attempt",
    "prompt": "prompt question q query instruction request problem task src ask",
    "context": "context passage article document paragraph background evidence table schema story input",
    "text": "text content body",
}
"""A name that has words of several meanings gets the first of them."""
_WORD_SETS = {meaning: frozenset(names.split()) for meaning, names in _WORDS_BY_MEANING.items()}
_BETTER_WORDS = frozenset(["chosen", "good", "better", "best", "preferred", "positive", "pos", "correct", "accepted"])
_JUDGING_WORDS = VERDICT_WORDS.union(SCORE_KEYS, OUTCOME_KEYS, ["scores", "ratings", "rewards", "grade", "feedback"])
_CALL_WORDS = frozenset(["call", "calls"])
_MESSAGE_WORDS = frozenset(["message", "msg", "node", "turn"])
_MASK_WORD = re.compile("(un|no)?(loss|mask|train|weight)")
_LINK_KEY = re.compile(
    r"(parent|previous|prev|(in )?repl(y|ied) to)"
    r"(( (message|msg|turn|node|comment|post|row|status|tweet|conversation|chat))? (id|uuid|index|idx))?"
)

ONE_OF_SEVERAL = "one of several"


def meaning_of(key: str) -> str | None:
    """Return what a key seems to hold, such as `prompt` or `metadata`."""
    key_words = words(key)
    for meaning, meaning_words in _WORD_SETS.items():
        if not meaning_words.isdisjoint(key_words):
            return meaning
    return None


def meaning_among_answers(key: str) -> str | None:
    """Return `meaning_of` a key, with two more meanings for rows that may hold several answers.

    A name with a letter or a number, such as `reply_b`, is `ONE_OF_SEVERAL`. One such as `best_reply` is `chosen`.
    """
    key_words = name_words(key)
    if len(key_words) > 1 and not set(key_words).isdisjoint(LABELS):
        return ONE_OF_SEVERAL
    meaning = meaning_of(key)
    if meaning != "rejected" and not _BETTER_WORDS.isdisjoint(key_words):
        return "chosen"
    return meaning


@lru_cache(maxsize=4096)
def looks_like_mask(key: str) -> bool:
    """Return whether a key may say which parts of a record to train."""
    return any(_MASK_WORD.match(word) for word in words(key))


@lru_cache(maxsize=4096)
def looks_like_link(key: str) -> bool:
    """Return whether a key may name the row or the message that this one follows, as `parent_id` does."""
    return _LINK_KEY.fullmatch(" ".join(words(key))) is not None


def looks_like_message_id(key: str) -> bool:
    """Return whether a key may hold a message's own id, which the links of other messages name."""
    key_words = words(key)
    if key_words == ["uuid"]:
        return True
    names_a_message = not _MESSAGE_WORDS.isdisjoint(key_words)
    return names_a_message and key_words[-1] in ("id", "uuid") and not looks_like_link(key)


def looks_like_judgement(key: str) -> bool:
    """Return whether a key may say how good an answer is."""
    return not _JUDGING_WORDS.isdisjoint(name_words(key))


def looks_like_calls(key: str) -> bool:
    """Return whether a key may hold tool calls."""
    return not _CALL_WORDS.isdisjoint(name_words(key))
