"""The parts of a record's text that are compared with other records and with benchmarks.

`by` is the recipe's `near_duplicates.by`: `record` takes the whole record, and `prompt` stops before its first answer.
"""

from raysft.accounting.secrets import without_secrets
from raysft.reading.decode import to_json
from raysft.types import Chat, Document, Message, Record, Tokens

_PREVIEW_CHARACTERS = 600


def record_text(record: Record, by: str = "record") -> str:
    """Return all the text of a record but its system prompt and its list of tools."""
    if isinstance(record, Chat):
        return "\n".join(map(_full_text, _compared_messages(record, by)))
    return "\n".join(filter(None, prompt_and_answer(record, by)))


def prompt_and_answer(record: Record, by: str = "record") -> tuple[str, str]:
    """Return that same text in two parts: all that is not an answer, and the answers."""
    if isinstance(record, Tokens):
        prompt = " ".join(map(str, record.prompt))
        if by == "prompt" and record.prompt:
            return prompt, ""
        return prompt, " ".join(map(str, record.completion))

    prompts: list[str] = []
    answers: list[str] = []
    if isinstance(record, Document):
        if by == "prompt":
            return record.prompt, ""
        for passage in record.passages:
            for span in passage.spans:
                part = answers if span.weight > 0 else prompts
                part.append(span.text)
    else:
        # In a chat with scored answers, the assistant's other turns are part of the prompt.
        scored = {id(record.messages[index]) for answer in record.answers or () for index in answer.indices(record)}
        for message in _compared_messages(record, by):
            is_answer = id(message) in scored if scored else message.role == "assistant"
            if is_answer:
                answers.append(_full_text(message))
            else:
                prompts.append(_full_text(message))
    return "\n".join(prompts), "\n".join(answers)


def _compared_messages(chat: Chat, by: str) -> list[Message]:
    messages = []
    user_has_spoken = False
    for message in chat.messages:
        if by == "prompt":
            if message.role == "user":
                user_has_spoken = True
            elif message.role == "assistant" and user_has_spoken:
                break
        if message.role != "system":
            messages.append(message)
    return messages


def _full_text(message: Message) -> str:
    """Return a message's reasoning, content and tool calls as one text."""
    if not (message.reasoning or message.tool_calls):
        return message.content
    calls = [to_json(call["function"]).decode() for call in message.tool_calls or ()]
    return "\n".join(filter(None, [message.reasoning, message.content, *calls]))


def user_turns(record: Record) -> list[str]:
    """Return what a record asks. For text without roles, that is its untrained parts, or all if all is trained."""
    if isinstance(record, Chat):
        return [message.content for message in record.messages if message.role == "user"]
    if isinstance(record, Document):
        spans = [span for passage in record.passages for span in passage.spans if not span.markup]
        untrained = [span.text for span in spans if span.text and not span.weight]
        return untrained or [span.text for span in spans]
    return []


def searched_turns(record: Record) -> list[tuple[str, bool]]:
    """Return every text of a record in which a benchmark's question may lie, each with whether a user wrote it."""
    if isinstance(record, Chat):
        return [(_full_text(message), message.role == "user") for message in record.messages]
    if isinstance(record, Document):
        return [(span.text, True) for passage in record.passages for span in passage.spans]
    return []


def preview_of(text: str) -> str:
    """Return the start of a text without its secrets, short enough to be shown beside another."""
    text = without_secrets(text)
    if len(text) > _PREVIEW_CHARACTERS:
        text = text[:_PREVIEW_CHARACTERS] + "…"
    return text.encode(errors="backslashreplace").decode()
