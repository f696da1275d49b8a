"""Advice for records that no format reads. A mapping is tried on the first records before it is given."""

import json
import shlex
from collections.abc import Callable, Iterator
from typing import Any

from raysft.accounting.secrets import unless_secret
from raysft.accounting.tally import Tally
from raysft.errors import Reject, Skip
from raysft.files import redact
from raysft.formats.advice import meaning_of
from raysft.formats.context import Context, context_of
from raysft.formats.ledger import yaml_key
from raysft.formats.left_behind import is_image
from raysft.formats.scored.verdict_keys import LABELS, VERDICT_WORDS, name_words
from raysft.formats.sessions.logs import is_event
from raysft.formats.unread import unread
from raysft.formats.values import Row
from raysft.objectives import OBJECTIVES
from raysft.reading.gathering.kinds import BY_FILE, SESSION_IDS, id_text, value_under
from raysft.reading.spellings import OUTCOME_KEYS, ROLES, SCORE_KEYS, squeezed
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source
from raysft.types import Chat, Document, Record

Mapping = dict[str, str]
Path = tuple[Any, ...]
"""The keys that lead to a value within a row."""
Parse = Callable[[Any, Context], Record]

_JUDGING_WORDS = VERDICT_WORDS.union(SCORE_KEYS, OUTCOME_KEYS, ["scores", "ratings", "rewards", "grade", "feedback"])
_BETTER_WORDS = frozenset(["chosen", "good", "better", "best", "preferred", "positive", "pos", "correct", "accepted"])
_MOST_LEVELS = 10
_MOST_PATHS = 16
_GROUP = 'def edit(group): return {"messages": [{"role": ..., "content": ...} for row in group["rows"]]}'
_CALL_WORDS = frozenset(["call", "calls"])


def advice_on(refused: Row, first: list[Row], source: Source, recipe: Recipe, parse: Parse) -> str:
    """What to do about rows like this one: a mapping that reads them whole, or else a transform to fill in.

    `first` are the first rows of its file. If most of those are read, this one is merely damaged, and gets no advice.
    """
    context = context_of(source, recipe)
    if 2 * sum(_is_read(row, context, parse) for row in first) > len(first):
        return ""
    rows = [row for row in first if row.keys() == refused.keys()] or [refused]
    row = context.keys.respelled(rows[0])
    if is_event(row):
        key = _session_key(rows) or BY_FILE
        return f'It is one event of a session. Give --group-by {key}; a transform then gets {{"rows": [...]}}.'
    scored = OBJECTIVES[context.recipe.objective].has_groups
    for mapping in _candidates(row, scored):
        roles = _stand_in_roles(rows, mapping, source)
        names = {"field_names": source.field_names | mapping, "role_names": source.role_names | roles}
        record = _tried(rows, context_of(source.model_copy(update=names), recipe), parse)
        if record:
            pairs = ", ".join(f"{yaml_key(theirs)}: {ours}" for theirs, ours in mapping.items())
            result = "Their roles then need names too" if roles else f"It gives {_shown(record)}"
            return f"In a --recipe, `field_names: {{{pairs}}}` reads the first records. {result}."
    return _transform(rows, source, context)


def advice_on_group(rows: list[Row], source: Source) -> str:
    """What to do about gathered rows that no format reads."""
    if source.transform:
        messages = '{"messages": [{"role": ..., "content": ...}, ...]}'
        advice = f"The transform gave rows that have {_listed(rows[0])}. Have it give `{messages}` instead."
        return f"no format has the keys of its rows. {advice}"
    key = shlex.quote(source.group_by or _session_key(rows) or BY_FILE)
    return f"no format has the keys of its rows. {_template(_GROUP, rows[0], source, f' --group-by {key}')}"


def _stand_in_roles(rows: list[Row], mapping: Mapping, source: Source) -> Mapping:
    """Meanings for the unknown roles in a mapped list of messages, so that it can be tried. They are never advised."""
    theirs = {ours: key for key, ours in mapping.items()}
    lists = [turns for row in rows if isinstance(turns := row.get(theirs.get("messages", "")), list)]
    found = [turn.get(theirs.get("role", "role")) for turns in lists for turn in turns if isinstance(turn, dict)]
    named = [role for role in found if isinstance(role, str)]
    unknown = [role for role in named if squeezed(role) not in ROLES and role not in source.role_names]
    return {role: "user" if role == named[0] else "assistant" for role in unknown}


def _is_read(row: Row, context: Context, parse: Parse) -> bool:
    try:
        parse(row, context)
    except Reject as refusal:
        return isinstance(refusal, Skip)
    return True


