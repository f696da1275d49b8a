"""Divide a Codex session into rollouts, and find the history that each has from another.

A rollout is the log of one conversation, which Codex calls a thread. A fork or a subagent has its parent's history in
one of two ways: its `history_base` points at the parent's lines, or its own lines begin with copies of them.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from raysft.formats.sessions.events import LogEvent, object_under, without
from raysft.formats.values import Row, number
from raysft.reading.gathering.kinds import value_under

_ID_IN_FILE_NAME = re.compile(r"rollout-.*_([0-9a-f-]{36})\.")
_UUID_7 = re.compile("[0-9a-f]{8}-[0-9a-f]{4}-7")
"""A UUID of version 7 sorts by the time at which it was made."""


@dataclass(eq=False)
class Rollout:
    meta: Row
    """The payload of its `session_meta`."""
    lines: list[LogEvent] = field(default_factory=list)

    @property
    def id(self) -> str:
        # A conversation that was reverted keeps its id, and goes on in a file whose name has a second one.
        file_name = self.lines[0].file.rpartition("/")[2]
        match = _ID_IN_FILE_NAME.match(file_name)
        if match:
            return match[1]
        return str(self.meta.get("id"))


def kind_and_payload(row: Row) -> tuple[str, Row]:
    if "payload" in row:
        return str(row.get("type")), object_under(row, "payload")
    # The first rollouts had no payloads, but lines with a `record_type`, bare items and a bare header.
    if "record_type" in row:
        return str(row["record_type"]), without(row, {"record_type"})
    if "type" in row:
        return "response_item", without(row, {"timestamp", "ordinal"})
    if "id" in row:
        return "session_meta", row
    return "no type", row


def split_into_rollouts(lines: list[LogEvent]) -> list[Rollout]:
    """Begin a rollout at each file, and at each `session_meta` that is not the current one's or an ancestor's."""
    rollouts: list[Rollout] = []
    lineage: set[str] = set()  # the ids of the current rollout and of the ancestors that it has copied
    parent_id = None  # the ancestor whose copied `session_meta` may come next
    for line in lines:
        kind, payload = kind_and_payload(line.row)
        meta = payload if kind == "session_meta" else {}
        meta_id = str(meta.get("id"))
        is_new_file = not rollouts or line.file != rollouts[-1].lines[0].file
        is_new_meta = bool(meta) and meta_id not in lineage and meta_id != parent_id
        if is_new_file or is_new_meta:
            rollouts.append(Rollout(meta))
            lineage = set()
        if meta.get("id"):
            lineage.add(meta_id)
            parent_id = meta.get("forked_from_id")
        elif kind == "response_item":
            parent_id = None
        rollouts[-1].lines.append(line)
    return rollouts


def base_lines(rollout: Rollout, rollouts_by_id: dict[str, Rollout]) -> list[LogEvent] | None:
    """Return the lines of other rollouts that `history_base` leads to. Return None if the source lacks some."""
    lines: list[LogEvent] = []
    visited = {rollout}
    while rollout.meta.get("history_base"):
        base = object_under(rollout.meta, "history_base")
        end = number("end_ordinal_exclusive", base.get("end_ordinal_exclusive"))
        parent = rollouts_by_id.get(str(base.get("thread_id")))
        if parent is None or parent in visited:
            return None
        parent_lines = [line for line in parent.lines if 0 <= _ordinal(line) < end]
        if not parent_lines or _ordinal(parent_lines[-1]) != end - 1:
            return None
        lines = parent_lines + lines
        visited.add(parent)
        rollout = parent
    return lines


def count_inherited_lines(rollout: Rollout, rollouts_by_id: dict[str, Rollout]) -> int:
    """Return how many of a rollout's first lines are copied from its parent, and are not to be trained again."""
    return _count_lines_before_subagent(rollout) or _count_lines_copied_by_fork(rollout, rollouts_by_id)


def _count_lines_before_subagent(rollout: Rollout) -> int:
    """Count the lines before a subagent's own. They are its parent's history, often without the calls."""
    meta = rollout.meta
    if meta.get("subagent_history_start_ordinal") is not None:
        start = number("subagent_history_start_ordinal", meta["subagent_history_start_ordinal"])
        return len([line for line in rollout.lines if _ordinal(line) < start])
    is_subagent = meta.get("parent_thread_id") or value_under(meta, "source.subagent")
    if not is_subagent or not meta.get("forked_from_id") or meta.get("history_base"):
        return 0

    # Older rollouts do not say. A turn that began after the subagent was made is its own, and so is the last one.
    subagent_id = str(meta.get("id"))
    last_request = 0
    for index, line in enumerate(rollout.lines):
        _, payload = kind_and_payload(line.row)
        turn_id = str(payload.get("turn_id"))
        if _UUID_7.match(subagent_id) and _UUID_7.match(turn_id) and turn_id > subagent_id:
            return index
        if payload.get("role") == "user":
            last_request = index
    return last_request


def _count_lines_copied_by_fork(fork: Rollout, rollouts_by_id: dict[str, Rollout]) -> int:
    """Count the lines that repeat the parent's items under other instructions.

    Under the same instructions none are counted, because the fork and its parent are then merged into one tree.
    """
    parent = rollouts_by_id.get(str(fork.meta.get("forked_from_id")))
    if parent is None or parent.meta.get("base_instructions") == fork.meta.get("base_instructions"):
        return 0
    count = 0
    for (line_index, item), (_, parent_item) in zip(_indexed_items(fork), _indexed_items(parent), strict=False):
        if item != parent_item:
            break
        count = line_index + 1
    return count


def _indexed_items(rollout: Rollout) -> Iterator[tuple[int, Row]]:
    for index, line in enumerate(rollout.lines):
        kind, payload = kind_and_payload(line.row)
        if kind == "response_item":
            yield index, payload


def _ordinal(line: LogEvent) -> float:
    return number("ordinal", line.row.get("ordinal", -1))
