"""The prompt of a record that keeps it in columns, as Alpaca's, a multiple-choice question's or a pair's does.

The ask is the text of the user's last turn. It is joined from columns such as `instruction`, `input`, `context` and
`options`. Earlier exchanges may stand in `history`, or `prompt` may be a list of messages.
"""

from string import ascii_uppercase
from typing import Any, NamedTuple

from raysft.errors import Reject, Skip
from raysft.formats.chat.turns import parse_message_list
from raysft.formats.columns.row import RowKeys
from raysft.formats.context import Context
from raysft.formats.values import Row, as_items, first_key, opens_as_messages, structure, take_text, text, wrong_type
from raysft.types import Message

ASKS = ("instruction", "question")
"""Beside these, a `prompt` is often the whole record rendered, with its answer."""
OTHER_ASKS = ("query", "problem", "inputs", "text_input", "input_text", "request", "user", "human")
OPTION_KEYS = ("options", "choices", "A")
_QUESTION_KEYS = ("question", "query", "problem")
"""One of these is read beside an `instruction` or an `input`. The rest of `OTHER_ASKS` are read only without those."""
_CONTEXT_KEYS = ("context", "contexts", "passage")
_KEYS_OF_AN_ASK = frozenset([*ASKS, *OTHER_ASKS, "input", *_CONTEXT_KEYS, *OPTION_KEYS])


class Options(NamedTuple):
    """The options of a multiple-choice question."""

    keys: list[str]
    """These columns hold them."""
    by_label: dict[str, str]


_NO_OPTIONS = Options([], {})


def take_prompt(row: Row, context: Context, use_prompt: bool = True) -> list[Message]:
    """Return the messages before the answer. Without `use_prompt`, the column `prompt` is left unread."""
    if use_prompt and _prompt_is_chat(row.get("prompt")):
        return parse_message_column("prompt", row.pop("prompt"), context)
    history = _take_history(row, context)
    ask = take_ask(row, use_prompt=use_prompt)
    if not ask.strip() and not history:
        raise Skip("empty_prompt", "its prompt is empty, so its answer answers nothing. Fill it in, or remove it.")
    return [*history, Message("user", ask, -1)]


def map_prompt(example: Row, use_prompt: bool = True) -> RowKeys | None:
    """Return the keys that `take_prompt` would read, for the fast path. Return None if that cannot read them."""
    if use_prompt and isinstance(example.get("prompt"), list):
        return RowKeys(messages="prompt")
    if use_prompt and "prompt" in example:
        keys = RowKeys(asks=("prompt",), refused=_KEYS_OF_AN_ASK, guards={"prompt": opens_as_messages})
    else:
        asks = [key for key in ("instruction", "input") if key in example]
        questions = [key for key in _QUESTION_KEYS if key in example]
        keys = RowKeys(asks=tuple(asks + questions[:1]), refused=_KEYS_OF_AN_ASK)
    if keys.asks and all(isinstance(example[key], str) for key in keys.asks):
        return keys
    return None


def _prompt_is_chat(prompt: Any) -> bool:
    if isinstance(prompt, list | dict):
        return True
    if not opens_as_messages(prompt):
        return False
    try:
        structure("prompt", prompt)
    except Reject:  # it only begins with a chat, and goes on as text
        return False
    return True


def parse_message_column(key: str, turns: Any, context: Context) -> list[Message]:
    """Return the messages of a column that holds one message, or a list of them."""
    if isinstance(turns, list) and any(isinstance(turn, str) and not turn.startswith('{"') for turn in turns):
        raise wrong_type(key, turns, "a string, or messages with `role` and `content`")
    if isinstance(turns, dict):
        turns = [turns]
    return parse_message_list(key, turns, context)


def _take_history(row: Row, context: Context) -> list[Message]:
    """Return the earlier exchanges, which are pairs of strings or messages."""
    history = as_items("history", row.pop("history", None))
    if not history:
        return []
    if not all(isinstance(turn, dict) or (isinstance(turn, list) and len(turn) == 2) for turn in history):
        raise Reject("wrong_type", "`history` should be a list of [prompt, answer] pairs.")
    return parse_message_list("history", history, context)


