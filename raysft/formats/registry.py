"""The formats, in the order in which they are tried."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from raysft.formats.chat.parts import MEDIA_KEYS
from raysft.formats.columns.row import RowKeys
from raysft.formats.context import Context
from raysft.formats.records import (
    alpaca,
    chats,
    completions,
    logs,
    open_llama,
    openassistant,
    pictures,
    responses,
    segments,
    stepwise,
    text,
    token_ids,
    verdict,
    xlam,
)
from raysft.formats.scored import judged, preference, ranked
from raysft.formats.values import Row
from raysft.reading.containers.tables import REMARK_KEY
from raysft.reading.spellings import IMAGE_KEYS
from raysft.types import Record


class Format(NamedTuple):
    name: str
    matches: Callable[[Row], bool]
    parse: Callable[[Row, Context], Record]
    """Takes the keys that it reads out of the row. Those that it leaves are named as unread."""
    map_keys: Callable[[Row, Context], RowKeys | None] | None = None
    """Takes an example of each key's value, and says which hold the fields of the canonical row."""


RARE_KEYS = MEDIA_KEYS | IMAGE_KEYS | preference.RATING_KEYS | {"dataset", "input_ids", REMARK_KEY}
"""Keys that can change what a record is, whatever its file's format."""


def _by_name_only(row: Row) -> bool:
    return False


def _is_pair(row: Row) -> bool:
    """Beside `response_a` and `response_b`, `chosen` is a verdict."""
    return preference.is_preference(row) and not judged.is_judged(row)


FORMATS = {
    one.name: one
    for one in [
        Format("preference", _is_pair, preference.parse_preference, preference.map_pair),
        Format("judged", judged.is_judged, judged.parse_judged),
        Format("ranked", ranked.is_ranked, ranked.parse_ranked),
        Format("open-llama", open_llama.is_open_llama, open_llama.parse_open_llama),
        Format("messages", chats.is_messages, chats.parse_messages, chats.map_chat),
        Format("sharegpt", chats.is_sharegpt, chats.parse_sharegpt, chats.map_chat),
        Format("openassistant", openassistant.is_tree, openassistant.parse_tree),
        Format("openassistant-table", _by_name_only, openassistant.parse_tree),
        Format("cauldron", pictures.is_cauldron, pictures.parse_cauldron),
        Format("gemini", chats.is_gemini, chats.parse_gemini),
        Format("log", logs.is_log, logs.parse_log),
        Format("tokens", token_ids.is_tokens, token_ids.parse_tokens),
        Format(
            "prompt-completion",
            completions.is_prompt_completion,
            completions.parse_prompt_completion,
            completions.map_prompt_completion,
        ),
        Format("completion", _by_name_only, completions.parse_completion),
        Format("responses", responses.is_responses, responses.parse_responses),
        Format("xlam", xlam.is_xlam, xlam.parse_xlam),
        Format("alpaca", alpaca.is_alpaca, alpaca.parse_alpaca, alpaca.map_alpaca),
        Format("stepwise", stepwise.is_stepwise, stepwise.parse_stepwise),
        Format("trace", chats.is_trace, chats.parse_trace),
        Format("segments", segments.is_segments, segments.parse_segments),
        Format("input-ids", token_ids.is_input_ids, token_ids.parse_input_ids),
        Format("verdict", verdict.is_verdict, verdict.parse_verdict),
        Format("caption", pictures.is_caption, pictures.parse_caption),
        Format("text", text.is_text, text.parse_text),
    ]
}


def format_of(row: Row) -> Format | None:
    return next((one for one in FORMATS.values() if one.matches(row)), None)


def commonest_format(rows: Iterable[Row]) -> Format | None:
    found = Counter(filter(None, map(format_of, rows))).most_common(1)
    return found[0][0] if found else None
