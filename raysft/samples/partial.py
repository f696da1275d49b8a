"""Training a message in part, where the data gives the pieces of its text weights of their own.

The renderer makes a target of the whole turn. This module finds the pieces in the rendered text, and narrows the target
to those that have a weight. All positions here count characters of a draft, which is a sample's text before tokenizing.
"""

import re
from itertools import groupby
from operator import itemgetter

from raysft.rendering.branch import Branch
from raysft.rendering.renderer import unverified
from raysft.tokenizing.tokenizer import Draft, merge_targets
from raysft.types import Message, PartWeights, Target


def apply_part_weights(drafts: list[Draft], branch: Branch) -> list[Draft]:
    """Narrow the drafts' targets in place, and return the drafts that still train something."""
    for draft in drafts:
        if draft.ids is not None or len(draft.turns) != len(draft.targets):
            raise unverified("a message is trained in part, and this renderer does not show where its text lies")
        targets = []
        turns = []
        for turn, pairs in groupby(zip(draft.turns, draft.targets, strict=True), key=itemgetter(0)):
            turn_targets = [target for _, target in pairs]
            message = branch.messages[turn]
            if message.parts:
                turn_targets = _narrow(turn_targets, draft.text, message, message.parts)
            targets += turn_targets
            turns += [turn] * len(turn_targets)
        draft.targets = targets
        draft.turns = turns
    return [draft for draft in drafts if draft.targets]


def _narrow(targets: list[Target], text: str, message: Message, parts: PartWeights) -> list[Target]:
    """Return the overlaps of one turn's targets with its weighted pieces."""
    turn_start, _, _ = targets[0]
    _, turn_end, _ = targets[-1]
    pieces = _locate_pieces(text, turn_start, turn_end, message, parts)
    overlaps = []
    for target_start, target_end, weight in targets:
        for piece_start, piece_end, piece_weight in pieces:
            start = max(target_start, piece_start)
            end = min(target_end, piece_end)
            if piece_weight and start < end:
                overlaps.append((start, end, weight * piece_weight))
    return merge_targets(overlaps)


def _locate_pieces(text: str, turn_start: int, turn_end: int, message: Message, parts: PartWeights) -> list[Target]:
    """Return stretches that cover the turn, with their weights: what precedes its text, each piece, and the rest."""
    weighted_length = sum(length for length, _ in parts.text)
    content = message.content[len(message.content) - weighted_length :]  # reasoning may stand before the pieces
    trimmed = content.strip()  # a template may trim the text
    trimmed_start = _find_content(text, turn_start, turn_end, message, trimmed)
    trimmed_end = trimmed_start + len(trimmed)

    pieces = [(turn_start, trimmed_start, parts.before)]
    leading_space = len(content) - len(content.lstrip())
    start = trimmed_start - leading_space
    for length, weight in parts.text:
        pieces.append((max(start, trimmed_start), min(start + length, trimmed_end), weight))
        start += length
    pieces.append((trimmed_end, turn_end, parts.after))
    return pieces


def _find_content(text: str, turn_start: int, turn_end: int, message: Message, content: str) -> int:
    """Return where the template has written the content: after the reasoning, and before any tool calls."""
    reasoning = (message.reasoning or "").strip()
    search_start = turn_start
    if reasoning:
        reasoning_start = text.find(reasoning, turn_start, turn_end)
        if reasoning_start >= 0:
            search_start = reasoning_start + len(reasoning)
    if not content:
        return search_start

    pattern = re.compile(re.escape(content))
    starts = [match.start() for match in pattern.finditer(text, search_start, turn_end)]
    if not starts and not reasoning:
        # The content may open with a think block that is context, and so begin before the turn's target.
        search_start = max(0, turn_start - len(content) + 1)
        starts = [match.start() for match in pattern.finditer(text, search_start, turn_end)]
    if not starts:
        raise unverified("a message is trained in part, and the template does not write its text as it is given")

    # A short text may also occur within one of the template's markers.
    word_starts = [start for start in starts if start == turn_start or not text[start - 1].isalnum()]
    starts = word_starts or starts
    return starts[0] if message.tool_calls else starts[-1]
