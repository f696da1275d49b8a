"""Build the tree of a Claude Code session from its entries, which `claude_code.py` adds with parents first.

Entries and nodes are not one to one. An entry that adds nothing to the context shares its parent's node. A response's
blocks and results share one node. A compaction begins a new root, which later gets the summary and the kept turns.
"""

from collections import defaultdict
from typing import Any, NamedTuple

from raysft.formats.context import Context
from raysft.formats.sessions.claude_entries import REMINDER, is_synthetic, read_entry
from raysft.formats.sessions.claude_responses import ClaudeResponse
from raysft.formats.sessions.events import LogEvent, note_status, object_under, objects_under
from raysft.formats.sessions.trees import LogNode, missing_parent_gap, turns_on
from raysft.formats.sessions.turns import KEPT_TURNS_MISSING, NO_SUMMARY, Gap, Turn, as_history, text_part
from raysft.formats.values import Row, as_items

_CHAT_KINDS = ("user", "assistant", "attachment", "local_command", "compact_boundary")
_WITHDRAWING_KEYS = ("supersedes", "supersedesUuids", "retractedMessageUuids")


class _AddedEntry(NamedTuple):
    entry: Row
    node: LogNode


class ClaudeTree:
    def __init__(self, events: list[LogEvent], copied_uuids: set[str], context: Context) -> None:
        self.nodes: list[LogNode] = []
        self.responses: dict[LogNode, ClaudeResponse] = {}
        self._context = context
        self._logged_uuids = {str(event.row.get("uuid")) for event in events}
        self._copied_uuids = copied_uuids
        """The entries that repeat earlier ones, which a compaction or a fork has carried over."""
        self._added: dict[str, _AddedEntry] = {}
        """By uuid."""
        self._nodes_with_children: set[LogNode] = set()
        self._responses_by_call: dict[str, ClaudeResponse] = {}
        self._last_nodes: dict[str, LogNode] = {}
        """By subagent. The streamed form needs them, because its entries name no parent."""
        self._loose_gaps: defaultdict[str, list[Gap]] = defaultdict(list)
        """By file, the gaps of the first unknown entry with no place in the tree. They bear on every later response."""
        self._withdrawn_uuids: set[str] = set()
        """The entries that Claude Code took back, as after a refusal."""
        self._previews: dict[str, Any] = {}
        """By call, what the model got in place of a long result."""
        for event in events:
            self._note_corrections(event.row)

    def _note_corrections(self, entry: Row) -> None:
        """Note what an entry changes about others, which may be added before it."""
        for key in _WITHDRAWING_KEYS:
            self._withdrawn_uuids.update(map(str, as_items(key, entry.get(key))))
        if entry.get("type") == "content-replacement":
            for change in objects_under(entry, "replacements"):
                self._previews[str(change.get("toolUseId"))] = change.get("replacement")

    def add(self, event: LogEvent) -> None:
        entry = event.row
        subagent = str(entry.get("parent_tool_use_id"))
        if "parentUuid" in entry:
            parent = self._named_parent(event)
        elif entry.get("type") in _CHAT_KINDS or entry.get("subtype") in _CHAT_KINDS:
            parent = self._last_nodes.get(subagent)
        else:
            self._add_loose_entry(event)
            return
        if self._is_logged_again(entry, parent):
            return
        node = self._place(event, parent)
        self._last_nodes[subagent] = node
        self._added[str(entry.get("uuid"))] = _AddedEntry(entry, node)

    def _add_loose_entry(self, event: LogEvent) -> None:
        gaps: list[Gap] = []
        read_entry(event.row, gaps, self._context)
        if not self._loose_gaps[event.file]:
            self._loose_gaps[event.file] = gaps

    def _named_parent(self, event: LogEvent) -> LogNode | None:
        parent_uuid = event.row["parentUuid"]
        if not parent_uuid:
            return None
        if str(parent_uuid) in self._added:
            return self._added[str(parent_uuid)].node
        return self._new_node(event, None, [missing_parent_gap(event)])

    def _is_logged_again(self, entry: Row, parent: LogNode | None) -> bool:
        """Return whether an entry is in the tree already. A resumed session logs its history a second time."""
        if not entry.get("uuid"):
            return False
        earlier = self._added.get(str(entry["uuid"]))
        if earlier is None or entry.get("message") != earlier.entry.get("message"):
            return False
        return parent in (earlier.node, earlier.node.parent)

    def _new_node(self, event: LogEvent, parent: LogNode | None, turns: list[Turn]) -> LogNode:
        node = LogNode(event, turns, parent)
        self.nodes.append(node)
        if parent:
            self._nodes_with_children.add(parent)
        return node

    def _place(self, event: LogEvent, parent: LogNode | None) -> LogNode:
        """Put an entry's turn into the tree, and return the node from which the entry's children go on."""
        entry = event.row
        if str(entry.get("uuid")) in self._withdrawn_uuids:
            note_status("withdrawn entry", entry, self._context)
            return parent or self._new_node(event, None, [])
        gaps: list[Gap] = []
        turn = read_entry(entry, gaps, self._context)
        if entry.get("subtype") == "compact_boundary":
            self._loose_gaps.pop(event.file, None)
            return self._new_node(event, None, [*gaps, NO_SUMMARY])  # the summary will replace that last gap
        if turn and turn["role"] == "assistant":
            return self._place_blocks(event, parent, turn, [*self._loose_gaps[event.file], *gaps])

        if parent in self.responses:
            self.responses[parent].check_next_entry(entry, turn, self._context)
        if not turn and not gaps:
            return parent or self._new_node(event, None, [])
        return self._place_input(event, parent, turn, gaps)

    def _place_blocks(self, event: LogEvent, parent: LogNode | None, turn: Row, gaps: list[Gap]) -> LogNode:
        """Add an assistant's entry to the response that it continues, or begin a new response."""
        message = object_under(event.row, "message")
        entry = event.row | {"message": message}
        response = self.responses.get(parent) if parent else None
        if response and response.message_id and response.message_id == message.get("id"):
            parts = response.answer["content"]
            parts += [part for part in turn["content"] if part not in parts]
            response.last_entry = entry
        else:
            node = self._new_node(event, parent, [])
            response = ClaudeResponse(node, message_id=message.get("id"), answer=turn, last_entry=entry)
            self.responses[node] = response
        response.gaps += [gap for gap in gaps if gap not in response.gaps]
        response.update_node()

        if str(entry.get("uuid")) in self._copied_uuids or is_synthetic(entry):
            response.answer["weight"] = 0
        elif response.is_marked_unfinished:
            response.cut_off(self._context)
        for part in turn["content"]:
            if part["type"] == "tool_use":
                self._responses_by_call[str(part.get("id"))] = response
        return response.node

    def _place_input(self, event: LogEvent, parent: LogNode | None, turn: Row | None, gaps: list[Gap]) -> LogNode:
        """Place what is sent to the model: a compaction's summary, a tool's result, an aside, or else a request."""
        entry = event.row
        turns: list[Turn] = [*gaps]
        if turn:
            turns.append(turn)

        is_summary = entry.get("isCompactSummary") or entry.get("isSynthetic")
        if is_summary and parent and NO_SUMMARY in parent.turns:
            parent.turns = [*parent.turns[:-1], *turns, *self._turns_kept_by(parent.event.row)]
            return parent

        results = _tool_results_in(turn)
        if results:
            self._use_previews(results)
            caller = self._responses_by_call.get(str(results[0].get("tool_use_id")))
            if caller:
                caller.results += turns
                caller.update_node()
                if parent and parent.parent is caller.node:  # a request was logged while the tool ran
                    return parent
                return caller.node

        is_aside = not turn or turn["role"] in (REMINDER, "system") or entry.get("isMeta")
        response = self.responses.get(parent) if parent else None
        if is_aside and response and response.has_calls and response.node not in self._nodes_with_children:
            response.asides += turns
            response.update_node()
            return response.node
        return self._new_node(event, parent, turns)

    def _use_previews(self, results: list[Row]) -> None:
        """Give each result that was too long the text that the model got in its place."""
        for result in results:
            call_id = str(result.get("tool_use_id"))
            if call_id in self._previews:
                result["content"] = [text_part(self._previews[call_id])]

    def _turns_kept_by(self, boundary: Row) -> list[Turn]:
        """Return the turns from before a compaction that the model still sees, after the summary."""
        uuids = self._uuids_kept_by(boundary)
        if uuids is None or not self._logged_uuids.issuperset(uuids):
            return [KEPT_TURNS_MISSING]
        nodes = []
        for uuid in uuids:
            if uuid not in self._added:  # it is logged after the summary
                self._copied_uuids.add(uuid)
                continue
            entry, node = self._added[uuid]
            # A status entry has the node of the turn before it, which need not be kept.
            if entry is node.event.row or "message" in entry:
                nodes.append(node)
        return as_history(turns_on(dict.fromkeys(nodes)))

    def _uuids_kept_by(self, boundary: Row) -> list[str] | None:
        """Return the uuids that a compaction lists, or those of its range. Return None if that range is broken."""
        metadata = object_under(boundary, "compactMetadata")
        listed = as_items("uuids", object_under(metadata, "preservedMessages").get("uuids"))
        segment = object_under(metadata, "preservedSegment")
        if listed or not segment:
            return list(map(str, listed))
        uuids = [str(segment.get("tailUuid"))]
        while uuids[-1] != segment.get("headUuid") and len(uuids) <= len(self._added):  # parents may run in a circle
            if uuids[-1] not in self._added:
                return None
            uuids.append(str(self._added[uuids[-1]].entry.get("parentUuid")))
        return uuids[::-1]


def _tool_results_in(turn: Row | None) -> list[Row]:
    if not turn or turn["role"] != "user":
        return []
    return [part for part in turn["content"] if part["type"] == "tool_result"]
