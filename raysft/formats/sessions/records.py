"""Turn the threads of a session into its records: parse each as a chat, and merge those that open alike."""

from collections.abc import Callable
from dataclasses import replace

from raysft.errors import Reject, Skip
from raysft.formats.context import Context
from raysft.formats.scored.groups import TemplateKeys
from raysft.formats.sessions.merging import merge_threads
from raysft.formats.sessions.repeats import untrain_repeats
from raysft.formats.sessions.session import LogKind, ThreadKind
from raysft.formats.sessions.threads import Thread
from raysft.objectives import OBJECTIVES
from raysft.types import Chat, Entry


def session_entries(
    log: LogKind,
    threads: list[Thread],
    context: Context,
    parse: Callable[[Thread, Context], Entry],
    template_keys: TemplateKeys | None,
) -> list[Entry]:
    """Return an entry for each tree that the threads make, and for each thread that is refused."""
    are_paths = log.thread_kind is ThreadKind.PATH
    stand_alone = log.thread_kind.stands_alone
    thread_context = replace(context, finds_secrets=stand_alone, in_session_log=are_paths)
    entries = [parse(thread, thread_context) for thread in threads]
    for thread, entry in zip(threads, entries, strict=True):
        if thread.left_out and isinstance(entry.record, Chat):
            entry.record.left_out = [*(entry.record.left_out or ()), *thread.left_out]

    if OBJECTIVES[context.recipe.objective].has_groups:
        return entries
    if stand_alone:
        untrain_repeats(entries)
    entries = merge_threads(entries, template_keys, trains_last=context.trains_last)
    if are_paths:
        return _without_idle_paths(entries)
    return entries


def _without_idle_paths(entries: list[Entry]) -> list[Entry]:
    """Drop the chats that have nothing to train or to report, and the repeats of a refusal that paths share."""
    kept = []
    refusals = set()
    for entry in entries:
        record = entry.record
        if isinstance(record, Reject):
            refusal = (entry.source, entry.line, str(record))
            if refusal not in refusals:
                refusals.add(refusal)
                kept.append(entry)
        elif not isinstance(record, Chat) or record.left_out or _has_trained_answer(record):
            kept.append(entry)
    if not kept:
        return [entries[0]._replace(record=Skip("status_only", "the session has no answer of the model's."))]
    return kept


def _has_trained_answer(chat: Chat) -> bool:
    return any(message.role == "assistant" and message.weight != 0 for message in chat.messages)
