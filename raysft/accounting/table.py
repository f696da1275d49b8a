"""Every problem that a record can have, and every reason for leaving one out, is declared here.

A problem is of one of three classes:
- A note leaves the sample right. It is reported once, with a count.
- A harm would make the sample teach what the data does not say, so the record or the turn is left out.
- A doubt is a file that has two readings. It stops the run.

The recipe's `allow` turns a harm into a note, and takes a doubt's first reading.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from raysft.errors import Skip


@dataclass(frozen=True)
class Note:
    unit: str
    """What its count is of, such as `record` or `turn`."""
    text: str


@dataclass(frozen=True)
class Harm:
    text: str
    remedy: str


@dataclass(frozen=True)
class Doubt:
    text: str
    allowed_reading: str
    """The reading that `allow` takes. It follows "If" in the message."""
    other_reading: str
    """The other reading, and then its remedy. It follows "If" too."""
    settled_by: str | None = None
    """A note on any record of the source that shows the first reading to be right."""


NOTES = {
    # From parsing
    "unanswered": Note(
        "record",
        "the closing messages are unanswered, so they are in no sample. If one of them is an answer, give it the "
        "role `assistant`. For sft, --train-on all trains every message",
    ),
    "record_weight": Note(
        "record",
        "a key of the record, such as `weight`, scales its loss. If that is no loss weight, list it in `ignore_keys`",
    ),
    "first_option": Note("record", "the answer is 0 beside a list of options, so such numbers are counted from 0"),
    "thought_alone": Note(
        "record", "the closing reasoning leads to no answer or call, so it is not trained. Add what came after it"
    ),
    "stray_result": Note(
        "record", "a tool result's id is that of no call before it, so it stays where it is. Check the trace"
    ),
    "read_back": Note("record", "the text is a chat that is rendered already, so only its answers are trained"),
    "stop_sequence": Note(
        "record", "the prompt's separator and the completion's stop sequence, of OpenAI's legacy format, are removed"
    ),
    "turn_cut_off": Note("record", "an answer was interrupted, was cut off or failed, so it is context"),
    "tools_not_logged": Note(
        "record",
        "the log has calls and no definitions of their tools. If the model will be served with them, add them as "
        "`tools` in a --transform, with --group-by",
    ),
    "verdict_two": Note("record", "the verdict is the number of the last answer, so such numbers are counted from 1"),
    "verdict_negative": Note("record", "the verdict is a sign, and a negative one prefers the first answer"),
    "safer_answer": Note(
        "record",
        "the better answer is trained as such, and the other is marked as the safer. To go by that mark, list the "
        "key of the better one in `ignore_keys`",
    ),
    # From rendering
    "prompt_not_prefix": Note(
        "turn",
        "the template's generation prompt is not how the turn begins (it opens a thinking block, say), "
        "so training starts where the two part",
    ),
    "reasoning_dropped": Note(
        "turn",
        "the template does not write the reasoning. To train it, use a template that does (--chat-template), "
        "or set `reasoning: inline`",
    ),
    "content_dropped": Note(
        "turn",
        "the template does not write the text beside the tool calls. To train it, give it a turn of its own, "
        "or use another --chat-template",
    ),
    "outside_marks": Note(
        "turn",
        "reasoning, text or calls lie outside the template's {% generation %} marks, and are not trained. "
        "To train them, widen or remove the marks",
    ),
    "calls_in_turn": Note(
        "turn",
        "the template writes one call a turn, so parallel calls are trained as successive ones, each with its result",
    ),
    "context_weight": Note(
        "record",
        "a message that is not the assistant's has a weight, and is not trained. --train-on all trains those too",
    ),
    "own_template": Note("record", "the text is in the model's own template, and is taken as it is"),
    "special_text": Note("record", "special-token text is encoded as ordinary characters (see --special-tokens)"),
    "special_allowed": Note("record", "special-token text is encoded as those tokens (--special-tokens allow)"),
    # From cutting to length
    "windowed": Note("record", "a chat over --max-length is cut into windows at turn boundaries"),
    "history_cut": Note("group", "some earlier exchanges are left out, alike for all the answers, so that they fit"),
    "weight_unused": Note(
        "sample", "a loss weight counts as 1, since an answer is scored by its whole log-probability"
    ),
    "truncated": Note("sample", "the end is cut off at --max-length"),
    "segmented": Note("sample", "a text over --max-length is cut into segments"),
    "prompt_cut": Note("sample", "the start of the prompt is cut off to fit --max-length"),
    # From the fast paths
    "reference_rows": Note("text", "`tokenizers` does the work, because the fast engine cannot"),
    "audit_failed": Note(
        "split",
        "a fast path disagreed with its reference, so all was done again the slow way. "
        "The store is right; please report it",
    ),
}

_WITH_TOOLS = "Use a --chat-template with tools, such as Qwen3's"
HARMS = {
    "system_dropped": Harm(
        "the template leaves out the system prompt",
        "Move it into the first user turn, or use another --chat-template",
    ),
    "tools_dropped": Harm("the template leaves out the tool definitions", _WITH_TOOLS),
    "results_dropped": Harm("the template leaves out the tool results", _WITH_TOOLS),
    "documents_dropped": Harm(
        "the template does not read the `documents`",
        "Move them into the prompt, use a --chat-template that reads them, or list the key in `ignore_keys`",
    ),
    "second_system": Harm(
        "the record has a system prompt beside the one that its messages open with, and the model sees only that one",
        "Join the two, or list the record's key in `ignore_keys`",
    ),
    "context_not_logged": Harm(
        "the provider kept a part of the context that the log lacks, such as an earlier response or a search result",
        "Log that too",
    ),
    "no_result": Harm("the chat goes on after a tool call that has no result", "Add the `tool` message"),
    "rendered_text": Harm(
        "`text` is a chat that is rendered already, and cannot be read back into messages",
        "Give the chat as `messages`, or as `segments` with a `label` each",
    ),
    "rendered_prompt": Harm(
        "the prompt has a chat template's markers already, and cannot be read back into messages",
        "Remove the markers, or give the prompt as a list of messages",
    ),
    "lone_image_marker": Harm(
        "a user's turn has an image's marker, such as `<image>`, `<image1>` or `<img>`, and no image for it",
        "Write `<image>` there, and give the image under `images`, or map its key to that name in `field_names`",
    ),
    "unfilled_placeholder": Harm(
        "its text has the placeholders `<ref-object>` or `<bbox>`, whose values stand apart in `objects`",
        "Fill them in with a --transform, and write each box as your model expects it",
    ),
    "unclosed_reasoning": Harm(
        "an answer opens its reasoning and never closes it",
        "Generate the answer again with a higher limit on its length, or close the reasoning",
    ),
    "undeclared_tool": Harm(
        "an answer calls a tool that the record does not declare", "Add the tool to `tools`, or mend the call's name"
    ),
    "missing_argument": Harm(
        "a tool call lacks an argument that its tool requires", "Add the argument, or mend the tool's `required`"
    ),
    "secret": Harm("a record holds a private key or a provider's token", "Revoke it, and remove it from the file"),
    "undesirable": Harm("the data marks the answer as bad", "--objective binary trains on labelled answers"),
    "spam": Harm("OpenAssistant's reviewers marked a reply as spam", "--objective preference trains on ranked replies"),
    "worse_answer": Harm(
        "the sample is of an exported group, and is not marked as its `best`",
        "An export with no `best` column must be written again",
    ),
}

LONG_TEXT = 200
"""An unread text of this many characters is left behind. A title or a label is shorter."""

DOUBTS = {
    "left_behind": Doubt(
        "a key that is not read holds a long text, messages, an image or a link to another row",
        "the model does not need it",
        "it does, map the key in `field_names`",
    ),
    "bad_rating": Doubt(
        "a label, an outcome or a reward may say whether the answer is good",
        "it is a rating, and bad answers are to be left out",
        "it is a class or a grade, list the key in `ignore_keys`",
    ),
    "score_order": Doubt(
        "a number may say which answer is better",
        "the highest score, or the lowest rank, is the best",
        "it is the other way round, map a score to `rank` or a rank to `score` in `field_names`",
    ),
    "two_scores": Doubt(
        "two keys score the answers, and put them in different orders",
        "the first of them counts",
        "the other does, list the first in `ignore_keys`",
    ),
    "answer_index": Doubt(
        "the answer is a number beside a list of options",
        "it counts from 0",
        "it counts from 1, write the option's letter",
        settled_by="first_option",
    ),
    "verdict_zero": Doubt(
        "the verdict is 0 or 1 beside answers that are not numbered",
        "0 is the first answer, 1 the second and 2 a tie",
        "1 means that the first is better, give its key the name `first_wins` in `field_names`. If 0 is a tie, "
        "write `tie` in its place",
    ),
    "verdict_one": Doubt(
        "the verdict is a number, and none is that of the last answer",
        "1 is the first answer and 0 a tie",
        "it counts from 0, give --allow verdict_zero",
        settled_by="verdict_two",
    ),
    "verdict_sign": Doubt(
        "the verdict is a number that may be a sign",
        "a negative one prefers the first answer, a positive one the second, and 0 is a tie",
        "it means something else, write `first`, `second` or `tie` in its place, in the file or in a --transform",
        settled_by="verdict_negative",
    ),
    "verdict_key": Doubt(
        "a key names one of the answers, and its own name does not say why",
        "it names the better one",
        "it names the worse one, map it to `loser` in `field_names`",
    ),
    "two_verdicts": Doubt(
        "two keys each name the better answer, and they differ",
        "the first of them counts",
        "the other does, list the first in `ignore_keys`",
    ),
    "several_chats": Doubt(
        "the rows are a message each, and a system prompt or one of their keys seems to start a new chat",
        "they are one chat",
        "they are several, give --group-by with the key that the rows of a chat share",
    ),
    "id_across_files": Doubt(
        "rows of several files have one id",
        "they are one chat",
        "each file counts its chats afresh, give --group-by with `__file__,` before the key",
    ),
    "out_of_order": Doubt(
        "the rows are a message each, and their numbers or times do not rise",
        "the file's order is right",
        "the numbers are, sort the file by them",
    ),
    "quote_spans_rows": Doubt(
        "a quoted cell runs over lines that each look like a row",
        "they are one cell",
        "they are rows, put quotes around the cell that opens with the stray quote, and double that quote",
    ),
    "quote_as_text": Doubt(
        "a quote opens a cell and closes on a later line, and each of those lines looks like a row",
        "they are rows, with the quotes as text",
        "they are one cell, save the table as CSV",
    ),
}

ASKED_FOR = frozenset(
    """filtered not_taken duplicate near_duplicate eval_prompt contaminated language rank deleted zero_weight
    undesirable spam worse_answer tie identical_answers no_preference comment repeated_header status_only
    no_target
    """.split()  # noqa: SIM905
)
"""These reasons are no loss: the recipe or the data's ratings ask for them, or the line has nothing to train."""

