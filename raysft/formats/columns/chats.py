"""Chats in columns, and the batch in which they travel with the records that are not in columns.

A chat in columns is a skeleton and its cells. A cell is one of its values: a text, a name, a JSON object or a score.
The skeleton is all the rest, such as the roles of its messages. Many chats have the same skeleton, so later stages work
once for each skeleton, and keep the cells of all the chats in one array.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from raysft.errors import Reject
from raysft.ragged import (
    Flags,
    Indices,
    Objects,
    bounds_of,
    flags_of,
    interleaved,
    items_of,
    lengths_of,
    objects,
    repeated,
    starts_of,
)
from raysft.types import Answer, Chat, Entry, Message, trained_turns


class Cell(IntEnum):
    """What a cell holds."""

    CONTENT = 0
    REASONING = 1
    NAME = 2
    """A name or an id."""
    OBJECT = 3
    """A tool's schema, or a call's arguments."""
    SCORE = 4


class MessageKind(NamedTuple):
    """A message without its cells."""

    role: str
    weight: float | None = None
    has_reasoning: bool = False
    calls: tuple[bool, ...] = ()
    """For each call, whether it has an id."""
    extra: tuple[str, ...] = ()
    """Which of `name` and `tool_call_id` it has."""

    def cells(self) -> list[Cell]:
        """Return what each cell of such a message holds, in order."""
        cells = [Cell.CONTENT]
        if self.has_reasoning:
            cells.append(Cell.REASONING)
        for has_id in self.calls:
            if has_id:
                cells.append(Cell.NAME)
            cells += [Cell.NAME, Cell.OBJECT]
        return cells + [Cell.NAME] * len(self.extra)


@dataclass(frozen=True)
class Skeleton:
    """A chat without its cells. The cells come in this order: those of each message, the tools, and the scores."""

    messages: tuple[MessageKind, ...]
    tools: int = 0
    """The number of tools."""
    is_pair: bool = False
    """The last two messages are scored answers to the one before them."""
    only_last: bool | None = None

    @cached_property
    def cells(self) -> Indices:
        """What each of its cells holds, as the number of a `Cell`."""
        cells_by_kind = {kind: kind.cells() for kind in set(self.messages)}
        cells = [cell for kind in self.messages for cell in cells_by_kind[kind]]
        cells += [Cell.OBJECT] * self.tools
        if self.is_pair:
            cells += [Cell.SCORE, Cell.SCORE]
        return np.array(cells, np.int64)

    @cached_property
    def answer_cells(self) -> dict[bool, Indices]:
        """The indices of the cells that hold its trained turns' contents, by whether only the last turn is trained."""
        chat = self.chat(range(len(self.cells)))  # each text of this chat is the index of its cell
        answer_cells = {}
        for trains_last in (False, True):
            cells = [chat.messages[turn].content for turn in trained_turns(chat, trains_last)]
            answer_cells[trains_last] = np.array(cells, np.int64)
        return answer_cells

    def chat(self, cells: Iterable[Any]) -> Chat:
        """Return the chat that this skeleton makes with these cells."""
        next_cell = iter(cells).__next__
        messages = []
        for parent, kind in enumerate(self.messages, start=-1):
            message = Message(kind.role, next_cell(), parent, kind.weight)
            if kind.has_reasoning:
                message.reasoning = next_cell()
            if kind.calls:
                message.tool_calls = []
                for has_id in kind.calls:
                    call: dict[str, Any] = {}
                    if has_id:
                        call["id"] = next_cell()
                    call["type"] = "function"
                    call["function"] = {"name": next_cell(), "arguments": next_cell()}
                    message.tool_calls.append(call)
            if kind.extra:
                message.extra = {key: next_cell() for key in kind.extra}
            messages.append(message)
        chat = Chat(messages, only_last=self.only_last)
        if self.tools:
            chat.tools = [{"type": "function", "function": next_cell()} for _ in range(self.tools)]
        if self.is_pair:
            messages[-1].parent -= 1  # the rejected answer follows the prompt, and not the chosen answer
            chat.answers = [Answer(-2, 1, next_cell()), Answer(-1, 1, next_cell())]
        return chat


