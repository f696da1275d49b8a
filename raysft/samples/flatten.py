"""Flattening a chat's tree of messages into branches, and deciding which turns each branch trains.

A branch is one path from the root towards a leaf, with a loss weight for each of its messages. The sample builder and
`raysft convert` call `flatten`.
"""

from raysft.errors import Skip
from raysft.formats.chat.reasoning import is_blank
from raysft.recipe.schema import Recipe
from raysft.rendering.branch import Branch
from raysft.rendering.outcome import Outcome
from raysft.types import Chat, Message, leaf_paths


def flatten(
    chat: Chat, recipe: Recipe, outcome: Outcome, *, escaped: bool = False, whole: bool = False
) -> list[Branch]:
    """Return the branches that train something. Turns that cannot be trained are added to the outcome.

    A branch ends with its last trained message, or with its leaf if `whole` is set. `escaped` is passed on to each
    branch.
    """
    messages = chat.messages
    only_last = chat.only_last
    if only_last is None:
        only_last = recipe.train_on == "last"
    weights = _message_weights(chat, recipe.train_on == "all", outcome)

    # Most chats are one chain of messages that ends with a trained turn.
    indices = list(range(len(messages)))
    if weights[-1] and not only_last and [message.parent + 1 for message in messages] == indices:
        return [Branch(messages, weights, indices, chat.tools, chat.variables, escaped, images=chat.images)]

    branches: list[Branch] = []
    for path in leaf_paths(messages):
        path_weights = [weights[index] for index in path]
        if only_last:
            last_turn = max((index for index in path if messages[index].role == "assistant"), default=-1)
            path_weights = [weights[index] if index == last_turn else 0.0 for index in path]
        if not any(path_weights):
            continue
        if not whole:
            while not path_weights[-1]:
                path_weights.pop()
                path.pop()
        if recipe.shared_turns == "once" and len(path) < len(messages):
            for index, weight in zip(path, path_weights, strict=True):
                if weight:
                    weights[index] = 0.0  # no later branch trains it again
            if branches and _continues(path, branches[-1]):
                # The branch before ended in a prompt with no reply, and all that it trains lies on this one.
                earlier_weights = branches.pop().weights
                path_weights[: len(earlier_weights)] = map(max, path_weights, earlier_weights)
        path_messages = [messages[index] for index in path]
        branch = Branch(path_messages, path_weights, path, chat.tools, chat.variables, escaped, images=chat.images)
        branches.append(branch)
    return branches


def _continues(path: list[int], branch: Branch) -> bool:
    """Return whether the path begins with the whole branch, and goes further."""
    length = len(branch.numbers)
    return length < len(path) and path[length - 1] == branch.numbers[-1]


def _message_weights(chat: Chat, train_all: bool, outcome: Outcome) -> list[float]:
    """Return the loss weight of each message, whatever branch it is on."""
    messages = chat.messages
    weights = []
    for index, message in enumerate(messages):
        weight = 1.0 if message.weight is None else message.weight
        if message.role != "assistant":
            if not train_all:
                weight = 0.0
                if message.weight and "context_weight" not in outcome.notes:
                    outcome.notes.append("context_weight")
            weights.append(weight)
            continue

        skip = None
        if not message.tool_calls and is_blank(message.content) and not (message.reasoning or "").strip():
            skip = Skip("empty_turn", "this assistant turn is empty. Fill it in, or remove it.")
        elif not train_all:
            prompt = messages[message.parent]
            if message.parent < 0:
                skip = Skip("no_prompt", "this assistant turn opens the chat. To train it, put a prompt before it.")
            elif not prompt.content.strip() and _is_whole_prompt(prompt, messages) and message.needs_prompt:
                skip = Skip("empty_prompt", "the user turn before this one is empty. Fill it in, or remove both.")
        if skip:
            if weight:
                outcome.drop_message(index, skip)
            weight = 0.0
        weights.append(weight)
    return weights


def _is_whole_prompt(message: Message, messages: list[Message]) -> bool:
    """Return whether the message is a user's turn with no other user turn or tool result right before it."""
    if message.role != "user":
        return False
    return message.parent < 0 or messages[message.parent].role not in ("user", "tool")
