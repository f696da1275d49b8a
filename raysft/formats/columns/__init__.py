"""The fast path of parsing. It reads the usual chats of a batch all at once, into arrays and not into objects.

Start with `reader.py`, which drives the rest. `keys.py` works out what a file's keys hold, `decoding.py` decodes its
rows by that, `parsing.py` and `messages.py` parse them, and `chats.py` has the result.
"""