def _tried(rows: list[Row], context: Context, parse: Parse) -> Record | None:
    """The first record of the rows, if hardly any is rejected, and all that they leave unread is mere metadata."""
    records = []
    spare = len(rows) // 10
    tally = Tally()
    for row in rows:
        try:
            record = parse(row, context)
        except Skip:
            continue
        except Reject:
            spare -= 1
            if spare < 0:
                return None
            continue
        if any(_may_judge(path) for key, value in context.ledger.held() for path, _ in _leaves(value, (key,))):
            return None
        context.ledger.add_to(tally.keys, record, context.parsed_as, "", 0, is_log=False)
        records.append(record)
    if not all(entry["metadata"] for entry in unread(tally)):
        return None
    return next(filter(_has_answer, records), None)


def _has_answer(record: Record) -> bool:
    return not isinstance(record, Chat) or any(message.role == "assistant" for message in record.messages)


def _may_judge(path: Path) -> bool:
    return any(_JUDGING_WORDS.intersection(name_words(step)) for step in path if isinstance(step, str))


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Each value within objects that is no object itself, with the keys that lead to it."""
    if isinstance(value, dict) and len(path) < _MOST_LEVELS:
        for key, inner in value.items():
            yield from _leaves(inner, (*path, key))
    else:
        yield path, value


def _candidates(row: Row, scored: bool) -> Iterator[Mapping]:
    """Mappings that the names suggest, where one key alone can be each thing."""
    lists = [key for key, value in row.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    texts = [key for key, value in row.items() if isinstance(value, str) and meaning_of(key) != "metadata"]
    # One word under a name that says nothing may be a mere label.
    guesses = [_of_columns([key for key in texts if meaning_of(key) or len(row[key].split()) > 1], scored)]
    if len(lists) == 1 and meaning_of(lists[0]) != "rejected":
        guesses += [{lists[0]: "messages"}, {lists[0]: "messages"} | _of_turn(row[lists[0]][0], scored)]
    if len(texts) == 1 and meaning_of(texts[0]) == "text" and not lists and not scored:
        guesses.append({texts[0]: "text"})
    for guess in guesses:
        mapping = {theirs: ours for theirs, ours in guess.items() if theirs != ours}
        if mapping:
            yield mapping


def _of_columns(keys: list[str], scored: bool) -> Mapping:
    """An answer whose name has a letter or a number is one of several, and is never picked by its name."""
    meanings = {key: _meaning(key) for key in keys}

    def only(*wanted: str | None) -> str | None:
        found = next(filter(None, ([key for key in keys if meanings[key] == one] for one in wanted)), [])
        return found[0] if len(found) == 1 else None

    prompt, answer, worse = only("prompt", "context", "text"), only("chosen", "completion"), only("rejected")
    mapping = {key: meaning for meaning in ("system", "reasoning") if (key := only(meaning))}
    if not answer or worse:
        prompt = prompt or only(None)
    if prompt:
        mapping[prompt] = "prompt"
    if prompt and only("context") not in (None, prompt):
        mapping[str(only("context"))] = "context"
    if answer and worse:
        return mapping | {answer: "chosen", worse: "rejected"}
    return mapping | {answer: "completion"} if answer and not scored else mapping


def _meaning(key: str) -> str | None:
    found, meaning = name_words(key), meaning_of(key)
    if len(found) > 1 and not set(found).isdisjoint(LABELS):
        return "one of several"
    return "chosen" if _BETTER_WORDS.intersection(found) and meaning != "rejected" else meaning


def _of_turn(turn: Row, scored: bool) -> Mapping:
    texts = [key for key, value in turn.items() if isinstance(value, str) and meaning_of(key) != "metadata"]
    speakers = [key for key in turn if squeezed(str(turn[key])[:40]) in ROLES]
    said = [key for key in texts if key not in speakers]
    if len(speakers) == len(said) == 1:
        return {speakers[0]: "role", said[0]: "content"}
    return _of_columns(texts, scored)


def _shown(record: Record) -> str:
    if isinstance(record, Document):
        return f"the document {_quoted(record.prompt)}"
    if not isinstance(record, Chat):
        return "token ids"
    messages = record.messages
    scores = {len(messages) + answer.start: f"scored {answer.score:g}" for answer in record.answers or ()}
    turns = []
    for at, message in enumerate(messages[:6]):
        is_trained = message.role == "assistant" and message.weight != 0 and not scores
        mark = scores.get(at, "trained" * is_trained)
        turns.append(f"{message.role}{f' ({mark})' * bool(mark)}: {_quoted(message.content)}")
    return ", ".join(turns) + " and more" * (len(messages) > len(turns))


def _quoted(text: str) -> str:
    return unless_secret(repr(text if len(text) <= 60 else f"{text[:60]}…"), text)


def _session_key(rows: list[Row]) -> str | None:
    """A usual id that some of the rows share."""
    for key in SESSION_IDS:
        values = [value for row in rows if (value := id_text(value_under(row, key)))]
        if len(set(values)) < len(values):
            return next((own for own in rows[0] if squeezed(own) == squeezed(key)), key)
    return None


def _transform(rows: list[Row], source: Source, context: Context) -> str:
    """A transform of one line, which leaves open whatever would be a guess."""
    scored, paths = OBJECTIVES[context.recipe.objective].has_groups, _paths(rows[0])
    prompts = [path for path in paths if _meaning(str(path[-1])) == "prompt"]
    several = [path for path in paths if _meaning(str(path[-1])) == "one of several"]
    sides = [path for path in several if meaning_of(path[-1]) == "completion"]
    key = _session_key(rows)
    calls = [path for path, value in _leaves(rows[0], ()) if _may_be_calls(path, value)]
    if key and not (scored or sides or source.transform):
        return _template(_GROUP, rows[0], source, f" --group-by {shlex.quote(key)}")
    values = {"prompt": _code(prompts[0]) if len(prompts) == 1 else "..."}
    if len(sides) == 2:
        values |= {"response_a": _code(sides[0]), "response_b": _code(sides[1]), "winner": "..."}
    elif len(calls) == 1 and not scored:
        each_call = f'[{{"name": ..., "arguments": ...}} for call in {_code(calls[0])}]'
        values["completion"] = f'[{{"role": "assistant", "tool_calls": {each_call}}}]'
    else:
        values |= dict.fromkeys(["chosen", "rejected"] if scored else ["completion"], "...")
    images = [_code(path) for path, value in _leaves(rows[0], ()) if any(map(is_image, _as_list(value)))]
    if images:
        values = {"image": images[0] if len(images) == 1 else f"[{', '.join(images)}]"} | values
    body = ", ".join(f'"{key}": {value}' for key, value in values.items())
    flags = f" --objective {context.recipe.objective}" if scored else ""
    if source.transform:  # its rows are not the file's, so a new transform could not be written from them
        advice = f"The transform gave this row, which has {_listed(rows[0])}. Have it give `{{{body}}}` instead."
    else:
        advice = _template(f"def edit(row): return {{{body}}}", rows[0], source, flags)
    if any(_holds_objects(value) and path not in calls for path, value in _leaves(rows[0], ())):
        advice += " To make a record of each item of a list, return a list of them."
    if "winner" in values:
        return f"{advice} A `winner` is `first`, `second` or `tie`."
    return f"{advice} Where only the names differ, `field_names` in a --recipe does the same."


def _may_be_calls(path: Path, value: Any) -> bool:
    return _holds_objects(value) and not _CALL_WORDS.isdisjoint(name_words(str(path[-1])))


def _template(code: str, row: Row, source: Source, flags: str) -> str:
    return (
        f"Save this as edit.py, and fill in each `...`: `{code}`. A row has {_listed(row)}. "
        f"Then run `raysft inspect {shlex.quote(redact(source.path))}{flags} --transform edit.py:edit`."
    )


def _listed(row: Row) -> str:
    values = dict(_leaves(row, ()))
    paths = _paths(row)
    listed = ", ".join(_described(path, values[path]) for path in paths[:_MOST_PATHS])
    return f"{listed} and more" if len(paths) > _MOST_PATHS else listed


def _paths(row: Row) -> list[Path]:
    """The keys that lead to each of a row's values, with those of metadata last."""
    paths = [path for path, value in _leaves(row, ()) if value is not None and path]
    return sorted(paths, key=lambda path: meaning_of(str(path[-1])) == "metadata")


def _described(path: Path, value: Any) -> str:
    """A list is named as a whole, since code that took its first item would lose the others."""
    if _holds_objects(value):
        keys = ", ".join(_quoted_key(key) for key in list(value[0])[:_MOST_PATHS])
        return f"{_code(path)} (a list of objects with {keys})"
    if isinstance(value, list):
        return f"{_code(path)} (a list)"
    return _code(path)


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _code(path: Path) -> str:
    return "row" + "".join(f"[{_quoted_key(key)}]" for key in path)


def _quoted_key(key: Any) -> str:
    return f"{json.dumps(key, ensure_ascii=not str(key).isprintable()):.80}"
