"""The messages of a whole batch of rows, in arrays. `parsing.py` builds its chats from them.

A message is its kind, which is a number for its `MessageKind`, its content, and its details. Details are the cells that
follow the content: reasoning, calls, a name or an id. A message is unfit if only the row parser can read it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from operator import is_
from typing import Any

import numpy as np

from raysft.errors import Reject
from raysft.formats.chat.calls.declared import is_plainly_right
from raysft.formats.chat.calls.tools import calls_of
from raysft.formats.chat.weights import weight_of
from raysft.formats.columns.chats import MessageKind
from raysft.formats.columns.keys import MessageKeys
from raysft.formats.context import Context
from raysft.formats.nulls import may_have_null
from raysft.ragged import Flags, Indices, Objects, flags_of, lengths_of, objects, owners_of

UNFIT = 0
"""The kind of a message whose row is left to the row parser."""
_DETAILS = ("weight", "reasoning", "tool_calls", "name", "tool_call_id")


class KindTable:
    """It gives a number to each kind of message in a batch."""

    def __init__(self) -> None:
        self.kinds = [MessageKind("")]  # the first stands for UNFIT
        self._numbers: dict[MessageKind, int] = {}

    def number(self, kind: MessageKind) -> int:
        if kind not in self._numbers:
            self._numbers[kind] = len(self.kinds)
            self.kinds.append(kind)
        return self._numbers[kind]

    def have_role(self, numbers: Indices, role: str) -> Flags:
        return flags_of(kind.role == role for kind in self.kinds)[numbers]

    def have_calls(self, numbers: Indices) -> Flags:
        return flags_of(kind.calls for kind in self.kinds)[numbers]

    def as_context(self, numbers: Indices) -> Indices:
        """Return the kinds that these messages have once their answers are not trained."""
        new_numbers = [UNFIT]
        for kind in self.kinds[1:]:
            if kind.role == "assistant":
                kind = kind._replace(weight=0.0)
            new_numbers.append(self.number(kind))
        return np.array(new_numbers)[numbers]


@dataclass
class Messages:
    """Each array has an element for each message. The messages are in the order of their rows."""

    rows: Indices
    """The index of each message's row."""
    kinds: Indices
    contents: Objects
    details: Objects
    """A list of cells for each message, or None."""
    metadata: dict[str, Objects] = field(default_factory=dict)

    @classmethod
    def of_texts(cls, texts: Sequence[str | None], kind: int) -> "Messages":
        """Return a message of this kind for each row whose text is not empty."""
        rows = np.flatnonzero(flags_of(texts))
        return cls(rows, np.full(len(rows), kind), objects(texts)[rows], np.full(len(rows), None))

    def select(self, chosen: Indices | Flags) -> "Messages":
        metadata = {key: values[chosen] for key, values in self.metadata.items()}
        return Messages(self.rows[chosen], self.kinds[chosen], self.contents[chosen], self.details[chosen], metadata)

    def are_first(self) -> Flags:
        """Return whether each message is the first of its row."""
        return np.diff(self.rows, prepend=-1) != 0

    def are_last(self) -> Flags:
        """Return whether each message is the last of its row."""
        return np.diff(self.rows, append=-1) != 0


def merge_by_row(parts: Sequence[Messages]) -> Messages:
    """Return, row by row, the row's messages in the first part, then those in the second, and so on."""
    if len(parts) == 1:
        return parts[0]
    metadata = {}
    for key in dict.fromkeys(key for part in parts for key in part.metadata):
        metadata[key] = np.concatenate([part.metadata.get(key, np.full(len(part.rows), None)) for part in parts])
    merged = Messages(
        rows=np.concatenate([part.rows for part in parts]),
        kinds=np.concatenate([part.kinds for part in parts]),
        contents=np.concatenate([part.contents for part in parts]),
        details=np.concatenate([part.details for part in parts]),
        metadata=metadata,
    )
    return merged.select(np.argsort(merged.rows, kind="stable"))


def parse_lists(lists: Sequence[list[Any] | None], keys: MessageKeys, table: KindTable, context: Context) -> Messages:
    """Return the messages in each row's list of structs."""
    structs_by_row = [structs or () for structs in lists]
    structs = list(chain.from_iterable(structs_by_row))
    column = keys.struct_type.column
    roles = column(structs, keys.role)
    kind_by_role = {
        role: table.number(MessageKind(context.plain_roles[role])) for role in context.plain_roles.keys() & roles
    }
    messages = Messages(
        rows=owners_of(lengths_of(structs_by_row)),
        kinds=np.fromiter(map(kind_by_role.get, roles, repeat(UNFIT)), np.int64, len(roles)),
        contents=objects(column(structs, keys.content)),
        details=np.full(len(structs), None),
        metadata={key: objects(column(structs, key)) for key in keys.metadata},
    )
    detail_columns = {detail: objects(column(structs, key)) for detail, key in keys.details.items()}
    has_odd_role = (messages.kinds == UNFIT).any()
    if has_odd_role and "tool_calls" not in detail_columns and not context.mapped_roles:
        detail_columns["tool_calls"] = _take_sharegpt_calls(messages, roles, table)
    if detail_columns:
        _add_details(messages, detail_columns, table, context)
    messages.kinds[_are_none(messages.contents)] = UNFIT
    return messages


