"""Messages that are trained in part: their targets, narrowed to the parts that have a weight."""

import re
from itertools import groupby

from raysft.rendering.branch import Branch
from raysft.rendering.renderer import unverified
from raysft.tokenizing.tokenizer import Draft, joined
from raysft.types import Message, PartWeights, Target


def narrowed(drafts: list[Draft], branch: Branch) -> list[Draft]:
    """The drafts that still train something once each message's part weights are applied."""
    for draft in drafts:
        if draft.ids is not None or len(draft.turns) != len(draft.targets):
            raise unverified("a message is trained in part, and this renderer does not show where its text lies")
        targets, turns = [], []
        for at, group in groupby(zip(draft.turns, draft.targets, strict=True), key=lambda pair: pair[0]):
            own, message = [target for _, target in group], branch.messages[at]
            if message.parts:
                weights = _weights(draft.text, own[0][0], own[-1][1], message, message.parts)
                own = joined(
                    (max(start, first), min(end, last), weight * factor)
                    for start, end, weight in own
                    for first, last, factor in weights
                    if factor and max(start, first) < min(end, last)
                )
            targets += own
            turns += [at] * len(own)
        draft.targets, draft.turns = targets, turns
    return [draft for draft in drafts if draft.targets]


def _weights(text: str, start: int, end: int, message: Message, parts: PartWeights) -> list[Target]:
    """Stretches that cover a turn's text from `start` to `end`, each with its weight."""
    said = message.content[len(message.content) - sum(length for length, _ in parts.text) :]
    thought = (message.reasoning or "").strip()
    found = text.find(thought, start, end) if thought else -1
    at = found + len(thought) if found >= 0 else start
    if said.strip():
        # A template may trim the text, and a short text may also occur within one of its markers.
        pattern = re.compile(re.escape(said.strip()))
        places = [one.start() for one in pattern.finditer(text, at, end)]
        if not places and not thought:  # it may open with a think block that is context, and so before `start`
            places = [one.start() for one in pattern.finditer(text, max(0, start - len(said.strip()) + 1), end)]
        apart = [one for one in places if one == start or not text[one - 1].isalnum()]
        if not (places := apart or places):
            raise unverified("a message is trained in part, and the template does not write its text as it is given")
        at = places[0] if message.tool_calls else places[-1]
    low, high = at, at + len(said.strip())
    at -= len(said) - len(said.lstrip())
    weights = [(start, low, parts.before)]
    for length, weight in parts.text:
        weights.append((max(at, low), min(at + length, high), weight))
        at += length
    return [*weights, (high, end, parts.after)]
