"""Read Codex CLI's rollouts: items of OpenAI's Responses API in order, among events that repeat them for the screen.

`codex_rollouts.py` divides a session's lines into rollouts, and finds the lines that each has inherited.
`codex_history.py` replays those lines, and then the rollout's own.
"""

from collections.abc import Iterator

from raysft.formats.context import Context
from raysft.formats.sessions.codex_history import CodexHistory
from raysft.formats.sessions.codex_rollouts import base_lines, count_inherited_lines, split_into_rollouts
from raysft.formats.sessions.events import LogEvent
from raysft.formats.sessions.known import KnownFields, field_gaps
from raysft.formats.sessions.threads import Thread
from raysft.formats.sessions.turns import Gap, Turn, make_turn
from raysft.formats.values import Row

_INSTRUCTIONS = KnownFields("type text", unseen="provenance")
_NO_BASE = Gap("the source lacks the rollout that `history_base` names", "Add that rollout's file to the source")


def codex_threads(events: list[LogEvent], context: Context) -> Iterator[Thread]:
    rollouts = split_into_rollouts(events)
    rollouts_by_id = {rollout.id: rollout for rollout in rollouts}
    for rollout in rollouts:
        history = CodexHistory(rollout.lines[0], _system_turns(rollout.meta, context), context)
        base = base_lines(rollout, rollouts_by_id)
        if base is None:
            history.turns.append(_NO_BASE)
            base = []
        inherited_count = count_inherited_lines(rollout, rollouts_by_id)
        for line in [*base, *rollout.lines[:inherited_count]]:
            history.add_line(line)
        history.mark_as_inherited()
        for line in rollout.lines[inherited_count:]:
            history.add_line(line)
        history.end_thread()
        yield from history.threads


def _system_turns(meta: Row, context: Context) -> list[Turn]:
    instructions = meta.get("base_instructions")
    if not isinstance(instructions, dict):
        instructions = {"text": instructions}
    turns: list[Turn] = [*field_gaps("`base_instructions`", instructions, _INSTRUCTIONS, context)]
    if instructions.get("text"):
        turns.append(make_turn("system", instructions["text"]))
    return turns
