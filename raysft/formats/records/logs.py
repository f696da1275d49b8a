"""The `log` format is a row of a provider's log or batch file. It has one request, and the response beside it.

The request is in an envelope, which is an object under a key such as `request` or `body`. Logs of whole sessions are
another thing, and are read in `sessions/`.
"""

from raysft.errors import Reject
from raysft.formats.chat.replies import check_finished
from raysft.formats.context import Context
from raysft.formats.records import chats, responses
from raysft.formats.values import Row
from raysft.reading.spellings import squeezed
from raysft.types import Chat

_ENVELOPES = ("request", "body", "params", "responses_create_params", "model_input", "input", "input_body_json")
_KEYS_IN_AN_ENVELOPE = frozenset(map(squeezed, ["messages", "contents", "input", "body", "input_body_json"]))


def is_log(row: Row) -> bool:
    return _envelope_key(row) is not None


def _envelope_key(row: Row) -> str | None:
    for key in _ENVELOPES:
        envelope = row.get(key)
        if isinstance(envelope, dict) and any(squeezed(str(name)) in _KEYS_IN_AN_ENVELOPE for name in envelope):
            return key
    return None


def parse_log(row: Row, context: Context) -> Chat:
    # Move the request's keys up into the row. One envelope may hold another.
    while key := _envelope_key(row):
        request = context.keys.respelled(row.pop(key))
        overwritten = {name: row[name] for name in request if name in row}
        context.ledger.unread("record", overwritten)
        row.update(request)
    chat = _parse_request(row, context)
    if "response" in row:  # it is unread where the messages end in its answer already
        check_finished("response", row, context)
    return chat


def _parse_request(row: Row, context: Context) -> Chat:
    if chats.is_messages(row):
        return chats.MESSAGES.parse(row, context)
    if chats.is_gemini(row):
        return chats.parse_gemini(row, context)
    if "input" in row:
        return responses.parse_responses(row, context)
    raise Reject("missing_field", "it has no `request` with `messages`, `contents` or `input`.")
