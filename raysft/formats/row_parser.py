"""The row parser turns one row into one record, or raises Reject.

A format's own `parse` does the part that depends on its keys. This file does all that is the same for every format:
it respells the row, looks for secrets, reads images, ratings and loss masks, and reports what is left of the row.
It defines what a row means. `columns/parsing.py` is its fast twin, for the usual chats.

Notes, harms and doubts are the three classes of problem in data, which `accounting/table.py` lists. A harm is a defect
that would teach the model something wrong, such as an answer that is cut off. A doubt is a row with two readings.
"""

from typing import Any

from raysft.accounting.table import DOUBTS, first_harm
from raysft.errors import RaysftError, Reject, unexpected
from raysft.formats.chat.calls.traces import up_to_unanswered_call
from raysft.formats.chat.endings import pass_on_ending
from raysft.formats.chat.harmful import without_harmful_answers
from raysft.formats.chat.images import has_grounding_placeholder, take_images, with_images
from raysft.formats.chat.parts import check_no_media
from raysft.formats.chat.problems import problems_in
from raysft.formats.chat.prompts import ASKS
from raysft.formats.chat.rendered import with_prompt_read_back
from raysft.formats.chat.weights import MASK_KEYS, apply_record_weights
from raysft.formats.choosing import format_for_row
from raysft.formats.context import Context
from raysft.formats.key_counts import SCORED
from raysft.formats.registry import FORMATS, LABELLING_TEMPLATES, RARE_KEYS, Format, format_of
from raysft.formats.schemas import schemas_of
from raysft.formats.scored.ratings import take_rating, train_last_alone
from raysft.formats.scored.rows import parse_scored
from raysft.formats.secrets import check_whole_row
from raysft.formats.values import Row, wrong_type
from raysft.objectives import OBJECTIVES
from raysft.reading.containers.tables import DOUBT_KEY
from raysft.reading.spellings import ANSWERS
from raysft.types import Chat, Record

_PROMPT_AND_ANSWER_KEYS = frozenset(["prompt", *ASKS, *ANSWERS])


def parse_record(file_row: Any, file_format: Format | None, context: Context) -> Record:
    """Return the record of a row as its file has it. A row with another format's keys is read as that format."""
    context.start_record()
    row = as_row(file_row, context)
    has_rare_key = not RARE_KEYS.isdisjoint(row)
    if has_rare_key and DOUBT_KEY in row:  # under this key, the reader of a table passes on a doubt about the row
        doubt = str(row.pop(DOUBT_KEY))
        if doubt in DOUBTS:
            context.ledger.problems.add(doubt)

    is_forced = context.format is not None  # by `--format`
    if file_format and (is_forced or (not has_rare_key and file_format.matches(row))):
        row_format = file_format
    else:
        row_format = format_for_row(row, file_format, context)
    check_whole_row(row, context)

    # Each step from here on takes the keys that it reads out of the row.
    unplaced_images = []
    if has_rare_key:
        check_no_media(row, context)
        unplaced_images = take_images(row, context)
    record = _parse_as(row_format, row, context, has_rare_key=has_rare_key)
    if not MASK_KEYS.isdisjoint(row):
        apply_record_weights(record, row, context)
    if "objects" in row and isinstance(record, Chat) and has_grounding_placeholder(record):
        context.ledger.problems.add("unfilled_placeholder")
    if context.images:
        record = with_images(record, unplaced_images, context)
    if context.in_session_log and isinstance(record, Chat):
        record = _finish_session_chat(record, context)

    if row:
        _report_unread_keys(row, record, context)
    return _without_harms(record, row_format.name, context)


def parse_alone(file_row: Any, context: Context) -> Record:
    """Parse a row without knowing its file's format. A row that cannot be read raises nothing but Reject."""
    try:
        return parse_record(file_row, FORMATS.get(context.format or ""), context)
    except Exception as error:
        raise refusal_for(error) from None


def refusal_for(error: Exception) -> Reject:
    """Return the Reject or Skip that an exception makes of its record. One that ends the run is raised again."""
    if isinstance(error, RaysftError | MemoryError):
        raise error
    if isinstance(error, Reject):  # make a new one, since the traceback would keep the whole record alive
        return type(error)(error.reason, error.detail)
    return unexpected(error)


