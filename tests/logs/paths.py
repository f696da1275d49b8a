"""Write a log's records as short texts, for tests to compare.

Each path through a record is one text, with a space between its messages. A message is its reasoning after a tilde, its
content and its calls, joined by plus signs, and it ends in a star if it is trained: "Q ~T+sh(x)* out A*". A refused
record, and each omission of a kept one, is its reason.
"""

from tests.reading.entries import entries
from tests.support import write_jsonl


def paths(rows, folder, **keys):
    return paths_in(write_jsonl(folder / "a.jsonl", rows), **keys)


def paths_in(source, **keys):
    texts = []
    for entry in entries(source, **keys):
        record = entry.record
        if hasattr(record, "messages"):
            texts += path_texts(record.messages)
            texts += [omission.reason for omission in record.left_out or ()]
        else:
            texts.append(record.reason)
    return texts


def path_texts(messages):
    texts_down_to = []
    for message in messages:
        text = message_text(message)
        if message.parent >= 0:
            text = f"{texts_down_to[message.parent]} {text}"
        texts_down_to.append(text)
    parents = {message.parent for message in messages}
    return [text for index, text in enumerate(texts_down_to) if index not in parents]


def message_text(message):
    pieces = []
    if message.reasoning:
        pieces.append(f"~{message.reasoning}")
    if message.content:
        pieces.append(message.content)
    for call in message.tool_calls or ():
        arguments = ",".join(map(str, call["function"]["arguments"].values()))
        pieces.append(f"{call['function']['name']}({arguments})")
    text = "+".join(pieces)
    if message.role == "assistant" and message.weight != 0:
        text += "*"
    return text
