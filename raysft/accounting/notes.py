"""The sentences that report the problems of the records that were kept.

A harm or a doubt that the recipe allows is reported as a note is.
"""

from collections.abc import Sequence

from raysft.accounting.table import DOUBTS, HARMS, NOTES, Note
from raysft.console import counted

PER_RECORD = frozenset([*HARMS, *(name for name, note in NOTES.items() if note.unit == "record")])
"""These problems count once for a record, however many of its branches have them."""

# The names of these two notes go on with a level and a key, as in `template_reads:record:date_string`.
TEMPLATE_READS = "template_reads"
TEMPLATE_IGNORES = "template_ignores"
_WHAT_THE_TEMPLATE_DOES = {
    TEMPLATE_READS: "goes to the chat template, which reads it",
    TEMPLATE_IGNORES: "is not read by the chat template. To use it, give a --chat-template that reads it",
}


def once_for_a_record(notes: Sequence[str]) -> list[str]:
    """Return a record's notes without the repeats of those that count once for it."""
    once = PER_RECORD.intersection(notes)
    return [note for note in notes if note not in once] + sorted(once)


def note_of(name: str) -> Note:
    """Return the note that reports a problem of any class."""
    if name in HARMS:
        harm = HARMS[name]
        return Note("record", f"{harm.text}. It is trained all the same. {harm.remedy}")
    if name in DOUBTS:
        doubt = DOUBTS[name]
        return Note("record", f"{doubt.text}. It is taken that {doubt.allowed_reading}")
    return NOTES.get(name) or Note("case", name)


def note_line(name: str, count: int) -> str:
    """Return the sentence for an entry of `Tally.notes`."""
    prefix, _, level_and_key = name.partition(":")
    if prefix not in _WHAT_THE_TEMPLATE_DOES:
        note = note_of(name)
        return f"In {counted(count, note.unit)}, {note.text}."
    level, _, key = level_and_key.partition(":")
    subject = f"`{key:.60}`"
    if level == "message":
        subject += " of a message"
    return f"In {counted(count, 'record')}, {subject} {_WHAT_THE_TEMPLATE_DOES[prefix]}."