def _are_none(values: Objects) -> Flags:
    return flags_of(map(is_, values, repeat(None)))


def _take_sharegpt_calls(messages: Messages, roles: list[str | None], table: KindTable) -> Objects:
    """Make each of ShareGPT's `function_call` turns the assistant's. Return their JSON as a column of `tool_calls`."""
    tool_calls = np.full(len(roles), None)
    for index in np.flatnonzero(messages.kinds == UNFIT).tolist():
        text = messages.contents[index]
        if roles[index] == "function_call" and text and text[0] in "[{" and text[-1] in "]}":
            messages.kinds[index] = table.number(MessageKind("assistant"))
            messages.contents[index] = None
            tool_calls[index] = text
    return tool_calls


def _add_details(messages: Messages, detail_columns: dict[str, Objects], table: KindTable, context: Context) -> None:
    """Set the kind and the details of each message that has more than a role and a content."""
    is_plain = np.ones(len(messages.rows), bool)
    for values in detail_columns.values():
        is_plain &= _are_none(values)
    indices = np.flatnonzero(~is_plain & (messages.kinds != UNFIT))
    roles = [table.kinds[number].role for number in messages.kinds[indices].tolist()]
    columns = [detail_columns[detail][indices] if detail in detail_columns else repeat(None) for detail in _DETAILS]
    new_kinds = []
    for index, role, weight, reasoning, calls, name, call_id in zip(indices.tolist(), roles, *columns, strict=False):
        try:
            kind, details = _kind_and_details(role, weight, reasoning, calls, name, call_id, context)
        except (_Unfit, Reject, RecursionError):
            new_kinds.append(UNFIT)
            continue
        new_kinds.append(table.number(kind))
        messages.details[index] = details or None
        if kind.calls and messages.contents[index] is None:
            messages.contents[index] = ""
    messages.kinds[indices] = new_kinds


class _Unfit(Exception):
    """There is something to report about a message, which only the row parser can do."""


def _kind_and_details(
    role: str,
    weight: float | None,
    reasoning: str | None,
    tool_calls: list[Any] | str | None,
    name: str | None,
    call_id: str | None,
    context: Context,
) -> tuple[MessageKind, list[Any]]:
    if (reasoning or tool_calls) and role != "assistant":
        raise _Unfit
    details: list[Any] = []
    if reasoning:
        details.append(reasoning)
    calls_have_ids = []
    if tool_calls:
        context.ledger.clear()
        for call in calls_of("tool_calls", tool_calls, context):
            arguments = call["function"]["arguments"]
            if context.ledger.unread_items() or type(arguments) is not dict or may_have_null(arguments):
                raise _Unfit
            calls_have_ids.append("id" in call)
            if "id" in call:
                details.append(call["id"])
            details += (call["function"]["name"], arguments)
    extra_keys = []
    if name:
        extra_keys.append("name")
        details.append(name)
    if call_id:
        extra_keys.append("tool_call_id")
        details.append(call_id)
    if weight is not None:
        weight = weight_of("weight", weight) + 0.0  # this turns -0.0 into 0.0, which would share its kind
    return MessageKind(role, weight, bool(reasoning), tuple(calls_have_ids), tuple(extra_keys)), details


def rows_with_odd_calls(messages: Messages, table: KindTable, tools: list[Sequence[Any]]) -> list[int]:
    """Return the rows in which a call may not fit the row's `tools`, or the results are not in the calls' order."""
    is_call_or_result = flags_of(kind.calls or kind.role == "tool" for kind in table.kinds)
    steps = messages.select(is_call_or_result[messages.kinds])
    odd_rows = []
    waiting_calls: list[tuple[str | None, str, Any]] = []
    for row, number, details in zip(steps.rows.tolist(), steps.kinds.tolist(), steps.details, strict=True):
        kind = table.kinds[number]
        if kind.calls:
            waiting_calls = _calls_in(kind, details)
            # Either no call has an id, or each has one of its own.
            is_odd = any(kind.calls) and len({call_id for call_id, _, _ in waiting_calls} - {None}) < len(waiting_calls)
            for _, name, arguments in waiting_calls:
                if tools[row] and not is_plainly_right(name, arguments, tools[row]):
                    is_odd = True
        elif waiting_calls:
            call_id, name, _ = waiting_calls.pop(0)
            result = dict(zip(kind.extra, details or (), strict=True))
            names_another_tool = call_id is None and result.get("name", name) != name
            is_odd = result.get("tool_call_id") != call_id or names_another_tool
        else:
            is_odd = True  # a result that no call waits for
        if is_odd:
            odd_rows.append(row)
    return odd_rows


def _calls_in(kind: MessageKind, details: list[Any]) -> list[tuple[str | None, str, Any]]:
    """Return the id, the name and the arguments of each of a message's calls. Plain tuples are quicker to make."""
    cells = iter(details)
    if kind.has_reasoning:
        next(cells)
    calls = []
    for has_id in kind.calls:
        call_id = next(cells) if has_id else None
        name = next(cells)
        arguments = next(cells)
        calls.append((call_id, name, arguments))
    return calls
