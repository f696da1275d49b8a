"""This finds a line of `field_names` that would read rows which no format reads.

A mapping gives raysft's name for some of a file's keys. Mappings are guessed from the keys' names, and one is advised
only after it has been tried on the file's first rows and has read them whole.
"""

from collections.abc import Iterator

from raysft.accounting.secrets import unless_secret
from raysft.accounting.tally import Tally
from raysft.errors import Reject, Skip
from raysft.formats.context import Context, context_of
from raysft.formats.meanings import looks_like_judgement, meaning_among_answers, meaning_of
from raysft.formats.row_parser import parse_alone
from raysft.formats.unread import key_reports
from raysft.formats.values import Row, holds_objects, leaves_of
from raysft.objectives import OBJECTIVES
from raysft.reading.spellings import ROLES, squeezed, yaml_key
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source
from raysft.types import Chat, Document, Record

_Mapping = dict[str, str]

_MOST_MESSAGES_SHOWN = 6
_MOST_CHARACTERS_SHOWN = 60


def advise_mapping(example: Row, rows: list[Row], source: Source, recipe: Recipe) -> str | None:
    """Return the advice to use a mapping that reads these rows, if one does. `example` is the first, respelled."""
    for mapping in _guess_mappings(example, is_scored=OBJECTIVES[recipe.objective].has_groups):
        roles = _stand_in_roles(rows, mapping, source)
        names = {"field_names": source.field_names | mapping, "role_names": source.role_names | roles}
        record = _try_to_read(rows, context_of(source.model_copy(update=names), recipe))
        if not record:
            continue
        pairs = ", ".join(f"{yaml_key(file_key)}: {key}" for file_key, key in mapping.items())
        advice = f"In a --recipe, `field_names: {{{pairs}}}` reads the first records."
        if roles:
            return f"{advice} Their roles then need names too."
        return f"{advice} It gives {_describe_record(record)}."
    return None


def _guess_mappings(row: Row, *, is_scored: bool) -> Iterator[_Mapping]:
    """Yield the mappings that the keys' names suggest, the likeliest first."""
    list_keys = [key for key, value in row.items() if holds_objects(value)]
    text_keys = _text_keys(row)
    # One word under a name that says nothing may be a mere label.
    prose_keys = [key for key in text_keys if meaning_of(key) or len(row[key].split()) > 1]
    guesses = [_guess_exchange(prose_keys, is_scored=is_scored)]
    if len(list_keys) == 1 and meaning_of(list_keys[0]) != "rejected":
        as_chat = {list_keys[0]: "messages"}
        first_message = row[list_keys[0]][0]
        guesses += [as_chat, as_chat | _guess_message(first_message, is_scored=is_scored)]
    if len(text_keys) == 1 and meaning_of(text_keys[0]) == "text" and not list_keys and not is_scored:
        guesses.append({text_keys[0]: "text"})
    for guess in guesses:
        mapping = {file_key: key for file_key, key in guess.items() if file_key != key}
        if mapping:
            yield mapping


def _text_keys(row: Row) -> list[str]:
    return [key for key, value in row.items() if isinstance(value, str) and meaning_of(key) != "metadata"]


def _guess_exchange(keys: list[str], *, is_scored: bool) -> _Mapping:
    """Guess which of these keys hold a prompt and its answers. No answer is picked from several that are numbered."""
    meanings = {key: meaning_among_answers(key) for key in keys}
    prompt = _only_key(meanings, "prompt", "context", "text")
    context = _only_key(meanings, "context")
    answer = _only_key(meanings, "chosen", "completion")
    rejected = _only_key(meanings, "rejected")
    if not prompt and (rejected or not answer):
        prompt = _only_key(meanings, None)

    mapping = {}
    for meaning in ("system", "reasoning"):
        key = _only_key(meanings, meaning)
        if key:
            mapping[key] = meaning
    if prompt:
        mapping[prompt] = "prompt"
        if context and context != prompt:
            mapping[context] = "context"
    if answer and rejected:
        mapping[answer] = "chosen"
        mapping[rejected] = "rejected"
    elif answer and not is_scored:
        mapping[answer] = "completion"
    return mapping


