"""Put the items of a Codex history into the order of a chat. `codex_history.py` does this at the end of each thread.

An answer is a run of the model's items. The parser of chats makes one turn of it if it is reasoning, one message and
calls, in that order, and it wants each call's result right after the answer.
"""

from raysft.formats.context import Context
from raysft.formats.sessions.codex_items import CUT_OFF
from raysft.formats.sessions.events import without
from raysft.formats.sessions.turns import Gap, Turn, as_cut_off, is_from_model, text_part
from raysft.formats.values import Row


def as_chat(turns: list[Turn], context: Context) -> list[Turn]:
    return _move_results_to_calls(_arrange_answers(turns, context))


def _arrange_answers(turns: list[Turn], context: Context) -> list[Turn]:
    """Return the turns with each answer's items in order. A gap within an answer moves before it."""
    arranged: list[Turn] = []
    answer_items: list[Row] = []
    gaps: list[Gap] = []  # those since the last turn that is no gap
    for turn in turns:
        if isinstance(turn, Gap):
            gaps.append(turn)
            continue
        is_answer_item = is_from_model(turn)
        if answer_items and (not is_answer_item or turn.get("weight") != answer_items[-1].get("weight")):
            arranged += _arrange_answer(answer_items, context)
            answer_items = []
        arranged += gaps
        gaps = []
        if is_answer_item:
            answer_items.append(turn)
        else:
            arranged.append(turn)
    if answer_items:
        arranged += _arrange_answer(answer_items, context)
    return [*arranged, *gaps]


def _arrange_answer(items: list[Row], context: Context) -> list[Turn]:
    """Return reasoning, one message and calls. They are trained only if the answer came to a call or a final text."""
    reasoning = [item for item in items if item["type"] == "reasoning"]
    messages = [item for item in items if item["type"] == "message"]
    calls = [item for item in items if item["type"].endswith("_call")]
    if len(messages) > 1:
        messages = [_join_messages(messages)]
    answer: list[Turn] = [without(item, {CUT_OFF, "phase"}) for item in (*reasoning, *messages, *calls)]
    if items[0].get("weight") == 0:
        return answer
    ends_in_final_text = items[-1]["type"] == "message" and items[-1].get("phase") != "commentary"
    if not (calls or ends_in_final_text) or any(CUT_OFF in item for item in items):
        return as_cut_off(answer, context)
    return answer


def _join_messages(messages: list[Row]) -> Row:
    parts = list(messages[0]["content"])
    for message in messages[1:]:
        parts += [text_part("\n\n"), *message["content"]]
    return messages[0] | {"content": parts}


def _move_results_to_calls(turns: list[Turn]) -> list[Turn]:
    """Move each message that came while a tool ran after the results. Answer a lost call with `aborted`, like Codex."""
    arranged: list[Turn] = []
    postponed: list[Turn] = []  # what has come since the model's last item, other than results
    open_calls: list[object] = []
    for turn in turns:
        if isinstance(turn, Gap):
            postponed.append(turn)
        elif is_from_model(turn):
            opens_answer = bool(postponed) or not arranged or not is_from_model(arranged[-1])
            if opens_answer:
                arranged += map(_aborted_result, open_calls)
                arranged += postponed
                open_calls = []
                postponed = []
            arranged.append(turn)
            if turn.get("call_id"):
                open_calls.append(turn["call_id"])
        elif turn.get("call_id") in open_calls:
            open_calls.remove(turn["call_id"])
            arranged.append(turn)
        else:
            postponed.append(turn)
    if open_calls:  # no answer follows, so nothing needs the postponed turns
        return arranged
    return [*arranged, *postponed]


def _aborted_result(call_id: object) -> Row:
    return {"type": "function_call_output", "call_id": call_id, "output": "aborted"}
