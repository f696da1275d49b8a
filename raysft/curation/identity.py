"""Hashes that say when two records, or their prompts, are the same, whatever format they came in."""

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from raysft.reading.decode import to_json
from raysft.types import Chat, Document, Record, Tokens


def record_hash(record: Record) -> bytes:
    """A hash of sixteen bytes over the texts, weights, tools and variables of a record."""
    value: object
    if isinstance(record, Chat):
        # Texts are hashed as they are, since escaping them as JSON would cost more than the hash.
        layout = [
            (one.role, len(one.content), one.parent, one.weight, one.reasoning, one.tool_calls, one.extra, one.parts)
            for one in record.messages
        ]
        head = to_json((layout, record.tools, record.only_last, record.variables, record.fields))
        if record.answers:
            head += to_json([tuple(answer) for answer in record.answers])
        return xxh3_128_digest(head + "".join([one.content for one in record.messages]).encode())
    value = record.passages if isinstance(record, Document) else (record.prompt, record.completion, record.weights)
    return xxh3_128_digest(to_json((value, record.fields)) + (b"" if record.score is None else to_json(record.score)))


def prompt_hash(record: Record) -> int:
    """A hash of everything before the first assistant turn.

    A chat that the assistant opens would have the same prompt as every other such chat, so its prompt runs on to the
    first answer to a user.
    """
    if isinstance(record, Tokens):
        return xxh3_64_intdigest(to_json(record.prompt or record.completion))
    if record.prompt is not None:
        return xxh3_64_intdigest(record.prompt.encode())
    assert isinstance(record, Chat)
    texts: list[str] = []
    asked = False
    for message in record.messages:
        if message.role == "assistant" and asked:
            break
        asked = asked or message.role == "user"
        texts += (message.role, message.content)
    return xxh3_64_intdigest("\0".join(texts).encode())


def is_held_out(prompt: int, fraction: float, seed: int) -> bool:
    return xxh3_64_intdigest(prompt.to_bytes(8, "little"), seed) < fraction * 2**64
