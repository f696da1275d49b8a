"""The parts of a record that are compared with other records and with benchmarks."""

from raysft.reading.decode import to_json
from raysft.types import Chat, Document, Message, Record

EXCERPT_CHARACTERS = 600


def own_text(record: Record, by: str = "record") -> str:
    """All of a record but its system prompt and its list of tools. By `prompt`, it ends before the first answer."""
    if isinstance(record, Document):
        spans = (span.text for passage in record.passages for span in passage.spans)
        return record.prompt if by == "prompt" else "\n".join(spans)
    if not isinstance(record, Chat):
        ids = record.prompt if by == "prompt" and record.prompt else record.prompt + record.completion
        return " ".join(map(str, ids))
    texts, asked = [], False
    for message in record.messages:
        if by == "prompt" and asked and message.role == "assistant":
            break
        asked = asked or message.role == "user"
        if message.role != "system":
            texts.append(_with_calls(message) if message.reasoning or message.tool_calls else message.content)
    return "\n".join(texts)


def _with_calls(message: Message) -> str:
    calls = (to_json(call["function"]).decode() for call in message.tool_calls or ())
    return "\n".join(filter(None, [message.reasoning, message.content, *calls]))


def user_turns(record: Record) -> list[str]:
    """What a record asks. For text without roles, that is its untrained parts, or all of it if all is trained."""
    if isinstance(record, Chat):
        return [message.content for message in record.messages if message.role == "user"]
    if isinstance(record, Document):
        spans = [span for passage in record.passages for span in passage.spans if not span.markup]
        return [span.text for span in spans if not span.weight and span.text] or [span.text for span in spans]
    return []


def excerpt(text: str) -> str:
    """The start of a text, short enough to be shown beside another."""
    shown = text if len(text) <= EXCERPT_CHARACTERS else text[:EXCERPT_CHARACTERS] + "…"
    return shown.encode(errors="backslashreplace").decode()
