"""Things that happen to kept records, which the user should hear of once, with a count."""

from collections.abc import Sequence

from raysft.console import counted

NOTES = {
    "prompt_not_prefix": (
        "turn",
        "the template's generation prompt is not how the turn begins (it opens a thinking block, say), "
        "so training starts where the two part",
    ),
    "reasoning_dropped": (
        "turn",
        "the template does not write the reasoning. To train it, use a template that does (--chat-template), "
        "or set `reasoning: inline`",
    ),
    "content_dropped": (
        "turn",
        "the template does not write the text beside the tool calls. To train it, give it a turn of its own, "
        "or use another --chat-template",
    ),
    "outside_marks": (
        "turn",
        "reasoning, text or calls lie outside the template's {% generation %} marks, and are not trained. "
        "To train them, widen or remove the marks",
    ),
    "system_dropped": (
        "record",
        "the template leaves out the system prompt. Move it into the first user turn, or use another --chat-template",
    ),
    "tools_dropped": ("record", "the template leaves out the tool definitions. Use a --chat-template with tools"),
    "results_dropped": ("record", "the template leaves out the tool results. Use a --chat-template with tools"),
    "calls_in_turn": (
        "turn",
        "the template writes one call a turn, so parallel calls are trained as successive ones, each with its result",
    ),
    "context_weight": (
        "record",
        "a message that is not the assistant's has a weight, and is not trained. --train-on all trains those too",
    ),
    "special_text": ("record", "special-token text is encoded as ordinary characters (see --special-tokens)"),
    "special_allowed": ("record", "special-token text is encoded as those tokens (--special-tokens allow)"),
    "windowed": ("record", "a chat over --max-length is cut into windows at turn boundaries"),
    "history_cut": ("group", "the oldest exchanges are left out, alike for all the answers, so that they fit"),
    "weight_unused": ("sample", "a loss weight counts as 1, since an answer is scored by its whole log-probability"),
    "truncated": ("sample", "the end is cut off at --max-length"),
    "segmented": ("sample", "a text over --max-length is cut into segments"),
    "prompt_cut": ("sample", "the start of the prompt is cut off to fit --max-length"),
    "reference_rows": ("text", "`tokenizers` does the work, because the fast engine cannot"),
    "audit_failed": (
        "split",
        "a fast path disagreed with its reference, so all was done again the slow way. "
        "The store is right; please report it",
    ),
}
"""What each note counts, and what it says."""

PER_RECORD = frozenset(note for note, (unit, _) in NOTES.items() if unit == "record")
"""These count once for a record, however many of its branches they befall."""

TEMPLATE_READS, TEMPLATE_IGNORES = "template_reads", "template_ignores"
"""These notes count records, and go on with a level and a key: `template_reads:record:date_string`."""


def once_for_a_record(notes: Sequence[str]) -> list[str]:
    once = PER_RECORD.intersection(notes)
    return [note for note in notes if note not in once] + sorted(once)


def note_line(note: str, count: int) -> str:
    kind, _, place = note.partition(":")
    if kind in (TEMPLATE_READS, TEMPLATE_IGNORES):
        level, _, key = place.partition(":")
        fate = "goes to the chat template, which reads it"
        if kind == TEMPLATE_IGNORES:
            fate = "is not read by the chat template. To use it, give a --chat-template that reads it"
        return f"In {counted(count, 'record')}, `{key:.60}`{' of a message' * (level == 'message')} {fate}."
    unit, text = NOTES.get(note, ("case", note))
    return f"In {counted(count, unit)}, {text}."
