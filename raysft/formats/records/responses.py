"""In the Responses API of OpenAI, `input` and `output` are lists of items, and `instructions` is the system prompt.

Evaluation sets have such an `input` too, with its answer under `target` or `ideal`.
"""

from typing import Any

from raysft.formats.chat.endings import is_unfinished_item
from raysft.formats.context import Context
from raysft.formats.records.chats import chat_under, names_stored_conversation
from raysft.formats.values import Row, as_items, first_key, holds_messages, opens_as_messages
from raysft.types import Chat


def is_responses(row: Row) -> bool:
    request = row.get("input")
    if isinstance(request, list):
        return holds_messages(request)
    if not isinstance(request, str) or "instruction" in row:
        return False
    # Alpaca's `input` is a string too, so the answer must show which format this is.
    if isinstance(row.get("response"), dict):
        return isinstance(row["response"].get("output"), list)
    if opens_as_messages(request) and ("target" in row or "ideal" in row):
        return True
    output = row.get("output")
    return holds_messages(output) and (isinstance(output, list) or opens_as_messages(request))


def parse_responses(row: Row, context: Context) -> Chat:
    """Rewrite the row into a list of messages with a reply beside it, and read that."""
    request = row[first_key(row, "input")]
    if isinstance(request, str) and not opens_as_messages(request):
        row["input"] = [{"role": "user", "content": request}]
    elif isinstance(request, str) and holds_messages(row.get("output")):  # both are cells of a table
        row["output"] = as_items("output", row["output"])
    elif isinstance(request, list) and not context.ledger.ignores("status") and any(map(_is_cut_off, request)):
        context.ledger.problems.add("turn_cut_off")
        row["input"] = [item | {"weight": 0} if _is_cut_off(item) else item for item in request]

    target_key = next((key for key in ("target", "ideal") if key in row), None)
    has_reply = not row.keys().isdisjoint(("completion", "response", "output"))
    if target_key and not has_reply and _waits_for_answer(row["input"]):
        row["completion"] = row.pop(target_key)
    if row.get("previous_response_id") or names_stored_conversation(row):
        context.ledger.problems.add("context_not_logged")
    if "instructions" in row and "system" not in row:
        row["system"] = row.pop("instructions")
    return chat_under("input", row, context, keeps_both_systems=True)


def _is_cut_off(item: Any) -> bool:
    """Return whether an item of the history is an earlier answer that the model did not finish."""
    return is_unfinished_item(item) and (item.get("role") == "assistant" or str(item.get("type")).endswith("_call"))


def _waits_for_answer(request: Any) -> bool:
    turns = as_items("input", request)
    if not turns or not isinstance(turns[-1], dict):
        return False
    return turns[-1].get("role") in ("user", "system", "developer")
