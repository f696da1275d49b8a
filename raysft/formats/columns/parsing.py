"""The column parser turns a batch of decoded rows into chats in columns. It is the fast twin of `row_parser.py`.

It begins by taking every row. Each step then leaves out those that the row parser would change, refuse or report on.
So it never explains anything: the row parser gets the rows that are left, and both give the same chat for any other.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain, compress, pairwise, repeat
from operator import contains
from typing import Any, NamedTuple

import numpy as np

from raysft.errors import Reject
from raysft.formats.chat.calls.tools import tools_of
from raysft.formats.chat.images import has_lone_placeholder
from raysft.formats.chat.reasoning import may_have_tags, unclosed_tag
from raysft.formats.chat.rendered import opens_with_marker
from raysft.formats.columns.chats import ChatColumns, MessageKind, Skeleton
from raysft.formats.columns.keys import FileKeys
from raysft.formats.columns.messages import UNFIT, KindTable, Messages, merge_by_row, parse_lists, rows_with_odd_calls
from raysft.formats.context import Context
from raysft.formats.nulls import may_have_null
from raysft.formats.values import holds_something, without_eos
from raysft.objectives import OBJECTIVES
from raysft.ragged import Flags, Indices, Objects, bounds_of, flags_of, lengths_of, objects


class TakenRows(NamedTuple):
    rows: Indices
    """The indices of the rows that were taken."""
    chats: ChatColumns
    """A chat for each of them."""


class ColumnParser:
    """It parses one batch, whose rows have been decoded to `structs`."""

    def __init__(self, structs: list[Any], keys: FileKeys, context: Context) -> None:
        self._structs = structs
        self._keys = keys
        self._context = context
        self._table = KindTable()
        self._is_taken = np.ones(len(structs), bool)
        self._keeps_both_sides = bool(keys.row.rejected) and OBJECTIVES[context.recipe.objective].has_groups

    def parse(self, sources: Objects, lines: Indices) -> TakenRows:
        """`sources` and `lines` give each row's file and line."""
        for key, guard in self._keys.row.guards.items():
            self._is_taken &= ~flags_of(value is not None and guard(value) for value in self._column(key))
        messages = self._with_system(self._conversation())
        self._leave_prompts_with_markers(messages)
        tools = self._tools()
        tool_counts = lengths_of(tools)
        self._leave_answers_with_tags(messages, has_tools=tool_counts > 0)
        self._is_taken[rows_with_odd_calls(messages, self._table, tools)] = False
        scores = self._scores()
        skeletons, skeleton_numbers = self._skeletons(messages, tool_counts)

        rows = np.flatnonzero(self._is_taken)
        messages = self._of_taken_rows(messages)
        chats = ChatColumns(
            sources=sources[rows],
            lines=lines[rows],
            skeletons=skeletons,
            skeleton_numbers=skeleton_numbers[rows],
            cells=_cells_in_order(messages, rows, tools, scores),
            metadata={key: _without_copies(self._column(key), messages)[rows] for key in self._keys.metadata},
            message_metadata={key: _empty_as_none(values) for key, values in messages.metadata.items()},
        )
        return TakenRows(rows, chats)

    def _column(self, key: str) -> list[Any]:
        return self._keys.struct_type.column(self._structs, key)

    def _count_per_row(self, messages: Messages) -> Indices:
        return np.bincount(messages.rows, minlength=len(self._structs))

    def _have_role(self, messages: Messages, role: str) -> Flags:
        return self._table.have_role(messages.kinds, role)

    def _of_taken_rows(self, messages: Messages) -> Messages:
        return messages.select(self._is_taken[messages.rows])

    def _leave_rows(self, messages: Messages, is_odd: Flags) -> None:
        """Leave the row of each message that is odd to the row parser."""
        self._is_taken[messages.rows[is_odd]] = False

    def _messages_under(self, key: str, role: str) -> Messages:
        """Return the messages under a key. If the key holds texts, each is a message with this role."""
        if key not in self._keys.message_lists:
            return Messages.of_texts(self._column(key), self._table.number(MessageKind(role)))
        assert self._keys.messages
        messages = parse_lists(self._column(key), self._keys.messages, self._table, self._context)
        self._leave_rows(messages, messages.kinds == UNFIT)
        return messages

    def _conversation(self) -> Messages:
        """Return each row's whole chat, or else its prompt followed by its answer or its two answers."""
        keys = self._keys.row
        if keys.answer is None:
            assert keys.messages
            return self._messages_under(keys.messages, "user")

        chosen_side = self._side(keys.answer)
        prompt = self._prompt(chosen_side)
        answer = chosen_side.select(chosen_side.are_last())
        if keys.rejected:  # it is checked even where `sft` leaves it out
            rejected_answer = self._rejected_answer(keys.rejected, chosen_side)
            if self._keeps_both_sides:
                return merge_by_row([prompt, answer, rejected_answer])
        prompt.kinds = self._table.as_context(prompt.kinds)
        return merge_by_row([prompt, answer])

    def _prompt(self, chosen_side: Messages) -> Messages:
        keys = self._keys.row
        if keys.sides_are_chats:
            prompt = chosen_side.select(~chosen_side.are_last())
            self._leave_rows(prompt, prompt.are_first() & self._have_role(prompt, "assistant"))
        elif keys.messages:
            prompt = self._messages_under(keys.messages, "user")
        else:
            prompt = self._joined_asks(keys.asks)
        self._is_taken &= self._count_per_row(prompt) > 0
        self._leave_rows(prompt, prompt.are_last() & ~self._have_role(prompt, "user"))
        return prompt

    def _joined_asks(self, keys: Sequence[str]) -> Messages:
        texts = self._column(keys[0])
        for key in keys[1:]:
            pairs = zip(texts, self._column(key), strict=True)
            texts = [f"{text}\n\n{more}" if text and more else text or more for text, more in pairs]
        asks = Messages.of_texts(texts, self._table.number(MessageKind("user")))
        self._leave_rows(asks, flags_of(map(str.isspace, asks.contents)))
        return asks

    def _side(self, key: str) -> Messages:
        """Return the messages under the key of an answer. They are the answer alone, unless the sides are chats."""
        side = self._messages_under(key, "assistant")
        if not self._keys.row.sides_are_chats:
            self._is_taken &= self._count_per_row(side) == 1
        self._leave_rows(side, side.are_last() & ~self._have_role(side, "assistant"))
        self._leave_rows(side, self._table.have_calls(side.kinds))
        if key not in self._keys.message_lists:
            has_eos = _test_texts(side.contents, lambda text: without_eos(text) is not text, needs="<")
            if self._keys.row.rejected:  # the row parser looks for a repeated prompt before it removes the EOS
                self._leave_rows(side, has_eos)
            side.contents[has_eos] = objects(map(without_eos, side.contents[has_eos]))
        return side

    def _rejected_answer(self, key: str, chosen: Messages) -> Messages:
        """Return the rejected answers, and leave the rows whose sides do not differ in just their last message."""
        keys = self._keys.row
        rejected = self._side(key)
        self._is_taken &= self._count_per_row(rejected) == self._count_per_row(chosen)
        if keys.copy:
            assert keys.answer
            pairs = zip(self._column(keys.copy), self._column(keys.answer), strict=True)
            self._is_taken &= flags_of(copy is None or copy == original for copy, original in pairs)
        for side in (chosen, rejected):
            for values in side.metadata.values():
                self._leave_rows(side, flags_of(map(holds_something, values)))

        # In the rows that are still taken, the two sides line up message by message.
        chosen = self._of_taken_rows(chosen)
        rejected = self._of_taken_rows(rejected)
        is_answer = chosen.are_last()
        has_same_text = chosen.contents == rejected.contents
        is_same = has_same_text & (chosen.kinds == rejected.kinds) & (chosen.details == rejected.details)
        self._leave_rows(chosen, is_answer & has_same_text)
        self._leave_rows(chosen, ~is_answer & ~is_same)
        if key not in self._keys.message_lists and keys.asks:  # both sides may begin with a copy of the prompt
            asks = objects(self._column(keys.asks[0]))[chosen.rows]
            repeats_ask = flags_of(
                ask and text.startswith(ask) for text, ask in zip(chosen.contents, asks, strict=True)
            )
            self._leave_rows(chosen, repeats_ask)
        return rejected.select(is_answer)

    def _with_system(self, messages: Messages) -> Messages:
        """Put each row's system prompt in front, and leave the rows whose messages open with another."""
        if self._keys.row.system is None:
            return messages
        system = self._messages_under(self._keys.row.system, "system")
        row_has_system = self._count_per_row(system) > 0
        opens_with_system = messages.are_first() & self._have_role(messages, "system")
        self._leave_rows(messages, opens_with_system & row_has_system[messages.rows])
        return merge_by_row([system, messages])

    def _leave_prompts_with_markers(self, messages: Messages) -> None:
        """Leave the rows with an image's marker in a user's turn, or a template's marker at the start of the chat."""
        messages = self._of_taken_rows(messages)
        asks = messages.select(self._have_role(messages, "user"))
        self._leave_rows(asks, _test_texts(asks.contents, has_lone_placeholder, needs="<"))
        turns = messages.select(~(messages.are_first() & self._have_role(messages, "system")))
        first_turns = turns.select(turns.are_first())
        for bracket in "<[":
            self._leave_rows(first_turns, _test_texts(first_turns.contents, opens_with_marker, needs=bracket))

    def _leave_answers_with_tags(self, messages: Messages, *, has_tools: Flags) -> None:
        """Leave the rows with an answer that may be harmful: its reasoning is not closed, or its text holds a call."""
        answers = np.flatnonzero(self._is_taken[messages.rows] & self._have_role(messages, "assistant"))
        tagged = answers[may_have_tags(messages.contents[answers])]
        for row, text in zip(messages.rows[tagged].tolist(), messages.contents[tagged], strict=True):
            if unclosed_tag(text) or (has_tools[row] and "</tool_call>" in text):
                self._is_taken[row] = False

    def _tools(self) -> list[Sequence[Any]]:
        """Return the schemas of each row's tools."""
        schemas: list[Sequence[Any]] = [()] * len(self._structs)
        if self._keys.row.tools is None:
            return schemas
        ledger = self._context.ledger
        for row, tools in enumerate(self._column(self._keys.row.tools)):
            if not tools:
                continue
            ledger.clear()
            try:
                schemas[row] = [tool["function"] for tool in tools_of("tools", tools, self._context)]
            except (Reject, RecursionError):
                self._is_taken[row] = False
            if ledger.unread_items() or may_have_null(schemas[row]):
                self._is_taken[row] = False
        return schemas

    def _scores(self) -> list[Sequence[Any]]:
        """Return the scores of each row's answers, and leave the rows whose rejected side has the higher one."""
        if not self._keeps_both_sides:
            return [()] * len(self._structs)
        if not self._keys.row.scores:
            return [(1.0, 0.0)] * len(self._structs)
        chosen_scores, rejected_scores = map(self._column, self._keys.row.scores)
        scores = np.array([chosen_scores, rejected_scores], np.float64)  # a missing score becomes NaN
        self._is_taken &= np.isfinite(scores).all(axis=0) & (scores[0] >= scores[1])
        return list(zip(chosen_scores, rejected_scores, strict=True))

    def _skeletons(self, messages: Messages, tool_counts: Indices) -> tuple[list[Skeleton], Indices]:
        """Return the distinct skeletons of the taken rows, and each row's index among them."""
        # A row's signature is the bytes of its messages' kinds, which are quick to hash, and its number of tools.
        kind_bytes = messages.kinds.tobytes()
        bounds = (bounds_of(self._count_per_row(messages)) * messages.kinds.itemsize).tolist()
        bytes_by_row = [kind_bytes[start:end] for start, end in pairwise(bounds)]
        signatures = list(zip(bytes_by_row, tool_counts.tolist(), strict=True))

        recipe = self._context.recipe
        skeletons: list[Skeleton] = []
        number_by_signature: dict[tuple[bytes, int], int] = {}
        for row_bytes, tool_count in dict.fromkeys(compress(signatures, self._is_taken)):
            kinds = tuple([self._table.kinds[number] for number in np.frombuffer(row_bytes, np.int64).tolist()])
            only_last = None
            if tool_count and not recipe.dynamic_chunk_fn_call:
                only_last = True
            skeleton = _usual_skeleton(kinds, tool_count, is_pair=self._keeps_both_sides, only_last=only_last)
            if skeleton and len(kinds) <= recipe.limits.depth:
                number_by_signature[row_bytes, tool_count] = len(skeletons)
                skeletons.append(skeleton)
        numbers = np.fromiter(map(number_by_signature.get, signatures, repeat(-1)), np.int64, len(signatures))
        self._is_taken &= numbers >= 0
        return skeletons, numbers