@dataclass
class ChatColumns:
    sources: Objects
    """Each chat's file."""
    lines: Indices
    skeletons: list[Skeleton]
    """The distinct skeletons."""
    skeleton_numbers: Indices
    """Each chat's index in `skeletons`."""
    cells: Objects
    """The cells of all the chats, end to end."""
    metadata: dict[str, Objects] = field(default_factory=dict)
    """Each chat's value under each key that no format reads. It is None where the chat has none."""
    message_metadata: dict[str, Objects] = field(default_factory=dict)
    """The same for each message of each chat."""

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def cell_counts(self) -> Indices:
        """The number of cells of each chat."""
        return np.array([len(skeleton.cells) for skeleton in self.skeletons], np.int64)[self.skeleton_numbers]

    @cached_property
    def message_counts(self) -> Indices:
        """The number of messages of each chat."""
        return np.array([len(skeleton.messages) for skeleton in self.skeletons], np.int64)[self.skeleton_numbers]

    @cached_property
    def cell_kinds(self) -> Indices:
        """What each cell holds, as the number of a `Cell`."""
        kinds, _ = repeated([skeleton.cells for skeleton in self.skeletons], self.skeleton_numbers)
        return kinds

    @cached_property
    def cell_lengths(self) -> Indices:
        """The characters of each cell that is a content or a reasoning. Other cells have 0."""
        is_text = self.cell_kinds <= Cell.REASONING
        lengths = np.zeros(len(self.cells), np.int64)
        lengths[is_text] = lengths_of(self.cells[is_text])
        return lengths

    def with_every_key(self) -> Chat:
        """Return an empty chat that has each key of their metadata, to ask whether a template reads any of them."""
        message = Message("user", "", -1, unread=dict.fromkeys(self.message_metadata))
        return Chat([message], unread=dict.fromkeys(self.metadata))

    def select(self, numbers: Indices) -> "ChatColumns":
        """Return the chats at these indices."""
        messages = items_of(self.message_counts, numbers)
        return ChatColumns(
            sources=self.sources[numbers],
            lines=self.lines[numbers],
            skeletons=self.skeletons,
            skeleton_numbers=self.skeleton_numbers[numbers],
            cells=self.cells[items_of(self.cell_counts, numbers)],
            metadata={key: values[numbers] for key, values in self.metadata.items()},
            message_metadata={key: values[messages] for key, values in self.message_metadata.items()},
        )

    def with_system(self, prompt: str) -> "ChatColumns":
        """Return the chats with this system prompt in front of each that does not open with one."""
        skeleton_lacks_system = flags_of(skeleton.messages[0].role != "system" for skeleton in self.skeletons)
        skeletons = list(self.skeletons)
        for number in np.flatnonzero(skeleton_lacks_system).tolist():
            skeleton = skeletons[number]
            skeletons[number] = replace(skeleton, messages=(MessageKind("system"), *skeleton.messages))
        lacks_system = skeleton_lacks_system[self.skeleton_numbers]
        first_cells = starts_of(self.cell_counts)[lacks_system]
        cells = np.insert(self.cells, first_cells, objects([prompt]))
        first_messages = starts_of(self.message_counts)[lacks_system]
        message_metadata = {
            key: np.insert(values, first_messages, objects([None])) for key, values in self.message_metadata.items()
        }
        return replace(self, skeletons=skeletons, cells=cells, message_metadata=message_metadata)

    def chats(self) -> list[Chat]:
        """Return each chat as the object that the row parser would give."""
        cells = self.cells.tolist()
        bounds = bounds_of(self.cell_counts).tolist()
        chats = [
            self.skeletons[number].chat(cells[start:end])
            for number, (start, end) in zip(self.skeleton_numbers.tolist(), pairwise(bounds), strict=True)
        ]
        _set_unread(chats, self.metadata)
        if self.message_metadata:
            _set_unread([message for chat in chats for message in chat.messages], self.message_metadata)
        return chats


def _set_unread(holders: Sequence[Chat | Message], metadata: dict[str, Objects]) -> None:
    for key, values in metadata.items():
        for holder, value in zip(holders, values, strict=True):
            if value is not None:
                holder.unread = (holder.unread or {}) | {key: value}


NO_CHATS = ChatColumns(objects([]), np.zeros(0, np.int64), [], np.zeros(0, np.int64), objects([]))


@dataclass
class RecordBatch:
    """Consecutive records of a split. Most are chats in columns, and the others are entries."""

    chats: ChatColumns
    entries: list[Entry]
    in_columns: Flags
    """For each record in order, whether it is the next of `chats`. If not, it is the next of `entries`."""

    @classmethod
    def of(cls, entries: list[Entry]) -> "RecordBatch":
        return cls(NO_CHATS, entries, np.zeros(len(entries), bool))

    def __len__(self) -> int:
        return len(self.in_columns)

    def between(self, start: int, end: int) -> "RecordBatch":
        """Return the batch of the records from `start` up to `end`."""
        if start == 0 and end >= len(self):
            return self
        in_columns = self.in_columns[start:end]
        first_chat = int(self.in_columns[:start].sum())
        chat_count = int(in_columns.sum())
        chats = NO_CHATS
        if chat_count:
            chats = self.chats.select(np.arange(first_chat, first_chat + chat_count))
        first_entry = start - first_chat
        entry_count = len(in_columns) - chat_count
        return RecordBatch(chats, self.entries[first_entry : first_entry + entry_count], in_columns)

    def are_sound(self) -> Flags:
        """Return, for each record, whether it has not been refused."""
        is_sound = self.in_columns.copy()
        is_sound[~self.in_columns] = [not isinstance(entry.record, Reject) for entry in self.entries]
        return is_sound

    def as_entries(self, moves: Flags) -> "RecordBatch":
        """Return the batch with some of its chats turned into entries. `moves` has a flag for each of `chats`."""
        if not moves.any():
            return self
        moved_chats = self.chats if moves.all() else self.chats.select(np.flatnonzero(moves))
        new_entries = list(map(Entry, moved_chats.sources, moved_chats.lines.tolist(), moved_chats.chats()))
        in_columns = self.in_columns.copy()
        in_columns[self.in_columns] = ~moves
        is_new_entry = self.in_columns[~in_columns]
        entries = interleaved(is_new_entry, new_entries, self.entries)
        return RecordBatch(self.chats.select(np.flatnonzero(~moves)), entries, in_columns)

    def all_entries(self) -> list[Entry]:
        """Return every record as an entry, in order."""
        return self.as_entries(np.ones(len(self.chats), bool)).entries

    def refusing(self, refusals: Mapping[int, Reject]) -> "RecordBatch":
        """Return the batch with a refusal in place of the record at each of these indices."""
        is_refused = np.zeros(len(self.in_columns), bool)
        is_refused[list(refusals)] = True
        batch = self.as_entries(is_refused[self.in_columns])
        entries = []
        for index, entry in zip(np.flatnonzero(~batch.in_columns).tolist(), batch.entries, strict=True):
            if index in refusals:
                entry = entry._replace(record=refusals[index])
            entries.append(entry)
        return RecordBatch(batch.chats, entries, batch.in_columns)
