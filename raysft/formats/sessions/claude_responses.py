"""A response of the model in a Claude Code session, and the signs that it did not come to its end.

Claude Code logs an entry for each block of a response, and each tool's result forks from the entry of its call.
`claude_tree.py` gathers all of those in one `ClaudeResponse`, which is one node of the tree.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from raysft.formats.context import Context
from raysft.formats.sessions.claude_entries import is_api_error
from raysft.formats.sessions.trees import LogNode
from raysft.formats.sessions.turns import Gap, Turn
from raysft.formats.values import Row

_FINISHED_REASONS = (None, "end_turn", "tool_use", "stop_sequence")
_UNFINISHED_KEYS = ("isAbortedMidStream", "aborted", "error")


@dataclass(eq=False)
class ClaudeResponse:
    node: LogNode
    message_id: Any
    answer: Row
    """The assistant's turn, with the blocks so far."""
    last_entry: Row
    gaps: list[Gap] = field(default_factory=list)
    results: list[Turn] = field(default_factory=list)
    asides: list[Turn] = field(default_factory=list)
    """What Claude Code adds after the results, such as reminders. They may be logged before some of the results."""
    has_ended: bool = False
    """A later entry says that the turn came to its end."""

    @property
    def has_calls(self) -> bool:
        return any(part["type"] == "tool_use" for part in self.answer["content"])

    @property
    def stop_reason(self) -> Any:
        return self.last_entry["message"].get("stop_reason")

    @property
    def is_marked_unfinished(self) -> bool:
        return any(map(self.last_entry.get, _UNFINISHED_KEYS)) or self.stop_reason not in _FINISHED_REASONS

    def update_node(self) -> None:
        self.node.turns = [*self.gaps, self.answer, *self.results, *self.asides]

    def cut_off(self, context: Context) -> None:
        self.answer["weight"] = 0
        context.ledger.problems.add("turn_cut_off")

    def check_next_entry(self, entry: Row, turn: Row | None, context: Context) -> None:
        """Note what an entry that follows the response, and whose turn is `turn`, says of how the response ended."""
        if self._is_broken_off_by(entry, turn):
            self.cut_off(context)
        if _is_logged_after_a_stop(entry):
            self.has_ended = True

    def _is_broken_off_by(self, entry: Row, turn: Row | None) -> bool:
        if entry.get("truncatedAfterOutput"):
            return True
        if self.stop_reason is not None:
            return False
        if is_api_error(entry):
            return not self.has_calls
        if not turn or turn["role"] != "user":
            return False
        for part in turn["content"]:
            text = str(part.get("text"))
            if text.startswith("[Request interrupted"):
                interrupts_only_the_tool = self.has_calls and "for tool use" in text
                return not interrupts_only_the_tool
        return False


def cut_off_unfinished(responses: Iterable[ClaudeResponse], context: Context) -> None:
    """Cut off the responses whose last blocks never came, as when Claude Code was killed.

    Some versions, subagents and the streamed form log no `stop_reason` for many responses. So its absence counts only
    where every other response has one.
    """
    trained = [response for response in responses if response.answer.get("weight") != 0]
    without_reason = [response for response in trained if response.stop_reason is None]
    for response in trained:
        if response.has_calls:
            continue
        lacks_text = not any(part["type"] == "text" for part in response.answer["content"])
        lacks_its_call = response.stop_reason == "tool_use"
        alone_lacks_reason = without_reason == [response] and len(trained) > 1
        was_killed = alone_lacks_reason and _should_have_stop_reason(response.last_entry) and not response.has_ended
        if lacks_text or lacks_its_call or was_killed:
            response.cut_off(context)


def _should_have_stop_reason(entry: Row) -> bool:
    return "stop_reason" in entry["message"] and "parentUuid" in entry and not entry.get("isSidechain")


def _is_logged_after_a_stop(entry: Row) -> bool:
    """Return whether Claude Code writes such an entry only once the model has stopped."""
    progress = entry.get("data")
    is_stop_hook = isinstance(progress, dict) and progress.get("hookEvent") == "Stop"
    return is_stop_hook or entry.get("subtype") in ("stop_hook_summary", "turn_duration")