@lru_cache(maxsize=2000)
def _usual_skeleton(
    kinds: tuple[MessageKind, ...], tool_count: int, *, is_pair: bool, only_last: bool | None
) -> Skeleton | None:
    """Return the skeleton, if the chat ends with an answer and each call is followed by its result."""
    if len(kinds) < 2 or kinds[-1].role != "assistant":
        return None
    if any(kind.role == "assistant" and following.calls for kind, following in pairwise(kinds)):
        return None  # the row parser may join a call to the turn before it
    waiting_calls = 0
    for kind in kinds:
        is_result = kind.role == "tool"
        if is_result and waiting_calls:
            waiting_calls -= 1
        elif is_result or waiting_calls:
            return None
        else:
            waiting_calls = len(kind.calls)
    return Skeleton(kinds, tool_count, is_pair, only_last)


def _test_texts(texts: Objects, test: Callable[[str], bool], *, needs: str) -> Flags:
    """Return which texts pass a test. None passes without the character `needs`, which is far quicker to look for."""
    passes = flags_of(map(contains, texts, repeat(needs)))
    passes[passes] = flags_of(map(test, texts[passes]))
    return passes


def _cells_in_order(
    messages: Messages, rows: Indices, tools: list[Sequence[Any]], scores: list[Sequence[Any]]
) -> Objects:
    """Return the cells of these rows as their skeletons list them: those of each message, the tools and the scores."""
    # Each cell is listed with the message that it belongs to or follows. A stable sort by that puts them in order.
    cells = [messages.contents]
    owners = [np.arange(len(messages.rows))]
    detailed = np.flatnonzero(flags_of(messages.details))
    details = messages.details[detailed]
    cells.append(objects(chain.from_iterable(details)))
    owners.append(np.repeat(detailed, lengths_of(details)))
    last_messages = np.flatnonzero(messages.are_last())
    for cells_by_row in (tools, scores):
        if any(cells_by_row):
            cells_by_taken_row = objects(cells_by_row)[rows]
            cells.append(objects(chain.from_iterable(cells_by_taken_row)))
            owners.append(np.repeat(last_messages, lengths_of(cells_by_taken_row)))
    if not any(map(len, cells[1:])):
        return messages.contents
    return np.concatenate(cells)[np.argsort(np.concatenate(owners), kind="stable")]


def _empty_as_none(values: Sequence[Any] | Objects) -> Objects:
    """Return the values, with None for each that holds nothing."""
    array = objects(values)
    for index in np.flatnonzero(~flags_of(map(bool, values))).tolist():
        if not holds_something(array[index]):
            array[index] = None
    return array


def _without_copies(values: list[Any], messages: Messages) -> Objects:
    """Return each row's value of a key of metadata, or None for a copy of a message's text, which loses nothing."""
    array = _empty_as_none(values)
    is_copied = array[messages.rows] == messages.contents
    array[messages.rows[is_copied]] = None
    return array
