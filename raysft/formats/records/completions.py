"""The formats that hold a prompt and its completion, as messages, as strings or as raw text.

Only the completion is trained. A prompt with its reply is an exchange, and Alpaca's format is read as one too. A
prefill is a start of the answer at the end of the prompt.
"""

import re
from dataclasses import replace
from typing import Any

from raysft.errors import Reject, Skip
from raysft.formats.chat.chat_keys import chat_of
from raysft.formats.chat.message import weigh_parts
from raysft.formats.chat.parts import ContentPart
from raysft.formats.chat.prompts import ASKS, OPTION_KEYS, map_prompt, parse_message_column, peek_options, take_prompt
from raysft.formats.chat.replies import take_reply
from raysft.formats.chat.tree import as_context, check_depth, join_chains
from raysft.formats.columns.row import RowKeys
from raysft.formats.context import Context
from raysft.formats.values import Row, answer_text, first_key, opens_as_messages, take_text
from raysft.reading.decode import to_json
from raysft.reading.spellings import ANSWERS
from raysft.types import Chat, Document, Message, Passage, Span

_SEPARATORS = ("\n\n###\n\n", "\n\n===\n\n", "\n\n---\n\n", "\n\n===>\n\n", "\n\n--->\n\n", " ->")
_STOP_SEQUENCE = re.compile(r"(?:\s*(?<![#+&$@%])(?:###|\+\+\+|&&&|\$\$\$|@@@|%%%)| END| STOP)\s*\Z|\n\Z")
"""OpenAI's guide and its tool for preparing data proposed these. Two more, `.` and `***`, are too often mere text."""
_LONGEST_STOP = 12


def is_prompt_completion(row: Row) -> bool:
    if "prompt" not in row:
        return False
    if "completion" in row:
        return True
    return any(key in row for key in ANSWERS) and not any(key in row for key in ASKS)


def parse_prompt_completion(row: Row, context: Context) -> Chat:
    _remove_stop_sequence(row, context)
    prompt, reply = take_exchange(row, context, use_prompt=True)
    return chat_of_exchange(prompt, reply, row, context)


def map_prompt_completion(example: Row, context: Context) -> RowKeys | None:
    if "prompt" not in example or not example.keys().isdisjoint(ASKS):
        return None
    keys = map_exchange(example, use_prompt=True)
    if keys and keys.asks:
        return replace(keys, guards={"prompt": _is_no_plain_prompt})
    return keys


def _is_no_plain_prompt(prompt: str) -> bool:
    return opens_as_messages(prompt) or prompt.endswith(_SEPARATORS)


def parse_completion(row: Row, context: Context) -> Document:
    """Return a prompt and its completion as raw text, which goes through no chat template."""
    prompt = take_text(row, first_key(row, "prompt"))
    completion = answer_text(row, first_key(row, *ANSWERS))
    return Document([Passage([Span(prompt), Span(completion, 1.0, eos=True)])], prompt)


def _remove_stop_sequence(row: Row, context: Context) -> None:
    """Remove the prompt's separator and the completion's stop sequence, if the row is in OpenAI's legacy format.

    The chat template's own markers take their place.
    """
    prompt = row.get("prompt")
    completion = row.get("completion")
    if not isinstance(prompt, str) or not isinstance(completion, str) or not prompt.endswith(_SEPARATORS):
        return
    stop = _STOP_SEQUENCE.search(completion, max(0, len(completion) - _LONGEST_STOP))
    if stop:
        separator = next(separator for separator in _SEPARATORS if prompt.endswith(separator))
        row["prompt"] = prompt.removesuffix(separator).rstrip(" ")
        row["completion"] = completion[: stop.start()].removeprefix(" ")
        context.ledger.problems.add("stop_sequence")


def take_exchange(row: Row, context: Context, *, use_prompt: bool) -> tuple[list[Message], list[Message]]:
    """Take out the messages of a row's prompt and those of its reply. `use_prompt` says whether `prompt` is read."""
    key = first_key(row, *ANSWERS)
    _, options = peek_options(row)
    answer = row[key]
    # A string is the answer's text, whatever it looks like, unless a table has made text of both sides' messages.
    is_table_of_messages = use_prompt and opens_as_messages(row.get("prompt")) and opens_as_messages(answer)
    prompt = take_prompt(row, context, use_prompt)
    if isinstance(answer, list | dict):
        answer = _single_answer(key, answer, options, context)
    row[key] = answer
    if isinstance(answer, dict) and key in ("response", "output"):  # it may be a provider's response
        reply = take_reply(row, context)
        if reply:
            return prompt, reply
        if key not in row:  # it was one, and was empty
            raise Skip("no_reply", f"its `{key}` holds no answer.")
    if is_table_of_messages or isinstance(answer, list | dict):
        return prompt, parse_message_column(key, row.pop(key), context)
    text = answer_text(row, key)
    if options:
        text = _index_to_letter(key, text, options, context)
    return prompt, [Message("assistant", text, -1)]