def _only_key(meanings: dict[str, str | None], *wanted_meanings: str | None) -> str | None:
    """Return the key with the first of the wanted meanings that any key has, or None if several keys have that."""
    for wanted in wanted_meanings:
        keys = [key for key, meaning in meanings.items() if meaning == wanted]
        if keys:
            return keys[0] if len(keys) == 1 else None
    return None


def _guess_message(message: Row, *, is_scored: bool) -> _Mapping:
    """Guess which keys of a list's entry hold its role and its content, or else its prompt and its answer."""
    text_keys = _text_keys(message)
    role_keys = [key for key, value in message.items() if squeezed(str(value)[:40]) in ROLES]
    content_keys = [key for key in text_keys if key not in role_keys]
    if len(role_keys) == len(content_keys) == 1:
        return {role_keys[0]: "role", content_keys[0]: "content"}
    return _guess_exchange(text_keys, is_scored=is_scored)


def _stand_in_roles(rows: list[Row], mapping: _Mapping, source: Source) -> _Mapping:
    """Return names for the unknown roles in a mapped list of messages, so that it can be tried. None is advised."""
    file_keys = {key: file_key for file_key, key in mapping.items()}
    messages_key = file_keys.get("messages", "")
    role_key = file_keys.get("role", "role")
    roles = []
    for row in rows:
        messages = row.get(messages_key)
        if not isinstance(messages, list):
            continue
        for message in messages:
            if isinstance(message, dict) and isinstance(message.get(role_key), str):
                roles.append(message[role_key])
    stand_ins = {}
    for role in roles:
        if squeezed(role) not in ROLES and role not in source.role_names:
            stand_ins[role] = "user" if role == roles[0] else "assistant"
    return stand_ins


def _try_to_read(rows: list[Row], context: Context) -> Record | None:
    """Return the rows' first record that has an answer, if hardly any is rejected and only metadata is left unread."""
    ledger = context.ledger
    records = []
    rejects = 0
    for row in rows:
        try:
            record = parse_alone(row, context)
        except Skip:
            continue
        except Reject:
            rejects += 1
            if rejects > len(rows) // 10:
                return None
            continue
        if _may_hold_a_judgement(ledger.unread_items()):
            return None
        ledger.count_record(record, file="", line=0, is_log=False)
        records.append(record)
    if not all(report.is_metadata for report in key_reports(Tally(keys=ledger.counts))):
        return None
    return next(filter(_has_answer, records), None)


def _may_hold_a_judgement(unread: list[tuple[str, object]]) -> bool:
    """Return whether an unread key, or a key within one, may say how good the answer is."""
    for key, value in unread:
        for path in leaves_of({key: value}):
            if any(isinstance(step, str) and looks_like_judgement(step) for step in path):
                return True
    return False


def _has_answer(record: Record) -> bool:
    return not isinstance(record, Chat) or any(message.role == "assistant" for message in record.messages)


def _describe_record(record: Record) -> str:
    if isinstance(record, Document):
        return f"the document {_quote(record.prompt)}"
    if not isinstance(record, Chat):
        return "token ids"
    messages = record.messages
    scores = {len(messages) + answer.start: answer.score for answer in record.answers or ()}
    descriptions = []
    for index, message in enumerate(messages[:_MOST_MESSAGES_SHOWN]):
        speaker = message.role
        if index in scores:
            speaker += f" (scored {scores[index]:g})"
        elif message.role == "assistant" and message.weight != 0 and not scores:
            speaker += " (trained)"
        descriptions.append(f"{speaker}: {_quote(message.content)}")
    description = ", ".join(descriptions)
    if len(messages) > _MOST_MESSAGES_SHOWN:
        description += " and more"
    return description


def _quote(text: str) -> str:
    shown = text[:_MOST_CHARACTERS_SHOWN]
    if len(text) > _MOST_CHARACTERS_SHOWN:
        shown += "…"
    return unless_secret(repr(shown), text)
