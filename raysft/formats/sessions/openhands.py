"""Read OpenHands' sessions: each path through the events, cut into a thread at each condensation.

`openhands_actions.py` reads the events of a trajectory as steps, and `openhands_sdk.py` those of the SDK. A
condensation is OpenHands' compaction: it removes events from the view, which is what the model sees of the history.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from raysft.errors import Reject
from raysft.formats.chat.tree import check_tree_size
from raysft.formats.context import Context
from raysft.formats.sessions.events import LogEvent
from raysft.formats.sessions.openhands_actions import trajectory_steps
from raysft.formats.sessions.openhands_sdk import join_as_the_sdk_does, sdk_steps
from raysft.formats.sessions.openhands_steps import OpenHandsStep
from raysft.formats.sessions.threads import Thread, build_thread
from raysft.formats.sessions.turns import Gap, Turn, as_history, make_turn
from raysft.formats.values import Row, as_items, number
from raysft.reading.decode import to_json
from raysft.reading.gathering.links import depth_first

_SUMMARY_ID = "(summary)"


class _ViewedTurn(NamedTuple):
    event_id: Any
    turn: Turn


def openhands_threads(events: list[LogEvent], context: Context) -> Iterator[Thread]:
    is_sdk = any("kind" in event.row for event in events)
    read_steps = sdk_steps if is_sdk else trajectory_steps
    for path in _paths_through(read_steps(events, context), context):
        start = events[0]
        view: list[_ViewedTurn] = []
        tools: list[Row] = []
        for step in path:
            if step.condensation is not None:
                yield build_thread(start, _turns_of(view, is_sdk=is_sdk), context, tools=tools)
                start = step.event
                view = _condense(view, step.condensation)
            tools = step.tools or tools
            view += [_ViewedTurn(step.event.row.get("id"), turn) for turn in step.turns]
        yield build_thread(start, _turns_of(view, is_sdk=is_sdk), context, tools=tools)


def _paths_through(steps: list[OpenHandsStep], context: Context) -> Iterator[list[OpenHandsStep]]:
    """Yield the path from a root to each last step. Raise Reject past the recipe's limits on a tree.

    The paths come in the order in which they end in the log, and not depth first as `trees.paths_through` has them.
    """
    total_bytes = 0
    for path_count, last_step in enumerate(_last_steps(steps), 1):
        path = [last_step]
        while path[-1].parent is not None:
            path.append(steps[path[-1].parent])
        path.reverse()
        if path_count > 1:  # the first path repeats nothing
            total_bytes += len(to_json([turn for step in path for turn in step.turns if isinstance(turn, dict)]))
            check_tree_size(path_count, total_bytes, context)
        yield path


def _last_steps(steps: list[OpenHandsStep]) -> list[OpenHandsStep]:
    """Return the steps that have turns, and after which no step has any."""
    tree = depth_first({index: step.parent for index, step in enumerate(steps)})
    if len(tree) < len(steps):
        raise Reject("cycle", "its chain of `parent_id` runs in a circle and reaches no root.")
    leads_to_turns: set[int | None] = set()
    for link in reversed(tree):  # children come before their parents
        step = steps[link.id]
        if step.turns or link.id in leads_to_turns:
            leads_to_turns.add(step.parent)
    return [step for index, step in enumerate(steps) if step.turns and index not in leads_to_turns]


def _turns_of(view: list[_ViewedTurn], *, is_sdk: bool) -> list[Turn]:
    turns = [viewed.turn for viewed in view]
    if turns and isinstance(turns[-1], dict) and turns[-1].get("name") == "finish":
        turns.pop()  # the result of `finish` is needed only if the chat goes on
    if is_sdk:
        return join_as_the_sdk_does(turns)
    return turns


def _condense(view: list[_ViewedTurn], condensation: Row) -> list[_ViewedTurn]:
    """Return the view as history, without the forgotten events. Its summary replaces them and any earlier one."""
    summary = _summary_of(condensation)
    forgotten_ids = _forgotten_ids(view, condensation)
    if summary is not None:
        forgotten_ids.add(_SUMMARY_ID)
    kept = []
    summary_index = len(view)
    for index, viewed in enumerate(view):
        if str(viewed.event_id) in forgotten_ids:
            summary_index = min(summary_index, index)
        else:
            [history] = as_history([viewed.turn])
            kept.append(_ViewedTurn(viewed.event_id, history))
    if summary is not None:
        kept.insert(summary_index, _ViewedTurn(_SUMMARY_ID, summary))
    return kept


def _summary_of(condensation: Row) -> Turn | None:
    if condensation.get("summary"):
        return make_turn("user", condensation["summary"])
    if condensation.get("summary_offset") is not None:
        return Gap("the history was condensed, and the log has no summary of it")
    return None


def _forgotten_ids(view: list[_ViewedTurn], condensation: Row) -> set[str]:
    """Return the ids of the events that a condensation lists, or that lie in its range."""
    if condensation.get("forgotten_events_start_id") is None:
        return set(map(str, as_items("forgotten_event_ids", condensation.get("forgotten_event_ids"))))
    first = number("forgotten_events_start_id", condensation["forgotten_events_start_id"])
    last = number("forgotten_events_end_id", condensation.get("forgotten_events_end_id"))
    return {str(event_id) for event_id, _ in view if isinstance(event_id, int) and first <= event_id <= last}