UNTRAINABLE = frozenset(
    """too_long no_reply no_prompt empty_prompt empty_turn empty_text no_score one_answer different_prompts
    tool_call_dropped history_dropped broken_call cut_off incomplete_turn unpaired_turn unsupported_turn unread_sheet
    image_dropped
    """.split()  # noqa: SIM905
)
"""Reasons for which a well-formed record or turn gives no right sample, whatever is allowed."""

MALFORMED = frozenset(
    """invalid_json invalid_row invalid_encoding too_large too_deep too_many_paths unknown_format missing_field
    wrong_type no_messages unknown_role unknown_part unsupported_media invalid_tool invalid_tool_call unknown_mask
    invalid_mask ambiguous_answer orphan duplicate_id cycle no_verdict no_label template_error unverified_mask
    ambiguous_key special_token bad_token_id transform_error where_error internal_error missing_image bad_image
    image_too_large image_not_allowed
    """.split()  # noqa: SIM905
)
"""Reasons for which a record is rejected. They also count against `max_rejects`."""

ALLOWABLE = (*HARMS, *DOUBTS)


def harm(name: str, text: str | None = None, remedy: str | None = None) -> Skip:
    """Return the Skip for a record with a harm. `text` and `remedy` replace the table's words by more exact ones."""
    text = text or HARMS[name].text
    remedy = remedy or HARMS[name].remedy
    return Skip(name, f"{text}. {remedy}. `allow: [{name}]` trains it as it is.")


def doubt_message(name: str, text: str | None = None, other_reading: str | None = None) -> str:
    """Return the message that gives a doubt's two readings. The arguments replace the table's words."""
    doubt = DOUBTS[name]
    return (
        f"{text or doubt.text}, and that has two readings. "
        f"If {doubt.allowed_reading}, give --allow {name}. If {other_reading or doubt.other_reading}."
    )


def first_harm(problems: Iterable[str], allowed: Collection[str]) -> Skip | None:
    """Return the Skip for a record with these problems, if any of them is a harm that is not allowed."""
    harms = [name for name in problems if name in HARMS and name not in allowed]
    if not harms:
        return None
    return harm(min(harms))
