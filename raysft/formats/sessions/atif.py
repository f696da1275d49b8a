"""Read ATIF, the Agent Trajectory Interchange Format. A row is a trajectory of steps, with those of its subagents.

The lists are those of ATIF 1.8, from `atif` 1.8.0. What Harbor's agents add to the format is in `atif_harbor.py`.
"""

from collections.abc import Iterator

from raysft.formats.chat.endings import ending_of, is_finished_reason
from raysft.formats.context import Context
from raysft.formats.sessions import atif_harbor as harbor
from raysft.formats.sessions.events import LogEvent, object_under, objects_under
from raysft.formats.sessions.known import KnownFields, field_gaps, read_fields
from raysft.formats.sessions.threads import Thread, build_thread
from raysft.formats.sessions.turns import Gap, Turn, make_turn, text_part, untrain_loose_preambles
from raysft.formats.sessions.unknown import unknown_kind_gaps
from raysft.formats.values import Row

_TRAJECTORY = KnownFields(
    "schema_version agent steps subagent_trajectories",
    unreported="session_id trajectory_id notes final_metrics continued_trajectory_ref extra",
)
_AGENT = KnownFields("tool_definitions", unreported="name version model_name extra")
_STEP = KnownFields(
    "step_id source message reasoning_content tool_calls observation llm_call_count is_copied_context extra",
    unreported="timestamp model_name reasoning_effort metrics",
)
_CALL = KnownFields("tool_call_id function_name arguments", unreported="extra")
_OBSERVATION = KnownFields("results")
_RESULT = KnownFields("source_call_id content subagent_trajectory_ref", unreported="extra")
_PART = KnownFields("type text source")
_ROLES = {"system": "system", "user": "user", "agent": "assistant"}
_MAIN_CHAIN = ""


def is_atif(row: Row) -> bool:
    return str(row.get("schema_version")).startswith("ATIF") and "steps" in row


def atif_threads(events: list[LogEvent], context: Context) -> Iterator[Thread]:
    for event in events:
        trajectories = [event.row]
        for trajectory in trajectories:  # the list grows as subagents are found
            trajectories += objects_under(trajectory, "subagent_trajectories")
            tools = object_under(trajectory, "agent").get("tool_definitions")
            for turns in _contexts_of(trajectory, context):
                yield build_thread(event, untrain_loose_preambles(turns, context), context, tools=tools)


def _contexts_of(trajectory: Row, context: Context) -> Iterator[list[Turn]]:
    """Yield the turns of each context. Each sidechain has its own, and a step may replace one with a new one."""
    opening_gaps = field_gaps("the trajectory", trajectory, _TRAJECTORY, context)
    opening_gaps += field_gaps("the agent", object_under(trajectory, "agent"), _AGENT, context)
    turns_by_chain: dict[str, list[Turn]] = {}
    last_step_id = 0
    for step in objects_under(trajectory, "steps"):
        extra = object_under(step, "extra")
        chain = str(extra.get("agent_id")) if extra.get("is_sidechain") else _MAIN_CHAIN
        turns = turns_by_chain.setdefault(chain, list(opening_gaps))
        if isinstance(step.get("step_id"), int):
            if step["step_id"] > last_step_id + 1:
                turns.append(Gap(f"the trajectory lacks step {last_step_id + 1}"))
            last_step_id = step["step_id"]

        change = object_under(extra, "context_management")
        if change.get("boundary") == "replace":
            yield turns
            turns = turns_by_chain[chain] = list(opening_gaps)
        turns += field_gaps("a step", step, _STEP, context)
        if change:
            turns += _context_change_turns(step, change, context)
        else:
            turns += _step_turns(step, extra, context)
    yield from turns_by_chain.values()


def _context_change_turns(step: Row, change: Row, context: Context) -> list[Turn]:
    """Return what the model got from a step that changes the context. That is its observation, not its `message`."""
    turns = _observation_turns(step, [], context)
    adds_to_context = change.get("boundary") == "append" or change == {"type": "injection"}
    if adds_to_context:
        return turns or _step_turns(step, {}, context)
    if change.get("boundary") == "replace" and turns:
        return turns
    cause = "the context was compacted or trimmed, and the trajectory does not say what was left of it"
    return [Gap(cause, harbor.HOW_TO_LOG_CONTEXT)]


