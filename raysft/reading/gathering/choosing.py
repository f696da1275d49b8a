"""This module decides from a file's first rows whether they must be gathered into records, and by which grouping."""

from collections.abc import Callable, Iterable
from itertools import islice

from raysft.objectives import OBJECTIVES
from raysft.reading.excerpts import HEAD_ROWS, Excerpt, first_rows
from raysft.reading.gathering import kinds
from raysft.reading.gathering.kinds import BY_FILE, FLAT_TABLE, SESSION_IDS, Grouping, RawRow, id_text, value_under
from raysft.reading.spellings import Spellings, squeezed
from raysft.recipe.reading import ReadOptions
from raysft.recipe.source import Source

_SPAN_IDS = ("session_id", "trace_id", "context.trace_id")
_ROWS_TO_FIND_A_REPEAT = 256
_LOG_GROUPINGS: dict[Callable[[RawRow], bool], Grouping] = {
    kinds.is_claude_code: Grouping("claude-code", in_sequence=False),
    kinds.is_codex: Grouping("codex"),
    kinds.is_pi: Grouping("pi"),
    kinds.is_openhands: Grouping("file"),
    kinds.is_openhands_sdk: Grouping("folder"),
}


def choose_grouping(
    excerpts: Iterable[Excerpt], source: Source, recipe: ReadOptions, max_bytes: int | None = None
) -> Grouping | None:
    """Return the grouping of a file that starts with these excerpts, or None if each of its rows is a record.

    It reads at most a few hundred rows, from about `max_bytes` at most.
    """
    options = recipe.for_source(source)
    unread_rows = (row for row in first_rows(excerpts, recipe.limits, max_bytes) if isinstance(row, dict))
    rows = list(islice(unread_rows, HEAD_ROWS))
    spellings = Spellings(options.field_names)
    respelled = [spellings.respelled(row) for row in rows]

    looks_like_table = options.format in (None, "openassistant") and _is_flat_table(respelled)
    user_gathers = source.group_by and source.transform
    if (looks_like_table or options.format == "openassistant-table") and not user_gathers:
        return FLAT_TABLE
    if source.group_by:
        return _parse_group_by(source.group_by)
    if source.transform or not rows:  # a transform gets the file's own rows, unless `group_by` says otherwise
        return None

    for is_event, grouping in _LOG_GROUPINGS.items():
        if any(is_event(row) for row in rows if "messages" not in row):
            return grouping
    if kinds.is_span(rows[0]) or kinds.is_observation(rows[0]):
        trace_key = _first_filled_key(rows, _SPAN_IDS)
        return Grouping("key", trace_key, in_sequence=False) if trace_key else None

    session_key = _find_session_key(rows, options.ignore_keys)
    if options.format in (None, "messages", "sharegpt") and _are_messages(respelled, has_id=session_key is not None):
        return Grouping("key", session_key) if session_key else Grouping("file")
    if not session_key or options.format or OBJECTIVES[recipe.objective].has_groups:
        return None
    if not _holds_history(respelled[0]):
        return None

    # Each row holds a whole chat so far. They are gathered if they log a model's responses, or if a session recurs.
    rows += islice(unread_rows, _ROWS_TO_FIND_A_REPEAT)
    logs_responses = any(key in respelled[0] for key in ("response", "choices", "model_output"))
    is_sure = logs_responses or _repeats_a_value(rows, session_key)
    return Grouping("key", session_key, in_sequence=False, needs_repeat=not is_sure)


def _parse_group_by(group_by: str) -> Grouping:
    if group_by == BY_FILE:
        return Grouping("file")
    key = group_by.removeprefix(f"{BY_FILE},")
    return Grouping("key", key.strip(), within_files=key != group_by)


def _is_flat_table(rows: list[RawRow]) -> bool:
    are_linked = any("message_id" in row and ("parent_id" in row or "message_tree_id" in row) for row in rows)
    are_whole = any(not row.keys().isdisjoint(("replies", "prompt", "messages", "conversations")) for row in rows)
    return are_linked and not are_whole


def _are_messages(rows: list[RawRow], has_id: bool) -> bool:
    """Return whether most of the rows are single messages."""
    messages = [row for row in rows if kinds.is_message(row)]
    if 2 * len(messages) <= len(rows):
        return False
    # A `type` or an `author` may class a document, as by a human or by an AI, so it counts only beside a chat's id.
    return has_id or any(kinds.role_key(message) not in ("type", "author") for message in messages)


def _holds_history(row: RawRow) -> bool:
    if any(isinstance(row.get(key), dict) for key in ("request", "body", "params", "model_input")):
        return True
    return "messages" in row or any(isinstance(row.get(key), list) for key in ("conversations", "input", "contents"))


def _find_session_key(rows: list[RawRow], ignore_keys: list[str]) -> str | None:
    ignored = {squeezed(key) for key in ignore_keys}
    return _first_filled_key(rows, [key for key in SESSION_IDS if squeezed(key.partition(".")[0]) not in ignored])


def _first_filled_key(rows: list[RawRow], keys: Iterable[str]) -> str | None:
    for key in keys:
        if any(id_text(value_under(row, key)) for row in rows):
            return key
    return None


def _repeats_a_value(rows: list[RawRow], key: str) -> bool:
    ids = [id_text(value_under(row, key)) for row in rows]
    filled_ids = [text for text in ids if text]
    return len(set(filled_ids)) < len(filled_ids)
