"""This module recognizes the rows that are only a part of a record: one message, or one event of an agent's log.

It also defines Grouping, which says what such rows have in common. `choosing` picks a file's grouping with these tests,
and the readers of logs use them to tell the kinds of log apart.
"""

from dataclasses import dataclass
from typing import Any, Literal

from raysft.reading.decode import to_json
from raysft.reading.spellings import ROLES, squeezed

RawRow = dict[str, Any]

BY_FILE = "__file__"
"""This `group_by` makes each file one record. With a comma and a key after it, the key counts within each file."""
SESSION_IDS = (
    *("session_id", "conversation_id", "thread_id", "chat_id", "dialog_id", "dialogue_id", "conv_id", "convo_id"),
    *("episode_id", "trajectory_id", "trace_id", "metadata.session_id", "metadata.conversation_id"),
)
_ROLE_KEYS = ("role", "from", "speaker", "sender", "author", "type")
_TEXT_KEYS = frozenset(["content", "text", "value", "parts", "tool_calls", "message", "utterance"])
_ITEM_TYPES = ("reasoning", "function_call", "function_call_output")
_WHOLE_RECORD_KEYS = frozenset(
    """messages conversations replies prompt instruction question query input chosen completion response output
    answer""".split()  # noqa: SIM905
)
"""A row with one of these keys is a record by itself."""
_CLAUDE_STATUS_TYPES = ("summary", "file-history-snapshot", "queue-operation")
_CODEX_TYPES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_OBSERVATION_TYPES = ("GENERATION", "SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EMBEDDING", "GUARDRAIL")


@dataclass(frozen=True)
class Grouping:
    """A grouping says what the rows of one record share. A source's files with one grouping are gathered together."""

    by: Literal["key", "file", "folder", "parent", "claude-code", "codex", "pi"]
    key: str = ""
    """With `by="key"`, the rows of a record have the same value under this key."""
    in_sequence: bool = True
    """Each row continues the one before, so a record ends at a row that cannot be read."""
    within_files: bool = False
    """Rows from two files never belong to one record."""
    needs_repeat: bool = False
    """The grouping applies only if some file of the source is seen to repeat a value of the key."""


FLAT_TABLE = Grouping("parent", in_sequence=False)
"""This is the grouping of OpenAssistant's flat table, in which each row names its parent."""


def is_claude_code(row: RawRow) -> bool:
    if row.get("type") in _CLAUDE_STATUS_TYPES:
        return not row.keys().isdisjoint(("leafUuid", "messageId", "sessionId"))
    if row.get("type") == "fork-context-ref":
        return "parentLastUuid" in row
    if "agentType" in row and "type" not in row:  # the `.meta.json` beside a subagent's log
        return row.keys() <= {"agentType", "description"} or ("toolUseId" in row and _WHOLE_RECORD_KEYS.isdisjoint(row))
    if row.get("type") in ("user", "assistant") and isinstance(row.get("message"), dict):
        return "content" in row["message"]
    is_streamed = "session_id" in row and ("parent_tool_use_id" in row or "subtype" in row)
    return "type" in row and (is_streamed or "parentUuid" in row or ("sessionId" in row and "uuid" in row))


def is_codex(row: RawRow) -> bool:
    return (row.get("type") in _CODEX_TYPES and "payload" in row) or row.get("record_type") == "state"


def is_pi(row: RawRow) -> bool:
    if row.get("type") == "session":
        return "id" in row and "cwd" in row
    has_message = isinstance(row.get("message"), dict) and "role" in row["message"]
    return row.get("type") == "message" and has_message and "id" in row and "parentId" in row


def is_openhands(row: RawRow) -> bool:
    if row.get("source") not in ("user", "agent", "environment"):
        return False
    return ("action" in row and "args" in row) or ("observation" in row and "extras" in row)


def is_openhands_sdk(row: RawRow) -> bool:
    return str(row.get("kind")).endswith("Event") and row.get("source") in ("user", "agent", "environment")


def is_span(row: RawRow) -> bool:
    has_id = any(value_under(row, key) for key in ("span_id", "context.span_id"))
    return has_id and isinstance(row.get("attributes"), dict | list)


def is_observation(row: RawRow) -> bool:
    return row.get("type") in _OBSERVATION_TYPES and ("traceId" in row or "trace_id" in row)


def role_key(row: RawRow) -> str | None:
    """If a respelled row is one message, return the key that names its speaker. Otherwise return None."""
    if _TEXT_KEYS.isdisjoint(row) or not _WHOLE_RECORD_KEYS.isdisjoint(row):
        return None
    if isinstance(row.get("role"), str):
        return "role"
    return next((key for key in _ROLE_KEYS if squeezed(str(row.get(key))[:40]) in ROLES), None)


def is_message(row: RawRow) -> bool:
    return role_key(row) is not None or row.get("type") in _ITEM_TYPES


def value_under(row: RawRow, key: str) -> Any:
    """Return the value of a key in any spelling, or None if the row lacks it. The key may be a path: `meta.session`."""
    if key in row:
        return row[key]
    wanted = squeezed(key)
    for row_key, value in row.items():
        if squeezed(str(row_key)) == wanted:
            return value
    outer_key, _, inner_key = key.partition(".")
    if not inner_key:
        return None
    outer = value_under(row, outer_key)
    return value_under(outer, inner_key) if isinstance(outer, dict) else None


def id_text(value: Any) -> str | None:
    """Return an id as text, or None if it is empty."""
    if isinstance(value, dict | list):
        return to_json(value).decode()
    text = str(value).strip().removesuffix(".0")  # a column of whole numbers with gaps is often saved as floats
    return None if text.lower() in ("", "none", "null", "nan") else text
