"""A tree of messages to its branches, with each turn given to the branches that train it."""

from raysft.errors import Skip
from raysft.formats.chat.reasoning import is_blank
from raysft.recipe.schema import Recipe
from raysft.rendering.branch import Branch
from raysft.rendering.outcome import Outcome
from raysft.types import Chat, Message, leaf_paths


def _weights(chat: Chat, train_all: bool, outcome: Outcome) -> list[float]:
    """The weight of each message, whatever branch it is on."""
    weights = []
    for at, message in enumerate(chat.messages):
        weight = 1.0 if message.weight is None else message.weight
        if message.role != "assistant":
            if message.weight and not train_all and "context_weight" not in outcome.notes:
                outcome.notes.append("context_weight")
            weights.append(weight if train_all else 0.0)
            continue
        skip = None
        if not message.tool_calls and is_blank(message.content) and not (message.reasoning or "").strip():
            skip = Skip("empty_turn", "this assistant turn is empty. Fill it in, or remove it.")
        elif message.parent < 0 and not train_all:
            skip = Skip("no_prompt", "this assistant turn opens the chat. To train it, put a prompt before it.")
        elif not chat.messages[message.parent].content.strip() and not train_all and _answers_nothing(chat, message):
            skip = Skip("empty_prompt", "the user turn before this one is empty. Fill it in, or remove both.")
        if skip and weight:
            outcome.drop_message(at, skip)
        weights.append(0.0 if skip else weight)
    return weights


def _answers_nothing(chat: Chat, answer: Message) -> bool:
    """Whether the empty message before it is a user's, with no other user turn or tool result right before that."""
    messages = chat.messages
    ask = messages[answer.parent]
    if ask.role != "user" or "label" in (answer.extra or ()):
        return False
    return ask.parent < 0 or messages[ask.parent].role not in ("user", "tool")


def flatten(chat: Chat, recipe: Recipe, outcome: Outcome, escaped: bool = False, whole: bool = False) -> list[Branch]:
    """The branches that train something, each ending on its last trained message, or `whole`."""
    messages = chat.messages
    only_last = recipe.train_on == "last" if chat.only_last is None else chat.only_last
    weights = _weights(chat, recipe.train_on == "all", outcome)
    path = list(range(len(messages)))
    if weights[-1] and not only_last and [message.parent + 1 for message in messages] == path:
        return [Branch(messages, weights, path, chat.tools, chat.variables, escaped, images=chat.images)]
    branches: list[Branch] = []
    for path in leaf_paths(messages):
        trained = [weights[at] for at in path]
        if only_last:
            last = max((at for at in path if messages[at].role == "assistant"), default=-1)
            trained = [weight if at == last else 0.0 for at, weight in zip(path, trained, strict=True)]
        if not any(trained):
            continue
        while not whole and not trained[-1]:
            trained.pop()
        path = path[: len(trained)]
        if recipe.shared_turns == "once" and len(path) < len(messages):
            for at, weight in zip(path, trained, strict=True):
                if weight:
                    weights[at] = 0.0
            if (
                branches
                and (shared := len(branches[-1].numbers)) < len(path)
                and path[shared - 1] == branches[-1].numbers[-1]
            ):
                # The branch before ended in a prompt with no reply, and what it trains lies on this one.
                trained[:shared] = map(max, trained, branches.pop().weights)
        branches.append(
            Branch(
                [messages[at] for at in path], trained, path, chat.tools, chat.variables, escaped, images=chat.images
            )
        )
    return branches
