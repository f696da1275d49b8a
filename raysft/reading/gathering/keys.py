"""This module works out the keys that tie a row to the other rows of its record, under each kind of grouping."""

import difflib
from dataclasses import dataclass, field

from raysft.errors import Reject, UsageError
from raysft.reading.gathering.kinds import Grouping, RawRow, id_text, is_message, value_under
from raysft.reading.spellings import Spellings

_ROWS_TO_FIND_THE_KEY = 1000
"""If none of this many first rows has the key of `group_by`, the key is misspelt."""


@dataclass
class KeyFinder:
    """A key finder is given the rows of a source in order, since a row's keys can depend on the rows before it."""

    grouping: Grouping
    spellings: Spellings
    _last_keyed_file: str = ""
    """This is the last file in which a row had a key of its own."""
    _last_streamed_file: str = ""
    """This is the last file with a turn of Claude Code's that names no parent, as in `stream-json`."""
    _unkeyed_rows: int = 0
    """This many rows were read before any had the grouping's key."""
    _columns_of_unkeyed_rows: dict[str, None] = field(default_factory=dict)

    def keys_of(self, file: str, row: object) -> list[bytes]:
        """Return a row's keys. Rows that share any key are one record, and a row with none stands alone."""
        by = self.grouping.by
        fields = row if isinstance(row, dict) else {}
        file_key = f"file {file}"
        if by == "key":
            keys = self._keys_by_value(file, row) if isinstance(row, dict) else []
        elif by == "claude-code":
            keys = self._claude_code_keys(file, file_key, fields)
        elif by == "codex":
            keys = [file_key, *_codex_ids(fields)]
        elif by == "pi":
            keys = [file_key, *_pi_ids(fields)]
        elif by == "folder" and file.rpartition("/")[2].startswith("event-"):  # a file for each event
            keys = [file.rpartition("/")[0]]
        else:
            keys = [file_key]
        return [key.encode(errors="surrogatepass") for key in keys]

    def is_in_sequence(self, file: str) -> bool:
        """Return whether each row of this file continues the one before."""
        return self.grouping.in_sequence or file == self._last_streamed_file

    def check_key_was_found(self) -> None:
        """Raise UsageError if no row so far has had the key that `group_by` names."""
        if self._last_keyed_file or not self._unkeyed_rows or not self.grouping.in_sequence:
            return
        key = self.grouping.key
        columns = list(self._columns_of_unkeyed_rows)
        close_columns = difflib.get_close_matches(key, columns, 1)
        suggestion = f" Did you mean `{close_columns[0]}`?" if close_columns else ""
        raise UsageError(
            f"`group_by` names `{key}`, which the first rows lack.{suggestion} They have: {', '.join(columns):.300}."
        )

    def _keys_by_value(self, file: str, row: RawRow) -> list[str]:
        value = id_text(value_under(row, self.grouping.key))
        if value is not None:
            self._last_keyed_file = file
            return [f"{file}\0{value}" if self.grouping.within_files else value]
        if not self._last_keyed_file:
            self._unkeyed_rows += 1
            self._columns_of_unkeyed_rows |= dict.fromkeys(map(str, row))
            if self._unkeyed_rows == _ROWS_TO_FIND_THE_KEY:
                self.check_key_was_found()
        if is_message(self.spellings.respelled(row)):
            raise Reject("missing_field", f"it is a message with no `{self.grouping.key}`. Fill that in.")
        return []

    def _claude_code_keys(self, file: str, file_key: str, row: RawRow) -> list[str]:
        ids = _claude_code_ids(row)
        if "message" in row and "parentUuid" not in row:
            self._last_streamed_file = file
        # A status line has no id, and goes with the first session of its file. The file's key ties the two.
        if not ids:
            return [file_key]
        if self._last_keyed_file != file:
            self._last_keyed_file = file
            return [*ids, file_key]
        return ids


def _claude_code_ids(row: RawRow) -> list[str]:
    """Return an entry's session and its own links, since a resumed session repeats its entries under a new id."""
    if row.get("type") == "fork-context-ref":  # a subagent that goes on from an entry of its parent's
        return [*_ids(row, "parentLastUuid"), f"{row.get('parentSessionId')} {row.get('agentId')}"]
    sessions = _ids(row, "session_id", "sessionId")
    if not sessions or not ("message" in row or "parentUuid" in row or "session_id" in row):
        return []
    return [f"{sessions[0]} {row.get('agentId')}", *_ids(row, "parentUuid", "uuid")]


def _codex_ids(row: RawRow) -> list[str]:
    """Return a session's id and its parent's, since a fork repeats the history of its parent, or points into it."""
    if row.get("type") != "session_meta":
        return []
    keys = ("payload.id", "payload.forked_from_id", "payload.history_base.thread_id")
    ids = [id_text(value_under(row, key)) for key in keys]
    return [text for text in ids if text]


def _pi_ids(row: RawRow) -> list[str]:
    """Return a session's id and its parent's, whose history a fork repeats. A parent's file is `TIME_ID.jsonl`."""
    if row.get("type") != "session":
        return []
    parent_files = _ids(row, "parentSession", "branchedFrom")
    parent_ids = [path.removesuffix(".jsonl").rpartition("Z_")[2] for path in parent_files]
    return _ids(row, "id") + parent_ids


def _ids(row: RawRow, *keys: str) -> list[str]:
    return [str(row[key]) for key in keys if row.get(key)]
