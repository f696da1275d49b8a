"""OpenAI's Responses API: `input` and `output` as lists of items, and `instructions` as the system prompt."""

from raysft.formats.chats import chat_under
from raysft.formats.context import Context
from raysft.formats.values import Row, first_key, holds_messages, items, opens_as_messages
from raysft.types import Chat


def is_responses(row: Row) -> bool:
    given, output = row.get("input"), row.get("output")
    if isinstance(given, str) and "instruction" not in row:
        return holds_messages(output) and (isinstance(output, list) or opens_as_messages(given))
    return isinstance(given, list) and holds_messages(given)


def parse_responses(row: Row, context: Context) -> Chat:
    given = row[first_key(row, "input")]
    if isinstance(given, str) and not opens_as_messages(given):
        row["input"] = [{"role": "user", "content": given}]
    elif isinstance(given, str) and holds_messages(row.get("output")):  # both are cells of a table
        row["output"] = items("output", row["output"])
    if "instructions" in row and "system" not in row:
        row["system"] = row.pop("instructions")
    return chat_under("input", row, context)