def map_exchange(example: Row, *, use_prompt: bool) -> RowKeys | None:
    """Return the keys that `take_exchange` would read."""
    keys = map_prompt(example, use_prompt)
    answer_key = next((key for key in ANSWERS if key in example), None)
    if keys is None or answer_key is None or not isinstance(example[answer_key], str | list):
        return None
    return replace(keys, answer=answer_key, refused=keys.refused.union(OPTION_KEYS))


def _single_answer(key: str, answer: Any, options: dict[str, str], context: Context) -> Any:
    """Return the text that a list of texts stands for: the options that it picks, or the first of several answers.

    Messages are returned as they are.
    """
    if key == "answers" and isinstance(answer, dict) and isinstance(answer.get("text"), list):  # as SQuAD has them
        context.ledger.unread("response", {name: value for name, value in answer.items() if name != "text"})
        answer = answer["text"]
    if not isinstance(answer, list):
        return answer
    if not all(isinstance(text, str) and not text.startswith('{"') for text in answer):
        return answer
    if not answer:
        raise Skip("no_reply", f"its `{key}` is an empty list.")
    if options.keys() >= set(answer):
        return ", ".join(answer)
    if key not in ("answers", "ideal") and len(set(answer)) > 1:
        detail = f"`{key}` is a list of {len(answer):,} texts. Keep one, or give each its own record."
        raise Reject("wrong_type", detail)
    context.ledger.unread("record", {key: [other for other in answer if other != answer[0]]})
    return answer[0]


def _index_to_letter(key: str, answer: str, options: dict[str, str], context: Context) -> str:
    """Return the letter of the option that an answer picks by its index. Any other answer is returned as it is."""
    if not re.fullmatch("[0-9]{1,2}", answer) or answer in options:
        return answer
    index = int(answer)
    option_texts = list(options.values())
    if answer in option_texts:
        if index >= len(option_texts) or option_texts[index] == answer:
            return answer
        raise _ambiguous_index(answer, "is also another option's text")
    if index >= len(option_texts):
        raise _ambiguous_index(answer, f"is past its {len(option_texts)} options")
    if index == 0:  # this shows that the file counts from 0, which settles the doubt about its other rows
        context.ledger.problems.add("first_option")
    else:
        _doubt_index(key, context)
    return list(options)[index]


def _ambiguous_index(answer: str, cause: str) -> Reject:
    return Reject("ambiguous_answer", f"its answer, {answer}, as an index from 0, {cause}. Write the option's letter.")


def _doubt_index(key: str, context: Context) -> None:
    file_key = next((file_key for file_key in context.row_keys if context.keys.known(file_key) == key), key)
    quoted_key = to_json(file_key).decode()
    code = f"def edit(row): return row | {{{quoted_key}: chr(64 + int(row[{quoted_key}]))}}"
    context.ledger.doubt(
        "answer_index",
        f"its `{file_key:.60}` is a number beside a list of options",
        f"it counts from 1, save `{code}` as edit.py, and give --transform edit.py:edit, which writes its letter",
    )


def chat_of_exchange(prompt: list[Message], reply: list[Message], row: Row, context: Context) -> Chat:
    """Return the chat of a prompt and its reply, in which only the reply is trained."""
    if not any(message.role == "assistant" for message in reply):
        raise Skip("no_reply", "its completion has no assistant message.")
    check_depth(len(prompt) + len(reply), context)
    prompt, reply = with_prefill(prompt, reply)
    return chat_of(join_chains(as_context(prompt), reply), row, context)


def with_prefill(prompt: list[Message], reply: list[Message]) -> tuple[list[Message], list[Message]]:
    """Return the prompt and the reply, with any prefill moved from the end of the one to the start of the other."""
    if prompt and is_prefill(prompt[-1], reply[0]):
        return prompt[:-1], [join_prefill(prompt[-1], reply[0]), *reply[1:]]
    return prompt, reply


def is_prefill(start: Message, rest: Message) -> bool:
    """Return whether a prompt's last message, `start`, is the beginning of the answer that `rest` finishes."""
    if start.role != "assistant" or rest.role != "assistant":
        return False
    return bool(start.content) and not (start.tool_calls or rest.reasoning or rest.parts)


def join_prefill(start: Message, rest: Message) -> Message:
    """Return one message for a prefill and the rest of its answer. The prefill is not trained."""
    message = replace(rest, content=start.content + rest.content, reasoning=start.reasoning)
    parts = [
        ContentPart("reasoning", start.reasoning, 0.0),
        ContentPart("text", start.content, 0.0),
        ContentPart("text", rest.content),
        ContentPart("calls", rest.tool_calls),
    ]
    weigh_parts(message, parts)
    return message
