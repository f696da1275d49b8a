"""Why a model's answer ended, and whether the model had finished it.

An ending is a key such as `finish_reason`, with its value. An envelope is an object that a provider wraps around the
answer, such as the response, a choice or its message. The parsers of responses and of logs ask here, so that an answer
which was cut off is not trained.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from raysft.formats.values import Row
from raysft.reading.spellings import squeezed
from raysft.types import Message

# From the SDKs of OpenAI, Anthropic, Gemini (whose STOP is also 1), Bedrock and Cohere, from vLLM, TGI and Ollama, and
# from OpenTelemetry. Any other reason, such as a limit, a filter or an error, means that the answer is not whole.
_FINISHED_WITH_CALL = frozenset(["toolcall", "toolcalls", "tooluse", "functioncall"])
_FINISHED_WITH_TEXT = frozenset(
    """stop 1 end endturn stopsequence eos eostoken endoftext complete completed finish finished done success
    compaction""".split()  # noqa: SIM905
)
_NOT_REPORTED = frozenset(["", "0", "none", "null", "unknown", "unspecified"])
_CUT_OFF = frozenset(
    [
        "length",
        "maxtokens",
        "maxoutputtokens",
        "modelcontextwindowexceeded",
        "contentfilter",
        "safety",
        "abort",
        "error",
    ]
)
"""Outside a provider's response, a key such as `stop_reason` may be about a whole episode. Only these count there."""

_REASON_KEYS = ("finishreason", "stopreason", "donereason", "incompletedetails")
_ENVELOPE_KEYS = (
    *("response", "modeloutput", "body", "outputbodyjson", "choices", "candidates", "output", "message"),
    *("completion", "assistant", "reply", "result"),
)
_UNFINISHED_ITEM_STATUSES = ("incomplete", "in_progress")
_UNFINISHED_RESPONSE_STATUSES = (*_UNFINISHED_ITEM_STATUSES, "failed", "cancelled", "queued")


class FinishReason(NamedTuple):
    key: str
    """The key is spelled as in the row, so that a message can name it."""
    reason: Any


def is_reason_key(key: str) -> bool:
    return squeezed(key) in _REASON_KEYS


def is_finished_reason(reason: Any) -> bool:
    """Return whether an answer that ended for this reason is whole. An answer with no reason counts as whole."""
    name = _normalize(reason)
    return name in _FINISHED_WITH_TEXT or name in _FINISHED_WITH_CALL or name in _NOT_REPORTED


def ends_in_a_call(reason: Any) -> bool:
    return _normalize(reason) in _FINISHED_WITH_CALL


def may_be_cut_off(reason: Any) -> bool:
    """Return whether `cut_off_by` might object to this value of a reason key. The fast path leaves such rows alone."""
    return not isinstance(reason, str) or _normalize(reason) in _CUT_OFF


def _normalize(reason: Any) -> str:
    """Return a reason as the tables above spell it: `FinishReason.MAX_TOKENS` becomes `maxtokens`."""
    return squeezed(str(reason)[:80]).removeprefix("finishreason")


def is_unfinished_item(item: Any) -> bool:
    """Return whether an item of OpenAI's Responses API was still being written."""
    return isinstance(item, dict) and item.get("status") in _UNFINISHED_ITEM_STATUSES


def ending_of(holder: Row) -> FinishReason | None:
    """Return the ending among an object's own keys.

    Only the first counts: vLLM's `stop_reason`, beside its `finish_reason`, is the text that it stopped at.
    """
    for key in _keys_that_spell(tuple(holder), _REASON_KEYS):
        reason = holder[key]
        if isinstance(reason, dict):
            reason = reason.get("reason") or reason.get("type") or reason.get("unified")
        if reason:
            return FinishReason(key, reason)
    return None


def cut_off_by(holder: Row) -> FinishReason | None:
    """Return the ending of a record or a message if it says that the answer was cut off."""
    ending = ending_of(holder)
    if ending and _normalize(ending.reason) in _CUT_OFF:
        return ending
    return None


def pass_on_ending(holder: Row, answer: Message) -> None:
    """If the keys beside an answer say that it was cut off, copy that to the message, where `harmful.py` finds it."""
    ending = cut_off_by(holder)
    if ending:
        answer.unread = (answer.unread or {}) | {ending.key: ending.reason}


def outermost_ending(row: Row) -> FinishReason | None:
    """Return the first ending on the way from a row to its answer."""
    for envelope in _envelopes(row):
        ending = ending_of(envelope)
        if ending:
            return ending
    return None


def endings_within(message: Row) -> list[Any]:
    """Return the reasons that a traced message gives for its end, also those in LangChain's metadata."""
    reasons = []
    for holder in (message, message.get("response_metadata"), message.get("additional_kwargs")):
        if not isinstance(holder, dict):
            continue
        ending = ending_of(holder)
        if ending:
            reasons.append(ending.reason)
        # The provider's own tool may fail within an answer that goes on to its end.
        if is_unfinished_item(holder) or (
            holder.get("status") in _UNFINISHED_RESPONSE_STATUSES and not _is_call(holder)
        ):
            reasons.append(holder["status"])
    if message.get("invalid_tool_calls"):
        reasons.append("invalid_tool_calls")
    return reasons


def unfinished_endings(row: Row, key: str | None = None) -> list[FinishReason]:
    """Return every key which says that the answer in a row, or under this key of the row, is unfinished."""
    signs = []
    for envelope in _envelopes(row, key):
        ending = ending_of(envelope)
        if ending and not is_finished_reason(ending.reason):
            signs.append(ending)
        if isinstance(envelope.get("output"), list):
            signs += [FinishReason("status", item["status"]) for item in envelope["output"] if is_unfinished_item(item)]
        if envelope is row and row.get("object") != "response":  # a record's own `status` is about its task
            continue
        if envelope.get("status") in _UNFINISHED_RESPONSE_STATUSES and not _is_call(envelope):
            signs.append(FinishReason("status", envelope["status"]))
        if envelope.get("error") and "type" not in envelope:
            signs.append(FinishReason("error", "set"))
        if envelope.get("done") is False:
            signs.append(FinishReason("done", "false"))
    return signs


def _is_call(item: Row) -> bool:
    return str(item.get("type")).endswith("_call")


def _envelopes(row: Row, key: str | None = None) -> Iterator[Row]:
    """Yield the row, and then each object on the way to its first answer. The way starts at `key`, if one is given."""
    yield row
    inner = _unwrap(row) if key is None else row.get(key)
    while inner:
        if isinstance(inner, list):
            inner = inner[0]
        if not isinstance(inner, dict):
            return
        yield inner
        inner = _unwrap(inner)


def _unwrap(envelope: Row) -> Any:
    for key in _keys_that_spell(tuple(envelope), _ENVELOPE_KEYS):
        if envelope[key] and isinstance(envelope[key], list | dict):
            return envelope[key]
    return None


@lru_cache(maxsize=1024)
def _keys_that_spell(keys: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    """Return the keys that are spellings of these squeezed names, in the order of the names."""
    return [key for name in names for key in keys if squeezed(str(key)) == name]
