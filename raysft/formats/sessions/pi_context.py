"""Find what pi sends to the model at the end of a path: compactions, edits and system messages all change that.

It follows the version of pi that `pi_entries.py` names.
"""

from typing import NamedTuple

from raysft.formats.context import Context
from raysft.formats.sessions.events import object_under, objects_under, without
from raysft.formats.sessions.pi_entries import edited_turns
from raysft.formats.sessions.trees import LogNode
from raysft.formats.sessions.turns import KEPT_TURNS_MISSING, Turn, as_history, make_turn
from raysft.formats.values import Row


class PiRequest(NamedTuple):
    turns: list[Turn]
    tools: list[Row]


def changes_context(node: LogNode) -> bool:
    """Return whether an entry changes the earlier context, so that the answers after it need a thread of their own."""
    return node.event.row.get("type") in ("compaction", "context_edit") or any(map(_is_system, node.turns))


def request_at_end(path: list[LogNode], history: set[LogNode], context: Context) -> PiRequest:
    """Return what the model sees at the end of a path. The nodes in `history` are trained in an earlier thread."""
    turns_by_node = _since_last_compaction(path)
    edits_by_target = {}
    for node in turns_by_node:
        if node.event.row.get("type") == "context_edit":
            edits_by_target[str(node.event.row.get("targetId"))] = node.event.row

    turns: list[Turn] = []
    for node, node_turns in turns_by_node.items():
        edit = edits_by_target.get(str(node.event.row.get("id")))
        if edit:
            node_turns = edited_turns(node_turns, edit, context)
        if node in history:
            node_turns = as_history(node_turns)
        turns += node_turns

    system_messages = [turn for turn in turns if isinstance(turn, dict) and _is_system(turn)]
    prompt = _system_prompt_of(system_messages)
    tools = _tools_of(system_messages)
    chat = _with_all_results([turn for turn in turns if not _is_system(turn)])
    if prompt:
        chat.insert(0, make_turn("system", prompt))
    return PiRequest(chat, tools)


def _is_system(turn: Turn) -> bool:
    return isinstance(turn, dict) and turn["role"] == "system"


def _since_last_compaction(path: list[LogNode]) -> dict[LogNode, list[Turn]]:
    """Return the last compaction, the entries that it keeps and those after it, each with the turns left of it."""
    compactions = [node for node in path if node.event.row.get("type") == "compaction"]
    if not compactions:
        return {node: node.turns for node in path}
    compaction = compactions[-1]
    compaction_index = path.index(compaction)
    ids = [node.event.row.get("id") for node in path[: compaction_index + 1]]
    first_kept_id = compaction.event.row.get("firstKeptEntryId")

    turns_by_node: dict[LogNode, list[Turn]] = {}
    if first_kept_id is None or first_kept_id not in ids:
        turns_by_node[compaction] = [KEPT_TURNS_MISSING]
    else:
        turns_by_node[compaction] = compaction.turns
        for node in path[ids.index(first_kept_id) : compaction_index]:
            if node not in compactions:
                turns_by_node[node] = [turn for turn in node.turns if not _is_system(turn)]
    for node in path[compaction_index + 1 :]:
        turns_by_node[node] = node.turns
    return turns_by_node


def _system_prompt_of(system_messages: list[Row]) -> str:
    """Return the prompt. Each system message adds its text to it, and replaces its sections by name."""
    texts = []
    sections: Row = {}
    for message in system_messages:
        texts += [part.get("text") for part in message["content"]]
        sections |= object_under(message, "sections")
    return "\n\n".join(str(text) for text in [*texts, *sections.values()] if text)


def _tools_of(system_messages: list[Row]) -> list[Row]:
    tools: dict[str, Row] = {}
    for message in system_messages:
        removed = [tool.get("name") for tool in objects_under(message, "toolsRemoved")]
        tools = {name: tool for name, tool in tools.items() if name not in removed}
        for tool in objects_under(message, "toolsAdded"):
            tools[str(tool.get("name"))] = without(tool, {"constrainedSampling"})
    return list(tools.values())


def _with_all_results(turns: list[Turn]) -> list[Turn]:
    """Return the turns with the result that pi itself gives to each call that has none."""
    completed: list[Turn] = []
    open_calls: list[object] = []
    for turn in turns:
        if isinstance(turn, dict) and turn["role"] == "tool":
            open_calls = [call_id for call_id in open_calls if call_id != turn["tool_call_id"]]
        elif isinstance(turn, dict):
            completed += [make_turn("tool", "No result provided", tool_call_id=call_id) for call_id in open_calls]
            open_calls = []
            if turn["role"] == "assistant":
                open_calls = [part.get("id") for part in turn["content"] if part["type"] == "toolCall"]
        completed.append(turn)
    return completed
