"""The notes and harms that show in a parsed chat, without its row. `accounting/table.py` explains each name."""

from raysft.formats.chat.images import has_lone_placeholder
from raysft.formats.chat.rendered import opens_with_marker
from raysft.types import Chat, Message, Record


def problems_in(record: Record, format_name: str, train_all: bool) -> list[str]:
    """Return the names of a record's notes and harms. With `train_all`, a last turn that has no answer is no loss."""
    if not isinstance(record, Chat):
        return []
    messages = record.messages
    problems = []

    if format_name.startswith("openassistant"):
        is_unanswered = _has_unanswered_leaf(messages)
    else:
        is_unanswered = messages[-1].role != "assistant"
    if is_unanswered and not train_all and any(message.role == "assistant" for message in messages):
        problems.append("unanswered")

    prompt = messages[0]
    if prompt.role == "system" and len(messages) > 1:
        prompt = messages[1]
    if opens_with_marker(prompt.content):
        problems.append("rendered_prompt")

    if any(message.role == "user" and has_lone_placeholder(message.content) for message in messages):
        problems.append("lone_image_marker")
    return problems


def _has_unanswered_leaf(messages: list[Message]) -> bool:
    parents = {message.parent for message in messages}
    return any(message.role != "assistant" and index not in parents for index, message in enumerate(messages))
