"""The formats, in the order in which they are tried. The rest of raysft reaches a format only through this file.

To add a format, write a file in `records/` with two functions:

    from raysft.formats.chat.chat_keys import chat_of
    from raysft.formats.context import Context
    from raysft.formats.values import Row, answer_text, take_text
    from raysft.types import Chat, Message

    def is_riddle(row: Row) -> bool:
        return "riddle" in row and "solved" in row

    def parse_riddle(row: Row, context: Context) -> Chat:
        ask = Message("user", take_text(row, "riddle"), parent=-1)
        answer = Message("assistant", answer_text(row, "solved"), parent=0)  # this removes a closing EOS
        if row.get("rules") and "system" not in row:  # beside a `system`, it stays and is reported as unread
            row["system"] = row.pop("rules")
        return chat_of([ask, answer], row, context)

Add `Format("riddle", riddle.is_riddle, riddle.parse_riddle)` to `_IN_ORDER`, above any format that would match its rows
too. CONTRIBUTING.md has the remaining steps.

A row comes without nulls, and with raysft's spelling of each key that `reading/spellings.py` lists. The parser takes
out the keys that it reads, with the functions of `values.py`, and those that it leaves are reported as unread.
`chat_of` reads the keys that any chat may have, such as `system` and `tools`. The parser raises `Reject` for a
malformed row and `Skip` for one with nothing to train, each with a reason from `accounting/table.py`.
"""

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
    steerlm,
    stepwise,
    text,
    token_ids,
    verdict,
    xlam,
)
from raysft.formats.scored import judged, preference, ranked
from raysft.formats.values import Row
from raysft.reading.containers.tables import DOUBT_KEY
from raysft.reading.spellings import IMAGE_KEYS
from raysft.types import Record

Parse = Callable[[Row, Context], Record]
MapKeys = Callable[[Row, Context], RowKeys | None]


class Format(NamedTuple):
    """A way to read a row. Most formats need only the first three fields."""

    name: str
    """The name that `--format` takes."""
    matches: Callable[[Row], bool]
    """It returns whether a row has this format's keys. A file is of the format that most of its first rows match."""
    parse: Parse
    """It returns a row's record, and takes the keys that it reads out of the row."""
    map_keys: MapKeys | None = None
    """It turns on the fast path for chats, which `columns/row.py` describes. Without it, `parse` reads every row."""
    takes_rating: bool = True
    """Under `sft`, a key such as `label` may say that the answer is bad. It is false if `parse` reads such keys."""
    claims_file: Callable[[str], bool] | None = None
    """It returns whether a file's name alone makes all its rows of this format."""
    claims_row: Callable[[Row], bool] | None = None
    """It returns whether a row's format must be looked for afresh, even if its file's format matches it too."""
    marker_key: str | None = None
    """This key is metadata in other formats, unless its value makes `claims_row` true."""
    replaces: tuple[str, ...] = ()
    """Under the preset that has this format's name, it reads the rows of these formats too."""


def _by_name_only(row: Row) -> bool:
    return False


def _is_pair(row: Row) -> bool:
    # Beside `response_a` and `response_b`, `chosen` is a verdict.
    return preference.is_preference(row) and not judged.is_judged(row)


_IN_ORDER = [
    Format(
        "preference",
        _is_pair,
        preference.parse_preference,
        preference.map_pair,
        takes_rating=False,
        claims_row=preference.is_preference,
    ),
    Format("judged", judged.is_judged, judged.parse_judged, takes_rating=False),
    Format("ranked", ranked.is_ranked, ranked.parse_ranked, takes_rating=False),
    Format(
        "open-llama",
        open_llama.is_open_llama,
        open_llama.parse_open_llama,
        claims_file=open_llama.is_shard,
        claims_row=open_llama.is_open_llama,
        marker_key="dataset",
        replaces=("sharegpt", "alpaca", "prompt-completion"),
    ),
    Format("messages", chats.is_messages, chats.MESSAGES.parse, chats.MESSAGES.map_keys),
    Format("sharegpt", chats.is_sharegpt, chats.SHAREGPT.parse, chats.SHAREGPT.map_keys),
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
    Format("verdict", verdict.is_verdict, verdict.parse_verdict, takes_rating=False),
    Format("caption", pictures.is_caption, pictures.parse_caption),
    Format("text", text.is_text, text.parse_text, takes_rating=False),
]
FORMATS = {row_format.name: row_format for row_format in _IN_ORDER}

LABELLING_TEMPLATES: dict[str | None, Callable[[Row, Parse, Context], Record]] = {"steerlm": steerlm.parse_labelled}
"""These chat templates may train any turn, with a label beside it. Each has a parser that wraps the format's own."""

MARKER_KEYS = frozenset(row_format.marker_key for row_format in _IN_ORDER if row_format.marker_key)
RARE_KEYS = MEDIA_KEYS | IMAGE_KEYS | preference.RATING_KEYS | MARKER_KEYS | {"input_ids", DOUBT_KEY}
"""These keys can change what a record is, whatever its file's format. A row without any skips the checks for them."""
_ROW_CLAIMS = [row_format.claims_row for row_format in _IN_ORDER if row_format.claims_row]


def format_of(row: Row) -> Format | None:
    """Return the first format that matches a row."""
    return next((row_format for row_format in FORMATS.values() if row_format.matches(row)), None)


def commonest_format(rows: Iterable[Row]) -> Format | None:
    rows_by_format = Counter(filter(None, map(format_of, rows)))
    if not rows_by_format:
        return None
    return rows_by_format.most_common(1)[0][0]


def is_claimed(row: Row) -> bool:
    """Return whether any format's `claims_row` is true of a row."""
    return any(claims_row(row) for claims_row in _ROW_CLAIMS)
