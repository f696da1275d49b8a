"""The pieces of a chat that every format shares, in any provider's spelling.

An entry is one element of a record's list of messages. `items.py` makes turns of it, which are dicts with a `role`, and
`message.py` makes a `Message` of each turn. `turns.py` does both for a whole list, and `chat_keys.py` makes the `Chat`.

A function named `take_...` removes the keys that it reads, and the keys that are left go to the ledger as unread.
"""