def _step_turns(step: Row, extra: Row, context: Context) -> list[Turn]:
    """Return a step's gaps, its message and its results, in that order."""
    role = _ROLES.get(str(step.get("source")))
    if role is None:
        body = [step.get("message"), step.get("observation")]
        return [*unknown_kind_gaps("a step", step.get("source"), body, context)]
    if harbor.changes_context_unlogged(step, extra):
        cause = f"step {step.get('step_id')} changed the context, and the trajectory does not say to what"
        return [Gap(cause, harbor.HOW_TO_LOG_CONTEXT)]
    if harbor.is_misplaced_event(step, extra):
        return [Gap(f"step {step.get('step_id')} is an event that the trajectory could not place")]

    gaps: list[Gap] = []
    content = _read_content(step, "message", gaps, context)
    calls = _read_calls(step, gaps, context)
    if role == "assistant" and harbor.has_filler_message(step, calls):
        content = []
    if calls and content and step.get("llm_call_count") not in (None, 0, 1):
        gaps.append(Gap("a step joins several calls of the model, and does not say what each of them saw"))

    turns: list[Turn] = [*gaps]
    if role == "assistant":
        turns += _answer_turns(step, extra, content, calls, context)
    elif content or calls:
        turns.append(make_turn(role, content))
    return turns + _observation_turns(step, calls, context)


def _read_calls(step: Row, gaps: list[Gap], context: Context) -> list[Row]:
    calls = []
    for call in objects_under(step, "tool_calls"):
        gaps += field_gaps("a call", call, _CALL, context)
        name = call.get("function_name")
        calls.append({"id": call.get("tool_call_id"), "name": name, "arguments": call.get("arguments")})
    return calls


def _answer_turns(step: Row, extra: Row, content: list[Row], calls: list[Row], context: Context) -> list[Turn]:
    """Return the agent's turn of a step, or nothing if it has no text, no call and no reasoning."""
    reasoning = step.get("reasoning_content")
    answer = make_turn("assistant", content, reasoning_content=reasoning, tool_calls=calls)
    if _is_cut_off(step, extra):
        context.ledger.problems.add("turn_cut_off")
        answer["weight"] = 0
    if step.get("is_copied_context") or step.get("llm_call_count") == 0:
        answer["weight"] = 0
    if content or calls:
        return [answer]
    if reasoning:  # as a preamble, it opens the next step's turn
        return [answer | {"channel": "analysis", "content": reasoning, "reasoning_content": None}]
    return []


def _is_cut_off(step: Row, extra: Row) -> bool:
    if harbor.has_error_message(step):
        return True
    ending = ending_of(extra)
    return ending is not None and not is_finished_reason(ending.reason)


def _observation_turns(step: Row, calls: list[Row], context: Context) -> list[Turn]:
    """Return a step's results. One that names no call answers a call that has none, or else is a turn of the user's."""
    observation = object_under(step, "observation")
    gaps = field_gaps("an observation", observation, _OBSERVATION, context)
    results_by_call: dict[str, list[Row]] = {}
    unnamed_results = []
    for result in objects_under(observation, "results"):
        gaps += field_gaps("a result", result, _RESULT, context)
        content = _read_content(result, "content", gaps, context)
        if not content and result.get("subagent_trajectory_ref"):
            gaps.append(Gap("the trajectory lacks what a subagent handed back"))
        if result.get("source_call_id"):
            parts = results_by_call.setdefault(str(result["source_call_id"]), [])
            if parts:
                parts.append(text_part("\n"))
            parts += content
        else:
            unnamed_results.append(content)
    spare_results = _assign_unnamed_results(unnamed_results, calls, results_by_call)

    turns: list[Turn] = [*gaps]
    turns += [make_turn("tool", parts or "", tool_call_id=call_id) for call_id, parts in results_by_call.items()]
    turns += [make_turn("user", parts) for parts in spare_results if parts]
    return turns


def _assign_unnamed_results(
    results: list[list[Row]], calls: list[Row], results_by_call: dict[str, list[Row]]
) -> list[list[Row]]:
    """Give these results, in order, to the calls that `results_by_call` lacks. Return those that are left over."""
    unanswered = [call for call in calls if str(call["id"]) not in results_by_call]
    if len(results) == 1:  # commands that share a terminal have one output, which follows the last of them
        results = [[] for _ in unanswered[1:]] + results
    for index, call in enumerate(unanswered):
        if index < len(results):
            results_by_call[str(call["id"])] = results[index]
        elif call["name"] == harbor.UNANSWERED_TOOL:
            results_by_call[str(call["id"])] = []
    return results[len(unanswered) :]


def _read_content(row: Row, key: str, gaps: list[Gap], context: Context) -> list[Row]:
    """Return the text or the list of parts under a key as parts, and add to `gaps` what is lost or unknown."""
    if isinstance(row.get(key), str):
        return [text_part(row[key])] if row[key] else []
    parts = []
    for part in objects_under(row, key):
        if harbor.is_lost_image(part):
            gaps.append(Gap("the trajectory lacks an image that the model saw"))
        elif part.get("type") in ("text", "image", "audio"):
            parts.append(read_fields("a part", part, _PART, gaps, context))
        else:
            gaps += unknown_kind_gaps("a part", part.get("type"), part | {"type": None}, context)
    return parts