def as_row(file_row: Any, context: Context) -> Row:
    """Return a copy of a row under raysft's keys. A bare list of messages becomes a row with `messages`."""
    if isinstance(file_row, Reject):  # the reader could not decode it
        raise file_row
    if isinstance(file_row, list) and file_row and isinstance(file_row[0], dict):
        file_row = {"messages": file_row}
    if not isinstance(file_row, dict):
        raise wrong_type("record", file_row, "a JSON object")
    context.row_keys = tuple(file_row)
    row = dict(context.keys.respelled(file_row))
    for schema in schemas_of(context.row_keys):
        for schema_key, key in schema.renames.items():
            if schema_key in row and key not in row and not context.ledger.ignores(schema_key):
                row[key] = row.pop(schema_key)
    if context.ledger.ignored:
        # The ignored keys go, unless no format could read the row without them.
        without_ignored = {key: value for key, value in row.items() if not context.ledger.ignores(str(key))}
        if len(without_ignored) < len(row) and format_of(without_ignored):
            return without_ignored
    return row


def _parse_as(row_format: Format, row: Row, context: Context, *, has_rare_key: bool) -> Record:
    """Run the format's parser, with the scores, ratings or labels that the objective and the template need."""
    if OBJECTIVES[context.recipe.objective].has_groups:
        context.ledger.format_name = SCORED
        return parse_scored(row, row_format, context)
    context.ledger.format_name = row_format.name
    rating = None
    if has_rare_key and row_format.takes_rating:
        rating = take_rating(row, context)
    if context.recipe.chat_template in LABELLING_TEMPLATES:
        parse_labelled = LABELLING_TEMPLATES[context.recipe.chat_template]
        record = parse_labelled(row, row_format.parse, context)
    else:
        record = row_format.parse(row, context)
    if rating and isinstance(record, Chat):
        train_last_alone(record, rating, context)
    return record


def _finish_session_chat(chat: Chat, context: Context) -> Chat:
    """Return a chat from an agent's session, ended at any call without a result, so that the turns before it train."""
    if not chat.tools and any(message.tool_calls for message in chat.messages):
        context.ledger.problems.add("tools_not_logged")
    if "no_result" in context.allowed:
        return chat
    context.ledger.problems.discard("no_result")
    return up_to_unanswered_call(chat)


def _report_unread_keys(rest: Row, record: Record, context: Context) -> None:
    """Hand the rest of a row to the ledger. A chat keeps those keys too, since its template may read them."""
    if not isinstance(record, Chat):
        context.ledger.unread("record", rest)
        return
    texts = [message.content for message in record.messages]
    without_copies = {key: value for key, value in rest.items() if value not in texts}  # a copy loses nothing
    record.unread = context.ledger.unread("record", without_copies)
    if not record.unread:
        return
    for key, value in record.unread.items():
        known_key = context.keys.known(key)
        # The row had two spellings of a prompt's or an answer's key, and only one of them was read.
        if known_key in _PROMPT_AND_ANSWER_KEYS and known_key not in rest and isinstance(value, str):
            raise Reject("ambiguous_key", f"it has both `{known_key}` and `{key:.60}`, with different texts.")
    if len(record.answers or ()) < 2:
        pass_on_ending(record.unread, record.messages[-1])


def _without_harms(record: Record, format_name: str, context: Context) -> Record:
    """Report the problems that show in the finished record, and raise Skip if it has a harm that is not allowed."""
    recipe = context.recipe
    trains_all = recipe.train_on == "all" or recipe.chat_template in LABELLING_TEMPLATES
    new_problems = problems_in(record, format_name, trains_all)
    if "rendered_prompt" in new_problems and "rendered_prompt" not in context.allowed and isinstance(record, Chat):
        record = with_prompt_read_back(record)
        new_problems = [*problems_in(record, format_name, trains_all), "read_back"]
    problems = context.ledger.problems
    problems.update(new_problems)
    if problems:
        skip = first_harm(problems, context.allowed)
        if skip:
            raise skip
    return without_harmful_answers(record, context)
