"""Things that happen to kept records, which the user should hear of once, with a count."""

NOTES = {
    "prompt_not_prefix": "turns do not begin with the template's generation prompt (it opens a thinking block, say), "
    "and are trained from where the two part",
    "reasoning_dropped": "turns lose their reasoning, which the template does not write. To train it, use a template "
    "that keeps it (--chat-template), or set `reasoning: inline`",
    "content_dropped": "turns lose the text beside their tool calls, which the template does not write. To train it, "
    "give it a turn of its own, or use another --chat-template",
    "outside_marks": "turns have reasoning, text or calls outside the template's {% generation %} marks, where "
    "nothing is trained. To train them, widen or remove the marks",
    "system_dropped": "records have a system prompt that the template leaves out. Move it into the first user turn, "
    "or use another --chat-template",
    "tools_dropped": "records have tool definitions that the template leaves out. Use a --chat-template with tools",
    "results_dropped": "records have tool results that the template leaves out. Use a --chat-template with tools",
    "context_weight": "records give a weight to a message that is not the assistant's, and it is not trained. "
    "--train-on all trains those too",
    "special_text": "records hold special-token text, encoded as ordinary characters (see --special-tokens)",
    "special_allowed": "records hold special-token text, encoded as those tokens (--special-tokens allow)",
    "windowed": "records were longer than --max-length, and were cut into windows at turn boundaries",
    "truncated": "samples were longer than --max-length, and lost their end",
    "segmented": "samples were longer than --max-length, and were cut into segments",
    "prompt_cut": "samples were longer than --max-length, and lost the start of their prompt",
    "reference_rows": "texts went through `tokenizers`, because the fast engine could not do them",
    "audit_failed": "splits were done again the slow way, because a fast path disagreed with its reference. "
    "The store is right; please report it",
}

PER_RECORD = frozenset(note for note, text in NOTES.items() if text.startswith("records"))
"""These count once for a record, however many of its branches they befall."""
