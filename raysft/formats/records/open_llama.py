"""The instruction data of the Open-Llama project, read as that project's converters read it.

A file's name, such as `part-belle_1M-0.jsonl`, or a row's `dataset` key says which data set it is of, and so picks the
converter. A row becomes a chat. Under the `open-llama` preset it becomes the exact text that Open-Llama trains on.
"""

import re
from collections.abc import Callable

from raysft.errors import Reject, Skip
from raysft.formats.chat.chat_keys import chat_of
from raysft.formats.chat.prompts import take_ask
from raysft.formats.chat.tree import check_depth
from raysft.formats.chat.weights import take_weight
from raysft.formats.context import Context
from raysft.formats.values import Row, as_items, first_key, take_text, without_eos, wrong_type
from raysft.types import Chat, Document, Message, Omission, Passage, Span

_Exchanges = list[tuple[str, str]]
"""Each is a prompt and its answer."""
_Converter = Callable[[Row, Context, list[Omission]], _Exchanges]
"""It takes a row's exchanges out of it, and adds the turns that it drops to the list."""

_SHARD_NAME = re.compile(r"(?:^|[/\\])part-([^/\\]+)-\d+\.jsonl(?:\.\w+)?$")


def is_open_llama(row: Row) -> bool:
    dataset = row.get("dataset")
    return type(dataset) is str and dataset in _CONVERTERS and not _CONVERTERS_BY_KEY.keys().isdisjoint(row)


def is_shard(file: str) -> bool:
    return _dataset_of_file(file) is not None


def parse_open_llama(row: Row, context: Context) -> Chat | Document:
    convert = _pick_converter(row, context)
    left_out: list[Omission] = []
    exchanges = convert(row, context, left_out)
    if not exchanges:
        raise Skip("no_reply", "it holds no prompt with an answer.")
    check_depth(2 * len(exchanges), context)
    record = _as_document(exchanges) if _is_exact(context) else chat_of(_as_messages(exchanges), row, context)
    record.left_out = [*(record.left_out or []), *left_out] or None
    return record


def _dataset_of_file(file: str) -> str | None:
    match = _SHARD_NAME.search(file)
    if match and match[1] in _CONVERTERS:
        return match[1]
    return None


def _pick_converter(row: Row, context: Context) -> _Converter:
    if is_open_llama(row):
        return _CONVERTERS[row.pop("dataset")]
    dataset = _dataset_of_file(context.file)
    if dataset:
        return _CONVERTERS[dataset]
    for key, converter in _CONVERTERS_BY_KEY.items():
        if key in row:
            return converter
    raise Reject(
        "unknown_format",
        "it has no `conversations`, `prompt` or `instruction`. If one has another name, map it in `field_names`.",
    )


def _is_exact(context: Context) -> bool:
    """Return whether the text must be Open-Llama's own, even where that removes each written-out line break."""
    return context.recipe.preset == "open-llama"


def _as_document(exchanges: _Exchanges) -> Document:
    spans = [Span(f"user:{prompt}\nsystem:{answer}", 1.0, alone=True, eos=True) for prompt, answer in exchanges]
    first_prompt, _ = exchanges[0]
    return Document([Passage(spans, "never", "segment")], first_prompt)


def _as_messages(exchanges: _Exchanges) -> list[Message]:
    messages: list[Message] = []
    for prompt, answer in exchanges:
        messages.append(Message("user", prompt, len(messages) - 1))
        messages.append(Message("assistant", without_eos(answer), len(messages) - 1))
    return messages


def _convert_self_instruct(row: Row, context: Context, left_out: list[Omission]) -> _Exchanges:
    prompt = take_text(row, first_key(row, "prompt"))
    completion = take_text(row, first_key(row, "completion"))
    return [(prompt.removesuffix("Output:").strip(), completion.strip())]


def _convert_instruction(row: Row, context: Context, left_out: list[Omission]) -> _Exchanges:
    prompt_key = first_key(row, "instruction")
    answer = take_text(row, first_key(row, "output", "response", "answer"))
    if _is_exact(context):
        return [(take_text(row, prompt_key).replace("\\n", ""), answer.replace("\\n", ""))]
    return [(take_ask(row), answer)]


def _convert_belle_multiturn(row: Row, context: Context, left_out: list[Omission]) -> _Exchanges:
    """Split one text, in which `Human:` and `Assistant:` mark the turns."""
    history = take_text(row, first_key(row, "instruction"))
    last_answer = take_text(row, first_key(row, "output"))
    if _is_exact(context):
        history = history.replace("\\n", "")
        last_answer = last_answer.replace("\\n", "")
    exchanges = []
    for exchange in filter(str.strip, (history + last_answer).split("Human:")):
        prompt, *answers = exchange.split("Assistant:")
        if len(answers) == 1:
            exchanges.append((prompt.strip(), answers[0].strip()))
        else:
            detail = f"{exchange.strip()!r:.60} has {len(answers)} `Assistant:` marks, not 1."
            left_out.append(Omission("unpaired_turn", detail))
    return exchanges


def _convert_sharegpt(row: Row, context: Context, left_out: list[Omission]) -> _Exchanges:
    """Take the turns two at a time, from the first that may be the human's. Keep each pair of human and gpt."""
    roles, texts = _take_sharegpt_turns(row, context)
    start = 0 if roles[:1] == ["human"] else 1
    exchanges = []
    paired_turns: set[int] = set()
    for index in range(start, len(roles), 2):
        if roles[index : index + 2] == ["human", "gpt"]:
            exchanges.append((texts[index].strip(), texts[index + 1].strip()))
            paired_turns.update((index, index + 1))
    for index, role in enumerate(roles):
        if index not in paired_turns:
            detail = f"turn {index + 1}, from {role!r:.40}, is not in a human and gpt pair."
            left_out.append(Omission("unpaired_turn", detail))
    return exchanges


def _take_sharegpt_turns(row: Row, context: Context) -> tuple[list[str], list[str]]:
    """Return the role of each turn, and the text of each."""
    roles = []
    texts = []
    for file_turn in as_items("conversations", row.pop(first_key(row, "conversations"))):
        if not isinstance(file_turn, dict):
            raise wrong_type("conversations", file_turn, "a list of objects with `from` and `value`")
        turn = dict(context.keys.respelled(file_turn))
        roles.append(take_text(turn, first_key(turn, "from")).strip().lower())
        texts.append(take_text(turn, first_key(turn, "value")))
        if take_weight(turn, context) not in (None, 1):
            raise Reject("invalid_mask", "the open-llama format has no weights. Use --format sharegpt.")
        context.ledger.unread("message", turn)
    return roles, texts


_CONVERTERS: dict[str, _Converter] = {
    "self_instruct": _convert_self_instruct,
    "belle_1M": _convert_instruction,
    "belle_0.5M": _convert_instruction,
    "belle_school_math_0.25M": _convert_instruction,
    "instruct_to_code": _convert_instruction,
    "belle_multiturn_chat_0.8M": _convert_belle_multiturn,
    "sharegpt_90K": _convert_sharegpt,
}
_CONVERTERS_BY_KEY: dict[str, _Converter] = {
    "conversations": _convert_sharegpt,
    "prompt": _convert_self_instruct,
    "instruction": _convert_instruction,
}
"""Where nothing names the data set, the first of these keys that the row has picks the converter."""
