"""Open-Llama's instruction shards, whose name picks the converter."""

import re
from collections.abc import Callable

from raysft.errors import Reject, Skip
from raysft.formats.chat.chat_keys import chat_of
from raysft.formats.chat.prompts import take_ask
from raysft.formats.chat.turns import check_depth
from raysft.formats.chat.weights import take_weight
from raysft.formats.context import Context
from raysft.formats.values import Row, first_key, items, take_text, without_eos, wrong_type
from raysft.types import Chat, Document, Message, Omission, Passage, Span

Exchanges = list[tuple[str, str]]

_SHARD = re.compile(r"(?:^|[/\\])part-([^/\\]+)-\d+\.jsonl(?:\.\w+)?$")


def _self_instruct(row: Row, context: Context, left_out: list[Omission]) -> Exchanges:
    prompt, completion = (take_text(row, first_key(row, key)) for key in ("prompt", "completion"))
    return [(prompt.removesuffix("Output:").strip(), completion.strip())]


def _instruction(row: Row, context: Context, left_out: list[Omission]) -> Exchanges:
    key, answer = first_key(row, "instruction"), take_text(row, first_key(row, "output", "response", "answer"))
    if _is_exact(context):
        return [(take_text(row, key).replace("\\n", ""), answer.replace("\\n", ""))]
    return [(take_ask(row), answer)]


def _belle_multiturn(row: Row, context: Context, left_out: list[Omission]) -> Exchanges:
    parts = [take_text(row, first_key(row, key)) for key in ("instruction", "output")]
    whole = "".join(part.replace("\\n", "") if _is_exact(context) else part for part in parts)
    exchanges = []
    for piece in filter(str.strip, whole.split("Human:")):
        sides = piece.split("Assistant:")
        if len(sides) == 2:
            exchanges.append((sides[0].strip(), sides[1].strip()))
        else:
            left_out.append(
                Omission("unpaired_turn", f"{piece.strip()!r:.60} has {len(sides) - 1} `Assistant:` marks, not 1.")
            )
    return exchanges


def _sharegpt(row: Row, context: Context, left_out: list[Omission]) -> Exchanges:
    turns = []
    for given in items("conversations", row.pop(first_key(row, "conversations"))):
        if not isinstance(given, dict):
            raise wrong_type("conversations", given, "a list of objects with `from` and `value`")
        turn = dict(context.keys.respelled(given))
        role, said = (take_text(turn, first_key(turn, key)) for key in ("from", "value"))
        if take_weight(turn, context) not in (None, 1):
            raise Reject("invalid_mask", "the open-llama format has no weights. Use --format sharegpt.")
        context.ledger.unread("message", turn)
        turns.append((role.strip().lower(), said))
    roles = [role for role, _ in turns]
    firsts = [at for at in range(roles[:1] != ["human"], len(turns), 2) if roles[at : at + 2] == ["human", "gpt"]]
    for at in sorted(set(range(len(turns))) - {*firsts, *(first + 1 for first in firsts)}):
        left_out.append(
            Omission("unpaired_turn", f"turn {at + 1}, from {roles[at]!r:.40}, is not in a human and gpt pair.")
        )
    return [(turns[at][1].strip(), turns[at + 1][1].strip()) for at in firsts]


_CONVERTERS: dict[str, Callable[[Row, Context, list[Omission]], Exchanges]] = {
    "self_instruct": _self_instruct,
    "belle_1M": _instruction,
    "belle_0.5M": _instruction,
    "belle_school_math_0.25M": _instruction,
    "instruct_to_code": _instruction,
    "belle_multiturn_chat_0.8M": _belle_multiturn,
    "sharegpt_90K": _sharegpt,
}
_BY_KEY = {"conversations": _sharegpt, "prompt": _self_instruct, "instruction": _instruction}


def _is_exact(context: Context) -> bool:
    return context.recipe.preset == "open-llama"


def shard_dataset(name: str) -> str | None:
    found = _SHARD.search(name)
    return found[1] if found and found[1] in _CONVERTERS else None


def is_open_llama(row: Row) -> bool:
    dataset = row.get("dataset")
    return type(dataset) is str and dataset in _CONVERTERS and not _BY_KEY.keys().isdisjoint(row)


def parse_open_llama(row: Row, context: Context) -> Chat | Document:
    dataset = row.pop("dataset") if is_open_llama(row) else shard_dataset(context.file)
    convert = _CONVERTERS.get(dataset or "") or next((_BY_KEY[key] for key in _BY_KEY if key in row), None)
    if convert is None:
        raise Reject(
            "unknown_format",
            "it has no `conversations`, `prompt` or `instruction`. If one has another name, map it in `field_names`.",
        )
    left_out: list[Omission] = []
    exchanges = convert(row, context, left_out)
    if not exchanges:
        raise Skip("no_reply", "it holds no prompt with an answer.")
    check_depth(2 * len(exchanges), context)
    record = _document(exchanges) if _is_exact(context) else chat_of(_messages(exchanges), row, context)
    record.left_out = [*(record.left_out or []), *left_out] or None
    return record


def _document(exchanges: Exchanges) -> Document:
    spans = [Span(f"user:{prompt}\nsystem:{answer}", 1.0, alone=True, eos=True) for prompt, answer in exchanges]
    return Document([Passage(spans, "never", "segment")], exchanges[0][0])


def _messages(exchanges: Exchanges) -> list[Message]:
    messages: list[Message] = []
    for prompt, answer in exchanges:
        messages += Message("user", prompt, len(messages) - 1), Message("assistant", without_eos(answer), len(messages))
    return messages
