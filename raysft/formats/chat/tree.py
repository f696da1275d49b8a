"""Links between messages. A chat is a flat list in which each message holds the index of its parent.

A chain is a run of messages of which each answers the one before it. A plain chat is one chain, and each scored answer
is a chain that branches off the end of the prompt.
"""

from raysft.types import Message


def link_chain(messages: list[Message], start: int = 0, parent: int = -1) -> None:
    """Make a chain of the messages from `start` on, and hang it below the message at the index `parent`."""
    for index in range(start, len(messages)):
        messages[index].parent = parent
        parent = index


def insert_root(messages: list[Message], root: Message) -> None:
    """Put a message, such as a system prompt, above all the others. They need not be one chain."""
    for message in messages:
        message.parent += 1
    messages.insert(0, root)


def is_chain(messages: list[Message]) -> bool:
    return all(message.parent == index - 1 for index, message in enumerate(messages))
