"""Advice for a key that was left unread in records that were kept. `formats/unread.py` asks for it.

It follows from the key's name, and most often is a line of `field_names` to paste into a recipe.
"""

import re
from dataclasses import dataclass

from raysft.formats.key_counts import SCORED
from raysft.formats.meanings import looks_like_mask, looks_like_message_id, meaning_of
from raysft.reading.spellings import yaml_key

_EXCHANGE_FORMATS = ("alpaca", "prompt-completion")
"""These formats have a key for the prompt and one for the answer, and can put more keys into the prompt."""
_CHAT_FORMATS = (*_EXCHANGE_FORMATS, "messages", "sharegpt", "trace", "responses", "gemini", "log")
_FORMATS_WITH_A_SYSTEM_PROMPT = (*_CHAT_FORMATS, "preference", "judged", "ranked", SCORED)
_ENDS_IN_A_NUMBER_OR_LETTER = re.compile(r"(?i)(\d|[\W_][ab])$")


@dataclass(frozen=True)
class UnreadKey:
    name: str
    level: str
    """What has the key, such as `record` or `message`."""
    format_name: str
    """The format of the records that have it."""
    is_text: bool
    """Some of its values are strings."""


def advise_by_name(key: UnreadKey) -> str | None:
    """Return how to have a key read, if its name says what it holds."""
    meaning = meaning_of(key.name)
    if meaning == "completion":
        if key.format_name == SCORED:  # another answer would take the score of the one that is read
            return None
        if _ENDS_IN_A_NUMBER_OR_LETTER.search(key.name):  # it is one of several answers
            return None
    if meaning is None:
        return _advise_on_mask(key)
    if not key.is_text and meaning not in ("tools", "options"):
        return None
    if key.format_name == "text":
        return _advise_beside_text(key, meaning)
    if key.format_name in (*_CHAT_FORMATS, SCORED):
        return _advise_beside_chat(key, meaning)
    return None


def _advise_on_mask(key: UnreadKey) -> str | None:
    if key.level != "record" or key.is_text:
        return None
    if not looks_like_mask(key.name) or key.name in ("weight", "attention_mask"):
        return None
    return (
        f"If it is a loss weight, or a list of one for each message, give {_mapping(key, 'weight')}. "
        f"If true means not trained, give {_mapping(key, 'masked')}"
    )


def _advise_beside_text(key: UnreadKey, meaning: str) -> str | None:
    if key.level != "record":
        return None
    name = yaml_key(key.name)
    if meaning == "completion":
        return f"To train it as the answer to `text`, give `field_names: {{text: prompt, {name}: completion}}`"
    if meaning == "prompt":
        return f"To train `text` as the answer to it, give `field_names: {{{name}: prompt, text: completion}}`"
    return None


def _advise_beside_chat(key: UnreadKey, meaning: str) -> str | None:
    is_exchange = key.format_name in _EXCHANGE_FORMATS
    if is_exchange and meaning == "text" and key.name != "text":
        meaning = "context"
    if meaning == key.name:  # mapping it to its own name would change nothing
        return None
    mapping = _mapping(key, meaning)
    if meaning == "reasoning" and key.level in ("record", "message"):
        return f"To train it as the answer's reasoning, give {mapping}"
    if key.level != "record":
        return None
    if meaning in ("system", "tools") or (is_exchange and meaning in ("context", "options")):
        return f"To put it in the prompt, give {mapping}"
    if meaning == "completion" and is_exchange:
        return f"To train it in place of the answer, give {mapping}"
    if meaning == "completion":
        return f"To train it where the messages end unanswered, give {mapping}"
    return None


def advise_on_leftover(key: UnreadKey, leftover: str, siblings: list[str]) -> str:
    """Return how to get what a key leaves behind into the samples. `siblings` are the unread keys at its level."""
    if leftover == "a link to another row":
        return _advise_on_link(key, siblings)
    if leftover == "an image" and key.level in ("record", "message"):
        return f"To show it, give {_mapping(key, 'images')}"
    if leftover == "messages" and key.level == "record":
        return _advise_on_messages(key)
    advice = advise_by_name(key)
    if advice:
        return advice
    if key.level == "record" and key.is_text:
        if key.format_name in _EXCHANGE_FORMATS:
            return f"To put it in the prompt, give {_mapping(key, 'context')}"
        if key.format_name in _FORMATS_WITH_A_SYSTEM_PROMPT:
            return f"To put it in the system prompt, give {_mapping(key, 'system')}"
    return "To use it, move it into a prompt or an answer in a --transform"


def _advise_on_link(key: UnreadKey, siblings: list[str]) -> str:
    if key.level != "message":
        return "To follow it, gather a chat's rows with --group-by, and join them in a --transform"
    pairs = f"{yaml_key(key.name)}: parent_id"
    id_keys = [sibling for sibling in siblings if looks_like_message_id(sibling)]
    if len(id_keys) == 1:
        pairs += f", {yaml_key(id_keys[0])}: id"
    return f"To follow it, give `field_names: {{{pairs}}}`"


def _advise_on_messages(key: UnreadKey) -> str:
    if key.format_name in _EXCHANGE_FORMATS:
        as_history = f"If they come before the prompt, give {_mapping(key, 'history')}"
    else:
        as_history = "If they come before the record's own, put them there in a --transform"
    return f"{as_history}. To train them in place of the record, give {_mapping(key, 'messages')}"


def _mapping(key: UnreadKey, new_name: str) -> str:
    return f"`field_names: {{{yaml_key(key.name)}: {new_name}}}`"
