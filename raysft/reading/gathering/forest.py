"""Rebuild the trees of OpenAssistant's flat table, which has a message in each row.

`records.py` stores each row under its own id and its parent's, and later hands back each group of linked rows. A tree
becomes one record, at the line of its root. A branch whose parent is missing becomes one refusal, and so does each row
that is malformed, repeats an id or is in a cycle.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import orjson

from raysft.errors import Reject, Skip
from raysft.reading.decode import to_json
from raysft.reading.excerpts import NumberedRow
from raysft.reading.gathering.kinds import id_text
from raysft.reading.gathering.links import depth_first
from raysft.reading.gathering.table import Keyed, StoredRow
from raysft.reading.spellings import Spellings


class _Message(NamedTuple):
    id: str
    parent_id: str | None
    file: str
    line: int
    json: bytes

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


def refusal_at(file: str, line: int, refusal: Reject) -> StoredRow:
    """Return a refused record as a line of an excerpt of gathered records."""
    fields: dict[str, Any] = {"reason": refusal.reason, "detail": refusal.detail}
    if isinstance(refusal, Skip):
        fields["skipped"] = True
    return StoredRow(file, line, orjson.dumps([line, fields]))


def linked_rows(file: str, rows: Iterable[NumberedRow], keys: Spellings) -> Iterator[Keyed]:
    """Yield each row under its own id and its parent's.

    The stored data has two lines: those ids, and then the row. A refusal has one line, and no ids.
    """
    for line, row in rows:
        try:
            message = _read_message(file, line, row, keys)
        except Reject as refusal:
            yield refusal_at(file, line, refusal), []
            continue
        ids = [message.id.encode()]
        if message.parent_id is not None:
            ids.insert(0, message.parent_id.encode())
        yield StoredRow(file, line, orjson.dumps([message.id, message.parent_id]) + b"\n" + message.json), ids


def _read_message(file: str, line: int, row: Any, keys: Spellings) -> _Message:
    if isinstance(row, Reject):
        raise row
    row = keys.respelled(row) if isinstance(row, dict) else {}
    for key in ("message_id", "parent_id"):
        if not isinstance(row.get(key), str | int | float | None):
            raise Reject("wrong_type", "`message_id` and `parent_id` are each a string or a number.")
    message_id = id_text(row.get("message_id"))
    if message_id is None:
        raise Reject("missing_field", "a row of the flat table needs a `message_id`.")
    try:
        # The row is written three levels deep, as it will stand in its record, so that it is sure to parse again.
        row_json = to_json([[[row]]])[3:-3]
    except (ValueError, TypeError, RecursionError) as error:
        raise Reject("invalid_row", f"a value cannot be read: {error}.") from None
    return _Message(message_id, id_text(row.get("parent_id")), file, line, row_json)


def trees_of(rows: list[StoredRow]) -> Iterator[StoredRow]:
    """Yield the records of a group of rows that are linked to each other."""
    is_refusal = b"\n" not in rows[0].data
    if is_refusal:
        yield rows[0]
        return

    messages: dict[str, _Message] = {}
    for row in rows:
        ids, _, row_json = row.data.partition(b"\n")
        message_id, parent_id = orjson.loads(ids)
        if message_id in messages:
            detail = f"message {message_id:.80} is also at {messages[message_id].place}. Remove one."
            yield refusal_at(row.file, row.line, Reject("duplicate_id", detail))
        else:
            messages[message_id] = _Message(message_id, parent_id, row.file, row.line, row_json)

    branches: dict[str, list[_Message]] = {}  # by the id of the topmost message
    branch_of: dict[str, list[_Message]] = {}  # by the id of any message that is in one
    for link in depth_first({message.id: message.parent_id for message in messages.values()}):
        if link.parent < 0:
            branch = branches[link.id] = []
        branch_of[link.id] = branch
    in_cycles: list[_Message] = []
    for message in messages.values():  # a record lists its messages in file order
        branch_of.get(message.id, in_cycles).append(message)

    for top_id, branch in branches.items():
        yield _record_of(messages[top_id], branch)
    for message in in_cycles:
        cycle = Reject("cycle", "its chain of `parent_id` runs in a circle and reaches no root.")
        yield refusal_at(message.file, message.line, cycle)


def _record_of(top: _Message, branch: list[_Message]) -> StoredRow:
    if top.parent_id is None:
        table = [[message.place, message.id, message.parent_id, orjson.Fragment(message.json)] for message in branch]
        return StoredRow(top.file, top.line, orjson.dumps([top.line, table]))
    detail = f"its parent {top.parent_id:.80} is in none of the source's files. Add the file that has it."
    replies = [message.place for message in branch if message is not top]
    if replies:
        detail += f" Its replies go with it: {', '.join(replies)}"
    return refusal_at(top.file, top.line, Reject("orphan", detail))
