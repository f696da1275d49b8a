"""Links between messages. A chat is a flat list in which each message holds the index of its parent.

A chain is a run of messages of which each answers the one before it. A plain chat is one chain, and each scored answer
is a chain that branches off the end of the prompt. The recipe's limits on a tree's size are checked here too.
"""

from raysft.errors import Reject
from raysft.formats.context import Context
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


def join_chains(*chains: list[Message]) -> list[Message]:
    """Return the messages of these lists as one chain. Their parents are set in place."""
    messages: list[Message] = []
    for chain in chains:
        messages += chain
    link_chain(messages)
    return messages


def as_context(messages: list[Message]) -> list[Message]:
    """Give each of the assistant's messages the weight 0, in place, and return the list."""
    for message in messages:
        if message.role == "assistant":
            message.weight = 0.0
    return messages


def check_depth(turns: int, context: Context) -> None:
    limit = context.recipe.limits.depth
    if turns > limit:
        raise Reject("too_deep", f"it has more than {limit:,} turns in a row. `limits.depth` allows more.")


def check_tree_size(paths: int, written_out: int, context: Context) -> None:
    """Raise Reject if a tree has too many paths, or if they take too many bytes when each is written out in full."""
    limits = context.recipe.limits
    if paths > limits.paths:
        raise Reject("too_many_paths", f"the tree has more than {limits.paths:,} paths. `limits.paths` allows more.")
    if written_out > limits.record_bytes:
        raise Reject(
            "too_large",
            f"the tree's paths, written out, pass {limits.record_bytes:,} bytes. `limits.record_bytes` allows more.",
        )