def take_ask(row: Row, use_prompt: bool = False) -> str:
    """Return the ask: the text of each column that belongs to it, with a blank line between them."""
    if use_prompt and "prompt" in row:
        paragraphs = _take_paragraphs_of_prompt(row)
    else:
        prompt_keys = ("prompt",) if use_prompt else ()
        first_key(row, *prompt_keys, *ASKS, "input", *OTHER_ASKS)  # raises Reject if the row has none of them
        paragraphs = _take_paragraphs_of_instruction(row)
    ask = "\n\n".join(filter(None, paragraphs))

    options = peek_options(row)
    for key in options.keys:
        del row[key]
    if not ask.strip() or all(_is_listed(label, option, ask) for label, option in options.by_label.items()):
        return ask
    return ask + "\n\n" + "\n".join(f"{label}. {option}" for label, option in options.by_label.items())


def _take_paragraphs_of_prompt(row: Row) -> list[str]:
    prompt = take_text(row, "prompt")
    others = []
    if not isinstance(row.get("input"), list | dict):
        others.append(take_text(row, "input"))
    others.append(_take_context(row))
    # A prompt that was built from the other columns holds them already.
    return [prompt, *(other for other in others if other.strip() not in prompt)]


def _take_paragraphs_of_instruction(row: Row) -> list[str]:
    instruction = take_text(row, "instruction")
    input_text = take_text(row, "input")
    question_keys = _QUESTION_KEYS if instruction or input_text else ("question", *OTHER_ASKS)
    question = take_text(row, *question_keys)
    return [instruction, input_text, _take_context(row), question]


def _take_context(row: Row) -> str:
    """Return the passages that the ask is about. Each column is a text or a list of texts, or else is left unread."""
    passages = []
    for key in _CONTEXT_KEYS:
        column = row.get(key)
        if isinstance(column, list) and all(isinstance(passage, str) for passage in column):
            passages += row.pop(key)
        elif not isinstance(column, list | dict):
            passages.append(take_text(row, key))
    return "\n\n".join(filter(None, passages))


def _is_listed(label: str, option: str, ask: str) -> bool:
    """Return whether the ask has the option already, and its label, as in `A.` or `(A)`."""
    return option in ask and any(f"{label}{punctuation}" in ask for punctuation in ".):")


def peek_options(row: Row) -> Options:
    """Return a question's options, and leave the row as it is. They are in one column, or in columns A, B and so on."""
    for key in ("options", "choices"):
        if key in row:
            by_label = _options_in_column(key, row[key])
            if by_label:
                return Options([key], by_label)
    if "A" not in row:
        return _NO_OPTIONS
    letters = [letter for letter in "ABCDEFGH" if isinstance(row.get(letter), str | int | float)]
    if "B" not in letters:
        return _NO_OPTIONS
    return Options(letters, {letter: text(row, letter) for letter in letters if row[letter] != ""})


def _options_in_column(key: str, options: Any) -> dict[str, str]:
    """Return the options by label, or an empty dict if the column holds something else.

    Each step below turns one shape of the column into the next. A plain list is labelled A, B, C.
    """
    if isinstance(options, str):
        try:
            options = structure(key, options)
        except Reject:
            return {}
    if _has_label_and_text(options) and isinstance(options["label"], list):
        options = as_items(key, options)
    if isinstance(options, list) and all(map(_has_label_and_text, options)):
        options = {str(option["label"]): option["text"] for option in options}
    if isinstance(options, list) and len(options) <= len(ascii_uppercase):
        options = dict(zip(ascii_uppercase, options, strict=False))
    if isinstance(options, dict) and all(isinstance(option, str | int | float) for option in options.values()):
        return {str(label): text(options, label) for label in options}
    return {}


def _has_label_and_text(option: Any) -> bool:
    return isinstance(option, dict) and option.keys() == {"label", "text"}
